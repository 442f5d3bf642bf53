#include "ops/movement.h"

#include <inttypes.h>

tv_status tv_infer_check_overflow(const tv_infer *infer) {
  const tv_shape *shape = tv_infer_output_shape(infer, 0);
  if (!infer->dims && !tv_shape_is_static(shape)) {
    return tv_fail(TV_LIMIT_ERROR, "a size of the output's shape %s overflows", tv_shape_phrase(shape).text);
  }
  return TV_OK;
}

tv_status tv_infer_axis(const tv_infer *infer, int rank, int *out_axis) {
  return tv_axis_normalize(tv_node_int(infer->node, "axis"), rank, out_axis);
}

int tv_node_axis(const tv_node *node, int rank) {
  const int64_t axis = tv_node_int(node, "axis");
  return (int)(axis < 0 ? axis + rank : axis);
}

tv_status tv_infer_spelled_shape(const tv_infer *infer, int input, tv_shape *out_shape) {
  tv_int_list sizes;
  TV_TRY(tv_infer_int_list(infer, input, NULL, &sizes));
  TV_TRY(tv_shape_set_unknown(out_shape, sizes.count));
  for (int axis = 0; axis < sizes.count; axis++) {
    out_shape->dims[axis] = sizes.items[axis];
  }
  for (int axis = 0; axis < sizes.count; axis++) {
    if (tv_dim_upper_bound(sizes.items[axis]) < 0) {
      return tv_fail(TV_SHAPE_ERROR, "the shape %s has a negative size", tv_shape_phrase(out_shape).text);
    }
  }
  return TV_OK;
}

tv_status tv_infer_dtype_attribute(tv_infer *infer, const char *name, tv_dtype fallback) {
  const tv_attribute *attribute = tv_node_attribute(infer->node, name);
  const int64_t number = attribute ? attribute->integer : (int64_t)fallback;
  const tv_dtypes allowed = infer->node->op->outputs[0].dtypes;
  if (!tv_dtype_is_valid(number)) {
    return tv_fail(TV_MODEL_ERROR, "attribute '%s' is %" PRId64 ", which names no dtype", name, number);
  }
  if (!tv_dtypes_have(allowed, (tv_dtype)number)) {
    return tv_fail(TV_MODEL_ERROR, "the output would be %s, but attribute '%s' must choose %s",
                   tv_dtype_name((tv_dtype)number), name, tv_dtypes_phrase(allowed).text);
  }
  infer->outputs[0].type.dtype = (tv_dtype)number;
  return TV_OK;
}

bool tv_fact_describe(const tv_fact *fact, tv_tensor *out_tensor) {
  const tv_shape *shape = &fact->type.shape;
  if (!tv_shape_is_static(shape)) {
    return false;
  }
  int64_t dims[TV_MAX_RANK];
  for (int axis = 0; axis < shape->rank; axis++) {
    dims[axis] = shape->dims[axis].value;
  }
  tv_status status = tv_tensor_init(out_tensor, fact->type.dtype, shape->rank, dims);
  const bool described = status == TV_OK;
  tv_status_free(status);
  return described;
}

void tv_track_strided(const tv_infer *infer, const tv_tensor *view, int64_t offset, tv_dim *out_elements) {
  for (int64_t index = 0; index < tv_tensor_count(view); index++) {
    int64_t position = offset;
    int64_t rest = index;
    for (int axis = view->rank - 1; axis >= 0; axis--) {
      position += rest % view->dims[axis] * view->strides[axis];
      rest /= view->dims[axis];
    }
    out_elements[index] = tv_fact_element(infer->inputs[0], position);
  }
}

void tv_track_view(const tv_infer *infer, tv_view_rule rule, tv_dim *out_elements) {
  tv_tensor input;
  tv_tensor output;
  if (tv_fact_describe(infer->inputs[0], &input) && tv_fact_describe(&infer->outputs[0], &output)) {
    const int64_t offset = rule(infer, &input, &output);
    tv_track_strided(infer, &output, offset, out_elements);
  }
}
