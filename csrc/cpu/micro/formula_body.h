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
  X(NOT_EQUAL) X(LESS) X(LESS_OR_EQUAL) X(CLIP) X(WHERE) X(LOG) X(LOG1P) X(SIN) X(COS)
// clang-format on

// `lanes` is how many floats there are from `index` on, up to a vector.
TV_INLINE void formula_step(tv_function function, const tv_term *term, const tv_operand *operands,
                            float *result, int64_t index, int lanes) {
  tv_vec values[TV_TERM_MAX_OPERANDS];
  TV_UNROLL
  for (int i = 0; i < TV_TERM_MAX_OPERANDS; i++) {
    values[i] = i < tv_function_arity(function)
                    ? tv_vec_load_up_to((const float *)operands[i].data + (index & operands[i].mask), lanes)
                    : tv_vec_zero();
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

TV_INLINE tv_vec formula_widen(tv_dtype dtype, const void *source) {
  switch (dtype) {
    case TV_FLOAT16:
      return tv_vec_load_float16(source);
    case TV_BFLOAT16:
      return tv_vec_load_bfloat16(source);
    case TV_BOOL:
      return tv_vec_load_int8(source);
    default:
      return tv_vec_load(source);
  }
}

TV_INLINE void formula_load_rows(tv_dtype dtype, int64_t size, tv_source_block block, float *target) {
  for (int64_t row = 0; row < block.rows; row++, target += block.count) {
    const char *source = (const char *)block.data + row * block.row_stride * size;
    int64_t index = 0;
    for (; index + TV_VEC_WIDTH <= block.count; index += TV_VEC_WIDTH) {
      tv_vec_store(target + index, formula_widen(dtype, source + index * size));
    }
    const int rest = (int)(block.count - index);
    if (rest > 0 && dtype == TV_FLOAT32) {
      tv_vec_store_partial(target + index, tv_vec_load_partial((const float *)source + index, rest), rest);
    } else if (rest > 0 && index > 0) {
      index = block.count - TV_VEC_WIDTH;
      tv_vec_store(target + index, formula_widen(dtype, source + index * size));
    } else if (rest > 0) {
      uint16_t padded[TV_VEC_WIDTH] = {0};
      memcpy(padded, source, (size_t)(rest * size));
      tv_vec_store_partial(target, formula_widen(dtype, padded), rest);
    }
  }
}

static void formula_spread_rows(tv_source_block block, float *target) {
  for (int64_t row = 0; row < block.rows; row++, target += block.count) {
    const tv_vec value = tv_vec_broadcast(((const float *)block.data)[row * block.row_stride]);
    for (int64_t index = 0; index < block.count; index += TV_VEC_WIDTH) {
      tv_vec_store_up_to(target + index, value, block.count - index);
    }
  }
}

static bool formula_load(const tv_source_block *block, float *target) {
  if (block->stride == 0 && block->dtype == TV_FLOAT32) {
    formula_spread_rows(*block, target);
    return true;
  }
  switch (block->stride == 1 ? block->dtype : TV_UNDEFINED) {
    case TV_FLOAT32:
      formula_load_rows(TV_FLOAT32, sizeof(float), *block, target);
      return true;
    case TV_FLOAT16:
      formula_load_rows(TV_FLOAT16, sizeof(uint16_t), *block, target);
      return true;
    case TV_BFLOAT16:
      formula_load_rows(TV_BFLOAT16, sizeof(uint16_t), *block, target);
      return true;
    case TV_BOOL:
      formula_load_rows(TV_BOOL, sizeof(uint8_t), *block, target);
      return true;
    default:
      return false;
  }
}

TV_INLINE void formula_store_halves(void (*narrow)(uint16_t *, tv_vec), const float *source, int64_t count,
                                    uint16_t *target) {
  int64_t index = 0;
  for (; index + TV_VEC_WIDTH <= count; index += TV_VEC_WIDTH) {
    narrow(target + index, tv_vec_load(source + index));
  }
  if (index < count) {
    uint16_t padded[TV_VEC_WIDTH];
    narrow(padded, tv_vec_load_partial(source + index, (int)(count - index)));
    memcpy(target + index, padded, (size_t)(count - index) * sizeof(uint16_t));
  }
}

static bool formula_store(const float *source, int64_t count, tv_dtype dtype, void *target) {
  if (dtype == TV_FLOAT16) {
    formula_store_halves(tv_vec_store_float16, source, count, target);
  } else if (dtype == TV_BFLOAT16) {
    formula_store_halves(tv_vec_store_bfloat16, source, count, target);
  }
  return dtype == TV_FLOAT16 || dtype == TV_BFLOAT16;
}

static const tv_micro_formula formula_table = {
    .apply = formula_apply, .load = formula_load, .store = formula_store};
