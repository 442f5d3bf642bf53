// The questions that passes ask about nodes and values. Those about a value accept NULL.
#pragma once

#include "graph/graph.h"

static inline const tv_shape *tv_value_shape(const tv_value *value) {
  return &value->fact.type.shape;
}

static inline tv_dtype tv_value_dtype(const tv_value *value) {
  return value->fact.type.dtype;
}

// Whether its rank is known, and the symbols' values settle its sizes.
bool tv_shape_is_determined(const tv_shape *shape);
// A tensor without data, for a value of static shape.
TV_MUST_USE tv_status tv_value_describe(const tv_value *value, tv_tensor *out_tensor);

// Whether a pass may touch the node: no user's kernel computes it, and no control edge holds it.
bool tv_node_is_plain(const tv_node *node);
// Whether it is of that operator in the default domain or TV_DOMAIN.
bool tv_node_has_op(const tv_node *node, const char *op);
// Whether it is that, and plain. Accepts NULL.
bool tv_node_is(const tv_node *node, const char *op);
// Whether it is a Cast that a change of precision has added, and so stands for no source node. Accepts NULL.
bool tv_node_is_added_cast(const tv_node *node);
// Whether they compute in one type and on one device. For an int8 node, that type is float32.
bool tv_nodes_can_fuse(const tv_node *a, const tv_node *b);
// Whether they can fuse, and both or neither are int8.
bool tv_products_can_merge(const tv_node *a, const tv_node *b);
// Whether removing it would change nothing.
bool tv_node_is_unused(const tv_node *node);

// Whether it is a tensor of one of TV_FLOATS, and not optional.
bool tv_value_is_float(const tv_value *value);
// Whether a node reads it, or the graph returns it.
bool tv_value_is_used(const tv_value *value);
// The node that reads it, if there is one use and the graph does not return it; or else NULL.
tv_node *tv_value_only_user(const tv_value *value);
// For a numeric constant of one element, whatever its rank.
bool tv_value_number(const tv_value *value, double *out_number);
// Whether it is such a constant, and is what `number` becomes in the dtype that stores it, or in seven
// printed digits.
bool tv_value_is_about(const tv_value *value, double number);

// A list of known integers, from an input or else from an attribute (which may be NULL). Absent, it is empty.
typedef struct tv_known_ints {
  int count;
  int64_t items[TV_MAX_TRACKED];
} tv_known_ints;

bool tv_node_known_ints(const tv_node *node, int input, const char *attribute, tv_known_ints *out_ints);
// A Transpose's permutation, if the rank is known.
bool tv_node_permutation(const tv_node *node, tv_known_ints *out_axes);
// Whether its attribute "axis" names the last axis of its first input.
bool tv_node_works_on_last_axis(const tv_node *node);
