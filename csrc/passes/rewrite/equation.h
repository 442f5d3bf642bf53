// An Einsum's equation as the passes see it: a chain of contractions, which take the operands from the left.
#pragma once

#include "ops/einsum.h"

#define TV_EQUATION_OPERANDS 16

typedef uint64_t tv_label_set;

typedef struct tv_equation {
  int operand_count;
  tv_einsum_term terms[TV_EQUATION_OPERANDS + 1];  // The output's follows the operands'.
} tv_equation;

// What one contraction does with each label. The left side is the result so far.
typedef struct tv_contraction {
  tv_label_set left;
  tv_label_set right;
  tv_label_set kept;  // The others are summed.
} tv_contraction;

static inline tv_label_set tv_label(int label) {
  return (tv_label_set)1 << label;
}

// False if the node has one operand or too many, or if a rank is unknown.
bool tv_equation_read(const tv_node *einsum, tv_equation *out_equation);
// The contraction that takes in this operand, from 1 on.
tv_contraction tv_equation_contraction(const tv_equation *equation, int operand);

// An operand as a stack of matrices. Each field has a bit for each of its axes.
typedef struct tv_operand_axes {
  uint32_t batch;
  uint32_t summed;
} tv_operand_axes;

// For an input of that rank, in a graph that need not be inferred. False unless its contraction sums some of
// its axes against the other side, and keeps some that only it has.
bool tv_equation_operand_axes(const tv_node *einsum, int input, int rank, tv_operand_axes *out_axes);
