// Which nodes a graph has, and in which order they can run.
//
// Each member counts the edges that lead to it, so nodes join and leave as edges come and go. A node joins
// just before the one that brought it in. An edge that points to a later node only leaves a mark, and the
// order is mended when it is next needed. Where counting cannot be trusted, after a cycle or a failed
// allocation, the graph is rebuilt from its root.
#include <limits.h>
#include <stdlib.h>

#include "builder/internal.h"

typedef struct visit {
  tv_builder_node *node;
  size_t next_edge;
} visit;

tv_status tv_builder_walk(tv_builder_node *start, tv_builder_follow follow, const void *context,
                          tv_builder_nodes *nodes, bool *out_cyclic) {
  tv_builder_host *host = start->host;
  const int64_t open = ++host->steps;
  const int64_t done = ++host->steps;
  TV_ARRAY(visit) stack = {0};
  start->visit = open;
  tv_status status = TV_ARRAY_PUSH(&stack, (visit){start, 0});
  for (; status == TV_OK && stack.count > 0; host->steps++) {
    visit *top = &stack.items[stack.count - 1];
    if (top->next_edge == tv_node_edge_count(&top->node->base)) {
      top->node->visit = done;
      stack.count--;
      status = TV_ARRAY_PUSH(nodes, top->node);
      continue;
    }
    tv_builder_node *next = follow(context, top->node, top->next_edge++);
    *out_cyclic |= next != NULL && next->visit == open;
    if (next != NULL && next->visit < open) {
      next->visit = open;
      status = TV_ARRAY_PUSH(&stack, (visit){next, 0});
    }
  }
  tv_free(stack.items);
  return status;
}

// Also finds the place of a node that has left.
static tv_builder_member *find_place(const tv_builder_graph *graph, const tv_builder_node *node) {
  tv_builder_member *member = node->memberships;
  while (member != NULL && member->graph != graph) {
    member = member->next;
  }
  return member;
}

tv_builder_member *tv_builder_member_of(const tv_builder_graph *graph, const tv_builder_node *node) {
  tv_builder_member *member = find_place(graph, node);
  return member != NULL && member->edges > 0 ? member : NULL;
}

static tv_builder_node *node_of(const tv_ranked_item *item) {
  return item != NULL ? ((const tv_builder_member *)item)->node : NULL;
}

tv_builder_node *tv_builder_node_at(const tv_ranked_list *list, int position) {
  return node_of(tv_ranked_at(list, position));
}

tv_builder_member *tv_builder_first_marked(const tv_builder_graph *graph, unsigned marks) {
  graph->root.host->steps++;
  tv_ranked_item *item = tv_ranked_find(&graph->nodes, NULL, marks);
  return (tv_builder_member *)(item != NULL ? item : tv_ranked_find(&graph->sources, NULL, marks));
}

tv_builder_node *tv_builder_next_stray(const tv_builder_graph *graph, const tv_builder_node *after) {
  const tv_ranked_item *item = after != NULL ? &find_place(graph, after)->item : NULL;
  return node_of(tv_ranked_find(&graph->sources, item, TV_MEMBER_STRAY));
}

static int position_of(const tv_builder_member *member) {
  if (tv_builder_is_root(member->node)) {
    return INT_MAX;
  }
  return tv_builder_is_source(member->node) ? -1 : tv_ranked_position(&member->item);
}

static tv_ranked_list *list_of(const tv_builder_member *member) {
  return tv_builder_is_source(member->node) ? &member->graph->sources : &member->graph->nodes;
}

static bool is_captured(const tv_builder_graph *graph, const tv_builder_value *value) {
  for (int edge = graph->root.base.input_count; edge < tv_builder_data_edge_count(&graph->root); edge++) {
    if (tv_builder_input(&graph->root, edge) == value) {
      return true;
    }
  }
  return false;
}

// The node at the other end of an edge, unless that lies outside the graph.
static tv_builder_node *inner_predecessor(const tv_builder_graph *graph, const tv_builder_node *node,
                                          size_t edge) {
  node->host->steps++;
  bool is_data = edge < (size_t)tv_builder_data_edge_count(node);
  return is_data && is_captured(graph, tv_builder_input(node, (int)edge))
             ? NULL
             : (tv_builder_node *)tv_node_predecessor(&node->base, edge);
}

static unsigned state_marks(const tv_builder_node *node) {
  return (node->stale ? TV_MEMBER_STALE : 0) | (node->blocked ? TV_MEMBER_BLOCKED : 0);
}

void tv_builder_mark_state(const tv_builder_node *node) {
  TV_FOR_EACH_MEMBERSHIP (member, node) {
    tv_ranked_mark(&member->item, TV_MEMBER_STALE | TV_MEMBER_BLOCKED, state_marks(node));
  }
}

