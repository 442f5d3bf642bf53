// A model keeps its source's weights for later compilations. Where `precision=` has every user of a weight
// compute in 16 bits, keeping it in float32 as well would cost three times what the user asked for.
#pragma once

#include "graph/graph.h"

// Whether any node is asked to compute in 16 bits.
bool tv_graph_asks_for_16_bits(const tv_graph *source);

// A copy of `source`, in which each weight is rounded that `optimized`, which was made from it, reads only
// after rounding it.
TV_MUST_USE tv_status tv_round_source(const tv_graph *source, const tv_graph *optimized,
                                      tv_graph **out_graph);
