#include "ops/formula.h"

#include <stdatomic.h>
#include <stdlib.h>
#include <string.h>

#include "base/checked.h"
#include "base/memory.h"
#include "tensor/walk.h"

typedef struct lowering {
  tv_formula *formula;
  const tv_node *node;
  const uint8_t *operands;
} lowering;

typedef struct rule {
  const char *op;
  tv_term term;
  const char *alpha;  // The attributes that replace the term's parameters.
  const char *beta;
  // Gets the term with its parameters and first operands. By default that term is appended as it is.
  uint8_t (*lower)(const lowering *work, tv_term term);
} rule;

static uint8_t append_binary(tv_formula *formula, tv_function function, uint8_t x, uint8_t y) {
  return tv_formula_append(formula, (tv_term){.function = function, .operands = {x, y}});
}

static uint8_t append_constant(tv_formula *formula, float number) {
  return tv_formula_append(formula, (tv_term){.function = TV_FUNCTION_CONSTANT, .alpha = number});
}

static uint8_t lower_swapped(const lowering *work, tv_term term) {
  return append_binary(work->formula, term.function, term.operands[1], term.operands[0]);
}

static uint8_t lower_fold(const lowering *work, tv_term term) {
  uint8_t result = work->operands[0];
  for (int input = 1; input < work->node->input_count; input++) {
    result = append_binary(work->formula, term.function, result, work->operands[input]);
  }
  return result;
}

static uint8_t lower_mean(const lowering *work, tv_term term) {
  const uint8_t sum = lower_fold(work, term);
  const uint8_t count = append_constant(work->formula, (float)work->node->input_count);
  return append_binary(work->formula, TV_FUNCTION_DIV, sum, count);
}

static uint8_t lower_mod(const lowering *work, tv_term term) {
  term.function = tv_node_int(work->node, "fmod") ? TV_FUNCTION_FMOD : TV_FUNCTION_MOD;
  return tv_formula_append(work->formula, term);
}

static uint8_t lower_shift(const lowering *work, tv_term term) {
  const bool left = tv_node_text_is(work->node, "direction", "LEFT");
  term.function = left ? TV_FUNCTION_SHIFT_LEFT : TV_FUNCTION_SHIFT_RIGHT;
  return tv_formula_append(work->formula, term);
}

static uint8_t lower_clip(const lowering *work, tv_term term) {
  if (tv_node_attribute(work->node, "min")) {
    term.alpha = tv_node_float(work->node, "min");
    term.beta = tv_node_float(work->node, "max");
    return tv_formula_append(work->formula, term);
  }
  const bool has_low = tv_node_input(work->node, 1) != NULL;
  const bool has_high = tv_node_input(work->node, 2) != NULL;
  if (has_low && has_high) {
    term.function = TV_FUNCTION_CLIP;
    return tv_formula_append(work->formula, term);
  }
  if (has_low) {
    return append_binary(work->formula, TV_FUNCTION_MAX, term.operands[0], term.operands[1]);
  }
  return has_high ? append_binary(work->formula, TV_FUNCTION_MIN, term.operands[0], term.operands[2])
                  : term.operands[0];
}

// An activation that may have a tanh form, and a second input that it gates.
static uint8_t lower_gate(const lowering *work, tv_term term) {
  if (tv_node_text_is(work->node, "approximate", "tanh")) {
    term.activation = TV_ACTIVATION_GELU_TANH;
  }
  const uint8_t gate = tv_formula_append(work->formula, term);
  return work->node->input_count > 1 ? append_binary(work->formula, TV_FUNCTION_MUL, gate, term.operands[1])
                                     : gate;
}

static uint8_t lower_is_inf(const lowering *work, tv_term term) {
  term.alpha = (float)(tv_node_int(work->node, "detect_negative") != 0);
  term.beta = (float)(tv_node_int(work->node, "detect_positive") != 0);
  return tv_formula_append(work->formula, term);
}

static uint8_t lower_cast(const lowering *work, tv_term term) {
  const bool to_bool = work->node->outputs[0]->fact.type.dtype == TV_BOOL;
  return to_bool ? tv_formula_append(work->formula, term) : term.operands[0];
}

