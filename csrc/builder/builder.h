// What a graph that is built by hand needs beyond one that is read from a file: unique names, and the
// declarations that its author made about formats and types.
//
// Operators know nothing of formats. The builder turns each into plain nodes: a tensor declared NHWC gets a
// Transpose in front of an operator that reads channels first, or of an elementwise one whose first operand
// is in another format. What comes out is an ordinary graph, which any pass and any file can hold.
#pragma once

#include "graph/infer.h"

// What the author says of one input or output of a node. An undefined dtype, an unknown size or rank and the
// format ND say nothing.
typedef struct tv_declaration {
  bool is_output;
  int index;
  tv_type type;
  const struct tv_declaration *next;
} tv_declaration;

// Refuses two nodes, or two values among `values`, that have one name.
TV_MUST_USE tv_status tv_builder_check_names(const tv_graph *graph, tv_value *const *values, size_t count);

// As tv_graph_infer, but it also checks the declarations and adds the nodes that formats call for.
// `declarations` has a list for each node id, or is NULL.
TV_MUST_USE tv_status tv_builder_infer(tv_graph *graph, const tv_declaration *const *declarations);
