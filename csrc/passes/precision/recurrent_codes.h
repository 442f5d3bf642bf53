// Keeps the weights of a quantised recurrent layer in the file's own 8 bits, which folding would make floats.
#pragma once

#include "graph/graph.h"

// For an inferred graph whose DequantizeLinear nodes are not yet folded.
TV_MUST_USE tv_status tv_keep_recurrent_codes(tv_graph *graph);
