// Keeps the facts of nodes up to date while they are edited.
//
// A node is stale until it is inferred, which happens when a fact is asked for. All that depends on a stale
// node is stale too, so marking and inferring both stop where they meet work that is already done.
//
// Most edits change no fact, or only those of a few nodes. To mark everything after them would make each
// cost as much as the graph is long. So an edit first infers outwards from itself in a *wave*, which ends
// where the facts come out as they were. Only a wave that goes far marks the rest as stale.
//
// A node is inferred as a copy (see snapshot.c), since formats add nodes and bodies are changed by it.
// Meanwhile a user's code may run and edit anything, so nodes are retained, and read again afterwards.
#include <string.h>

#include "builder/internal.h"

// How many nodes a wave infers, besides those that the edit touched.
enum { WAVE_REACH = 32 };
// A node with a larger body is left stale, so that a run of edits in the body does not infer it each time.
enum { SMALL_BODY = 64 };

static bool same_dims(const tv_dim *a, const tv_dim *b, int64_t count) {
  for (int64_t index = 0; index < count; index++) {
    if (tv_dim_compare(a[index], b[index]) != 0) {
      return false;
    }
  }
  return true;
}

bool tv_builder_same_fact(const tv_fact *a, const tv_fact *b) {
  const tv_type *first = &a->type;
  const tv_type *second = &b->type;
  return first->kind == second->kind && first->optional == second->optional &&
         first->dtype == second->dtype && first->key_dtype == second->key_dtype &&
         first->format == second->format && first->shape.rank == second->shape.rank &&
         same_dims(first->shape.dims, second->shape.dims, first->shape.rank) &&
         (a->data ? a->data->data : NULL) == (b->data ? b->data->data : NULL) &&
         (a->elements && b->elements ? same_dims(a->elements, b->elements, tv_fact_count(a))
                                     : a->elements == b->elements);
}

// Invalidating.

static bool is_operator(const tv_builder_node *node) {
  return !tv_builder_is_root(node) && !tv_builder_is_source(node);
}

static void push_stale(tv_builder_node *node, tv_builder_node **stack) {
  node->host->steps++;
  node->edits++;
  if (!node->stale && is_operator(node)) {
    node->stale = true;
    node->next_work = *stack;
    *stack = node;
  }
}

static void mark_stale(tv_builder_node *start) {
  tv_builder_node *stack = NULL;
  push_stale(start, &stack);
  while (stack != NULL) {
    tv_builder_node *node = stack;
    stack = node->next_work;
    node->blocked = false;
    tv_builder_mark_state(node);
    for (int index = 0; index < node->value_count; index++) {
      tv_builder_output(node, index)->known = false;
      for (const tv_use *use = node->base.outputs[index]->uses; use != NULL; use = use->next) {
        push_stale((tv_builder_node *)use->node, &stack);
      }
    }
    TV_FOR_EACH_MEMBERSHIP (member, node) {
      for (size_t index = 0; index < member->graph->holders.count; index++) {
        push_stale(member->graph->holders.items[index], &stack);
      }
    }
  }
}

static bool join_wave(tv_builder_node *node, tv_builder_wave *wave) {
  if (wave == NULL || (wave->limit > 0 && wave->nodes.count >= wave->limit) || !node->host->retain(node)) {
    return false;
  }
  tv_status status = TV_ARRAY_PUSH(&wave->nodes, node);
  if (status != TV_OK) {
    tv_status_free(status);
    tv_builder_drop(node);
    return false;
  }
  node->wave = wave;
  return true;
}

void tv_builder_invalidate(tv_builder_node *node, tv_builder_wave *wave) {
  node->host->steps++;
  node->edits++;
  // A node that is being prepared is about to be inferred.
  if (node->stale || node->preparing > 0 || !is_operator(node) || (wave != NULL && node->wave == wave)) {
    return;
  }
  if (join_wave(node, wave)) {
    tv_builder_invalidate_holders(node, wave);
  } else {
    mark_stale(node);
  }
}

void tv_builder_invalidate_holders(const tv_builder_node *node, tv_builder_wave *wave) {
  TV_FOR_EACH_MEMBERSHIP (member, node) {
    const tv_builder_graph *body = member->graph;
    for (size_t index = 0; index < body->holders.count; index++) {
      tv_builder_invalidate(body->holders.items[index],
                            tv_ranked_count(&body->nodes) > SMALL_BODY ? NULL : wave);
    }
  }
}

// Storing.

