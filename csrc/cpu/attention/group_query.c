// GroupQueryAttention: writes each batch entry's new keys and values into its cache, and attends to that.
#include "ops/group_query.h"

#include <inttypes.h>
#include <math.h>

#include "base/checked.h"
#include "cpu/attention/attend.h"
#include "cpu/attention/rotary.h"
#include "cpu/common/movement.h"
#include "cpu/common/scratch.h"
#include "cpu/matmul/batched.h"
#include "cpu/micro/narrow.h"
#include "graph/precision.h"
#include "ops/attention.h"

typedef struct group_plan {
  tv_attention_options options;
  int64_t heads;
  int64_t shared_heads;
  bool may_round;
  bool rotates;
  tv_rotation rotation;
  // The scratch memory holds an extent for each batch entry, and then these.
  size_t positions_offset;
  size_t sinks_offset;
  size_t rotated_offset;
  size_t attention_offset;
  bool smooths;  // has sinks of zero
} group_plan;

// The new queries, keys or values, in heads.
static tv_tensor fresh_heads(const group_plan *plan, const tv_tensor *const *inputs, int which) {
  const int64_t count = which == TV_GROUP_QUERY ? plan->heads : plan->shared_heads;
  if (inputs[TV_GROUP_KEY] != NULL) {
    return tv_heads_view(inputs[which], count);
  }
  const tv_tensor all = tv_heads_view(inputs[TV_GROUP_QUERY], plan->heads + 2 * plan->shared_heads);
  return tv_narrowed(&all, 1, which == TV_GROUP_QUERY ? 0 : plan->heads + (which - TV_GROUP_KEY) * count,
                     count);
}

// The sinks are read as float32, and so is everything where the heads are too deep to rotate in 16 bits.
static void choose_dtypes(tv_resize *resize, bool all_wide) {
  for (int input = 0; input < resize->input_count; input++) {
    tv_tensor *tensor = resize->inputs[input];
    if (tensor != NULL && tv_is_narrow(tensor->dtype) && (all_wide || input == TV_GROUP_SINKS)) {
      tensor->dtype = TV_FLOAT32;
      tv_tensor_set_order(tensor, tv_order_row_major());
    }
  }
  for (int output = 0; all_wide && output <= TV_ATTENTION_PRESENT_VALUE; output++) {
    resize->outputs[output]->dtype = TV_FLOAT32;
  }
}

static tv_status resize_group(tv_resize *resize) {
  const tv_node *node = resize->node;
  group_plan *plan = resize->plan;
  plan->heads = tv_node_int(node, "num_heads");
  plan->shared_heads = tv_node_int(node, "kv_num_heads");
  plan->may_round = tv_node_is_int8(node);
  plan->rotates = tv_node_int(node, "do_rotary") == 1;
  plan->smooths = tv_node_int(node, "smooth_softmax") == 1;
  for (int input = TV_GROUP_QUERY; input <= TV_GROUP_VALUE; input++) {
    tv_resize_ask_dense_rows(resize, input);
  }
  choose_dtypes(resize, plan->rotates &&
                            resize->outputs[TV_ATTENTION_Y]->dims[2] / plan->heads > TV_ROTARY_NARROW_DEPTH);
  const tv_tensor output = tv_heads_view(resize->outputs[TV_ATTENTION_Y], plan->heads);
  const int64_t window = tv_node_int(node, "local_window_size");
  const float scale = tv_node_float(node, "scale");
  plan->options = (tv_attention_options){
      .scale = scale != 0 ? scale : 1 / sqrt((double)output.dims[3]),
      .softcap = fmaxf(tv_node_float(node, "softcap"), 0),
      .left_window = window > 0 ? tv_min(window - 1, TV_NO_WINDOW) : TV_NO_WINDOW,
      .right_window = tv_node_int(node, "causal") != 0 ? 0 : TV_NO_WINDOW,
      .guard = TV_GUARD_EMPTY_ROWS,
  };
  if (plan->rotates) {
    plan->rotation =
        (tv_rotation){resize->inputs[TV_GROUP_COS]->dims[1], tv_node_int(node, "rotary_interleaved") == 1, 0};
  }
  tv_scratch_reserve(resize, (size_t)output.dims[0] * sizeof(tv_key_extent));
  plan->positions_offset =
      tv_scratch_reserve(resize, (size_t)(output.dims[0] * output.dims[2]) * sizeof(int64_t));
  plan->sinks_offset = tv_scratch_reserve(resize, (size_t)plan->heads * sizeof(float));
  plan->rotated_offset = tv_scratch_reserve(resize, plan->rotates ? tv_tensor_bytes(&output) : 0);
  const tv_tensor *present = resize->outputs[TV_ATTENTION_PRESENT_KEY];
  if (resize->inputs[TV_GROUP_PAST_KEY] != NULL &&
      resize->inputs[TV_GROUP_PAST_KEY]->dims[2] < present->dims[2]) {
    tv_resize_may_extend(resize, TV_ATTENTION_PRESENT_KEY, TV_GROUP_PAST_KEY);
    tv_resize_may_extend(resize, TV_ATTENTION_PRESENT_VALUE, TV_GROUP_PAST_VALUE);
  }
  plan->attention_offset = tv_attend_resize(resize, &(tv_attention){.query = &output,
                                                                    .key = present,
                                                                    .value = present,
                                                                    .output = &output,
                                                                    .may_round = plan->may_round});
  return TV_OK;
}

