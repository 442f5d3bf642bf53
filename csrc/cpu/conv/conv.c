// Conv and ConvTranspose in float32 or int8, fused or not. This file settles layouts and weights;
// convolver.h computes.
#include "cpu/conv/conv.h"

#include "cpu/common/family.h"
#include "cpu/conv/conv_int8.h"
#include "cpu/conv/int8_cost.h"
#include "cpu/conv/winograd.h"
#include "graph/precision.h"
#include "ops/conv.h"
#include "ops/fused.h"
#include "tensor/encoded_constant.h"

// An image of so few channels is read as it comes, plane by plane, rather than copied to channels-last first.
enum { MAX_PLANES = 8 };

typedef struct conv_state {
  tv_constant *weights;  // or NULL if they are fed
  tv_epilogue epilogue;
} conv_state;

typedef struct conv_part {
  tv_convolver convolver;
  const void *packed;
  const void *direct_packed;  // these two are for Winograd's method
  const float *importance;
} conv_part;

typedef struct conv_plan {
  conv_part *parts;
  int64_t part_count;
} conv_plan;

bool tv_conv_is_tuned(const tv_node *node) {
  const tv_type *x = &tv_node_input(node, TV_FUSED_DATA)->fact.type;
  const tv_type *w = &tv_node_input(node, TV_FUSED_WEIGHTS)->fact.type;
  const int64_t rank = tv_max(x->shape.rank, w->shape.rank);
  const int64_t spatial_rank = rank != TV_UNKNOWN_RANK ? rank - 2 : tv_node_ints(node, "kernel_shape").count;
  return x->dtype != TV_FLOAT64 && spatial_rank > 0 && spatial_rank < TV_CONV_AXES;
}

void tv_conv_require_channels_last(tv_tensor *input) {
  if (input != NULL && !tv_tensor_has_order(input, tv_order_channels_last(input->rank))) {
    tv_tensor_set_order(input, tv_order_channels_last(input->rank));
  }
}

static void pack_filter(const tv_tensor *source, const void *parameters, void *target) {
  tv_conv_filter_pack(tv_micro_get(), parameters, source->data, target);
}

// Winograd's method transforms the weights.
static tv_dtype moved_dtype(const tv_conv_filter *filter, const tv_constant *constant) {
  if (filter->method == TV_CONV_WINOGRAD ||
      tv_conv_weight_count(filter) != tv_tensor_count(&constant->tensor)) {
    return TV_UNDEFINED;
  }
  return filter->method == TV_CONV_DEPTHWISE ? TV_FLOAT32 : tv_gemm_kernel_at(filter->gemm_kernel)->b;
}

tv_status tv_conv_pack_constant(tv_weights *weights, const tv_constant *constant,
                                const tv_convolver *convolver, const void **out_packed) {
  if (convolver->conv.encoding.block > 0) {
    return tv_conv_int8_pack(weights, constant, convolver, out_packed);
  }
  const tv_packing packing = {pack_filter,
                              &convolver->filter,
                              sizeof convolver->filter,
                              TV_FLOAT32,
                              (size_t)tv_max(convolver->packed_bytes, sizeof(float)),
                              .moves_as = moved_dtype(&convolver->filter, constant)};
  return tv_weights_pack(weights, constant, &packing, out_packed);
}

static tv_status prepare_conv(tv_prepare *prepare) {
  *(conv_state *)prepare->state =
      (conv_state){tv_prepare_take(prepare, TV_FUSED_WEIGHTS), tv_fused_epilogue(prepare->node)};
  return TV_OK;
}

void tv_conv_require_readable(tv_tensor *x, int64_t groups, tv_encoding encoding) {
  if (tv_encoding_spans_windows(encoding, x->dims[1] / groups)) {
    if (x->strides[x->rank - 1] != 1) {
      tv_tensor_set_order(x, tv_order_row_major());
    }
  } else if (x->strides[1] != 1 && (x->dims[1] > MAX_PLANES || groups > 1 || encoding.block > 0)) {
    tv_conv_require_channels_last(x);
  }
}

