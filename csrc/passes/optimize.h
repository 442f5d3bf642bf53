// This folder rewrites graphs. rewrite/ has the tools, clean/ folds and simplifies, fuse/ and quantized/ join
// nodes, precision/ changes their types, and decoding/ fits a decoder to generation. Start with optimize.c,
// which lists the passes in the order in which they run. Each pass leaves the graph inferred, and its nodes
// in running order.
#pragma once

#include "graph/graph.h"

// Infers a graph's types and rewrites it into one that gives the same outputs sooner. Its inputs and outputs
// stay as they are.
TV_MUST_USE tv_status tv_optimize(tv_graph *graph);
// Only infers it, and gives each node the type that it is to compute in.
TV_MUST_USE tv_status tv_settle_types(tv_graph *graph);
