// Changes the float types that an inferred graph's nodes compute in, and adds the casts that this takes.
// Visit the nodes in running order. The graph's inputs and outputs keep their types.
#pragma once

#include "graph/graph.h"

typedef struct tv_retyping {
  tv_graph *graph;
  bool casts_join_readers;  // In their group and on their device. Otherwise casts are in TV_BORDER_GROUP.
  tv_region region;
  struct tv_fate *fates;  // For each value that the graph had at the start.
} tv_retyping;

// Call tv_retyping_end also after a failure.
TV_MUST_USE tv_status tv_retyping_begin(tv_graph *graph, bool casts_join_readers, tv_retyping *out_work);
// Takes over the status so far.
TV_MUST_USE tv_status tv_retyping_end(tv_retyping *work, tv_status status);

// The dtype that a value had at the start.
tv_dtype tv_retyping_declared(const tv_retyping *work, const tv_value *value);
// Gives a node its input in that dtype. Every float input needs one call, since its producer may have
// changed.
TV_MUST_USE tv_status tv_retyping_provide(tv_retyping *work, tv_node *node, int input, tv_dtype dtype);
// Afterwards, finds the types of its results.
TV_MUST_USE tv_status tv_retyping_infer(tv_retyping *work, tv_node *node);
