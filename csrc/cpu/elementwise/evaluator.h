// Computes a formula over tensors of any strides, broadcast to the output.
//
// The work goes in chunks that fit the first-level cache. Each term, or streak of simple terms, is one tight
// loop over a chunk, so only inputs and the output travel to memory, and choosing a loop costs little.
// An input is read where it lies if
// it is contiguous and of the type to compute in; otherwise it is staged in a buffer. A chunk may span many
// short rows, and a row that repeats, such as a bias for each channel, is then staged only once.
#pragma once

#include "backend/kernel.h"
#include "cpu/micro/formula.h"
#include "tensor/walk.h"

// One loop over a chunk. It computes a term, or a streak that ends in it.
typedef struct tv_pass {
  uint8_t term;
  uint8_t first_value;
  uint8_t first_move;
  uint8_t move_count;  // 0 for a term alone.
} tv_pass;

typedef struct tv_evaluator {
  tv_formula formula;
  tv_dtype dtype;  // To compute in.
  int64_t cost;    // For each element.
  int pass_count;
  tv_pass passes[TV_FORMULA_MAX_TERMS];
  tv_move moves[TV_FORMULA_MAX_TERMS];
  // For each input, the term that dequantises it and alone reads it, or -1. Such a term has no pass, and is
  // applied as the input is staged.
  int dequantizers[TV_FORMULA_MAX_INPUTS];
  int constant_count;
  int buffer_count;
  uint8_t buffers[TV_FORMULA_MAX_VALUES];  // Where each input and each pass's result is kept.
} tv_evaluator;

static inline bool tv_function_quantizes(tv_function function) {
  return function == TV_FUNCTION_QUANTIZE_UINT8 || function == TV_FUNCTION_QUANTIZE_INT8;
}

// Completes an evaluator whose formula is set.
void tv_evaluator_init(tv_evaluator *evaluator, tv_dtype dtype);
// `tensors` are the output, whose rows are dense, and then the formula's inputs, as in the walk.
void tv_evaluator_run(const tv_evaluator *evaluator, const tv_walk *walk, const tv_tensor *const *tensors,
                      tv_team *team);
// The same for one block, on the calling thread, for a kernel that has a formula among its stages.
void tv_evaluator_run_block(const tv_evaluator *evaluator, const tv_walk_block *block,
                            const tv_dtype *dtypes);

// For the `resize` of an elementwise kernel with strided inputs. Gives the output the layout of the largest
// of the first `input_count` inputs, and asks for a copy of any that would then be read against its grain.
void tv_resize_elementwise(tv_resize *resize, int input_count);
