// Deep copies.
#include <string.h>

#include "graph/graph.h"

typedef struct cloner {
  const tv_graph *source;
  tv_graph *graph;
  tv_value **values;  // The copies, by the originals' ids.
  tv_node **nodes;
  tv_node *before;  // When inlining: where the copies go, and what their names start with.
  const char *prefix;
  tv_region scratch;
} cloner;

// `dims` is the table to share, as a subgraph does its graph's, or NULL for a new one.
static tv_status clone_sharing(const tv_graph *graph, tv_dims *dims, tv_graph **out_graph);

static tv_status name_copy(cloner *state, const char *name, const char **out_name) {
  *out_name = state->prefix != NULL ? tv_region_format(&state->scratch, "%s%s", state->prefix, name) : name;
  return *out_name != NULL ? TV_OK : tv_out_of_memory();
}

const tv_type *tv_graph_import_type(tv_graph *graph, const tv_type *type) {
  tv_type *copy = tv_region_copy(&graph->region, type, 1, sizeof *type);
  if (copy != NULL) {
    tv_shape_import(graph->dims, &copy->shape);
  }
  return copy;
}

static tv_status copy_elements(tv_graph *graph, const tv_fact *fact, tv_fact *copy) {
  int64_t count = tv_fact_count(fact);
  tv_dim *elements = TV_REGION_NEW(&graph->region, tv_dim, count);
  if (elements == NULL) {
    return tv_out_of_memory();
  }
  for (int64_t index = 0; index < count; index++) {
    elements[index] = tv_dim_import(graph->dims, fact->elements[index]);
  }
  copy->elements = elements;
  return TV_OK;
}

static tv_status copy_value(cloner *state, const tv_value *value, tv_value **out_copy) {
  *out_copy = value != NULL ? state->values[value->id] : NULL;
  if (value == NULL || *out_copy != NULL) {
    return TV_OK;
  }
  tv_value *copy = NULL;
  const char *name = NULL;
  TV_TRY(name_copy(state, value->name, &name));
  TV_TRY(tv_graph_add_value(state->graph, name, &copy));
  state->values[value->id] = copy;
  *out_copy = copy;
  if (value->producer != NULL) {
    return TV_OK;
  }
  copy->fact.type = value->fact.type;
  tv_shape_import(state->graph->dims, &copy->fact.type.shape);
  if (value->is_input) {
    TV_TRY(tv_graph_add_input(state->graph, copy));
  } else if (value->constant == NULL && value->fact.elements != NULL) {
    TV_TRY(copy_elements(state->graph, &value->fact, &copy->fact));
  }
  return value->constant != NULL ? tv_graph_set_constant(state->graph, copy, value->constant) : TV_OK;
}

tv_status tv_node_copy_attributes(tv_node *node, const tv_node *source) {
  for (size_t index = 0; index < source->attributes.count; index++) {
    tv_attribute attribute = source->attributes.items[index];
    tv_graph *body = NULL;
    if (attribute.type == TV_ATTRIBUTE_GRAPH) {
      TV_TRY(clone_sharing(attribute.graph, node->graph->dims, &body));
      attribute.graph = body;
    }
    tv_status status = tv_node_set_attribute(node, &attribute);
    tv_graph_release(body);
    TV_TRY(status);
  }
  return TV_OK;
}

static void copy_precision(tv_node *copy, const tv_node *node) {
  copy->precision = node->precision;
  copy->precision_named = node->precision_named;
  copy->weights = node->weights;
  copy->group = node->group;
  tv_source *item = copy->sources;
  for (const tv_source *source = node->sources; source != NULL; source = source->next, item = item->next) {
    item->forced = source->forced;
    item->sensitive = source->sensitive;
  }
}

static tv_status copy_sources(tv_node *copy, const tv_node *node) {
  if (node->sources != NULL && node->sources->next == NULL && node->sources->name == node->name) {
    return TV_OK;
  }
  tv_region *region = &copy->graph->region;
  copy->sources = NULL;
  copy->last_source = NULL;
  for (const tv_source *source = node->sources; source != NULL; source = source->next) {
    tv_source *item = TV_REGION_NEW(region, tv_source, 1);
    const char *name = tv_region_text(region, source->name, strlen(source->name));
    if (item == NULL || name == NULL) {
      return tv_out_of_memory();
    }
    item->name = name;
    *(copy->sources != NULL ? &copy->last_source->next : &copy->sources) = item;
    copy->last_source = item;
  }
  return TV_OK;
}

