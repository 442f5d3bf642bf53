#include "graph/detach.h"

typedef tv_status (*constant_visitor)(const tv_constant *constant, void *context);

// In bodies too.
static tv_status visit_constants(const tv_graph *graph, constant_visitor visit, void *context) {
  for (size_t index = 0; index < graph->initializers.count; index++) {
    const tv_value *value = graph->initializers.items[index];
    TV_TRY(value->constant ? visit(value->constant, context) : TV_OK);
  }
  TV_FOR_EACH_NODE (node, graph) {
    for (size_t index = 0; index < node->attributes.count; index++) {
      const tv_attribute *attribute = &node->attributes.items[index];
      TV_TRY(attribute->type == TV_ATTRIBUTE_TENSOR ? visit(attribute->tensor, context) : TV_OK);
      TV_TRY(attribute->type == TV_ATTRIBUTE_GRAPH ? visit_constants(attribute->graph, visit, context)
                                                   : TV_OK);
    }
  }
  return TV_OK;
}

static tv_status detach(const tv_constant *constant, void *context) {
  (void)context;
  return tv_constant_detach(constant);
}

tv_status tv_graph_detach(const tv_graph *graph) {
  return visit_constants(graph, detach, NULL);
}

static tv_status add_detached_bytes(const tv_constant *constant, void *total) {
  *(size_t *)total += tv_constant_detached_bytes(constant);
  return TV_OK;
}

size_t tv_graph_detached_bytes(const tv_graph *graph) {
  size_t total = 0;
  tv_status_free(visit_constants(graph, add_detached_bytes, &total));
  return total;
}
