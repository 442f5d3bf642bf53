// The elementwise operators. Nearly all are formulas, which one kernel computes.
#include <string.h>

#include "cpu/common/family.h"
#include "cpu/elementwise/evaluator.h"
#include "ops/formula.h"

// The output, and then those of the first `count` inputs that are present.
static int list_operands(const tv_tensor *output, const tv_tensor *const *inputs, int count,
                         const tv_tensor **out_operands) {
  int listed = 0;
  out_operands[listed++] = output;
  for (int input = 0; input < count; input++) {
    if (inputs[input]) {
      out_operands[listed++] = inputs[input];
    }
  }
  return listed;
}

static tv_status resize_walk(tv_resize *resize) {
  const tv_tensor *operands[TV_WALK_MAX_OPERANDS];
  tv_resize_elementwise(resize, resize->input_count);
  const tv_tensor *output = resize->outputs[0];
  if (output->rank > 0) {
    tv_resize_allow_gaps(resize, tv_tensor_order(output).axes[output->rank - 1]);
  }
  const int count = list_operands(resize->outputs[0], (const tv_tensor *const *)resize->inputs,
                                  resize->input_count, operands);
  tv_walk_init(resize->plan, operands, count);
  for (int input = 0; resize->aliases[0].mode != TV_PART && input < resize->input_count; input++) {
    tv_resize_may_overwrite(resize, 0, input);
  }
  return TV_OK;
}

static tv_status prepare_formula(tv_prepare *prepare) {
  tv_evaluator *evaluator = prepare->state;
  tv_formula_of_node(prepare->node, &evaluator->formula);
  tv_evaluator_init(evaluator, tv_formula_dtype(prepare->node));
  return TV_OK;
}

static tv_status resize_formula(tv_resize *resize) {
  const tv_formula *formula = &((const tv_evaluator *)resize->state)->formula;
  int operations = 0;
  for (int index = 0; index < formula->term_count; index++) {
    operations += formula->terms[index].function != TV_FUNCTION_CONSTANT;
  }
  resize->flops *= operations;
  return resize_walk(resize);
}

static tv_status run_formula(const tv_call *call) {
  const tv_tensor *operands[TV_WALK_MAX_OPERANDS];
  list_operands(call->outputs[0], call->inputs, call->input_count, operands);
  tv_evaluator_run(call->state, call->plan, operands, call->team);
  return TV_OK;
}

static tv_status run_integer_division(const tv_call *call) {
  TV_TRY(tv_check_divisor(call->inputs[1], call->team));
  return run_formula(call);
}

static tv_status resize_long_fold(tv_resize *resize) {
  tv_resize_elementwise(resize, resize->input_count);
  resize->flops *= resize->input_count;
  return TV_OK;
}

// Min, Max, Sum or Mean of more inputs than a formula has: each pass adds some to the result so far.
static tv_status run_long_fold(const tv_call *call) {
  const tv_function fold = tv_formula_fold(call->node);
  for (int done = 0; done < call->input_count;) {
    const tv_tensor *operands[TV_WALK_MAX_OPERANDS] = {call->outputs[0], call->outputs[0]};
    int count = done > 0 ? 2 : 1;
    while (count < TV_WALK_MAX_OPERANDS && done < call->input_count) {
      operands[count++] = call->inputs[done++];
    }
    tv_evaluator evaluator = {.formula.input_count = count - 1};
    tv_formula *formula = &evaluator.formula;
    uint8_t result = 0;
    for (int input = 1; input < formula->input_count; input++) {
      result = tv_formula_append(formula, (tv_term){.function = fold, .operands = {result, (uint8_t)input}});
    }
    if (done == call->input_count && tv_op_is(call->node->op, NULL, "Mean")) {
      const uint8_t total =
          tv_formula_append(formula, (tv_term){.function = TV_FUNCTION_CONSTANT, .alpha = (float)done});
      tv_formula_append(formula, (tv_term){.function = TV_FUNCTION_DIV, .operands = {result, total}});
    }
    tv_walk walk;
    tv_walk_init(&walk, operands, count);
    tv_evaluator_init(&evaluator, tv_formula_dtype(call->node));
    tv_evaluator_run(&evaluator, &walk, operands, call->team);
  }
  return TV_OK;
}

static void compare_strings(void *pace, int64_t count, void *const *data, const int64_t *strides) {
  for (int64_t i = 0; i < count; i++) {
    const tv_string *a = ((const tv_string *const *)data[1])[i * strides[1]];
    const tv_string *b = ((const tv_string *const *)data[2])[i * strides[2]];
    const size_t length = a ? a->length : 0;
    if (tv_pace_stops(pace, (int64_t)length)) {
      return;
    }
    ((uint8_t *)data[0])[i] =
        length == (b ? b->length : 0) && (length == 0 || memcmp(a->bytes, b->bytes, length) == 0);
  }
}

static void compare_piece(void *context, int64_t begin, int64_t end, int worker) {
  (void)worker;
  const tv_call *call = context;
  void *const data[] = {call->outputs[0]->data, call->inputs[0]->data, call->inputs[1]->data};
  tv_walk_range(call->plan, data, begin, end, compare_strings, &(tv_pace){.team = call->team});
}

