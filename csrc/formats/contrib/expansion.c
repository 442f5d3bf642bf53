// What adapters build with. New nodes and values are named "<foreign node>/<operator>_<number>", and the node
// that gives the first output takes the foreign node's own name.
#include <string.h>

#include "formats/contrib/adapter.h"
#include "ops/registry.h"

bool tv_expand_check(tv_expansion *to, tv_status status) {
  if (to->status) {
    tv_status_free(status);
  } else {
    to->status = status;
  }
  return !to->status;
}

static bool has_memory(tv_expansion *to, const void *allocated) {
  return tv_expand_check(to, allocated ? TV_OK : tv_out_of_memory());
}

void tv_expand_rename(tv_expansion *to, const tv_op *op, int opset) {
  to->node->op = op;
  to->node->opset = opset;
  to->renamed = true;
  to->last = to->node;
}

// Names must be unique, so the number is that of the value in its graph.
static tv_value *add_value(tv_expansion *to, const char *role) {
  tv_graph *graph = to->node->graph;
  const char *name = tv_region_format(&graph->region, "%s/%s_%d", to->node->name, role, graph->value_count);
  tv_value *value = NULL;
  return has_memory(to, name) && tv_expand_check(to, tv_graph_add_value(graph, name, &value)) ? value : NULL;
}

tv_value *tv_expand_node(tv_expansion *to, const tv_op *op, int opset, tv_value *const *inputs,
                         int input_count, int output_count) {
  tv_graph *graph = to->node->graph;
  while (input_count > 0 && !inputs[input_count - 1]) {
    input_count--;
  }
  tv_node_spec spec = {.name = tv_region_format(&graph->region, "%s/%s_%d", to->node->name, op->name,
                                                graph->node_count - to->first_node_id),
                       .op = op,
                       .opset = opset,
                       .input_count = input_count,
                       .output_count = output_count,
                       .before = to->node};
  if (!has_memory(to, spec.name) || !tv_expand_check(to, tv_graph_add_node(graph, &spec, &to->last))) {
    return NULL;
  }
  for (int index = 0; index < input_count; index++) {
    tv_node_set_input(to->last, index, inputs[index]);
  }
  for (int index = 0; index < output_count; index++) {
    tv_node_set_output(to->last, index, add_value(to, op->name));
  }
  return tv_expand_result(to, 0);
}

tv_value *tv_expand_standard(tv_expansion *to, const char *type, tv_value *const *inputs, int input_count,
                             int output_count) {
  const tv_op *op = tv_registry_find(NULL, type, TV_NEWEST_OPSET);
  if (!op) {
    tv_expand_check(to, tv_fail(TV_UNSUPPORTED, "its adapter needs the unknown operator '%s'", type));
    return NULL;
  }
  return tv_expand_node(to, op, TV_NEWEST_OPSET, inputs, input_count, output_count);
}

tv_value *tv_expand_result(const tv_expansion *to, int index) {
  return to->status ? NULL : tv_node_output(to->last, index);
}

bool tv_expand_wants(const tv_expansion *to, int index) {
  const tv_value *output = tv_node_output(to->node, index);
  return output && (output->use_count > 0 || output->output_count > 0);
}

// Whether a node of the expansion makes the value, which is not yet one of the outputs.
static bool is_unclaimed(const tv_expansion *to, const tv_value *value) {
  return value->producer && value->id >= to->first_value_id;
}

tv_value *tv_expand_output(tv_expansion *to, int index, tv_value *value) {
  tv_value *output = tv_node_output(to->node, index);
  if (!output || !value || to->status) {
    return value;
  }
  if (!is_unclaimed(to, value)) {
    value = TV_EMIT(to, "Identity", value);
  }
  if (!value) {
    return NULL;
  }
  tv_node *producer = value->producer;
  tv_graph_replace_uses(producer->graph, value, output);
  tv_node_set_output(producer, value->output_index, output);
  if (index == 0) {
    producer->name = to->node->name;
    producer->sources->name = producer->name;
  }
  return output;
}