static void choose_layouts(tv_resize *resize, tv_encoding encoding) {
  tv_tensor *x = resize->inputs[TV_FUSED_DATA];
  tv_conv_require_readable(x, tv_node_int(resize->node, "group"), encoding);
  if (resize->input_count > TV_FUSED_RESIDUAL) {
    tv_conv_require_channels_last(resize->inputs[TV_FUSED_RESIDUAL]);
  }
  tv_tensor_set_order(resize->outputs[0], tv_order_channels_last(x->rank));
  // A residual is read with the output's strides, and phases of a transposed convolution share a pixel.
  if (tv_node_input(resize->node, TV_FUSED_RESIDUAL) == NULL && !tv_conv_is_transposed(resize->node)) {
    tv_resize_allow_gaps(resize, 1);
  }
}

tv_conv tv_conv_describe(const tv_tensor *x, const tv_tensor *w, const tv_tensor *y, const tv_window *window,
                         int64_t groups, bool transposed) {
  const int64_t taps = tv_dims_product(w->dims, 2, w->rank);
  tv_conv conv = {
      .axes = {TV_CONV_UNIT_AXIS, TV_CONV_UNIT_AXIS, TV_CONV_UNIT_AXIS, TV_CONV_UNIT_AXIS},
      .channels = {.groups = groups,
                   .inputs = x->dims[1] / groups,
                   .outputs = y->dims[1] / groups,
                   .phases = 1,
                   .w_group_stride = tv_tensor_count(w) / groups,
                   .w_input_stride = transposed ? w->dims[1] * taps : taps,
                   .w_output_stride = transposed ? taps : w->dims[1] * taps},
      .x_channel_stride = x->dims[1] > 1 ? x->strides[1] : 1,
  };
  conv.axes[TV_CONV_BATCH] =
      (tv_conv_axis){x->dims[0], x->dims[0], 1, 1, 1, 0, x->strides[0], y->strides[0], 0};
  for (int axis = 0; axis < window->rank; axis++) {
    const tv_window_axis *from = &window->axes[axis];
    conv.axes[TV_CONV_AXES - window->rank + axis] = (tv_conv_axis){
        .input = from->input,
        .output = from->output,
        .kernel = from->kernel,
        .stride = from->stride,
        .dilation = from->dilation,
        .pad = from->pad_begin,
        .x_stride = x->strides[axis + 2],
        .y_stride = y->strides[axis + 2],
        .w_stride = tv_dims_product(w->dims, axis + 3, w->rank),
    };
  }
  return conv;
}

typedef struct survey_parameters {
  tv_conv_filter filter;
  int64_t is_coarse;
} survey_parameters;

static void survey_filter(const tv_tensor *source, const void *parameters, void *target) {
  const survey_parameters *p = parameters;
  tv_winograd_survey_filter(&p->filter, p->is_coarse != 0, source->data, target);
}

// Also through tv_constant_blocks_as_float16.
static bool comes_from_blocks(const tv_constant *weights) {
  const tv_constant *stored = weights != NULL ? weights->stored : NULL;
  return stored != NULL && (weights->encoding.block > 0 || stored->encoding.block > 0);
}

// Gets the guard's survey, or changes to the direct method if the filter does not suit Winograd's.
static tv_status survey_part(tv_resize *resize, const tv_conv *conv, conv_part *part) {
  const conv_state *state = resize->state;
  const tv_convolver direct = tv_winograd_direct_packing(&part->convolver);
  const survey_parameters p = {direct.filter, comes_from_blocks(state->weights)};
  const tv_packing packing = {survey_filter, &p, sizeof p, TV_FLOAT32,
                              .bytes = (size_t)tv_winograd_survey_bytes(&direct.filter)};
  const void *packed = NULL;
  TV_TRY(tv_weights_pack(resize->weights, state->weights, &packing, &packed));
  const tv_winograd_survey *survey = packed;
  if (!survey->suits || (part->convolver.filter.halves && !survey->fits_halves)) {
    tv_convolver_init(&part->convolver, direct.micro, conv, false);
    return TV_OK;
  }
  part->importance = survey->importance;
  return TV_OK;
}

