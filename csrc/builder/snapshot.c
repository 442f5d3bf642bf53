// Copies of the builder's nodes as a tv_graph: of a whole graph for a model or a file, and of one node for
// inferring it.
//
// All the copying comes first. Only then are the copies verified and inferred, which may run a user's code.
#include "base/call_stack.h"
#include "builder/formats.h"
#include "builder/internal.h"

// A table of dimensions only grows. One of this size is left to the facts that use it, and freed with them.
enum { FULL_TABLE = 256 };

// The copy of one graph or body.
typedef struct scope {
  struct copier *copier;
  const tv_builder_graph *source;  // NULL when loose nodes are copied.
  int nesting;
  tv_graph *graph;
  tv_map copies;  // By the address of the node or the value.
  const tv_declaration **declarations;
  bool must_infer;  // Formats and declarations take effect only through inference.
  struct scope *next;
} scope;

typedef struct copier {
  const tv_map *input_types;
  const tv_builder_value *wanted;
  tv_region scratch;
  scope *scopes;  // Each body comes before the graph that it is in.
} copier;

tv_status tv_builder_fail_lost_output(const tv_builder_node *user) {
  return tv_node_context(&user->base,
                         tv_fail(TV_MODEL_ERROR, "it uses an output that its producer no longer has"));
}

tv_status tv_builder_fail_no_value(const tv_builder_node *source) {
  return tv_node_context(&source->base, tv_fail(TV_MODEL_ERROR, "required attribute 'value' is missing"));
}

tv_status tv_builder_fail_nesting(void) {
  return tv_fail(TV_LIMIT_ERROR, "bodies are nested more than %d deep, or one contains its own node",
                 TV_BUILDER_MAX_NESTING);
}

static void *copy_of(const scope *within, const void *original) {
  return tv_map_get(&within->copies, (const void *)&original, sizeof original);
}

static tv_status remember(scope *within, const void *original, void *copy) {
  const void *key = tv_region_copy(&within->copier->scratch, (const void *)&original, 1, sizeof original);
  return key != NULL ? tv_map_put(&within->copies, key, sizeof original, copy) : tv_out_of_memory();
}

// Values that no copied node makes. `type` and `constant` may be NULL.
static tv_status add_source(scope *within, const tv_builder_value *value, bool is_input, const tv_type *type,
                            tv_constant *constant) {
  tv_value *copy = NULL;
  TV_TRY(tv_graph_add_value(within->graph, value->base.name, &copy));
  TV_TRY(is_input ? tv_graph_add_input(within->graph, copy) : TV_OK);
  if (type != NULL) {
    copy->fact.type = *type;
    tv_shape_import(within->graph->dims, &copy->fact.type.shape);
    within->must_infer |= type->format != TV_AXES_ND;
  }
  TV_TRY(constant != NULL ? tv_graph_set_constant(within->graph, copy, constant) : TV_OK);
  return remember(within, value, copy);
}

// A value with all that is known of it.
static tv_status add_stand_in(scope *within, const tv_builder_value *value) {
  const tv_fact *fact = &value->base.fact;
  tv_constant *constant = value->known ? value->base.constant : NULL;
  TV_TRY(add_source(within, value, constant == NULL, value->known ? &fact->type : NULL, constant));
  if (!value->known || fact->elements == NULL) {
    return TV_OK;
  }
  tv_dim *elements = TV_REGION_NEW(&within->graph->region, tv_dim, tv_fact_count(fact));
  for (int64_t index = 0; elements != NULL && index < tv_fact_count(fact); index++) {
    elements[index] = tv_dim_import(within->graph->dims, fact->elements[index]);
  }
  ((tv_value *)copy_of(within, value))->fact.elements = elements;
  return elements != NULL ? TV_OK : tv_out_of_memory();
}

// Nodes.

static bool is_computed(const scope *within, const tv_builder_value *value) {
  if (within->source != NULL) {
    return tv_builder_has_value(within->source, value);
  }
  // Asking for one more optional output does not lose those that were asked for before.
  const tv_builder_value *wanted = within->copier->wanted;
  return value->kept || value->base.uses != NULL || value == wanted || (wanted != NULL && value->known);
}

static tv_status copy_output(scope *within, const tv_builder_value *value, tv_node *node) {
  // A value may be captured, although its node is here for the sake of another.
  bool is_captured = copy_of(within, value) != NULL;
  const char *name = is_captured ? tv_region_format(&within->copier->scratch, "%s/unused", value->base.name)
                                 : value->base.name;
  tv_value *copy = NULL;
  TV_TRY(name != NULL ? tv_graph_add_value(within->graph, name, &copy) : tv_out_of_memory());
  tv_node_set_output(node, value->base.output_index, copy);
  return is_captured ? TV_OK : remember(within, value, copy);
}

