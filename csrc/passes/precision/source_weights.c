#include "passes/precision/source_weights.h"

#include <string.h>

#include "passes/rewrite/query.h"

tv_status tv_visit_weights(tv_graph *graph, tv_weight_visitor visit, void *context) {
  for (size_t index = 0, count = graph->initializers.count; index < count; index++) {
    tv_value *value = graph->initializers.items[index];
    TV_TRY(value->constant != NULL ? visit(context, graph, value, value->constant) : TV_OK);
  }
  TV_FOR_EACH_NODE (node, graph) {
    for (size_t index = 0; index < node->attributes.count; index++) {
      const tv_attribute *attribute = &node->attributes.items[index];
      if (attribute->type == TV_ATTRIBUTE_GRAPH) {
        TV_TRY(tv_visit_weights(attribute->graph, visit, context));
      } else if (attribute->type == TV_ATTRIBUTE_TENSOR && strcmp(attribute->name, "value") == 0 &&
                 tv_node_is(node, "Constant") && tv_node_output(node, 0) != NULL) {
        TV_TRY(visit(context, graph, node->outputs[0], attribute->tensor));
      }
    }
  }
  return TV_OK;
}

tv_status tv_replace_weight(tv_graph *graph, tv_value *value, tv_constant *constant) {
  if (constant == NULL) {
    return TV_OK;
  }
  const tv_attribute attribute = {.name = "value", .type = TV_ATTRIBUTE_TENSOR, .tensor = constant};
  tv_status status = value->producer == NULL ? tv_graph_set_constant(graph, value, constant)
                                             : tv_node_set_attribute(value->producer, &attribute);
  tv_constant_release(constant);
  return status;
}

static tv_status add_identity(void *sum, tv_graph *graph, tv_value *value, tv_constant *constant) {
  (void)graph;
  (void)value;
  *(uint64_t *)sum += constant->identity;
  return TV_OK;
}

uint64_t tv_weights_identity(tv_graph *graph) {
  uint64_t sum = 0;
  tv_status_free(tv_visit_weights(graph, add_identity, &sum));
  return sum;
}

bool tv_graph_has_node(const tv_graph *graph, bool (*is_wanted)(const tv_node *node)) {
  TV_FOR_EACH_NODE (node, graph) {
    bool found = is_wanted(node);
    for (size_t index = 0; !found && index < node->attributes.count; index++) {
      const tv_attribute *attribute = &node->attributes.items[index];
      found = attribute->type == TV_ATTRIBUTE_GRAPH && tv_graph_has_node(attribute->graph, is_wanted);
    }
    if (found) {
      return true;
    }
  }
  return false;
}
