// This folder has the fusions of float operators, a file for each kind. Start with activations.c, which is a
// plain list of patterns (rewrite/pattern.h). The fusions that extend a convolution or a matrix product see
// it through linear.h.
#pragma once

#include "graph/graph.h"

// Spelled-out functions become single operators.
TV_MUST_USE tv_status tv_fuse_activations(tv_graph *graph);
TV_MUST_USE tv_status tv_fuse_normalizations(tv_graph *graph);
TV_MUST_USE tv_status tv_fuse_softmax(tv_graph *graph);
// One-hot products become Gather, which takes the arithmetic that follows into its table.
TV_MUST_USE tv_status tv_fuse_lookups(tv_graph *graph);
// A convolution or a matrix product takes over what stands before it, and then what follows it.
TV_MUST_USE tv_status tv_fuse_prologues(tv_graph *graph);
TV_MUST_USE tv_status tv_fuse_epilogues(tv_graph *graph);
// Convolutions of one image that are added up become one.
TV_MUST_USE tv_status tv_merge_branches(tv_graph *graph);
// Transformers: spelled-out attention, the steps on single rows around it, and products of one input.
TV_MUST_USE tv_status tv_fuse_attention(tv_graph *graph);
TV_MUST_USE tv_status tv_fuse_rotary_and_gates(tv_graph *graph);
TV_MUST_USE tv_status tv_merge_projections(tv_graph *graph);
// Whether a mask meets the same scores if those get another shape.
bool tv_mask_survives_regrouping(const tv_shape *mask, const tv_shape *before, const tv_shape *after);
// Convolutions that feed each other become one ConvChain, which only the CPU runs.
TV_MUST_USE tv_status tv_fuse_conv_chains(tv_graph *graph);
// A product in int8 becomes a MatMulChain with the norm or the product that feeds it.
TV_MUST_USE tv_status tv_fuse_matmul_chains(tv_graph *graph);
// What is left of the elementwise operators joins up. It runs last.
TV_MUST_USE tv_status tv_fuse_elementwise(tv_graph *graph);
