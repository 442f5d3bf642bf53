// Softmax attention: ONNX's operator, and the form that the optimiser makes of a spelled-out one.
#include "ops/attention.h"

#include <inttypes.h>

#include "ops/registry.h"
#include "tensor/attention.h"

static const char *port_name(const tv_infer *infer, int input) {
  return tv_op_input(infer->node->op, input)->name;
}

tv_status tv_infer_heads(const tv_infer *infer, int input, const char *attribute, tv_heads_shape *out_shape) {
  TV_TRY(tv_infer_check_rank(infer, input, 3, 4));
  const tv_shape *shape = tv_infer_shape(infer, input);
  *out_shape = (tv_heads_shape){tv_shape_dim(shape, 0), tv_shape_dim(shape, 1), tv_shape_dim(shape, -2),
                                tv_shape_dim(shape, -1)};
  if (shape->rank != 3) {
    return TV_OK;
  }
  const int64_t heads = tv_node_int(infer->node, attribute);
  if (heads <= 0 || heads > TV_MAX_ELEMENTS) {
    return tv_fail(TV_MODEL_ERROR,
                   "input '%s' has shape %s, so '%s' must give its number of heads, not %" PRId64,
                   port_name(infer, input), tv_shape_phrase(shape).text, attribute, heads);
  }
  if (tv_dim_is_known(shape->dims[2]) && shape->dims[2].value % heads != 0) {
    return tv_fail(TV_SHAPE_ERROR,
                   "input '%s' has shape %s, whose last axis does not divide into %" PRId64 " heads",
                   port_name(infer, input), tv_shape_phrase(shape).text, heads);
  }
  out_shape->heads = tv_dim_of(heads);
  out_shape->depth = tv_dim_floor_divide(infer->dims, shape->dims[2], out_shape->heads);
  return TV_OK;
}

tv_status tv_infer_check_shape(const tv_infer *infer, int input, const tv_shape *expected) {
  TV_TRY(tv_infer_check_rank(infer, input, expected->rank, expected->rank));
  for (int axis = 0; axis < expected->rank; axis++) {
    TV_TRY(tv_infer_check_dim(infer, input, axis, expected->dims[axis]));
  }
  return TV_OK;
}

tv_status tv_infer_check_broadcast(const tv_infer *infer, int input, const tv_shape *target, int spared) {
  if (tv_infer_input(infer, input) == NULL) {
    return TV_OK;
  }
  TV_TRY(tv_infer_check_rank(infer, input, 0, target->rank));
  const tv_shape *shape = tv_infer_shape(infer, input);
  for (int axis = -1 - spared; axis >= -shape->rank; axis--) {
    const tv_dim size = tv_shape_dim(shape, axis);
    if (tv_dim_differ(size, tv_dim_of(1)) && tv_dim_differ(size, tv_shape_dim(target, axis))) {
      return tv_fail(TV_SHAPE_ERROR, "input '%s' has shape %s, which does not broadcast to %s",
                     port_name(infer, input), tv_shape_phrase(shape).text, tv_shape_phrase(target).text);
    }
  }
  return TV_OK;
}

tv_status tv_check_head_groups(tv_dim heads, tv_dim shared) {
  if (tv_dim_is_known(heads) && tv_dim_is_known(shared) && heads.value != shared.value &&
      (shared.value <= 0 || heads.value % shared.value != 0)) {
    return tv_fail(TV_SHAPE_ERROR,
                   "%" PRId64 " heads of queries cannot share %" PRId64 " heads of keys and values equally",
                   heads.value, shared.value);
  }
  return TV_OK;
}

void tv_infer_set_output(tv_infer *infer, int output, const tv_shape *shape) {
  if (output < infer->output_count) {
    *tv_infer_output_shape(infer, output) = *shape;
  }
}

