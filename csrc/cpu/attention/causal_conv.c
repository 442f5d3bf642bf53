// CausalConvWithState. A stretch of a channel and the history before it are joined in scratch memory, where
// every tap is a run.
#include "base/checked.h"
#include "cpu/common/convert.h"
#include "cpu/common/movement.h"
#include "cpu/common/real.h"
#include "cpu/common/staging.h"
#include "cpu/micro/activation.h"
#include "cpu/micro/token.h"
#include "cpu/simd/compiler.h"

enum { INPUT, WEIGHTS, BIAS, PAST };
enum { OUTPUT, PRESENT };
// A long row is cut at multiples of this, which are whole vectors.
enum { ROW_UNIT = 256 };
enum { LEAST_STRETCH = 16 * ROW_UNIT };
// So few elements stay in the cache, and the engine converts them faster than short rows can be.
enum { MOST_CONVERTED = 1 << 16 };
// A shorter run is not worth a call.
enum { LEAST_COPIED = 8 };

typedef struct causal_plan {
  int64_t dilation;
  int64_t history;
  int64_t stretch;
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
  plan->stretch = tv_clamp(resize->inputs[INPUT]->dims[2], 1,
                           tv_max(tv_round_up(plan->history, ROW_UNIT), LEAST_STRETCH));
  if (tv_tensor_count(resize->inputs[INPUT]) + tv_tensor_count(resize->outputs[PRESENT]) > MOST_CONVERTED) {
    tv_staging_keep_input(resize, INPUT);
    tv_staging_keep_input(resize, WEIGHTS);
    tv_staging_keep_input(resize, PAST);
    tv_staging_keep_output(resize, OUTPUT);
    tv_staging_keep_output(resize, PRESENT);
  }
  // After the joined inputs come the stretch's results and the channel's weights, if those are of 16 bits.
  resize->worker_scratch_bytes = (size_t)(plan->history + 2 * plan->stretch + taps) * sizeof(float);
  resize->flops = 2 * (double)tv_tensor_count(resize->inputs[INPUT]) * (double)taps;
  return TV_OK;
}

TV_INLINE void convert(tv_pace *pace, int64_t count, tv_dtype from, const void *source, tv_dtype to,
                       void *target) {
  if (from == TV_FLOAT32 && to == TV_FLOAT32 && count < LEAST_COPIED) {
#pragma GCC unroll 8
    for (int64_t index = 0; index < count; index++) {
      ((float *)target)[index] = ((const float *)source)[index];
    }
    return;
  }
  if (from == to) {
    tv_paced_copy(pace, target, source, (size_t)count * sizeof(float));
    return;
  }
  TV_FOR_PIECES (first, length, count, 1, pace) {
    tv_cpu_convert(length, from, tv_real_address(source, from, first), to,
                   tv_real_address(target, to, first));
  }
}

// Without a tensor, gives zeros.
TV_INLINE void read_run(tv_pace *pace, const tv_tensor *tensor, int64_t offset, int64_t count,
                        float *target) {
  if (tensor == NULL) {
    tv_paced_zero(pace, target, (size_t)count * sizeof(float));
  } else {
    convert(pace, count, tensor->dtype, tv_real_address(tensor->data, tensor->dtype, offset), TV_FLOAT32,
            target);
  }
}

TV_INLINE void write_run(tv_pace *pace, const tv_tensor *tensor, int64_t offset, int64_t count,
                         const float *source) {
  convert(pace, count, TV_FLOAT32, source, tensor->dtype,
          tv_real_address(tensor->data, tensor->dtype, offset));
}

static void activate(const causal_plan *plan, float *values, int64_t count, tv_pace *pace) {
  TV_FOR_PIECES (first, length, count, 1, pace) {
    tv_micro_get()->activation->apply(&plan->activation, values + first, values + first, length);
  }
}

static void convolve_channels(void *context, int64_t begin, int64_t end, int worker) {
  const tv_call *call = context;
  const causal_plan *plan = call->plan;
  const tv_micro *micro = tv_micro_get();
  const tv_tensor *weights = call->inputs[WEIGHTS];
  const tv_tensor *bias = tv_call_input(call, BIAS);
  const tv_tensor *output = call->outputs[OUTPUT];
  const bool narrow = output->dtype != TV_FLOAT32;
  const int64_t length = call->inputs[INPUT]->dims[2];
  const int64_t taps = weights->dims[2];
  float *joined = tv_call_worker_scratch(call, worker);
  float *results = joined + plan->history + plan->stretch;
  tv_pace pace = {.team = call->team};
  for (int64_t row = begin; row < end && !tv_pace_stops(&pace, 0); row++) {
    const int64_t channel = row % weights->dims[0];
    float *filter =
        weights->dtype == TV_FLOAT32 ? (float *)weights->data + channel * taps : results + plan->stretch;
    if (weights->dtype != TV_FLOAT32) {
      read_run(&pace, weights, channel * taps, taps, filter);
    }
    read_run(&pace, tv_call_input(call, PAST), row * plan->history, plan->history, joined);
    int64_t count = 0;
    for (int64_t done = 0; done < length && !tv_pace_stops(&pace, 0); done += count) {
      if (done > 0) {
        tv_paced_copy(&pace, joined, joined + count, (size_t)plan->history * sizeof(float));
      }
      count = tv_min(plan->stretch, length - done);
      read_run(&pace, call->inputs[INPUT], row * length + done, count, joined + plan->history);
      float *y = narrow ? results : (float *)output->data + row * length + done;
      TV_FOR_PIECES (unit, units, tv_divide_up(count, ROW_UNIT), taps * ROW_UNIT, &pace) {
        const int64_t first = unit * ROW_UNIT;
        micro->token->combine(
            (tv_token_matrix){joined + first, taps, tv_min(units * ROW_UNIT, count - first), plan->dilation},
            filter, 1, bias != NULL ? ((const float *)bias->data)[channel] : 0, y + first);
      }
      if (narrow) {
        activate(plan, y, count, &pace);
        write_run(&pace, output, row * length + done, count, y);
      }
    }
    write_run(&pace, call->outputs[PRESENT], row * plan->history, plan->history, joined + count);
  }
  if (!narrow) {
    activate(plan, (float *)output->data + begin * length, (end - begin) * length, &pace);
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
