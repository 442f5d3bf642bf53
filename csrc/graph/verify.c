// Checks of structure. Types and shapes are checked by inference.
#include <inttypes.h>
#include <string.h>

#include "graph/graph.h"

static tv_status check_count(const tv_port *ports, int count, const char *side) {
  int declared = tv_port_count(ports);
  if (count > declared && (declared == 0 || !(ports[declared - 1].flags & TV_VARIADIC))) {
    return tv_fail(TV_MODEL_ERROR, "it has %d %ss, but the operator has at most %d", count, side, declared);
  }
  return TV_OK;
}

static tv_status check_inputs(const tv_node *node) {
  TV_TRY(check_count(node->op->inputs, node->input_count, "input"));
  int declared = tv_port_count(node->op->inputs);
  for (int index = 0; index < declared || index < node->input_count; index++) {
    const tv_port *port = tv_op_input(node->op, index);
    if (tv_node_input(node, index) != NULL) {
      continue;
    }
    if ((port->flags & TV_VARIADIC) && index < node->input_count) {
      return tv_fail(TV_MODEL_ERROR, "item %d of dynamic input '%s' is missing", index - (declared - 1),
                     port->name);
    }
    if (!(port->flags & TV_OPTIONAL)) {
      return tv_fail(TV_MODEL_ERROR, "required input '%s' is missing", port->name);
    }
  }
  return TV_OK;
}

static tv_status check_outputs(const tv_node *node) {
  TV_TRY(check_count(node->op->outputs, node->output_count, "output"));
  for (int index = 0; index < tv_port_count(node->op->outputs); index++) {
    const tv_port *port = &node->op->outputs[index];
    bool present =
        port->flags & TV_VARIADIC ? index < node->output_count : tv_node_output(node, index) != NULL;
    if (!present && !(port->flags & TV_OPTIONAL)) {
      return tv_fail(TV_MODEL_ERROR, "required output '%s' is missing", port->name);
    }
  }
  return TV_OK;
}

static tv_status check_choice(const tv_attribute_spec *spec, const char *text, size_t length) {
  tv_phrase allowed = {{0}};
  for (const char *choice = spec->choices;; choice++) {
    size_t size = strcspn(choice, "|");
    if (size == length && memcmp(choice, text, length) == 0) {
      return TV_OK;
    }
    allowed =
        tv_phrase_format("%s%s%.*s", allowed.text, choice != spec->choices ? ", " : "", (int)size, choice);
    choice += size;
    if (*choice == '\0') {
      return tv_fail(TV_MODEL_ERROR, "attribute '%s' is '%s', but must be one of: %s", spec->value.name, text,
                     allowed.text);
    }
  }
}

static tv_status check_integer_choice(const tv_attribute_spec *spec, int64_t value) {
  tv_phrase text = tv_phrase_format("%" PRId64, value);
  return check_choice(spec, text.text, strlen(text.text));
}

static tv_status check_choices(const tv_attribute_spec *spec, const tv_attribute *attribute) {
  if (attribute->type == TV_ATTRIBUTE_INT) {
    return check_integer_choice(spec, attribute->integer);
  }
  if (attribute->type == TV_ATTRIBUTE_STRING) {
    return check_choice(spec, attribute->text, (size_t)attribute->count);
  }
  for (int64_t index = 0; attribute->type == TV_ATTRIBUTE_INTS && index < attribute->count; index++) {
    TV_TRY(check_integer_choice(spec, attribute->integers[index]));
  }
  for (int64_t index = 0; attribute->type == TV_ATTRIBUTE_STRINGS && index < attribute->count; index++) {
    TV_TRY(check_choice(spec, attribute->strings[index]->bytes, attribute->strings[index]->length));
  }
  return TV_OK;
}

tv_status tv_op_find_attribute(const tv_op *op, int opset, const char *name,
                               const tv_attribute_spec **out_spec) {
  const tv_attribute_spec *spec = tv_op_attribute(op, name);
  if (spec == NULL) {
    tv_suggestion suggestion = {.wanted = name};
    for (spec = op->attributes; spec != NULL && spec->value.name != NULL; spec++) {
      tv_suggestion_offer(&suggestion, spec->value.name);
    }
    return tv_fail(TV_MODEL_ERROR, "unknown attribute '%s'%s", name, tv_suggestion_phrase(&suggestion).text);
  }
  if (spec->since > opset) {
    return tv_fail(TV_MODEL_ERROR, "attribute '%s' needs opset %d, but the node has opset %d", name,
                   spec->since, opset);
  }
  *out_spec = spec;
  return TV_OK;
}

tv_status tv_op_check_attribute(const tv_op *op, int opset, const tv_attribute *attribute) {
  const tv_attribute_spec *spec = NULL;
  TV_TRY(tv_op_find_attribute(op, opset, attribute->name, &spec));
  if (attribute->type != spec->value.type) {
    return tv_fail(TV_MODEL_ERROR, "attribute '%s' must be %s, not %s", attribute->name,
                   tv_attribute_type_name(spec->value.type), tv_attribute_type_name(attribute->type));
  }
  return spec->choices != NULL ? check_choices(spec, attribute) : TV_OK;
}

