// What makes a product a quantised one. A and B are then bytes, signed or not, the bias is int32, and
//
//   sum    = (A - a_zero_point) (B - b_zero_point) + bias       exactly, in 32 bits that wrap
//   real   = epilogue(sum * a_scale * b_scale + shift + offset + residual)
//   result = table[round(real / c_scale) + c_zero_point]        saturated first
//
// The type of C says how far that goes: int32 takes the sum, float32 the real number, and a byte the result.
#pragma once

#include "tensor/dtype.h"

// For sharing the work.
enum {
  TV_GEMM_RESCALING_COST = 32,        // of a sum, in multiplies
  TV_GEMM_LEAST_QUANTIZED_ROWS = 96,  // in a share by rows, since each works out all columns' terms again
};

// So many rows at one end of A have only padding in so many segments at that end.
typedef struct tv_gemm_margin {
  int64_t rows;
  int64_t segments;
} tv_gemm_margin;

typedef struct tv_gemm_quantization {
  int32_t a_zero_point;
  float a_scale;
  tv_gemm_margin margins[2];  // optional: at the start, and at the end

  // With a stride of 1 there is one for each column, and with 0 one for all.
  const uint8_t *b_zero_points;  // optional; of the type that B had before it was packed
  int64_t b_zero_point_stride;
  bool b_is_unsigned;
  const float *b_scales;  // not needed for int32
  int64_t b_scale_stride;
  const float *shifts;  // optional: one for each column

  int32_t c_zero_point;
  float c_scale;
  const uint8_t *table;  // optional: 256 bytes

  // A residual is float32. Or, for a C of bytes and an epilogue that only clamps, it is uint8 with this scale
  // and zero point. What it is added to is then first rounded to a multiple of `sum_scale`, from `sum_low` to
  // `sum_high` times that.
  float residual_scale;
  float residual_zero_point;
  float sum_scale;
  float sum_low;
  float sum_high;

  // Optional: one for each column. What they are added to is rounded likewise, by the next three.
  const float *offsets;
  float product_scale;
  float product_low;
  float product_high;

  // Optional: takes over from that column on, which is a multiple of 64.
  const struct tv_gemm_quantization *next;
  int64_t next_column;
} tv_gemm_quantization;