static tv_status keep_contents(tv_builder_value *value, const tv_fact *fact) {
  tv_constant *constant = value->base.constant;
  if (!tv_builder_is_source(tv_builder_producer(value))) {
    constant = NULL;
    TV_TRY(fact->data != NULL ? tv_constant_create(fact->data, 0, &constant) : TV_OK);
    tv_constant_release(value->base.constant);
    value->base.constant = constant;
  }
  tv_free((void *)value->base.fact.elements);
  value->base.fact = (tv_fact){.type = fact->type, .data = fact->data != NULL ? &constant->tensor : NULL};
  if (fact->elements == NULL) {
    return TV_OK;
  }
  size_t count = (size_t)tv_fact_count(fact);
  tv_dim *elements = tv_allocate(count, sizeof *elements);
  if (elements == NULL) {
    return tv_out_of_memory();
  }
  value->base.fact.elements = memcpy(elements, fact->elements, count * sizeof *elements);
  return TV_OK;
}

// A `fact` of NULL makes the value unknown. If that is a change, its users are invalidated.
static tv_status store(tv_builder_value *value, const tv_fact *fact, tv_dims *dims, tv_builder_wave *wave) {
  if (fact == NULL && !value->known) {
    return TV_OK;
  }
  bool same = fact != NULL && value->known && tv_builder_same_fact(fact, &value->base.fact);
  tv_status status = fact != NULL ? keep_contents(value, fact) : TV_OK;
  tv_dims *old = value->dims;
  value->dims = dims != NULL && tv_dims_count(dims) > 0 ? tv_dims_retain(dims) : NULL;
  tv_dims_release(old);
  value->known = fact != NULL && status == TV_OK;
  for (const tv_use *use = value->base.uses; use != NULL && (!same || status != TV_OK); use = use->next) {
    tv_builder_invalidate((tv_builder_node *)use->node, wave);
  }
  return status;
}

tv_status tv_builder_describe_source(tv_builder_node *source, tv_axis_labels format) {
  tv_builder_value *value = tv_builder_output(source, 0);
  const tv_builder_type *declared = tv_builder_declared(source, true, 0);
  tv_fact fact = {0};
  tv_dims *dims = NULL;
  if (value->base.constant != NULL) {  // An input's default holds until it is fed.
    tv_fact_from_tensor(&fact, &value->base.constant->tensor);
    fact.type.format = format;
  } else if (declared != NULL) {
    fact.type = declared->type;
    dims = declared->dims;
    // All its users then see one size, so that one of them can take another's place and change no fact.
    for (int axis = 0; fact.type.kind == TV_TENSOR && axis < fact.type.shape.rank; axis++) {
      tv_dim *dim = &fact.type.shape.dims[axis];
      *dim = tv_dim_is_unknown(*dim) ? tv_dim_opaque(dims) : *dim;
    }
  } else {
    return TV_OK;
  }
  source->blocked = false;
  tv_builder_mark_state(source);
  tv_builder_wave wave = {0};
  tv_builder_invalidate_holders(source, &wave);
  return tv_builder_end_edit(&wave, store(value, &fact, dims, &wave));
}

// Inferring one node.

static tv_status settle_graph(tv_builder_graph *graph, bool sorts, int nesting);

static tv_builder_value *first_unknown_input(const tv_builder_node *node) {
  for (int index = 0; index < tv_builder_data_edge_count(node); index++) {
    tv_builder_value *value = tv_builder_input(node, index);
    if (value != NULL && !value->known) {
      return value;
    }
  }
  return NULL;
}

static tv_builder_node *follow_stale(const void *context, const tv_builder_node *node, size_t edge) {
  (void)context;
  bool is_data = edge < (size_t)tv_builder_data_edge_count(node);
  tv_builder_node *earlier = is_data ? (tv_builder_node *)tv_node_predecessor(&node->base, edge) : NULL;
  return earlier != NULL && earlier->stale ? earlier : NULL;
}

static bool has_stale_input(const tv_builder_node *node) {
  for (int index = 0; index < tv_builder_data_edge_count(node); index++) {
    node->host->steps++;
    if (follow_stale(NULL, node, (size_t)index) != NULL) {
      return true;
    }
  }
  return false;
}

static tv_status settle_bodies(const tv_builder_node *node, int nesting) {
  for (size_t index = 0; index < node->bodies.count; index++) {
    tv_builder_graph *body = node->bodies.items[index].graph;
    node->host->retain(&body->root);
    tv_status status = settle_graph(body, true, nesting + 1);
    tv_builder_drop(&body->root);
    TV_TRY(status);
  }
  return TV_OK;
}

