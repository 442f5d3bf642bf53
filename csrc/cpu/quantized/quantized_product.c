// The quantised convolutions and matrix products. This file settles layouts, weights and operands. The
// product layer computes, for a convolution by way of integer_conv.h.
#include "cpu/quantized/quantized_product.h"

#include "base/memory.h"
#include "cpu/micro/quantize.h"
#include "cpu/quantized/integer_depthwise.h"
#include "cpu/quantized/quantized_operands.h"
#include "ops/fused.h"

typedef struct product_plan {
  bool plain;
  bool is_conv;
  tv_gemm gemm;  // Without its addresses, but for packed weights.
  tv_gemm_stack stack;
  tv_floats parts;
  tv_integer_conv conv;
} product_plan;

static bool is_byte(tv_dtype dtype) {
  return dtype == TV_INT8 || dtype == TV_UINT8;
}

// Whether the integer kernels can compute a node whose inputs are certainly or, at worst, these.
static bool suits_integers(const tv_node *node, const tv_fact *const *facts) {
  if (tv_quantized_is_conv(node) || node->op->domain != NULL) {
    return true;
  }
  bool suits = is_byte(node->outputs[0]->fact.type.dtype) || node->outputs[0]->fact.type.dtype == TV_INT32;
  for (tv_quantized_role role = TV_QUANTIZED_X; role <= TV_QUANTIZED_Y_ZERO_POINT; role++) {
    const int position = tv_quantized_position(node, role);
    const tv_fact *fact = position < node->input_count ? facts[position] : NULL;
    const bool by_column = role == TV_QUANTIZED_W_SCALE || role == TV_QUANTIZED_W_ZERO_POINT;
    if (role == TV_QUANTIZED_X || role == TV_QUANTIZED_W) {
      suits &= fact != NULL && is_byte(fact->type.dtype);
    } else if (fact != NULL) {
      suits &= tv_fact_count(fact) == 1 || (by_column && fact->type.shape.rank == 1);
    }
  }
  return suits;
}

static tv_status prepare_product(tv_prepare *prepare) {
  tv_quantized_operands *state = prepare->state;
  const tv_node *node = prepare->node;
  const tv_fact *facts[TV_QUANTIZED_ROLE_COUNT] = {0};
  for (int role = 0; role < TV_QUANTIZED_ROLE_COUNT; role++) {
    state->positions[role] = tv_quantized_position(node, role);
    facts[role] = tv_node_input(node, role) != NULL ? &tv_node_input(node, role)->fact : NULL;
  }
  const int weights = state->positions[TV_QUANTIZED_W];
  if (suits_integers(node, facts) && (tv_quantized_is_conv(node) || facts[weights]->type.shape.rank == 2)) {
    state->weights = tv_prepare_take(prepare, weights);
  }
  tv_quantized_settle(state, node, tv_fused_epilogue(node), tv_quantized_sum_of(node));
  return TV_OK;
}

static tv_status resize_conv(tv_resize *resize, const tv_tensor *w) {
  const tv_quantized_operands *state = resize->state;
  product_plan *plan = resize->plan;
  tv_integer_conv *conv = &plan->conv;
  tv_tensor *x = resize->inputs[0];
  const int64_t groups = tv_node_int(resize->node, "group");
  tv_integer_conv_require_readable(x, tv_integer_conv_is_depthwise(groups, w->dims[1], w->dims[0]));
  if (plan->gemm.residual.dtype != TV_UNDEFINED) {
    tv_tensor_set_order(resize->inputs[TV_QUANTIZED_RESIDUAL], tv_order_channels_last(x->rank));
  }
  tv_tensor_set_order(resize->outputs[0], tv_order_channels_last(x->rank));
  *conv = tv_integer_conv_describe(x, w, groups);
  TV_TRY(tv_window_resolve(resize->node, x, w, false, &conv->window));
  TV_TRY(tv_integer_conv_settle(conv, &plan->gemm, resize->region));
  plan->gemm.c.map.stride = tv_resize_allow_gaps(resize, 1);
  resize->algorithm = conv->depthwise ? "int8 depthwise" : plan->gemm.kernel->name;
  resize->worker_scratch_bytes = conv->scratch_bytes;
  if (state->weights != NULL) {
    return tv_quantized_pack(resize, state, &conv->filter, conv->depthwise, &plan->gemm);
  }
  resize->scratch_bytes = tv_quantized_packed_bytes(&conv->filter, conv->depthwise);
  return TV_OK;
}

