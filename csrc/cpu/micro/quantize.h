// Between floats, bytes, and the integer sums of their products. Rounding is to nearest even.
#pragma once

#include <stdbool.h>
#include <stdint.h>

#include "cpu/micro/micro.h"
#include "tensor/dtype.h"

// The sums that are made, and then rescaled, at a time. They stay in the first-level cache in between.
enum { TV_SUM_ROWS = 24, TV_SUM_COLUMNS = 64 };

// A number of steps becomes the byte round(clamp(steps, low, high)) + zero_point, signed or not.
typedef struct tv_byte_range {
  float low;
  float high;
  int32_t zero_point;
} tv_byte_range;

// All that an integer type of at most 16 bits holds.
static inline tv_byte_range tv_quantized_range(tv_dtype dtype, int32_t zero_point) {
  const int count = 1 << tv_dtype_bits(dtype);
  const int lowest = (tv_dtype_is_signed(dtype) ? -count / 2 : 0) - zero_point;
  return (tv_byte_range){(float)lowest, (float)(lowest + count - 1), zero_point};
}

// Each sum becomes sum * scales[column] + shifts[column].
typedef struct tv_rescale {
  const int32_t *sums;  // Their rows are TV_SUM_COLUMNS apart.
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
  // Turns int8 into uint8 that is 128 higher, or back.
  void (*flip_signs)(const uint8_t *x, int64_t count, uint8_t *y);
  // Of `segment_count` runs of bytes, at these offsets. It wraps.
  uint32_t (*sum_bytes)(const uint8_t *x, const int64_t *segments, int64_t segment_count, int64_t length);
  // sums[r][c] -= row_factors[r] * column_factors[c], in whole vectors of rows that lie as in a tv_rescale.
  void (*subtract_outer)(int32_t *sums, int64_t rows, int64_t columns, const uint32_t *row_factors,
                         const int32_t *column_factors);
  void (*to_floats)(const tv_rescale *rescale);
  void (*to_bytes)(const tv_rescale *rescale);
} tv_micro_quantize;