// Absent inputs and outputs at the end are left off.
static tv_status add_node(scope *within, const tv_builder_node *node) {
  const tv_node *base = &node->base;
  tv_node_spec spec = {base->name,          base->op,           base->opset, base->input_count,
                       base->capture_count, base->output_count, NULL};
  while (spec.input_count > 0 && tv_builder_input(node, spec.input_count - 1) == NULL &&
         !(tv_op_input(base->op, spec.input_count - 1)->flags & TV_VARIADIC)) {
    spec.input_count--;
  }
  while (spec.output_count > 0 && !is_computed(within, tv_builder_output(node, spec.output_count - 1)) &&
         !(tv_op_output(base->op, spec.output_count - 1)->flags & TV_VARIADIC)) {
    spec.output_count--;
  }
  tv_node *copy = NULL;
  TV_TRY(tv_graph_add_node(within->graph, &spec, &copy));
  copy->precision = base->precision;
  copy->precision_named = base->precision_named;
  copy->weights = base->weights;
  for (int index = 0; index < spec.output_count; index++) {
    const tv_builder_value *value = tv_builder_output(node, index);
    TV_TRY(is_computed(within, value) ? copy_output(within, value, copy) : TV_OK);
  }
  return remember(within, node, copy);
}

static tv_status copy_edges(scope *within, const tv_builder_node *node, tv_node *copy) {
  int left_off = node->base.input_count - copy->input_count;
  for (int index = 0; index < copy->input_count + copy->capture_count; index++) {
    node->host->steps++;
    const tv_builder_value *value =
        tv_builder_input(node, index < copy->input_count ? index : index + left_off);
    if (value != NULL && copy_of(within, value) == NULL) {
      TV_TRY(within->source != NULL ? tv_builder_fail_lost_output(node) : add_stand_in(within, value));
    }
    tv_node_set_input(copy, index, value != NULL ? copy_of(within, value) : NULL);
  }
  for (size_t index = 0; index < node->base.control_inputs.count; index++) {
    tv_node *earlier = copy_of(within, node->base.control_inputs.items[index]);
    TV_TRY(earlier != NULL ? tv_node_add_control_input(copy, earlier) : TV_OK);
  }
  return TV_OK;
}

static tv_status copy_graph(scope *within, const tv_builder_node *holder);

static tv_status open_scope(copier *state, const tv_builder_graph *source, tv_dims *dims, scope **out_scope) {
  scope *made = TV_REGION_NEW(&state->scratch, scope, 1);
  if (made == NULL) {
    return tv_out_of_memory();
  }
  *made = (scope){.copier = state, .source = source, .next = state->scopes};
  state->scopes = *out_scope = made;
  return tv_graph_create(source != NULL ? source->root.base.name : "", dims, &made->graph);
}

static tv_status copy_attributes(const scope *within, const tv_builder_node *node, tv_node *copy) {
  for (size_t index = 0; index < node->base.attributes.count; index++) {
    tv_attribute attribute = node->base.attributes.items[index];
    if (attribute.type == TV_ATTRIBUTE_GRAPH) {
      const tv_builder_graph *body = tv_builder_find_body(node, attribute.name);
      scope *inner = NULL;
      if (body == NULL) {
        continue;
      }
      TV_TRY(open_scope(within->copier, body, within->graph->dims, &inner));
      inner->nesting = within->nesting + 1;
      TV_TRY(inner->nesting > TV_BUILDER_MAX_NESTING ? tv_builder_fail_nesting() : copy_graph(inner, node));
      attribute.graph = inner->graph;
    }
    TV_TRY(tv_node_set_attribute(copy, &attribute));
  }
  // From opset 18, a Split into equal parts must say how many there are.
  tv_attribute parts = {.name = "num_outputs", .type = TV_ATTRIBUTE_INT, .integer = copy->output_count};
  bool lacks_parts = tv_op_is(copy->op, NULL, "Split") && copy->opset >= 18 && copy->input_count == 1 &&
                     tv_node_attribute(copy, parts.name) == NULL;
  return lacks_parts ? tv_node_set_attribute(copy, &parts) : TV_OK;
}

