// The quantised convolutions and matrix products. This file settles layouts, weights and operands;
// integer_conv.h computes.
#include "cpu/quantized/quantized_product.h"

#include "base/memory.h"
#include "cpu/conv/conv.h"
#include "cpu/quantized/integer_conv.h"
#include "ops/fused.h"

// An image of so few channels is read as it comes, plane by plane, rather than copied to channels-last first.
enum { MAX_PLANES = 8 };

typedef struct product_state {
  tv_constant *weights;  // Or NULL if the kernel reads them on every run.
  int positions[TV_QUANTIZED_ROLE_COUNT];
  tv_integer_operands operands;  // What the attributes give.
} product_state;

typedef struct product_plan {
  bool plain;
  tv_integer_conv conv;
  const void *packed;
  int64_t batches;  // Matrices that each have weights of their own.
  int batch_rank;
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
  product_state *state = prepare->state;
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
  state->operands = (tv_integer_operands){.epilogue = tv_fused_epilogue(node),
                                          .sum_scale = tv_node_float(node, "sum_scale"),
                                          .sum_low = tv_node_float(node, "sum_low"),
                                          .sum_high = tv_node_float(node, "sum_high"),
                                          .residual_scale = tv_node_float(node, "residual_scale"),
                                          .residual_zero_point = tv_node_float(node, "residual_zero_point")};
  return TV_OK;
}

static tv_status describe_conv(tv_resize *resize, const tv_tensor *w, tv_integer_conv *conv) {
  tv_tensor *x = resize->inputs[0];
  const int64_t groups = tv_node_int(resize->node, "group");
  const int64_t taps = tv_dims_product(w->dims, 2, w->rank);
  if (x->dims[1] > MAX_PLANES) {
    tv_conv_require_channels_last(x);
  }
  if (resize->input_count > TV_QUANTIZED_RESIDUAL && resize->inputs[TV_QUANTIZED_RESIDUAL] != NULL) {
    tv_tensor_set_order(resize->inputs[TV_QUANTIZED_RESIDUAL], tv_order_channels_last(x->rank));
  }
  tv_tensor_set_order(resize->outputs[0], tv_order_channels_last(x->rank));
  *conv = (tv_integer_conv){.samples = x->dims[0],
                            .channels = x->dims[1],
                            .sample_stride = x->strides[0],
                            .channel_stride = x->strides[1],
                            .filter = {.groups = groups,
                                       .inputs = w->dims[1],
                                       .outputs = w->dims[0] / groups,
                                       .input_stride = taps,
                                       .output_stride = w->dims[1] * taps}};
  for (int axis = 2; axis < x->rank; axis++) {
    conv->x_strides[axis - 2] = x->strides[axis];
  }
  resize->flops = 2 * (double)tv_tensor_count(resize->outputs[0]) * (double)conv->filter.output_stride;
  return tv_window_resolve(resize->node, x, w, false, &conv->window);
}

static void describe_matmul(tv_resize *resize, const tv_tensor *w, product_plan *plan) {
  const tv_tensor *x = resize->inputs[0];
  const tv_tensor *y = resize->outputs[0];
  const bool transposed = tv_node_int(resize->node, "transB") != 0;
  const int64_t depth = x->dims[x->rank - 1];
  const int64_t columns = w->rank > 1 ? y->dims[y->rank - 1] : 1;
  plan->batch_rank = y->rank - (x->rank > 1) - (w->rank > 1);
  plan->batches =
      tv_dims_product(w->dims, 0, w->rank - 2) > 1 ? tv_dims_product(y->dims, 0, plan->batch_rank) : 1;
  const int64_t rows = tv_tensor_count(y) / columns / plan->batches;
  plan->conv = (tv_integer_conv){
      .window = {1, {{.input = rows, .output = rows, .kernel = 1, .stride = 1, .dilation = 1}}},
      .samples = 1,
      .channels = depth,
      .channel_stride = 1,
      .x_strides = {depth},
      .filter = {.groups = 1,
                 .inputs = depth,
                 .outputs = columns,
                 .input_stride = transposed ? 1 : columns,
                 .output_stride = transposed ? depth : 1}};
  resize->flops = 2 * (double)tv_tensor_count(y) * (double)depth;
}

static void pack_constant(const tv_tensor *source, const void *parameters, void *target) {
  const tv_integer_filter *filter = parameters;
  tv_integer_filter_pack(filter, source->data, 0, filter->groups * filter->panels, target);
}

static void unpack_constant(const void *packed, const void *parameters, const tv_tensor *source) {
  tv_integer_filter_unpack(parameters, packed, source->data);
}

static tv_status resize_product(tv_resize *resize) {
  const product_state *state = resize->state;
  product_plan *plan = resize->plan;
  const tv_tensor *w = resize->inputs[state->positions[TV_QUANTIZED_W]];
  plan->plain = !suits_integers(resize->node, resize->infer->inputs);
  if (plan->plain || tv_tensor_count(resize->outputs[0]) == 0) {
    return TV_OK;
  }
  plan->batches = 1;
  if (tv_quantized_is_conv(resize->node)) {
    TV_TRY(describe_conv(resize, w, &plan->conv));
  } else {
    describe_matmul(resize, w, plan);
  }
  plan->conv.x_is_signed = resize->inputs[0]->dtype == TV_INT8;
  plan->conv.filter.is_unsigned = w->dtype == TV_UINT8;
  TV_TRY(tv_integer_conv_settle(&plan->conv, resize->region));
  const tv_integer_filter *filter = &plan->conv.filter;
  const size_t bytes = tv_integer_filter_bytes(filter);
  resize->algorithm = filter->depthwise ? "int8 depthwise" : tv_dot_get()->name;
  resize->worker_scratch_bytes = plan->conv.scratch_bytes + (plan->batches > 1 ? bytes : 0);
  if (state->weights == NULL) {
    resize->scratch_bytes = plan->batches > 1 ? 0 : bytes;
    return TV_OK;
  }
  return tv_weights_pack(
      resize->weights, state->weights,
      &(tv_packing){pack_constant, filter, sizeof *filter, TV_UNDEFINED, bytes, .unpack = unpack_constant},
      &plan->packed);
}

