// The life of nodes, and the edits to them.
#include <string.h>

#include "builder/internal.h"

const tv_op tv_builder_data = {.name = "Data", .since = 1, .outputs = TV_PORTS(TV_PORT("y", TV_ANY, 0, 0))};
const tv_op tv_builder_const = {.name = "Const", .since = 1, .outputs = TV_PORTS(TV_PORT("y", TV_ANY, 0, 0))};

void tv_builder_drop(tv_builder_node *node) {
  if (node->drops++ == 0) {
    node->next_dropped = node->host->dropped;
    node->host->dropped = node;
  }
}

void tv_builder_release_dropped(tv_builder_host *host) {
  // A node that dies drops those before it. The outermost call takes them, so that no chain is too long.
  static _Thread_local bool releasing;
  if (releasing) {
    return;
  }
  releasing = true;
  while (host->dropped != NULL) {
    tv_builder_node *node = host->dropped;
    if (--node->drops == 0) {
      host->dropped = node->next_dropped;
    }
    host->release(node);
  }
  releasing = false;
}

// Edges. A new one is added before the old one goes, so that the nodes behind both never leave a graph.

static void add_edge(const tv_builder_node *user, tv_builder_node *earlier, const tv_builder_value *value) {
  earlier->host->retain(earlier);
  tv_builder_count_edge(user, earlier, value);
}

static void remove_edge(const tv_builder_node *user, tv_builder_node *earlier,
                        const tv_builder_value *value) {
  tv_builder_discount_edge(user, earlier, value);
  tv_builder_drop(earlier);
}

static void add_input(const tv_builder_node *user, const tv_builder_value *value) {
  if (value != NULL) {
    add_edge(user, tv_builder_producer(value), value);
  }
}

static void remove_input(const tv_builder_node *user, const tv_builder_value *value) {
  if (value != NULL) {
    remove_edge(user, tv_builder_producer(value), value);
  }
}

// A body that has gained or lost a Data captures more or less.
static tv_status end_edge_change(const tv_builder_node *node, tv_builder_wave *wave) {
  tv_builder_invalidate_holders(node, wave);
  TV_FOR_EACH_MEMBERSHIP (member, node) {
    TV_TRY(member->graph->strays_changed ? tv_builder_update_holders(member->graph, wave) : TV_OK);
  }
  return TV_OK;
}

static tv_status connect(const tv_builder_edge *edge, tv_builder_wave *wave) {
  tv_builder_node *user = edge->user;
  if (edge->index < 0 || edge->index >= user->base.input_count) {
    return tv_fail(TV_MODEL_ERROR, "'%s' has no input %d", user->base.name, edge->index);
  }
  tv_builder_value *old = tv_builder_input(user, edge->index);
  tv_builder_value *value = edge->value;
  add_input(user, value);
  tv_node_set_input(&user->base, edge->index, (tv_value *)value);
  remove_input(user, old);
  if (!(old && old->known && value && value->known &&
        tv_builder_same_fact(&old->base.fact, &value->base.fact))) {
    tv_builder_invalidate(user, wave);
  }
  return end_edge_change(user, wave);
}

tv_status tv_builder_connect(const tv_builder_edge *edges, size_t count) {
  for (size_t index = 0; index < count; index++) {
    TV_TRY(edges[index].value != NULL ? tv_builder_settle(edges[index].value) : TV_OK);
  }
  tv_builder_wave wave = {0};
  tv_status status = TV_OK;
  for (size_t index = 0; status == TV_OK && index < count; index++) {
    status = connect(&edges[index], &wave);
  }
  return tv_builder_end_edit(&wave, status);
}

tv_status tv_builder_relink(tv_builder_node *node, tv_builder_value *const *inputs, int input_count,
                            tv_builder_value *const *captures, int capture_count, tv_builder_wave *wave) {
  tv_use *uses = tv_allocate((size_t)input_count + (size_t)capture_count, sizeof *uses);
  if (uses == NULL) {
    return tv_out_of_memory();
  }
  tv_node old = node->base;
  tv_node new = {.inputs = uses};
  for (int index = 0; index < input_count + capture_count; index++) {
    int capture = index - input_count;
    tv_value *value = NULL;
    if (capture < 0) {
      value = inputs != NULL ? (tv_value *)inputs[index] : tv_node_input(&old, index);
    } else {
      value = captures != NULL ? (tv_value *)captures[capture] : old.inputs[old.input_count + capture].value;
    }
    add_input(node, (tv_builder_value *)value);
    tv_node_set_input(&new, index, value);
    uses[index].node = &node->base;
  }
  node->base.inputs = uses;
  node->base.input_count = input_count;
  node->base.capture_count = capture_count;
  for (int index = 0; index < old.input_count + old.capture_count; index++) {
    remove_input(node, (tv_builder_value *)old.inputs[index].value);
    tv_node_set_input(&old, index, NULL);
  }
  tv_free(old.inputs);
  tv_builder_invalidate(node, wave);
  return end_edge_change(node, wave);
}