// A first prompt starts at 0 in every batch entry, and may be padded at its end. Of its position_ids only the
// very first is read, and all entries count on from that.
static tv_status find_extents(const tv_call *call, tv_key_extent *extents, int64_t *positions) {
  const tv_tensor *query = call->inputs[TV_GROUP_QUERY];
  const tv_tensor *bias = tv_call_input(call, TV_GROUP_BIAS);
  const tv_tensor *given = tv_call_input(call, TV_GROUP_POSITIONS);
  const int64_t fresh = query->dims[1];
  const int64_t past = call->inputs[TV_GROUP_PAST_KEY] != NULL ? call->inputs[TV_GROUP_PAST_KEY]->dims[2] : 0;
  const int64_t room = call->outputs[TV_ATTENTION_PRESENT_KEY]->dims[2];
  const bool is_prompt = tv_tensor_get_int(call->inputs[TV_GROUP_TOTAL_LENGTH], 0) == fresh;
  for (int64_t batch = 0; batch < query->dims[0]; batch++) {
    const int64_t count = tv_tensor_get_int(call->inputs[TV_GROUP_LAST_POSITIONS], batch) + 1;
    const int64_t start = is_prompt ? 0 : count - fresh;
    if (count < 0 || start < 0 || start > past || tv_max(start + fresh, count) > room) {
      return tv_fail(TV_RUN_ERROR,
                     "seqlens_k[%" PRId64 "] is %" PRId64 ", which does not fit %" PRId64
                     " new tokens, a past of %" PRId64 " and a total length of %" PRId64,
                     batch, count - 1, fresh, past, room);
    }
    if (bias != NULL && tv_size_from_end(bias, 1) < count) {
      return tv_fail(TV_RUN_ERROR, "attention_bias is %s, but there are %" PRId64 " keys",
                     tv_tensor_phrase(bias).text, count);
    }
    extents[batch] = (tv_key_extent){start, count};
    for (int64_t token = 0; token < fresh; token++) {
      const int64_t index = batch * fresh + token;
      positions[index] = given == NULL ? start + token
                         : is_prompt   ? tv_min(tv_tensor_get_int(given, 0), TV_MAX_ELEMENTS) + token
                                       : tv_tensor_get_int(given, index);
    }
  }
  return TV_OK;
}

// A sequence that is shorter than the cache, as in a padded batch, goes on inside it.
static bool rewrites_past(const tv_tensor *const *inputs) {
  const tv_tensor *last = inputs[TV_GROUP_LAST_POSITIONS];
  const int64_t total = inputs[TV_GROUP_PAST_KEY]->dims[2] + inputs[TV_GROUP_QUERY]->dims[1];
  bool rewrites = last->device != NULL || tv_tensor_get_int(inputs[TV_GROUP_TOTAL_LENGTH], 0) != total;
  for (int64_t batch = 0; !rewrites && batch < tv_tensor_count(last); batch++) {
    rewrites = tv_tensor_get_int(last, batch) + 1 != total;
  }
  return rewrites;
}

