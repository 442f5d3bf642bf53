// The builder's nodes from those of a tv_graph.
#include "builder/internal.h"

typedef struct adopter {
  tv_builder_make make;
  void *context;
  tv_dims *dims;  // For all the declared types. The source's table may be in use on another thread.
  tv_region scratch;
} adopter;

typedef struct scope {
  adopter *adopter;
  const tv_graph *source;
  tv_builder_value **values;  // These two by the originals' ids.
  tv_builder_node **nodes;
  tv_map names;           // A tv_graph may use one for several values.
  tv_builder_nodes held;  // The inputs, and then what leads to no output.
} scope;

static tv_status adopt_graph(adopter *state, tv_builder_graph *graph, const tv_graph *source,
                             tv_builder_value *const *captures, int capture_count);

static tv_builder_type adopt_type(const adopter *state, const tv_type *type) {
  tv_builder_type copy = {*type, state->dims};
  tv_shape_import(state->dims, &copy.type.shape);
  return copy;
}

static tv_status adopt_value(scope *within, const tv_value *source, tv_builder_value *value) {
  tv_builder_node *node = tv_builder_producer(value);
  tv_text name = {0};
  tv_builder_unused_name(source->name, &within->names, &within->names, &name);
  tv_status status = tv_out_of_memory();
  if (!name.failed) {
    status = tv_builder_is_source(node) ? tv_builder_rename(node, tv_text_get(&name), TV_NAME_GIVEN)
                                        : tv_builder_rename_value(value, tv_text_get(&name));
  }
  tv_text_free(&name);
  within->values[source->id] = value;
  return status != TV_OK ? status : tv_map_put_name(&within->names, value->base.name, value);
}

static tv_status adopt_source(scope *within, const tv_value *source) {
  const adopter *state = within->adopter;
  tv_builder_node *node = NULL;
  TV_TRY(state->make(state->context, source->is_input ? &tv_builder_data : &tv_builder_const, &node));
  TV_TRY(adopt_value(within, source, tv_builder_output(node, 0)));
  if (source->is_input) {
    TV_TRY(
        tv_builder_declare(node, &(tv_builder_declaration){true, 0, adopt_type(state, &source->fact.type)}));
  }
  TV_TRY(source->constant ? tv_builder_set_constant(node, source->constant, source->fact.type.format)
                          : TV_OK);
  bool is_held = source->is_input || source->use_count + source->output_count == 0;
  return is_held ? TV_ARRAY_PUSH_IN(&within->adopter->scratch, &within->held, node) : TV_OK;
}

static tv_status adopt_bodies(adopter *state, const tv_node *source, tv_builder_node *node,
                              tv_builder_value *const *captures) {
  for (size_t index = 0; index < source->attributes.count; index++) {
    const tv_attribute *attribute = &source->attributes.items[index];
    tv_builder_node *root = NULL;
    if (attribute->type == TV_ATTRIBUTE_GRAPH) {
      TV_TRY(state->make(state->context, NULL, &root));
      TV_TRY(adopt_graph(state, (tv_builder_graph *)root, attribute->graph, captures, source->capture_count));
      TV_TRY(tv_builder_set_attribute(node, attribute->name, attribute, (tv_builder_graph *)root));
    }
  }
  return TV_OK;
}

static tv_status adopt_edges(const scope *within, const tv_node *source, tv_builder_node *node) {
  tv_region *scratch = &within->adopter->scratch;
  int own = node->base.input_count;
  tv_builder_value **values = TV_REGION_NEW(scratch, tv_builder_value *, own + source->capture_count);
  tv_builder_node **earlier = TV_REGION_NEW(scratch, tv_builder_node *, source->control_inputs.count);
  if (values == NULL || earlier == NULL) {
    return tv_out_of_memory();
  }
  for (int index = 0; index < source->input_count + source->capture_count; index++) {
    const tv_value *value = source->inputs[index].value;
    int place = index < source->input_count ? index : index - source->input_count + own;
    values[place] = value != NULL ? within->values[value->id] : NULL;
  }
  for (size_t index = 0; index < source->control_inputs.count; index++) {
    earlier[index] = within->nodes[source->control_inputs.items[index]->id];
  }
  TV_TRY(tv_builder_relink(node, values, own, NULL, 0, NULL));
  TV_TRY(tv_builder_set_controls(node, earlier, source->control_inputs.count));
  return adopt_bodies(within->adopter, source, node, values + own);
}

