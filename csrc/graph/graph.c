// Graphs, their values, and the list of their nodes.
#include "graph/graph.h"

#include <limits.h>
#include <string.h>

static const char *copy_name(tv_graph *graph, const char *name) {
  name = name != NULL ? name : "";
  return tv_region_text(&graph->region, name, strlen(name));
}

tv_status tv_graph_create(const char *name, tv_dims *dims, tv_graph **out_graph) {
  tv_graph *graph = tv_allocate(1, sizeof *graph);
  if (graph == NULL) {
    return tv_out_of_memory();
  }
  atomic_init(&graph->references, 1);
  graph->name = copy_name(graph, name);
  graph->dims = tv_dims_retain(dims);
  tv_status status = graph->name == NULL ? tv_out_of_memory() : TV_OK;
  if (status == TV_OK && dims == NULL) {
    status = tv_dims_create(&graph->dims);
  }
  if (status != TV_OK) {
    tv_graph_release(graph);
    return status;
  }
  *out_graph = graph;
  return TV_OK;
}

tv_graph *tv_graph_retain(tv_graph *graph) {
  if (graph != NULL) {
    atomic_fetch_add(&graph->references, 1);
  }
  return graph;
}

void tv_graph_release(tv_graph *graph) {
  if (graph == NULL || atomic_fetch_sub(&graph->references, 1) != 1) {
    return;
  }
  for (size_t index = 0; index < graph->held_constants.count; index++) {
    tv_constant_release(graph->held_constants.items[index]);
  }
  for (size_t index = 0; index < graph->held_graphs.count; index++) {
    tv_graph_release(graph->held_graphs.items[index]);
  }
  tv_blob_release(graph->packed_weights);
  tv_dims_release(graph->dims);
  tv_region_free(&graph->region);
  tv_free(graph);
}

const char *tv_graph_header(const tv_graph *graph, const char *key) {
  for (size_t index = 0; index < graph->header.count; index++) {
    if (strcmp(graph->header.items[index].key, key) == 0) {
      return graph->header.items[index].value;
    }
  }
  return NULL;
}

tv_status tv_graph_set_header(tv_graph *graph, const char *key, const char *value) {
  size_t kept = 0;
  for (size_t index = 0; index < graph->header.count; index++) {
    if (strcmp(graph->header.items[index].key, key) != 0) {
      graph->header.items[kept++] = graph->header.items[index];
    }
  }
  graph->header.count = kept;
  return value != NULL ? tv_graph_add_property(graph, &graph->header, key, value) : TV_OK;
}

tv_status tv_graph_add_value(tv_graph *graph, const char *name, tv_value **out_value) {
  tv_value *value = graph->value_count < INT_MAX ? TV_REGION_NEW(&graph->region, tv_value, 1) : NULL;
  if (value == NULL) {
    return tv_out_of_memory();
  }
  value->name = copy_name(graph, name);
  if (value->name == NULL) {
    return tv_out_of_memory();
  }
  value->id = graph->value_count++;
  value->fact.type.shape.rank = TV_UNKNOWN_RANK;
  *out_value = value;
  return TV_OK;
}

tv_status tv_graph_add_input(tv_graph *graph, tv_value *value) {
  TV_TRY(TV_ARRAY_PUSH_IN(&graph->region, &graph->inputs, value));
  value->is_input = true;
  value->fact.data = NULL;
  value->fact.elements = NULL;
  return TV_OK;
}

tv_status tv_graph_add_output(tv_graph *graph, const char *name, tv_value *value) {
  tv_graph_output output = {.name = copy_name(graph, name), .value = value};
  if (output.name == NULL) {
    return tv_out_of_memory();
  }
  TV_TRY(TV_ARRAY_PUSH_IN(&graph->region, &graph->outputs, output));
  value->output_count++;
  return TV_OK;
}

static void describe_constant(tv_value *value) {
  tv_axis_labels format = value->fact.type.format;
  tv_fact_from_tensor(&value->fact, &value->constant->tensor);
  value->fact.type.format = format;
}

tv_status tv_graph_set_constant(tv_graph *graph, tv_value *value, tv_constant *constant) {
  TV_TRY(TV_ARRAY_PUSH_IN(&graph->region, &graph->held_constants, constant));
  tv_constant_retain(constant);
  if (value->constant == NULL) {
    TV_TRY(TV_ARRAY_PUSH_IN(&graph->region, &graph->initializers, value));
  }
  value->constant = constant;
  if (!value->is_input) {
    describe_constant(value);
  }
  return TV_OK;
}

