#pragma once

#include "graph/infer.h"

// How SplitToSequence cuts an axis.
typedef struct tv_cuts {
  int axis;
  bool drops_axis;  // Only without a `split`.
} tv_cuts;

TV_MUST_USE tv_status tv_sequence_cuts(const tv_node *node, int rank, tv_cuts *out_cuts);
