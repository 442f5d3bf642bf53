// This folder has the tools that passes are made of: patterns, edits of a graph (edit.h), questions about its
// nodes (query.h), and constant folding (fold.h). Start with this file.
//
// A fusion is a pattern, and a function that checks what a pattern cannot say and then rewrites:
//
//   static bool fuse_swish(const tv_match *match, tv_edit *edit) {
//     tv_edit_replace_root(edit, TV_ADD(edit, "Swish", {tv_match_value(match, "x")}));
//     return true;
//   }
//   {"Mul(x, Sigmoid(x))", fuse_swish}
//
// A pattern describes the first output of a node:
//
//   Op(a, b)      such a node, with these as its first inputs (as all of them, if it takes any number).
//                 Add, Mul and the like match in either order, and Mul(a, b, c) in any association.
//   Op            such a node, with any inputs.
//   Op?(a, b)     such a node, or else just `a`.
//   ~Op(a)        as Op(a), but it and the nodes behind it may have other users, and then they stay.
//   x             any value; the same one wherever the name recurs.
//   #w            any constant, likewise.
//   0.5           a constant of one element and about that value, of no higher rank than the node's others.
//   _             anything, or nothing.
//   p | q         either, tried in this order. Brackets group.
//   name=p        gives a name to what `p` matches.
//
// The matcher sees to what every fusion needs. Matched nodes are plain and of one group, and nothing outside
// the match uses any result but the root's, so no user's kernel and no requested output is swallowed.
#pragma once

#include "passes/rewrite/edit.h"
#include "passes/rewrite/query.h"

typedef struct tv_match tv_match;

typedef struct tv_fusion {
  const char *pattern;
  // May refuse by returning false, before it has edited anything. Other ways to match are then tried.
  bool (*apply)(const tv_match *match, tv_edit *edit);
} tv_fusion;

// Visits the nodes in order, and applies at each the first fusion that takes it as its root. New nodes are
// not visited, but later matches may include them, so a chain fuses link by link.
TV_MUST_USE tv_status tv_fuse(tv_graph *graph, const tv_fusion *fusions, size_t count);

// NULL if the name is in a part of the pattern that was not taken.
tv_value *tv_match_value(const tv_match *match, const char *name);
tv_node *tv_match_node(const tv_match *match, const char *name);  // That value's producer.
