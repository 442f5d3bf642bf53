// ONNX Runtime's attention for decoders: rotary embeddings, and a cache in which each batch entry has its own
// length. The cache is as long as the past or the total length, whichever is longer.
#include "ops/group_query.h"

#include <inttypes.h>

#include "base/checked.h"
#include "ops/attention.h"
#include "ops/registry.h"

static bool has(const tv_infer *infer, int input) {
  return tv_infer_input(infer, input) != NULL;
}

static tv_status check_presence(const tv_infer *infer) {
  for (int input = TV_GROUP_FIRST_UNSUPPORTED; input < infer->input_count; input++) {
    if (has(infer, input)) {
      return tv_fail(TV_UNSUPPORTED, "input '%s' is not supported",
                     tv_op_input(infer->node->op, input)->name);
    }
  }
  if (tv_node_output(infer->node, TV_ATTENTION_SCORES) != NULL) {
    return tv_fail(TV_UNSUPPORTED, "output 'output_qk' is not supported");
  }
  if (has(infer, TV_GROUP_KEY) != has(infer, TV_GROUP_VALUE) ||
      has(infer, TV_GROUP_PAST_KEY) != has(infer, TV_GROUP_PAST_VALUE)) {
    return tv_fail(TV_MODEL_ERROR, "keys and values must be given together, both new and past");
  }
  if (tv_node_int(infer->node, "local_window_size") == 0) {
    return tv_fail(TV_MODEL_ERROR, "local_window_size is 0, which hides every key; -1 stands for no window");
  }
  if (tv_node_int(infer->node, "do_rotary") == 1 && !(has(infer, TV_GROUP_COS) && has(infer, TV_GROUP_SIN))) {
    return tv_fail(TV_MODEL_ERROR, "do_rotary needs the inputs cos_cache and sin_cache");
  }
  return TV_OK;
}

// The new keys and values.
static tv_status infer_heads(const tv_infer *infer, tv_heads_shape *out_shape) {
  const int64_t heads = tv_node_int(infer->node, "num_heads");
  const int64_t shared = tv_node_int(infer->node, "kv_num_heads");
  if (tv_min(heads, shared) < 1 || tv_max(heads, shared) > TV_MAX_ELEMENTS) {
    return tv_fail(TV_MODEL_ERROR, "there cannot be %" PRId64 " and %" PRId64 " heads", heads, shared);
  }
  TV_TRY(tv_check_head_groups(tv_dim_of(heads), tv_dim_of(shared)));
  TV_TRY(tv_infer_check_rank(infer, TV_GROUP_QUERY, 3, 3));
  const tv_shape *query = tv_infer_shape(infer, TV_GROUP_QUERY);
  const tv_dim count = tv_dim_of(has(infer, TV_GROUP_KEY) ? heads : heads + 2 * shared);
  const tv_dim width = tv_shape_dim(query, 2);
  if (tv_dim_is_known(width) && (width.value == 0 || width.value % count.value != 0)) {
    return tv_fail(TV_SHAPE_ERROR,
                   "input 'query' has shape %s, whose last axis does not divide into %" PRId64 " heads",
                   tv_shape_phrase(query).text, count.value);
  }
  *out_shape = (tv_heads_shape){tv_shape_dim(query, 0), tv_dim_of(shared), tv_shape_dim(query, 1),
                                tv_dim_floor_divide(infer->dims, width, count)};
  const tv_shape rows = {3,
                         {out_shape->batch, out_shape->length,
                          tv_dim_multiply(infer->dims, out_shape->heads, out_shape->depth)}};
  TV_TRY(tv_infer_check_shape(infer, TV_GROUP_KEY, &rows));
  return tv_infer_check_shape(infer, TV_GROUP_VALUE, &rows);
}

static tv_status check_rotary(const tv_infer *infer, const tv_heads_shape *fresh) {
  if (tv_node_int(infer->node, "do_rotary") != 1) {
    return TV_OK;
  }
  const tv_shape *cos = tv_infer_shape(infer, TV_GROUP_COS);
  const tv_shape table = {2, {tv_shape_dim(cos, 0), tv_shape_dim(cos, 1)}};
  TV_TRY(tv_infer_check_shape(infer, TV_GROUP_COS, &table));
  TV_TRY(tv_infer_check_shape(infer, TV_GROUP_SIN, &table));
  if (tv_dim_is_known(table.dims[1]) && tv_dim_is_known(fresh->depth) &&
      2 * table.dims[1].value > fresh->depth.value) {
    return tv_fail(TV_SHAPE_ERROR, "cos_cache has shape %s, with more pairs than a head of %" PRId64 " has",
                   tv_shape_phrase(cos).text, fresh->depth.value);
  }
  return tv_infer_check_shape(infer, TV_GROUP_POSITIONS, &(tv_shape){2, {fresh->batch, fresh->length}});
}

