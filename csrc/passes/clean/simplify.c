// Rewrites of single nodes that are exact: they change no bit of any result.
#include <math.h>

#include "passes/clean/clean.h"
#include "passes/precision/hazards.h"
#include "passes/precision/widen.h"
#include "passes/rewrite/edit.h"
#include "passes/rewrite/query.h"

// Returns what gives the same as the node's first output, or NULL.
typedef tv_value *(*rule)(tv_edit *edit, const tv_node *node);

static tv_value *if_same_shape(const tv_node *node, tv_value *input) {
  return tv_shape_equal(tv_value_shape(input), tv_value_shape(node->outputs[0])) ? input : NULL;
}

static tv_value *pass_through(tv_edit *edit, const tv_node *node) {
  (void)edit;
  return node->input_count == 1 && node->output_count == 1 ? tv_node_input(node, 0) : NULL;
}

static tv_value *skip_if_same_shape(tv_edit *edit, const tv_node *node) {
  (void)edit;
  return if_same_shape(node, tv_node_input(node, 0));
}

static bool all_are(const tv_node *node, int input, const char *attribute, int64_t expected) {
  tv_known_ints ints;
  if (!tv_node_known_ints(node, input, attribute, &ints)) {
    return false;
  }
  for (int index = 0; index < ints.count; index++) {
    if (ints.items[index] != expected) {
      return false;
    }
  }
  return true;
}

static tv_value *simplify_slice(tv_edit *edit, const tv_node *node) {
  enum { STEPS = 4 };
  return all_are(node, STEPS, NULL, 1) ? skip_if_same_shape(edit, node) : NULL;
}

static tv_value *simplify_pad(tv_edit *edit, const tv_node *node) {
  (void)edit;
  return all_are(node, 1, "pads", 0) ? tv_node_input(node, 0) : NULL;
}

static tv_value *simplify_dropout(tv_edit *edit, const tv_node *node) {
  (void)edit;
  const tv_value *training = tv_node_input(node, 2);
  const bool idle = training == NULL || tv_value_is_about(training, 0);
  return idle && !tv_value_is_used(tv_node_output(node, 1)) ? tv_node_input(node, 0) : NULL;
}

// Whether every value of `from` is a value of `to`.
static bool widens(tv_dtype from, tv_dtype to) {
  if (from == TV_BOOL) {
    return tv_dtypes_have(TV_NUMBERS, to);
  }
  const bool same_kind = (tv_dtypes_have(TV_FLOATS, from) && tv_dtypes_have(TV_FLOATS, to)) ||
                         (tv_dtypes_have(TV_INTEGERS, from) && tv_dtypes_have(TV_SIGNED, to));
  return same_kind && tv_dtype_size(to) > tv_dtype_size(from);
}

static tv_value *simplify_cast(tv_edit *edit, const tv_node *node) {
  tv_value *input = tv_node_input(node, 0);
  const tv_dtype target = tv_value_dtype(node->outputs[0]);
  if (!tv_dtypes_have(TV_CLASSIC, target)) {
    return NULL;  // Even from its own dtype, a cast to a small float may saturate an infinity.
  }
  if (tv_value_dtype(input) == target) {
    return input;
  }
  if (tv_node_follows_precision(node)) {
    return NULL;
  }
  tv_value *origin = tv_node_is(input->producer, "Cast") ? tv_node_input(input->producer, 0) : NULL;
  if (origin != NULL && tv_value_dtype(origin) == target && widens(target, tv_value_dtype(input))) {
    return origin;
  }
  return tv_node_is(node, "CastLike") ? TV_ADD(edit, "Cast", {input}, {TV_SET_INT("to", target)}) : NULL;
}

static tv_value *simplify_transpose(tv_edit *edit, const tv_node *node) {
  tv_value *input = tv_node_input(node, 0);
  tv_known_ints axes;
  tv_known_ints inner;
  if (!tv_node_permutation(node, &axes)) {
    return NULL;
  }
  const bool chained =
      tv_node_is(input->producer, "Transpose") && tv_node_permutation(input->producer, &inner);
  bool moves = false;
  for (int axis = 0; axis < axes.count; axis++) {
    axes.items[axis] = chained ? inner.items[axes.items[axis]] : axes.items[axis];
    moves |= axes.items[axis] != axis;
  }
  tv_value *origin = chained ? tv_node_input(input->producer, 0) : input;
  if (!moves) {
    return origin;
  }
  return chained ? TV_ADD(edit, "Transpose", {origin}, {TV_SET_INTS("perm", axes.items, axes.count)}) : NULL;
}