static tv_status check_node(const tv_node *node) {
  TV_TRY(check_inputs(node));
  TV_TRY(check_outputs(node));
  for (size_t index = 0; index < node->attributes.count; index++) {
    TV_TRY(tv_op_check_attribute(node->op, node->opset, &node->attributes.items[index]));
  }
  for (const tv_attribute_spec *spec = node->op->attributes; spec != NULL && spec->value.name != NULL;
       spec++) {
    if (spec->required && spec->since <= node->opset && tv_node_attribute(node, spec->value.name) == NULL) {
      return tv_fail(TV_MODEL_ERROR, "required attribute '%s' is missing", spec->value.name);
    }
  }
  return TV_OK;
}

tv_status tv_node_verify(const tv_node *node) {
  return tv_node_context(node, check_node(node));
}

typedef struct verifier {
  const tv_graph *graph;
  bool *seen;  // By node id.
} verifier;

static tv_status check_defined(const verifier *state, const tv_value *value) {
  const tv_node *producer = value->producer;
  if (producer == NULL) {
    bool defined = value->is_input || value->constant != NULL || value->fact.elements != NULL;
    return defined ? TV_OK : tv_fail(TV_MODEL_ERROR, "nothing defines '%s'", value->name);
  }
  if (producer->graph != state->graph || !state->seen[producer->id]) {
    return tv_fail(TV_MODEL_ERROR, "'%s' is used before node '%s' makes it", value->name, producer->name);
  }
  return TV_OK;
}

static tv_status check_uses(const tv_node *node, const verifier *state) {
  for (int index = 0; index < node->input_count + node->capture_count; index++) {
    const tv_use *use = &node->inputs[index];
    if (use->value == NULL && index >= node->input_count) {
      return tv_fail(TV_MODEL_ERROR, "capture %d is missing", index - node->input_count);
    }
    if (use->value == NULL) {
      continue;
    }
    if (use->node != node || (use->previous != NULL ? use->previous->next : use->value->uses) != use) {
      return tv_fail(TV_MODEL_ERROR, "'%s' does not list this use", use->value->name);
    }
    TV_TRY(check_defined(state, use->value));
  }
  for (size_t index = 0; index < node->control_inputs.count; index++) {
    const tv_node *earlier = node->control_inputs.items[index];
    if (earlier->graph != state->graph || !state->seen[earlier->id]) {
      return tv_fail(TV_MODEL_ERROR, "control input '%s' does not come before it", earlier->name);
    }
  }
  return TV_OK;
}

static tv_status check_products(const tv_node *node) {
  for (int index = 0; index < node->output_count; index++) {
    const tv_value *value = node->outputs[index];
    if (value != NULL && (value->producer != node || value->output_index != index || value->is_input ||
                          value->constant != NULL)) {
      return tv_fail(TV_MODEL_ERROR, "'%s' is defined more than once", value->name);
    }
  }
  return TV_OK;
}

static tv_status check_subgraphs(const tv_node *node) {
  for (size_t index = 0; index < node->attributes.count; index++) {
    const tv_attribute *attribute = &node->attributes.items[index];
    if (attribute->type != TV_ATTRIBUTE_GRAPH) {
      continue;
    }
    if (attribute->graph->inputs.count < (size_t)node->capture_count) {
      return tv_fail(TV_MODEL_ERROR, "'%s' does not receive all %d captures", attribute->name,
                     node->capture_count);
    }
    TV_TRY(tv_status_context(tv_graph_verify(attribute->graph), "in '%s'", attribute->name));
  }
  return TV_OK;
}

static tv_status check_node_in_graph(const tv_node *node, const verifier *state) {
  TV_TRY(check_node(node));
  TV_TRY(check_uses(node, state));
  TV_TRY(check_products(node));
  return check_subgraphs(node);
}

static tv_status check_graph(const verifier *state) {
  TV_FOR_EACH_NODE (node, state->graph) {
    TV_TRY(tv_node_context(node, check_node_in_graph(node, state)));
    state->seen[node->id] = true;
  }
  for (size_t index = 0; index < state->graph->outputs.count; index++) {
    const tv_graph_output *output = &state->graph->outputs.items[index];
    TV_TRY(tv_status_context(check_defined(state, output->value), "output '%s'", output->name));
  }
  return TV_OK;
}

tv_status tv_graph_verify(const tv_graph *graph) {
  verifier state = {.graph = graph, .seen = tv_allocate((size_t)graph->node_count, sizeof(bool))};
  tv_status status = state.seen != NULL ? check_graph(&state) : tv_out_of_memory();
  tv_free(state.seen);
  return status;
}