typedef struct request {
  tv_builder_wave *wave;           // NULL unless an edit is ending.
  const tv_builder_value *wanted;  // An optional output to infer, even if nothing uses it.
  bool reports;                    // Whether a mistake is returned. It blocks the node either way.
  int nesting;
} request;

// A `copy` of NULL blocks the node.
static tv_status commit(tv_builder_node *node, const tv_graph *copy, tv_value *const *results,
                        tv_builder_wave *wave) {
  node->stale = false;
  node->blocked = copy == NULL;
  tv_builder_mark_state(node);
  for (int index = 0; index < node->base.output_count; index++) {
    const tv_fact *fact = copy != NULL && results[index] != NULL ? &results[index]->fact : NULL;
    TV_TRY(store(tv_builder_output(node, index), fact, fact != NULL ? copy->dims : NULL, wave));
  }
  return TV_OK;
}

// The caller has retained the node. On return it is still stale only if it was edited meanwhile.
static tv_status infer(tv_builder_node *node, request asked) {
  tv_builder_host *host = node->host;
  node->preparing++;
  tv_status status = has_stale_input(node) ? TV_OK : settle_bodies(node, asked.nesting);
  bool is_mistake = status == TV_OK;
  if (status == TV_OK && node->wants_preparing && first_unknown_input(node) == NULL) {
    status = host->prepare(node);
  }
  node->preparing--;

  int64_t edits = node->edits;
  tv_graph *copy = NULL;
  tv_value **results = NULL;
  if (status == TV_OK && first_unknown_input(node) == NULL) {
    status = tv_builder_infer_copy(node, asked.wanted, &copy, &results);
  }
  is_mistake = is_mistake && status != TV_OK && host->is_mistake(node, status);
  // If the node was fine until an optional output was asked for, it keeps the facts that it has.
  bool spares_node = is_mistake && asked.wanted != NULL && !node->stale;
  bool gives_up = (status != TV_OK && !is_mistake) || (asked.wave != NULL && has_stale_input(node));
  tv_status failure =
      gives_up || spares_node || node->edits != edits ? TV_OK : commit(node, copy, results, asked.wave);
  if (gives_up || failure != TV_OK) {
    mark_stale(node);
  }
  tv_graph_release(copy);
  if (failure != TV_OK || (is_mistake && !asked.reports)) {
    tv_status_free(status);
    return failure;
  }
  return is_mistake ? host->blame(node, status) : status;
}

// Inferring many.

tv_status tv_builder_end_edit(tv_builder_wave *wave, tv_status status) {
  wave->limit = wave->nodes.count + WAVE_REACH;
  for (size_t index = 0; index < wave->nodes.count; index++) {
    tv_builder_node *node = wave->nodes.items[index];
    node->wave = NULL;
    if (status != TV_OK || node->stale) {
      mark_stale(node);
    } else {
      status = infer(node, (request){.wave = wave});
    }
    tv_builder_drop(node);
  }
  tv_free((void *)wave->nodes.items);
  return status;
}

static tv_status settle_node(tv_builder_node *last, int nesting) {
  last->host->retain(last);
  tv_builder_nodes nodes = {0};
  tv_status status = TV_OK;
  while (status == TV_OK && last->stale) {
    // The nodes of a cycle find an input unknown, and are blocked.
    nodes.count = 0;
    status = tv_builder_walk(last, follow_stale, NULL, &nodes, &(bool){false});
    for (size_t index = 0; index < nodes.count; index++) {
      last->host->retain(nodes.items[index]);
    }
    for (size_t index = 0; index < nodes.count; index++) {
      tv_builder_node *node = nodes.items[index];
      status = status == TV_OK && node->stale ? infer(node, (request){.nesting = nesting}) : status;
      tv_builder_drop(node);
    }
  }
  tv_free((void *)nodes.items);
  tv_builder_drop(last);
  return status;
}

static bool is_lost(const tv_builder_value *value) {
  return value->base.output_index >= value->base.producer->output_count;
}

tv_status tv_builder_settle(tv_builder_value *value) {
  tv_builder_node *node = tv_builder_producer(value);
  TV_TRY(node->stale ? settle_node(node, 0) : TV_OK);
  bool is_left_out = !value->known && !node->blocked && !is_lost(value) && is_operator(node);
  return is_left_out ? infer(node, (request){.wanted = value}) : TV_OK;
}

