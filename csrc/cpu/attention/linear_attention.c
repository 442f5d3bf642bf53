// LinearAttention, token by token. A task is one head of one batch entry, whose state stays in its cache.
#include "ops/linear_attention.h"

#include <math.h>

#include "base/checked.h"
#include "cpu/common/convert.h"
#include "cpu/common/movement.h"
#include "cpu/common/real.h"
#include "cpu/common/staging.h"
#include "cpu/micro/micro.h"
#include "cpu/micro/token.h"

// Of a token of the smallest head, in simple operations.
#define TOKEN_COST 64

typedef struct linear_plan {
  int64_t length;
  int64_t heads;  // of the state
  int64_t query_heads;
  int64_t key_heads;
  int64_t readers;  // heads of the output for each of the state
  int64_t depth;
  int64_t value_depth;
  float scale;
} linear_plan;

static tv_status resize_linear(tv_resize *resize) {
  linear_plan *plan = resize->plan;
  const tv_tensor *query = resize->inputs[TV_LINEAR_QUERY];
  plan->length = query->dims[1];
  plan->query_heads = tv_node_int(resize->node, "q_num_heads");
  plan->key_heads = tv_node_int(resize->node, "kv_num_heads");
  plan->heads = tv_max(tv_node_int(resize->node, "v_num_heads"), plan->key_heads);
  plan->readers = plan->query_heads / plan->key_heads;
  plan->depth = query->dims[2] / plan->query_heads;
  plan->value_depth = resize->inputs[TV_LINEAR_VALUE]->dims[2] / plan->heads;
  const float scale = tv_node_float(resize->node, "scale");
  plan->scale = scale != 0 ? scale : 1 / sqrtf((float)plan->depth);
  for (int input = 0; input < resize->input_count; input++) {
    tv_staging_keep_input(resize, input);
  }
  tv_staging_keep_output(resize, TV_LINEAR_OUTPUT);
  tv_staging_keep_output(resize, TV_LINEAR_STATES);
  resize->worker_scratch_bytes = (size_t)(3 * plan->depth + 2 * plan->value_depth) * sizeof(float);
  resize->flops = 2 * (double)tv_tensor_count(resize->inputs[TV_LINEAR_VALUE]) * (double)plan->depth *
                  (double)(2 + plan->readers);
  return TV_OK;
}

// One head's part of a token's row, in a tensor with that many heads.
static void *part_of(const tv_tensor *tensor, int64_t token, int64_t heads, int64_t head) {
  return tv_real_address(tensor->data, tensor->dtype,
                         token * tensor->dims[2] + head * (tensor->dims[2] / heads));
}

// That part as float32: where it lies, or else in `room`.
static const float *read_part(const tv_tensor *tensor, int64_t token, int64_t heads, int64_t head,
                              float *room) {
  const void *part = part_of(tensor, token, heads, head);
  if (tensor->dtype == TV_FLOAT32) {
    return part;
  }
  tv_cpu_convert(tensor->dims[2] / heads, tensor->dtype, part, TV_FLOAT32, room);
  return room;
}

