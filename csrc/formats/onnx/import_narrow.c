// Makes encoded constants again of the nodes that export_narrow.c has written. Other tools keep their marks
// through any edit, so a node that no longer has the expected form stays a node.
#include "formats/onnx/import.h"
#include "tensor/encoded_parts.h"

static tv_status dequantize(const tv_node *node, tv_constant **out_constant) {
  tv_constant *parts[TV_PART_COUNT];
  for (int part = 0; part < TV_PART_COUNT; part++) {
    parts[part] = tv_value_constant(tv_node_input(node, part));
    if (!parts[part]) {
      return TV_OK;
    }
  }
  const int64_t dtype = tv_node_int(node, "output_dtype");
  return dtype == TV_UNDEFINED || dtype == TV_FLOAT32
             ? tv_constant_from_parts(parts, tv_node_int(node, "axis"), tv_node_int(node, "block_size"),
                                      out_constant)
             : TV_OK;
}

static tv_status reshape(const tv_node *node, const tv_constant *weights, tv_constant **out_constant) {
  const tv_constant *shape = tv_value_constant(tv_node_input(node, 1));
  if (!shape || shape->tensor.dtype != TV_INT64 || shape->tensor.rank != 1 ||
      shape->tensor.dims[0] > TV_MAX_RANK) {
    return TV_OK;
  }
  const int64_t *dims = shape->tensor.data;
  const int rank = (int)shape->tensor.dims[0];
  int64_t rest = tv_tensor_count(&weights->tensor);
  for (int axis = 0; axis < rank; axis++) {
    rest = dims[axis] > 0 && rest % dims[axis] == 0 ? rest / dims[axis] : 0;
  }
  if (rest != 1) {
    return TV_OK;
  }
  tv_tensor description;
  TV_TRY(tv_tensor_init(&description, weights->tensor.dtype, rank, dims));
  return tv_constant_create_encoded(&description, weights->encoding, weights->stored, out_constant);
}

static tv_status cast(const tv_node *node, tv_constant *weights, tv_constant **out_constant) {
  const tv_dtype from = weights->tensor.dtype;
  const int64_t to = tv_node_int(node, "to");
  const bool widens = tv_is_narrow(from) && to == TV_FLOAT32 && !weights->stored;
  const bool narrows_blocks =
      from == TV_FLOAT32 && (to == TV_FLOAT16 || to == TV_BFLOAT16) && weights->encoding.block > 0;
  if (!widens && !narrows_blocks) {
    return TV_OK;
  }
  tv_tensor description;
  TV_TRY(tv_tensor_init(&description, (tv_dtype)to, weights->tensor.rank, weights->tensor.dims));
  return widens
             ? tv_constant_create_encoded(&description, (tv_encoding){.dtype = from}, weights, out_constant)
             : tv_constant_create_encoded(&description, weights->encoding, weights->stored, out_constant);
}

// Leaves `out_constant` alone if the node is of no such kind.
static tv_status decode(const tv_node *node, tv_constant **out_constant) {
  tv_constant *first = tv_value_constant(tv_node_input(node, 0));
  if (!first || node->output_count != 1 || !node->outputs[0]) {
    return TV_OK;
  }
  if (tv_op_is(node->op, NULL, "DequantizeLinear")) {
    return dequantize(node, out_constant);
  }
  if (tv_op_is(node->op, NULL, "Reshape") && first->encoding.block > 0) {
    return reshape(node, first, out_constant);
  }
  return tv_op_is(node->op, NULL, "Cast") ? cast(node, first, out_constant) : TV_OK;
}

static tv_status absorb(tv_graph *graph, tv_node *node) {
  tv_constant *weights = NULL;
  TV_TRY(tv_node_context(node, tv_node_verify(node)));
  TV_TRY(decode(node, &weights));
  if (!weights) {
    return TV_OK;
  }
  tv_value *operands[TV_PART_COUNT];
  for (int input = 0; input < TV_PART_COUNT; input++) {
    operands[input] = tv_node_input(node, input);
  }
  tv_graph_remove_node(graph, node);
  for (int input = 0; input < TV_PART_COUNT; input++) {
    if (operands[input] && operands[input]->use_count == 0 && operands[input]->output_count == 0) {
      operands[input]->constant = NULL;
    }
  }
  tv_status status = tv_graph_set_constant(graph, node->outputs[0], weights);
  tv_constant_release(weights);
  return status;
}

tv_status tv_import_absorb_decoders(const tv_import_draft *draft) {
  tv_graph *graph = draft->graph;
  for (size_t index = 0; index < draft->decoders.count; index++) {
    tv_node *node = draft->decoders.items[index];
    TV_TRY(node->removed ? TV_OK : absorb(graph, node));
  }
  size_t kept = 0;
  for (size_t index = 0; index < graph->initializers.count; index++) {
    graph->initializers.items[kept] = graph->initializers.items[index];
    kept += graph->initializers.items[kept]->constant != NULL;
  }
  graph->initializers.count = kept;
  return TV_OK;
}
