// Only the last position's logits choose the next token. The steps that lead to them work on each position
// apart, as far back as the last attention, so a slice moves up to there.
#include "graph/infer.h"
#include "passes/decoding/decoding.h"
#include "passes/precision/nbits.h"
#include "passes/rewrite/edit.h"
#include "passes/rewrite/query.h"

// Whether all the operands from `first` to `last` that it has are constant.
static bool has_constants(const tv_node *node, int first, int last) {
  bool has = true;
  for (int index = first; index <= last; index++) {
    has &= tv_node_input(node, index) == NULL || tv_value_constant(tv_node_input(node, index)) != NULL;
  }
  return has;
}

static bool is_product_with_weights(const tv_node *node) {
  const bool multiplies = tv_node_is(node, "MatMul") || tv_node_is(node, "FusedMatMul") ||
                          tv_node_is(node, "WideningMatMul") || tv_node_is(node, "MatMulChain");
  return tv_node_is_nbits(node) ? has_constants(node, 1, node->input_count - 1)
                                : multiplies && has_constants(node, 1, 1);
}

// Positions are the last axis but one. Their number is symbolic, so no constant has an entry for each.
static bool works_on_each_position(const tv_node *node, const tv_dim positions) {
  const tv_value *result = tv_node_output(node, 0);
  if (!tv_node_is_plain(node) || result == NULL || tv_value_shape(result)->rank != 3 ||
      !tv_dim_equal(tv_value_shape(result)->dims[1], positions)) {
    return false;
  }
  const bool has_axis = tv_node_is(node, "LayerNormalization") || tv_node_is(node, "RMSNormalization") ||
                        tv_node_is(node, "Split");
  return has_axis ? tv_node_works_on_last_axis(node)
                  : (node->op->flags & TV_OP_ELEMENTWISE) || is_product_with_weights(node) ||
                        tv_node_is(node, "SwiGLU") || tv_node_is(node, "GeGLU") || tv_node_is(node, "Cast");
}

// `is_short` tells by a node's id whether it computes only the last position.
static bool only_last_is_read(const tv_node *node, const tv_value *logits, const bool *is_short) {
  for (int index = 0; index < node->output_count; index++) {
    const tv_value *output = node->outputs[index];
    if (output != NULL && output->output_count > (output == logits)) {
      return false;
    }
    for (const tv_use *use = output != NULL ? output->uses : NULL; use != NULL; use = use->next) {
      if (!is_short[use->node->id]) {
        return false;
      }
    }
  }
  return true;
}

static tv_status slice_inputs(tv_node *node, const bool *is_short) {
  tv_edit edit = tv_edit_begin(node);
  for (int index = 0; index < node->input_count; index++) {
    tv_value *input = tv_node_input(node, index);
    if (input == NULL || tv_value_constant(input) != NULL || tv_value_shape(input)->rank < 2 ||
        (input->producer != NULL && is_short[input->producer->id])) {
      continue;
    }
    tv_value *last =
        TV_ADD(&edit, "Slice",
               {input, tv_edit_ints(&edit, &(int64_t){-1}, 1), tv_edit_ints(&edit, &(int64_t){INT64_MAX}, 1),
                tv_edit_ints(&edit, &(int64_t){-2}, 1)});
    if (last != NULL) {
      last->producer->precision = TV_UNDEFINED;
      last->producer->sources = NULL;
      tv_node_set_input(node, index, last);
    }
  }
  TV_TRY(tv_edit_finish(&edit));
  return tv_node_infer(node);
}

tv_status tv_keep_last_position(tv_graph *graph, tv_value *logits) {
  const tv_shape *shape = tv_value_shape(logits);
  if (shape->rank != 3 || tv_dim_is_known(shape->dims[1])) {
    return TV_OK;
  }
  const tv_dim positions = shape->dims[1];
  const int count = graph->node_count;
  bool *is_short = tv_allocate((size_t)count, sizeof *is_short);
  if (is_short == NULL) {
    return tv_out_of_memory();
  }
  for (const tv_node *node = graph->last; node != NULL; node = node->previous) {
    is_short[node->id] = works_on_each_position(node, positions) && only_last_is_read(node, logits, is_short);
  }
  tv_status status = TV_OK;
  for (tv_node *node = graph->first; !status && node != NULL; node = node->next) {
    status = is_short[node->id] ? slice_inputs(node, is_short) : TV_OK;
  }
  tv_free(is_short);
  return status;
}
