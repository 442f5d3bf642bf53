// Which nodes a graph has.
//
// Each member counts the edges that lead to it, so nodes join and leave as edges come and go. A node joins
// just before the one that brought it in, and is marked for order.c to check its place. Where counting cannot
// be trusted, after a cycle or a failed allocation, the graph is rebuilt from its root.
#include <limits.h>
#include <stdlib.h>

#include "builder/internal.h"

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

int tv_builder_position(const tv_builder_member *member) {
  if (tv_builder_is_root(member->node)) {
    return INT_MAX;
  }
  return tv_builder_is_source(member->node) ? -1 : tv_ranked_position(&member->item);
}

static tv_ranked_list *list_of(const tv_builder_member *member) {
  return tv_builder_is_source(member->node) ? &member->graph->sources : &member->graph->nodes;
}

bool tv_builder_is_captured(const tv_builder_graph *graph, const tv_builder_value *value) {
  for (int edge = graph->root.base.input_count; edge < tv_builder_data_edge_count(&graph->root); edge++) {
    if (tv_builder_input(&graph->root, edge) == value) {
      return true;
    }
  }
  return false;
}

tv_builder_node *tv_builder_inner_predecessor(const tv_builder_graph *graph, const tv_builder_node *node,
                                              size_t edge) {
  node->host->steps++;
  bool is_data = edge < (size_t)tv_builder_data_edge_count(node);
  return is_data && tv_builder_is_captured(graph, tv_builder_input(node, (int)edge))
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
      status = reach(graph, tv_builder_inner_predecessor(graph, node, edge), joining);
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
    if (graph->needs_rebuild || tv_builder_is_captured(graph, value)) {
      continue;
    }
    tv_status_free(join_from(member, earlier));
    if (!graph->needs_rebuild &&
        tv_builder_position(find_place(graph, earlier)) >= tv_builder_position(member)) {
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
    unreach(graph, graph->needs_rebuild || tv_builder_is_captured(graph, value) ? NULL : earlier, &leaving);
    while (leaving != NULL && leaving != user) {
      const tv_builder_node *node = leaving;
      leaving = node->next_work;
      leave(find_place(graph, node));
      for (size_t edge = 0; edge < tv_node_edge_count(&node->base); edge++) {
        unreach(graph, tv_builder_inner_predecessor(graph, node, edge), &leaving);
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
    TV_TRY(join_from(&graph->root_member,
                     tv_builder_inner_predecessor(graph, root, first_input + (size_t)index)));
  }
  tv_builder_nodes joining = {0};
  tv_status status = TV_OK;
  for (size_t edge = 0; status == TV_OK && edge < tv_node_edge_count(&root->base); edge++) {
    bool is_input = edge >= first_input && edge < first_input + (size_t)graph->input_count;
    status = reach(graph, is_input ? NULL : tv_builder_inner_predecessor(graph, root, edge), &joining);
  }
  TV_TRY(join(&graph->root_member, &joining, status));
  tv_builder_mark_inputs(graph, 0);
  graph->needs_rebuild = false;
  return tv_builder_update_holders(graph, wave);
}
