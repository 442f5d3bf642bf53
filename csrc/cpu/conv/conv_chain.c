// ConvChain. This file turns links into stages, and settles layouts, dtypes and weights; chain.h computes.
#include "cpu/conv/conv_chain.h"

#include "cpu/common/family.h"
#include "cpu/conv/conv.h"
#include "graph/precision.h"
#include "tensor/encoded_constant.h"

typedef struct chain_state {
  tv_constant *weights[TV_CHAIN_MAX_LINKS];
  const float *biases[TV_CHAIN_MAX_LINKS];
} chain_state;

static tv_status prepare_chain(tv_prepare *prepare) {
  chain_state *state = prepare->state;
  for (int link = 0; link < tv_chain_link_count(prepare->node); link++) {
    state->weights[link] = tv_prepare_take(prepare, TV_CHAIN_WEIGHTS + 2 * link);
    const tv_constant *bias = tv_prepare_take(prepare, TV_CHAIN_WEIGHTS + 2 * link + 1);
    if (bias != NULL) {
      const tv_tensor *floats = NULL;
      TV_TRY(tv_weights_get(prepare->weights, bias, TV_FLOAT32, &floats));
      state->biases[link] = floats->data;
    }
  }
  return TV_OK;
}

typedef struct stage_list {
  tv_resize *resize;
  tv_dtype dtype;   // of the node
  tv_tensor image;  // after the last stage
  tv_stage stages[TV_CHAIN_MAX_STAGES];
  int count;
} stage_list;

static tv_tensor *optional_input(const tv_resize *resize, int index) {
  return index < resize->input_count ? resize->inputs[index] : NULL;
}

static tv_conv_axis pointwise_axis(int64_t size) {
  return (tv_conv_axis){.input = size, .output = size, .kernel = 1, .stride = 1, .dilation = 1};
}

// Brings the image into a dtype. A product writes any; after anything else it takes a stage.
static void provide_dtype(stage_list *list, tv_dtype dtype, bool gated) {
  tv_tensor *image = &list->image;
  tv_stage *last = list->count > 0 ? &list->stages[list->count - 1] : NULL;
  if (last != NULL) {
    last->rounds &= dtype != TV_FLOAT16;
  }
  if (last != NULL && (last->kind == TV_STAGE_POINTWISE || last->kind == TV_STAGE_DENSE)) {
    last->y_dtype = dtype;
  } else if (image->dtype != dtype || gated) {
    list->stages[list->count++] = (tv_stage){.kind = TV_STAGE_CONVERT,
                                             .down = pointwise_axis(image->dims[2]),
                                             .along = pointwise_axis(image->dims[3]),
                                             .inputs = image->dims[1],
                                             .outputs = image->dims[1],
                                             .x_dtype = image->dtype,
                                             .y_dtype = dtype,
                                             .gated = gated};
  }
  image->dtype = dtype;
}

static void provide_rounded_rows(stage_list *list, tv_stage *product) {
  list->stages[list->count++] = (tv_stage){.kind = TV_STAGE_ROUND,
                                           .down = product->down,
                                           .along = product->along,
                                           .inputs = product->inputs,
                                           .outputs = product->inputs,
                                           .x_dtype = product->x_dtype,
                                           .y_dtype = TV_INT8,
                                           .convolver = product->convolver};
  product->x_dtype = TV_INT8;
}

// As a tv_conv has it.
static tv_encoding encoding_of(const tv_resize *resize, int link) {
  const chain_state *state = resize->state;
  return tv_chain_link_at(resize->node, link).is_int8 ? state->weights[link]->encoding : (tv_encoding){0};
}

static tv_status plan_convolution(stage_list *list, int index, const tv_window *window, const tv_tensor *y,
                                  tv_stage *stage) {
  tv_resize *resize = list->resize;
  const chain_state *state = resize->state;
  const tv_tensor *w = resize->inputs[TV_CHAIN_WEIGHTS + 2 * index];
  tv_conv conv =
      tv_conv_describe(&list->image, w, y, window, stage->kind == TV_STAGE_DEPTHWISE ? y->dims[1] : 1, false);
  conv.dtype = list->dtype;
  conv.weight_dtype = tv_constant_float_storage(state->weights[index]);
  conv.encoding = encoding_of(resize, index);
  tv_convolver *convolver = TV_REGION_NEW(resize->region, tv_convolver, 1);
  if (convolver == NULL) {
    return tv_out_of_memory();
  }
  tv_convolver_init_by_rows(convolver, tv_micro_get(), &conv);
  stage->convolver = convolver;
  stage->weight_bytes = convolver->packed_bytes;
  if (stage->kind != TV_STAGE_DEPTHWISE) {
    stage->scratch_bytes = stage->kind == TV_STAGE_DENSE ? convolver->scratch_bytes : 0;
    stage->rate = convolver->gemm_kernel->rate;
    stage->is_unsplit = convolver->filter.split_k > 1;
  }
  stage->bias = state->biases[index];
  const bool reads_narrow = stage->kind == TV_STAGE_DENSE ||
                            (stage->kind == TV_STAGE_POINTWISE && convolver->gemm_kernel->a == list->dtype);
  stage->x_dtype = reads_narrow ? list->dtype : TV_FLOAT32;
  // Of the epilogues only a clip keeps results in range, and only float16 has a range that matters.
  stage->rounds = list->dtype == TV_FLOAT16 && stage->epilogue.activation.kind != TV_ACTIVATION_CLIP;
  return tv_conv_pack_constant(resize->weights, state->weights[index], convolver, &stage->packed);
}

