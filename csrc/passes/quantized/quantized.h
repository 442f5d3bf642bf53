// This folder has the passes on quantised graphs, which keep tensors as bytes wherever the numbers stay the
// same. Start with fuse.c, which finds the products.
#pragma once

#include "passes/rewrite/edit.h"
#include "passes/rewrite/quantization.h"

// Quantised products, however they are written, move to the integer kernels.
TV_MUST_USE tv_status tv_fuse_quantized(tv_graph *graph);
// Two of its stages.
TV_MUST_USE tv_status tv_convolve_channels(tv_graph *graph);
TV_MUST_USE tv_status tv_fuse_quantized_epilogues(tv_graph *graph);
// A product takes over the ByteLookup of its result, and then merges with its siblings.
TV_MUST_USE tv_status tv_fuse_quantized_tables(tv_graph *graph);
TV_MUST_USE tv_status tv_merge_quantized_projections(tv_graph *graph);
// Finds products of two activations. It runs once float attention has taken those that it can.
TV_MUST_USE tv_status tv_fuse_quantized_activations(tv_graph *graph);
// Global pools of bytes, and normalisations that are spelled out around a quantised variance.
TV_MUST_USE tv_status tv_fuse_quantized_means(tv_graph *graph);
// These two take formulas over, and so run after tv_fuse_elementwise.
TV_MUST_USE tv_status tv_fuse_quantized_attention(tv_graph *graph);
TV_MUST_USE tv_status tv_fuse_quantized_norms(tv_graph *graph);
// The node behind the reshapes of leading axes, and at most one table, that lead to a stack of matrices. NULL
// unless a fusion at `root` may swallow them all.
const tv_node *tv_bytes_origin(const tv_node *root, const tv_value *value, tv_value **out_table);

// Makes activations unsigned, and then moves bytes.
TV_MUST_USE tv_status tv_simplify_quantized(tv_graph *graph);
// Runs operators that only move or select elements on the bytes themselves.
TV_MUST_USE tv_status tv_move_bytes(tv_graph *graph);
// Whether each element of its results is an element of its first input, chosen by place or by order, or else
// padding; and the node could run on bytes.
bool tv_node_can_move_bytes(const tv_node *node);

// Elementwise operators between one DequantizeLinear's bytes and a QuantizeLinear become a ByteLookup.
TV_MUST_USE tv_status tv_tabulate_quantized(tv_graph *graph);
// The bytes of which `value` is such a function, if the root may take that function over; or else NULL.
tv_value *tv_function_source(const tv_node *root, const tv_value *value);
// The function's 256 results, as a constant.
tv_value *tv_function_table(tv_edit *edit, tv_value *value, const tv_value *source);
