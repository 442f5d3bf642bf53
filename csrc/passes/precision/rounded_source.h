// Rounds the float32 weights of a source graph that `precision=` has computed with only in 16 bits, which
// changes no result. A model keeps its source for later compilations, so it would otherwise hold them in both
// forms, and a file would be twice as large as it need be.
//
// Only compiling tells which weights those are, since some nodes are spared and others have a batch norm
// folded into their weights first.
#pragma once

#include "graph/graph.h"

// A file stores no smaller tensor in an encoding.
enum { TV_LEAST_ROUNDED_COUNT = 256 };

typedef struct tv_source_rounding {
  // Runs the passes on a graph, as a model will.
  tv_status (*optimize)(tv_graph *graph, const void *options);
  const void *options;
  // A model rounds only the weights that it would hold itself, and only if they are worth a compilation.
  bool is_for_file;
} tv_source_rounding;

// Puts a rounded copy in the place of `*source`, if there is anything to round, and releases that.
TV_MUST_USE tv_status tv_round_source(const tv_source_rounding *rounding, tv_graph **source);
