// Attention and FusedAttention, on attend.h.
#include "ops/attention.h"

#include <math.h>

#include "base/checked.h"
#include "cpu/attention/attend.h"
#include "cpu/common/movement.h"
#include "cpu/common/scratch.h"
#include "cpu/matmul/batched.h"
#include "graph/precision.h"

static void attend(const tv_call *call, const tv_attention *attention) {
  (attention->is_plain ? tv_attend_plain : tv_attend)(call, attention);
}

static bool is_plain(const tv_node *node) {
  return tv_node_input(node, TV_ATTENTION_QUERY)->fact.type.dtype == TV_FLOAT64 ||
         tv_node_input(node, TV_ATTENTION_VALUE)->fact.type.dtype == TV_FLOAT64 ||
         tv_node_output(node, TV_ATTENTION_SCORES) != NULL;
}

static tv_status resize_fused(tv_resize *resize) {
  tv_attention *plan = resize->plan;
  const tv_node *node = resize->node;
  plan->options =
      (tv_attention_options){tv_node_float(node, "scale"), tv_node_float(node, "softcap"), TV_NO_WINDOW,
                             TV_NO_WINDOW, .guard = (tv_attention_guard)tv_node_int(node, "guard")};
  plan->extent.count = TV_MAX_ELEMENTS;
  plan->mask_count = resize->input_count - TV_ATTENTION_MASK;
  plan->may_pair = true;
  plan->may_round = tv_node_is_int8(node);
  for (int input = TV_ATTENTION_QUERY; input <= TV_ATTENTION_VALUE; input++) {
    tv_resize_ask_dense_rows(resize, input);
  }
  for (int index = 0; index < plan->mask_count; index++) {
    plan->masks[index].kind = (tv_mask_kind)tv_node_ints(node, "mask_kinds").items[index];
    plan->masks[index].fill = tv_node_floats(node, "mask_fills").items[index];
    tv_resize_accept_mask(resize, TV_ATTENTION_MASK + index, false);
  }
  tv_resize_interleave_heads(resize);
  plan->scratch_offset = tv_attend_resize(resize, &(tv_attention){.query = resize->inputs[TV_ATTENTION_QUERY],
                                                                  .key = resize->inputs[TV_ATTENTION_KEY],
                                                                  .value = resize->inputs[TV_ATTENTION_VALUE],
                                                                  .output = resize->outputs[TV_ATTENTION_Y],
                                                                  .may_pair = true,
                                                                  .may_round = plan->may_round});
  return TV_OK;
}

static tv_status run_fused(const tv_call *call) {
  tv_attention attention = *(const tv_attention *)call->plan;
  attention.query = call->inputs[TV_ATTENTION_QUERY];
  attention.key = call->inputs[TV_ATTENTION_KEY];
  attention.value = call->inputs[TV_ATTENTION_VALUE];
  attention.output = call->outputs[TV_ATTENTION_Y];
  for (int index = 0; index < attention.mask_count; index++) {
    attention.masks[index].tensor = call->inputs[TV_ATTENTION_MASK + index];
  }
  attend(call, &attention);
  return TV_OK;
}

// The keys, or the values, of the past followed by the new ones.
typedef struct cache_plan {
  int fresh;  // inputs
  int past;
  int present;  // an output
  // Where there is a past but no such output, the two are joined in the step's scratch memory.
  tv_tensor joined;
  size_t scratch_offset;
} cache_plan;

typedef struct attention_plan {
  tv_attention_options options;
  int64_t query_heads;
  int64_t key_heads;
  tv_score_stage score_stage;
  bool may_round;
  bool is_plain;
  cache_plan keys;
  cache_plan values;
  size_t scratch_offset;
} attention_plan;

static tv_status plan_cache(tv_resize *resize, int64_t heads, cache_plan *cache) {
  tv_resize_ask_dense_rows(resize, cache->fresh);
  const tv_tensor *past = cache->past < resize->input_count ? resize->inputs[cache->past] : NULL;
  tv_tensor shape = tv_heads_view(resize->inputs[cache->fresh], heads);
  shape.dims[2] += past != NULL ? past->dims[2] : 0;
  TV_TRY(tv_tensor_init(&cache->joined, shape.dtype, shape.rank, shape.dims));
  if (past != NULL && tv_node_output(resize->node, cache->present) != NULL) {
    tv_resize_may_extend(resize, cache->present, cache->past);
  } else if (past != NULL) {
    cache->scratch_offset = tv_scratch_reserve(resize, tv_tensor_bytes(&cache->joined));
  }
  return TV_OK;
}

static tv_tensor join_cache(const tv_call *call, int64_t heads, const cache_plan *cache) {
  const tv_tensor fresh = tv_heads_view(call->inputs[cache->fresh], heads);
  const tv_tensor *past = tv_call_input(call, cache->past);
  const tv_tensor *present = tv_call_output(call, cache->present);
  if (past == NULL && present == NULL) {
    return fresh;
  }
  tv_tensor joined = present != NULL ? *present : cache->joined;
  if (present == NULL) {
    joined.data = (char *)call->scratch + cache->scratch_offset;
  }
  if (past != NULL) {
    tv_cache_carry(past, &joined, call->team);
  }
  const tv_tensor tail = tv_narrowed(&joined, 2, joined.dims[2] - fresh.dims[2], fresh.dims[2]);
  tv_tensor_copy(&fresh, &tail, call->team);
  return joined;
}