static tv_status run_equal_strings(const tv_call *call) {
  enum { COST = 16 };
  tv_parallel_range(call->team, tv_tensor_count(call->outputs[0]), COST, compare_piece, (void *)call);
  return TV_OK;
}

static void select_elements(void *context, int64_t count, void *const *data, const int64_t *strides) {
  const int64_t size = ((const tv_walk *)context)->element_size[0];
  for (int64_t i = 0; i < count; i++) {
    const int chosen = ((const uint8_t *)data[1])[i * strides[1]] ? 2 : 3;
    memmove((char *)data[0] + i * size, (const char *)data[chosen] + i * strides[chosen] * size,
            (size_t)size);
  }
}

// Where, on strings and complex numbers.
static tv_status run_select(const tv_call *call) {
  enum { COST = 8 };
  void *const data[] = {call->outputs[0]->data, call->inputs[0]->data, call->inputs[1]->data,
                        call->inputs[2]->data};
  tv_walk_run(call->plan, data, call->team, COST, select_elements, (void *)call->plan);
  return TV_OK;
}

#define FORMULA_IF(condition, domain_name, op_name, function) \
  {.op = (op_name),                                           \
   .domain = (domain_name),                                   \
   .name = "elementwise",                                     \
   .supports = (condition),                                   \
   .strided_inputs = TV_ALL_INPUTS,                           \
   .state_size = sizeof(tv_evaluator),                        \
   .plan_size = sizeof(tv_walk),                              \
   .prepare = prepare_formula,                                \
   .resize = resize_formula,                                  \
   .run = (function)}
#define FORMULA_IN(domain_name, op_name) FORMULA_IF(tv_node_is_formula, domain_name, op_name, run_formula)
#define FORMULA(op_name) FORMULA_IN(NULL, op_name)
#define INTEGER_DIVISION(op_name) FORMULA_IF(tv_node_divides_integers, NULL, op_name, run_integer_division)
#define LONG_FOLD(op_name) \
  {.op = (op_name), .strided_inputs = TV_ALL_INPUTS, .resize = resize_long_fold, .run = run_long_fold}
#define WALK(op_name, function)     \
  {.op = (op_name),                 \
   .strided_inputs = TV_ALL_INPUTS, \
   .plan_size = sizeof(tv_walk),    \
   .resize = resize_walk,           \
   .run = (function)}

// clang-format off
static const tv_kernel kernels[] = {
    FORMULA_IN(TV_DOMAIN, "FusedElementwise"),
    INTEGER_DIVISION("Div"), INTEGER_DIVISION("Mod"),
    FORMULA("Add"), FORMULA("Sub"), FORMULA("Mul"), FORMULA("Div"), FORMULA("Mod"), FORMULA("Pow"),
    FORMULA("Min"), FORMULA("Max"), FORMULA("Sum"), FORMULA("Mean"), FORMULA("Clip"),
    FORMULA("Neg"), FORMULA("Abs"), FORMULA("Sign"), FORMULA("Floor"), FORMULA("Ceil"), FORMULA("Round"),
    FORMULA("Reciprocal"), FORMULA("Sqrt"), FORMULA("Exp"), FORMULA("Expm1"), FORMULA("Log"), FORMULA("Log1p"),
    FORMULA("Erf"), FORMULA("Sin"), FORMULA("Cos"), FORMULA("Tan"), FORMULA("Asin"), FORMULA("Acos"),
    FORMULA("Atan"), FORMULA("Sinh"), FORMULA("Cosh"), FORMULA("Tanh"), FORMULA("Asinh"), FORMULA("Acosh"),
    FORMULA("Atanh"),
    FORMULA("Relu"), FORMULA("LeakyRelu"), FORMULA("PRelu"), FORMULA("ThresholdedRelu"), FORMULA("Elu"),
    FORMULA("Selu"), FORMULA("Celu"), FORMULA("Sigmoid"), FORMULA("HardSigmoid"), FORMULA("HardSwish"),
    FORMULA("Swish"), FORMULA("Softplus"), FORMULA("Softsign"), FORMULA("Mish"), FORMULA("Gelu"),
    FORMULA("Shrink"), FORMULA("SwiGLU"), FORMULA("GeGLU"),
    FORMULA("Equal"), FORMULA("Less"), FORMULA("Greater"), FORMULA("LessOrEqual"), FORMULA("GreaterOrEqual"),
    FORMULA("IsNaN"), FORMULA("IsInf"), FORMULA("Not"), FORMULA("And"), FORMULA("Or"), FORMULA("Xor"),
    FORMULA("Where"),
    FORMULA("BitwiseNot"), FORMULA("BitwiseAnd"), FORMULA("BitwiseOr"), FORMULA("BitwiseXor"),
    FORMULA("BitShift"),
    LONG_FOLD("Min"), LONG_FOLD("Max"), LONG_FOLD("Sum"), LONG_FOLD("Mean"),
    WALK("Equal", run_equal_strings), WALK("Where", run_select),
};
// clang-format on

TV_DEFINE_KERNELS(elementwise, kernels);
