// Folds each BatchNormalization into the Conv before it, and changes nothing else. Quantising starts with
// this, since rounded weights could no longer take a norm in. Compiling has no need of it: epilogues.c does
// the same arithmetic among its other fusions.
#pragma once

#include "graph/graph.h"

// For a source graph, which stays standard ONNX. The Conv keeps its name, and its result takes that of the
// norm's. Inputs of the graph whose defaults are folded become constants. Sealed nodes are left alone.
TV_MUST_USE tv_status tv_fold_batch_norms(tv_graph *graph);
