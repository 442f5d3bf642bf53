// Transposes and reshapes move no number, so a fusion can often work on the other side of one.
#pragma once

#include "passes/rewrite/edit.h"

// For patterns: `inner`, or a view of it that is then called "view".
#define TV_MAYBE_VIEWED(inner)                                                                          \
  "(" inner "| view=(Transpose(" inner ") | Squeeze(" inner ") | Unsqueeze(" inner ") | Reshape(" inner \
  ") | Flatten(" inner ")))"

// Whether its shapes are known well enough for the functions below.
bool tv_view_is_known(const tv_node *view);
// Where an axis of the view's input is in its output; -1 if it is split or merged with others.
int tv_view_axis(const tv_node *view, int axis);
// Views another value, of the input's shape, in the same way.
tv_value *tv_view_apply(tv_edit *edit, const tv_node *view, tv_value *value);
// The reverse, for a value of the output's shape.
tv_value *tv_view_undo(tv_edit *edit, const tv_node *view, tv_value *value);