static const tv_tensor *input_of(const tv_call *call, tv_quantized_role role) {
  return tv_call_input(call, ((const product_state *)call->state)->positions[role]);
}

static const void *data_of(const tv_call *call, tv_quantized_role role) {
  return input_of(call, role) != NULL ? input_of(call, role)->data : NULL;
}

static float scale_of(const tv_call *call, tv_quantized_role role) {
  return input_of(call, role) != NULL ? *(const float *)data_of(call, role) : 1;
}

static int32_t zero_point_of(const tv_call *call, tv_quantized_role role) {
  const tv_tensor *tensor = input_of(call, role);
  if (tensor == NULL) {
    return 0;
  }
  return tensor->dtype == TV_INT8 ? *(const int8_t *)tensor->data : *(const uint8_t *)tensor->data;
}

static int64_t stride_of(const tv_call *call, tv_quantized_role role) {
  return input_of(call, role) != NULL && tv_tensor_count(input_of(call, role)) > 1;
}

static tv_integer_operands gather_operands(const tv_call *call) {
  tv_integer_operands operands = ((const product_state *)call->state)->operands;
  operands.x = data_of(call, TV_QUANTIZED_X);
  operands.x_zero_point = zero_point_of(call, TV_QUANTIZED_X_ZERO_POINT);
  operands.x_scale = scale_of(call, TV_QUANTIZED_X_SCALE);
  operands.w_zero_points = data_of(call, TV_QUANTIZED_W_ZERO_POINT);
  operands.w_zero_point_stride = stride_of(call, TV_QUANTIZED_W_ZERO_POINT);
  operands.w_scales = data_of(call, TV_QUANTIZED_W_SCALE);
  operands.w_scale_stride = stride_of(call, TV_QUANTIZED_W_SCALE);
  operands.bias = data_of(call, TV_QUANTIZED_BIAS);
  operands.shifts = data_of(call, TV_QUANTIZED_SHIFT);
  operands.residual = data_of(call, TV_QUANTIZED_RESIDUAL);
  operands.residual_dtype =
      operands.residual != NULL ? input_of(call, TV_QUANTIZED_RESIDUAL)->dtype : TV_UNDEFINED;
  operands.y = call->outputs[0]->data;
  operands.y_dtype = call->outputs[0]->dtype;
  operands.y_scale = scale_of(call, TV_QUANTIZED_Y_SCALE);
  operands.y_zero_point = zero_point_of(call, TV_QUANTIZED_Y_ZERO_POINT);
  return operands;
}

static void multiply_batch(void *context, int64_t batch, int worker) {
  const tv_call *call = context;
  const product_plan *plan = call->plan;
  const tv_integer_filter *filter = &plan->conv.filter;
  const tv_tensor *w = input_of(call, TV_QUANTIZED_W);
  const tv_tensor *y = call->outputs[0];
  tv_integer_operands operands = gather_operands(call);
  char *scratch = tv_call_worker_scratch(call, worker);
  tv_integer_filter_pack(
      filter, (const uint8_t *)w->data + tv_quantized_batch_offset(w, y->dims, plan->batch_rank, batch), 0,
      filter->panels, scratch);
  operands.packed = scratch;
  operands.scratch = scratch + tv_integer_filter_bytes(filter);
  operands.x += tv_quantized_batch_offset(call->inputs[0], y->dims, plan->batch_rank, batch);
  operands.y = (char *)y->data + tv_tensor_bytes(y) / (size_t)plan->batches * (size_t)batch;
  tv_team alone = tv_team_of_one(call->team);
  operands.team = &alone;
  tv_integer_conv_run(&plan->conv, &operands);
  tv_team_disband(&alone);
}

static void pack_panels(void *context, int64_t begin, int64_t end, int worker) {
  (void)worker;
  const tv_call *call = context;
  tv_integer_filter_pack(&((const product_plan *)call->plan)->conv.filter, data_of(call, TV_QUANTIZED_W),
                         begin, end, call->scratch);
}

static tv_status run_product(const tv_call *call) {
  const product_plan *plan = call->plan;
  const tv_integer_filter *filter = &plan->conv.filter;
  if (plan->plain) {
    tv_quantized_matmul_plain(call);
    return TV_OK;
  }
  if (plan->batches > 1) {
    tv_parallel_for(call->team, plan->batches, multiply_batch, (void *)call);
    return TV_OK;
  }
  if (plan->packed == NULL) {
    tv_parallel_range(call->team, filter->groups * filter->panels, 2 * filter->panel_bytes, pack_panels,
                      (void *)call);
  }
  tv_integer_operands operands = gather_operands(call);
  operands.packed = plan->packed != NULL ? plan->packed : call->scratch;
  operands.team = call->team;
  operands.scratch = call->worker_scratch;
  operands.scratch_stride = call->worker_scratch_stride;
  tv_integer_conv_run(&plan->conv, &operands);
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
  .op = (name), .state_size = sizeof(product_state), .plan_size = sizeof(product_plan),   \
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