// In bytes, along the batch axis that is so far from the last, of a dense stack of matrices.
static int64_t batch_stride(const tv_tensor *tensor, int place) {
  const int axis = tensor->rank - 2 - place;
  return axis >= 0 && tensor->dims[axis] > 1 ? tensor->strides[axis] : 0;
}

// Gives each of several matrices of weights a product of its own.
static void describe_stack(const tv_tensor *x, const tv_tensor *w, const tv_tensor *y, product_plan *plan) {
  tv_gemm *gemm = &plan->gemm;
  plan->stack.rank = y->rank - 1 - (x->rank > 1);
  gemm->rows = x->rank > 1 ? x->dims[x->rank - 2] : 1;
  int64_t results = gemm->rows * gemm->columns;
  for (int place = 1; place <= plan->stack.rank; place++) {
    const int axis = plan->stack.rank - place;
    plan->stack.axes[axis] = (struct tv_gemm_axis){
        .size = y->dims[axis],
        .a = batch_stride(x, place),
        .b = batch_stride(w, place),
        .c = results * tv_real_size(y->dtype),
        .residual = gemm->residual.dtype != TV_UNDEFINED ? results * tv_real_size(gemm->residual.dtype) : 0};
    results *= y->dims[axis];
  }
}

static tv_status resize_matmul(tv_resize *resize, const tv_tensor *w) {
  const tv_quantized_operands *state = resize->state;
  product_plan *plan = resize->plan;
  tv_gemm *gemm = &plan->gemm;
  const tv_tensor *x = resize->inputs[0];
  const tv_tensor *y = resize->outputs[0];
  const bool transposed = tv_node_int(resize->node, "transB") != 0;
  gemm->depth = x->dims[x->rank - 1];
  gemm->columns = gemm->c.map.stride = gemm->residual.map.stride = w->rank > 1 ? y->dims[y->rank - 1] : 1;
  gemm->rows = tv_tensor_count(y) / gemm->columns;
  gemm->a = (tv_rows){x->dtype, NULL, {gemm->depth, NULL}};
  if (tv_dims_product(w->dims, 0, w->rank - 2) > 1) {
    describe_stack(x, w, y, plan);
  }
  const tv_gemm_matrix b =
      tv_gemm_strided(w->dtype, NULL, transposed ? 1 : gemm->columns, transposed ? gemm->depth : 1);
  if (state->weights != NULL) {
    gemm->kernel = tv_gemm_choose_int8(1, gemm->depth, gemm->columns);
    const tv_int8_filter filter = tv_int8_filter_of(gemm->kernel, &b, gemm->depth, gemm->columns);
    TV_TRY(tv_quantized_pack(resize, state, &filter, false, gemm));
  } else {
    gemm->b = b;
  }
  tv_gemm_plan_step(resize, gemm);
  return TV_OK;
}

static tv_status resize_product(tv_resize *resize) {
  const tv_quantized_operands *state = resize->state;
  product_plan *plan = resize->plan;
  const tv_tensor *w = resize->inputs[state->positions[TV_QUANTIZED_W]];
  const tv_tensor *y = resize->outputs[0];
  const tv_tensor *residual =
      resize->input_count > TV_QUANTIZED_RESIDUAL ? resize->inputs[TV_QUANTIZED_RESIDUAL] : NULL;
  plan->plain = !suits_integers(resize->node, resize->infer->inputs);
  if (tv_tensor_count(y) == 0) {
    return TV_OK;
  }
  if (plan->plain) {
    resize->worker_scratch_bytes = tv_quantized_matmul_plain_scratch(resize->inputs[0], w);
    return TV_OK;
  }
  plan->is_conv = tv_quantized_is_conv(resize->node);
  plan->stack.rank = 0;
  plan->parts = tv_node_floats(resize->node, "parts");
  plan->gemm = (tv_gemm){.kernel = tv_gemm_find_int8(),
                         .c = {.dtype = y->dtype},
                         .residual = {.dtype = residual != NULL ? residual->dtype : TV_UNDEFINED},
                         .epilogue = &state->epilogue,
                         .quantization = &state->quantization};
  TV_TRY(plan->is_conv ? resize_conv(resize, w) : resize_matmul(resize, w));
  resize->flops = 2 * (double)tv_tensor_count(y) * (double)plan->gemm.depth;
  return TV_OK;
}

