// CausalConvWithState. Each channel's past and input are joined in scratch memory, where every tap is a run.
#include "base/checked.h"
#include "cpu/kernels/movement.h"
#include "cpu/micro/activation.h"
#include "cpu/micro/token.h"

enum { INPUT, WEIGHTS, BIAS, PAST };
enum { OUTPUT, PRESENT };
// A long row is cut at multiples of this, which are whole vectors.
enum { ROW_UNIT = 256 };

typedef struct causal_plan {
  int64_t dilation;
  int64_t history;
  tv_activation activation;
} causal_plan;

static tv_status resize_causal(tv_resize *resize) {
  causal_plan *plan = resize->plan;
  const int64_t taps = resize->inputs[WEIGHTS]->dims[2];
  plan->dilation = tv_max(tv_node_int(resize->node, "dilation"), 1);
  plan->history = (taps - 1) * plan->dilation;
  if (!tv_node_text_is(resize->node, "activation", "none")) {
    plan->activation = (tv_activation){TV_ACTIVATION_SWISH, 1, 0};
  }
  resize->worker_scratch_bytes = (size_t)(plan->history + resize->inputs[INPUT]->dims[2] + 1) * sizeof(float);
  resize->flops = 2 * (double)tv_tensor_count(resize->inputs[INPUT]) * (double)taps;
  return TV_OK;
}

static void convolve_channels(void *context, int64_t begin, int64_t end, int worker) {
  const tv_call *call = context;
  const causal_plan *plan = call->plan;
  const tv_micro *micro = tv_micro_get();
  const tv_tensor *weights = call->inputs[WEIGHTS];
  const tv_tensor *bias = tv_call_input(call, BIAS);
  const tv_tensor *past = tv_call_input(call, PAST);
  const int64_t length = call->inputs[INPUT]->dims[2];
  const int64_t taps = weights->dims[2];
  float *joined = tv_call_worker_scratch(call, worker);
  float *output = call->outputs[OUTPUT]->data;
  tv_pace pace = {.team = call->team};
  for (int64_t row = begin; row < end && !tv_pace_stops(&pace, 0); row++) {
    const int64_t channel = row % weights->dims[0];
    for (int64_t index = 0; index < plan->history; index++) {
      joined[index] = past != NULL ? ((const float *)past->data)[row * plan->history + index] : 0;
    }
    tv_paced_copy(&pace, joined + plan->history, (const float *)call->inputs[INPUT]->data + row * length,
                  (size_t)length * sizeof(float));
    memcpy((float *)call->outputs[PRESENT]->data + row * plan->history, joined + length,
           (size_t)plan->history * sizeof(float));
    TV_FOR_PIECES (unit, units, tv_divide_up(length, ROW_UNIT), taps * ROW_UNIT, &pace) {
      const int64_t first = unit * ROW_UNIT;
      micro->token->combine(
          (tv_token_matrix){joined + first, taps, tv_min(units * ROW_UNIT, length - first), plan->dilation},
          (const float *)weights->data + channel * taps, 1,
          bias != NULL ? ((const float *)bias->data)[channel] : 0, output + row * length + first);
    }
  }
  TV_FOR_PIECES (first, count, (end - begin) * length, 1, &pace) {
    float *piece = output + begin * length + first;
    micro->activation->apply(&plan->activation, piece, piece, count);
  }
}

static tv_status run_causal(const tv_call *call) {
  const tv_tensor *input = call->inputs[INPUT];
  const int64_t cost = input->dims[2] + ((const causal_plan *)call->plan)->history;
  tv_parallel_range(call->team, input->dims[0] * input->dims[1], cost, convolve_channels, (void *)call);
  return TV_OK;
}

static const tv_kernel kernels[] = {
    {.op = "CausalConvWithState",
     .floats_as = TV_FLOAT32,
     .plan_size = sizeof(causal_plan),
     .resize = resize_causal,
     .run = run_causal},
};

TV_DEFINE_KERNELS(causal_conv, kernels);
