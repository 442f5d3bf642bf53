// Rewrites a graph around one node, the root: adds nodes in front of it, hands its results over to them, and
// removes whatever is then unused.
//
// The first failure sticks: later calls do nothing and return NULL, and tv_edit_finish reports it. So a
// rewrite reads like the formula that it is:
//
//   tv_value *doubled = TV_ADD(edit, "Mul", {weights, tv_edit_scalar(edit, TV_FLOAT32, 2)});
//   tv_edit_replace_root(edit, TV_ADD(edit, "Conv", {x, doubled}, .like = conv));
//
// Each new node is inferred at once, and folded if its inputs are constants. That is how weights are scaled,
// transposed and concatenated: by operators, which for large ones run only when a kernel packs the result.
#pragma once

#include "graph/graph.h"

#define TV_DRAFT_INPUTS 16
#define TV_DRAFT_ATTRIBUTES 12

typedef struct tv_edit {
  tv_node *root;
  // Comes to stand for the source nodes that the edit removes. By default, the last node added `.like`
  // another, or else the last added.
  tv_node *heir;
  tv_node *last_added;
  int first_new_value;
  tv_status status;
  TV_ARRAY(tv_node *) released;  // Nodes that may have lost their last use.
} tv_edit;

typedef struct tv_draft {
  // Of the default domain at its newest opset, or else of TV_DOMAIN. NULL for that of `like`, at its opset.
  const char *op;
  tv_value *inputs[TV_DRAFT_INPUTS];  // NULL where absent.
  tv_attribute attributes[TV_DRAFT_ATTRIBUTES];
  // Gives the new node its name, and those of its attributes that the new operator has too.
  const tv_node *like;
  int output_count;        // 0 means 1.
  const tv_op *prototype;  // In place of `op`, for one that no file can name.
} tv_draft;

// clang-format off
#define TV_SET_INT(key, value) {.name = (key), .type = TV_ATTRIBUTE_INT, .integer = (value)}
#define TV_SET_FLOAT(key, value) {.name = (key), .type = TV_ATTRIBUTE_FLOAT, .number = (value)}
#define TV_SET_TEXT(key, literal) \
  {.name = (key), .type = TV_ATTRIBUTE_STRING, .count = sizeof(literal) - 1, .text = (literal)}
#define TV_SET_INTS(key, items, length) \
  {.name = (key), .type = TV_ATTRIBUTE_INTS, .count = (length), .integers = (items)}
// TV_ADD(edit, "Concat", {a, b}, {TV_SET_INT("axis", 1)})
#define TV_ADD(edit, name, ...) tv_edit_add(edit, &(const tv_draft){.op = (name), .inputs = __VA_ARGS__})
// clang-format on

tv_edit tv_edit_begin(tv_node *root);
// Returns the first output. A node with several is never folded, and is that value's producer.
tv_value *tv_edit_add(tv_edit *edit, const tv_draft *draft);

tv_value *tv_edit_constant(tv_edit *edit, const tv_tensor *tensor);
tv_value *tv_edit_scalar(tv_edit *edit, tv_dtype dtype, double number);
// Vectors of int64. The dimensions must be determined.
tv_value *tv_edit_ints(tv_edit *edit, const int64_t *items, int count);
tv_value *tv_edit_dims(tv_edit *edit, const tv_dim *items, int count);
// `value` in a shape whose dimensions are determined.
tv_value *tv_edit_reshape(tv_edit *edit, tv_value *value, const tv_shape *shape);

// Points every use of `old` at `replacement`. New nodes stand where the root does, so those uses must all
// come after the root, and no new node may be among them.
void tv_edit_replace(tv_edit *edit, tv_value *old, tv_value *replacement);
void tv_edit_replace_root(tv_edit *edit, tv_value *replacement);  // Its first output.
// Takes over a status, as the edit's own unless that has failed before. Returns whether all is still well.
bool tv_edit_check(tv_edit *edit, tv_status status);

// Removes the producers of replaced values, and theirs in turn, as far as nothing else needs them.
TV_MUST_USE tv_status tv_edit_finish(tv_edit *edit);
