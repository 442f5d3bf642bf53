// Resize and Upsample: where each output position lies in the input.
#pragma once

#include "graph/infer.h"

typedef struct tv_resize_axis {
  int64_t input;
  int64_t output;
  // The scale is their quotient. Kept apart, whole sizes give exact positions, ties included.
  double scaled;
  double unscaled;
  bool from_scale;  // The node gave a float32 scale, and not a size.
  double start;     // The region of interest, from 0 to 1.
  double end;
} tv_resize_axis;

// Fills one entry for each of the input's axes. For a shape plan.
void tv_resize_axes(const tv_infer *infer, tv_resize_axis *out_axes);
