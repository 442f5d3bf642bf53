// Other domains' attention operators, spelled out around ONNX's Attention and RotaryEmbedding.
// GroupQueryAttention, whose cache follows rules of its own, is a built-in operator instead.
#include <float.h>

#include "formats/contrib/microsoft.h"

static int rank_of(const tv_value *value) {
  return value != NULL ? value->fact.type.shape.rank : TV_UNKNOWN_RANK;
}

static tv_value *join(tv_expansion *to, tv_value *first, tv_value *second) {
  tv_value *result = TV_EMIT(to, "Concat", first, second);
  tv_expand_set_int(to, "axis", 0);
  return result;
}

static tv_value *pick(tv_expansion *to, tv_value *value, int axis, int index) {
  tv_value *result = TV_EMIT(to, "Gather", value, tv_expand_scalar(to, TV_INT64, index));
  tv_expand_set_int(to, "axis", axis);
  return result;
}

// 0, 1, ... below a size that is a vector of one.
static tv_value *count_to(tv_expansion *to, tv_value *size) {
  return TV_EMIT(to, "Range", tv_expand_scalar(to, TV_INT64, 0), pick(to, size, 0, 0),
                 tv_expand_scalar(to, TV_INT64, 1));
}

static tv_value *swap_heads_and_tokens(tv_expansion *to, tv_value *value) {
  return tv_expand_transpose(to, value, &(tv_order){{0, 2, 1, 3}}, 4);
}

static tv_value *split_heads(tv_expansion *to, tv_value *value) {
  return swap_heads_and_tokens(
      to, TV_EMIT(to, "Reshape", value, TV_INTS(to, 0, 0, tv_node_int(to->node, "num_heads"), -1)));
}

// Which keys each batch entry keeps. `bounds` has where they end, and then either nothing, or where they
// start, or 2 * batch + 2 offsets that only packed kernels need. Any other length fails in the Reshape.
static tv_value *keys_within(tv_expansion *to, tv_value *bounds, tv_value *batch, tv_value *keys) {
  tv_value *length = TV_EMIT(to, "Shape", bounds);
  tv_value *twice = TV_EMIT(to, "Add", batch, batch);
  tv_value *with_offsets = TV_EMIT(to, "Add", TV_EMIT(to, "Add", twice, batch), TV_INTS(to, 2));
  tv_value *wanted = TV_EMIT(to, "Where", TV_EMIT(to, "Equal", length, with_offsets), batch, length);
  tv_value *rows = TV_EMIT(to, "Where", TV_EMIT(to, "Equal", length, twice), TV_INTS(to, 2), TV_INTS(to, 1));
  tv_value *numbers = TV_EMIT(to, "Slice", tv_expand_cast(to, bounds, TV_INT64), TV_INTS(to, 0), wanted);
  tv_value *table = TV_EMIT(to, "Reshape", numbers, join(to, rows, join(to, batch, TV_INTS(to, 1))));
  table = TV_EMIT(to, "Pad", table, TV_INTS(to, 0, 0, 0, 1, 0, 0));
  tv_value *ends = pick(to, table, 0, 0);
  tv_value *starts = pick(to, table, 0, 1);
  tv_value *positions = count_to(to, keys);
  return TV_EMIT(to, "And", TV_EMIT(to, "Less", positions, ends),
                 TV_EMIT(to, "GreaterOrEqual", positions, starts));
}

// The first three are (batch, heads, length, depth).
typedef struct operands {
  tv_value *query;
  tv_value *key;
  tv_value *value;
  tv_value *padding;  // integers: bounds for each batch entry, or ones and zeros for each key
  tv_value *bias;
  tv_value *past_key;
  tv_value *past_value;
  tv_value *floats;        // An input of the foreign node that has their dtype.
  bool has_key_per_query;  // for certain, whatever the sizes
} operands;

static tv_value *count_keys(tv_expansion *to, const operands *given) {
  tv_value *keys = tv_expand_sizes(to, given->key, 2, 3);
  return given->past_key != NULL ? TV_EMIT(to, "Add", tv_expand_sizes(to, given->past_key, 2, 3), keys)
                                 : keys;
}

