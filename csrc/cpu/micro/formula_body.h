// The body of formula.h.
#pragma once

#include <string.h>

#include "cpu/micro/formula.h"
#include "cpu/simd/vec_function.h"

// The functions that tv_vec_function has.
// clang-format off
#define FORMULA_FUNCTIONS(X)                                                                               \
  X(COPY) X(TO_FLOAT16) X(TO_BFLOAT16) X(NEG) X(ABS) X(SIGN) X(RECIPROCAL) X(SQRT) X(EXP) X(EXPM1) X(ERF)  \
  X(FLOOR) X(CEIL) X(ROUND) X(THRESHOLDED_RELU) X(SELU) X(CELU) X(SOFTPLUS) X(SOFTSIGN) X(MISH) X(SHRINK)  \
  X(IS_NAN) X(IS_INF) X(IS_NONZERO) X(NOT) X(ADD) X(SUB) X(MUL) X(DIV) X(MIN) X(MAX) X(PRELU) X(EQUAL)     \
  X(NOT_EQUAL) X(LESS) X(LESS_OR_EQUAL) X(CLIP) X(WHERE) X(LOG) X(LOG1P) X(SIN) X(COS) \
  X(ASIN) X(ACOS) X(ATAN) X(QUANTIZE_UINT8) X(QUANTIZE_INT8) X(DEQUANTIZE)
// clang-format on

// `lanes` is how many floats there are from `index` on, up to a vector.
TV_INLINE void formula_step(tv_function function, const tv_term *term, const tv_operand *operands,
                            float *result, int64_t index, int lanes) {
  tv_vec values[TV_TERM_MAX_OPERANDS];
  TV_UNROLL
  for (int i = 0; i < TV_TERM_MAX_OPERANDS; i++) {
    const float *source = (const float *)operands[i].data + (index & operands[i].mask);
    values[i] = i < tv_function_arity(function) ? tv_vec_load_up_to(source, lanes) : tv_vec_zero();
  }
  const tv_vec value = tv_vec_function(function, term->alpha, term->beta, values[0], values[1], values[2]);
  tv_vec_store_up_to(result + index, value, lanes);
}

TV_INLINE void formula_loop(tv_function function, const tv_term *shared_term,
                            const tv_operand *shared_operands, float *result, int64_t count) {
  // Copies, which the stores cannot alias.
  const tv_term term = *shared_term;
  const tv_operand operands[] = {shared_operands[0], shared_operands[1], shared_operands[2]};
  int64_t index = 0;
  for (; index + TV_VEC_WIDTH <= count; index += TV_VEC_WIDTH) {
    formula_step(function, &term, operands, result, index, TV_VEC_WIDTH);
  }
  if (index < count) {
    formula_step(function, &term, operands, result, index, (int)(count - index) & (TV_VEC_WIDTH - 1));
  }
}

enum {
  FORMULA_TILE = 8
};  // In vectors: enough to pay for choosing a move, and few enough for any registers.

typedef struct formula_tile {
  tv_vec vectors[FORMULA_TILE];
} formula_tile;

// Applies a function to `height` vectors of `lanes` floats. `swaps` makes the tile its second operand.
TV_INLINE void formula_move(tv_function function, bool swaps, formula_tile *tile, const float *other,
                            int height, int lanes) {
  TV_UNROLL
  for (int i = 0; i < FORMULA_TILE; i++) {
    if (i < height) {
      const tv_vec x = tile->vectors[i];
      const tv_vec y = other ? tv_vec_load_up_to(other + (ptrdiff_t)i * TV_VEC_WIDTH, lanes) : tv_vec_zero();
      tile->vectors[i] = tv_vec_function(function, 0, 0, swaps ? y : x, swaps ? x : y, x);
    }
  }
}

// The same for a function of one operand and the move's parameters.
TV_INLINE void formula_scale(tv_function function, formula_tile *tile, tv_move move, int height) {
  TV_UNROLL
  for (int i = 0; i < FORMULA_TILE; i++) {
    if (i < height) {
      tile->vectors[i] = tv_vec_function_of_one(function, move.alpha, move.beta, tile->vectors[i]);
    }
  }
}

