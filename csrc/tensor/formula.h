// A formula says how one output element follows from the inputs' elements at its place. Every elementwise
// operator is a short formula, and a fused chain of them is a longer one, so a device needs one evaluator.
//
// Values are numbered: first the inputs, then one for each term. A term reads only earlier values, and the
// last term is the result. All values are of one type, in which false and true are 0 and 1.
#pragma once

#include <stdint.h>

#include "tensor/activation.h"

// The operands are x, y and z, and the parameters alpha and beta. Each function is ONNX's of that name.
typedef enum tv_function {
  // Of no operand.
  TV_FUNCTION_CONSTANT,  // alpha
  // Of one.
  TV_FUNCTION_COPY,
  TV_FUNCTION_ACTIVATION,  // The term's `activation`.
  TV_FUNCTION_TO_FLOAT16,  // Rounds, and widens again.
  TV_FUNCTION_TO_BFLOAT16,
  TV_FUNCTION_QUANTIZE_UINT8,  // These three only on float32. alpha is the scale, and beta the zero point.
  TV_FUNCTION_QUANTIZE_INT8,
  TV_FUNCTION_DEQUANTIZE,
  TV_FUNCTION_NEG,
  TV_FUNCTION_ABS,
  TV_FUNCTION_SIGN,
  TV_FUNCTION_RECIPROCAL,
  TV_FUNCTION_SQRT,
  TV_FUNCTION_EXP,
  TV_FUNCTION_EXPM1,
  TV_FUNCTION_LOG,
  TV_FUNCTION_LOG1P,
  TV_FUNCTION_ERF,
  TV_FUNCTION_SIN,
  TV_FUNCTION_COS,
  TV_FUNCTION_ASIN,
  TV_FUNCTION_ACOS,
  TV_FUNCTION_ATAN,
  TV_FUNCTION_TAN,
  TV_FUNCTION_SINH,
  TV_FUNCTION_COSH,
  TV_FUNCTION_ASINH,
  TV_FUNCTION_ACOSH,
  TV_FUNCTION_ATANH,
  TV_FUNCTION_FLOOR,
  TV_FUNCTION_CEIL,
  TV_FUNCTION_ROUND,
  TV_FUNCTION_THRESHOLDED_RELU,
  TV_FUNCTION_SELU,  // beta * (x > 0 ? x : alpha * expm1(x)); also Elu
  TV_FUNCTION_CELU,
  TV_FUNCTION_SOFTPLUS,
  TV_FUNCTION_SOFTSIGN,
  TV_FUNCTION_MISH,
  TV_FUNCTION_SHRINK,  // alpha is the threshold, and beta the bias
  TV_FUNCTION_IS_NAN,
  TV_FUNCTION_IS_INF,  // alpha is the answer for -infinity, and beta for +infinity
  TV_FUNCTION_IS_NONZERO,
  TV_FUNCTION_NOT,
  TV_FUNCTION_BITWISE_NOT,
  // Of two.
  TV_FUNCTION_ADD,
  TV_FUNCTION_SUB,
  TV_FUNCTION_MUL,
  TV_FUNCTION_DIV,  // Integers round towards zero, and give 0 if y is.
  TV_FUNCTION_POW,
  TV_FUNCTION_MOD,   // With the sign of y.
  TV_FUNCTION_FMOD,  // With the sign of x.
  TV_FUNCTION_MIN,   // NaN if either operand is, as is the next.
  TV_FUNCTION_MAX,
  TV_FUNCTION_PRELU,
  TV_FUNCTION_EQUAL,
  TV_FUNCTION_NOT_EQUAL,
  TV_FUNCTION_LESS,
  TV_FUNCTION_LESS_OR_EQUAL,
  TV_FUNCTION_BITWISE_AND,
  TV_FUNCTION_BITWISE_OR,
  TV_FUNCTION_BITWISE_XOR,
  TV_FUNCTION_SHIFT_LEFT,
  TV_FUNCTION_SHIFT_RIGHT,
  // Of three.
  TV_FUNCTION_CLIP,   // min(max(x, y), z)
  TV_FUNCTION_WHERE,  // x ? y : z
  TV_FUNCTION_COUNT,
} tv_function;

enum {
  TV_TERM_MAX_OPERANDS = 3,
  TV_FORMULA_MAX_INPUTS = 5,  // With the output, all that a walk takes.
  TV_FORMULA_MAX_TERMS = 48,
  TV_FORMULA_MAX_VALUES = TV_FORMULA_MAX_INPUTS + TV_FORMULA_MAX_TERMS,
};

static inline int tv_function_arity(tv_function function) {
  return (function >= TV_FUNCTION_COPY) + (function >= TV_FUNCTION_ADD) + (function >= TV_FUNCTION_CLIP);
}

typedef struct tv_term {
  tv_function function;
  tv_activation_kind activation;
  uint8_t operands[TV_TERM_MAX_OPERANDS];
  float alpha;
  float beta;
} tv_term;

typedef struct tv_formula {
  int input_count;
  int term_count;
  tv_term terms[TV_FORMULA_MAX_TERMS];
} tv_formula;

// Returns the number of the new value. There must be room.
static inline uint8_t tv_formula_append(tv_formula *formula, tv_term term) {
  formula->terms[formula->term_count] = term;
  return (uint8_t)(formula->input_count + formula->term_count++);
}