tv_status tv_builder_resize_inputs(tv_builder_node *node, int count) {
  if (count < 0 || (count > 0 && tv_op_input(node->base.op, count - 1) == NULL)) {
    return tv_fail(TV_MODEL_ERROR, "%s cannot have %d inputs", node->base.op->name, count);
  }
  return tv_builder_relink(node, NULL, count, NULL, node->base.capture_count, NULL);
}

tv_status tv_builder_set_controls(tv_builder_node *node, tv_builder_node *const *earlier, size_t count) {
  tv_node **items = (tv_node **)tv_allocate(count, sizeof(tv_node *));
  if (items == NULL) {
    return tv_out_of_memory();
  }
  for (size_t index = 0; index < count; index++) {
    add_edge(node, earlier[index], NULL);
    items[index] = &earlier[index]->base;
  }
  tv_node old = node->base;
  node->base.control_inputs.items = items;
  node->base.control_inputs.count = count;
  for (size_t index = 0; index < old.control_inputs.count; index++) {
    remove_edge(node, (tv_builder_node *)old.control_inputs.items[index], NULL);
  }
  tv_free((void *)old.control_inputs.items);
  return end_edge_change(node, NULL);
}

// Bodies.

typedef TV_ARRAY(tv_builder_value *) value_list;

static tv_status add_once(value_list *list, tv_builder_value *value, int64_t visit) {
  if (value->visit == visit) {
    return TV_OK;
  }
  value->visit = visit;
  return TV_ARRAY_PUSH(list, value);
}

static tv_status list_captures(const tv_builder_node *holder, value_list *list) {
  int64_t visit = ++holder->host->steps;
  for (size_t index = 0; index < holder->bodies.count; index++) {
    const tv_builder_graph *body = holder->bodies.items[index].graph;
    for (int edge = body->root.base.input_count; edge < tv_builder_data_edge_count(&body->root); edge++) {
      TV_TRY(add_once(list, tv_builder_input(&body->root, edge), visit));
    }
    for (const tv_builder_node *stray = NULL; (stray = tv_builder_next_stray(body, stray)) != NULL;) {
      TV_TRY(add_once(list, tv_builder_output(stray, 0), visit));
    }
  }
  return TV_OK;
}

static tv_status update_captures(tv_builder_node *holder, tv_builder_wave *wave) {
  value_list list = {0};
  tv_status status = list_captures(holder, &list);
  int own = holder->base.input_count;
  bool same = list.count == (size_t)holder->base.capture_count;
  for (size_t index = 0; same && index < list.count; index++) {
    same = list.items[index] == tv_builder_input(holder, own + (int)index);
  }
  if (status == TV_OK && !same) {
    status = tv_builder_relink(holder, NULL, own, list.items, (int)list.count, wave);
  }
  tv_free((void *)list.items);
  return status;
}

tv_status tv_builder_update_holders(tv_builder_graph *graph, tv_builder_wave *wave) {
  graph->strays_changed = false;
  tv_status status = TV_OK;
  for (size_t index = 0; status == TV_OK && index < graph->holders.count; index++) {
    status = update_captures(graph->holders.items[index], wave);
  }
  graph->needs_rebuild |= status != TV_OK;
  return status;
}

tv_builder_graph *tv_builder_find_body(const tv_builder_node *node, const char *attribute) {
  for (size_t index = 0; index < node->bodies.count; index++) {
    if (strcmp(node->bodies.items[index].attribute, attribute) == 0) {
      return node->bodies.items[index].graph;
    }
  }
  return NULL;
}

static void remove_body(tv_builder_node *holder, size_t index) {
  tv_builder_graph *body = holder->bodies.items[index].graph;
  tv_builder_node **place = body->holders.items;
  while (*place != holder) {
    place++;
  }
  *place = body->holders.items[--body->holders.count];
  holder->bodies.items[index] = holder->bodies.items[--holder->bodies.count];
  tv_builder_drop(&body->root);
}

// `body` may be NULL.
static tv_status set_body(tv_builder_node *holder, const char *name, tv_builder_graph *body,
                          tv_builder_wave *wave) {
  for (size_t index = 0; index < holder->bodies.count; index++) {
    if (strcmp(holder->bodies.items[index].attribute, name) == 0) {
      remove_body(holder, index);
    }
  }
  if (body != NULL) {
    tv_builder_body entry = {tv_op_attribute(holder->base.op, name)->value.name, body};
    TV_TRY(TV_ARRAY_PUSH(&body->holders, holder));
    tv_status status = TV_ARRAY_PUSH(&holder->bodies, entry);
    if (status != TV_OK) {
      body->holders.count--;
      return status;
    }
    holder->host->retain(&body->root);
  }
  return update_captures(holder, wave);
}

