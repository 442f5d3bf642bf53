// Elementwise operators and their chains, casts, and two operators that are formulas of views of their
// inputs.
#include "ops/formula.h"

#include "opencl/driver/buffer.h"
#include "opencl/kernels/common.h"
#include "opencl/kernels/formula_source.h"

enum { MAX_OPERANDS = 1 + TV_FORMULA_MAX_INPUTS };

static bool is_cast(const tv_node *node) {
  return tv_op_is(node->op, NULL, "Cast") || tv_op_is(node->op, NULL, "CastLike");
}

static int inputs_read(const tv_node *node) {
  return is_cast(node) ? 1 : tv_formula_input_count(node);
}

static void read_formula(const tv_node *node, tv_cl_formula *typed) {
  int count = 0;
  typed->dtypes[count++] = node->outputs[0]->fact.type.dtype;
  for (int input = 0; input < inputs_read(node); input++) {
    if (node->inputs[input].value != NULL) {
      typed->dtypes[count++] = node->inputs[input].value->fact.type.dtype;
    }
  }
  if (is_cast(node)) {
    typed->formula = (tv_formula){1, 1, {{.function = TV_FUNCTION_COPY}}};
    typed->computed = tv_dtype_is_float(typed->dtypes[1]) ? TV_FLOAT32 : TV_INT64;
  } else {
    tv_formula_of_node(node, &typed->formula);
    typed->computed = tv_formula_dtype(node);
  }
}

static bool supports_formula(const tv_node *node) {
  if (tv_node_output(node, 0) == NULL || !(is_cast(node) || tv_node_is_formula(node))) {
    return false;
  }
  tv_cl_formula typed;
  read_formula(node, &typed);
  return tv_cl_formula_is_supported(&typed);
}

static tv_status prepare_formula(tv_prepare *prepare) {
  tv_cl_formula typed;
  read_formula(prepare->node, &typed);
  return tv_cl_formula_build(tv_cl_device_of(prepare->backend), &typed,
                             &((tv_cl_state *)prepare->state)->kernel);
}

// The output takes the layout of the first input that has its shape.
static tv_status resize_formula(tv_resize *resize) {
  tv_tensor *y = resize->outputs[0];
  for (int input = inputs_read(resize->node) - 1; input >= 0; input--) {
    const tv_tensor *x = resize->inputs[input];
    if (x != NULL && x->device != NULL && tv_tensor_same_shape(x, y)) {
      tv_tensor_set_order(y, tv_tensor_order(x));
      tv_resize_may_overwrite(resize, 0, input);
    }
  }
  return TV_OK;
}

static tv_status launch(const tv_cl_kernel *kernel, const tv_tensor *const *operands, int count) {
  const tv_cl_space space = tv_cl_space_of(operands, count);
  return tv_cl_enqueue_items((tv_cl_launch){.kernel = kernel,
                                            .arguments = &space,
                                            .argument_bytes = sizeof space,
                                            .operands = operands,
                                            .operand_count = count},
                             tv_tensor_count(operands[0]));
}

static tv_status run_formula(const tv_call *call) {
  const tv_tensor *operands[MAX_OPERANDS] = {call->outputs[0]};
  int count = 1;
  for (int input = 0; input < inputs_read(call->node); input++) {
    if (call->inputs[input] != NULL) {
      operands[count++] = call->inputs[input];
    }
  }
  return launch(((const tv_cl_state *)call->state)->kernel, operands, count);
}

static bool supports_integer_division(const tv_node *node) {
  return tv_node_divides_integers(node) && supports_formula(node);
}

// The divisor is on the host, which checks it before the device gets it.
static tv_status run_integer_division(const tv_call *call) {
  const tv_cl_kernel *kernel = ((const tv_cl_state *)call->state)->kernel;
  tv_tensor divisor;
  TV_TRY(tv_check_divisor(call->inputs[1], call->team));
  TV_TRY(tv_cl_upload(kernel->device, call->inputs[1], &divisor));
  tv_status status = launch(kernel, (const tv_tensor *[]){call->outputs[0], call->inputs[0], &divisor}, 3);
  tv_tensor_release(&divisor);
  return status;
}

static uint8_t append(tv_cl_formula *typed, tv_function function, uint8_t x, uint8_t y) {
  return tv_formula_append(&typed->formula, (tv_term){.function = function, .operands = {x, y}});
}

static tv_cl_formula uniform_formula(const tv_node *node, int input_count) {
  tv_cl_formula typed = {.formula = {.input_count = input_count}, .computed = TV_FLOAT32};
  for (int operand = 0; operand <= input_count; operand++) {
    typed.dtypes[operand] = node->outputs[0]->fact.type.dtype;
  }
  return typed;
}

// The statistics of a float16 node stay float32, so each operand has its own dtype.
static bool supports_batch_norm(const tv_node *node) {
  bool usable = tv_node_output(node, 0) != NULL;
  for (int output = 1; output < node->output_count; output++) {
    usable &= node->outputs[output] == NULL;
  }
  for (int input = 0; input < node->input_count; input++) {
    usable &= tv_dtypes_have(TV_CL_FLOATS, tv_node_input(node, input)->fact.type.dtype);
  }
  return usable && tv_node_int(node, "training_mode") == 0 &&
         tv_node_input(node, 0)->fact.type.shape.rank >= 2 &&
         tv_node_input(node, 1)->fact.type.shape.rank == 1;
}

