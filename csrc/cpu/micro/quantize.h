// Between floats, bytes, and the integer sums of dot.h. Rounding is to nearest even.
#pragma once

#include <stdbool.h>
#include <stdint.h>

#include "cpu/micro/dot.h"
#include "cpu/micro/micro.h"

// A number of steps becomes the byte round(clamp(steps, low, high)) + zero_point, signed or not.
typedef struct tv_byte_range {
  float low;
  float high;
  int32_t zero_point;
} tv_byte_range;

// Each sum becomes sum * scales[column] + shifts[column].
typedef struct tv_rescale {
  const int32_t *sums;  // As dot.h leaves them.
  int64_t rows;
  int64_t columns;
  const float *scales;  // Both readable to whole vectors.
  const float *shifts;
  void *y;
  int64_t y_stride;
  const void *residual;  // Optional; of the same type as `y`.
  int64_t residual_stride;

  // For bytes. With a residual, which is unsigned, the steps are
  //   round(clamp(rescaled sum, sum_low, sum_high)) * sum_scale + residual * residual_scale + residual_shift
  tv_byte_range range;
  float sum_low;
  float sum_high;
  float sum_scale;
  float residual_scale;
  float residual_shift;
} tv_rescale;

typedef struct tv_micro_quantize {
  // The steps are x / scale; a NaN gives the lowest.
  void (*quantize)(const float *x, int64_t count, float scale, const tv_byte_range *range, uint8_t *y);
  // The same for a range of any width, with the stored numbers left as floats.
  void (*round)(const float *x, int64_t count, float scale, const tv_byte_range *range, float *y);
  void (*dequantize)(const void *x, bool is_signed, int64_t count, float scale, float zero_point, float *y);
  // Widens [bounds[0], bounds[1]] to take in the numbers. Ignores NaNs.
  void (*extend_bounds)(const float *x, int64_t count, float *bounds);
  void (*to_floats)(const tv_rescale *rescale);
  void (*to_bytes)(const tv_rescale *rescale);
} tv_micro_quantize;