void tv_graph_freeze_input(tv_graph *graph, size_t index) {
  tv_value **slot = graph->inputs.items + index;
  (*slot)->is_input = false;
  describe_constant(*slot);
  graph->inputs.count--;
  memmove((void *)slot, (void *)(slot + 1), (graph->inputs.count - index) * sizeof(tv_value *));
}

tv_status tv_graph_add_property(tv_graph *graph, tv_properties *properties, const char *key,
                                const char *value) {
  tv_property property = {copy_name(graph, key), copy_name(graph, value)};
  if (property.key == NULL || property.value == NULL) {
    return tv_out_of_memory();
  }
  return TV_ARRAY_PUSH_IN(&graph->region, properties, property);
}

void tv_graph_replace_uses(tv_graph *graph, tv_value *old, tv_value *replacement) {
  if (old == replacement) {
    return;
  }
  while (old->uses != NULL) {
    tv_node *user = old->uses->node;
    tv_node_set_input(user, (int)(old->uses - user->inputs), replacement);
  }
  for (size_t index = 0; old->output_count > 0 && index < graph->outputs.count; index++) {
    if (graph->outputs.items[index].value == old) {
      graph->outputs.items[index].value = replacement;
      old->output_count--;
      replacement->output_count++;
    }
  }
}

tv_node *tv_graph_find_node(const tv_graph *graph, const char *name) {
  TV_FOR_EACH_NODE (node, graph) {
    if (strcmp(node->name, name) == 0) {
      return node;
    }
  }
  return NULL;
}

tv_node *tv_node_next(const tv_node *node) {
  tv_node *next = node->next;
  while (next != NULL && next->removed) {
    next = next->next;
  }
  return next;
}

static void link_node(tv_graph *graph, tv_node *node, tv_node *before) {
  if (before != NULL && before->removed) {
    before = tv_node_next(before);
  }
  node->next = before;
  node->previous = before != NULL ? before->previous : graph->last;
  *(node->previous != NULL ? &node->previous->next : &graph->first) = node;
  *(before != NULL ? &before->previous : &graph->last) = node;
}

tv_status tv_graph_add_node(tv_graph *graph, const tv_node_spec *spec, tv_node **out_node) {
  tv_node *node = graph->node_count < INT_MAX ? TV_REGION_NEW(&graph->region, tv_node, 1) : NULL;
  if (node == NULL) {
    return tv_out_of_memory();
  }
  *node = (tv_node){.name = copy_name(graph, spec->name),
                    .id = graph->node_count,
                    .op = spec->op,
                    .opset = spec->opset,
                    .graph = graph,
                    .output_count = spec->output_count,
                    .outputs = TV_REGION_NEW(&graph->region, tv_value *, spec->output_count),
                    .sources = TV_REGION_NEW(&graph->region, tv_source, 1)};
  if (node->name == NULL || node->outputs == NULL || node->sources == NULL) {
    return tv_out_of_memory();
  }
  node->sources->name = node->name;
  node->last_source = node->sources;
  TV_TRY(tv_node_resize_inputs(node, spec->input_count, spec->capture_count));
  graph->node_count++;
  link_node(graph, node, spec->before);
  *out_node = node;
  return TV_OK;
}

// Nodes do not list those that wait for them, but these come later and usually soon.
static void drop_control_uses(tv_graph *graph, tv_node *node) {
  for (tv_node *user = node->next; node->control_use_count > 0; user = user->next) {
    user = user != NULL ? user : graph->first;
    tv_node_remove_control_input(user, node);
  }
}

void tv_graph_remove_node(tv_graph *graph, tv_node *node) {
  if (node->removed) {
    return;
  }
  for (int index = 0; index < node->input_count + node->capture_count; index++) {
    tv_node_set_input(node, index, NULL);
  }
  for (int index = 0; index < node->output_count; index++) {
    if (node->outputs[index] != NULL) {
      node->outputs[index]->producer = NULL;
    }
  }
  while (node->control_inputs.count > 0) {
    node->control_inputs.items[--node->control_inputs.count]->control_use_count--;
  }
  drop_control_uses(graph, node);
  *(node->previous != NULL ? &node->previous->next : &graph->first) = node->next;
  *(node->next != NULL ? &node->next->previous : &graph->last) = node->previous;
  node->removed = true;
}
