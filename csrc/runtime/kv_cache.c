#include "runtime/kv_cache.h"

#include <string.h>

#include "base/checked.h"
#include "ops/control.h"

static int plain_rank(const tv_value *value) {
  const tv_type *type = &value->fact.type;
  return type->kind == TV_TENSOR && !type->optional ? type->shape.rank : TV_UNKNOWN_RANK;
}

// The axis along which the output is provably longer than the input, or TV_NO_AXIS.
static int growing_axis(const tv_value *input, const tv_value *output) {
  int rank = plain_rank(input) == plain_rank(output) ? plain_rank(input) : 0;
  for (int axis = 0; axis < rank; axis++) {
    tv_dim before = input->fact.type.shape.dims[axis];
    tv_dim after = output->fact.type.shape.dims[axis];
    if (!tv_dim_is_known(before) && !tv_dim_equal(before, after) && tv_dim_at_most(before, after)) {
      return axis;
    }
  }
  return TV_NO_AXIS;
}

// What a node's output is appended to: Concat's first input, or the `past_key` of a `present_key`.
static const tv_value *appended_to(const tv_value *value) {
  static const char past[] = "past";
  static const char present[] = "present";
  const tv_node *node = value->producer;
  if (!node || tv_op_is(node->op, NULL, "Concat")) {
    return node ? tv_node_input(node, 0) : NULL;
  }
  const tv_port *output = tv_op_output(node->op, value->output_index);
  for (int input = 0;
       output && strncmp(output->name, present, strlen(present)) == 0 && input < node->input_count; input++) {
    const tv_port *port = tv_op_input(node->op, input);
    if (port && strncmp(port->name, past, strlen(past)) == 0 &&
        strcmp(port->name + strlen(past), output->name + strlen(present)) == 0) {
      return tv_node_input(node, input);
    }
  }
  return NULL;
}

// A model in 16 bits has casts around its caches.
static const tv_value *origin_of(const tv_value *value) {
  while (value && value->producer &&
         (tv_op_is(value->producer->op, NULL, "Identity") || tv_op_is(value->producer->op, NULL, "Cast"))) {
    value = tv_node_input(value->producer, 0);
  }
  return value;
}

// The input by which a branch reads that value, or NULL.
static const tv_value *reader_in(const tv_node *node, const tv_graph *branch, const tv_value *outer) {
  for (int capture = 0; capture < node->capture_count; capture++) {
    const tv_value *inner = branch->inputs.items[capture];
    if (origin_of(node->inputs[node->input_count + capture].value) == outer &&
        inner->use_count + inner->output_count > 0) {
      return inner;
    }
  }
  return NULL;
}

// A bit for the succession on each way through the graph's branches.
static unsigned find_successions(const tv_value *input, const tv_value *output, int *axis) {
  output = origin_of(output);
  const tv_node *node = output->producer;
  if (node && tv_op_is(node->op, NULL, "If")) {
    unsigned found = 0;
    for (int condition = 0; condition < 2; condition++) {
      const tv_graph *branch = tv_node_body(node, tv_if_branch_name(condition));
      const tv_value *inner = reader_in(node, branch, input);
      const tv_value *result = branch->outputs.items[output->output_index].value;
      if (inner) {
        found |= tv_fact_count(&origin_of(result)->fact) == 0 ? 1U << TV_PLACEHOLDER
                                                              : find_successions(inner, result, axis);
      }
    }
    return found;
  }
  const int grows = growing_axis(input, output);
  *axis = grows != TV_NO_AXIS ? grows : *axis;
  return 1U << (output == input ? TV_PASSED_ALONG
                                : (origin_of(appended_to(output)) == input ? TV_APPENDED : TV_COMPUTED));
}

tv_succession tv_succession_of(const tv_value *input, const tv_value *output, int *out_axis) {
  *out_axis = growing_axis(input, output);
  const unsigned found = find_successions(input, output, out_axis);
  return __builtin_popcount(found) == 1 ? (tv_succession)__builtin_ctz(found) : TV_COMPUTED;
}

int tv_find_kv_caches(const tv_graph *graph, tv_kv_cache *out_caches) {
  for (size_t input = 0; input < graph->inputs.count; input++) {
    out_caches[input] = (tv_kv_cache){.axis = TV_NO_AXIS};
  }
  int count = 0;
  for (size_t output = 0; output < graph->outputs.count; output++) {
    const tv_value *present = graph->outputs.items[output].value;
    const tv_value *past = appended_to(present);
    int axis = past && past->is_input ? growing_axis(past, present) : TV_NO_AXIS;
    for (size_t input = 0; axis != TV_NO_AXIS && input < graph->inputs.count; input++) {
      if (graph->inputs.items[input] == past && out_caches[input].axis == TV_NO_AXIS) {
        out_caches[input] = (tv_kv_cache){.axis = axis, .output = (int)output};
        count++;
      }
    }
  }
  return count;
}

int64_t tv_find_dynamic_axes(const tv_graph *graph, const tv_kv_cache *caches, const tv_tensor *inputs,
                             uint32_t *out_axes) {
  int64_t length = 0;
  for (size_t index = 0; index < graph->inputs.count; index++) {
    bool is_cache = caches[index].axis != TV_NO_AXIS;
    out_axes[index] = is_cache ? 1U << caches[index].axis : 0;
    length = tv_max(length, is_cache ? inputs[index].dims[caches[index].axis] : 0);
  }
  // What is fed beside the caches, and is longer, is taken to grow with them: a mask over past and present. A
  // wrong guess costs only speed.
  for (size_t index = 0; length > 0 && index < graph->inputs.count; index++) {
    const tv_value *input = graph->inputs.items[index];
    for (int axis = 0; caches[index].axis == TV_NO_AXIS && axis < plain_rank(input); axis++) {
      bool grows = !tv_dim_is_known(input->fact.type.shape.dims[axis]) && inputs[index].dims[axis] > length;
      out_axes[index] |= (uint32_t)grows << axis;
    }
  }
  return length;
}
