// Reading an Einsum's equation.
#pragma once

#include "graph/infer.h"

// A label is a number below this: first the letters in ASCII's order, then the axes that "..." stands for.
#define TV_EINSUM_LABELS 64
#define TV_EINSUM_LETTERS 52

typedef struct tv_einsum_term {
  int rank;
  int labels[TV_MAX_RANK];
} tv_einsum_term;

// The labels of an input's axes or, for `infer->input_count`, of the output's. Where an input's rank is
// unknown, its ellipsis stands for no axes.
TV_MUST_USE tv_status tv_einsum_read_term(const tv_infer *infer, int operand, tv_einsum_term *out_term);
