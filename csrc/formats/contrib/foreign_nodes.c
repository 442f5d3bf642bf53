#include "formats/contrib/foreign_nodes.h"

#include "graph/infer.h"
#include "ops/control.h"

static tv_status check_outputs_given(const tv_expansion *to) {
  for (int index = 0; index < to->node->output_count; index++) {
    if (tv_expand_wants(to, index)) {
      return tv_fail(TV_UNSUPPORTED, "its output %d, '%s', is not supported", index,
                     to->node->outputs[index]->name);
    }
  }
  return TV_OK;
}

// Leaves the nodes that take the foreign one's place where it was.
static tv_status expand(tv_node *node, const tv_adapter *adapter) {
  if (adapter->origin.outputs) {
    TV_TRY(tv_node_verify(node));
    for (int index = 0; index < node->input_count; index++) {
      const tv_value *input = node->inputs[index].value;
      if (input) {
        TV_TRY(tv_node_context(
            node, tv_port_check_type(tv_op_input(node->op, index), input->name, &input->fact.type)));
      }
    }
  }
  tv_expansion to = {.node = node,
                     .context = adapter->context,
                     .first_node_id = node->graph->node_count,
                     .first_value_id = node->graph->value_count};
  tv_expand_check(&to, adapter->adapt(&to));
  if (!to.status && !to.renamed) {
    to.status = check_outputs_given(&to);
    tv_graph_remove_node(node->graph, node);
  }
  return tv_node_context(node, to.status);
}

static bool has_foreign_bodies(const tv_node *node) {
  for (size_t index = 0; index < node->attributes.count; index++) {
    if (node->attributes.items[index].type != TV_ATTRIBUTE_GRAPH) {
      continue;
    }
    TV_FOR_EACH_NODE (inner, node->attributes.items[index].graph) {
      if (tv_adapter_of(inner->op) || has_foreign_bodies(inner)) {
        return true;
      }
    }
  }
  return false;
}

static tv_status adapt_graph(tv_graph *graph);

static tv_status adapt_bodies(const tv_node *node) {
  for (size_t index = 0; index < node->attributes.count; index++) {
    const tv_attribute *body = &node->attributes.items[index];
    if (body->type == TV_ATTRIBUTE_GRAPH) {
      TV_TRY(tv_control_bind_loosely(node, body->graph));
      TV_TRY(tv_status_context(adapt_graph(body->graph), "in '%s'", body->name));
    }
  }
  return TV_OK;
}

static tv_status adapt_graph(tv_graph *graph) {
  for (tv_node *node = graph->first; node;) {
    const tv_adapter *adapter = tv_adapter_of(node->op);
    if (adapter) {
      tv_node *previous = node->previous;
      TV_TRY(expand(node, adapter));
      node = previous ? previous->next : graph->first;
      continue;
    }
    TV_TRY(tv_node_verify(node));
    if (has_foreign_bodies(node)) {
      TV_TRY(tv_node_context(node, adapt_bodies(node)));
    }
    for (size_t index = 0; index < node->attributes.count; index++) {
      if (node->attributes.items[index].type == TV_ATTRIBUTE_GRAPH) {
        TV_TRY(tv_node_context(node, tv_graph_verify(node->attributes.items[index].graph)));
      }
    }
    TV_TRY(tv_node_infer(node));
    node = node->next;
  }
  return TV_OK;
}

tv_status tv_adapters_apply(const tv_adapters *adapters, tv_graph *graph) {
  return adapters->any ? adapt_graph(graph) : TV_OK;
}