// The direct form comes last. It becomes the weights' keeper, from which loading them is slower.
static tv_status pack_part(tv_weights *weights, const tv_constant *constant, conv_part *part) {
  TV_TRY(tv_conv_pack_constant(weights, constant, &part->convolver, &part->packed));
  if (part->convolver.filter.method != TV_CONV_WINOGRAD) {
    return TV_OK;
  }
  const tv_convolver direct = tv_winograd_direct_packing(&part->convolver);
  return tv_conv_pack_constant(weights, constant, &direct, &part->direct_packed);
}

// Such a rule asks for the filter in just that type, so it is neither rounded again nor made larger.
static bool names_its_float_storage(const tv_node *node) {
  return node->weights.named && node->weights.block == 0;
}

static bool allows_winograd(const tv_resize *resize, const tv_conv *conv) {
  // Fed weights are packed on every run, and transforming them too would cost more than it saves.
  if (!resize->options->winograd || ((const conv_state *)resize->state)->weights == NULL ||
      tv_conv_is_transposed(resize->node)) {
    return false;
  }
  // Transformed, the weights of a 16-bit node are rounded again, which only `precision=` allows.
  return conv->weight_dtype == TV_FLOAT32 || resize->node->precision != TV_UNDEFINED ||
         (conv->dtype == TV_FLOAT32 && !names_its_float_storage(resize->node));
}

static tv_status choose_method(tv_resize *resize, const tv_conv *conv, conv_part *part) {
  tv_convolver_init(&part->convolver, tv_micro_get(), conv, allows_winograd(resize, conv));
  return part->convolver.filter.method == TV_CONV_WINOGRAD ? survey_part(resize, conv, part) : TV_OK;
}

// Unless a rule names the node or its type. It then computes with the rounded weights as floats.
static tv_status give_way_to_winograd(tv_resize *resize, tv_conv conv, conv_part *part) {
  if (resize->node->precision_named || resize->node->weights.dtype != TV_UNDEFINED ||
      !allows_winograd(resize, &conv) || !tv_conv_int8_loses_to_winograd(tv_micro_get(), &conv)) {
    return TV_OK;
  }
  conv_part rival = {0};
  conv.encoding = (tv_encoding){0};
  TV_TRY(choose_method(resize, &conv, &rival));
  if (rival.convolver.filter.method == TV_CONV_WINOGRAD) {
    *part = rival;
    resize->not_int8 = "not int8: Winograd's method in floats is faster on this processor";
  }
  return TV_OK;
}

static tv_status plan_part(tv_resize *resize, const tv_conv *conv, conv_part *part) {
  const conv_state *state = resize->state;
  TV_TRY(choose_method(resize, conv, part));
  TV_TRY(conv->encoding.block > 0 ? give_way_to_winograd(resize, *conv, part) : TV_OK);
  resize->algorithm = part->convolver.name;
  resize->worker_scratch_bytes =
      (size_t)tv_max((int64_t)resize->worker_scratch_bytes, part->convolver.scratch_bytes);
  if (state->weights != NULL) {
    return pack_part(resize->weights, state->weights, part);
  }
  resize->scratch_bytes =
      (size_t)tv_max((int64_t)resize->scratch_bytes, tv_max(part->convolver.packed_bytes, sizeof(float)));
  return TV_OK;
}

