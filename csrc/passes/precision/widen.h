// Makes a graph that was saved in float16 or bfloat16 compute in float32.
//
// Such a file says how its numbers are stored, and its maker tested it on engines that keep far more between
// two nodes: a sum of squares may pass 65504 on its way to a square root. Nothing in a graph's structure
// bounds its activations, so a result is rounded only where the file leaves no choice: at an output, in a
// cache, at the border of a body, for a user's kernel, and between two of the file's own Casts. Weights
// become encoded constants, and so keep their size.
#pragma once

#include "graph/graph.h"

// For an inferred graph.
TV_MUST_USE tv_status tv_widen(tv_graph *graph, bool *out_changed);
// After the fusions, drops the casts around a node whose inputs and results are all in 16 bits anyway. That
// changes no number, since every kernel sums in float32 and rounds once.
TV_MUST_USE tv_status tv_narrow_lone_nodes(tv_graph *graph);

// Whether an inferred node's result would be rounded to 16 bits if it were computed before tv_widen.
bool tv_node_awaits_widening(const tv_node *node);
// Whether it is a CastLike that only says "in the type that we compute in", as functions do for their
// constants.
bool tv_node_follows_precision(const tv_node *node);
