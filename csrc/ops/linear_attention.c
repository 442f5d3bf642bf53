// Attention without a softmax: each head keeps a matrix that every token writes to and reads from. And
// the short convolution that such layers start with.
#include "ops/linear_attention.h"

#include <inttypes.h>
#include <string.h>

#include "base/checked.h"
#include "ops/attention.h"
#include "ops/registry.h"

static tv_status check_rule(const tv_infer *infer, int input, const char *word) {
  const char *rule = tv_node_text(infer->node, "update_rule");
  const bool needed = strstr(rule, word) != NULL;
  if (needed != (tv_infer_input(infer, input) != NULL)) {
    return tv_fail(TV_MODEL_ERROR, "update_rule '%s' %s input '%s'", rule, needed ? "needs" : "takes no",
                   tv_op_input(infer->node->op, input)->name);
  }
  return TV_OK;
}

// The input is (batch, length, one size or the other).
static tv_status check_gate(const tv_infer *infer, int input, const tv_heads_shape *query, tv_dim one,
                            tv_dim other) {
  if (tv_infer_input(infer, input) == NULL) {
    return TV_OK;
  }
  const tv_dim size =
      tv_dim_differ(tv_shape_dim(tv_infer_shape(infer, input), 2), one) ? other : tv_dim_unknown();
  return tv_infer_check_shape(infer, input, &(tv_shape){3, {query->batch, query->length, size}});
}

static tv_status check_heads(const tv_node *node) {
  const int64_t queries = tv_node_int(node, "q_num_heads");
  const int64_t keys = tv_node_int(node, "kv_num_heads");
  const int64_t values = tv_node_int(node, "v_num_heads");
  if (queries <= 0 || keys <= 0 || values < 0 || tv_max(queries, values) > TV_MAX_ELEMENTS ||
      queries % keys != 0 || (values > 0 && (queries != keys || values % keys != 0))) {
    return tv_fail(TV_MODEL_ERROR,
                   "q_num_heads, kv_num_heads and v_num_heads are %" PRId64 ", %" PRId64 " and %" PRId64
                   ": either the first or the last may be a multiple of the second",
                   queries, keys, values);
  }
  return TV_OK;
}

static tv_status infer_linear_attention(tv_infer *infer) {
  TV_TRY(check_heads(infer->node));
  TV_TRY(check_rule(infer, TV_LINEAR_DECAY, "gated"));
  TV_TRY(check_rule(infer, TV_LINEAR_BETA, "delta"));
  const bool more_values = tv_node_int(infer->node, "v_num_heads") > 0;
  tv_heads_shape query;
  tv_heads_shape value;
  TV_TRY(tv_infer_check_rank(infer, TV_LINEAR_QUERY, 3, 3));
  TV_TRY(tv_infer_heads(infer, TV_LINEAR_QUERY, "q_num_heads", &query));
  const tv_dim key_width =
      tv_dim_multiply(infer->dims, tv_dim_of(tv_node_int(infer->node, "kv_num_heads")), query.depth);
  TV_TRY(tv_infer_check_shape(infer, TV_LINEAR_KEY, &(tv_shape){3, {query.batch, query.length, key_width}}));
  TV_TRY(tv_infer_check_shape(infer, TV_LINEAR_VALUE,
                              &(tv_shape){3, {query.batch, query.length, tv_dim_unknown()}}));
  TV_TRY(tv_infer_heads(infer, TV_LINEAR_VALUE, more_values ? "v_num_heads" : "kv_num_heads", &value));
  TV_TRY(check_gate(infer, TV_LINEAR_DECAY, &query, value.heads,
                    tv_dim_multiply(infer->dims, value.heads, query.depth)));
  TV_TRY(check_gate(infer, TV_LINEAR_BETA, &query, value.heads, tv_dim_of(1)));
  const tv_shape state = {4, {query.batch, value.heads, query.depth, value.depth}};
  TV_TRY(tv_infer_check_shape(infer, TV_LINEAR_PAST, &state));

  const tv_dim width = tv_dim_multiply(infer->dims, more_values ? value.heads : query.heads, value.depth);
  tv_infer_set_output(infer, TV_LINEAR_OUTPUT, &(tv_shape){3, {query.batch, query.length, width}});
  tv_infer_set_output(infer, TV_LINEAR_PRESENT, &state);
  tv_infer_set_output(infer, TV_LINEAR_STATES,
                      &(tv_shape){5, {query.batch, query.length, value.heads, query.depth, value.depth}});
  for (int output = TV_LINEAR_PRESENT; output < infer->output_count; output++) {
    if (tv_infer_input(infer, TV_LINEAR_PAST) == NULL) {
      infer->outputs[output].type.dtype = infer->inputs[TV_LINEAR_QUERY]->type.dtype;
    }
  }
  return TV_OK;
}

