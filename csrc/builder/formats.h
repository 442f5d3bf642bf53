// Inference that honours what a graph's author declared about formats and types.
//
// Operators know nothing of formats. Each becomes plain nodes: a tensor declared NHWC gets a Transpose in
// front of an operator that reads channels first, or of an elementwise one whose first operand is in another
// format. What comes out is an ordinary graph, which any pass and any file can hold.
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

// As tv_graph_infer, but it also checks the declarations and adds the nodes that formats call for.
// `declarations` has a list for each node id, or is NULL.
TV_MUST_USE tv_status tv_infer_with_formats(tv_graph *graph, const tv_declaration *const *declarations);