static tv_builder_node *follow_unknown(const void *context, const tv_builder_node *node, size_t edge) {
  (void)context;
  bool is_data = edge < (size_t)tv_builder_data_edge_count(node);
  const tv_builder_value *value = is_data ? tv_builder_input(node, (int)edge) : NULL;
  return value != NULL && !value->known ? tv_builder_producer(value) : NULL;
}

// Finds the first node that keeps this one, or its `value`, from being known, and infers it for its error.
static tv_status infer_cause(tv_builder_node *node, const tv_builder_value *value) {
  tv_builder_nodes nodes = {0};
  bool cyclic = false;
  tv_status status = tv_builder_walk(node, follow_unknown, NULL, &nodes, &cyclic);
  status = status == TV_OK && cyclic ? tv_builder_fail_cycle(&nodes) : status;
  tv_free((void *)nodes.items);
  TV_TRY(status);
  for (const tv_builder_value *input; (input = first_unknown_input(node)) != NULL;) {
    if (is_lost(input)) {
      return tv_builder_fail_lost_output(node);
    }
    value = input;
    node = tv_builder_producer(input);
  }
  if (tv_builder_is_source(node)) {
    return tv_builder_fail_no_value(node);
  }
  node->host->retain(node);
  status = infer(node, (request){.wanted = value, .reports = true});
  tv_builder_drop(node);
  return status;
}

tv_status tv_builder_require(tv_builder_value *value) {
  tv_builder_node *node = tv_builder_producer(value);
  while (!value->known) {
    if (is_lost(value)) {
      return tv_node_context(&node->base, tv_fail(TV_MODEL_ERROR, "it no longer has '%s'", value->base.name));
    }
    TV_TRY(node->stale ? settle_node(node, 0) : infer_cause(node, value));
  }
  return TV_OK;
}

tv_status tv_builder_check_node(tv_builder_node *node) {
  tv_status incomplete = tv_node_verify(&node->base);
  tv_status_free(incomplete);
  if (incomplete != TV_OK) {
    return TV_OK;
  }
  for (int index = 0; index < tv_builder_data_edge_count(node); index++) {
    tv_builder_node *earlier = follow_stale(NULL, node, (size_t)index);
    TV_TRY(earlier != NULL ? settle_node(earlier, 0) : TV_OK);
  }
  return infer(node, (request){.reports = true});
}

static tv_status settle_graph(tv_builder_graph *graph, bool sorts, int nesting) {
  if (nesting > TV_BUILDER_MAX_NESTING) {
    return tv_builder_fail_nesting();
  }
  TV_TRY(graph->needs_rebuild ? tv_builder_index(graph, sorts) : TV_OK);
  for (const tv_builder_member *member; (member = tv_builder_first_marked(graph, TV_MEMBER_STALE)) != NULL;) {
    TV_TRY(settle_node(member->node, nesting));
  }
  return tv_builder_index(graph, sorts);
}

tv_status tv_builder_settle_graph(tv_builder_graph *graph) {
  return settle_graph(graph, true, 0);
}

// A body that captures what is not known yet cannot be judged.
static tv_status settle_captures(const tv_builder_node *root, bool *out_known) {
  *out_known = true;
  for (int index = 0; index < root->base.capture_count; index++) {
    tv_builder_value *value = tv_builder_input(root, root->base.input_count + index);
    root->host->retain(tv_builder_producer(value));
    tv_status status = tv_builder_settle(value);
    *out_known &= value->known;
    tv_builder_drop(tv_builder_producer(value));
    TV_TRY(status);
  }
  return TV_OK;
}

// Returns the first error in the graph's names and nodes.
static tv_status check_members(tv_builder_graph *graph) {
  bool captures_known = false;
  TV_TRY(settle_captures(&graph->root, &captures_known));
  for (;;) {
    TV_TRY(settle_graph(graph, false, 0));
    TV_TRY(tv_builder_check_names(graph));
    const tv_builder_member *member = tv_builder_first_marked(graph, TV_MEMBER_BLOCKED);
    if (member == NULL || !captures_known) {
      return TV_OK;
    }
    TV_TRY(infer_cause(member->node, NULL));
  }
}

tv_status tv_builder_check_graph(tv_builder_graph *graph) {
  // Sorting comes last, so that an edit which is refused and undone has moved no node.
  TV_TRY(check_members(graph));
  TV_TRY(tv_builder_index(graph, true));
  tv_graph *copy = NULL;
  TV_TRY(graph->needs_rebuild ? tv_builder_snapshot(graph, NULL, &copy) : TV_OK);  // That names the cycle.
  tv_graph_release(copy);
  return TV_OK;
}
