// Only fixed text and numbers are written, the numbers as their bits.
#include "opencl/kernels/formula_source.h"

#include <inttypes.h>
#include <string.h>

#include "opencl/kernels/common.h"

typedef struct spelling {
  const char *on_floats;    // In terms of x, y, z, alpha and beta; NULL if there is none.
  const char *on_integers;  // Likewise.
  bool exact_in_half;       // Half arithmetic gives what rounding the float result would.
} spelling;

// clang-format off
#define BOTH(text) {(text), (text), true}
#define FLOATS(text) {(text), NULL, false}
#define INTEGERS(text) {NULL, (text), false}
#define WRAPPING(operator) {"x " operator " y", "(ulong)x " operator " (ulong)y", true}
static const spelling SPELLINGS[TV_FUNCTION_COUNT] = {
    [TV_FUNCTION_CONSTANT] = {"alpha", "alpha", false},
    [TV_FUNCTION_COPY] = BOTH("x"),
    [TV_FUNCTION_TO_FLOAT16] = {"round_to_half(x)", NULL, true},
    [TV_FUNCTION_NEG] = {"-x", "0 - (ulong)x", true},
    [TV_FUNCTION_ABS] = {"fabs(x)", "abs(x)", true},
    [TV_FUNCTION_SIGN] = {"x > 0 ? 1 : (x < 0 ? -1 : x)", "clamp(x, -1L, 1L)", false},
    [TV_FUNCTION_RECIPROCAL] = FLOATS("1 / x"),
    [TV_FUNCTION_SQRT] = FLOATS("sqrt(x)"),
    [TV_FUNCTION_EXP] = FLOATS("exp(x)"),
    [TV_FUNCTION_EXPM1] = FLOATS("expm1(x)"),
    [TV_FUNCTION_LOG] = FLOATS("log(x)"),
    [TV_FUNCTION_LOG1P] = FLOATS("log1p(x)"),
    [TV_FUNCTION_ERF] = FLOATS("erf(x)"),
    [TV_FUNCTION_SIN] = FLOATS("sin(x)"),
    [TV_FUNCTION_COS] = FLOATS("cos(x)"),
    [TV_FUNCTION_TAN] = FLOATS("tan(x)"),
    [TV_FUNCTION_ASIN] = FLOATS("asin(x)"),
    [TV_FUNCTION_ACOS] = FLOATS("acos(x)"),
    [TV_FUNCTION_ATAN] = FLOATS("atan(x)"),
    [TV_FUNCTION_SINH] = FLOATS("sinh(x)"),
    [TV_FUNCTION_COSH] = FLOATS("cosh(x)"),
    [TV_FUNCTION_ASINH] = FLOATS("asinh(x)"),
    [TV_FUNCTION_ACOSH] = FLOATS("acosh(x)"),
    [TV_FUNCTION_ATANH] = FLOATS("atanh(x)"),
    [TV_FUNCTION_FLOOR] = FLOATS("floor(x)"),
    [TV_FUNCTION_CEIL] = FLOATS("ceil(x)"),
    [TV_FUNCTION_ROUND] = FLOATS("rint(x)"),
    [TV_FUNCTION_THRESHOLDED_RELU] = FLOATS("x > alpha ? x : 0"),
    [TV_FUNCTION_SELU] = FLOATS("beta * (x > 0 ? x : alpha * expm1(x))"),
    [TV_FUNCTION_CELU] = FLOATS("x > 0 ? x : alpha * expm1(x / alpha)"),
    [TV_FUNCTION_SOFTPLUS] = FLOATS("softplus(x)"),
    [TV_FUNCTION_SOFTSIGN] = FLOATS("x / (1 + fabs(x))"),
    [TV_FUNCTION_MISH] = FLOATS("x * tanh(softplus(x))"),
    [TV_FUNCTION_SHRINK] = FLOATS("x < -alpha ? x + beta : (x > alpha ? x - beta : 0)"),
    [TV_FUNCTION_IS_NAN] = FLOATS("x != x"),
    [TV_FUNCTION_IS_INF] = FLOATS("isinf(x) ? (x < 0 ? alpha : beta) : 0"),
    [TV_FUNCTION_IS_NONZERO] = BOTH("x != 0"),
    [TV_FUNCTION_NOT] = BOTH("x == 0"),
    [TV_FUNCTION_BITWISE_NOT] = INTEGERS("~x"),
    [TV_FUNCTION_ADD] = WRAPPING("+"),
    [TV_FUNCTION_SUB] = WRAPPING("-"),
    [TV_FUNCTION_MUL] = WRAPPING("*"),
    [TV_FUNCTION_DIV] = {"x / y", "divide(x, y)", false},
    [TV_FUNCTION_POW] = FLOATS("y == 2 ? x * x : pow(x, y)"),
    [TV_FUNCTION_FMOD] = FLOATS("fmod(x, y)"),
    [TV_FUNCTION_MIN] = BOTH("LEAST(x, y)"),
    [TV_FUNCTION_MAX] = BOTH("GREATEST(x, y)"),
    [TV_FUNCTION_PRELU] = {"x < 0 ? x * y : x", NULL, true},
    [TV_FUNCTION_EQUAL] = BOTH("x == y"),
    [TV_FUNCTION_NOT_EQUAL] = BOTH("x != y"),
    [TV_FUNCTION_LESS] = BOTH("x < y"),
    [TV_FUNCTION_LESS_OR_EQUAL] = BOTH("x <= y"),
    [TV_FUNCTION_BITWISE_AND] = INTEGERS("x & y"),
    [TV_FUNCTION_BITWISE_OR] = INTEGERS("x | y"),
    [TV_FUNCTION_BITWISE_XOR] = INTEGERS("x ^ y"),
    [TV_FUNCTION_CLIP] = BOTH("LEAST(GREATEST(x, y), z)"),
    [TV_FUNCTION_WHERE] = BOTH("x != 0 ? y : z"),
};

