// This folder has symbolic sizes and the arithmetic on them. Start with dim.h, which says what a size can be.
// The files behind it keep each expression in one normal form, and bound, compare and evaluate it.
//
// This file has shapes, and the toolkit that operators infer them with. It infers what can be inferred, marks
// the rest unknown, and refuses only what is certainly wrong. Zero is a size like any other.
#pragma once

#include "infershape/dim.h"
#include "tensor/axis_labels.h"
#include "tensor/tensor.h"

#define TV_UNKNOWN_RANK (-1)

typedef struct tv_shape {
  int rank;
  tv_dim dims[TV_MAX_RANK];
} tv_shape;

static inline bool tv_shape_has_rank(const tv_shape *shape) {
  return shape->rank != TV_UNKNOWN_RANK;
}

// The size of an axis, counted from the end if negative. Unknown if the rank is, or has no such axis.
tv_dim tv_shape_dim(const tv_shape *shape, int axis);
void tv_shape_set_known(tv_shape *shape, int rank, const int64_t *dims);
// `rank` unknown sizes, or TV_UNKNOWN_RANK. Like tv_shape_append, it fails past TV_MAX_RANK.
TV_MUST_USE tv_status tv_shape_set_unknown(tv_shape *shape, int64_t rank);
TV_MUST_USE tv_status tv_shape_append(tv_shape *shape, tv_dim dim);
void tv_shape_import(tv_dims *dims, tv_shape *shape);  // As tv_dim_import, in place.
bool tv_shape_is_static(const tv_shape *shape);
bool tv_shape_equal(const tv_shape *a, const tv_shape *b);  // Certainly.
// As tv_dim_assume_equal, for all axes or none.
bool tv_shape_assume_equal(tv_dims *dims, const tv_shape *a, const tv_shape *b);
tv_dim tv_shape_product(tv_dims *dims, const tv_shape *shape, int begin, int end);
tv_phrase tv_shape_phrase(const tv_shape *shape);  // "(batch, 3, ?)"

// For two sizes that must be equal: false if they cannot be, or else the better known of them.
bool tv_dim_merge(tv_dim a, tv_dim b, tv_dim *out_dim);
// Turns an axis in [-rank, rank) into one in [0, rank). Anything else is a TV_SHAPE_ERROR.
TV_MUST_USE tv_status tv_axis_normalize(int64_t axis, int rank, int *out_axis);
// The same for a list without repeats, giving one bit for each axis.
TV_MUST_USE tv_status tv_axes_normalize(const int64_t *axes, int count, int rank, uint32_t *out_mask);

// Aligns the shapes from the right. An unknown size with 3 gives 3, since no other size could run;
// `conservative` leaves it unknown. `out_shape` may be one of the inputs.
TV_MUST_USE tv_status tv_shape_broadcast(tv_dims *dims, const tv_shape *const *shapes, int count,
                                         bool conservative, tv_shape *out_shape);

typedef struct tv_reduction {
  const int64_t *axes;
  int axis_count;
  bool keep_dims;
  bool empty_means_none;  // Otherwise an empty list of axes means all of them.
  bool assumes_rank;      // Whether to proceed, where the rank is unknown, as if it were `assumed_rank`.
  int assumed_rank;
} tv_reduction;

TV_MUST_USE tv_status tv_shape_reduce(const tv_shape *shape, const tv_reduction *reduction,
                                      tv_shape *out_shape);
// Pads a shape that is shorter than its format with ones.
TV_MUST_USE tv_status tv_shape_expand_to_format(const tv_shape *shape, tv_axis_labels format,
                                                tv_shape *out_shape);
