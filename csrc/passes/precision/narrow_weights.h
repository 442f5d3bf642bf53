// Does what `weights=` asks for, to a model and to a file alike: replaces the large constants that layers use
// as weights by encoded ones (tensor/encoded_constant.h). The weights of int8 nodes become integers whatever
// is asked, and however small they are. A constant that its encoding cannot hold stays as it is.
#pragma once

#include "graph/graph.h"

// What the graph's header asks for under TV_WEIGHTS_KEY, if anything.
TV_MUST_USE tv_status tv_weights_option_of(const tv_graph *graph, tv_encoding *out_asked);

// For a graph that need not be inferred, and its bodies. Constants that are in integers already stay so.
TV_MUST_USE tv_status tv_narrow_weights(tv_graph *graph, tv_encoding asked);

// A narrowed copy of a source graph, which no longer refers to the wide constants. Here 8-bit weights do
// become 4-bit ones, unless the header says that they are what asking for 4 bits gave.
TV_MUST_USE tv_status tv_narrow_source(const tv_graph *source, tv_encoding asked, tv_team *team,
                                       tv_graph **out_graph);