// Each thread then scales all the weights, and nobody the image.
static bool should_gate_weights(const stage_list *list, const tv_stage *stage) {
  const int64_t pixels_for_each_output = 4;
  return list->dtype == TV_FLOAT32 && stage->convolver->gemm_kernel->b == TV_FLOAT32 &&
         tv_node_int(list->resize->node, "shortcut") != 0 &&
         stage->down.input * stage->along.input >= pixels_for_each_output * stage->outputs;
}

tv_status tv_chain_describe_link(tv_resize *resize, int index, const tv_tensor *x, tv_dtype dtype,
                                 tv_stage *out_stage, tv_window *out_window, tv_tensor *out_y) {
  static const tv_stage_kind kinds[] = {[TV_CHAIN_LINK_POINTWISE] = TV_STAGE_POINTWISE,
                                        [TV_CHAIN_LINK_DENSE] = TV_STAGE_DENSE,
                                        [TV_CHAIN_LINK_DEPTHWISE] = TV_STAGE_DEPTHWISE,
                                        [TV_CHAIN_LINK_MAX_POOL] = TV_STAGE_MAX_POOL};
  const tv_chain_link link = tv_chain_link_at(resize->node, index);
  const tv_tensor *w =
      link.kind != TV_CHAIN_LINK_MAX_POOL ? resize->inputs[TV_CHAIN_WEIGHTS + 2 * index] : NULL;
  int64_t dims[4] = {x->dims[0], w != NULL ? w->dims[0] : x->dims[1]};
  *out_window = (tv_window){.rank = 2, .axes = {link.axes[0], link.axes[1]}};
  *out_stage = (tv_stage){.kind = kinds[link.kind],
                          .inputs = x->dims[1],
                          .outputs = dims[1],
                          .x_dtype = dtype,
                          .y_dtype = dtype,
                          .epilogue = link.epilogue,
                          .link = index};
  for (int axis = 0; axis < 2; axis++) {
    tv_window_axis *a = &out_window->axes[axis];
    a->input = x->dims[2 + axis];
    a->output = dims[2 + axis] = tv_chain_link_output_size(NULL, a, tv_dim_of(a->input)).value;
    *(axis == 0 ? &out_stage->down : &out_stage->along) = (tv_conv_axis){.input = a->input,
                                                                         .output = a->output,
                                                                         .kernel = a->kernel,
                                                                         .stride = a->stride,
                                                                         .dilation = a->dilation,
                                                                         .pad = a->pad_begin};
  }
  TV_TRY(tv_tensor_init(out_y, dtype, 4, dims));
  tv_tensor_set_order(out_y, tv_order_channels_last(4));
  if (w != NULL) {
    resize->flops += 2 * (double)tv_tensor_count(out_y) * (double)tv_dims_product(w->dims, 1, w->rank);
  }
  return TV_OK;
}

static tv_status add_link(stage_list *list, int index) {
  const tv_resize *resize = list->resize;
  const tv_chain_link link = tv_chain_link_at(resize->node, index);
  tv_stage stage;
  tv_window window;
  tv_tensor y;
  TV_TRY(tv_chain_describe_link(list->resize, index, &list->image, TV_FLOAT32, &stage, &window, &y));
  if (link.kind != TV_CHAIN_LINK_MAX_POOL) {
    TV_TRY(plan_convolution(list, index, &window, &y, &stage));
  }
  const bool gated = index == 0 && optional_input(resize, TV_CHAIN_GATE) != NULL;
  stage.gated = gated && link.kind == TV_CHAIN_LINK_POINTWISE && should_gate_weights(list, &stage);
  if (stage.gated) {
    stage.scratch_bytes = stage.weight_bytes;
    stage.magnitudes =
        tv_find_magnitudes(stage.packed, stage.convolver->packed_bytes / (int64_t)sizeof(float));
  }
  provide_dtype(list, stage.x_dtype, gated && !stage.gated);
  if (index == tv_node_int(resize->node, "shortcut")) {
    list->stages[list->count - 1].is_residual = true;
  }
  if (link.is_int8 && stage.kind == TV_STAGE_POINTWISE) {
    provide_rounded_rows(list, &stage);
  }
  list->stages[list->count++] = stage;
  list->image = y;
  return TV_OK;
}