// To be added to the scores. NULL if there is no padding.
static tv_value *padding_mask(tv_expansion *to, const operands *given) {
  const int rank = rank_of(given->padding);
  if (given->padding == NULL) {
    return NULL;
  }
  if (rank < 1 || rank > 3) {
    tv_expand_check(
        to, tv_fail(TV_UNSUPPORTED, "its padding mask has shape %s, but must be declared with rank 1 to 3",
                    tv_shape_phrase(&given->padding->fact.type.shape).text));
    return NULL;
  }
  tv_value *keys = count_keys(to, given);
  tv_value *kept = rank == 1 ? keys_within(to, given->padding, tv_expand_sizes(to, given->query, 0, 1), keys)
                             : TV_EMIT(to, "Greater", given->padding, tv_expand_scalar(to, TV_INT32, 0));
  tv_value *hiding = tv_expand_scalar_like(to, given->floats, tv_node_float(to->node, "mask_filter_value"));
  tv_value *mask = TV_EMIT(to, "Where", kept, tv_expand_scalar_like(to, given->floats, 0), hiding);
  return TV_EMIT(to, "Unsqueeze", TV_EMIT(to, "Expand", mask, keys),
                 rank == 3 ? TV_INTS(to, 1) : TV_INTS(to, 1, 2));
}

// ONNX Runtime's causal mask: query i sees the past and the new keys up to i, and the last query sees all
// keys.
static tv_value *keys_seen(tv_expansion *to, const operands *given) {
  tv_value *count = tv_expand_sizes(to, given->query, 2, 3);
  tv_value *keys = count_keys(to, given);
  tv_value *ends = TV_EMIT(to, "Add", count_to(to, count), TV_INTS(to, 1));
  tv_value *is_last = TV_EMIT(to, "Equal", ends, count);
  ends =
      given->past_key != NULL ? TV_EMIT(to, "Add", ends, tv_expand_sizes(to, given->past_key, 2, 3)) : ends;
  ends = TV_EMIT(to, "Unsqueeze", TV_EMIT(to, "Where", is_last, keys, ends), TV_INTS(to, 1));
  return TV_EMIT(to, "Less", count_to(to, keys), ends);
}

// ONNX's is_causal means the same if there is a new key for each query, and padding hides less than the
// future.
static bool is_plainly_causal(const tv_expansion *to, const operands *given) {
  return given->has_key_per_query &&
         (given->padding == NULL || tv_node_float(to->node, "mask_filter_value") > -FLT_MAX);
}

static tv_value *whole_mask(tv_expansion *to, const operands *given, bool hides_future) {
  tv_value *mask = padding_mask(to, given);
  if (hides_future && mask == NULL && given->bias == NULL) {
    return keys_seen(to, given);
  }
  if (hides_future) {
    tv_value *present = mask != NULL ? mask : tv_expand_scalar_like(to, given->floats, 0);
    mask = TV_EMIT(to, "Where", keys_seen(to, given), present,
                   tv_expand_scalar_like(to, given->floats, -FLT_MAX));
  }
  if (mask == NULL || given->bias == NULL) {
    return mask != NULL ? mask : given->bias;
  }
  return TV_EMIT(to, "Add", mask, given->bias);
}

// Gives the foreign node's first output, and the present keys and values if there is room for them.
static void attend(tv_expansion *to, const operands *given, tv_value *out_present[2]) {
  const bool causal = tv_node_int(to->node, "unidirectional") == 1;
  const bool by_attribute = causal && is_plainly_causal(to, given);
  tv_value *mask = whole_mask(to, given, causal && !by_attribute);
  tv_value *heads = TV_EMIT_MANY(to, "Attention", out_present != NULL ? 3 : 1, given->query, given->key,
                                 given->value, mask, given->past_key, given->past_value);
  tv_expand_set_int(to, "is_causal", by_attribute);
  if (tv_node_float(to->node, "scale") != 0) {
    tv_expand_copy(to, "scale");
  }
  for (int index = 0; out_present != NULL && index < 2; index++) {
    out_present[index] = tv_expand_result(to, 1 + index);
  }
  tv_expand_output(to, 0, TV_EMIT(to, "Reshape", swap_heads_and_tokens(to, heads), TV_INTS(to, 0, 0, -1)));
}