static tv_status prepare_batch_norm(tv_prepare *prepare) {
  enum { X, SCALE, BIAS, MEAN, VARIANCE, INPUT_COUNT };
  tv_cl_formula typed = uniform_formula(prepare->node, INPUT_COUNT);
  for (int input = SCALE; input < INPUT_COUNT; input++) {
    typed.dtypes[1 + input] = tv_node_input(prepare->node, input)->fact.type.dtype;
  }
  const uint8_t epsilon = tv_formula_append(
      &typed.formula,
      (tv_term){.function = TV_FUNCTION_CONSTANT, .alpha = tv_node_float(prepare->node, "epsilon")});
  const uint8_t deviation =
      append(&typed, TV_FUNCTION_SQRT, append(&typed, TV_FUNCTION_ADD, VARIANCE, epsilon), 0);
  const uint8_t standard =
      append(&typed, TV_FUNCTION_DIV, append(&typed, TV_FUNCTION_SUB, X, MEAN), deviation);
  append(&typed, TV_FUNCTION_ADD, append(&typed, TV_FUNCTION_MUL, standard, SCALE), BIAS);
  return tv_cl_formula_build(tv_cl_device_of(prepare->backend), &typed,
                             &((tv_cl_state *)prepare->state)->kernel);
}

static tv_status resize_like_input(tv_resize *resize) {
  if (resize->inputs[0]->rank == resize->outputs[0]->rank) {
    tv_tensor_set_order(resize->outputs[0], tv_tensor_order(resize->inputs[0]));
  }
  return TV_OK;
}

static tv_status run_batch_norm(const tv_call *call) {
  tv_tensor by_channel[TV_FORMULA_MAX_INPUTS];
  const tv_tensor *operands[MAX_OPERANDS] = {call->outputs[0], call->inputs[0]};
  for (int input = 1; input < TV_FORMULA_MAX_INPUTS; input++) {
    tv_tensor *view = &by_channel[input];
    for (*view = *call->inputs[input]; view->rank < call->inputs[0]->rank - 1; view->rank++) {
      view->dims[view->rank] = 1;
    }
    operands[1 + input] = view;
  }
  return launch(((const tv_cl_state *)call->state)->kernel, operands, MAX_OPERANDS);
}

// One program for each half of the last axis: own * cos - other * sin, and then own * cos + other * sin.
typedef struct rotary_state {
  const tv_cl_kernel *halves[2];
} rotary_state;

static tv_status prepare_rotary(tv_prepare *prepare) {
  enum { OWN, COS, SIN, OTHER, INPUT_COUNT };
  rotary_state *state = prepare->state;
  for (int half = 0; half < 2; half++) {
    tv_cl_formula typed = uniform_formula(prepare->node, INPUT_COUNT);
    const uint8_t straight = append(&typed, TV_FUNCTION_MUL, OWN, COS);
    const uint8_t crossed = append(&typed, TV_FUNCTION_MUL, OTHER, SIN);
    append(&typed, half == 0 ? TV_FUNCTION_SUB : TV_FUNCTION_ADD, straight, crossed);
    TV_TRY(tv_cl_formula_build(tv_cl_device_of(prepare->backend), &typed, &state->halves[half]));
  }
  return TV_OK;
}

static tv_tensor half_of(const tv_tensor *tensor, int half) {
  tv_tensor view = *tensor;
  const int last = view.rank - 1;
  view.dims[last] /= 2;
  view.data =
      (char *)view.data + half * view.dims[last] * view.strides[last] * (int64_t)tv_dtype_size(view.dtype);
  return view;
}

static tv_status run_rotary(const tv_call *call) {
  const rotary_state *state = call->state;
  for (int half = 0; half < 2; half++) {
    const tv_tensor views[] = {half_of(call->outputs[0], half), half_of(call->inputs[0], half),
                               half_of(call->inputs[1], half), half_of(call->inputs[2], half),
                               half_of(call->inputs[0], 1 - half)};
    const tv_tensor *operands[] = {&views[0], &views[1], &views[2], &views[3], &views[4]};
    TV_TRY(launch(state->halves[half], operands, TV_COUNT_OF(operands)));
  }
  return TV_OK;
}

#define FORMULA .name = "formula", .strided_inputs = TV_ALL_INPUTS

static const tv_kernel kernels[] = {
    {.op = "BatchNormalization",
     FORMULA,
     .dtypes = TV_CL_FLOATS,
     .supports = supports_batch_norm,
     .state_size = sizeof(tv_cl_state),
     .prepare = prepare_batch_norm,
     .resize = resize_like_input,
     .run = run_batch_norm},
    {.op = "FusedRotary",
     .domain = TV_DOMAIN,
     FORMULA,
     .dtypes = TV_CL_FLOATS,
     .state_size = sizeof(rotary_state),
     .prepare = prepare_rotary,
     .resize = resize_like_input,
     .run = run_rotary},
    {.name = "formula",
     .supports = supports_integer_division,
     .strided_inputs = 1U << 0,
     .host_inputs = 1U << 1,
     .state_size = sizeof(tv_cl_state),
     .prepare = prepare_formula,
     .resize = resize_formula,
     .run = run_integer_division},
    {FORMULA, .supports = supports_formula, .state_size = sizeof(tv_cl_state), .prepare = prepare_formula,
     .resize = resize_formula, .run = run_formula},
};

TV_CL_DEFINE_KERNELS(formula, kernels);