static tv_status copy_declarations(scope *within, const tv_builder_node *node, const tv_node *copy) {
  for (size_t index = 0; index < node->declarations.count; index++) {
    const tv_builder_declaration *given = &node->declarations.items[index];
    tv_declaration *made = TV_REGION_NEW(&within->copier->scratch, tv_declaration, 1);
    if (made == NULL) {
      return tv_out_of_memory();
    }
    *made = (tv_declaration){given->is_output, given->index, given->declared.type,
                             within->declarations[copy->id]};
    tv_shape_import(within->graph->dims, &made->type.shape);
    within->declarations[copy->id] = made;
    within->must_infer = true;
  }
  return TV_OK;
}

static tv_status copy_nodes(scope *within, tv_builder_node *const *nodes, size_t count) {
  within->declarations = TV_REGION_NEW(&within->copier->scratch, const tv_declaration *, count);
  if (within->declarations == NULL) {
    return tv_out_of_memory();
  }
  for (size_t index = 0; index < count; index++) {
    TV_TRY(tv_builder_is_source(nodes[index]) ? TV_OK : add_node(within, nodes[index]));
  }
  for (size_t index = 0; index < count; index++) {
    tv_node *copy = copy_of(within, nodes[index]);
    if (copy != NULL) {
      TV_TRY(copy_edges(within, nodes[index], copy));
      TV_TRY(copy_attributes(within, nodes[index], copy));
      TV_TRY(copy_declarations(within, nodes[index], copy));
    }
  }
  return TV_OK;
}

// Graphs.

static tv_status copy_input(scope *within, const tv_builder_node *data) {
  const tv_builder_value *value = tv_builder_output(data, 0);
  const tv_builder_type *declared = tv_builder_declared(data, true, 0);
  const tv_map *types = within->nesting == 0 ? within->copier->input_types : NULL;
  const tv_type *type = types != NULL ? tv_map_get_name(types, value->base.name) : NULL;
  if (type != NULL) {
    return add_source(within, value, true, type, NULL);
  }
  if (types != NULL) {
    return add_stand_in(within, value);
  }
  return add_source(within, value, true, declared != NULL ? &declared->type : NULL, value->base.constant);
}

// A body receives all that its node captures, as its last inputs. Without a node, it receives its own.
static tv_status copy_sources(scope *within, const tv_builder_node *holder) {
  const tv_builder_graph *source = within->source;
  for (int index = 0; index < source->input_count; index++) {
    TV_TRY(copy_input(within, (tv_builder_node *)source->root.base.control_inputs.items[index]));
  }
  const tv_builder_node *stray = holder == NULL ? tv_builder_next_stray(source, NULL) : NULL;
  for (; stray != NULL; stray = tv_builder_next_stray(source, stray)) {
    TV_TRY(copy_input(within, stray));
  }
  holder = holder != NULL ? holder : &source->root;
  for (int index = holder->base.input_count; index < tv_builder_data_edge_count(holder); index++) {
    const tv_builder_value *value = tv_builder_input(holder, index);
    TV_TRY(add_source(within, value, true, value->known ? &value->base.fact.type : NULL, NULL));
  }
  for (int position = 0; position < tv_ranked_count(&source->sources); position++) {
    const tv_builder_node *node = tv_builder_node_at(&source->sources, position);
    const tv_builder_value *value = tv_builder_output(node, 0);
    if (copy_of(within, value) == NULL) {
      TV_TRY(value->known ? add_stand_in(within, value) : tv_builder_fail_no_value(node));
    }
  }
  return TV_OK;
}

static tv_status copy_graph_output(const scope *within, int index) {
  const tv_builder_label *label = &within->source->labels.items[index];
  const tv_builder_value *value = tv_builder_input(&within->source->root, index);
  const char *name = label->name != NULL ? label->name : value->base.name;
  tv_value *copy = copy_of(within, value);
  if (copy == NULL) {
    return tv_fail(TV_MODEL_ERROR, "output '%s' is one that its producer no longer has", name);
  }
  TV_TRY(tv_graph_add_output(within->graph, name, copy));
  if (label->declared.dims == NULL) {
    return TV_OK;
  }
  const tv_type *declared = tv_graph_import_type(within->graph, &label->declared.type);
  within->graph->outputs.items[index].declared = declared;
  return declared != NULL ? TV_OK : tv_out_of_memory();
}