void tv_builder_mark_inputs(const tv_builder_graph *graph, unsigned stray) {
  for (int index = 0; index < graph->input_count; index++) {
    const tv_builder_node *input = (tv_builder_node *)graph->root.base.control_inputs.items[index];
    tv_builder_member *member = tv_builder_member_of(graph, input);
    if (member != NULL) {
      tv_ranked_mark(&member->item, TV_MEMBER_STRAY, stray);
    }
  }
}

// Joining.

// Counts an edge to `node`, which may be NULL, and appends the node if that is its first.
static tv_status reach(tv_builder_graph *graph, tv_builder_node *node, tv_builder_nodes *joining) {
  tv_builder_member *member = node != NULL ? find_place(graph, node) : NULL;
  if (node != NULL && (member == NULL || member->edges == 0)) {
    TV_TRY(TV_ARRAY_PUSH(joining, node));
  }
  if (node != NULL && member == NULL) {
    member = tv_allocate(1, sizeof *member);
    if (member == NULL) {
      joining->count--;
      return tv_out_of_memory();
    }
    *member = (tv_builder_member){.graph = graph, .node = node, .next = node->memberships};
    node->memberships = member;
  }
  if (member != NULL) {
    member->edges++;
  }
  return TV_OK;
}

// Constants come after inputs, and all else is in the order of making.
static int compare_joining(const void *first, const void *second) {
  const tv_builder_node *a = *(tv_builder_node *const *)first;
  const tv_builder_node *b = *(tv_builder_node *const *)second;
  int order = (a->base.op == &tv_builder_const) - (b->base.op == &tv_builder_const);
  return order != 0 ? order : (a->serial > b->serial) - (a->serial < b->serial);
}

static void place(tv_builder_member *member, tv_builder_member *user) {
  tv_builder_node *node = member->node;
  bool is_source = tv_builder_is_source(node);
  bool is_data = node->base.op == &tv_builder_data;
  if (member->item.priority == 0) {
    member->item.priority = tv_hash(0, &node->serial, sizeof node->serial) | 1;
    tv_ranked_insert(list_of(member), &member->item,
                     is_source || tv_builder_is_root(user->node) ? NULL : &user->item);
  }
  tv_ranked_mark(&member->item, 0,
                 TV_MEMBER_PRESENT | TV_MEMBER_UNLISTED | state_marks(node) |
                     (is_source ? 0 : TV_MEMBER_UNORDERED) | (is_data ? TV_MEMBER_STRAY : 0));
  member->graph->strays_changed |= is_data;
}

// Brings in what the nodes that have been reached lead to, and gives all their places. Frees the list.
static tv_status join(tv_builder_member *user, tv_builder_nodes *joining, tv_status status) {
  tv_builder_graph *graph = user->graph;
  for (size_t index = 0; index < joining->count; index++) {
    const tv_builder_node *node = joining->items[index];
    for (size_t edge = 0; status == TV_OK && edge < tv_node_edge_count(&node->base); edge++) {
      status = reach(graph, inner_predecessor(graph, node, edge), joining);
    }
  }
  if (joining->count > 1) {
    qsort((void *)joining->items, joining->count, sizeof(tv_builder_node *), compare_joining);
  }
  for (size_t index = 0; index < joining->count; index++) {
    place(find_place(graph, joining->items[index]), user);
  }
  tv_free((void *)joining->items);
  graph->needs_rebuild |= status != TV_OK;
  return status;
}

static tv_status join_from(tv_builder_member *user, tv_builder_node *node) {
  tv_builder_nodes joining = {0};
  return join(user, &joining, reach(user->graph, node, &joining));
}

void tv_builder_count_edge(const tv_builder_node *user, tv_builder_node *earlier,
                           const tv_builder_value *value) {
  TV_FOR_EACH_MEMBERSHIP (member, user) {
    tv_builder_graph *graph = member->graph;
    if (graph->needs_rebuild || is_captured(graph, value)) {
      continue;
    }
    tv_status_free(join_from(member, earlier));
    if (!graph->needs_rebuild && position_of(find_place(graph, earlier)) >= position_of(member)) {
      tv_ranked_mark(&member->item, 0, TV_MEMBER_UNORDERED);
    }
  }
}

// Leaving.

static void leave(tv_builder_member *member) {
  member->graph->strays_changed |= (member->item.marks & TV_MEMBER_STRAY) != 0;
  tv_builder_unlist(member);
  tv_ranked_mark(&member->item, ~0U, 0);
}