static tv_status check_heads(const tv_expansion *to) {
  const int64_t heads = tv_node_int(to->node, "num_heads");
  return heads > 0 ? TV_OK
                   : tv_fail(TV_MODEL_ERROR, "num_heads must be positive, not %lld", (long long)heads);
}

// `projected` holds Q, K and V side by side, and `past` stacks the keys on the values.
static tv_status attend_to_projection(tv_expansion *to, tv_value *projected, operands given, tv_value *past) {
  const tv_ints widths = tv_node_ints(to->node, "qkv_hidden_sizes");
  TV_TRY(check_heads(to));
  if (widths.count != 0 && widths.count != 3) {
    return tv_fail(TV_MODEL_ERROR, "qkv_hidden_sizes must have 3 items, not %lld", (long long)widths.count);
  }
  TV_EMIT_MANY(to, "Split", 3, projected, widths.count > 0 ? tv_expand_ints(to, widths.items, 3) : NULL);
  tv_expand_set_int(to, "axis", -1);
  if (widths.count == 0) {
    tv_expand_set_int(to, "num_outputs", 3);
  }
  tv_value *parts[] = {tv_expand_result(to, 0), tv_expand_result(to, 1), tv_expand_result(to, 2)};
  given.has_key_per_query = true;
  given.query = split_heads(to, parts[0]);
  given.key = split_heads(to, parts[1]);
  given.value = split_heads(to, parts[2]);
  given.past_key = past != NULL ? pick(to, past, 0, 0) : NULL;
  given.past_value = past != NULL ? pick(to, past, 0, 1) : NULL;
  tv_value *present[2];
  attend(to, &given, tv_expand_wants(to, 1) ? present : NULL);
  if (tv_expand_wants(to, 1)) {
    tv_value *keys = TV_EMIT(to, "Unsqueeze", present[0], TV_INTS(to, 0));
    tv_expand_output(to, 1, join(to, keys, TV_EMIT(to, "Unsqueeze", present[1], TV_INTS(to, 0))));
  }
  return TV_OK;
}

static tv_status adapt_attention(tv_expansion *to) {
  enum { INPUT, WEIGHTS, BIAS, PADDING, PAST, SCORE_BIAS };
  tv_value *projected = TV_EMIT(to, "MatMul", tv_expand_input(to, INPUT), tv_expand_input(to, WEIGHTS));
  projected = tv_expand_input(to, BIAS) != NULL ? TV_EMIT(to, "Add", projected, tv_expand_input(to, BIAS))
                                                : projected;
  const operands given = {.padding = tv_expand_input(to, PADDING),
                          .bias = tv_expand_input(to, SCORE_BIAS),
                          .floats = tv_expand_input(to, INPUT)};
  return attend_to_projection(to, projected, given, tv_expand_input(to, PAST));
}

static tv_status adapt_quantized_attention(tv_expansion *to) {
  enum { INPUT, WEIGHTS, BIAS, INPUT_SCALE, WEIGHT_SCALE, PADDING, INPUT_ZERO, WEIGHT_ZERO, PAST };
  const operands given = {.padding = tv_expand_input(to, PADDING), .floats = tv_expand_input(to, BIAS)};
  tv_value *scale = TV_EMIT(to, "Mul", tv_expand_input(to, INPUT_SCALE), tv_expand_input(to, WEIGHT_SCALE));
  tv_value *sums = TV_EMIT(to, "MatMulInteger", tv_expand_input(to, INPUT), tv_expand_input(to, WEIGHTS),
                           tv_expand_input(to, INPUT_ZERO), tv_expand_input(to, WEIGHT_ZERO));
  tv_value *scaled = TV_EMIT(to, "Mul", tv_expand_cast_like(to, sums, given.floats), scale);
  return attend_to_projection(to, TV_EMIT(to, "Add", scaled, tv_expand_input(to, BIAS)), given,
                              tv_expand_input(to, PAST));
}