static tv_status rotate(const tv_call *call, const tv_tensor *x, const tv_tensor *positions,
                        const tv_tensor *y) {
  return tv_rotate_at(&((const group_plan *)call->plan)->rotation, x, call->inputs[TV_GROUP_COS],
                      call->inputs[TV_GROUP_SIN], positions, y, call->team);
}

// `which` is TV_GROUP_KEY or TV_GROUP_VALUE, and `positions` is NULL if nothing is to be rotated.
static tv_status append(const tv_call *call, int which, const tv_key_extent *extents,
                        const tv_tensor *positions) {
  const tv_tensor fresh = fresh_heads(call->plan, call->inputs, which);
  const tv_tensor *past = call->inputs[TV_GROUP_PAST_KEY + which - TV_GROUP_KEY];
  const tv_tensor *present = call->outputs[TV_ATTENTION_PRESENT_KEY + which - TV_GROUP_KEY];
  if (past != NULL) {
    tv_cache_carry(past, present, call->team);
  }
  for (int64_t batch = 0; batch < fresh.dims[0]; batch++) {
    const int64_t end = extents[batch].position + fresh.dims[2];
    const tv_tensor source = tv_narrowed(&fresh, 0, batch, 1);
    const tv_tensor entry = tv_narrowed(present, 0, batch, 1);
    const tv_tensor target = tv_narrowed(&entry, 2, extents[batch].position, fresh.dims[2]);
    const tv_tensor unused = tv_narrowed(&entry, 2, end, entry.dims[2] - end);
    tv_fill_with(&unused, NULL, call->team);
    if (positions != NULL) {
      const tv_tensor own = tv_narrowed(positions, 0, batch, 1);
      TV_TRY(rotate(call, &source, &own, &target));
    } else {
      tv_tensor_copy(&source, &target, call->team);
    }
  }
  return TV_OK;
}

static const float *find_sinks(const tv_call *call) {
  const group_plan *plan = call->plan;
  if (tv_call_input(call, TV_GROUP_SINKS) != NULL) {
    return call->inputs[TV_GROUP_SINKS]->data;
  }
  return plan->smooths
             ? memset((char *)call->scratch + plan->sinks_offset, 0, (size_t)plan->heads * sizeof(float))
             : NULL;
}

static tv_status run_group(const tv_call *call) {
  const group_plan *plan = call->plan;
  const tv_tensor output = tv_heads_view(call->outputs[TV_ATTENTION_Y], plan->heads);
  const tv_tensor positions = {.dtype = TV_INT64,
                               .rank = 2,
                               .data = (char *)call->scratch + plan->positions_offset,
                               .dims = {output.dims[0], output.dims[2]},
                               .strides = {output.dims[2], 1}};
  TV_TRY(find_extents(call, call->scratch, positions.data));
  TV_TRY(append(call, TV_GROUP_KEY, call->scratch, plan->rotates ? &positions : NULL));
  TV_TRY(append(call, TV_GROUP_VALUE, call->scratch, NULL));
  const tv_tensor query = fresh_heads(plan, call->inputs, TV_GROUP_QUERY);
  tv_tensor rotated = output;
  rotated.data = (char *)call->scratch + plan->rotated_offset;
  TV_TRY(plan->rotates ? rotate(call, &query, &positions, &rotated) : TV_OK);
  const tv_tensor *bias = tv_call_input(call, TV_GROUP_BIAS);
  tv_attend(call, &(tv_attention){.query = plan->rotates ? &rotated : &query,
                                  .key = call->outputs[TV_ATTENTION_PRESENT_KEY],
                                  .value = call->outputs[TV_ATTENTION_PRESENT_VALUE],
                                  .output = &output,
                                  .options = plan->options,
                                  .mask_count = bias != NULL,
                                  .masks = {{bias, TV_MASK_ADD, 0}},
                                  .extents = call->scratch,
                                  .sinks = find_sinks(call),
                                  .may_round = plan->may_round,
                                  .scratch_offset = plan->attention_offset});
  return TV_OK;
}

static const tv_kernel kernels[] = {
    {.op = "GroupQueryAttention",
     .domain = "com.microsoft",
     .strided_inputs = (1U << TV_GROUP_LAST_POSITIONS) - 1,
     .plan_size = sizeof(group_plan),
     .resize = resize_group,
     .run = run_group,
     .rewrites_past = rewrites_past},
};

TV_DEFINE_KERNELS(group_query, kernels);
