// Folds that keep a constant's encoding, so that its weights are neither widened nor rounded again.
#pragma once

#include "graph/graph.h"

// Folds a Transpose, a Reshape or a Concat of encoded weights if it keeps their blocks whole, a Mul or a Div
// that changes only their scales, and a Cast that the engine has added. Leaves other nodes.
TV_MUST_USE tv_status tv_fold_encoded(tv_node *node);

// Whether a Concat of the two would keep their encoding, if they have any that kernels read.
bool tv_constants_are_encoded_alike(const tv_constant *a, const tv_constant *b);
