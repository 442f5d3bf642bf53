// This folder has the operators in which each output element depends on the inputs' at one place. Start with
// elementwise.c: nearly all of them are formulas, which evaluator.h computes on vectors and scalar.h in plain
// C.
#pragma once

// clang-format off
#define TV_ELEMENTWISE_FAMILIES(X) \
  X(cast) \
  X(dropout) \
  X(elementwise)
// clang-format on