// Q, K or V of MultiHeadAttention. It comes as rows, already in heads, or packed with others in five axes.
static tv_value *multi_head_operand(tv_expansion *to, int which) {
  enum { QUERY, KEY, VALUE, BIAS };
  int source = which;
  while (tv_expand_input(to, source) == NULL) {
    source--;
  }
  tv_value *value = tv_expand_input(to, source);
  if (rank_of(value) == 4) {
    return value;
  }
  if (source != which || rank_of(value) == 5) {
    value = TV_EMIT(to, "Reshape", pick(to, value, 3, which - source), TV_INTS(to, 0, 0, -1));
  }
  if (tv_expand_input(to, BIAS) != NULL) {
    // The parts of Q and K are equally wide, and that of V ends the vector.
    tv_value *width = tv_expand_sizes(to, value, 2, 3);
    tv_value *start = TV_EMIT(to, "Mul", width, TV_INTS(to, which == VALUE ? -1 : which));
    tv_value *end = which == VALUE ? TV_INTS(to, INT64_MAX) : TV_EMIT(to, "Add", start, width);
    value = TV_EMIT(to, "Add", value, TV_EMIT(to, "Slice", tv_expand_input(to, BIAS), start, end));
  }
  return split_heads(to, value);
}

static bool keeps_rows(const tv_node *node) {
  return node != NULL &&
         (tv_op_is(node->op, NULL, "MatMul") || tv_op_is(node->op, TV_MICROSOFT, "MatMulNBits") ||
          tv_op_is(node->op, NULL, "RotaryEmbedding") || tv_op_is(node->op, NULL, "Identity")) &&
         rank_of(tv_node_input(node, 0)) == 3;
}

// Goes back through the operators by which a decoder projects its queries and keys.
static const tv_value *origin_of_rows(const tv_value *value) {
  while (rank_of(value) == 3 && keeps_rows(value->producer)) {
    value = tv_node_input(value->producer, 0);
  }
  return value;
}

static bool have_same_rows(const tv_value *query, const tv_value *key) {
  return key == NULL || origin_of_rows(query) == origin_of_rows(key);
}

static tv_status adapt_multi_head_attention(tv_expansion *to) {
  enum { PADDING = 4, SCORE_BIAS, PAST_KEY, PAST_VALUE, PAST_LENGTH, CACHE_INDIRECTION };
  TV_TRY(check_heads(to));
  if (tv_expand_input(to, PAST_LENGTH) != NULL || tv_expand_input(to, CACHE_INDIRECTION) != NULL) {
    return tv_fail(TV_UNSUPPORTED,
                   "past_sequence_length and cache_indirection are not supported: export with a "
                   "cache that grows");
  }
  operands given = {.padding = tv_expand_input(to, PADDING),
                    .bias = tv_expand_input(to, SCORE_BIAS),
                    .past_key = tv_expand_input(to, PAST_KEY),
                    .past_value = tv_expand_input(to, PAST_VALUE),
                    .floats = tv_expand_input(to, 0)};
  given.has_key_per_query = have_same_rows(tv_expand_input(to, 0), tv_expand_input(to, 1));
  given.query = multi_head_operand(to, 0);
  given.key = multi_head_operand(to, 1);
  given.value = multi_head_operand(to, 2);
  tv_value *present[2] = {0};
  attend(to, &given, tv_expand_wants(to, 1) || tv_expand_wants(to, 2) ? present : NULL);
  tv_expand_output(to, 1, present[0]);
  tv_expand_output(to, 2, present[1]);
  return TV_OK;
}

static tv_status adapt_rotary(tv_expansion *to) {
  enum { X, POSITIONS, COS, SIN };
  tv_value *x = tv_expand_input(to, X);
  tv_value *positions = tv_expand_input(to, POSITIONS);
  if (rank_of(positions) == 0 || rank_of(positions) == 1) {
    // One number is where every sequence goes on.
    tv_value *start = TV_EMIT(to, "Reshape", positions, TV_INTS(to, 1, 1));
    positions = TV_EMIT(to, "Add", start, count_to(to, tv_expand_sizes(to, x, -2, -1)));
  }
  // Without a count of heads, the tables' width tells how wide one is.
  const bool finds_heads = tv_node_int(to->node, "num_heads") == 0 && rank_of(x) == 3;
  tv_value *heads = x;
  if (finds_heads) {
    tv_value *depth = TV_EMIT(to, "Mul", tv_expand_sizes(to, tv_expand_input(to, COS), 1, 2), TV_INTS(to, 2));
    heads = swap_heads_and_tokens(to, TV_EMIT(to, "Reshape", x, join(to, TV_INTS(to, 0, 0, -1), depth)));
  }
  tv_value *y =
      TV_EMIT(to, "RotaryEmbedding", heads, tv_expand_input(to, COS), tv_expand_input(to, SIN), positions);
  tv_expand_copy(to, "interleaved num_heads rotary_embedding_dim");
  tv_expand_output(
      to, 0, finds_heads ? TV_EMIT(to, "Reshape", swap_heads_and_tokens(to, y), TV_INTS(to, 0, 0, -1)) : y);
  return TV_OK;
}

