// This folder has the passes that make a graph simpler without fusing anything: they fold constants, drop
// what does nothing, and resolve control flow that the shapes decide. Start with clean.c, whose one sweep
// calls the others.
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
// The same for an If whose condition is known, and for reading a sequence whose making can be seen.
TV_MUST_USE tv_status tv_simplify_control(tv_node *node);
// An Einsum that spells matrix products becomes MatMuls, between Transposes and Reshapes.
TV_MUST_USE tv_status tv_lower_einsums(tv_graph *graph);
// Fusing through a transpose moves it, often up against the one that undoes it.
TV_MUST_USE tv_status tv_cancel_transposes(tv_graph *graph);
// Moves captured constants into the bodies, where kernels can pack them, and drops captures that no body
// uses.
TV_MUST_USE tv_status tv_trim_captures(tv_graph *graph);
