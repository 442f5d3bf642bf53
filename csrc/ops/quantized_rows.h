// The fused operators that stand between the products of a quantised model. Each rounds and saturates
// wherever the nodes that it replaces did.
//
// QuantizedAttention, with each optional part left out where its input is absent:
//
//   scores  = score_table[quantize(Q K)]               or Q K in float32, without a scale for the scores
//   weights = weight_table[quantize(softmax(formula(scores, masks)))]
//   Y       = quantize(weights V)                      or float32
//
// QuantizedNormalization works along the last axis: after(normalize(before(operands)), further operands).
// Either formula may be absent. With `factors`, a row is multiplied by the entry that its quantised variance
// names.
//
// QuantizedAveragePool gives the mean of each channel of dequantised bytes: in float32, or with a "y_scale"
// quantised to uint8.
#pragma once

#include "graph/infer.h"

enum {
  TV_QUANTIZED_ATTENTION_QUERY,
  TV_QUANTIZED_ATTENTION_KEY,  // (..., depth, keys), as the first product reads it
  TV_QUANTIZED_ATTENTION_VALUE,
  TV_QUANTIZED_ATTENTION_SCORE_TABLE,
  TV_QUANTIZED_ATTENTION_WEIGHT_TABLE,
  TV_QUANTIZED_ATTENTION_MASKS,
};

// The tensors for which its attributes "scales" and "zero_points" have an entry. A scale of 0 means float32.
typedef enum tv_attention_part {
  TV_PART_QUERY,
  TV_PART_KEY,
  TV_PART_SCORES,
  TV_PART_SOFTMAX,  // The weights as they are made,
  TV_PART_WEIGHTS,  // and as they are read.
  TV_PART_VALUE,
  TV_PART_RESULT,
  TV_ATTENTION_PARTS,
} tv_attention_part;

enum {
  TV_QUANTIZED_NORM_SCALE,
  TV_QUANTIZED_NORM_BIAS,
  TV_QUANTIZED_NORM_FACTORS,
  TV_QUANTIZED_NORM_OPERANDS,  // The first formula has "before_count" of them, and the second the rest.
  TV_QUANTIZED_NORM_MAX_LENGTH = 1 << 16,
};