// Takes an edge from `node`, which may be NULL, and pushes the node if that was its last.
static void unreach(const tv_builder_graph *graph, tv_builder_node *node, tv_builder_node **leaving) {
  if (node != NULL && --find_place(graph, node)->edges == 0) {
    node->next_work = *leaving;
    *leaving = node;
  }
}

void tv_builder_discount_edge(const tv_builder_node *user, tv_builder_node *earlier,
                              const tv_builder_value *value) {
  TV_FOR_EACH_MEMBERSHIP (member, user) {
    tv_builder_graph *graph = member->graph;
    tv_builder_node *leaving = NULL;
    unreach(graph, graph->needs_rebuild || is_captured(graph, value) ? NULL : earlier, &leaving);
    while (leaving != NULL && leaving != user) {
      const tv_builder_node *node = leaving;
      leaving = node->next_work;
      leave(find_place(graph, node));
      for (size_t edge = 0; edge < tv_node_edge_count(&node->base); edge++) {
        unreach(graph, inner_predecessor(graph, node, edge), &leaving);
      }
    }
    // Only a cycle kept the user in the graph, and its edges are in the middle of a change.
    for (; leaving != NULL; leaving = leaving->next_work) {
      find_place(graph, leaving)->edges = 1;
      graph->needs_rebuild = true;
    }
  }
}

void tv_builder_free_member(tv_builder_member *member) {
  tv_builder_unlist(member);
  tv_ranked_remove(list_of(member), &member->item);
  tv_builder_member **link = &member->node->memberships;
  while (*link != member) {
    link = &(*link)->next;
  }
  *link = member->next;
  tv_free(member);
}

void tv_builder_free_members(tv_builder_graph *graph) {
  tv_map_free(&graph->node_names);
  tv_map_free(&graph->value_names);
  while (graph->nodes.root != NULL || graph->sources.root != NULL) {
    tv_builder_free_member(
        (tv_builder_member *)(graph->nodes.root ? graph->nodes.root : graph->sources.root));
  }
}

tv_status tv_builder_rebuild(tv_builder_graph *graph, tv_builder_wave *wave) {
  for (tv_builder_member *member; (member = tv_builder_first_marked(graph, TV_MEMBER_PRESENT)) != NULL;) {
    member->edges = 0;
    leave(member);
  }
  const tv_builder_node *root = &graph->root;
  size_t first_input = (size_t)tv_builder_data_edge_count(root);
  for (int index = 0; index < graph->input_count; index++) {
    TV_TRY(join_from(&graph->root_member, inner_predecessor(graph, root, first_input + (size_t)index)));
  }
  tv_builder_nodes joining = {0};
  tv_status status = TV_OK;
  for (size_t edge = 0; status == TV_OK && edge < tv_node_edge_count(&root->base); edge++) {
    bool is_input = edge >= first_input && edge < first_input + (size_t)graph->input_count;
    status = reach(graph, is_input ? NULL : inner_predecessor(graph, root, edge), &joining);
  }
  TV_TRY(join(&graph->root_member, &joining, status));
  tv_builder_mark_inputs(graph, 0);
  graph->needs_rebuild = false;
  return tv_builder_update_holders(graph, wave);
}

// Order.

// Where a walk towards the inputs ends. The members before `position` are in order, so they lead to none
// beyond it. Nodes whose visit lies between `since` and `until` have been dealt with.
typedef struct horizon {
  const tv_builder_graph *graph;
  int position;
  int64_t since;
  int64_t until;
} horizon;

static tv_builder_node *follow_beyond(const void *context, const tv_builder_node *node, size_t edge) {
  const horizon *limit = context;
  tv_builder_node *earlier = inner_predecessor(limit->graph, node, edge);
  if (earlier == NULL || (earlier->visit > limit->since && earlier->visit <= limit->until)) {
    return NULL;
  }
  const tv_builder_member *member = tv_builder_member_of(limit->graph, earlier);
  return member == NULL || position_of(member) >= limit->position ? earlier : NULL;
}

// Lists each marked node behind the later nodes that it waits for. Those lose their own marks.
static tv_status find_moves(tv_builder_graph *graph, tv_builder_nodes *nodes, bool *out_cyclic) {
  horizon limit = {.graph = graph, .since = graph->root.host->steps};
  for (tv_ranked_item *item = tv_ranked_find(&graph->nodes, NULL, TV_MEMBER_UNORDERED); item != NULL;
       item = tv_ranked_find(&graph->nodes, item, TV_MEMBER_UNORDERED)) {
    size_t first = nodes->count;
    limit.position = tv_ranked_position(item);
    limit.until = graph->root.host->steps;
    TV_TRY(tv_builder_walk(node_of(item), follow_beyond, &limit, nodes, out_cyclic));
    for (size_t index = first; index + 1 < nodes->count; index++) {
      tv_ranked_mark(&find_place(graph, nodes->items[index])->item, TV_MEMBER_UNORDERED, 0);
    }
  }
  return TV_OK;
}