// Splices in the graph of that attribute, if there is one.
static tv_value *modify(tv_expansion *to, const char *attribute, tv_value *value) {
  tv_node *node = to->node;
  const tv_attribute *body = tv_node_attribute(node, attribute);
  if (body == NULL || value == NULL) {
    return value;
  }
  if (body->graph->inputs.count != 1 + (size_t)node->capture_count || body->graph->outputs.count != 1) {
    tv_expand_check(to, tv_fail(TV_MODEL_ERROR, "'%s' must have one input and one output", attribute));
    return NULL;
  }
  tv_value **inputs = TV_REGION_NEW(&node->graph->region, tv_value *, 1 + node->capture_count);
  const char *prefix = tv_region_format(&node->graph->region, "%s/%s/", node->name, attribute);
  if (!tv_expand_check(to, inputs != NULL && prefix != NULL ? TV_OK : tv_out_of_memory())) {
    return NULL;
  }
  for (int index = 0; inputs != NULL && index <= node->capture_count; index++) {
    inputs[index] = index == 0 ? value : node->inputs[node->input_count + index - 1].value;
  }
  tv_value *result = NULL;
  return tv_expand_check(to, tv_graph_inline(node->graph, node, prefix, body->graph, inputs, &result))
             ? result
             : NULL;
}

static tv_value *repeat_heads(tv_expansion *to, tv_value *shared, tv_value *query) {
  tv_value *repeats = TV_EMIT(to, "Div", tv_expand_sizes(to, query, 1, 2), tv_expand_sizes(to, shared, 1, 2));
  tv_value *wide = TV_EMIT(to, "Expand", TV_EMIT(to, "Unsqueeze", shared, TV_INTS(to, 2)),
                           join(to, repeats, TV_INTS(to, 1, 1)));
  tv_value *result = TV_EMIT(to, "Reshape", wide,
                             join(to, tv_expand_sizes(to, query, 0, 2), tv_expand_sizes(to, shared, 2, 4)));
  tv_expand_set_int(to, "allowzero", 1);
  return result;
}

// The optimiser makes one step of this again if the modifiers are masks, factors or a soft cap.
static tv_status adapt_flex_attention(tv_expansion *to) {
  tv_value *query = tv_expand_input(to, 0);
  const tv_dtype dtype = query->fact.type.dtype;
  const int64_t asked = tv_node_int(to->node, "softmax_precision");
  const tv_dtype usual = dtype == TV_FLOAT64 ? TV_FLOAT64 : TV_FLOAT32;
  const tv_dtype precision = asked != 0 ? (tv_dtype)asked : usual;
  tv_value *key =
      tv_expand_transpose(to, repeat_heads(to, tv_expand_input(to, 1), query), &(tv_order){{0, 1, 3, 2}}, 4);
  tv_value *scores =
      TV_EMIT(to, "MatMul", tv_expand_cast(to, query, precision), tv_expand_cast(to, key, precision));
  if (tv_node_attribute(to->node, "scale") != NULL) {
    scores = TV_EMIT(to, "Mul", scores, tv_expand_scalar(to, precision, tv_node_float(to->node, "scale")));
  } else {
    scores = TV_EMIT(to, "Div", scores,
                     TV_EMIT(to, "Sqrt", tv_expand_cast(to, tv_expand_sizes(to, query, 3, 4), precision)));
  }
  tv_value *weights = modify(to, "prob_mod", TV_EMIT(to, "Softmax", modify(to, "score_mod", scores)));
  tv_value *value = tv_expand_cast(to, repeat_heads(to, tv_expand_input(to, 2), query), precision);
  tv_expand_output(to, 0, tv_expand_cast(to, TV_EMIT(to, "MatMul", weights, value), dtype));
  return TV_OK;
}

