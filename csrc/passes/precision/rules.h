// Says what a user asks of each node: a precision, on which precision.h acts, and a form for its weights, on
// which narrow_weights.h does.
#pragma once

#include "graph/graph.h"

// A key is the name of a node, "type:" and an operator, or a glob. Without one, the rule is a blanket.
typedef struct tv_precision_rule {
  const char *key;
  tv_dtype dtype;
  int block;  // For weights in integers.
  int line;   // In the config file; 0 for a rule of the `precision` argument.
} tv_precision_rule;

// Zero-initialise it, and free its region afterwards.
typedef struct tv_precision_rules {
  tv_region region;
  TV_ARRAY(tv_precision_rule) rules;
  TV_ARRAY(const char *) warnings;
} tv_precision_rules;

// The precision that a word names, in any letter case and by any usual name, such as "fp16" or "half".
TV_MUST_USE tv_status tv_precision_parse_dtype(const char *word, tv_dtype *out_dtype);
// Copies the key.
TV_MUST_USE tv_status tv_precision_add_rule(tv_precision_rules *rules, tv_precision_rule rule);
// Adds the rules of a config file's text, which must be UTF-8 and need not be terminated. Errors start with
// the line's number.
TV_MUST_USE tv_status tv_precision_parse_config(tv_precision_rules *rules, const char *text, size_t size);

// Sets the `precision` of every node, in bodies too, in place of any that it had. The most specific rule
// wins: a name, a glob, a type, a blanket; and among equals the last. A key that can mean no node is an
// error.
TV_MUST_USE tv_status tv_precision_apply(const tv_precision_rules *rules, tv_graph *graph);
// Likewise for every node's `weights`, and for the header's TV_WEIGHTS_KEY.
TV_MUST_USE tv_status tv_weights_rules_apply(const tv_precision_rules *rules, tv_graph *graph);