// As in tv_graph_sort, a node moves only to get in front of one that needs it. With a cycle, none does.
static tv_status sort(tv_builder_graph *graph) {
  tv_builder_nodes nodes = {0};
  bool cyclic = false;
  tv_status status = find_moves(graph, &nodes, &cyclic);
  graph->needs_rebuild |= cyclic || status != TV_OK;
  tv_ranked_item *next = NULL;
  for (size_t index = graph->needs_rebuild ? 0 : nodes.count; index-- > 0;) {
    tv_ranked_item *item = &find_place(graph, nodes.items[index])->item;
    if (item->marks & TV_MEMBER_UNORDERED) {
      tv_ranked_mark(item, TV_MEMBER_UNORDERED, 0);
    } else {
      tv_ranked_remove(&graph->nodes, item);
      tv_ranked_insert(&graph->nodes, item, next);
    }
    next = item;
  }
  tv_free((void *)nodes.items);
  return status;
}

tv_status tv_builder_index(tv_builder_graph *graph, bool sorts) {
  TV_TRY(sorts && !graph->needs_rebuild ? sort(graph) : TV_OK);
  // The cycle that sorting has just met may be one that no output leads to any more.
  if (graph->needs_rebuild) {
    TV_TRY(tv_builder_rebuild(graph, NULL));
    TV_TRY(sort(graph));
  }
  return tv_builder_list_names(graph);
}

// Uses.

static const tv_builder_member *user_of(const tv_builder_graph *graph, const tv_use *use) {
  graph->root.host->steps++;
  const tv_node *root = &graph->root.base;
  bool is_own_capture = use->node == root && use - root->inputs >= root->input_count;
  return is_own_capture ? NULL : tv_builder_member_of(graph, (tv_builder_node *)use->node);
}

bool tv_builder_has_value(const tv_builder_graph *graph, const tv_builder_value *value) {
  const tv_builder_node *node = tv_builder_producer(value);
  if (tv_builder_member_of(graph, node) == NULL || value->base.output_index >= node->base.output_count) {
    return false;
  }
  const tv_use *use = value->base.uses;
  while (!value->kept && use != NULL && user_of(graph, use) == NULL) {
    use = use->next;
  }
  return value->kept || use != NULL;
}

static tv_builder_node *follow_data_beyond(const void *context, const tv_builder_node *node, size_t edge) {
  return edge < (size_t)tv_builder_data_edge_count(node) ? follow_beyond(context, node, edge) : NULL;
}

// Gives the nodes that compute `value`, as far back as `position`, a visit later than any before.
static tv_status visit_dependencies(const tv_builder_graph *graph, const tv_builder_value *value,
                                    int position) {
  tv_builder_nodes nodes = {0};
  // With a cycle the order says nothing.
  horizon limit = {.graph = graph, .position = graph->needs_rebuild ? 0 : position};
  tv_status status =
      tv_builder_walk(tv_builder_producer(value), follow_data_beyond, &limit, &nodes, &(bool){false});
  tv_free((void *)nodes.items);
  return status;
}

tv_status tv_builder_find_uses(tv_builder_graph *graph, tv_builder_value *value,
                               const tv_builder_value *replacement, tv_builder_edges *uses) {
  TV_TRY(tv_builder_index(graph, replacement != NULL));
  int first = INT_MAX;
  for (const tv_use *use = value->base.uses; use != NULL; use = use->next) {
    const tv_builder_member *user = user_of(graph, use);
    first = user != NULL && position_of(user) < first ? position_of(user) : first;
  }
  int64_t earlier_visits = graph->root.host->steps;
  if (replacement != NULL && !is_captured(graph, replacement)) {
    TV_TRY(visit_dependencies(graph, replacement, first));
  }
  for (const tv_use *use = value->base.uses; use != NULL; use = use->next) {
    const tv_builder_member *user = user_of(graph, use);
    if (user == NULL || user->node->visit > earlier_visits) {
      continue;
    }
    tv_builder_edge edge = {user->node, (int)(use - use->node->inputs), value};
    TV_TRY(TV_ARRAY_PUSH(uses, edge));
    if (position_of(user) == first) {  // It leads the list, so that a replacement joins in front of it.
      uses->items[uses->count - 1] = uses->items[0];
      uses->items[0] = edge;
    }
  }
  return TV_OK;
}