void tv_expand_graph(tv_expansion *to, const tv_graph *graph, tv_value *const *inputs) {
  tv_region *region = &to->node->graph->region;
  const char *prefix = tv_region_format(region, "%s/", to->node->name);
  tv_value **results = TV_REGION_NEW(region, tv_value *, graph->outputs.count);
  if (!has_memory(to, prefix) || !has_memory(to, (const void *)results) ||
      !tv_expand_check(to, tv_graph_inline(to->node->graph, to->node, prefix, graph, inputs, results))) {
    return;
  }
  for (size_t index = 0; index < graph->outputs.count; index++) {
    tv_value *given = tv_expand_output(to, (int)index, results[index]);
    for (size_t later = index + 1; later < graph->outputs.count; later++) {
      results[later] = results[later] == results[index] ? given : results[later];
    }
  }
}

static void set_attribute(tv_expansion *to, const tv_attribute *attribute) {
  if (!to->status) {
    to->status = tv_node_set_attribute(to->last, attribute);
  }
}

void tv_expand_set_int(tv_expansion *to, const char *name, int64_t value) {
  set_attribute(to, &(tv_attribute){.name = name, .type = TV_ATTRIBUTE_INT, .integer = value});
}

void tv_expand_set_float(tv_expansion *to, const char *name, float value) {
  set_attribute(to, &(tv_attribute){.name = name, .type = TV_ATTRIBUTE_FLOAT, .number = value});
}

void tv_expand_set_text(tv_expansion *to, const char *name, const char *text) {
  set_attribute(to,
                &(tv_attribute){
                    .name = name, .type = TV_ATTRIBUTE_STRING, .count = (int64_t)strlen(text), .text = text});
}

void tv_expand_set_ints(tv_expansion *to, const char *name, const int64_t *values, int count) {
  set_attribute(to,
                &(tv_attribute){.name = name, .type = TV_ATTRIBUTE_INTS, .count = count, .integers = values});
}

void tv_expand_copy(tv_expansion *to, const char *names) {
  while (*names) {
    size_t length = strcspn(names, " ");
    const tv_attribute *attribute =
        tv_node_attribute(to->node, tv_phrase_format("%.*s", (int)length, names).text);
    if (attribute) {
      set_attribute(to, attribute);
    }
    names += length + (names[length] == ' ');
  }
}

tv_value *tv_expand_constant(tv_expansion *to, const tv_tensor *tensor) {
  tv_value *value = add_value(to, "constant");
  tv_constant *constant = NULL;
  if (value && tv_expand_check(to, tv_constant_create(tensor, 0, &constant))) {
    to->status = tv_graph_set_constant(to->node->graph, value, constant);
    tv_constant_release(constant);
  }
  return to->status ? NULL : value;
}

tv_value *tv_expand_scalar(tv_expansion *to, tv_dtype dtype, double value) {
  if (dtype == TV_UNDEFINED || dtype == TV_STRING) {
    tv_expand_check(to, tv_fail(TV_MODEL_ERROR, "its inputs must be numbers of a known dtype"));
    return NULL;
  }
  double element[2];
  tv_dtype_convert(1, TV_FLOAT64, &value, 1, dtype, element, 1);
  return tv_expand_constant(to, &(tv_tensor){.dtype = dtype, .data = element});
}

tv_value *tv_expand_ints(tv_expansion *to, const int64_t *values, int count) {
  return tv_expand_constant(
      to,
      &(tv_tensor){.dtype = TV_INT64, .rank = 1, .data = (void *)values, .dims = {count}, .strides = {1}});
}

static bool is_16_bit_float(const tv_value *value) {
  return value && tv_is_narrow(value->fact.type.dtype);
}

tv_value *tv_expand_scalar_like(tv_expansion *to, tv_value *like, float value) {
  if (is_16_bit_float(like)) {
    return tv_expand_cast_like(to, tv_expand_scalar(to, TV_FLOAT32, value), like);
  }
  return tv_expand_scalar(to, like ? like->fact.type.dtype : TV_UNDEFINED, value);
}

tv_value *tv_expand_cast_like(tv_expansion *to, tv_value *value, tv_value *like) {
  if (is_16_bit_float(like)) {
    return TV_EMIT(to, "CastLike", value, like);
  }
  return like ? tv_expand_cast(to, value, like->fact.type.dtype) : NULL;
}

tv_value *tv_expand_cast(tv_expansion *to, tv_value *value, tv_dtype dtype) {
  if (!value || value->fact.type.dtype == dtype) {
    return value;
  }
  tv_value *result = TV_EMIT(to, "Cast", value);
  tv_expand_set_int(to, "to", dtype);
  return result;
}
