// LSTM with its default activations, over sequences of one length.
#include "opencl/kernels/common.h"

// Three vectors of this many floats fit the least local memory that OpenCL allows.
#define MAX_HIDDEN 1024
#define WANTED_GROUP_SIZE 128

enum { X, W, R, BIAS, LENGTHS, FIRST_H, FIRST_C, PEEPHOLES };

static bool supports_lstm(const tv_node *node) {
  const int64_t hidden = tv_node_int(node, "hidden_size");
  return hidden > 0 && hidden <= MAX_HIDDEN && tv_node_input(node, LENGTHS) == NULL &&
         tv_node_input(node, PEEPHOLES) == NULL && tv_node_attribute(node, "activations") == NULL &&
         tv_node_attribute(node, "clip") == NULL && tv_node_int(node, "input_forget") == 0 &&
         tv_node_int(node, "layout") == 0;
}

static tv_order weight_order(const tv_node *node, int input) {
  (void)node;
  return input == W || input == R ? (tv_order){{0, 2, 1}} : tv_order_row_major();
}

static tv_status prepare_lstm(tv_prepare *prepare) {
  return tv_cl_prepare(prepare, tv_cl_lstm_source, tv_phrase_format("#define HIDDEN %d\n", MAX_HIDDEN).text);
}

static void order_operands(tv_resize *resize) {
  for (int input = 0; input < resize->input_count; input++) {
    if (tv_node_input(resize->node, input) != NULL) {
      tv_tensor_set_order(resize->inputs[input], weight_order(resize->node, input));
    }
  }
}

static tv_status resize_lstm(tv_resize *resize) {
  order_operands(resize);
  const int64_t *x = resize->inputs[X]->dims;
  const int64_t *r = resize->inputs[R]->dims;
  *(tv_cl_lstm_arguments *)resize->plan =
      (tv_cl_lstm_arguments){.steps = (int)x[0],
                             .batch = (int)x[1],
                             .inputs = (int)x[2],
                             .hidden = (int)r[2],
                             .directions = (int)r[0],
                             .reverse = !tv_node_text_is(resize->node, "direction", "forward")};
  resize->flops = 2.0 * (double)(x[0] * x[1]) * (double)(r[0] * r[1]) * (double)(x[2] + r[2]);
  return TV_OK;
}

static tv_status run_lstm(const tv_call *call) {
  const tv_cl_lstm_arguments *lstm = call->plan;
  const tv_cl_kernel *kernel = ((const tv_cl_state *)call->state)->kernel;
  const tv_tensor *operands[] = {tv_call_output(call, 0),
                                 tv_call_output(call, 1),
                                 tv_call_output(call, 2),
                                 call->inputs[X],
                                 call->inputs[W],
                                 call->inputs[R],
                                 tv_call_input(call, BIAS),
                                 tv_call_input(call, FIRST_H),
                                 tv_call_input(call, FIRST_C)};
  return tv_cl_enqueue(&(tv_cl_launch){.kernel = kernel,
                                       .arguments = lstm,
                                       .argument_bytes = sizeof *lstm,
                                       .operands = operands,
                                       .operand_count = TV_COUNT_OF(operands),
                                       .groups = (int64_t)lstm->directions * lstm->batch,
                                       .group_size = tv_cl_group_size(kernel, WANTED_GROUP_SIZE)});
}

static const tv_kernel kernels[] = {
    {.op = "LSTM",
     .name = "lstm",
     .dtypes = TV_CL_FLOATS,
     .supports = supports_lstm,
     .strided_inputs = TV_ALL_INPUTS,
     .constant_order = weight_order,
     .state_size = sizeof(tv_cl_state),
     .plan_size = sizeof(tv_cl_lstm_arguments),
     .prepare = prepare_lstm,
     .resize = resize_lstm,
     .run = run_lstm},
};

TV_CL_DEFINE_KERNELS(lstm, kernels);