static tv_status resize_attention(tv_resize *resize) {
  const tv_node *node = resize->node;
  attention_plan *plan = resize->plan;
  plan->query_heads = tv_node_int(node, "q_num_heads");
  plan->key_heads = tv_node_int(node, "kv_num_heads");
  plan->may_round = tv_node_is_int8(node);
  plan->is_plain = is_plain(node);
  plan->score_stage = (tv_score_stage)tv_node_int(node, "qk_matmul_output_mode");
  tv_resize_ask_dense_rows(resize, TV_ATTENTION_QUERY);
  const tv_tensor query = tv_heads_view(resize->inputs[TV_ATTENTION_QUERY], plan->query_heads);
  plan->options = tv_attention_read_options(node, query.dims[3]);
  plan->options.right_window = tv_node_int(node, "is_causal") != 0 ? 0 : plan->options.right_window;
  plan->options.hides_by_adding = true;
  if (tv_node_input(node, TV_ATTENTION_MASK) != NULL) {
    tv_resize_accept_mask(resize, TV_ATTENTION_MASK, plan->is_plain);
  }
  if (tv_node_input(node, TV_ATTENTION_LENGTHS) != NULL) {
    resize->scratch_bytes = (size_t)query.dims[0] * sizeof(tv_key_extent);
  }
  plan->keys = (cache_plan){
      .fresh = TV_ATTENTION_KEY, .past = TV_ATTENTION_PAST_KEY, .present = TV_ATTENTION_PRESENT_KEY};
  plan->values = (cache_plan){
      .fresh = TV_ATTENTION_VALUE, .past = TV_ATTENTION_PAST_VALUE, .present = TV_ATTENTION_PRESENT_VALUE};
  TV_TRY(plan_cache(resize, plan->key_heads, &plan->keys));
  TV_TRY(plan_cache(resize, plan->key_heads, &plan->values));
  tv_resize_interleave_heads(resize);
  const tv_tensor output = tv_heads_view(resize->outputs[TV_ATTENTION_Y], plan->query_heads);
  plan->scratch_offset = tv_attend_resize(resize, &(tv_attention){.query = &query,
                                                                  .key = &plan->keys.joined,
                                                                  .value = &plan->values.joined,
                                                                  .output = &output,
                                                                  .may_round = plan->may_round,
                                                                  .is_plain = plan->is_plain});
  return TV_OK;
}

static tv_status run_attention(const tv_call *call) {
  const attention_plan *plan = call->plan;
  const tv_tensor query = tv_heads_view(call->inputs[TV_ATTENTION_QUERY], plan->query_heads);
  const tv_tensor key = join_cache(call, plan->key_heads, &plan->keys);
  const tv_tensor value = join_cache(call, plan->key_heads, &plan->values);
  const tv_tensor output = tv_heads_view(call->outputs[TV_ATTENTION_Y], plan->query_heads);
  const tv_tensor *mask = tv_call_input(call, TV_ATTENTION_MASK);
  const tv_tensor *past = tv_call_input(call, TV_ATTENTION_PAST_KEY);
  const tv_tensor *lengths = tv_call_input(call, TV_ATTENTION_LENGTHS);
  tv_attention attention = {
      .query = &query,
      .key = &key,
      .value = &value,
      .output = &output,
      .options = plan->options,
      .mask_count = mask != NULL,
      .masks = {{mask, mask != NULL && mask->dtype == TV_BOOL ? TV_MASK_KEEP : TV_MASK_ADD, -INFINITY}},
      .extent = {past != NULL ? past->dims[2] : 0, mask != NULL ? tv_size_from_end(mask, 1) : key.dims[2]},
      .extents = lengths != NULL ? call->scratch : NULL,
      .scores = tv_call_output(call, TV_ATTENTION_SCORES),
      .score_stage = plan->score_stage,
      .may_round = plan->may_round,
      .is_plain = plan->is_plain,
      .scratch_offset = plan->scratch_offset,
  };
  for (int64_t batch = 0; lengths != NULL && batch < query.dims[0]; batch++) {
    const int64_t length = tv_clamp(tv_tensor_get_int(lengths, batch), 0, TV_MAX_ELEMENTS);
    ((tv_key_extent *)call->scratch)[batch] =
        (tv_key_extent){length - query.dims[2], tv_min(length, attention.extent.count)};
  }
  attend(call, &attention);
  return TV_OK;
}

#define FUSED                                                                              \
  .domain = TV_DOMAIN, .strided_inputs = TV_ALL_INPUTS, .plan_size = sizeof(tv_attention), \
  .resize = resize_fused, .run = run_fused

static const tv_kernel kernels[] = {
    {.op = "Attention",
     .strided_inputs = TV_ALL_INPUTS,
     .plan_size = sizeof(attention_plan),
     .resize = resize_attention,
     .run = run_attention},
    {.op = "FusedAttention", FUSED, .dtypes = TV_FLOATS_TO_32},
    {.op = "WideningAttention", FUSED},
};

TV_DEFINE_KERNELS(attention, kernels);