static tv_status resize_conv(tv_resize *resize) {
  const bool transposed = tv_conv_is_transposed(resize->node);
  const tv_tensor *x = resize->inputs[TV_FUSED_DATA];
  const tv_tensor *w = resize->inputs[TV_FUSED_WEIGHTS];
  const conv_state *state = resize->state;
  conv_plan *plan = resize->plan;
  if (tv_tensor_count(resize->outputs[0]) == 0) {
    return TV_OK;
  }
  tv_window window;
  TV_TRY(tv_window_resolve(resize->node, x, w, transposed, &window));
  const tv_encoding encoding = tv_node_is_int8(resize->node) ? state->weights->encoding : (tv_encoding){0};
  choose_layouts(resize, encoding);
  resize->flops = 2 * (double)tv_tensor_count(transposed ? x : resize->outputs[0]) *
                  (double)tv_dims_product(w->dims, 1, w->rank);

  tv_conv whole =
      tv_conv_describe(x, w, resize->outputs[0], &window, tv_node_int(resize->node, "group"), transposed);
  whole.dtype = tv_node_input(resize->node, TV_FUSED_DATA)->fact.type.dtype;
  whole.weight_dtype = state->weights != NULL ? tv_constant_float_storage(state->weights) : TV_FLOAT32;
  whole.saves_memory = resize->node->weights.dtype != TV_UNDEFINED &&
                       !names_its_float_storage(resize->node) && tv_is_narrow(whole.weight_dtype) &&
                       whole.dtype == TV_FLOAT32;
  whole.encoding = encoding;
  tv_conv *convs = &whole;
  plan->part_count = 1;
  if (transposed) {
    TV_TRY(tv_conv_split_transposed(&whole, resize->region, &convs, &plan->part_count));
  }
  plan->parts = TV_REGION_NEW(resize->region, conv_part, plan->part_count);
  if (plan->parts == NULL) {
    return tv_out_of_memory();
  }
  for (int64_t part = 0; part < plan->part_count; part++) {
    TV_TRY(plan_part(resize, &convs[part], &plan->parts[part]));
  }
  // What the convolver reads and writes in 16 bits, the engine need not convert.
  const tv_dtype dtype = plan->parts[0].convolver.conv.dtype;
  resize->inputs[TV_FUSED_DATA]->dtype = resize->outputs[0]->dtype = dtype;
  if (resize->input_count > TV_FUSED_RESIDUAL && resize->inputs[TV_FUSED_RESIDUAL] != NULL) {
    resize->inputs[TV_FUSED_RESIDUAL]->dtype = dtype;
  }
  return TV_OK;
}

static const void *optional_data(const tv_call *call, int index) {
  return tv_call_input(call, index) != NULL ? call->inputs[index]->data : NULL;
}

static tv_status run_conv(const tv_call *call) {
  const conv_state *state = call->state;
  const conv_plan *plan = call->plan;
  tv_conv_operands operands = {
      .x = call->inputs[TV_FUSED_DATA]->data,
      .bias = optional_data(call, TV_FUSED_BIAS),
      .residual = optional_data(call, TV_FUSED_RESIDUAL),
      .y = call->outputs[0]->data,
      .epilogue = &state->epilogue,
      .team = call->team,
      .scratch = call->worker_scratch,
      .scratch_stride = call->worker_scratch_stride,
  };
  for (const conv_part *part = plan->parts; part < plan->parts + plan->part_count; part++) {
    operands.packed = part->packed;
    operands.direct_packed = part->direct_packed;
    operands.importance = part->importance;
    if (state->weights == NULL) {
      tv_conv_filter_pack(part->convolver.micro, &part->convolver.filter,
                          call->inputs[TV_FUSED_WEIGHTS]->data, call->scratch);
      operands.packed = call->scratch;
    }
    tv_convolver_run(&part->convolver, &operands);
  }
  return TV_OK;
}

#define TUNED_CONV                                                                                   \
  .supports = tv_conv_is_tuned, .floats_as = TV_FLOAT32,                                             \
  .strided_inputs = 1U << TV_FUSED_DATA | 1U << TV_FUSED_RESIDUAL, .state_size = sizeof(conv_state), \
  .plan_size = sizeof(conv_plan), .prepare = prepare_conv, .resize = resize_conv, .run = run_conv

static const tv_kernel kernels[] = {
    {.op = "Conv", TUNED_CONV},
    {.op = "ConvTranspose", TUNED_CONV},
    {.op = "FusedConv", .domain = TV_DOMAIN, TUNED_CONV},
    {.op = "FusedConvTranspose", .domain = TV_DOMAIN, TUNED_CONV},
};

TV_DEFINE_KERNELS(conv, kernels);
