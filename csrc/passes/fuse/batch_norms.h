// Folds batch norms and factors into the weights before them, in a source graph, which stays standard ONNX.
// It is for weights that are about to be rounded, and could then no longer take them in. Compiling has no
// need of it: epilogues.c does the same arithmetic among its other fusions.
//
// The product keeps its name, and the result keeps that of the norm's. Sealed nodes are left alone.
#pragma once

#include "graph/graph.h"

// Each BatchNormalization of a Conv. Inputs of the graph whose defaults are folded become constants.
TV_MUST_USE tv_status tv_fold_batch_norms(tv_graph *graph);

// Each norm, Mul or Div of a product that is asked for 16 bits, and whose weights are its own and unrounded.
// The graph must have been cleaned.
TV_MUST_USE tv_status tv_fold_factors_for_16_bits(tv_graph *graph, bool *out_has_folded);
