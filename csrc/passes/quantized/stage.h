// An elementwise step, seen as a formula that a larger step can take for one of its stages.
#pragma once

#include "ops/formula.h"
#include "passes/rewrite/edit.h"

typedef struct tv_formula_stage {
  const tv_node *node;
  tv_formula formula;  // Without terms where there is no such stage.
  tv_value *operands[TV_FORMULA_MAX_INPUTS];
} tv_formula_stage;

// False unless the node computes in float32 on the CPU, gives float32 or bytes, and may fuse with `other`.
// Accepts NULL.
bool tv_formula_stage_read(const tv_node *node, const tv_node *other, tv_formula_stage *out_stage);
// Whether it quantises or dequantises.
bool tv_formula_stage_has_bytes(const tv_formula_stage *stage);
// Makes that operand the first.
void tv_formula_stage_lead_with(tv_formula_stage *stage, int operand);
// Puts `earlier` in place of the first operand, so that its own first one leads. False if a formula has no
// room for both.
bool tv_formula_stage_prepend(tv_formula_stage *stage, const tv_formula_stage *earlier);