static tv_status copy_graph(scope *within, const tv_builder_node *holder) {
  const tv_builder_graph *source = within->source;
  TV_TRY(tv_builder_check_names(source));
  TV_TRY(copy_sources(within, holder));
  int count = tv_ranked_count(&source->nodes);
  tv_builder_node **nodes = TV_REGION_NEW(&within->copier->scratch, tv_builder_node *, count);
  if (nodes == NULL) {
    return tv_out_of_memory();
  }
  for (int position = 0; position < count; position++) {
    nodes[position] = tv_builder_node_at(&source->nodes, position);
  }
  TV_TRY(copy_nodes(within, nodes, (size_t)count));
  for (int index = 0; index < source->root.base.input_count; index++) {
    TV_TRY(copy_graph_output(within, index));
  }
  return TV_OK;
}

// The whole job.

typedef struct job {
  copier copier;
  const tv_builder_graph *source;  // Or NULL, for the loose nodes.
  tv_builder_node *const *nodes;
  size_t count;
  tv_dims *dims;
  bool infers;
  tv_graph *graph;
  tv_value **results;  // The outputs of the first loose node.
} job;

static tv_status keep_results(job *work, tv_graph *graph) {
  const tv_node *node = graph->first;
  work->results = TV_REGION_NEW(&graph->region, tv_value *, work->nodes[0]->base.output_count);
  for (int index = 0; work->results != NULL && index < node->output_count; index++) {
    work->results[index] = node->outputs[index];
  }
  return work->results != NULL ? TV_OK : tv_out_of_memory();
}

static tv_status copy_and_finish(void *context) {
  job *work = context;
  scope *outermost = NULL;
  TV_TRY(open_scope(&work->copier, work->source, work->dims, &outermost));
  TV_TRY(work->source != NULL ? copy_graph(outermost, NULL)
                              : copy_nodes(outermost, work->nodes, work->count));
  TV_TRY(work->source == NULL && work->infers ? keep_results(work, outermost->graph) : TV_OK);
  outermost->must_infer |= work->infers;
  for (const scope *each = work->copier.scopes; each != NULL; each = each->next) {
    TV_TRY(tv_graph_sort(each->graph));
    TV_TRY(each == outermost || each->must_infer ? tv_graph_verify(each->graph) : TV_OK);
    TV_TRY(each->must_infer ? tv_infer_with_formats(each->graph, each->declarations) : TV_OK);
  }
  TV_TRY(tv_dims_status(outermost->graph->dims));
  work->graph = tv_graph_retain(outermost->graph);
  return TV_OK;
}

static tv_status run(job *work) {
  tv_status status = tv_on_large_stack(copy_and_finish, work);
  for (scope *each = work->copier.scopes; each != NULL; each = each->next) {
    tv_graph_release(each->graph);
    tv_map_free(&each->copies);
  }
  tv_region_free(&work->copier.scratch);
  return status;
}

tv_status tv_builder_snapshot(tv_builder_graph *graph, const tv_map *input_types, tv_graph **out_graph) {
  TV_TRY(tv_builder_settle_graph(graph));
  job work = {.copier.input_types = input_types, .source = graph, .infers = input_types != NULL};
  tv_status status = run(&work);
  *out_graph = work.graph;
  const char *name = tv_status_node(status);
  tv_builder_node *culprit = name != NULL ? tv_builder_find_node(graph, name) : NULL;
  return culprit != NULL ? culprit->host->blame(culprit, status) : status;
}

// Sharing a table with an input spares each node of a long chain one of its own.
static tv_dims *table_to_share(const tv_builder_node *node) {
  for (int index = 0; index < tv_builder_data_edge_count(node); index++) {
    tv_dims *dims = tv_builder_input(node, index) != NULL ? tv_builder_input(node, index)->dims : NULL;
    if (dims != NULL && tv_dims_count(dims) < FULL_TABLE && tv_dims_status(dims) == TV_OK) {
      return dims;
    }
  }
  return NULL;
}

tv_status tv_builder_infer_copy(tv_builder_node *node, const tv_builder_value *wanted, tv_graph **out_copy,
                                tv_value ***out_results) {
  job work = {
      .copier.wanted = wanted, .nodes = &node, .count = 1, .dims = table_to_share(node), .infers = true};
  tv_status status = run(&work);
  *out_copy = work.graph;
  *out_results = work.results;
  return status;
}

tv_status tv_builder_fail_cycle(const tv_builder_nodes *nodes) {
  job work = {.nodes = nodes->items, .count = nodes->count};
  TV_TRY(run(&work));
  tv_graph_release(work.graph);
  return tv_fail(TV_MODEL_ERROR, "the graph has a cycle");
}
