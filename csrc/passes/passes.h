// The passes that optimize.c runs. Each leaves the graph inferred, and its nodes in running order.
#pragma once

#include "graph/graph.h"

// Infers, folds and simplifies each node, merges equal nodes and constants, and removes what is unused.
TV_MUST_USE tv_status tv_clean(tv_graph *graph);
// The same, but constants keep their DequantizeLinear, so that fusions can still find the integers.
TV_MUST_USE tv_status tv_clean_keeping_quantized(tv_graph *graph);
// Nor is anything folded into larger constants.
TV_MUST_USE tv_status tv_clean_without_growth(tv_graph *graph);
void tv_remove_unused(tv_graph *graph);
// Replaces an inferred node by something simpler, if there is such a thing.
TV_MUST_USE tv_status tv_simplify(tv_node *node);
// Fusing through a transpose moves it, often up against the one that undoes it.
TV_MUST_USE tv_status tv_cancel_transposes(tv_graph *graph);
// The same for an If whose condition is known, and for reading a sequence whose making can be seen.
TV_MUST_USE tv_status tv_simplify_control(tv_node *node);
// An Einsum that spells matrix products becomes MatMuls, between Transposes and Reshapes.
TV_MUST_USE tv_status tv_lower_einsums(tv_graph *graph);

// Spelled-out functions become single operators.
TV_MUST_USE tv_status tv_fuse_activations(tv_graph *graph);
TV_MUST_USE tv_status tv_fuse_normalizations(tv_graph *graph);
TV_MUST_USE tv_status tv_fuse_softmax(tv_graph *graph);
// Quantised products, however they are written, move to the integer kernels.
TV_MUST_USE tv_status tv_fuse_quantized(tv_graph *graph);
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
// Convolutions that feed each other become one ConvChain, which only the CPU runs.
TV_MUST_USE tv_status tv_fuse_conv_chains(tv_graph *graph);
// What is left of the elementwise operators joins up. It runs last.
TV_MUST_USE tv_status tv_fuse_elementwise(tv_graph *graph);
