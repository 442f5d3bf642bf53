// If, Loop, Scan and SequenceMap: what their inference, their kernels and the passes agree on.
#pragma once

#include "graph/graph.h"

// How a Loop's or a Scan's operands divide. Its inputs are `fixed` ones (trip count, condition, lengths),
// then the carried, then the scanned; its outputs are the carried, then the stacked.
typedef struct tv_loop_counts {
  int fixed;
  int carried;
  int scanned;
  int stacked;
} tv_loop_counts;

// For a node that has been inferred.
tv_loop_counts tv_loop_count(const tv_node *node);

// An item of a Scan's list of axes or directions; 0 if the list is not given.
int64_t tv_scan_setting(const tv_node *node, const char *name, int index);

static inline tv_graph *tv_node_body(const tv_node *node, const char *name) {
  return tv_node_attribute(node, name)->graph;
}

static inline const char *tv_if_branch_name(bool condition) {
  return condition ? "then_branch" : "else_branch";
}

// Gives a body's inputs the dtypes and ranks that its node's inputs imply, without inferring the body. For
// whoever must walk through a body before it can be inferred as a whole.
TV_MUST_USE tv_status tv_control_bind_loosely(const tv_node *node, tv_graph *body);
