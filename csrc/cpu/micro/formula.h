// The terms of a formula on rows of float32.
#pragma once

#include <stdbool.h>
#include <stdint.h>

#include "cpu/micro/micro.h"
#include "tensor/dtype.h"
#include "tensor/formula.h"

// A uniform operand repeats its value over this many bytes, which is at least a vector.
enum { TV_UNIFORM_BYTES = 64 };

// Element i is at index `i & mask`: the mask is all ones for a row, and zero for a uniform value.
typedef struct tv_operand {
  const void *data;
  int64_t mask;
} tv_operand;

// The powers that a few multiplications, a root or a division give within two units in the last place. Vector
// and scalar code compute these alike, since how the work is cut up decides which of them gets an element.
static inline bool tv_exponent_is_simple(float exponent) {
  return fabsf(exponent) == 0.5F || (exponent >= -1 && exponent <= 4 && exponent == (float)(int)exponent);
}

// A block of a tensor. Strides count elements.
typedef struct tv_source_block {
  tv_dtype dtype;
  const void *data;
  int64_t rows;
  int64_t row_stride;
  int64_t count;
  int64_t stride;
} tv_source_block;

// Each returns false, having done nothing, for what it has no vector code for.
typedef struct tv_micro_formula {
  // `operands` has TV_TERM_MAX_OPERANDS entries, and `result` may be one of them. Not for activations.
  bool (*apply)(const tv_term *term, const tv_operand *operands, float *result, int64_t count);
  // Widens a block into consecutive floats.
  bool (*load)(const tv_source_block *block, float *target);
  bool (*store)(const float *source, int64_t count, tv_dtype dtype, void *target);
} tv_micro_formula;
