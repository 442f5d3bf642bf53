// Checks a fed value's shape, and recognises the usual mistakes.
#include "runtime/model.h"

static bool fits(const tv_shape *declared, int rank, const int64_t *dims) {
  bool same = declared->rank == rank;
  for (int axis = 0; same && axis < rank; axis++) {
    same = !tv_dim_is_known(declared->dims[axis]) || declared->dims[axis].value == dims[axis];
  }
  return same;
}

// Whether the value would fit with its axes in this order, after `added` axes of size 1.
static bool fits_as(const tv_shape *declared, const tv_tensor *value, int added, const int64_t *order) {
  int64_t dims[TV_MAX_RANK + 1] = {1};
  for (int axis = 0; axis < value->rank; axis++) {
    dims[added + axis] = value->dims[order[axis]];
  }
  return fits(declared, added + value->rank, dims);
}

// The order that takes one axis to another place.
static void move_axis(int rank, int from, int to, int64_t *out_order) {
  for (int axis = 0, next = 0; axis < rank; axis++) {
    next += next == from;
    out_order[axis] = axis == to ? from : next++;
  }
}

static tv_phrase likely_fix(const tv_shape *declared, const tv_tensor *value) {
  int rank = value->rank;
  int added = declared->rank == rank + 1;
  int64_t order[TV_MAX_RANK];
  move_axis(rank, 0, 0, order);
  if (added && fits_as(declared, value, added, order)) {
    return tv_phrase_format("; the batch axis seems to be missing: add it, in NumPy with [None]");
  }
  int channels = 1 - added;
  for (int to_first = 1; to_first >= 0 && rank + added >= 4; to_first--) {
    move_axis(rank, to_first ? rank - 1 : channels, to_first ? channels : rank - 1, order);
    if (fits_as(declared, value, added, order)) {
      return tv_phrase_format(
          "; that looks like %s, and the model takes %s%s: reorder the axes, in NumPy with .transpose%s%s",
          to_first ? "NHWC" : "NCHW", to_first ? "NCHW" : "NHWC", added ? " with a batch axis" : "",
          tv_ints_phrase(order, rank).text, added ? "[None]" : "");
    }
  }
  if (rank > 0 && value->dims[0] == 1 && fits(declared, rank - 1, value->dims + 1)) {
    return tv_phrase_format("; it has one axis too many: drop the first, in NumPy with [0]");
  }
  return tv_phrase_format("%s", declared->rank == rank
                                    ? "; model.resize, or tolva_model_resize in C, can change a fixed size"
                                    : "");
}

// An input that was declared with a shape shorter than its format may also be fed that way.
static void expand_to_format(const tv_type *type, tv_tensor *value) {
  if (type->format == TV_AXES_ND || value->kind != TV_TENSOR || value->rank >= type->shape.rank) {
    return;
  }
  tv_shape shape = {.rank = value->rank};
  for (int axis = 0; axis < value->rank; axis++) {
    shape.dims[axis] = tv_dim_unknown();
  }
  tv_status_free(tv_shape_expand_to_format(&shape, type->format, &shape));
  tv_tensor expanded = *value;
  expanded.rank = shape.rank;
  for (int axis = 0, given = 0; axis < shape.rank; axis++) {
    bool padded = tv_dim_is_known(shape.dims[axis]);
    if (padded && !tv_dim_is(tv_shape_dim(&type->shape, axis), 1)) {
      return;
    }
    expanded.dims[axis] = padded ? 1 : value->dims[given++];
  }
  tv_tensor_set_order(&expanded, tv_order_row_major());
  *value = fits(&type->shape, expanded.rank, expanded.dims) ? expanded : *value;
}

tv_status tv_input_check(const tv_value *input, tv_tensor *value) {
  const tv_shape *declared = &input->fact.type.shape;
  expand_to_format(&input->fact.type, value);
  if (value->kind != TV_TENSOR || !tv_shape_has_rank(declared) || fits(declared, value->rank, value->dims)) {
    return TV_OK;
  }
  if (declared->rank != value->rank) {
    return tv_fail(TV_INPUT_ERROR,
                   "input '%s': expected rank %d, with shape %s, but got rank %d, with shape %s%s",
                   input->name, declared->rank, tv_shape_phrase(declared).text, value->rank,
                   tv_ints_phrase(value->dims, value->rank).text, likely_fix(declared, value).text);
  }
  return tv_fail(TV_INPUT_ERROR, "input '%s': expected shape %s, but got %s%s", input->name,
                 tv_shape_phrase(declared).text, tv_ints_phrase(value->dims, value->rank).text,
                 likely_fix(declared, value).text);
}
