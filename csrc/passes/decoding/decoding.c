#include "passes/decoding/decoding.h"

#include <string.h>

#include "passes/clean/clean.h"
#include "passes/rewrite/fold.h"
#include "passes/rewrite/query.h"

tv_value *tv_find_input(const tv_graph *graph, const char *name) {
  for (size_t index = 0; name != NULL && index < graph->inputs.count; index++) {
    if (strcmp(graph->inputs.items[index]->name, name) == 0) {
      return graph->inputs.items[index];
    }
  }
  return NULL;
}

tv_status tv_choose_decoding_branch(tv_graph *graph, const tv_decoding *decoding) {
  tv_value *branch = tv_find_input(graph, decoding->branch);
  if (branch == NULL) {
    return TV_OK;
  }
  const tv_type *type = &branch->fact.type;
  const tv_tensor choice = {.dtype = TV_BOOL,
                            .rank = type->shape.rank > 0,
                            .data = (void *)&decoding->has_past,
                            .dims = {1},
                            .strides = {1}};
  tv_value *constant = NULL;
  TV_TRY(tv_graph_add_value(graph, branch->name, &constant));
  TV_TRY(tv_fold_store(graph, constant, &choice));
  tv_graph_replace_uses(graph, branch, constant);
  // Inference would otherwise assume what the other branch needs of the sizes.
  TV_FOR_EACH_NODE (node, graph) {
    TV_TRY(tv_node_is(node, "If") && tv_node_input(node, 0) == constant ? tv_simplify_control(node) : TV_OK);
  }
  return TV_OK;
}

tv_status tv_adapt_to_decoding(tv_graph *graph, const tv_decoding *decoding) {
  TV_TRY(tv_page_caches(graph, decoding));
  for (size_t index = 0; index < graph->outputs.count; index++) {
    if (strcmp(graph->outputs.items[index].name, decoding->logits) == 0) {
      TV_TRY(tv_keep_last_position(graph, graph->outputs.items[index].value));
    }
  }
  tv_remove_unused(graph);
  return tv_graph_verify(graph);
}
