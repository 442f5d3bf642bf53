// Matrix products of one input, such as attention's queries, keys and values, which can be made as one.
#pragma once

#include "passes/rewrite/edit.h"

// As many as folding will join without keeping the result in memory.
enum { TV_MAX_PROJECTIONS = 4 };

typedef struct tv_projections {
  int count;
  const tv_node *nodes[TV_MAX_PROJECTIONS];
  int64_t widths[TV_MAX_PROJECTIONS];
} tv_projections;

// The root and its later siblings, as far as their readers take parts of a larger result. `can_join` is also
// asked about the root itself, and accepts only products whose width is known.
tv_projections tv_find_projections(const tv_node *root,
                                   bool (*can_join)(const tv_node *root, const tv_node *node));
// Replaces their results by the parts of `whole`.
void tv_split_projections(tv_edit *edit, const tv_projections *projections, tv_value *whole);
