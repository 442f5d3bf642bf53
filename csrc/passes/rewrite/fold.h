// Constant folding. It runs the CPU's kernels, so the arithmetic of an operator exists once.
#pragma once

#include "graph/graph.h"

// By how much folding may enlarge a graph's constants. What would take more is left to the run.
#define TV_FOLD_GROWTH_BYTES ((size_t)512 << 20)

// Removes an inferred node if its outputs are known before a run: as constants, or as symbolic values that a
// shape plan settles. What the constants grow by comes out of `allowance`, and so does a charge for the work.
// A node whose kernel fails stays, to fail if it is ever run.
TV_MUST_USE tv_status tv_fold(tv_node *node, size_t *allowance);

// Makes a value with no producer a constant. Small ones with equal contents get equal identities.
TV_MUST_USE tv_status tv_fold_store(tv_graph *graph, tv_value *value, const tv_tensor *tensor);
// Does so for a symbolic value, if its elements are all known.
TV_MUST_USE tv_status tv_fold_elements(tv_graph *graph, tv_value *value);
