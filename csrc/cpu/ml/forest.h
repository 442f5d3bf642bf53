// Decision trees, in one form for all the tree operators.
#pragma once

#include "backend/kernel.h"

// How a feature compares with a threshold: (x <= t) + 2 (x >= t). A test is a set of these, one bit for each.
enum {
  TV_UNORDERED = 1 << 0,
  TV_BELOW = 1 << 1,
  TV_ABOVE = 1 << 2,
  TV_EQUAL = 1 << 3,
  TV_MEMBERSHIP = 1 << 4
};

// A leaf is a node that leads to itself.
typedef struct tv_tree_node {
  double threshold;
  int32_t next[2];  // If the test fails, and if it passes.
  int32_t feature;
  uint32_t test;
} tv_tree_node;

// A leaf's weight for a target, or a member of a node's set.
typedef struct tv_tree_entry {
  int64_t target;
  double value;
} tv_tree_entry;

// Every path ends in a leaf, and every index is in range.
typedef struct tv_forest {
  int64_t tree_count;
  int32_t *roots;
  int64_t node_count;
  tv_tree_node *nodes;
  int64_t *starts;  // Node i has the entries from starts[i] up to starts[i + 1].
  tv_tree_entry *entries;
  int64_t features;
} tv_forest;

TV_MUST_USE tv_status tv_forest_read(const tv_prepare *prepare, int64_t targets, tv_forest *out_forest);
