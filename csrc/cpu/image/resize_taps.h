// Which inputs each output of a Resize reads along one axis, and with what weights.
#pragma once

#include "base/threads.h"
#include "ops/resize.h"

typedef struct tv_resize_taps {
  int64_t outputs;
  int64_t count;     // For each output.
  int64_t *offsets;  // (outputs, count), in elements.
  double *weights;   // The same; NULL for nearest sampling.
  bool *outside;     // Optional: which outputs take the extrapolation value.
} tv_resize_taps;

// Whether every output is the input at its own place.
bool tv_resize_axis_is_identity(const tv_resize_axis *axis);

// `stride` is the input's along the axis, which must not be empty. An interruption is an error.
TV_MUST_USE tv_status tv_resize_taps_make(const tv_node *node, const tv_resize_axis *axis, int64_t stride,
                                          tv_region *region, tv_team *team, tv_resize_taps *out_taps);