void tv_chain_require_lines(tv_tensor *x) {
  if (x->strides[1] != 1 || x->strides[3] < x->dims[1] || x->strides[2] != x->dims[3] * x->strides[3]) {
    tv_tensor_set_order(x, tv_order_channels_last(4));
  }
}

tv_status tv_chain_plan_step(tv_resize *resize, tv_stage *stages, int count, tv_chain *out_chain) {
  const tv_tensor *x = resize->inputs[TV_CHAIN_DATA];
  stages[count - 1].has_residual = optional_input(resize, TV_CHAIN_RESIDUAL) != NULL ||
                                   tv_node_int(resize->node, "shortcut") != TV_NO_SHORTCUT;
  *out_chain = (tv_chain){.micro = tv_micro_get(),
                          .images = x->dims[0],
                          .x_image_stride = x->strides[0],
                          .x_pixel_stride = x->strides[3],
                          .y_pixel_stride = tv_resize_allow_gaps(resize, 1),
                          .has_mean = resize->output_count > TV_CHAIN_MEAN};
  TV_TRY(tv_chain_plan(out_chain, stages, count, resize->region));
  resize->scratch_bytes = (size_t)out_chain->scratch_bytes;
  resize->worker_scratch_bytes = (size_t)out_chain->worker_scratch_bytes;
  return TV_OK;
}

static void choose_layouts(tv_resize *resize, tv_dtype dtype) {
  tv_tensor *x = resize->inputs[TV_CHAIN_DATA];
  if (tv_chain_link_at(resize->node, 0).kind == TV_CHAIN_LINK_DENSE) {
    tv_conv_require_readable(x, 1, encoding_of(resize, 0));
  } else {
    tv_chain_require_lines(x);
  }
  tv_tensor *residual = optional_input(resize, TV_CHAIN_RESIDUAL);
  if (residual != NULL) {
    tv_conv_require_channels_last(residual);
    residual->dtype = dtype;
  }
  tv_tensor_set_order(resize->outputs[TV_CHAIN_RESULT], tv_order_channels_last(4));
  x->dtype = resize->outputs[TV_CHAIN_RESULT]->dtype = dtype;
}

static tv_status resize_chain(tv_resize *resize) {
  stage_list list = {.resize = resize, .dtype = tv_node_input(resize->node, TV_CHAIN_DATA)->fact.type.dtype};
  const tv_tensor *x = resize->inputs[TV_CHAIN_DATA];
  if (x->dims[0] == 0) {
    return TV_OK;
  }
  choose_layouts(resize, list.dtype);
  list.image = *x;
  resize->flops = 0;
  for (int link = 0; link < tv_chain_link_count(resize->node); link++) {
    TV_TRY(add_link(&list, link));
  }
  provide_dtype(&list, list.dtype, false);
  TV_TRY(tv_chain_plan_step(resize, list.stages, list.count, resize->plan));
  resize->algorithm = tv_node_is_int8(resize->node) ? "convolution chain, int8" : "convolution chain";
  for (int index = 0; index < list.count; index++) {
    const tv_convolver *convolver = list.stages[index].convolver;
    if (convolver != NULL && convolver->filter.method == TV_CONV_DIRECT &&
        convolver->gemm_kernel->a == TV_BFLOAT16) {
      resize->algorithm = "convolution chain, native bfloat16";
    }
  }
  return TV_OK;
}

static void *data_of(const tv_tensor *tensor) {
  return tensor != NULL ? tensor->data : NULL;
}

tv_chain_operands tv_chain_operands_of(const tv_call *call) {
  return (tv_chain_operands){.x = call->inputs[TV_CHAIN_DATA]->data,
                             .gate = data_of(tv_call_input(call, TV_CHAIN_GATE)),
                             .residual = data_of(tv_call_input(call, TV_CHAIN_RESIDUAL)),
                             .y = call->outputs[TV_CHAIN_RESULT]->data,
                             .mean = data_of(tv_call_output(call, TV_CHAIN_MEAN)),
                             .team = call->team,
                             .scratch = call->scratch,
                             .worker_scratch = call->worker_scratch,
                             .worker_scratch_stride = call->worker_scratch_stride};
}

static tv_status run_chain(const tv_call *call) {
  const tv_chain_operands operands = tv_chain_operands_of(call);
  tv_chain_run(call->plan, &operands);
  return TV_OK;
}

static const tv_kernel kernels[] = {
    {.op = "ConvChain",
     .domain = TV_DOMAIN,
     .floats_as = TV_FLOAT32,
     .strided_inputs = 1U << TV_CHAIN_DATA | 1U << TV_CHAIN_RESIDUAL,
     .state_size = sizeof(chain_state),
     .plan_size = sizeof(tv_chain),
     .prepare = prepare_chain,
     .resize = resize_chain,
     .run = run_chain},
};

TV_DEFINE_KERNELS(conv_chain, kernels);