// Attributes and declarations.

static tv_status put_attribute(tv_node *node, tv_attribute attribute) {
  if (attribute.type == TV_ATTRIBUTE_GRAPH) {
    attribute.graph = NULL;
  }
  return tv_node_set_attribute(node, &attribute);
}

// Gives the node the attributes of `source`, with one changed. They move to a new region, since a region
// frees nothing that is replaced in it.
static tv_status store_attributes(tv_builder_node *node, const tv_node *source, const char *name,
                                  const tv_attribute *attribute) {
  tv_node copy = {0};
  TV_TRY(tv_graph_create("", NULL, &copy.graph));
  tv_status status = TV_OK;
  for (size_t index = 0; status == TV_OK && index < source->attributes.count; index++) {
    const tv_attribute *old = &source->attributes.items[index];
    const tv_attribute *kept = name != NULL && strcmp(old->name, name) == 0 ? attribute : old;
    status = kept != NULL ? put_attribute(&copy, *kept) : TV_OK;
    attribute = kept == attribute ? NULL : attribute;
  }
  if (status == TV_OK && attribute != NULL) {
    status = put_attribute(&copy, *attribute);
  }
  tv_graph *unused = status == TV_OK ? node->base.graph : copy.graph;
  if (status == TV_OK) {
    node->base.graph = copy.graph;
    node->base.attributes = copy.attributes;
  }
  tv_graph_release(unused);
  return status;
}

tv_status tv_builder_set_attribute(tv_builder_node *node, const char *name, const tv_attribute *attribute,
                                   tv_builder_graph *body) {
  TV_TRY(store_attributes(node, &node->base, name, attribute));
  tv_builder_wave wave = {0};
  tv_builder_invalidate(node, &wave);
  return tv_builder_end_edit(&wave, set_body(node, name, body, &wave));
}

void tv_builder_keep_type(tv_builder_type *target, const tv_builder_type *type) {
  tv_dims *old = target->dims;
  *target = type != NULL ? *type : (tv_builder_type){0};
  tv_dims_retain(target->dims);
  tv_dims_release(old);
}

const tv_builder_type *tv_builder_declared(const tv_builder_node *node, bool is_output, int index) {
  for (size_t place = 0; place < node->declarations.count; place++) {
    const tv_builder_declaration *declaration = &node->declarations.items[place];
    if (declaration->is_output == is_output && declaration->index == index) {
      return &declaration->declared;
    }
  }
  return NULL;
}

tv_status tv_builder_declare(tv_builder_node *node, const tv_builder_declaration *declaration) {
  if (tv_builder_declared(node, declaration->is_output, declaration->index) == NULL) {
    tv_builder_declaration empty = {.is_output = declaration->is_output, .index = declaration->index};
    TV_TRY(TV_ARRAY_PUSH(&node->declarations, empty));
  }
  tv_builder_keep_type(
      (tv_builder_type *)tv_builder_declared(node, declaration->is_output, declaration->index),
      &declaration->declared);
  if (tv_builder_is_source(node)) {
    return tv_builder_describe_source(node, declaration->declared.type.format);
  }
  tv_builder_wave wave = {0};
  tv_builder_invalidate(node, &wave);
  return tv_builder_end_edit(&wave, TV_OK);
}

tv_status tv_builder_set_constant(tv_builder_node *source, tv_constant *constant, tv_axis_labels format) {
  tv_value *value = source->base.outputs[0];
  tv_constant *old = value->constant;  // Its fact is compared with the new one.
  value->constant = tv_constant_retain(constant);
  tv_status status = tv_builder_describe_source(source, format);
  tv_constant_release(old);
  return status;
}

// Outputs.

static tv_status add_values(tv_builder_node *node, int count) {
  tv_value **values =
      (tv_value **)tv_reallocate((void *)node->base.outputs, (size_t)count, sizeof(tv_value *));
  if (values == NULL) {
    return tv_out_of_memory();
  }
  node->base.outputs = values;
  for (; node->value_count < count; node->value_count++) {
    tv_builder_value *value = tv_allocate(1, sizeof *value);
    if (value == NULL) {
      return tv_out_of_memory();
    }
    const tv_port *port = tv_op_output(node->base.op, node->value_count);
    value->kept = (port->flags & TV_VARIADIC) || !(port->flags & TV_OPTIONAL);
    value->base.producer = &node->base;
    value->base.output_index = node->value_count;
    values[node->value_count] = &value->base;
  }
  return TV_OK;
}