static tv_status infer_group_query(tv_infer *infer) {
  tv_heads_shape fresh;
  TV_TRY(check_presence(infer));
  TV_TRY(infer_heads(infer, &fresh));
  TV_TRY(check_rotary(infer, &fresh));
  TV_TRY(tv_infer_check_scalar(infer, TV_GROUP_TOTAL_LENGTH));
  const int64_t entries = tv_fact_count(infer->inputs[TV_GROUP_LAST_POSITIONS]);
  if (entries >= 0 && tv_dim_is_known(fresh.batch) && entries != fresh.batch.value) {
    return tv_fail(TV_SHAPE_ERROR, "seqlens_k has %" PRId64 " items, but the batch has %" PRId64, entries,
                   fresh.batch.value);
  }
  const tv_dim heads = tv_dim_of(tv_node_int(infer->node, "num_heads"));
  const tv_dim total = tv_fact_element(infer->inputs[TV_GROUP_TOTAL_LENGTH], 0);
  const tv_dim past = has(infer, TV_GROUP_PAST_KEY)
                          ? tv_shape_dim(tv_infer_shape(infer, TV_GROUP_PAST_KEY), 2)
                          : tv_dim_of(0);
  tv_shape cache = {4, {fresh.batch, fresh.heads, past, fresh.depth}};
  TV_TRY(tv_infer_check_shape(infer, TV_GROUP_PAST_KEY, &cache));
  TV_TRY(tv_infer_check_shape(infer, TV_GROUP_PAST_VALUE, &cache));
  TV_TRY(tv_infer_check_shape(infer, TV_GROUP_SINKS, &(tv_shape){1, {heads}}));
  TV_TRY(tv_infer_check_broadcast(infer, TV_GROUP_BIAS,
                                  &(tv_shape){4, {fresh.batch, heads, fresh.length, total}}, 1));
  cache.dims[2] = tv_dim_max(infer->dims, past, total);
  tv_infer_set_output(
      infer, TV_ATTENTION_Y,
      &(tv_shape){3, {fresh.batch, fresh.length, tv_dim_multiply(infer->dims, heads, fresh.depth)}});
  tv_infer_set_output(infer, TV_ATTENTION_PRESENT_KEY, &cache);
  tv_infer_set_output(infer, TV_ATTENTION_PRESENT_VALUE, &cache);
  return TV_OK;
}

#define NEEDED(name) TV_PORT(name, TV_FLOATS_TO_32, 'T', 0)
#define MAYBE(name) TV_PORT(name, TV_FLOATS_TO_32, 'T', TV_OPTIONAL)
#define REFUSED(name) TV_PORT(name, TV_NUMBERS, 0, TV_OPTIONAL)

static const tv_op ops[] = {
    {.name = "GroupQueryAttention",
     .domain = "com.microsoft",
     .since = 1,
     .summary = "Causal attention with shared heads, rotary embeddings and a cache of keys and values.",
     .infer = infer_group_query,
     .inputs =
         TV_PORTS(NEEDED("query"), MAYBE("key"), MAYBE("value"), MAYBE("past_key"), MAYBE("past_value"),
                  TV_PORT("seqlens_k", TV_ONLY(TV_INT32), 0, 0),
                  TV_PORT("total_sequence_length", TV_ONLY(TV_INT32), 0, TV_SHAPING), MAYBE("cos_cache"),
                  MAYBE("sin_cache"), TV_PORT("position_ids", TV_ONLY(TV_INT64), 0, TV_OPTIONAL),
                  MAYBE("attention_bias"), MAYBE("head_sink"), REFUSED("k_scale"), REFUSED("v_scale"),
                  REFUSED("q_norm_weight"), REFUSED("k_norm_weight"), REFUSED("query_seqlens")),
     .outputs =
         TV_PORTS(NEEDED("output"), NEEDED("present_key"), NEEDED("present_value"), MAYBE("output_qk")),
     .attributes = TV_ATTRIBUTES({TV_REQUIRED("num_heads", INT)}, {TV_REQUIRED("kv_num_heads", INT)},
                                 {TV_FLOAT("scale", 0.0F)}, {TV_FLOAT("softcap", 0.0F)},
                                 {TV_INT("causal", 1), .choices = "0|1"}, {TV_INT("local_window_size", -1)},
                                 {TV_INT("do_rotary", 0)}, {TV_INT("rotary_interleaved", 0)},
                                 {TV_INT("smooth_softmax", 0)}, {TV_INT("qk_output", 0), .choices = "0"},
                                 {TV_INT("sliding_window_cache", 0), .choices = "0"},
                                 {TV_TEXT("k_quant_type", "NONE"), .choices = "NONE"},
                                 {TV_TEXT("v_quant_type", "NONE"), .choices = "NONE"},
                                 {TV_INT("kv_cache_bit_width", 0), .choices = "0"})},
};

TV_DEFINE_OPS(group_query, ops);
