// Reads the scale and the zero point of a tensor of bytes from the node that makes it or uses it.
#pragma once

#include "passes/rewrite/query.h"
#include "tensor/formula.h"

// How one tensor is quantised as a whole.
typedef struct tv_quantization {
  tv_dtype dtype;
  float scale;
  float zero_point;
} tv_quantization;

// Reads the scale at that input of the node, and the zero point after it, for the bytes `stored`. False
// unless both are single constants, and the scale is a normal positive float32.
bool tv_quantization_read(const tv_node *node, int scale, const tv_value *stored,
                          tv_quantization *out_quantization);
// The same for a QuantizeLinear or a DequantizeLinear between bytes and float32. Accepts any node, and NULL.
bool tv_quantization_of(const tv_node *node, tv_quantization *out_quantization);
// The term of a formula that does the same as such a node.
bool tv_quantization_term(const tv_node *node, tv_term *out_term);