// clang-format off
#define PLAIN(name) .term = {.function = TV_FUNCTION_##name}
#define ACTIVATION(name, ...) \
  .term = {.function = TV_FUNCTION_ACTIVATION, .activation = TV_ACTIVATION_##name, __VA_ARGS__}
// clang-format on

// Sorted by name.
static const rule rules[] = {
    {"Abs", PLAIN(ABS)},
    {"Acos", PLAIN(ACOS)},
    {"Acosh", PLAIN(ACOSH)},
    {"Add", PLAIN(ADD)},
    {"And", PLAIN(MUL)},
    {"Asin", PLAIN(ASIN)},
    {"Asinh", PLAIN(ASINH)},
    {"Atan", PLAIN(ATAN)},
    {"Atanh", PLAIN(ATANH)},
    {"BitShift", .lower = lower_shift},
    {"BitwiseAnd", PLAIN(BITWISE_AND)},
    {"BitwiseNot", PLAIN(BITWISE_NOT)},
    {"BitwiseOr", PLAIN(BITWISE_OR)},
    {"BitwiseXor", PLAIN(BITWISE_XOR)},
    {"Cast", PLAIN(IS_NONZERO), .lower = lower_cast},
    {"CastLike", PLAIN(IS_NONZERO), .lower = lower_cast},
    {"Ceil", PLAIN(CEIL)},
    {"Celu", PLAIN(CELU), .alpha = "alpha"},
    {"Clip", ACTIVATION(CLIP, ), .lower = lower_clip},
    {"Cos", PLAIN(COS)},
    {"Cosh", PLAIN(COSH)},
    {"Div", PLAIN(DIV)},
    {"Elu", .term = {.function = TV_FUNCTION_SELU, .beta = 1}, .alpha = "alpha"},
    {"Equal", PLAIN(EQUAL)},
    {"Erf", PLAIN(ERF)},
    {"Exp", PLAIN(EXP)},
    {"Expm1", PLAIN(EXPM1)},
    {"Floor", PLAIN(FLOOR)},
    {"GeGLU", ACTIVATION(GELU_ERF, ), .lower = lower_gate},
    {"Gelu", ACTIVATION(GELU_ERF, ), .lower = lower_gate},
    {"Greater", PLAIN(LESS), .lower = lower_swapped},
    {"GreaterOrEqual", PLAIN(LESS_OR_EQUAL), .lower = lower_swapped},
    {"HardSigmoid", ACTIVATION(HARD_SIGMOID, ), .alpha = "alpha", .beta = "beta"},
    {"HardSwish", ACTIVATION(HARD_SWISH, .alpha = 1.0F / 6, .beta = 0.5F)},
    {"IsInf", PLAIN(IS_INF), .lower = lower_is_inf},
    {"IsNaN", PLAIN(IS_NAN)},
    {"LeakyRelu", ACTIVATION(LEAKY_RELU, ), .alpha = "alpha"},
    {"Less", PLAIN(LESS)},
    {"LessOrEqual", PLAIN(LESS_OR_EQUAL)},
    {"Log", PLAIN(LOG)},
    {"Log1p", PLAIN(LOG1P)},
    {"Max", PLAIN(MAX), .lower = lower_fold},
    {"Mean", PLAIN(ADD), .lower = lower_mean},
    {"Min", PLAIN(MIN), .lower = lower_fold},
    {"Mish", PLAIN(MISH)},
    {"Mod", .lower = lower_mod},
    {"Mul", PLAIN(MUL)},
    {"Neg", PLAIN(NEG)},
    {"Not", PLAIN(NOT)},
    {"Or", PLAIN(MAX)},
    {"PRelu", PLAIN(PRELU)},
    {"Pow", PLAIN(POW)},
    {"Reciprocal", PLAIN(RECIPROCAL)},
    {"Relu", ACTIVATION(RELU, )},
    {"Round", PLAIN(ROUND)},
    {"Selu", PLAIN(SELU), .alpha = "alpha", .beta = "gamma"},
    {"Shrink", PLAIN(SHRINK), .alpha = "lambd", .beta = "bias"},
    {"Sigmoid", ACTIVATION(SIGMOID, )},
    {"Sign", PLAIN(SIGN)},
    {"Sin", PLAIN(SIN)},
    {"Sinh", PLAIN(SINH)},
    {"Softplus", PLAIN(SOFTPLUS)},
    {"Softsign", PLAIN(SOFTSIGN)},
    {"Sqrt", PLAIN(SQRT)},
    {"Sub", PLAIN(SUB)},
    {"Sum", PLAIN(ADD), .lower = lower_fold},
    {"SwiGLU", ACTIVATION(SWISH, ), .alpha = "alpha", .lower = lower_gate},
    {"Swish", ACTIVATION(SWISH, ), .alpha = "alpha"},
    {"Tan", PLAIN(TAN)},
    {"Tanh", ACTIVATION(TANH, )},
    {"ThresholdedRelu", PLAIN(THRESHOLDED_RELU), .alpha = "alpha"},
    {"Where", PLAIN(WHERE)},
    {"Xor", PLAIN(NOT_EQUAL)},
};

static int compare_rule(const void *name, const void *entry) {
  return strcmp(name, ((const rule *)entry)->op);
}

static const rule *find_rule(const tv_node *node) {
  if (node->op->domain != NULL && node->op->domain[0] != '\0') {
    return NULL;
  }
  return bsearch(node->op->name, rules, TV_COUNT_OF(rules), sizeof(rule), compare_rule);
}

static bool is_fused(const tv_node *node) {
  return tv_op_is(node->op, TV_DOMAIN, "FusedElementwise");
}

static tv_dtype input_dtype(const tv_node *node, int input) {
  return node->inputs[input].value->fact.type.dtype;
}

int tv_formula_input_count(const tv_node *node) {
  return tv_op_is(node->op, NULL, "CastLike") ? 1 : node->input_count;
}

bool tv_node_is_formula(const tv_node *node) {
  const rule *found = find_rule(node);
  if (!found || !(node->op->flags & TV_OP_ELEMENTWISE) || !tv_node_output(node, 0)) {
    return is_fused(node);
  }
  const tv_dtypes dtypes = TV_ONLY(input_dtype(node, 0)) | TV_ONLY(node->outputs[0]->fact.type.dtype);
  if (found->lower == lower_cast) {
    return (dtypes & ~TV_FORMULA_FLOAT32_DTYPES) == 0;
  }
  return node->input_count <= TV_FORMULA_MAX_INPUTS && (dtypes & (TV_COMPLEXES | TV_ONLY(TV_STRING))) == 0;
}

bool tv_formula_constant(const tv_value *value, float *out_number) {
  const tv_constant *constant = tv_value_constant(value);
  if (!constant || !constant->tensor.data || tv_tensor_count(&constant->tensor) != 1 ||
      !tv_dtypes_have(TV_NUMBERS | TV_ONLY(TV_BOOL), constant->tensor.dtype)) {
    return false;
  }
  const double number = tv_tensor_get_float(&constant->tensor, 0);
  *out_number = (float)number;
  // A large integer may already have lost bits as a double.
  return *out_number == number && (!tv_dtype_is_integer(constant->tensor.dtype) || fabs(number) < 0x1p53);
}

tv_dtype tv_formula_dtype(const tv_node *node) {
  if (is_fused(node)) {
    return TV_FLOAT32;
  }
  const tv_dtype dtype = input_dtype(node, tv_op_is(node->op, NULL, "Where") ? 1 : 0);
  const tv_function function = find_rule(node)->term.function;
  const tv_dtype exponent = function == TV_FUNCTION_POW ? input_dtype(node, 1) : dtype;
  if (tv_dtype_is_integer(dtype)) {
    if (function == TV_FUNCTION_SHRINK || function == TV_FUNCTION_ERF || tv_dtype_is_float(exponent)) {
      return TV_FLOAT64;
    }
    return dtype == TV_UINT64 ? TV_UINT64 : TV_INT64;
  }
  float number = 0;
  const bool exact = exponent == dtype || tv_dtypes_have(TV_FLOATS_TO_32, exponent) ||
                     tv_formula_constant(node->inputs[1].value, &number);
  return dtype != TV_FLOAT64 && exact ? TV_FLOAT32 : TV_FLOAT64;
}

bool tv_node_divides_integers(const tv_node *node) {
  return (tv_op_is(node->op, NULL, "Div") || tv_op_is(node->op, NULL, "Mod")) &&
         tv_dtype_is_integer(input_dtype(node, 0));
}

typedef struct zero_search {
  tv_dtype dtype;
  atomic_bool found;
} zero_search;

static void look_for_zero(void *context, int64_t count, void *const *data, const int64_t *strides) {
  enum { PIECE = 1024 };
  zero_search *search = context;
  const int64_t step = strides[0] * (int64_t)tv_dtype_size(search->dtype);
  for (int64_t first = 0; first < count; first += PIECE) {
    uint8_t truths[PIECE];
    const int64_t length = tv_min(PIECE, count - first);
    tv_dtype_convert(length, search->dtype, (const char *)data[0] + first * step, strides[0], TV_BOOL, truths,
                     1);
    if (memchr(truths, 0, (size_t)length) != NULL) {
      atomic_store(&search->found, true);
    }
  }
}

tv_status tv_check_divisor(const tv_tensor *divisor, tv_team *team) {
  zero_search search = {divisor->dtype, false};
  tv_walk walk;
  tv_walk_init(&walk, &divisor, 1);
  tv_walk_run(&walk, &divisor->data, team, 1, look_for_zero, &search);
  return atomic_load(&search.found) ? tv_fail(TV_RUN_ERROR, "integer division by zero") : TV_OK;
}

tv_function tv_formula_fold(const tv_node *node) {
  return find_rule(node)->term.function;
}

uint8_t tv_formula_append_node(tv_formula *formula, const tv_node *node, const uint8_t *operands) {
  const rule *found = find_rule(node);
  tv_term term = found->term;
  for (int input = 0; input < tv_formula_input_count(node) && input < TV_TERM_MAX_OPERANDS; input++) {
    term.operands[input] = operands[input];
  }
  term.alpha = found->alpha ? tv_node_float(node, found->alpha) : term.alpha;
  term.beta = found->beta ? tv_node_float(node, found->beta) : term.beta;
  return found->lower ? found->lower(&(lowering){formula, node, operands}, term)
                      : tv_formula_append(formula, term);
}

enum { TERM_INTS = TV_STORED_TERM_INTS, TERM_FLOATS = TV_STORED_TERM_FLOATS };

void tv_formula_store(const tv_formula *formula, tv_stored_formula *storage, tv_attribute *out_terms,
                      tv_attribute *out_parameters) {
  const int64_t count = formula->term_count;
  for (int64_t index = 0; index < count; index++) {
    const tv_term *term = &formula->terms[index];
    const int64_t row[] = {term->function, term->activation, term->operands[0], term->operands[1],
                           term->operands[2]};
    memcpy(storage->terms + index * TERM_INTS, row, sizeof row);
    storage->parameters[index * TERM_FLOATS] = term->alpha;
    storage->parameters[index * TERM_FLOATS + 1] = term->beta;
  }
  *out_terms = (tv_attribute){"terms", TV_ATTRIBUTE_INTS, count * TERM_INTS, .integers = storage->terms};
  *out_parameters =
      (tv_attribute){"parameters", TV_ATTRIBUTE_FLOATS, count * TERM_FLOATS, .numbers = storage->parameters};
}

tv_status tv_formula_read(const tv_node *node, const char *terms, const char *parameters, int input_count,
                          tv_formula *out_formula) {
  const tv_ints ints = tv_node_ints(node, terms);
  const float *floats = tv_node_floats(node, parameters).items;
  const int64_t count = ints.count / TERM_INTS;
  bool valid = count > 0 && count <= TV_FORMULA_MAX_TERMS && input_count <= TV_FORMULA_MAX_INPUTS &&
               tv_node_floats(node, parameters).count == count * TERM_FLOATS;
  for (int64_t index = 0; valid && index < count * TERM_INTS; index++) {
    const int64_t values = input_count + index / TERM_INTS;
    const int64_t limits[TERM_INTS] = {TV_FUNCTION_COUNT, TV_ACTIVATION_COUNT, values, values, values};
    valid = ints.items[index] >= 0 && ints.items[index] < limits[index % TERM_INTS];
  }
  for (int64_t index = 0; valid && index < count; index++) {
    const int64_t function = ints.items[index * TERM_INTS];
    const float zero_point = floats[index * TERM_FLOATS + 1];
    valid = function < TV_FUNCTION_QUANTIZE_UINT8 || function > TV_FUNCTION_DEQUANTIZE ||
            (zero_point >= INT8_MIN && zero_point <= UINT8_MAX);
  }
  if (!valid || ints.items[(count - 1) * TERM_INTS] == TV_FUNCTION_CONSTANT) {
    return tv_fail(TV_MODEL_ERROR, "its attributes spell no formula");
  }
  out_formula->input_count = input_count;
  out_formula->term_count = 0;
  for (int64_t index = 0; index < count; index++) {
    const int64_t *row = ints.items + index * TERM_INTS;
    tv_formula_append(out_formula, (tv_term){(tv_function)row[0],
                                             (tv_activation_kind)row[1],
                                             {(uint8_t)row[2], (uint8_t)row[3], (uint8_t)row[4]},
                                             floats[index * TERM_FLOATS],
                                             floats[index * TERM_FLOATS + 1]});
  }
  return TV_OK;
}

void tv_formula_of_node(const tv_node *node, tv_formula *out_formula) {
  uint8_t operands[TV_FORMULA_MAX_INPUTS] = {0};
  out_formula->input_count = 0;
  out_formula->term_count = 0;
  for (int input = 0; input < tv_formula_input_count(node); input++) {
    if (node->inputs[input].value) {
      operands[input] = (uint8_t)out_formula->input_count++;
    }
  }
  if (is_fused(node)) {
    // Inference has accepted it.
    tv_status_free(tv_formula_read(node, "terms", "parameters", node->input_count, out_formula));
    return;
  }
  const uint8_t result = tv_formula_append_node(out_formula, node, operands);
  if (out_formula->term_count == 0) {
    tv_formula_append(out_formula, (tv_term){.function = TV_FUNCTION_COPY, .operands = {result}});
  }
}
