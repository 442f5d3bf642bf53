// This folder has the passes on quantised graphs, which keep tensors as bytes wherever the numbers stay the
// same. Start with fuse.c, which finds the products and calls the other two.
#pragma once

#include "passes/rewrite/query.h"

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

// Quantised products, however they are written, move to the integer kernels.
TV_MUST_USE tv_status tv_fuse_quantized(tv_graph *graph);
// Runs operators that only move or select elements on the bytes themselves, and makes activations unsigned.
TV_MUST_USE tv_status tv_simplify_quantized(tv_graph *graph);
// Elementwise operators between one DequantizeLinear's bytes and a QuantizeLinear become a ByteLookup.
TV_MUST_USE tv_status tv_tabulate_quantized(tv_graph *graph);
