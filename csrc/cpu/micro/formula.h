// The terms of a formula on rows of numbers.
#pragma once

#include <stdbool.h>
#include <stdint.h>

#include "cpu/micro/micro.h"
#include "tensor/dtype.h"
#include "tensor/formula.h"

// A uniform operand repeats its value over this many bytes, which is a streak's tile of the widest vectors.
enum { TV_UNIFORM_BYTES = 512 };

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

// A streak is a series of simple terms of which each works on the result of the one before. It runs a tile at
// a time, and its intermediate results never leave the registers.
typedef enum tv_move_kind {
  TV_MOVE_ADD,
  TV_MOVE_SUB,
  TV_MOVE_SUB_FROM,
  TV_MOVE_MUL,
  TV_MOVE_DIV,
  TV_MOVE_MIN,
  TV_MOVE_MAX,
  TV_MOVE_NEG,
  TV_MOVE_ABS,
  TV_MOVE_RELU,
  TV_MOVE_TO_FLOAT16,
  TV_MOVE_QUANTIZE_UINT8,
  TV_MOVE_QUANTIZE_INT8,
  TV_MOVE_DEQUANTIZE,
} tv_move_kind;

typedef struct tv_move {
  uint8_t kind;
  uint8_t value;  // The other operand.
  float alpha;
  float beta;
} tv_move;

typedef struct tv_streak {
  uint8_t first_value;
  int count;
  const tv_move *moves;
} tv_streak;

// `operands` has TV_TERM_MAX_OPERANDS entries, and `result` may be one of them.
typedef struct tv_micro_formula {
  // Returns false, having done nothing, for a function that it has no vector code for, such as an activation.
  bool (*apply)(const tv_term *term, const tv_operand *operands, float *result, int64_t count);
  // `values` are all those of the formula, and `result` may be one of them.
  void (*run_streak)(const tv_streak *streak, const tv_operand *values, float *result, int64_t count);
  // For int64 and float64. Returns how many it has done: whole vectors, or none.
  int64_t (*apply_wide)(tv_dtype dtype, tv_function function, const tv_operand *operands, void *result,
                        int64_t count);
  // Copies a block of float32, whose stride is 0 or 1, to consecutive places.
  void (*gather)(const tv_source_block *block, float *target);
} tv_micro_formula;