TV_INLINE void formula_streak_tile(tv_streak streak, const tv_operand *values, float *result, int64_t index,
                                   int height, int lanes) {
  formula_tile tile = {0};
  const tv_operand *first = &values[streak.first_value];
  formula_move(TV_FUNCTION_COPY, true, &tile, (const float *)first->data + (index & first->mask), height,
               lanes);
  for (const tv_move *move = streak.moves; move < streak.moves + streak.count; move++) {
    const float *other = (const float *)values[move->value].data + (index & values[move->value].mask);
    if (other == NULL) {
      __builtin_unreachable();
    }
    // clang-format off
    switch ((tv_move_kind)move->kind) {
      case TV_MOVE_ADD: formula_move(TV_FUNCTION_ADD, false, &tile, other, height, lanes); break;
      case TV_MOVE_SUB: formula_move(TV_FUNCTION_SUB, false, &tile, other, height, lanes); break;
      case TV_MOVE_SUB_FROM: formula_move(TV_FUNCTION_SUB, true, &tile, other, height, lanes); break;
      case TV_MOVE_MUL: formula_move(TV_FUNCTION_MUL, false, &tile, other, height, lanes); break;
      case TV_MOVE_DIV: formula_move(TV_FUNCTION_DIV, false, &tile, other, height, lanes); break;
      case TV_MOVE_MIN: formula_move(TV_FUNCTION_MIN, false, &tile, other, height, lanes); break;
      case TV_MOVE_MAX: formula_move(TV_FUNCTION_MAX, false, &tile, other, height, lanes); break;
      case TV_MOVE_NEG: formula_move(TV_FUNCTION_NEG, false, &tile, NULL, height, lanes); break;
      case TV_MOVE_ABS: formula_move(TV_FUNCTION_ABS, false, &tile, NULL, height, lanes); break;
      case TV_MOVE_RELU: formula_move(TV_FUNCTION_MAX, true, &tile, NULL, height, lanes); break;
      case TV_MOVE_TO_FLOAT16: formula_move(TV_FUNCTION_TO_FLOAT16, false, &tile, NULL, height, lanes); break;
      case TV_MOVE_QUANTIZE_UINT8: formula_scale(TV_FUNCTION_QUANTIZE_UINT8, &tile, *move, height); break;
      case TV_MOVE_QUANTIZE_INT8: formula_scale(TV_FUNCTION_QUANTIZE_INT8, &tile, *move, height); break;
      case TV_MOVE_DEQUANTIZE: formula_scale(TV_FUNCTION_DEQUANTIZE, &tile, *move, height); break;
    }
    // clang-format on
  }
  TV_UNROLL
  for (int i = 0; i < FORMULA_TILE; i++) {
    if (i < height) {
      tv_vec_store_up_to(result + index + (ptrdiff_t)i * TV_VEC_WIDTH, tile.vectors[i], lanes);
    }
  }
}

static void formula_run_streak(const tv_streak *streak, const tv_operand *values, float *result,
                               int64_t count) {
  const int64_t span = (int64_t)FORMULA_TILE * TV_VEC_WIDTH;
  int64_t index = 0;
  for (; index + span <= count; index += span) {
    formula_streak_tile(*streak, values, result, index, FORMULA_TILE, TV_VEC_WIDTH);
  }
  for (; index < count; index += TV_VEC_WIDTH) {
    formula_streak_tile(*streak, values, result, index, 1, (int)(count - index));
  }
}

TV_NOINLINE void formula_simple_power(tv_operand x, float exponent, float *result, int64_t count) {
  const bool root = fabsf(exponent) == 0.5F;
  const int factors = (int)fabsf(exponent);
  const tv_vec one = tv_vec_broadcast(1.0F);
  for (int64_t index = 0; index < count; index += TV_VEC_WIDTH) {
    const tv_vec base = tv_vec_load_up_to((const float *)x.data + (index & x.mask), count - index);
    tv_vec power = root ? tv_vec_half_power(base) : one;
    for (int factor = 0; factor < factors; factor++) {
      power = tv_vec_mul(power, base);
    }
    tv_vec_store_up_to(result + index, exponent < 0 ? tv_vec_div(one, power) : power, count - index);
  }
}

