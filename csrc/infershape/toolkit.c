// Broadcasting, reducing and format expansion.
#include <inttypes.h>
#include <string.h>

#include "infershape/shape.h"

// The size that lines up with the axis `from_end` places before the last.
static tv_dim aligned_dim(const tv_shape *shape, int from_end) {
  return from_end < shape->rank ? shape->dims[shape->rank - 1 - from_end] : tv_dim_of(1);
}

static tv_status fail_broadcast(const tv_shape *const *shapes, int first, int second, int from_end,
                                int rank) {
  return tv_fail(TV_SHAPE_ERROR,
                 "cannot broadcast input %d of shape %s with input %d of shape %s: "
                 "on axis %d (%d from the end) the sizes are %" PRId64 " and %" PRId64,
                 first, tv_shape_phrase(shapes[first]).text, second, tv_shape_phrase(shapes[second]).text,
                 rank - 1 - from_end, -1 - from_end, aligned_dim(shapes[first], from_end).value,
                 aligned_dim(shapes[second], from_end).value);
}

static tv_status broadcast_axis(tv_dims *dims, const tv_shape *const *shapes, int count, bool conservative,
                                int from_end, int rank, tv_dim *out_dim) {
  tv_dim result = tv_dim_of(1);
  int decider = -1;  // The first input whose size is known and not 1.
  bool all_known = true;
  for (int input = 0; input < count; input++) {
    tv_dim dim = aligned_dim(shapes[input], from_end);
    all_known &= tv_dim_is_known(dim);
    if (!tv_dim_is_known(dim) || dim.value == 1) {
      continue;
    }
    if (decider < 0) {
      decider = input;
      result = dim;
    } else if (dim.value != result.value) {
      return fail_broadcast(shapes, decider, input, from_end, rank);
    }
  }
  for (int input = 0; !all_known && decider < 0 && input < count; input++) {
    result = tv_dim_broadcast(dims, result, aligned_dim(shapes[input], from_end));
  }
  *out_dim = conservative && !all_known && decider >= 0 ? tv_dim_unknown() : result;
  return TV_OK;
}

tv_status tv_shape_broadcast(tv_dims *dims, const tv_shape *const *shapes, int count, bool conservative,
                             tv_shape *out_shape) {
  int rank = 0;
  bool has_rank = true;
  for (int input = 0; input < count; input++) {
    rank = shapes[input]->rank > rank ? shapes[input]->rank : rank;
    has_rank &= tv_shape_has_rank(shapes[input]);
  }
  tv_dim result[TV_MAX_RANK];
  for (int from_end = 0; from_end < rank; from_end++) {
    TV_TRY(broadcast_axis(dims, shapes, count, conservative, from_end, rank, &result[rank - 1 - from_end]));
  }
  out_shape->rank = has_rank ? rank : TV_UNKNOWN_RANK;
  for (int axis = 0; axis < rank; axis++) {
    out_shape->dims[axis] = result[axis];
  }
  return TV_OK;
}

// As in ONNX, an axis may be named more than once.
static tv_status reduced_axes(const tv_shape *shape, const tv_reduction *reduction, uint32_t *out_mask) {
  *out_mask = reduction->axis_count == 0 && !reduction->empty_means_none ? UINT32_MAX : 0;
  for (int index = 0; index < reduction->axis_count; index++) {
    int axis = 0;
    tv_status status = tv_axis_normalize(reduction->axes[index], shape->rank, &axis);
    if (status != TV_OK) {
      return tv_status_context(status, "cannot reduce shape %s over axes %s with keepdims=%s",
                               tv_shape_phrase(shape).text,
                               tv_ints_phrase(reduction->axes, reduction->axis_count).text,
                               reduction->keep_dims ? "True" : "False");
    }
    *out_mask |= 1U << axis;
  }
  return TV_OK;
}

tv_status tv_shape_reduce(const tv_shape *shape, const tv_reduction *reduction, tv_shape *out_shape) {
  tv_shape input = *shape;
  if (!tv_shape_has_rank(&input) && reduction->assumes_rank) {
    TV_TRY(tv_shape_set_unknown(&input, reduction->assumed_rank));
  }
  if (!tv_shape_has_rank(&input)) {
    bool to_scalar = reduction->axis_count == 0 && !reduction->empty_means_none && !reduction->keep_dims;
    out_shape->rank = to_scalar ? 0 : TV_UNKNOWN_RANK;
    return TV_OK;
  }
  uint32_t mask = 0;
  TV_TRY(reduced_axes(&input, reduction, &mask));
  out_shape->rank = 0;
  for (int axis = 0; axis < input.rank; axis++) {
    bool reduced = (mask >> axis) & 1;
    if (!reduced || reduction->keep_dims) {
      out_shape->dims[out_shape->rank++] = reduced ? tv_dim_of(1) : input.dims[axis];
    }
  }
  return TV_OK;
}

// What the axes of a shape of rank 0, 1, 2... mean in a format that has more.
static const char *const SHORT_FORMS[TV_AXES_COUNT][5] = {
    [TV_AXES_NCHW] = {"", "C", "CH", "CHW"},          [TV_AXES_NHWC] = {"", "C", "HW", "HWC"},
    [TV_AXES_HWCN] = {"", "C", "CN", "WCN"},          [TV_AXES_CHWN] = {"", "C", "WN", "HWN"},
    [TV_AXES_NDHWC] = {"", "C", "WC", "HWC", "DHWC"}, [TV_AXES_NCDHW] = {"", "C", "HW", "DHW", "CDHW"},
    [TV_AXES_DHWCN] = {"", "C", "CN", "WCN", "HWCN"}, [TV_AXES_DHWNC] = {"", "C", "NC", "WNC", "HWNC"},
};

tv_status tv_shape_expand_to_format(const tv_shape *shape, tv_axis_labels format, tv_shape *out_shape) {
  const char *letters = tv_axis_labels_name(format);
  int rank = (int)strlen(letters);
  if (format == TV_AXES_ND || !tv_shape_has_rank(shape) || shape->rank == rank) {
    *out_shape = *shape;
    return TV_OK;
  }
  if (shape->rank > rank) {
    return tv_fail(TV_SHAPE_ERROR, "shape %s has more axes than the %d of format %s",
                   tv_shape_phrase(shape).text, rank, letters);
  }
  const char *given = SHORT_FORMS[format][shape->rank];
  tv_shape expanded = {.rank = rank};
  for (int axis = 0; axis < rank; axis++) {
    const char *found = strchr(given, letters[axis]);
    expanded.dims[axis] = found != NULL ? shape->dims[found - given] : tv_dim_of(1);
  }
  *out_shape = expanded;
  return TV_OK;
}