// The node's operand `index` if the other one is the constant `neutral`, and does not broadcast it.
static tv_value *beside_neutral(const tv_node *node, int index, double neutral) {
  double number = 0;
  const bool is_neutral =
      tv_value_number(tv_node_input(node, 1 - index), &number) && number == neutral && !signbit(number);
  return is_neutral ? if_same_shape(node, tv_node_input(node, index)) : NULL;
}

static tv_value *simplify_add(tv_edit *edit, const tv_node *node) {
  (void)edit;
  if (!tv_dtype_is_integer(tv_value_dtype(node->outputs[0]))) {
    return NULL;  // Adding a float zero makes a negative zero positive.
  }
  tv_value *left = beside_neutral(node, 0, 0);
  return left != NULL ? left : beside_neutral(node, 1, 0);
}

static tv_value *simplify_subtract(tv_edit *edit, const tv_node *node) {
  (void)edit;
  return beside_neutral(node, 0, 0);
}

static tv_value *simplify_multiply(tv_edit *edit, const tv_node *node) {
  (void)edit;
  tv_value *left = beside_neutral(node, 0, 1);
  return left != NULL ? left : beside_neutral(node, 1, 1);
}

static tv_value *skip_if_second_is_one(tv_edit *edit, const tv_node *node) {
  (void)edit;
  return beside_neutral(node, 0, 1);
}

static tv_value *simplify_sum(tv_edit *edit, const tv_node *node) {
  return node->input_count == 2 ? TV_ADD(edit, "Add", {tv_node_input(node, 0), tv_node_input(node, 1)})
                                : pass_through(edit, node);
}

static tv_value *simplify_not(tv_edit *edit, const tv_node *node) {
  (void)edit;
  const tv_node *inner = tv_node_input(node, 0)->producer;
  return tv_node_is(inner, "Not") ? tv_node_input(inner, 0) : NULL;
}

static tv_value *simplify_where(tv_edit *edit, const tv_node *node) {
  (void)edit;
  double condition = 0;
  if (!tv_value_number(tv_node_input(node, 0), &condition)) {
    return NULL;
  }
  return if_same_shape(node, tv_node_input(node, condition != 0 ? 1 : 2));
}

static const struct {
  const char *op;
  rule simplify;
} RULES[] = {
    {"Identity", pass_through},
    {"Concat", pass_through},
    {"Split", pass_through},
    {"Reshape", skip_if_same_shape},
    {"Flatten", skip_if_same_shape},
    {"Expand", skip_if_same_shape},
    {"Tile", skip_if_same_shape},
    {"Slice", simplify_slice},
    {"Pad", simplify_pad},
    {"Dropout", simplify_dropout},
    {"Cast", simplify_cast},
    {"CastLike", simplify_cast},
    {"Transpose", simplify_transpose},
    {"Add", simplify_add},
    {"Sub", simplify_subtract},
    {"Mul", simplify_multiply},
    {"Div", skip_if_second_is_one},
    {"Pow", skip_if_second_is_one},
    {"Sum", simplify_sum},
    {"Not", simplify_not},
    {"Where", simplify_where},
};

// A node that changes nothing in the file's type still rounds, if it is where a narrower precision begins.
static bool would_round(const tv_node *node, const tv_value *input) {
  const tv_dtype dtype = tv_value_dtype(input);
  const bool narrows = tv_dtype_is_float(node->precision) && node->precision != dtype &&
                       tv_dtypes_have(TV_FLOATS, dtype) &&
                       tv_dtype_size(node->precision) <= tv_dtype_size(dtype);
  const bool begins =
      input->producer != NULL ? input->producer->precision != node->precision : input->is_input;
  const bool is_cast = tv_node_is(node, "Cast") || tv_node_is(node, "CastLike");
  return narrows && begins && !is_cast && (node->precision_named || !tv_node_only_moves(node));
}

tv_status tv_simplify(tv_node *node) {
  for (size_t index = 0; index < TV_COUNT_OF(RULES); index++) {
    if (tv_node_is(node, RULES[index].op) && tv_node_output(node, 0) != NULL) {
      tv_edit edit = tv_edit_begin(node);
      tv_value *simpler = RULES[index].simplify(&edit, node);
      if (simpler != NULL && (simpler->id >= edit.first_new_value || !would_round(node, simpler))) {
        tv_edit_replace_root(&edit, simpler);
      }
      return tv_edit_finish(&edit);
    }
  }
  return TV_OK;
}

tv_status tv_cancel_transposes(tv_graph *graph) {
  TV_FOR_EACH_NODE (node, graph) {
    TV_TRY(tv_node_is(node, "Transpose") ? tv_simplify(node) : TV_OK);
  }
  return TV_OK;
}
