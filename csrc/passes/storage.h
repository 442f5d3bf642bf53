// Readies a graph for a .tolva file.
#pragma once

#include "graph/graph.h"

// Folds constants and drops what does nothing, as far as that holds for inputs of any size and makes the
// graph no larger. It fuses nothing, so the result has only operators that files may have.
TV_MUST_USE tv_status tv_clean_for_storage(tv_graph *graph);

// Makes an input of (N, C, ...) one of (N, ..., C), with a Transpose after it.
TV_MUST_USE tv_status tv_feed_channels_last(tv_graph *graph, tv_value *input);