static tv_status check_agreement(const tv_infer *infer, const tv_heads_shape *query,
                                 const tv_heads_shape *key, const tv_heads_shape *value) {
  const char *fault = NULL;
  const int rank = tv_infer_shape(infer, TV_ATTENTION_QUERY)->rank;
  for (int input = TV_ATTENTION_KEY; rank != TV_UNKNOWN_RANK && input <= TV_ATTENTION_VALUE; input++) {
    TV_TRY(tv_infer_check_rank(infer, input, rank, rank));
  }
  if (tv_dim_differ(query->batch, key->batch) || tv_dim_differ(query->batch, value->batch)) {
    fault = "their batch sizes differ";
  } else if (tv_dim_differ(query->depth, key->depth)) {
    fault = "the heads of Q and K differ in size";
  } else if (tv_dim_differ(key->heads, value->heads) || tv_dim_differ(key->length, value->length)) {
    fault = "K and V differ in their heads or their length";
  }
  if (fault != NULL) {
    return tv_fail(TV_SHAPE_ERROR, "Q, K and V have shapes %s, %s and %s: %s",
                   tv_shape_phrase(tv_infer_shape(infer, TV_ATTENTION_QUERY)).text,
                   tv_shape_phrase(tv_infer_shape(infer, TV_ATTENTION_KEY)).text,
                   tv_shape_phrase(tv_infer_shape(infer, TV_ATTENTION_VALUE)).text, fault);
  }
  return tv_check_head_groups(query->heads, key->heads);
}

static tv_status check_options(const tv_infer *infer) {
  const bool has_past = tv_infer_input(infer, TV_ATTENTION_PAST_KEY) != NULL;
  if (has_past != (tv_infer_input(infer, TV_ATTENTION_PAST_VALUE) != NULL)) {
    return tv_fail(TV_MODEL_ERROR, "past_key and past_value must be given together");
  }
  if (has_past && tv_infer_input(infer, TV_ATTENTION_LENGTHS) != NULL) {
    return tv_fail(TV_MODEL_ERROR, "nonpad_kv_seqlen is for a cache kept outside: leave out it or past_key");
  }
  if (tv_node_int(infer->node, "left_window_size") < -1 ||
      tv_node_int(infer->node, "right_window_size") < -1) {
    return tv_fail(TV_MODEL_ERROR, "a window's size must be 0 or more, or -1 for none");
  }
  return TV_OK;
}

// A mask may be shorter than the keys, and then hides the rest.
static tv_status check_mask(const tv_infer *infer, const tv_shape *scores) {
  if (tv_infer_input(infer, TV_ATTENTION_MASK) == NULL) {
    return TV_OK;
  }
  TV_TRY(tv_infer_check_rank(infer, TV_ATTENTION_MASK, 1, 4));
  const tv_dim length = tv_shape_dim(tv_infer_shape(infer, TV_ATTENTION_MASK), -1);
  const bool is_short =
      !tv_dim_is_known(length) || !tv_dim_is_known(scores->dims[3]) || length.value <= scores->dims[3].value;
  return tv_infer_check_broadcast(infer, TV_ATTENTION_MASK, scores, is_short ? 1 : 0);
}

static tv_status infer_attention(tv_infer *infer) {
  tv_heads_shape query;
  tv_heads_shape key;
  tv_heads_shape value;
  TV_TRY(check_options(infer));
  TV_TRY(tv_infer_heads(infer, TV_ATTENTION_QUERY, "q_num_heads", &query));
  TV_TRY(tv_infer_heads(infer, TV_ATTENTION_KEY, "kv_num_heads", &key));
  TV_TRY(tv_infer_heads(infer, TV_ATTENTION_VALUE, "kv_num_heads", &value));
  TV_TRY(check_agreement(infer, &query, &key, &value));
  const tv_dim past = tv_infer_input(infer, TV_ATTENTION_PAST_KEY) != NULL
                          ? tv_shape_dim(tv_infer_shape(infer, TV_ATTENTION_PAST_KEY), 2)
                          : tv_dim_of(0);
  const tv_dim total = tv_dim_add(infer->dims, past, key.length);
  TV_TRY(tv_infer_check_shape(infer, TV_ATTENTION_PAST_KEY,
                              &(tv_shape){4, {key.batch, key.heads, past, key.depth}}));
  TV_TRY(tv_infer_check_shape(infer, TV_ATTENTION_PAST_VALUE,
                              &(tv_shape){4, {key.batch, key.heads, past, value.depth}}));
  TV_TRY(tv_infer_check_shape(infer, TV_ATTENTION_LENGTHS, &(tv_shape){1, {query.batch}}));
  const tv_shape scores = {4, {query.batch, query.heads, query.length, total}};
  TV_TRY(check_mask(infer, &scores));

  tv_shape *output = tv_infer_output_shape(infer, TV_ATTENTION_Y);
  if (tv_infer_shape(infer, TV_ATTENTION_QUERY)->rank == 3) {
    *output =
        (tv_shape){3, {query.batch, query.length, tv_dim_multiply(infer->dims, query.heads, value.depth)}};
  } else if (tv_infer_shape(infer, TV_ATTENTION_QUERY)->rank == 4) {
    *output = (tv_shape){4, {query.batch, query.heads, query.length, value.depth}};
  }
  tv_infer_set_output(infer, TV_ATTENTION_PRESENT_KEY,
                      &(tv_shape){4, {key.batch, key.heads, total, key.depth}});
  tv_infer_set_output(infer, TV_ATTENTION_PRESENT_VALUE,
                      &(tv_shape){4, {key.batch, key.heads, total, value.depth}});
  tv_infer_set_output(infer, TV_ATTENTION_SCORES, &scores);
  return TV_OK;
}