#define IN(name) TV_PORT(name, TV_FLOATS, 0, 0)
#define MAYBE(name) TV_PORT(name, TV_FLOATS, 0, TV_OPTIONAL)
#define INTEGERS(name) TV_PORT(name, TV_ONLY(TV_INT32), 0, TV_OPTIONAL)
#define BYTES(name, flags) TV_PORT(name, TV_ONLY(TV_INT8) | TV_ONLY(TV_UINT8), 0, flags)
// clang-format off
#define HEAD_ATTRIBUTES \
  {TV_REQUIRED("num_heads", INT)}, {TV_FLOAT("mask_filter_value", -10000.0F)}, {TV_FLOAT("scale", 0.0F)}, \
  {TV_INT("unidirectional", 0)}
#define PROJECTION_ATTRIBUTES \
  HEAD_ATTRIBUTES, {TV_INT("do_rotary", 0), .choices = "0"}, {TV_INT("past_present_share_buffer", 0), .choices = "0"}
// clang-format on

static const tv_adapter adapters[] = {
    {{TV_FOREIGN("Attention"),
      .inputs = TV_PORTS(IN("input"), IN("weights"), MAYBE("bias"), INTEGERS("mask_index"), MAYBE("past"),
                         MAYBE("attention_bias"), INTEGERS("past_sequence_length")),
      .outputs = TV_PORTS(IN("output"), MAYBE("present")),
      .attributes = TV_ATTRIBUTES(PROJECTION_ATTRIBUTES, {TV_MAYBE("qkv_hidden_sizes", INTS)},
                                  {TV_INT("rotary_embedding_dim", 0)})},
     .adapt = adapt_attention},
    {{TV_FOREIGN("QAttention"),
      .inputs = TV_PORTS(BYTES("input", 0), BYTES("weight", 0), IN("bias"), IN("input_scale"),
                         IN("weight_scale"), INTEGERS("mask_index"), BYTES("input_zero_point", TV_OPTIONAL),
                         BYTES("weight_zero_point", TV_OPTIONAL), MAYBE("past")),
      .outputs = TV_PORTS(IN("output"), MAYBE("present")),
      .attributes = TV_ATTRIBUTES(PROJECTION_ATTRIBUTES)},
     .adapt = adapt_quantized_attention},
    {{TV_FOREIGN("MultiHeadAttention"),
      .inputs =
          TV_PORTS(IN("query"), MAYBE("key"), MAYBE("value"), MAYBE("bias"), INTEGERS("key_padding_mask"),
                   MAYBE("attention_bias"), MAYBE("past_key"), MAYBE("past_value"),
                   INTEGERS("past_sequence_length"), INTEGERS("cache_indirection")),
      .outputs = TV_PORTS(IN("output"), MAYBE("present_key"), MAYBE("present_value"), MAYBE("qk")),
      .attributes = TV_ATTRIBUTES(HEAD_ATTRIBUTES)},
     .adapt = adapt_multi_head_attention},
    {{TV_FOREIGN("RotaryEmbedding"),
      .inputs = TV_PORTS(IN("input"), TV_PORT("position_ids", TV_ONLY(TV_INT64), 0, 0), IN("cos_cache"),
                         IN("sin_cache")),
      .outputs = TV_PORTS(IN("output")),
      .attributes = TV_ATTRIBUTES({TV_INT("interleaved", 0)},
                                  {TV_INT("is_packed_batching", 0), .choices = "0"}, {TV_INT("num_heads", 0)},
                                  {TV_INT("rotary_embedding_dim", 0)}, {TV_FLOAT("scale", 1.0F)})},
     .adapt = adapt_rotary},
    {{"FlexAttention", "ai.onnx.preview", .since = 1, .inputs = TV_PORTS(IN("Q"), IN("K"), IN("V")),
      .outputs = TV_PORTS(IN("Y")),
      .attributes = TV_ATTRIBUTES({TV_MAYBE("prob_mod", GRAPH)}, {TV_MAYBE("scale", FLOAT)},
                                  {TV_MAYBE("score_mod", GRAPH)},
                                  {TV_MAYBE("softmax_precision", INT), .choices = "1|10|11|16"})},
     .adapt = adapt_flex_attention},
};

TV_DEFINE_ADAPTERS(attention, adapters);
