// Topological sorting, by a depth-first search on an explicit stack. Nodes are visited in their present
// order, so one moves only to get in front of a node that needs it.
#include "graph/graph.h"

// How many of a cycle's nodes its error names.
#define MAX_NAMED_NODES 8

typedef enum mark { UNSEEN, ON_STACK, PLACED } mark;

typedef struct visit {
  tv_node *node;
  size_t next_edge;
} visit;

typedef struct sorter {
  unsigned char *marks;
  visit *stack;
  tv_node **order;
  int placed;
} sorter;

static tv_status fail_cycle(const visit *stack, int depth, const tv_node *start) {
  tv_phrase path = tv_phrase_format("'%s'", start->name);
  int named = 1;
  for (int level = depth - 1; stack[level].node != start && named <= MAX_NAMED_NODES; level--, named++) {
    path = named < MAX_NAMED_NODES ? tv_phrase_format("%s -> '%s'", path.text, stack[level].node->name)
                                   : tv_phrase_format("%s -> ...", path.text);
  }
  return tv_fail(TV_MODEL_ERROR, "the graph has a cycle: %s -> '%s'", path.text, start->name);
}

static tv_status place(sorter *state, tv_node *root) {
  int depth = 0;
  state->stack[depth++] = (visit){root, 0};
  state->marks[root->id] = ON_STACK;
  while (depth > 0) {
    visit *top = &state->stack[depth - 1];
    if (top->next_edge == tv_node_edge_count(top->node)) {
      state->marks[top->node->id] = PLACED;
      state->order[state->placed++] = top->node;
      depth--;
      continue;
    }
    tv_node *earlier = tv_node_predecessor(top->node, top->next_edge++);
    if (earlier == NULL || state->marks[earlier->id] == PLACED) {
      continue;
    }
    if (state->marks[earlier->id] == ON_STACK) {
      return fail_cycle(state->stack, depth, earlier);
    }
    state->marks[earlier->id] = ON_STACK;
    state->stack[depth++] = (visit){earlier, 0};
  }
  return TV_OK;
}

static tv_status sort(tv_graph *graph, sorter *state) {
  TV_FOR_EACH_NODE (node, graph) {
    if (state->marks[node->id] == UNSEEN) {
      TV_TRY(place(state, node));
    }
  }
  graph->last = NULL;
  for (int index = 0; index < state->placed; index++) {
    tv_node *node = state->order[index];
    node->previous = graph->last;
    node->next = NULL;
    *(graph->last != NULL ? &graph->last->next : &graph->first) = node;
    graph->last = node;
  }
  return TV_OK;
}

tv_status tv_graph_sort(tv_graph *graph) {
  tv_region scratch = {0};
  sorter state = {.marks = TV_REGION_NEW(&scratch, unsigned char, graph->node_count),
                  .stack = TV_REGION_NEW(&scratch, visit, graph->node_count),
                  .order = TV_REGION_NEW(&scratch, tv_node *, graph->node_count)};
  tv_status status = state.marks && state.stack && state.order ? sort(graph, &state) : tv_out_of_memory();
  tv_region_free(&scratch);
  return status;
}
