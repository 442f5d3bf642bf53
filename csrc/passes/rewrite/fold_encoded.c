#include "passes/rewrite/fold_encoded.h"

#include "passes/rewrite/edit.h"
#include "passes/rewrite/query.h"
#include "tensor/encoded_join.h"

// Of a matrix in integer blocks: the axis along which they run. Otherwise -1.
static int block_axis(const tv_constant *constant) {
  const tv_tensor *matrix = &constant->tensor;
  for (int axis = 0; matrix->rank == 2 && axis < 2; axis++) {
    if (tv_encoding_runs_along(constant->encoding, matrix->dims[0], matrix->dims[1], axis)) {
      return axis;
    }
  }
  return -1;
}

static bool have_one_encoding(const tv_constant *a, const tv_constant *b) {
  return a->stored != NULL && a->encoding.dtype == b->encoding.dtype &&
         a->encoding.block == b->encoding.block && block_axis(a) == block_axis(b);
}

bool tv_constants_are_encoded_alike(const tv_constant *a, const tv_constant *b) {
  return have_one_encoding(a, b) || !(tv_constant_stays_narrow(a) || tv_constant_stays_narrow(b));
}

// Takes over the constant.
static tv_status replace(tv_node *node, tv_constant *result) {
  tv_graph_remove_node(node->graph, node);
  tv_status status = tv_graph_set_constant(node->graph, node->outputs[0], result);
  tv_constant_release(result);
  return status;
}

static tv_status replace_encoded(tv_node *node, const tv_tensor *shape, tv_encoding encoding,
                                 tv_constant *stored) {
  tv_tensor description;
  tv_constant *result = NULL;
  TV_TRY(tv_tensor_init(&description, tv_value_dtype(node->outputs[0]), shape->rank, shape->dims));
  TV_TRY(tv_constant_create_encoded(&description, encoding, stored, &result));
  return replace(node, result);
}

static tv_status fold_cast(tv_node *node, tv_constant *constant) {
  const tv_dtype from = constant->tensor.dtype;
  const tv_dtype to = tv_value_dtype(node->outputs[0]);
  if (constant->stored != NULL && to == constant->encoding.dtype) {
    return replace(node, tv_constant_retain(constant->stored));
  }
  if (constant->encoding.block > 0 && tv_dtypes_have(TV_FLOATS_TO_32, to)) {
    return replace_encoded(node, &constant->tensor, constant->encoding, constant->stored);
  }
  if (tv_is_narrow(from) && to == TV_FLOAT32) {
    return replace_encoded(node, &constant->tensor, (tv_encoding){.dtype = from}, constant);
  }
  return TV_OK;
}

// The same operator on the stored floats gives the result's.
static tv_status fold_floats(tv_node *node, tv_encoding encoding) {
  tv_edit edit = tv_edit_begin(node);
  tv_draft draft = {.op = node->op->name, .like = node};
  for (int input = 0; input < node->input_count; input++) {
    const tv_value *value = tv_node_input(node, input);
    if (tv_edit_check(&edit, tv_graph_add_value(node->graph, value->name, &draft.inputs[input]))) {
      tv_edit_check(&edit, tv_graph_set_constant(node->graph, draft.inputs[input], value->constant->stored));
    }
  }
  tv_constant *stored = tv_value_constant(tv_edit_add(&edit, &draft));
  TV_TRY(tv_edit_finish(&edit));
  return stored != NULL ? replace_encoded(node, &stored->tensor, encoding, stored) : TV_OK;
}

// The axis along which the result's blocks run, if the node keeps the blocks whole. Otherwise -1.
static int result_axis(const tv_node *node, int axis) {
  tv_known_ints axes;
  if (tv_node_is(node, "Concat")) {
    return (tv_node_int(node, "axis") + 2) % 2 != axis ? axis : -1;
  }
  return axis >= 0 && tv_node_permutation(node, &axes) ? (int)axes.items[axis] : -1;
}

tv_status tv_fold_encoded(tv_node *node) {
  tv_constant *first = tv_value_constant(tv_node_input(node, 0));
  if (first == NULL || tv_node_output(node, 0) == NULL) {
    return TV_OK;
  }
  if (tv_node_is_added_cast(node)) {
    return fold_cast(node, first);
  }
  if (first->stored == NULL || node->input_count > TV_MAX_JOINED ||
      !(tv_node_is(node, "Transpose") || tv_node_is(node, "Concat"))) {
    return TV_OK;
  }
  tv_constant *parts[TV_MAX_JOINED];
  for (int input = 0; input < node->input_count; input++) {
    parts[input] = tv_value_constant(tv_node_input(node, input));
    if (parts[input] == NULL || !have_one_encoding(first, parts[input])) {
      return TV_OK;
    }
  }
  if (tv_dtype_is_float(first->encoding.dtype)) {
    return fold_floats(node, first->encoding);
  }
  const int axis = result_axis(node, block_axis(first));
  tv_constant *result = NULL;
  TV_TRY(axis >= 0 ? tv_constant_join_lines(parts, node->input_count, axis, &result) : TV_OK);
  return result != NULL ? replace(node, result) : TV_OK;
}