static tv_status check_fused_attributes(const tv_infer *infer) {
  const tv_ints kinds = tv_node_ints(infer->node, "mask_kinds");
  const int masks = infer->input_count - TV_ATTENTION_MASK;
  bool valid = masks <= TV_ATTENTION_MAX_MASKS && kinds.count == masks &&
               tv_node_floats(infer->node, "mask_fills").count == masks;
  for (int index = 0; valid && index < masks; index++) {
    const tv_fact *mask = tv_infer_input(infer, TV_ATTENTION_MASK + index);
    valid = mask != NULL && kinds.items[index] >= 0 && kinds.items[index] < TV_MASK_KIND_COUNT &&
            (kinds.items[index] == TV_MASK_ADD) != (mask->type.dtype == TV_BOOL);
  }
  return valid ? TV_OK : tv_fail(TV_MODEL_ERROR, "the masks do not agree with 'mask_kinds' and 'mask_fills'");
}

// What an operand asks of the scores' shape. Heads that are shared ask nothing.
static tv_shape scores_for(const tv_infer *infer, int input, tv_dim queries, tv_dim keys) {
  tv_shape shape = *tv_infer_shape(infer, input);
  const tv_dim heads = tv_shape_dim(tv_infer_shape(infer, TV_ATTENTION_QUERY), -3);
  const tv_dim own = tv_shape_dim(&shape, -3);
  if (tv_dim_is_known(heads) && tv_dim_is_known(own) && 0 < own.value && own.value < heads.value &&
      heads.value % own.value == 0) {
    shape.dims[shape.rank - 3] = heads;
  }
  if (tv_shape_has_rank(&shape)) {
    shape.dims[shape.rank - 2] = queries;
    shape.dims[shape.rank - 1] = keys;
  }
  return shape;
}

// Everything broadcasts as it would in the spelled-out graph.
static tv_status infer_fused_attention(tv_infer *infer) {
  TV_TRY(check_fused_attributes(infer));
  for (int input = TV_ATTENTION_QUERY; input <= TV_ATTENTION_VALUE; input++) {
    TV_TRY(tv_infer_check_rank(infer, input, 2, TV_MAX_RANK));
  }
  const tv_shape *query = tv_infer_shape(infer, TV_ATTENTION_QUERY);
  const tv_dim one = tv_dim_of(1);
  TV_TRY(tv_infer_check_dim(infer, TV_ATTENTION_KEY, -1, tv_shape_dim(query, -1)));
  const tv_shape operands[] = {
      scores_for(infer, TV_ATTENTION_QUERY, tv_shape_dim(query, -2), one),
      scores_for(infer, TV_ATTENTION_KEY, one, tv_shape_dim(tv_infer_shape(infer, TV_ATTENTION_KEY), -2)),
      scores_for(infer, TV_ATTENTION_VALUE, one, one)};
  const tv_shape *shapes[TV_ATTENTION_MASK + TV_ATTENTION_MAX_MASKS];
  for (int input = 0; input < infer->input_count; input++) {
    shapes[input] = input < TV_ATTENTION_MASK ? &operands[input] : tv_infer_shape(infer, input);
  }
  tv_shape *shape = tv_infer_output_shape(infer, 0);
  TV_TRY(tv_status_context(tv_shape_broadcast(infer->dims, shapes, infer->input_count, false, shape),
                           "attention's scores and masks"));
  if (!tv_shape_has_rank(shape)) {
    return TV_OK;
  }
  TV_TRY(tv_infer_check_dim(infer, TV_ATTENTION_VALUE, -2, shape->dims[shape->rank - 1]));
  shape->dims[shape->rank - 1] = tv_shape_dim(tv_infer_shape(infer, TV_ATTENTION_VALUE), -1);
  return TV_OK;
}

