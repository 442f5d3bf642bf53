// Passes over a run of channels-last pixels in float32, float16 or bfloat16. Strides count elements.
#pragma once

#include "cpu/micro/narrow.h"

typedef struct tv_pixels {
  tv_dtype dtype;
  void *data;
  int64_t stride;
} tv_pixels;

typedef struct tv_micro_pixels {
  // y = x * gate, where `gate` has a float for each channel, or is NULL. `y` may be `x`.
  void (*convert)(const tv_pixels *x, const float *gate, const tv_pixels *y, int64_t count, int64_t channels);
  // Rounds float32 pixels in place to what float16 can hold.
  void (*round_to_float16)(const tv_pixels *x, int64_t count, int64_t channels);
  // Each channel's sum. The order of its additions depends only on `count`.
  void (*sum)(const tv_pixels *x, int64_t count, int64_t channels, float *out_sums);
  // Copies the rows of a panel of weights, whole vectors wide, each multiplied by its `split_k` factors.
  void (*scale_panel)(const float *panel, const float *factors, int split_k, int64_t rows, int64_t width,
                      float *target);
} tv_micro_pixels;
