// The order in which a graph's members can run, and the searches that rely on it.
//
// An edge that points to a later node only leaves a mark on its user. When the order is next needed, what the
// marked nodes wait for moves in front of them, so the work depends on the edits and not on the graph's size.
#include <limits.h>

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
  tv_builder_node *earlier = tv_builder_inner_predecessor(limit->graph, node, edge);
  if (earlier == NULL || (earlier->visit > limit->since && earlier->visit <= limit->until)) {
    return NULL;
  }
  const tv_builder_member *member = tv_builder_member_of(limit->graph, earlier);
  return member == NULL || tv_builder_position(member) >= limit->position ? earlier : NULL;
}

// Lists each marked node behind the later nodes that it waits for. Those lose their own marks.
static tv_status find_moves(tv_builder_graph *graph, tv_builder_nodes *nodes, bool *out_cyclic) {
  horizon limit = {.graph = graph, .since = graph->root.host->steps};
  for (tv_ranked_item *item = tv_ranked_find(&graph->nodes, NULL, TV_MEMBER_UNORDERED); item != NULL;
       item = tv_ranked_find(&graph->nodes, item, TV_MEMBER_UNORDERED)) {
    size_t first = nodes->count;
    limit.position = tv_ranked_position(item);
    limit.until = graph->root.host->steps;
    TV_TRY(tv_builder_walk(((tv_builder_member *)item)->node, follow_beyond, &limit, nodes, out_cyclic));
    for (size_t index = first; index + 1 < nodes->count; index++) {
      tv_ranked_mark(&tv_builder_member_of(graph, nodes->items[index])->item, TV_MEMBER_UNORDERED, 0);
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
    tv_ranked_item *item = &tv_builder_member_of(graph, nodes.items[index])->item;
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
    TV_TRY(graph->needs_rebuild ? TV_OK : sort(graph));  // A body may contain its own node.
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
    first = user != NULL && tv_builder_position(user) < first ? tv_builder_position(user) : first;
  }
  int64_t earlier_visits = graph->root.host->steps;
  if (replacement != NULL && !tv_builder_is_captured(graph, replacement)) {
    TV_TRY(visit_dependencies(graph, replacement, first));
  }
  for (const tv_use *use = value->base.uses; use != NULL; use = use->next) {
    const tv_builder_member *user = user_of(graph, use);
    if (user == NULL || user->node->visit > earlier_visits) {
      continue;
    }
    tv_builder_edge edge = {user->node, (int)(use - use->node->inputs), value};
    TV_TRY(TV_ARRAY_PUSH(uses, edge));
    if (tv_builder_position(user) ==
        first) {  // It leads the list, so that a replacement joins in front of it.
      uses->items[uses->count - 1] = uses->items[0];
      uses->items[0] = edge;
    }
  }
  return TV_OK;
}
