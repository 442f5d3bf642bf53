// A backtracking matcher. What remains to be matched is a list of goals that lives on the C stack, so undoing
// a choice is returning from a call. The pattern's size bounds the depth, whatever the graph.
#include "passes/rewrite/pattern.h"

#include <string.h>

#include "passes/rewrite/clause.h"

// No pattern comes near either.
#define MAX_NAMES 64
#define MAX_NODES 96

struct tv_match {
  tv_node *root;
  const tv_fusion *fusion;
  tv_status status;  // Of the edit, once one is made.
  int name_count;
  const char *names[MAX_NAMES];
  tv_value *values[MAX_NAMES];
  int node_count;
  tv_node *nodes[MAX_NODES];
  bool shared[MAX_NODES];
};

typedef struct goal {
  const tv_clause *clause;
  tv_value *value;
  const tv_node *user;  // The node that has `value` as an input.
  bool shared;
  const struct goal *next;
} goal;

static bool solve(tv_match *match, const goal *first);

tv_value *tv_match_value(const tv_match *match, const char *name) {
  for (int index = 0; index < match->name_count; index++) {
    if (strcmp(match->names[index], name) == 0) {
      return match->values[index];
    }
  }
  return NULL;
}

tv_node *tv_match_node(const tv_match *match, const char *name) {
  const tv_value *value = tv_match_value(match, name);
  return value != NULL ? value->producer : NULL;
}

static bool is_swallowed(const tv_match *match, const tv_node *node) {
  for (int index = 0; index < match->node_count; index++) {
    if (match->nodes[index] == node && !match->shared[index]) {
      return true;
    }
  }
  return false;
}

static bool stays_inside(const tv_match *match, const tv_value *value) {
  for (const tv_use *use = value->uses; use != NULL; use = use->next) {
    if (!is_swallowed(match, use->node)) {
      return false;
    }
  }
  return value->output_count == 0;
}

static bool is_self_contained(const tv_match *match) {
  for (int index = 0; index < match->node_count; index++) {
    const tv_node *node = match->nodes[index];
    for (int output = 0; node != match->root && !match->shared[index] && output < node->output_count;
         output++) {
      if (node->outputs[output] != NULL && !stays_inside(match, node->outputs[output])) {
        return false;
      }
    }
  }
  return true;
}

static bool apply(tv_match *match) {
  if (!is_self_contained(match)) {
    return false;
  }
  tv_edit edit = tv_edit_begin(match->root);
  const bool applied = match->fusion->apply(match, &edit);
  match->status = tv_edit_finish(&edit);
  return applied || match->status != TV_OK;
}

static bool keeps_rank(const tv_value *constant, const tv_node *user) {
  const int rank = tv_value_shape(constant)->rank;
  for (int index = 0; user != NULL && index < user->input_count; index++) {
    const tv_value *other = user->inputs[index].value;
    if (other != NULL && other != constant && tv_value_shape(other)->rank >= rank) {
      return true;
    }
  }
  return rank == 0;
}

static bool solve_inputs(tv_match *match, const goal *first, bool swapped) {
  const tv_clause *clause = first->clause;
  const tv_node *node = first->value->producer;
  goal inputs[TV_CLAUSE_PARTS];
  const goal *next = first->next;
  for (int index = clause->part_count - 1; index >= 0; index--) {
    inputs[index] = (goal){.clause = clause->parts[index],
                           .value = tv_node_input(node, swapped ? 1 - index : index),
                           .user = node,
                           .shared = first->shared || clause->shared,
                           .next = next};
    next = &inputs[index];
  }
  return solve(match, next);
}

static bool has_matching_arity(const tv_node *node, const tv_clause *clause) {
  const tv_port *last = node->input_count > 0 ? tv_op_input(node->op, node->input_count - 1) : NULL;
  const bool variadic = last != NULL && (last->flags & TV_VARIADIC);
  return !variadic || clause->part_count == 0 || clause->part_count == node->input_count;
}

static bool solve_node(tv_match *match, const goal *first) {
  const tv_clause *clause = first->clause;
  tv_node *node = first->value->producer;
  if (!tv_node_is(node, clause->op) || first->value->output_index != 0 || !has_matching_arity(node, clause) ||
      match->node_count == MAX_NODES) {
    return false;
  }
  const bool shared = first->shared || clause->shared;
  if (!shared && !tv_nodes_can_fuse(node, match->root)) {
    return false;
  }
  match->nodes[match->node_count] = node;
  match->shared[match->node_count++] = shared;
  const bool solved =
      solve_inputs(match, first, false) || (clause->commutes && solve_inputs(match, first, true));
  match->node_count--;
  return solved;
}

static bool solve_clause(tv_match *match, const goal *first) {
  const tv_clause *clause = first->clause;
  switch (clause->kind) {
    case TV_CLAUSE_CONSTANT:
      return tv_value_constant(first->value) != NULL && solve(match, first->next);
    case TV_CLAUSE_NUMBER:
      return tv_value_is_about(first->value, clause->number) && keeps_rank(first->value, first->user) &&
             solve(match, first->next);
    case TV_CLAUSE_NODE:
      return solve_node(match, first);
    case TV_CLAUSE_CHOICE:
      for (int index = 0; index < clause->part_count; index++) {
        goal alternative = *first;
        alternative.clause = clause->parts[index];
        if (solve(match, &alternative)) {
          return true;
        }
      }
      return false;
    default:
      return solve(match, first->next);
  }
}

static bool solve(tv_match *match, const goal *first) {
  if (first == NULL) {
    return apply(match);
  }
  const tv_clause *clause = first->clause;
  if (first->value == NULL) {
    return clause->kind == TV_CLAUSE_ANYTHING && solve(match, first->next);
  }
  const tv_value *bound = clause->name != NULL ? tv_match_value(match, clause->name) : first->value;
  if (bound != NULL) {
    return bound == first->value && solve_clause(match, first);
  }
  if (match->name_count == MAX_NAMES) {
    return false;
  }
  match->names[match->name_count] = clause->name;
  match->values[match->name_count++] = first->value;
  const bool solved = solve_clause(match, first);
  match->name_count--;
  return solved;
}

static tv_status visit_nodes(tv_graph *graph, const tv_fusion *fusions, size_t count, tv_region *region) {
  const tv_clause **clauses = TV_REGION_NEW(region, const tv_clause *, count);
  if (clauses == NULL) {
    return tv_out_of_memory();
  }
  for (size_t index = 0; index < count; index++) {
    TV_TRY(tv_clause_parse(fusions[index].pattern, region, &clauses[index]));
  }
  tv_match match = {0};
  TV_FOR_EACH_NODE (node, graph) {
    match.root = node;
    for (size_t index = 0; index < count; index++) {
      match.fusion = &fusions[index];
      if (solve(&match, &(goal){.clause = clauses[index], .value = tv_node_output(node, 0)})) {
        break;
      }
    }
    TV_TRY(match.status);
  }
  return TV_OK;
}

tv_status tv_fuse(tv_graph *graph, const tv_fusion *fusions, size_t count) {
  tv_region region = {0};
  tv_status status = visit_nodes(graph, fusions, count, &region);
  tv_region_free(&region);
  return status;
}
