// Finds, from a graph's structure and constants, the nodes that 16 bits could harm.
#pragma once

#include "graph/graph.h"

typedef struct tv_hazards {
  int value_count;  // At the start. The tables have an entry for each of those values.
  uint8_t *traits;
  float *magnitudes;  // Of the constants that have been measured.
} tv_hazards;

TV_MUST_USE tv_status tv_hazards_begin(const tv_graph *graph, tv_hazards *out_hazards);
void tv_hazards_end(tv_hazards *hazards);

// Call it for every node, in running order, before its inputs are changed. Gives the reason not to narrow the
// node to `dtype` unless the user insists, or NULL.
TV_MUST_USE tv_status tv_hazards_visit(tv_hazards *hazards, const tv_node *node, tv_dtype dtype,
                                       const char **out_reason);
// Finds whether the input is a constant, perhaps after being moved about, that would overflow in `dtype`.
TV_MUST_USE tv_status tv_hazards_check_constant(tv_hazards *hazards, const tv_node *node, int input,
                                                tv_dtype dtype, bool *out_overflows);
// Whether a visited node computes from sizes alone.
bool tv_hazards_is_shape_arithmetic(const tv_hazards *hazards, const tv_node *node);

// Whether the node's results are some of its inputs' elements, so that it has no precision of its own.
bool tv_node_only_moves(const tv_node *node);