static bool formula_apply(const tv_term *term, const tv_operand *operands, float *result, int64_t count) {
  switch (term->function) {
#define FORMULA_CASE(name)                                           \
  case TV_FUNCTION_##name:                                           \
    formula_loop(TV_FUNCTION_##name, term, operands, result, count); \
    return true;
    FORMULA_FUNCTIONS(FORMULA_CASE)
#undef FORMULA_CASE
    case TV_FUNCTION_POW:
      if (operands[1].mask != 0 || !tv_exponent_is_simple(*(const float *)operands[1].data)) {
        return false;
      }
      formula_simple_power(operands[0], *(const float *)operands[1].data, result, count);
      return true;
    default:
      return false;
  }
}

// The compiler's own vectors serve for 64 bits. A comparison gives -1 where it holds.
typedef int64_t formula_integers __attribute__((vector_size(sizeof(tv_vec))));
typedef uint64_t formula_wrapping __attribute__((vector_size(sizeof(tv_vec))));

typedef double formula_doubles __attribute__((vector_size(sizeof(tv_vec))));

TV_INLINE formula_integers formula_pick(formula_integers mask, formula_integers yes, formula_integers no) {
  return (yes & mask) | (no & ~mask);
}

TV_INLINE formula_integers formula_on_integers(tv_function function, formula_integers x, formula_integers y,
                                               formula_integers z) {
  switch (function) {
    case TV_FUNCTION_ADD:
      return (formula_integers)((formula_wrapping)x + (formula_wrapping)y);
    case TV_FUNCTION_SUB:
      return (formula_integers)((formula_wrapping)x - (formula_wrapping)y);
    case TV_FUNCTION_MUL:
      return (formula_integers)((formula_wrapping)x * (formula_wrapping)y);
    case TV_FUNCTION_MIN:
      return formula_pick(x < y, x, y);
    case TV_FUNCTION_MAX:
      return formula_pick(x < y, y, x);
    case TV_FUNCTION_EQUAL:
      return -(x == y);
    case TV_FUNCTION_LESS:
      return -(x < y);
    case TV_FUNCTION_LESS_OR_EQUAL:
      return -(x <= y);
    case TV_FUNCTION_BITWISE_AND:
      return x & y;
    case TV_FUNCTION_BITWISE_OR:
      return x | y;
    case TV_FUNCTION_BITWISE_XOR:
      return x ^ y;
    case TV_FUNCTION_CLIP:
      x = formula_pick(x < y, y, x);
      return formula_pick(x < z, x, z);
    default:
      return formula_pick(x != 0, y, z);
  }
}

TV_INLINE formula_doubles formula_on_doubles(tv_function function, formula_doubles x, formula_doubles y) {
  switch (function) {
    case TV_FUNCTION_ADD:
      return x + y;
    case TV_FUNCTION_SUB:
      return x - y;
    case TV_FUNCTION_MUL:
      return x * y;
    default:
      return x / y;
  }
}

TV_INLINE int64_t formula_wide_loop(bool doubles, tv_function function, const tv_operand *shared_operands,
                                    int64_t *result, int64_t count) {
  enum { LANES = sizeof(formula_integers) / sizeof(int64_t) };
  const tv_operand operands[] = {shared_operands[0], shared_operands[1], shared_operands[2]};
  int64_t index = 0;
  for (; index + LANES <= count; index += LANES) {
    formula_integers values[TV_TERM_MAX_OPERANDS];
    TV_UNROLL
    for (int i = 0; i < TV_TERM_MAX_OPERANDS; i++) {
      memcpy(&values[i], (const int64_t *)operands[i].data + (index & operands[i].mask), sizeof values[i]);
    }
    const formula_integers value = doubles
                                       ? (formula_integers)formula_on_doubles(
                                             function, (formula_doubles)values[0], (formula_doubles)values[1])
                                       : formula_on_integers(function, values[0], values[1], values[2]);
    memcpy(result + index, &value, sizeof value);
  }
  return index;
}

static int64_t formula_apply_wide(tv_dtype dtype, tv_function function, const tv_operand *operands,
                                  void *result, int64_t count) {
  static const tv_function on_doubles[] = {TV_FUNCTION_ADD, TV_FUNCTION_SUB, TV_FUNCTION_MUL,
                                           TV_FUNCTION_DIV};
  static const tv_function on_integers[] = {
      TV_FUNCTION_ADD,         TV_FUNCTION_SUB,        TV_FUNCTION_MUL,         TV_FUNCTION_MIN,
      TV_FUNCTION_MAX,         TV_FUNCTION_EQUAL,      TV_FUNCTION_LESS,        TV_FUNCTION_LESS_OR_EQUAL,
      TV_FUNCTION_BITWISE_AND, TV_FUNCTION_BITWISE_OR, TV_FUNCTION_BITWISE_XOR, TV_FUNCTION_CLIP,
      TV_FUNCTION_WHERE};
  // Unrolled, these are switches in which each function has a loop of its own.
  TV_UNROLL
  for (size_t i = 0; i < sizeof on_doubles / sizeof on_doubles[0]; i++) {
    if (dtype == TV_FLOAT64 && function == on_doubles[i]) {
      return formula_wide_loop(true, on_doubles[i], operands, result, count);
    }
  }
  TV_UNROLL
  for (size_t i = 0; i < sizeof on_integers / sizeof on_integers[0]; i++) {
    if (dtype == TV_INT64 && function == on_integers[i]) {
      return formula_wide_loop(false, on_integers[i], operands, result, count);
    }
  }
  return 0;
}

TV_INLINE void formula_gather_rows(bool spreads, tv_source_block block, float *target) {
  for (int64_t row = 0; row < block.rows; row++, target += block.count) {
    const float *source = (const float *)block.data + row * block.row_stride;
    const tv_vec first = tv_vec_broadcast(*source);
    for (int64_t index = 0; index < block.count; index += TV_VEC_WIDTH) {
      const int64_t left = block.count - index;
      tv_vec_store_up_to(target + index, spreads ? first : tv_vec_load_up_to(source + index, left), left);
    }
  }
}

static void formula_gather(const tv_source_block *block, float *target) {
  if (block->stride == 0) {
    formula_gather_rows(true, *block, target);
  } else {
    formula_gather_rows(false, *block, target);
  }
}

static const tv_micro_formula formula_table = {.apply = formula_apply,
                                               .run_streak = formula_run_streak,
                                               .apply_wide = formula_apply_wide,
                                               .gather = formula_gather};