// clang-format off
#define ATTENTION_INPUTS(keys)                                                                               \
  TV_PORT("Q", TV_FLOATS, 'T', 0), TV_PORT("K", TV_FLOATS, keys, 0), TV_PORT("V", TV_FLOATS, 'V', 0),        \
  TV_PORT("attn_mask", TV_NUMBERS | TV_ONLY(TV_BOOL), 0, TV_OPTIONAL),                                       \
  TV_PORT("past_key", TV_FLOATS, keys, TV_OPTIONAL), TV_PORT("past_value", TV_FLOATS, 'V', TV_OPTIONAL)
#define ATTENTION_ATTRIBUTES                                                                                 \
  {TV_INT("is_causal", 0), .choices = "0|1"},                                                                \
  {TV_MAYBE("kv_num_heads", INT)}, {TV_MAYBE("q_num_heads", INT)},                                           \
  {TV_INT("qk_matmul_output_mode", 0), .choices = "0|1|2|3"}, {TV_MAYBE("scale", FLOAT)},                    \
  {TV_FLOAT("softcap", 0.0F)}, {TV_MAYBE("softmax_precision", INT)}
#define ATTENTION(keys)                                                                                      \
  .name = "Attention", .flags = TV_OP_SENSITIVE, .infer = infer_attention,                                   \
  .summary = "Scaled dot-product attention, with masks, grouped heads and a cache of keys and values.",      \
  .outputs = TV_PORTS(TV_PORT("Y", TV_FLOATS, 'T', 0), TV_PORT("present_key", TV_FLOATS, keys, TV_OPTIONAL), \
                      TV_PORT("present_value", TV_FLOATS, 'V', TV_OPTIONAL),                                 \
                      TV_PORT("qk_matmul_output", TV_FLOATS, 'T', TV_OPTIONAL))
#define NEWEST_ATTENTION(keys)                                                                               \
  ATTENTION(keys), .since = 24,                                                                              \
  .inputs = TV_PORTS(ATTENTION_INPUTS(keys),                                                                 \
                     TV_PORT("nonpad_kv_seqlen", TV_ONLY(TV_INT64), 0, TV_OPTIONAL)),                        \
  .attributes = TV_ATTRIBUTES(ATTENTION_ATTRIBUTES, {TV_INT("left_window_size", -1), .since = 25},           \
                              {TV_INT("right_window_size", -1), .since = 25})
// For each mask, the attributes have its tv_mask_kind and its fill. `guard` is a tv_attention_guard.
#define FUSED_ATTENTION(key_group, value_group)                                                          \
  .domain = TV_DOMAIN, .since = 1, .infer = infer_fused_attention, .flags = TV_OP_SENSITIVE,             \
  .inputs = TV_PORTS(TV_PORT("Q", TV_FLOATS_TO_32, 'T', 0), TV_PORT("K", TV_FLOATS_TO_32, key_group, 0), \
                     TV_PORT("V", TV_FLOATS_TO_32, value_group, 0),                                      \
                     TV_PORT("masks", TV_FLOATS | TV_ONLY(TV_BOOL), 0, TV_OPTIONAL | TV_VARIADIC)),      \
  .attributes = TV_ATTRIBUTES({TV_FLOAT("scale", 1.0F)}, {TV_FLOAT("softcap", 0.0F)},                    \
                              {TV_MAYBE("mask_kinds", INTS)}, {TV_MAYBE("mask_fills", FLOATS)},          \
                              {TV_INT("guard", 0), .choices = "0|1|2"})
// clang-format on

const tv_op tv_attention_on_narrow_cache = {NEWEST_ATTENTION('K')};

static const tv_op ops[] = {
    {ATTENTION('T'), .since = 23, .inputs = TV_PORTS(ATTENTION_INPUTS('T')),
     .attributes = TV_ATTRIBUTES(ATTENTION_ATTRIBUTES)},
    {NEWEST_ATTENTION('T')},
    {.name = "FusedAttention",
     FUSED_ATTENTION('T', 'T'),
     .outputs = TV_PORTS(TV_PORT("Y", TV_FLOATS, 'T', 0)),
     .summary = "Computes softmax(masks(softcap(scale * Q @ K^T))) @ V without storing the scores."},
    {.name = "WideningAttention",
     FUSED_ATTENTION(0, 0),
     .outputs = TV_PORTS(TV_PORT("Y", TV_ONLY(TV_FLOAT32), 0, 0)),
     .summary = "FusedAttention on operands of which some have 16 bits, with its softmax and its result in "
                "float32."},
};

TV_DEFINE_OPS(attention, ops);
