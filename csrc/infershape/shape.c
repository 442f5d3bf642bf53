#include "infershape/shape.h"

#include <inttypes.h>

#include "infershape/expression.h"

tv_dim tv_shape_dim(const tv_shape *shape, int axis) {
  if (!tv_shape_has_rank(shape) || axis < -shape->rank || axis >= shape->rank) {
    return tv_dim_unknown();
  }
  return shape->dims[axis < 0 ? axis + shape->rank : axis];
}

void tv_shape_set_known(tv_shape *shape, int rank, const int64_t *dims) {
  shape->rank = rank;
  for (int axis = 0; axis < rank; axis++) {
    shape->dims[axis] = tv_dim_of(dims[axis]);
  }
}

static tv_status check_rank(int64_t rank) {
  if (rank > TV_MAX_RANK) {
    return tv_fail(TV_UNSUPPORTED, "a rank of %" PRId64 " is above the limit of %d", rank, TV_MAX_RANK);
  }
  return rank < TV_UNKNOWN_RANK ? tv_fail(TV_SHAPE_ERROR, "a rank of %" PRId64 " is negative", rank) : TV_OK;
}

tv_status tv_shape_set_unknown(tv_shape *shape, int64_t rank) {
  TV_TRY(check_rank(rank));
  shape->rank = (int)rank;
  for (int axis = 0; axis < rank; axis++) {
    shape->dims[axis] = tv_dim_unknown();
  }
  return TV_OK;
}

tv_status tv_shape_append(tv_shape *shape, tv_dim dim) {
  if (tv_shape_has_rank(shape)) {
    TV_TRY(check_rank(shape->rank + 1));
    shape->dims[shape->rank++] = dim;
  }
  return TV_OK;
}

void tv_shape_import(tv_dims *dims, tv_shape *shape) {
  for (int axis = 0; axis < shape->rank; axis++) {
    shape->dims[axis] = tv_dim_import(dims, shape->dims[axis]);
  }
}

bool tv_shape_is_static(const tv_shape *shape) {
  for (int axis = 0; axis < shape->rank; axis++) {
    if (!tv_dim_is_known(shape->dims[axis])) {
      return false;
    }
  }
  return tv_shape_has_rank(shape);
}

bool tv_shape_equal(const tv_shape *a, const tv_shape *b) {
  return tv_shape_assume_equal(NULL, a, b);
}

bool tv_shape_assume_equal(tv_dims *dims, const tv_shape *a, const tv_shape *b) {
  bool equal = tv_shape_has_rank(a) && a->rank == b->rank;
  for (int axis = 0; equal && axis < a->rank; axis++) {
    equal = tv_dim_can_assume_equal(dims, a->dims[axis], b->dims[axis]);
  }
  for (int axis = 0; equal && axis < a->rank; axis++) {
    equal = tv_dim_assume_equal(dims, a->dims[axis], b->dims[axis]);
  }
  return equal;
}

tv_dim tv_shape_product(tv_dims *dims, const tv_shape *shape, int begin, int end) {
  if (!tv_shape_has_rank(shape)) {
    return tv_dim_unknown();
  }
  tv_dim product = tv_dim_of(1);
  for (int axis = begin; axis < end; axis++) {
    product = tv_dim_multiply(dims, product, tv_shape_dim(shape, axis));
  }
  return product;
}

tv_phrase tv_shape_phrase(const tv_shape *shape) {
  if (!tv_shape_has_rank(shape)) {
    return tv_phrase_format("(unknown rank)");
  }
  tv_phrase sizes = {{0}};
  for (int axis = 0; axis < shape->rank; axis++) {
    sizes =
        tv_phrase_format("%s%s%s", sizes.text, axis > 0 ? ", " : "", tv_dim_phrase(shape->dims[axis]).text);
  }
  return tv_phrase_format("(%s%s)", sizes.text, shape->rank == 1 ? "," : "");
}

// Lower is better: a number, then what symbols settle, then what at least equals itself.
static int vagueness(tv_dim dim) {
  if (tv_dim_is_known(dim)) {
    return 0;
  }
  if (tv_dim_is_determined(dim)) {
    return dim.expression->polynomial ? 1 : 2;
  }
  return tv_dim_is_unknown(dim) ? 4 : 3;
}

bool tv_dim_merge(tv_dim a, tv_dim b, tv_dim *out_dim) {
  if (tv_dim_differ(a, b)) {
    return false;
  }
  *out_dim = vagueness(b) < vagueness(a) ? b : a;
  return true;
}

tv_status tv_axis_normalize(int64_t axis, int rank, int *out_axis) {
  if (axis < -rank || axis >= rank) {
    return tv_fail(TV_SHAPE_ERROR, "axis %" PRId64 " is out of range for rank %d", axis, rank);
  }
  *out_axis = (int)(axis < 0 ? axis + rank : axis);
  return TV_OK;
}

tv_status tv_axes_normalize(const int64_t *axes, int count, int rank, uint32_t *out_mask) {
  uint32_t mask = 0;
  for (int index = 0; index < count; index++) {
    int axis = 0;
    TV_TRY(tv_axis_normalize(axes[index], rank, &axis));
    if ((mask >> axis) & 1) {
      return tv_fail(TV_SHAPE_ERROR, "axes %s name axis %d twice", tv_ints_phrase(axes, count).text, axis);
    }
    mask |= 1U << axis;
  }
  *out_mask = mask;
  return TV_OK;
}