// Links the parts of a merged product to the first.
static void add_parts(tv_floats numbers, tv_gemm_quantization *parts) {
  for (int64_t index = 0; index < numbers.count; index += TV_ROUNDING_NUMBERS, parts++) {
    const float *part = numbers.items + index;
    parts[1] = parts[0];
    parts[1].product_scale = part[TV_ROUNDING_PRODUCT_SCALE];
    parts[1].product_low = part[TV_ROUNDING_PRODUCT_LOW];
    parts[1].product_high = part[TV_ROUNDING_PRODUCT_HIGH];
    parts[1].c_scale = part[TV_ROUNDING_Y_SCALE];
    parts[1].c_zero_point = (int32_t)part[TV_ROUNDING_Y_ZERO_POINT];
    parts[0].next = &parts[1];
    parts[0].next_column = (int64_t)part[TV_ROUNDING_FIRST_UNIT] * TV_QUANTIZED_PART_UNIT;
  }
}

static void pack_panels(void *context, int64_t begin, int64_t end, int worker) {
  (void)worker;
  const tv_call *call = context;
  const tv_integer_conv *conv = &((const product_plan *)call->plan)->conv;
  (conv->depthwise ? tv_integer_depthwise_pack : tv_int8_filter_pack)(
      &conv->filter, tv_quantized_data(call->state, call, TV_QUANTIZED_W), (tv_span){begin, end},
      call->scratch);
}

static tv_status run_product(const tv_call *call) {
  const tv_quantized_operands *state = call->state;
  const product_plan *plan = call->plan;
  if (plan->plain) {
    tv_quantized_matmul_plain(call);
    return TV_OK;
  }
  tv_gemm_quantization parts[TV_QUANTIZED_MAX_PARTS];
  parts[0] = tv_quantized_gather(state, call);
  add_parts(plan->parts, parts);
  tv_gemm gemm = plan->gemm;
  gemm.a.data = tv_quantized_data(call->state, call, TV_QUANTIZED_X);
  gemm.c.data = call->outputs[0]->data;
  gemm.bias = tv_quantized_data(call->state, call, TV_QUANTIZED_BIAS);
  gemm.residual.data = tv_quantized_data(call->state, call, TV_QUANTIZED_RESIDUAL);
  gemm.quantization = parts;
  tv_gemm_lend(&gemm, call);
  if (!plan->is_conv) {
    gemm.b.data = state->weights != NULL ? gemm.b.data : tv_quantized_data(call->state, call, TV_QUANTIZED_W);
    tv_gemm_run(&gemm, &plan->stack);
    return TV_OK;
  }
  if (state->weights == NULL) {
    tv_parallel_range(call->team, plan->conv.panels, 2 * gemm.depth * plan->conv.panel_width + 1, pack_panels,
                      (void *)call);
    gemm.b.data = call->scratch;
  }
  tv_integer_conv_run(&plan->conv, &gemm);
  return TV_OK;
}

static bool has_float8(const tv_node *node) {
  bool found = false;
  for (int input = 0; input < node->input_count; input++) {
    found |= tv_node_input(node, input) != NULL &&
             tv_dtypes_have(TV_FLOAT8S, tv_node_input(node, input)->fact.type.dtype);
  }
  return found;
}

// clang-format off
#define PRODUCT(name)                                                                     \
  .op = (name), .state_size = sizeof(tv_quantized_operands), .plan_size = sizeof(product_plan),   \
  .prepare = prepare_product, .resize = resize_product, .run = run_product
#define CONV(name) PRODUCT(name), .strided_inputs = 1U << TV_QUANTIZED_X | 1U << TV_QUANTIZED_RESIDUAL
// clang-format on

static const tv_kernel kernels[] = {
    {CONV("ConvInteger")},
    {CONV("QLinearConv")},
    {CONV("QuantizedConv"), .domain = TV_DOMAIN},
    {PRODUCT("MatMulInteger")},
    {PRODUCT("QLinearMatMul"), .supports = has_float8},
    {PRODUCT("QLinearMatMul"), .floats_as = TV_FLOAT32},
    {PRODUCT("QuantizedMatMul"), .domain = TV_DOMAIN},
};

TV_DEFINE_KERNELS(quantized_product, kernels);