static tv_status copy_node(cloner *state, const tv_node *node) {
  tv_node_spec spec = {.before = state->before,
                       .op = node->op,
                       .opset = node->opset,
                       .input_count = node->input_count,
                       .capture_count = node->capture_count,
                       .output_count = node->output_count};
  tv_node *copy = NULL;
  TV_TRY(name_copy(state, node->name, &spec.name));
  TV_TRY(tv_graph_add_node(state->graph, &spec, &copy));
  state->nodes[node->id] = copy;
  copy->sealed = node->sealed;
  copy->user_kernels = node->user_kernels;
  tv_value *value = NULL;
  for (int index = 0; index < node->input_count + node->capture_count; index++) {
    TV_TRY(copy_value(state, node->inputs[index].value, &value));
    tv_node_set_input(copy, index, value);
  }
  for (int index = 0; index < node->output_count; index++) {
    TV_TRY(copy_value(state, node->outputs[index], &value));
    tv_node_set_output(copy, index, value);
  }
  TV_TRY(copy_sources(copy, node));
  copy_precision(copy, node);
  return tv_node_copy_attributes(copy, node);
}

static tv_status copy_output(cloner *state, const tv_graph_output *output) {
  tv_value *value = NULL;
  TV_TRY(copy_value(state, output->value, &value));
  TV_TRY(tv_graph_add_output(state->graph, output->name, value));
  if (output->declared == NULL) {
    return TV_OK;
  }
  tv_graph_output *copy = &state->graph->outputs.items[state->graph->outputs.count - 1];
  copy->declared = tv_graph_import_type(state->graph, output->declared);
  return copy->declared != NULL ? TV_OK : tv_out_of_memory();
}

static tv_status copy_properties(tv_graph *graph, tv_properties *target, const tv_properties *source) {
  for (size_t index = 0; index < source->count; index++) {
    TV_TRY(tv_graph_add_property(graph, target, source->items[index].key, source->items[index].value));
  }
  return TV_OK;
}

static tv_status make_tables(cloner *state) {
  state->values = TV_REGION_NEW(&state->scratch, tv_value *, state->source->value_count);
  state->nodes = TV_REGION_NEW(&state->scratch, tv_node *, state->source->node_count);
  return state->values != NULL && state->nodes != NULL ? TV_OK : tv_out_of_memory();
}

static tv_status copy_nodes(cloner *state) {
  const tv_graph *source = state->source;
  TV_FOR_EACH_NODE (node, source) {
    TV_TRY(copy_node(state, node));
  }
  TV_FOR_EACH_NODE (node, source) {
    for (size_t index = 0; index < node->control_inputs.count; index++) {
      const tv_node *earlier = node->control_inputs.items[index];
      TV_TRY(tv_node_add_control_input(state->nodes[node->id], state->nodes[earlier->id]));
    }
  }
  return TV_OK;
}

static tv_status copy_graph(cloner *state) {
  const tv_graph *source = state->source;
  TV_TRY(make_tables(state));
  tv_value *value = NULL;
  for (size_t index = 0; index < source->inputs.count; index++) {
    TV_TRY(copy_value(state, source->inputs.items[index], &value));
  }
  for (size_t index = 0; index < source->initializers.count; index++) {
    TV_TRY(copy_value(state, source->initializers.items[index], &value));
  }
  TV_TRY(copy_nodes(state));
  for (size_t index = 0; index < source->outputs.count; index++) {
    TV_TRY(copy_output(state, &source->outputs.items[index]));
  }
  TV_TRY(copy_properties(state->graph, &state->graph->metadata, &source->metadata));
  TV_TRY(copy_properties(state->graph, &state->graph->header, &source->header));
  return tv_dims_status(state->graph->dims);
}

static tv_status clone_sharing(const tv_graph *graph, tv_dims *dims, tv_graph **out_graph) {
  cloner state = {.source = graph};
  TV_TRY(tv_graph_create(graph->name, dims, &state.graph));
  tv_status status = copy_graph(&state);
  tv_region_free(&state.scratch);
  if (status != TV_OK) {
    tv_graph_release(state.graph);
    return status;
  }
  *out_graph = state.graph;
  return TV_OK;
}

tv_status tv_graph_clone(const tv_graph *graph, tv_graph **out_graph) {
  return clone_sharing(graph, NULL, out_graph);
}

static tv_status copy_inline(cloner *state, tv_value *const *inputs, tv_value **out_results) {
  const tv_graph *body = state->source;
  TV_TRY(make_tables(state));
  for (size_t index = 0; index < body->inputs.count; index++) {
    state->values[body->inputs.items[index]->id] = inputs[index];
  }
  TV_TRY(copy_nodes(state));
  for (size_t index = 0; index < body->outputs.count; index++) {
    TV_TRY(copy_value(state, body->outputs.items[index].value, &out_results[index]));
  }
  return tv_dims_status(state->graph->dims);
}

tv_status tv_graph_inline(tv_graph *graph, tv_node *before, const char *prefix, const tv_graph *body,
                          tv_value *const *inputs, tv_value **out_results) {
  cloner state = {.source = body, .graph = graph, .before = before, .prefix = prefix};
  tv_status status = copy_inline(&state, inputs, out_results);
  tv_region_free(&state.scratch);
  return status;
}
