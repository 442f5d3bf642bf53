// Depthwise convolution and pooling.
#include "opencl/kernels/common.h"
#include "ops/fused.h"

static bool is_depthwise(const tv_node *node) {
  const tv_shape *weights = &tv_node_input(node, TV_FUSED_WEIGHTS)->fact.type.shape;
  return tv_cl_has_image(node) && tv_node_int(node, "group") > 1 && tv_dim_is(tv_shape_dim(weights, 1), 1);
}

static tv_status prepare_depthwise(tv_prepare *prepare) {
  const char *activation = tv_cl_activation_name(tv_fused_epilogue(prepare->node).activation.kind);
  return tv_cl_prepare(prepare, tv_cl_window_source,
                       tv_phrase_format("#define DEPTHWISE\n#define ACTIVATION %s\n", activation).text);
}

static tv_status prepare_pool(tv_prepare *prepare) {
  const bool averages = tv_op_is(prepare->node->op, NULL, "AveragePool");
  return tv_cl_prepare(prepare, tv_cl_window_source, averages ? "#define AVERAGE\n" : "#define MAXIMUM\n");
}

static void describe_images(const tv_resize *resize, tv_cl_window_arguments *slide) {
  const tv_tensor *x = resize->inputs[0];
  const tv_tensor *y = resize->outputs[0];
  slide->count = (int)tv_tensor_count(y);
  slide->channels = (int)y->dims[1];
  slide->multiplier = x->dims[1] > 0 ? (int)(y->dims[1] / x->dims[1]) : 1;
  slide->x = tv_cl_image_of(x);
}

static tv_status resize_depthwise(tv_resize *resize) {
  tv_cl_window_arguments *slide = resize->plan;
  TV_TRY(tv_cl_resize_convolution(resize, &slide->window));
  describe_images(resize, slide);
  slide->residual =
      tv_cl_image_of(resize->input_count > TV_FUSED_RESIDUAL ? resize->inputs[TV_FUSED_RESIDUAL] : NULL);
  slide->epilogue = tv_cl_epilogue_of(resize->node);
  return TV_OK;
}

static tv_status resize_pool(tv_resize *resize) {
  tv_cl_window_arguments *slide = resize->plan;
  tv_window window;
  TV_TRY(tv_window_resolve(resize->node, resize->inputs[0], NULL, false, &window));
  tv_tensor_set_order(resize->outputs[0], tv_order_channels_last(resize->outputs[0]->rank));
  describe_images(resize, slide);
  slide->counts_padding = tv_node_int(resize->node, "count_include_pad") != 0;
  return tv_cl_window_of(&window, &slide->window);
}

static tv_status run_window(const tv_call *call) {
  const tv_tensor *operands[] = {call->outputs[0], call->inputs[0], tv_call_input(call, TV_FUSED_WEIGHTS),
                                 tv_call_input(call, TV_FUSED_BIAS), tv_call_input(call, TV_FUSED_RESIDUAL)};
  const tv_cl_launch launch = {.kernel = ((const tv_cl_state *)call->state)->kernel,
                               .arguments = call->plan,
                               .argument_bytes = sizeof(tv_cl_window_arguments),
                               .operands = operands,
                               .operand_count = TV_COUNT_OF(operands)};
  return tv_cl_enqueue_items(launch, tv_tensor_count(call->outputs[0]));
}

// clang-format off
#define WINDOW                                                                                \
  .dtypes = TV_CL_FLOATS, .strided_inputs = TV_ALL_INPUTS, .state_size = sizeof(tv_cl_state), \
  .plan_size = sizeof(tv_cl_window_arguments), .run = run_window
#define DEPTHWISE                                                                                   \
  WINDOW, .name = "depthwise", .supports = is_depthwise, .constant_order = tv_cl_filter_order, \
  .prepare = prepare_depthwise, .resize = resize_depthwise
#define POOL WINDOW, .name = "pool", .supports = tv_cl_has_image, .prepare = prepare_pool, .resize = resize_pool
// clang-format on

static const tv_kernel kernels[] = {
    {.op = "Conv", DEPTHWISE},
    {.op = "FusedConv", .domain = TV_DOMAIN, DEPTHWISE},
    {.op = "MaxPool", POOL},
    {.op = "AveragePool", POOL},
};

TV_CL_DEFINE_KERNELS(window, kernels);