static const char *const TYPE_NAMES[TV_DTYPE_COUNT] = {
    [TV_FLOAT32] = "float", [TV_FLOAT16] = "half", [TV_BOOL] = "uchar",
    [TV_INT8] = "char",     [TV_INT16] = "short",  [TV_INT32] = "int",   [TV_INT64] = "long",
    [TV_UINT8] = "uchar",   [TV_UINT16] = "ushort", [TV_UINT32] = "uint",
};
// clang-format on

static const char *spell(const tv_term *term, tv_dtype computed) {
  return computed == TV_FLOAT32 ? SPELLINGS[term->function].on_floats : SPELLINGS[term->function].on_integers;
}

bool tv_cl_formula_is_supported(const tv_cl_formula *typed) {
  for (int operand = 0; operand <= typed->formula.input_count; operand++) {
    if (TYPE_NAMES[typed->dtypes[operand]] == NULL) {
      return false;
    }
  }
  for (int index = 0; index < typed->formula.term_count; index++) {
    const tv_term *term = &typed->formula.terms[index];
    if (term->function == TV_FUNCTION_ACTIVATION ? typed->computed != TV_FLOAT32
                                                 : !spell(term, typed->computed)) {
      return false;
    }
  }
  return typed->computed == TV_FLOAT32 || typed->computed == TV_INT64;
}

static bool computes_in_half(const tv_cl_device *device, const tv_cl_formula *typed) {
  bool exact = device->info.computes_half && typed->computed == TV_FLOAT32;
  for (int operand = 0; operand <= typed->formula.input_count; operand++) {
    exact &= typed->dtypes[operand] == TV_FLOAT16;
  }
  for (int index = 0; index < typed->formula.term_count; index++) {
    exact &= SPELLINGS[typed->formula.terms[index].function].exact_in_half;
  }
  return exact;
}

static uint32_t bits_of(float number) {
  uint32_t bits = 0;
  memcpy(&bits, &number, sizeof bits);
  return bits;
}

static void write_term(tv_text *text, const tv_term *term, int value, tv_dtype computed) {
  tv_text_append(text, " VALUE v%d; {", value);
  for (int operand = 0; operand < tv_function_arity(term->function); operand++) {
    tv_text_append(text, " const VALUE %c = v%d;", "xyz"[operand], term->operands[operand]);
  }
  tv_text_append(text, " const float alpha = as_float(%#" PRIx32 "u), beta = as_float(%#" PRIx32 "u);",
                 bits_of(term->alpha), bits_of(term->beta));
  if (term->function == TV_FUNCTION_ACTIVATION) {
    tv_text_append(text, " v%d = ACTIVATE_%s(x, alpha, beta); }", value,
                   tv_cl_activation_name(term->activation));
  } else {
    tv_text_append(text, " v%d = %s; }", value, spell(term, computed));
  }
}

static void write_signature(tv_text *text, const tv_cl_formula *typed) {
  const int count = 1 + typed->formula.input_count;
  tv_text_append(text, "#define OPERAND_COUNT %d\n#define PARAMETERS", count);
  for (int operand = 0; operand < count; operand++) {
    tv_text_append(text, "%s OPERAND(%s, p%d)", operand > 0 ? "," : "", TYPE_NAMES[typed->dtypes[operand]],
                   operand);
  }
  tv_text_append(text, "\n#define STARTS");
  for (int operand = 0; operand < count; operand++) {
    tv_text_append(text, " p%d_start,", operand);
  }
}

static void write_body(tv_text *text, const tv_cl_formula *typed) {
  const tv_formula *formula = &typed->formula;
  tv_text_append(text, "\n#define BODY");
  for (int input = 0; input < formula->input_count; input++) {
    tv_text_append(text, " const VALUE v%d = GET%s(%d);", input,
                   typed->dtypes[1 + input] == TV_FLOAT16 ? "_HALF" : "", 1 + input);
  }
  for (int index = 0; index < formula->term_count; index++) {
    write_term(text, &formula->terms[index], formula->input_count + index, typed->computed);
  }
  const tv_dtype result = typed->dtypes[0];
  tv_text_append(text, " PUT%s(v%d);\n", result == TV_FLOAT16 ? "_HALF" : (result == TV_BOOL ? "_BOOL" : ""),
                 formula->input_count + formula->term_count - 1);
}

tv_status tv_cl_formula_build(tv_cl_device *device, const tv_cl_formula *typed,
                              const tv_cl_kernel **out_kernel) {
  tv_text text = {0};
  const bool in_half = computes_in_half(device, typed);
  tv_text_append(&text, "%s#define VALUE %s\n", in_half ? "#define COMPUTES_HALF\n" : "",
                 TYPE_NAMES[in_half ? TV_FLOAT16 : typed->computed]);
  write_signature(&text, typed);
  write_body(&text, typed);
  tv_status status =
      text.failed ? tv_out_of_memory()
                  : tv_cl_build(device, tv_cl_formula_source, TV_FLOAT32, tv_text_get(&text), out_kernel);
  tv_text_free(&text);
  return status;
}