tv_status tv_builder_resize_outputs(tv_builder_node *node, int count) {
  if (count == node->base.output_count) {
    return TV_OK;
  }
  if (count < 0 || (count > 0 && tv_op_output(node->base.op, count - 1) == NULL)) {
    return tv_fail(TV_MODEL_ERROR, "%s cannot have %d outputs", node->base.op->name, count);
  }
  TV_TRY(count > node->value_count ? add_values(node, count) : TV_OK);
  tv_builder_unlist_everywhere(node);
  TV_TRY(tv_builder_name_outputs(node, count));
  node->base.output_count = count;
  tv_builder_invalidate(node, NULL);
  return TV_OK;
}

// Whole nodes.

static int fixed_port_count(const tv_port *ports) {
  int count = tv_port_count(ports);
  return count - (count > 0 && (ports[count - 1].flags & TV_VARIADIC));
}

tv_status tv_builder_init_node(tv_builder_node *node, tv_builder_host *host, const tv_op *op, int opset) {
  node->base.op = op;
  node->base.opset = opset;
  node->host = host;
  node->serial = host->serials++;
  node->blocked = tv_builder_is_source(node);
  node->stale = !node->blocked;
  TV_TRY(tv_builder_set_text(&node->base.name, "%s_%lld", op->name, (long long)node->serial));
  TV_TRY(tv_builder_resize_inputs(node, fixed_port_count(op->inputs)));
  return tv_builder_resize_outputs(node, fixed_port_count(op->outputs));
}

tv_status tv_builder_copy_plain_settings(tv_builder_node *node, const tv_node *source) {
  node->base.opset = source->opset;
  node->base.precision = source->precision;
  node->base.precision_named = source->precision_named;
  node->base.weights = source->weights;
  TV_TRY(tv_builder_rename(node, source->name, TV_NAME_GIVEN));
  TV_TRY(source->attributes.count > 0 ? store_attributes(node, source, NULL, NULL) : TV_OK);
  TV_TRY(source->input_count > node->base.input_count ? tv_builder_resize_inputs(node, source->input_count)
                                                      : TV_OK);
  return source->output_count > node->base.output_count
             ? tv_builder_resize_outputs(node, source->output_count)
             : TV_OK;
}

tv_status tv_builder_copy_settings(tv_builder_node *node, const tv_builder_node *source) {
  TV_TRY(tv_builder_copy_plain_settings(node, &source->base));
  for (int index = 0; index < source->base.output_count; index++) {
    const tv_builder_value *value = tv_builder_output(source, index);
    tv_builder_output(node, index)->kept = value->kept;
    TV_TRY(value->has_own_name ? tv_builder_rename_value(tv_builder_output(node, index), value->base.name)
                               : TV_OK);
  }
  for (size_t index = 0; index < source->declarations.count; index++) {
    TV_TRY(tv_builder_declare(node, &source->declarations.items[index]));
  }
  const tv_value *value = tv_builder_is_source(source) ? source->base.outputs[0] : NULL;
  return value && value->constant ? tv_builder_set_constant(node, value->constant, value->fact.type.format)
                                  : TV_OK;
}

void tv_builder_clear(tv_builder_node *node) {
  TV_FOR_EACH_MEMBERSHIP (member, node) {
    member->graph->needs_rebuild = true;
  }
  for (int index = 0; index < tv_builder_data_edge_count(node); index++) {
    remove_input(node, tv_builder_input(node, index));
    tv_node_set_input(&node->base, index, NULL);
  }
  node->base.input_count = node->base.capture_count = 0;
  while (node->base.control_inputs.count > 0) {
    tv_builder_drop((tv_builder_node *)node->base.control_inputs.items[--node->base.control_inputs.count]);
  }
  while (node->bodies.count > 0) {
    remove_body(node, 0);
  }
  if (tv_builder_is_root(node)) {
    ((tv_builder_graph *)node)->input_count = 0;
  }
}

void tv_builder_destroy(tv_builder_node *node) {
  tv_builder_clear(node);
  if (tv_builder_is_root(node)) {
    tv_builder_free_graph((tv_builder_graph *)node);
  }
  while (node->memberships != NULL) {
    tv_builder_free_member(node->memberships);
  }
  for (int index = 0; index < node->value_count; index++) {
    tv_builder_value *value = tv_builder_output(node, index);
    tv_constant_release(value->base.constant);
    tv_dims_release(value->dims);
    tv_free((void *)value->base.fact.elements);
    tv_free((void *)value->base.name);
    tv_free(value);
  }
  for (size_t index = 0; index < node->declarations.count; index++) {
    tv_dims_release(node->declarations.items[index].declared.dims);
  }
  tv_graph_release(node->base.graph);
  tv_free(node->declarations.items);
  tv_free(node->bodies.items);
  tv_free((void *)node->base.control_inputs.items);
  tv_free((void *)node->base.outputs);
  tv_free(node->base.inputs);
  tv_free((void *)node->base.name);
}
