#include "passes/rewrite/fold_encoded.h"

#include "passes/rewrite/edit.h"
#include "passes/rewrite/query.h"
#include "tensor/encoded_join.h"
#include "tensor/encoded_scale.h"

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

// For a node whose result has a static shape.
static tv_status replace_encoded(tv_node *node, tv_encoding encoding, tv_constant *stored) {
  tv_tensor description;
  tv_constant *result = NULL;
  TV_TRY(tv_value_describe(node->outputs[0], &description));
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
    return replace_encoded(node, constant->encoding, constant->stored);
  }
  if (tv_is_narrow(from) && to == TV_FLOAT32) {
    return replace_encoded(node, (tv_encoding){.dtype = from}, constant);
  }
  return TV_OK;
}

// The same operator on the stored floats gives the result's.
static tv_status fold_floats(tv_node *node, tv_encoding encoding) {
  tv_edit edit = tv_edit_begin(node);
  tv_draft draft = {.op = node->op->name, .like = node};
  for (int input = 0; input < node->input_count; input++) {
    tv_value *value = tv_node_input(node, input);
    if (!tv_value_is_float(value)) {
      draft.inputs[input] = value;
    } else if (tv_edit_check(&edit, tv_graph_add_value(node->graph, value->name, &draft.inputs[input]))) {
      tv_edit_check(&edit, tv_graph_set_constant(node->graph, draft.inputs[input], value->constant->stored));
    }
  }
  tv_constant *stored = tv_value_constant(tv_edit_add(&edit, &draft));
  TV_TRY(tv_edit_finish(&edit));
  return stored != NULL ? replace_encoded(node, encoding, stored) : TV_OK;
}

// The axis along which the result's blocks run, if the node keeps the blocks whole. Otherwise -1.
static int result_axis(const tv_node *node, int axis) {
  tv_known_ints axes;
  if (tv_node_is(node, "Concat")) {
    return (tv_node_int(node, "axis") + 2) % 2 != axis ? axis : -1;
  }
  return axis >= 0 && tv_node_permutation(node, &axes) ? (int)axes.items[axis] : -1;
}

// Blocks are laid out by the order of the elements, which a Reshape keeps.
static tv_status fold_reshape(tv_node *node, const tv_constant *constant) {
  if (!tv_constant_stays_narrow(constant) || !tv_shape_is_static(tv_value_shape(node->outputs[0]))) {
    return TV_OK;
  }
  return constant->encoding.block > 0 ? replace_encoded(node, constant->encoding, constant->stored)
                                      : fold_floats(node, constant->encoding);
}

// Whether a Transpose makes (outer, length, inner) into (length, outer, inner), each being any number of
// axes.
static bool moves_lines_to_columns(const tv_node *node, const tv_constant *constant) {
  const tv_tensor *weights = &constant->tensor;
  const tv_encoding encoding = constant->encoding;
  tv_known_ints axes;
  if (!tv_node_is(node, "Transpose") || !tv_node_permutation(node, &axes) ||
      !tv_encoding_runs_along(encoding, encoding.length, encoding.inner, 0)) {
    return false;
  }
  int64_t unmoved = encoding.length;
  int64_t last_stride = INT64_MAX;
  for (int place = 0; place < axes.count; place++) {
    const int64_t size = weights->dims[axes.items[place]];
    const int64_t stride = weights->strides[axes.items[place]];
    if (size > 1 && unmoved > 1) {
      if (unmoved % size != 0 || size * stride != unmoved * encoding.inner) {
        return false;
      }
      unmoved /= size;
    } else if (size > 1) {
      if (stride > last_stride) {
        return false;
      }
      last_stride = stride;
    }
  }
  return true;
}

// For a Mul or a Div by factors that vary along one axis.
static tv_status fold_factors(tv_node *node, const tv_constant *weights) {
  tv_constant *factors = tv_value_constant(tv_node_input(node, 1));
  if (factors == NULL || factors->tensor.dtype != TV_FLOAT32 ||
      factors->tensor.rank != weights->tensor.rank) {
    return TV_OK;
  }
  const int64_t count = tv_tensor_count(&factors->tensor);
  for (int axis = 0; axis < weights->tensor.rank; axis++) {
    if (factors->tensor.dims[axis] == count && weights->tensor.dims[axis] == count &&
        tv_constant_can_scale_along(weights, axis)) {
      tv_constant *scaled = NULL;
      TV_TRY(tv_constant_scale_along(weights, axis, factors, tv_node_is(node, "Div"), &scaled));
      return replace(node, scaled);
    }
  }
  return TV_OK;
}

tv_status tv_fold_encoded(tv_node *node) {
  tv_constant *first = tv_value_constant(tv_node_input(node, 0));
  if (first == NULL || tv_node_output(node, 0) == NULL) {
    return TV_OK;
  }
  const bool widens_blocks =
      tv_node_is(node, "Cast") && first->encoding.block > 0 && tv_value_dtype(node->outputs[0]) == TV_FLOAT32;
  if (tv_node_is_added_cast(node) || widens_blocks) {
    return fold_cast(node, first);
  }
  if (tv_node_is(node, "Reshape")) {
    return fold_reshape(node, first);
  }
  if (tv_node_is(node, "Mul") || tv_node_is(node, "Div")) {
    return fold_factors(node, first);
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
  int axis = result_axis(node, block_axis(first));
  axis = axis < 0 && moves_lines_to_columns(node, first) ? 0 : axis;
  if (axis < 0) {
    return TV_OK;
  }
  tv_constant *matrix = NULL;
  TV_TRY(tv_constant_join_lines(parts, node->input_count, axis, &matrix));
  tv_status status = replace_encoded(node, matrix->encoding, matrix->stored);
  tv_constant_release(matrix);
  return status;
}
