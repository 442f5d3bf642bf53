#pragma once

#include "graph/infer.h"

// How SplitToSequence cuts an axis.
typedef struct tv_cuts {
  int axis;
  bool drops_axis;
  bool undecided;  // Whether that depends on what is not known of `split`.
} tv_cuts;

// `split` may be NULL.
TV_MUST_USE tv_status tv_sequence_cuts(const tv_node *node, const tv_fact *split, int rank,
                                       tv_cuts *out_cuts);
