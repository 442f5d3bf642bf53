// Products of quantised operands: ONNX's four operators, and the fused QuantizedConv and QuantizedMatMul,
// which can say all that those do. With each optional part left out where its input is absent:
//
//   sum    = (x - x_zero_point) (w - w_zero_point) + bias       exactly, in int32
//   real   = epilogue(sum * x_scale * w_scale + shift + offsets + residual)
//   result = table[quantize(real, y_scale, y_zero_point)]
//
// It rounds where the operators that were fused would have. What a residual of bytes is added to is first
// rounded to a multiple of `sum_scale`, from `sum_low` to `sum_high` times that. The attributes that begin
// with "product_" say the same of what the offsets are added to.
#pragma once

#include "graph/infer.h"

// The fused operators' inputs. QLinearConv and QLinearMatMul have the first ones.
typedef enum tv_quantized_role {
  TV_QUANTIZED_X,
  TV_QUANTIZED_X_SCALE,
  TV_QUANTIZED_X_ZERO_POINT,
  TV_QUANTIZED_W,
  TV_QUANTIZED_W_SCALE,
  TV_QUANTIZED_W_ZERO_POINT,
  TV_QUANTIZED_Y_SCALE,
  TV_QUANTIZED_Y_ZERO_POINT,
  TV_QUANTIZED_BIAS,
  TV_QUANTIZED_SHIFT,
  TV_QUANTIZED_RESIDUAL,
  TV_QUANTIZED_OFFSETS,
  TV_QUANTIZED_TABLE,
  TV_QUANTIZED_ROLE_COUNT,
} tv_quantized_role;

// A QuantizedMatMul that stands for several has these numbers in "parts" for each of them but the first. They
// replace its own from some column on, which is given in units.
enum {
  TV_ROUNDING_FIRST_UNIT,
  TV_ROUNDING_PRODUCT_SCALE,
  TV_ROUNDING_PRODUCT_LOW,
  TV_ROUNDING_PRODUCT_HIGH,
  TV_ROUNDING_Y_SCALE,
  TV_ROUNDING_Y_ZERO_POINT,
  TV_ROUNDING_NUMBERS,
};
enum { TV_QUANTIZED_MAX_PARTS = 4, TV_QUANTIZED_PART_UNIT = 64 };

// Where the node's operator has that input, or a position past its last.
int tv_quantized_position(const tv_node *node, tv_quantized_role role);

// The attributes that come with a residual of bytes, or with offsets.
typedef struct tv_quantized_sum {
  float scale;
  float low;
  float high;
  float residual_scale;
  float residual_zero_point;
  float product_scale;
  float product_low;
  float product_high;
} tv_quantized_sum;

tv_quantized_sum tv_quantized_sum_of(const tv_node *node);

// Whether the node convolves, rather than multiplies matrices.
bool tv_quantized_is_conv(const tv_node *node);
