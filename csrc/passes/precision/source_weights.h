// Walks over the weights of a graph that has not been cleaned, where they may be in bodies or Constant nodes.
#pragma once

#include "graph/graph.h"

typedef tv_status (*tv_weight_visitor)(void *context, tv_graph *graph, tv_value *value,
                                       tv_constant *constant);

// Constants that the visitor adds are not visited.
TV_MUST_USE tv_status tv_visit_weights(tv_graph *graph, tv_weight_visitor visit, void *context);
// For a visited value. Takes over the constant, and changes nothing if that is NULL.
TV_MUST_USE tv_status tv_replace_weight(tv_graph *graph, tv_value *value, tv_constant *constant);

// Differs between a graph and its copy if a weight was replaced.
uint64_t tv_weights_identity(tv_graph *graph);

// In bodies too.
bool tv_graph_has_node(const tv_graph *graph, bool (*is_wanted)(const tv_node *node));
