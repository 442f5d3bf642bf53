// What the inference of If, Loop, Scan and SequenceMap shares.
#pragma once

#include "graph/infer.h"

static inline tv_fact *tv_body_input(const tv_graph *body, int index) {
  return &body->inputs.items[index]->fact;
}

static inline const tv_fact *tv_body_output(const tv_graph *body, int index) {
  return &body->outputs.items[index].value->fact;
}

static inline const tv_fact *tv_operand_fact(const tv_node *node, int index) {
  return &node->inputs[index].value->fact;
}

// Checks that the body has `expected` inputs besides the captures, and gives those their facts.
TV_MUST_USE tv_status tv_body_bind_captures(const tv_node *node, tv_graph *body, int expected);
// An unknown size becomes an opaque one, so that the body's nodes can be seen to agree on it.
void tv_body_bind_type(tv_graph *body, int index, const tv_type *type);
// `name` is that of the body's attribute, for errors.
TV_MUST_USE tv_status tv_body_check_outputs(const tv_infer *infer, const char *name, int available);
TV_MUST_USE tv_status tv_body_infer(tv_graph *body, const char *name);

// Keeps of `type` what `other` has too. Returns whether that changed it.
bool tv_type_widen(tv_type *type, const tv_type *other);
// Whether they differ at most in shape, and in being optional.
bool tv_type_same_element(const tv_type *a, const tv_type *b);

// For Loop and Scan. Binding gives the body's inputs the types of the first pass.
TV_MUST_USE tv_status tv_loop_bind(const tv_node *node);
TV_MUST_USE tv_status tv_infer_loop(tv_infer *infer);