static void write_token(const tv_call *call, tv_token_matrix memory, int64_t token, int64_t head,
                        float *scratch) {
  const linear_plan *plan = call->plan;
  const tv_micro_token *micro = tv_micro_get()->token;
  const tv_tensor *gates = tv_call_input(call, TV_LINEAR_DECAY);
  const tv_tensor *betas = tv_call_input(call, TV_LINEAR_BETA);
  float *decay = scratch;
  float *decayed_key = decay + plan->depth;
  float *correction = decayed_key + plan->depth;
  float *key_room = correction + plan->value_depth;
  const float *key = read_part(call->inputs[TV_LINEAR_KEY], token, plan->key_heads,
                               head / (plan->heads / plan->key_heads), key_room);
  const float *value =
      read_part(call->inputs[TV_LINEAR_VALUE], token, plan->heads, head, key_room + plan->depth);
  const float *logarithms =
      gates != NULL && plan->depth > 0 ? read_part(gates, token, plan->heads, head, decay) : decay;
  for (int64_t row = 0; row < plan->depth; row++) {
    if (gates == NULL) {
      decay[row] = 1;
    } else {
      decay[row] = row > 0 && gates->dims[2] == plan->heads ? decay[0] : expf(logarithms[row]);
    }
  }
  if (betas != NULL) {
    const float beta = (float)tv_real_load(part_of(betas, token, plan->heads, head), betas->dtype, 0);
    micro->multiply(key, decay, decayed_key, plan->depth);
    micro->combine(memory, decayed_key, 1, 0, correction);
    for (int64_t column = 0; column < plan->value_depth; column++) {
      correction[column] = beta * (value[column] - correction[column]);
    }
    value = correction;
  }
  micro->remember(memory, decay, key, value);
}

static void run_heads(void *context, int64_t begin, int64_t end, int worker) {
  const tv_call *call = context;
  const linear_plan *plan = call->plan;
  const tv_tensor *states = tv_call_output(call, TV_LINEAR_STATES);
  const tv_tensor *output = call->outputs[TV_LINEAR_OUTPUT];
  float *scratch = tv_call_worker_scratch(call, worker);
  const int64_t size = plan->depth * plan->value_depth;
  const int64_t output_heads = plan->heads * plan->readers;
  tv_pace pace = {.team = call->team};
  for (int64_t task = begin; task < end; task++) {
    const int64_t head = task % plan->heads;
    const int64_t first = task / plan->heads * plan->length;
    const tv_token_matrix memory = {(float *)call->outputs[TV_LINEAR_PRESENT]->data + task * size,
                                    plan->depth, plan->value_depth, plan->value_depth};
    for (int64_t token = first;
         token < first + plan->length && !tv_pace_stops(&pace, TOKEN_COST + size * plan->readers); token++) {
      write_token(call, memory, token, head, scratch);
      for (int64_t reader = head * plan->readers; reader < (head + 1) * plan->readers; reader++) {
        const float *query = read_part(call->inputs[TV_LINEAR_QUERY], token, plan->query_heads,
                                       reader / (output_heads / plan->query_heads), scratch);
        void *target = part_of(output, token, output_heads, reader);
        float *y = output->dtype == TV_FLOAT32 ? target : scratch + plan->depth;
        tv_micro_get()->token->combine(memory, query, plan->scale, 0, y);
        if (y != target) {
          tv_cpu_convert(plan->value_depth, TV_FLOAT32, y, output->dtype, target);
        }
      }
      if (states != NULL && size > 0) {
        tv_cpu_convert(size, TV_FLOAT32, memory.data, states->dtype,
                       tv_real_address(states->data, states->dtype, (token * plan->heads + head) * size));
      }
    }
  }
}

static tv_status run_linear(const tv_call *call) {
  const linear_plan *plan = call->plan;
  const tv_tensor *present = call->outputs[TV_LINEAR_PRESENT];
  if (tv_call_input(call, TV_LINEAR_PAST) != NULL) {
    tv_cpu_copy(call->inputs[TV_LINEAR_PAST], present, call->team);
  } else {
    tv_fill_with(present, NULL, call->team);
  }
  const int64_t cost = tv_min(plan->length, INT32_MAX) * tv_min(plan->depth * plan->value_depth, INT32_MAX);
  tv_parallel_range(call->team, present->dims[0] * plan->heads, cost, run_heads, (void *)call);
  return TV_OK;
}

static const tv_kernel kernels[] = {
    {.op = "LinearAttention",
     .floats_as = TV_FLOAT32,
     .plan_size = sizeof(linear_plan),
     .resize = resize_linear,
     .run = run_linear},
};

TV_DEFINE_KERNELS(linear_attention, kernels);