static tv_status infer_causal_conv(tv_infer *infer) {
  enum { INPUT, WEIGHTS, BIAS, PAST };
  TV_TRY(tv_infer_check_rank(infer, INPUT, 3, 3));
  const tv_shape *input = tv_infer_shape(infer, INPUT);
  const tv_dim channels = tv_shape_dim(input, 1);
  const tv_dim taps = tv_shape_dim(tv_infer_shape(infer, WEIGHTS), 2);
  const tv_attribute *given = tv_node_attribute(infer->node, "dilation");
  const int64_t dilation = given != NULL ? given->integer : 1;
  TV_TRY(tv_infer_check_shape(infer, WEIGHTS, &(tv_shape){3, {channels, tv_dim_of(1), taps}}));
  TV_TRY(tv_infer_check_shape(infer, BIAS, &(tv_shape){1, {channels}}));
  if (dilation < 1 ||
      (tv_dim_is_known(taps) && (taps.value < 1 || taps.value - 1 > TV_MAX_ELEMENTS / dilation))) {
    return tv_fail(TV_MODEL_ERROR, "no window has %s taps that are %" PRId64 " apart",
                   tv_dim_phrase(taps).text, dilation);
  }
  const tv_dim history =
      tv_dim_multiply(infer->dims, tv_dim_subtract(infer->dims, taps, tv_dim_of(1)), tv_dim_of(dilation));
  const tv_shape state = {3, {tv_shape_dim(input, 0), channels, history}};
  tv_infer_set_output(infer, 0, input);
  tv_infer_set_output(infer, 1, &state);
  return tv_infer_check_shape(infer, PAST, &state);
}

#define TOKENS(name, flags) TV_PORT(name, TV_FLOATS_TO_32, 'T', flags)
#define STATE(name, flags) TV_PORT(name, TV_FLOATS_TO_32, 'S', flags)
// clang-format off
#define LINEAR_ATTENTION                                                                                \
  .name = "LinearAttention", .infer = infer_linear_attention,                                           \
  .summary = "Attention through a recurrent state, with optional decay and the delta rule.",            \
  .inputs = TV_PORTS(TOKENS("query", 0), TOKENS("key", 0), TOKENS("value", 0),                          \
                     STATE("past_state", TV_OPTIONAL), TOKENS("decay", TV_OPTIONAL), TOKENS("beta", TV_OPTIONAL))
#define LINEAR_ATTRIBUTES                                                                               \
  {TV_INT("chunk_size", 64)}, {TV_REQUIRED("kv_num_heads", INT)}, {TV_REQUIRED("q_num_heads", INT)},    \
  {TV_FLOAT("scale", 0.0F)}, {TV_TEXT("update_rule", "gated_delta"), .choices = "linear|gated|delta|gated_delta"}
// clang-format on

static const tv_op ops[] = {
    {LINEAR_ATTENTION, .since = 27, .outputs = TV_PORTS(TOKENS("output", 0), STATE("present_state", 0)),
     .attributes = TV_ATTRIBUTES(LINEAR_ATTRIBUTES)},
    {LINEAR_ATTENTION, .since = 29,
     .outputs = TV_PORTS(TOKENS("output", 0), STATE("present_state", 0), STATE("states", TV_OPTIONAL)),
     .attributes = TV_ATTRIBUTES(LINEAR_ATTRIBUTES, {TV_INT("v_num_heads", 0)})},
    {.name = "CausalConvWithState",
     .since = 27,
     .summary = "Convolves each channel with its own past, which is carried from call to call.",
     .infer = infer_causal_conv,
     .inputs = TV_PORTS(TOKENS("input", 0), TOKENS("weight", 0), TOKENS("bias", TV_OPTIONAL),
                        TOKENS("past_state", TV_OPTIONAL)),
     .outputs = TV_PORTS(TOKENS("output", 0), TOKENS("present_state", 0)),
     .attributes = TV_ATTRIBUTES({TV_TEXT("activation", "none"), .choices = "none|silu|swish"},
                                 {TV_INT("dilation", 1), .since = 29})},
};

TV_DEFINE_OPS(linear_attention, ops);
