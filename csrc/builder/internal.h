// What the builder's files ask of each other.
#pragma once

#include "builder/builder.h"

// How deep bodies may lie inside each other. It also stops a body that contains its own node.
#define TV_BUILDER_MAX_NESTING 64

// A graph's lists find the members that need attention by these marks.
enum {
  TV_MEMBER_PRESENT = TV_RANKED_COUNTS,
  TV_MEMBER_STALE = 1 << 1,
  TV_MEMBER_BLOCKED = 1 << 2,
  TV_MEMBER_UNORDERED = 1 << 3,  // A node that it waits for may come after it.
  TV_MEMBER_STRAY = 1 << 4,      // A Data that is not among the graph's inputs.
  // With any of these, its names are not in the graph's tables.
  TV_MEMBER_UNLISTED = 1 << 5,    // It has joined or been renamed since the tables were last needed.
  TV_MEMBER_NEEDS_NAME = 1 << 6,  // It is to be named after its position.
  TV_MEMBER_CLASHES = 1 << 7,     // Another member was given the same name, which is an error.
};

// NOLINTBEGIN(bugprone-macro-parentheses): `member` is being declared.
#define TV_FOR_EACH_MEMBERSHIP(member, node)                                                   \
  for (tv_builder_member *member = (node)->memberships; member != NULL; member = member->next) \
    if (member->edges > 0)
// NOLINTEND(bugprone-macro-parentheses)

static inline bool tv_builder_is_root(const tv_builder_node *node) {
  return node->base.op == NULL;
}

static inline int tv_builder_data_edge_count(const tv_builder_node *node) {
  return node->base.input_count + node->base.capture_count;
}

// inference.c

// The nodes that an edit has reached, and that are to be inferred when it ends. Zero-initialise it.
typedef struct tv_builder_wave {
  tv_builder_nodes nodes;
  size_t limit;  // 0 for none.
} tv_builder_wave;

// Says that the node's facts may have changed. Without a wave, it and all that depends on it become stale.
void tv_builder_invalidate(tv_builder_node *node, tv_builder_wave *wave);
// The same for its holders, which are the If, Loop and Scan nodes that have it in a body.
void tv_builder_invalidate_holders(const tv_builder_node *node, tv_builder_wave *wave);
// Runs the wave and frees it. If the edit's `status` is an error, it only marks the nodes and returns that.
TV_MUST_USE tv_status tv_builder_end_edit(tv_builder_wave *wave, tv_status status);
// Gives a Data or a Const the fact that its declaration or its constant implies.
TV_MUST_USE tv_status tv_builder_describe_source(tv_builder_node *source, tv_axis_labels format);
bool tv_builder_same_fact(const tv_fact *a, const tv_fact *b);

// node.c

void tv_builder_keep_type(tv_builder_type *target, const tv_builder_type *type);
// Replaces all of a node's inputs and captures. Either list may be NULL, to keep what the node has.
TV_MUST_USE tv_status tv_builder_relink(tv_builder_node *node, tv_builder_value *const *inputs,
                                        int input_count, tv_builder_value *const *captures, int capture_count,
                                        tv_builder_wave *wave);
// Takes the opset, the precision, the attributes and the number of outputs.
TV_MUST_USE tv_status tv_builder_copy_plain_settings(tv_builder_node *node, const tv_node *source);
// Makes the captures of the nodes whose body the graph is agree with it.
TV_MUST_USE tv_status tv_builder_update_holders(tv_builder_graph *graph, tv_builder_wave *wave);

// graph.c

void tv_builder_free_graph(tv_builder_graph *graph);

// members.c

// The first member with any of the marks, or NULL.
tv_builder_member *tv_builder_first_marked(const tv_builder_graph *graph, unsigned marks);
// Its position among the nodes that run. A Data or a Const comes before them all, and the root after.
int tv_builder_position(const tv_builder_member *member);
bool tv_builder_is_captured(const tv_builder_graph *graph, const tv_builder_value *value);
// The node at the other end of an edge, or NULL if that lies outside the graph.
tv_builder_node *tv_builder_inner_predecessor(const tv_builder_graph *graph, const tv_builder_node *node,
                                              size_t edge);
// Tell the graphs of `user` that it has one edge more, or one less. `value` is NULL for a control edge.
void tv_builder_count_edge(const tv_builder_node *user, tv_builder_node *earlier,
                           const tv_builder_value *value);
void tv_builder_discount_edge(const tv_builder_node *user, tv_builder_node *earlier,
                              const tv_builder_value *value);
// Copies the node's `stale` and `blocked` to its marks.
void tv_builder_mark_state(const tv_builder_node *node);
// `stray` is TV_MEMBER_STRAY before the inputs change, and 0 after.
void tv_builder_mark_inputs(const tv_builder_graph *graph, unsigned stray);
TV_MUST_USE tv_status tv_builder_rebuild(tv_builder_graph *graph, tv_builder_wave *wave);
void tv_builder_free_member(tv_builder_member *member);
void tv_builder_free_members(tv_builder_graph *graph);

// order.c

// The node to go on to along an edge, or NULL.
typedef tv_builder_node *(*tv_builder_follow)(const void *context, const tv_builder_node *node, size_t edge);

// Appends `start` and all that it leads to, each after those that it leads to. A cycle is cut, and reported.
TV_MUST_USE tv_status tv_builder_walk(tv_builder_node *start, tv_builder_follow follow, const void *context,
                                      tv_builder_nodes *nodes, bool *out_cyclic);

// names.c

// Puts a copy of the text in place of a name on the heap.
TV_MUST_USE tv_status tv_builder_set_text(const char **text, const char *format, ...) TV_PRINTF(2);
// `wanted`, or else `wanted#2` or the like: a name that neither table has.
void tv_builder_unused_name(const char *wanted, const tv_map *table, const tv_map *other, tv_text *out_name);
void tv_builder_unlist(const tv_builder_member *member);
// Takes the node's names out of its graphs' tables. It must come before they change.
void tv_builder_unlist_everywhere(const tv_builder_node *node);
TV_MUST_USE tv_status tv_builder_name_outputs(const tv_builder_node *node, int count);
TV_MUST_USE tv_status tv_builder_list_names(tv_builder_graph *graph);
TV_MUST_USE tv_status tv_builder_check_names(const tv_builder_graph *graph);

// snapshot.c

// Infers a copy of one node, on its inputs' facts. `out_results` lives in the copy, and has a value for each
// output that is kept, used or `wanted`, and NULL for the others.
TV_MUST_USE tv_status tv_builder_infer_copy(tv_builder_node *node, const tv_builder_value *wanted,
                                            tv_graph **out_copy, tv_value ***out_results);
// The error for nodes that contain a cycle.
TV_MUST_USE tv_status tv_builder_fail_cycle(const tv_builder_nodes *nodes);
TV_MUST_USE tv_status tv_builder_fail_lost_output(const tv_builder_node *user);
TV_MUST_USE tv_status tv_builder_fail_no_value(const tv_builder_node *source);
TV_MUST_USE tv_status tv_builder_fail_nesting(void);
