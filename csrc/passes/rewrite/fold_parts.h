// Where a node's operands lie in its result, if it only moves or casts them.
#pragma once

#include "graph/graph.h"

// For a node whose inputs are constants, and that gives `result`. `out_parts` has room for one for each
// input, and borrows the constants. Returns their number.
int tv_fold_find_parts(const tv_node *node, const tv_tensor *result, tv_recipe_part *out_parts);
