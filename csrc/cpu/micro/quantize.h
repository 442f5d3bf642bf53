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
  // Optional, and as readable. The rescaled sum then becomes
  //   round(clamp(rescaled sum, product_low, product_high)) * product_scale + offsets[column]
  const float *offsets;
  float product_low;
  float product_high;
  float product_scale;
  void *y;
  int64_t y_stride;
  const void *residual;  // Optional; of the same type as `y`.
  int64_t residual_stride;

  // For bytes. The range is not empty. With a residual, which is unsigned, the steps are
  //   round(clamp(rescaled sum, sum_low, sum_high)) * sum_scale + residual * residual_scale + residual_shift
  tv_byte_range range;
  float sum_low;
  float sum_high;
  float sum_scale;
  float residual_scale;
  float residual_shift;
  // Without one, they may be multiplied by clamp(alpha * steps + beta, 0, 1): a hard swish.
  bool gates;
  float alpha;
  float beta;
} tv_rescale;

// What TV_SUM_COLUMNS columns of a quantised product start from, and are rescaled by:
//
//   starts = bias - a_zero_point * weight_sums
//   scales = a_scale * b_scales / unit
//   shifts = the given shifts / unit
//   offsets = the given offsets / offset_unit
typedef struct tv_rescale_terms {
  int64_t columns;
  const int32_t *bias;         // optional
  const int32_t *weight_sums;  // readable to whole vectors
  uint32_t a_zero_point;
  const float *b_scales;  // NULL if only the starts are wanted
  bool has_one_scale;
  float a_scale;
  float unit;
  const float *shifts;   // optional
  const float *offsets;  // optional
  float offset_unit;
} tv_rescale_terms;

// One line of a pooling of channels-last bytes: each output is the largest of `taps` pixels in each line.
typedef struct tv_byte_windows {
  const uint8_t *x;
  const int64_t *lines;  // offsets
  int64_t line_count;
  int64_t taps;
  int64_t tap_step;
  int64_t outputs;
  int64_t output_step;
  int64_t channels;
  uint8_t flip;  // makes a byte unsigned
  uint8_t *y;
  int64_t y_stride;
} tv_byte_windows;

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
  // As `to_bytes`, from steps that are these floats times `scale`. Their rows are whole vectors, `stride`
  // apart.
  void (*floats_to_bytes)(const tv_rescale *rescale, const float *x, int64_t stride, float scale);
  // Writes whole vectors.
  void (*find_terms)(const tv_rescale_terms *terms, int32_t *starts, float *scales, float *shifts,
                     float *offsets);
  void (*largest)(const tv_byte_windows *windows);
  // y[3 i + c] = x[c * plane + i] ^ flip
  void (*interleave_colours)(const uint8_t *x, int64_t plane, int64_t count, uint8_t flip, uint8_t *y);
} tv_micro_quantize;
