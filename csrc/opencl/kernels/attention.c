// Fused attention, and ONNX's Attention where it keeps no cache.
#include "tensor/attention.h"

#include "base/checked.h"
#include "opencl/kernels/common.h"
#include "ops/attention.h"

#define QUERIES 8  // The source's.
#define WANTED_GROUP_SIZE 64

enum { Y, Q, K, V, FIRST_MASK, OPERAND_COUNT = FIRST_MASK + TV_CL_MAX_MASKS };
_Static_assert(TV_CL_MAX_MASKS == TV_ATTENTION_MAX_MASKS, "the kernel takes every mask");

typedef struct attention_state {
  tv_cl_state base;
  size_t group_size;
} attention_state;

static bool is_fused(const tv_node *node) {
  return tv_op_attribute(node->op, "guard") != NULL;
}

static bool supports_standard(const tv_node *node) {
  const tv_value *mask = tv_node_input(node, TV_ATTENTION_MASK);
  const tv_attribute *left = tv_node_attribute(node, "left_window_size");
  for (int input = TV_ATTENTION_PAST_KEY; input < node->input_count; input++) {
    if (node->inputs[input].value != NULL) {
      return false;
    }
  }
  return tv_cl_is_uniform(node) && (mask == NULL || !tv_dtype_is_integer(mask->fact.type.dtype)) &&
         (left == NULL || (left->integer < 0 && tv_node_int(node, "right_window_size") < 0));
}

static const char *mask_kind(const tv_node *node, int index) {
  static const char *const NAMES[] = {
      [TV_MASK_ADD] = "ADD", [TV_MASK_KEEP] = "KEEP", [TV_MASK_DROP] = "DROP"};
  const tv_value *mask = tv_node_input(node, TV_ATTENTION_MASK + index);
  if (mask == NULL) {
    return "ABSENT";
  }
  if (mask->fact.type.dtype == TV_FLOAT16) {
    return "ADD_HALF";
  }
  if (is_fused(node)) {
    return NAMES[tv_node_ints(node, "mask_kinds").items[index]];
  }
  return mask->fact.type.dtype == TV_BOOL ? "KEEP_OR_ADD" : "ADD";
}

static tv_status prepare_attention(tv_prepare *prepare) {
  attention_state *state = prepare->state;
  const tv_node *node = prepare->node;
  const int guard = is_fused(node) ? (int)tv_node_int(node, "guard") : TV_GUARD_EMPTY_ROWS;
  size_t allowed = WANTED_GROUP_SIZE;
  do {
    state->group_size = allowed;
    const tv_phrase definitions = tv_phrase_format(
        "#define MASK0 %s\n#define MASK1 %s\n#define MASK2 %s\n#define GUARD %d\n#define GROUP_SIZE %zu\n",
        mask_kind(node, 0), mask_kind(node, 1), mask_kind(node, 2), guard, allowed);
    TV_TRY(tv_cl_prepare(prepare, tv_cl_attention_source, definitions.text));
    allowed = tv_cl_group_size(state->base.kernel, allowed);
  } while (allowed < state->group_size);
  return TV_OK;
}

// (batch, length, heads * depth) as (batch, heads, length, depth).
static void split_heads(tv_tensor *view, int64_t heads) {
  if (view->rank == 3) {
    const int64_t depth = view->dims[2] / heads;
    *view = (tv_tensor){
        .rank = 4,
        .dims = {view->dims[0], heads, view->dims[1], depth},
        .strides = {view->strides[0], depth * view->strides[2], view->strides[1], view->strides[2]}};
  }
}

static int size_from_end(const tv_tensor *view, int back) {
  return back <= view->rank ? (int)view->dims[view->rank - back] : 1;
}

static int stride_from_end(const tv_tensor *view, int back) {
  return size_from_end(view, back) != 1 ? (int)view->strides[view->rank - back] : 0;
}