static tv_status adopt_node(scope *within, const tv_node *source) {
  tv_builder_node *node = NULL;
  TV_TRY(within->adopter->make(within->adopter->context, source->op, &node));
  within->nodes[source->id] = node;
  TV_TRY(tv_builder_copy_plain_settings(node, source));
  bool is_needed = source->control_use_count > 0;
  for (int index = 0; index < source->output_count; index++) {
    const tv_value *value = source->outputs[index];
    tv_builder_output(node, index)->kept = value != NULL;
    TV_TRY(value != NULL ? adopt_value(within, value, tv_builder_output(node, index)) : TV_OK);
    is_needed |= value != NULL && value->use_count + value->output_count > 0;
  }
  TV_TRY(adopt_edges(within, source, node));
  return is_needed ? TV_OK : TV_ARRAY_PUSH_IN(&within->adopter->scratch, &within->held, node);
}

static tv_status adopt_outputs(const scope *within, tv_builder_graph *graph) {
  const tv_graph_output *outputs = within->source->outputs.items;
  size_t count = within->source->outputs.count;
  tv_builder_value **values = TV_REGION_NEW(&within->adopter->scratch, tv_builder_value *, count);
  for (size_t index = 0; values != NULL && index < count; index++) {
    values[index] = within->values[outputs[index].value->id];
  }
  TV_TRY(values != NULL ? tv_builder_set_outputs(graph, values, count) : tv_out_of_memory());
  for (size_t index = 0; index < count; index++) {
    tv_builder_type declared = {0};
    if (outputs[index].declared != NULL) {
      declared = adopt_type(within->adopter, outputs[index].declared);
    }
    TV_TRY(tv_builder_label_output(graph, (int)index, outputs[index].name, &declared));
  }
  return TV_OK;
}

static tv_status adopt_contents(scope *within, tv_builder_graph *graph, tv_builder_value *const *captures,
                                int capture_count) {
  const tv_graph *source = within->source;
  size_t own = source->inputs.count - (size_t)capture_count;
  for (size_t index = 0; index < source->inputs.count; index++) {
    if (index < own || captures == NULL) {
      TV_TRY(adopt_source(within, source->inputs.items[index]));
    } else {
      within->values[source->inputs.items[index]->id] = captures[index - own];
    }
  }
  for (size_t index = 0; index < source->initializers.count; index++) {
    const tv_value *value = source->initializers.items[index];
    TV_TRY(within->values[value->id] == NULL ? adopt_source(within, value) : TV_OK);
  }
  TV_FOR_EACH_NODE (node, source) {
    TV_TRY(adopt_node(within, node));
  }
  TV_TRY(tv_builder_rename(&graph->root, source->name, TV_NAME_GIVEN));
  TV_TRY(tv_builder_set_captures(graph, captures, (size_t)capture_count));
  TV_TRY(tv_builder_set_controls(&graph->root, within->held.items, within->held.count));
  graph->input_count = (int)own;
  return adopt_outputs(within, graph);
}

static tv_status adopt_graph(adopter *state, tv_builder_graph *graph, const tv_graph *source,
                             tv_builder_value *const *captures, int capture_count) {
  scope within = {.adopter = state,
                  .source = source,
                  .values = TV_REGION_NEW(&state->scratch, tv_builder_value *, source->value_count),
                  .nodes = TV_REGION_NEW(&state->scratch, tv_builder_node *, source->node_count)};
  tv_status status = within.values && within.nodes ? adopt_contents(&within, graph, captures, capture_count)
                                                   : tv_out_of_memory();
  tv_map_free(&within.names);
  return status;
}

tv_status tv_builder_adopt(tv_builder_graph *graph, const tv_graph *source, tv_builder_make make,
                           void *context) {
  adopter state = {.make = make, .context = context};
  TV_TRY(tv_dims_create(&state.dims));
  tv_status status = adopt_graph(&state, graph, source, NULL, 0);
  status = status != TV_OK ? status : tv_dims_status(state.dims);
  tv_dims_release(state.dims);
  tv_region_free(&state.scratch);
  // Here, so that the first edit costs no more than any other.
  return status != TV_OK ? status : tv_builder_settle_graph(graph);
}
