// ONNX has no encodings. So a weight in 16 bits is followed by a Cast, and one in blocks by a
// DequantizeLinear and whatever gives it its shape and type. The nodes are marked, and import_narrow.c undoes
// all this.
#include <string.h>

#include "formats/onnx/export.h"
#include "ops/registry.h"
#include "tensor/encoded_parts.h"

enum { OPSET_WITH_BFLOAT16 = 13, OPSET_WITH_BLOCKS = 21 };

typedef struct decoding {
  tv_exporter *exporter;
  tv_graph *graph;
  const char *name;  // Of the weight.
  tv_node *before;
  tv_value *value;  // So far.
} decoding;

static tv_status add_value(const decoding *work, const char *role, tv_value **out_value) {
  const char *name = tv_region_format(&work->graph->region, "%s/%s", work->name, role);
  return name ? tv_graph_add_value(work->graph, name, out_value) : tv_out_of_memory();
}

// Takes over the constant.
static tv_status add_constant(const decoding *work, const char *role, tv_constant *constant,
                              tv_value **out_value) {
  tv_status status = add_value(work, role, out_value);
  status = status ? status : tv_graph_set_constant(work->graph, *out_value, constant);
  tv_constant_release(constant);
  return status;
}

// Its first input is the value so far, and its result takes that place.
static tv_status add_decoder(decoding *work, const char *op, int opset, int input_count, tv_node **out_node) {
  tv_value *result = NULL;
  TV_TRY(add_value(work, op, &result));
  const tv_node_spec spec = {.name = result->name,
                             .op = tv_registry_find(NULL, op, opset),
                             .opset = opset,
                             .input_count = input_count,
                             .output_count = 1,
                             .before = work->before};
  TV_TRY(tv_graph_add_node(work->graph, &spec, out_node));
  (*out_node)->sources = NULL;
  tv_node_set_input(*out_node, 0, work->value);
  tv_node_set_output(*out_node, 0, result);
  work->value = result;
  const void *key = tv_region_copy(&work->graph->region, (const void *)out_node, 1, sizeof(tv_node *));
  return key ? tv_map_put(&work->exporter->decoders, key, sizeof(tv_node *), *out_node) : tv_out_of_memory();
}

bool tv_export_is_decoder(const tv_exporter *exporter, const tv_node *node) {
  return tv_map_get(&exporter->decoders, (const void *)&node, sizeof(tv_node *)) != NULL;
}

static tv_status set_int(tv_node *node, const char *name, int64_t value) {
  return tv_node_set_attribute(node,
                               &(tv_attribute){.name = name, .type = TV_ATTRIBUTE_INT, .integer = value});
}

static tv_status add_dequantizer(decoding *work, const tv_constant *weights, int rank, const int64_t *dims,
                                 int axis) {
  static const char *const ROLES[TV_PART_COUNT] = {"levels", "scales", "zero_points"};
  tv_value *parts[TV_PART_COUNT];
  for (int part = 0; part < TV_PART_COUNT; part++) {
    tv_constant *constant = NULL;
    TV_TRY(tv_constant_take_part(weights, part, rank, dims, axis, &constant));
    TV_TRY(add_constant(work, ROLES[part], constant, &parts[part]));
  }
  tv_node *node = NULL;
  work->value = parts[TV_LEVELS];
  TV_TRY(add_decoder(work, "DequantizeLinear", OPSET_WITH_BLOCKS, TV_PART_COUNT, &node));
  tv_node_set_input(node, TV_SCALES, parts[TV_SCALES]);
  tv_node_set_input(node, TV_ZEROS, parts[TV_ZEROS]);
  TV_TRY(set_int(node, "axis", axis));
  return set_int(node, "block_size", weights->encoding.block);
}

static tv_status add_reshape(decoding *work, const tv_tensor *weights) {
  const tv_tensor dims = {
      .dtype = TV_INT64, .rank = 1, .data = (void *)weights->dims, .dims = {weights->rank}, .strides = {1}};
  tv_constant *constant = NULL;
  tv_value *shape = NULL;
  tv_node *node = NULL;
  TV_TRY(tv_constant_create(&dims, 0, &constant));
  TV_TRY(add_constant(work, "shape", constant, &shape));
  TV_TRY(add_decoder(work, "Reshape", OPSET_WITH_BLOCKS, 2, &node));
  tv_node_set_input(node, 1, shape);
  return TV_OK;
}

static tv_status decode_blocks(decoding *work, const tv_constant *weights) {
  const tv_tensor *tensor = &weights->tensor;
  const tv_encoding encoding = weights->encoding;
  for (int axis = 0; axis < tensor->rank; axis++) {
    if (tensor->dims[axis] == encoding.length &&
        tv_dims_product(tensor->dims, axis + 1, tensor->rank) == encoding.inner) {
      return add_dequantizer(work, weights, tensor->rank, tensor->dims, axis);
    }
  }
  const int64_t lines[] = {tv_tensor_count(tensor) / encoding.length / encoding.inner, encoding.length,
                           encoding.inner};
  TV_TRY(add_dequantizer(work, weights, TV_COUNT_OF(lines), lines, 1));
  return add_reshape(work, tensor);
}

static tv_status spell_out(tv_exporter *exporter, tv_graph *graph, tv_value *value) {
  const tv_constant *weights = value->constant;
  const bool has_blocks = weights->encoding.block > 0;
  decoding work = {exporter, graph, value->name, graph->first, NULL};
  TV_TRY(has_blocks ? decode_blocks(&work, weights)
                    : add_constant(&work, tv_dtype_name(weights->encoding.dtype),
                                   tv_constant_retain(weights->stored), &work.value));
  if (!has_blocks || weights->tensor.dtype != TV_FLOAT32) {
    tv_node *cast = NULL;
    TV_TRY(add_decoder(&work, "Cast", OPSET_WITH_BFLOAT16, 1, &cast));
    TV_TRY(set_int(cast, "to", weights->tensor.dtype));
  }
  tv_graph_replace_uses(graph, value, work.value);
  work.value->name = value->name;
  value->constant = NULL;
  return TV_OK;
}

static tv_status move_to_initializer(tv_graph *graph, tv_node *node) {
  const tv_attribute *held = tv_op_is(node->op, NULL, "Constant") ? tv_node_attribute(node, "value") : NULL;
  if (!held || !held->tensor->stored || !tv_node_output(node, 0)) {
    return TV_OK;
  }
  tv_graph_remove_node(graph, node);
  return tv_graph_set_constant(graph, node->outputs[0], held->tensor);
}

// The default of an input can only be a plain tensor.
tv_status tv_export_spell_out_encodings(tv_exporter *exporter, tv_graph *graph) {
  TV_FOR_EACH_NODE (node, graph) {
    TV_TRY(move_to_initializer(graph, node));
  }
  for (size_t index = 0, count = graph->initializers.count; index < count; index++) {
    tv_value *value = graph->initializers.items[index];
    const tv_constant *weights = value->constant;
    if (weights && weights->stored && value->is_input) {
      exporter->widens_blocks |= weights->encoding.block > 0;
    } else if (weights && weights->stored && tv_tensor_count(&weights->tensor) > 0 &&
               (value->use_count > 0 || value->output_count > 0)) {
      TV_TRY(spell_out(exporter, graph, value));
    }
  }
  return TV_OK;
}
