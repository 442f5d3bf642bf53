#pragma once

#include "graph/graph.h"

// Infers a graph's types and rewrites it into one that gives the same outputs sooner. Its inputs and outputs
// stay as they are.
TV_MUST_USE tv_status tv_optimize(tv_graph *graph);
// Moves captured constants into the bodies, where kernels can pack them, and drops captures that no body
// uses.
TV_MUST_USE tv_status tv_trim_captures(tv_graph *graph);