static void describe_layout(const tv_tensor *views, tv_cl_attention_arguments *attention) {
  enum { MATRIX_RANK = 2, HEADS = 3 };
  tv_cl_space *stack = &attention->stack;
  stack->rank = (int)tv_max(views[Y].rank - MATRIX_RANK, 1);
  stack->count = (int)tv_dims_product(views[Y].dims, 0, views[Y].rank - MATRIX_RANK);
  for (int operand = 0; operand < OPERAND_COUNT; operand++) {
    const tv_tensor *view = &views[operand];
    attention->matrices[operand] = (tv_cl_matrix){stride_from_end(view, 2), stride_from_end(view, 1)};
    for (int axis = 0; axis < stack->rank; axis++) {
      stack->dims[axis] = size_from_end(&views[Y], MATRIX_RANK + stack->rank - axis);
      stack->strides[operand][axis] = stride_from_end(view, MATRIX_RANK + stack->rank - axis);
    }
    if (operand == K || operand == V) {
      attention->head_strides[operand - K] = stride_from_end(view, HEADS);
      attention->head_shares[operand - K] =
          size_from_end(&views[Y], HEADS) / (int)tv_max(size_from_end(view, HEADS), 1);
      stack->strides[operand][stack->rank - 1] = 0;
    }
  }
}

static tv_status resize_attention(tv_resize *resize) {
  tv_cl_attention_arguments *attention = resize->plan;
  const tv_node *node = resize->node;
  tv_tensor views[OPERAND_COUNT] = {*resize->outputs[0]};
  for (int input = 0; input < resize->input_count && Q + input < OPERAND_COUNT; input++) {
    views[Q + input] = resize->inputs[input] != NULL ? *resize->inputs[input] : views[Q + input];
  }
  for (int operand = Y; operand <= V && !is_fused(node); operand++) {
    split_heads(&views[operand], tv_node_int(node, operand <= Q ? "q_num_heads" : "kv_num_heads"));
  }
  describe_layout(views, attention);
  attention->queries = size_from_end(&views[Y], 2);
  attention->keys = size_from_end(&views[V], 2);
  attention->depth = size_from_end(&views[Q], 1);
  attention->value_depth = size_from_end(&views[Y], 1);
  const tv_floats fills = tv_node_floats(node, "mask_fills");
  for (int mask = 0; mask < TV_CL_MAX_MASKS; mask++) {
    const bool may_be_short = !is_fused(node) && views[FIRST_MASK + mask].rank > 0;
    attention->mask_lengths[mask] =
        may_be_short ? size_from_end(&views[FIRST_MASK + mask], 1) : attention->keys;
    attention->mask_fills[mask] = mask < fills.count ? fills.items[mask] : -INFINITY;
  }
  const tv_attribute *scale = tv_node_attribute(node, "scale");
  attention->scale = scale != NULL ? scale->number : 1 / sqrtf((float)attention->depth);
  attention->softcap = tv_node_float(node, "softcap");
  attention->causal = tv_node_int(node, "is_causal") != 0;
  resize->flops = 2.0 * attention->stack.count * attention->queries * attention->keys *
                  (attention->depth + attention->value_depth);
  return TV_OK;
}

static tv_status run_attention(const tv_call *call) {
  const attention_state *state = call->state;
  const tv_cl_attention_arguments *attention = call->plan;
  const tv_tensor *operands[OPERAND_COUNT] = {call->outputs[0]};
  for (int operand = Q; operand < OPERAND_COUNT; operand++) {
    operands[operand] = tv_call_input(call, operand - Q);
  }
  const int64_t tiles = tv_divide_up(attention->queries, QUERIES) *
                        tv_divide_up(attention->value_depth, (int64_t)state->group_size);
  return tv_cl_enqueue(&(tv_cl_launch){.kernel = state->base.kernel,
                                       .arguments = attention,
                                       .argument_bytes = sizeof *attention,
                                       .operands = operands,
                                       .operand_count = OPERAND_COUNT,
                                       .groups = tiles * attention->stack.count,
                                       .group_size = state->group_size});
}

// clang-format off
#define ATTENTION                                                                                                       \
  .name = "attention", .dtypes = TV_CL_FLOATS, .strided_inputs = TV_ALL_INPUTS, .state_size = sizeof(attention_state), \
  .plan_size = sizeof(tv_cl_attention_arguments), .prepare = prepare_attention, .resize = resize_attention,            \
  .run = run_attention
// clang-format on

static const tv_kernel kernels[] = {
    {.op = "FusedAttention", .domain = TV_DOMAIN, ATTENTION},
    {.op = "Attention", .supports = supports_standard, ATTENTION},
};

TV_CL_DEFINE_KERNELS(attention, kernels);
