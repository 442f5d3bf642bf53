#pragma once

#include "graph/graph.h"

// Infers a graph's types and rewrites it into one that gives the same outputs sooner. Its inputs and outputs
// stay as they are.
TV_MUST_USE tv_status tv_optimize(tv_graph *graph);
