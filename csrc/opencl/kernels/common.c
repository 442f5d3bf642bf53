#include "opencl/kernels/common.h"

#include "base/checked.h"
#include "ops/conv.h"
#include "ops/fused.h"
#include "tensor/walk.h"

// Enough to hide latency on any GPU, and few enough that small tensors still fill several groups.
#define ITEMS_PER_GROUP 128
// Sums of a few such numbers fit the kernels' integers.
#define MAX_WINDOW_EXTENT (1 << 28)

bool tv_cl_is_uniform(const tv_node *node) {
  const tv_value *result = tv_node_output(node, 0);
  for (int output = 1; output < node->output_count; output++) {
    if (node->outputs[output] != NULL) {
      return false;
    }
  }
  for (int input = 0; result != NULL && input < node->input_count; input++) {
    const tv_value *value = node->inputs[input].value;
    if (value != NULL && tv_dtype_is_float(value->fact.type.dtype) &&
        value->fact.type.dtype != result->fact.type.dtype) {
      return false;
    }
  }
  return result != NULL;
}

tv_status tv_cl_prepare(tv_prepare *prepare, const char *source, const char *definitions) {
  return tv_cl_build(tv_cl_device_of(prepare->backend), source,
                     tv_node_input(prepare->node, 0)->fact.type.dtype, definitions,
                     &((tv_cl_state *)prepare->state)->kernel);
}

tv_cl_space tv_cl_space_of(const tv_tensor *const *operands, int count) {
  static const tv_tensor ABSENT = {.dtype = TV_UINT8};
  const tv_tensor *present[TV_CL_MAX_OPERANDS];
  for (int operand = 0; operand < count; operand++) {
    present[operand] = operands[operand] != NULL ? operands[operand] : &ABSENT;
  }
  tv_walk walk;
  tv_walk_init(&walk, present, count);
  tv_cl_space space = {.count = (int)walk.count, .rank = walk.count > 0 ? walk.rank : 0};
  for (int axis = 0; axis < space.rank; axis++) {
    space.dims[axis] = (int)walk.dims[axis];
    for (int operand = 0; operand < count; operand++) {
      space.strides[operand][axis] = (int)walk.strides[operand][axis];
    }
  }
  return space;
}

tv_status tv_cl_enqueue_items(tv_cl_launch launch, int64_t count) {
  launch.group_size = tv_cl_group_size(launch.kernel, ITEMS_PER_GROUP);
  launch.groups = tv_round_up(count, (int64_t)launch.group_size) / (int64_t)launch.group_size;
  return tv_cl_enqueue(&launch);
}

const char *tv_cl_activation_name(tv_activation_kind kind) {
#define NAME(name) [TV_ACTIVATION_##name] = #name
  static const char *const NAMES[TV_ACTIVATION_COUNT] = {
      NAME(NONE),       NAME(RELU),  NAME(CLIP), NAME(LEAKY_RELU), NAME(SIGMOID),  NAME(HARD_SIGMOID),
      NAME(HARD_SWISH), NAME(SWISH), NAME(TANH), NAME(GELU_ERF),   NAME(GELU_TANH)};
#undef NAME
  return NAMES[kind];
}

tv_cl_epilogue tv_cl_epilogue_of(const tv_node *node) {
  const tv_epilogue epilogue = tv_fused_epilogue(node);
  return (tv_cl_epilogue){epilogue.activation.alpha, epilogue.activation.beta, epilogue.scale,
                          epilogue.shift};
}

bool tv_cl_has_image(const tv_node *node) {
  const int rank = tv_node_input(node, 0)->fact.type.shape.rank;
  return rank > 2 && rank <= 2 + TV_CL_SPATIAL_RANK && tv_cl_is_uniform(node);
}

tv_cl_image tv_cl_image_of(const tv_tensor *tensor) {
  tv_cl_image image = {0};
  if (tensor != NULL) {
    image.batch = (int)tensor->strides[0];
    image.channel = (int)tensor->strides[1];
    for (int axis = 2; axis < tensor->rank; axis++) {
      image.spatial[TV_CL_SPATIAL_RANK - tensor->rank + axis] = (int)tensor->strides[axis];
    }
  }
  return image;
}

tv_status tv_cl_window_of(const tv_window *window, tv_cl_window *out_window) {
  static const tv_window_axis UNIT = {.input = 1, .output = 1, .kernel = 1, .stride = 1, .dilation = 1};
  int64_t taps = 1;
  for (int place = 0; place < TV_CL_SPATIAL_RANK; place++) {
    const int index = place - TV_CL_SPATIAL_RANK + window->rank;
    const tv_window_axis *axis = index >= 0 ? &window->axes[index] : &UNIT;
    const int64_t extent = tv_max(tv_max(axis->input, axis->output), axis->kernel * axis->dilation);
    taps *= axis->kernel;
    if (tv_max(tv_max(extent, taps), tv_max(axis->pad_begin, axis->pad_end)) > MAX_WINDOW_EXTENT) {
      return tv_fail(TV_DEVICE_ERROR, "the window is too large for the OpenCL kernels");
    }
    out_window->axes[place] =
        (tv_cl_window_axis){(int)axis->input,    (int)axis->output,    (int)axis->kernel, (int)axis->stride,
                            (int)axis->dilation, (int)axis->pad_begin, (int)axis->pad_end};
  }
  out_window->taps = (int)taps;
  return TV_OK;
}

tv_order tv_cl_filter_order(const tv_node *node, int input) {
  tv_order order = tv_order_row_major();
  if (input == TV_FUSED_WEIGHTS) {
    const int rank = tv_node_input(node, TV_FUSED_DATA)->fact.type.shape.rank;
    for (int place = 0; place < rank - 2; place++) {
      order.axes[place] = place + 2;
    }
    order.axes[rank - 2] = tv_conv_is_transposed(node) ? 0 : 1;
    order.axes[rank - 1] = 1 - order.axes[rank - 2];
  }
  return order;
}

tv_status tv_cl_resize_convolution(tv_resize *resize, tv_cl_window *out_window) {
  const bool transposed = tv_conv_is_transposed(resize->node);
  tv_tensor *x = resize->inputs[TV_FUSED_DATA];
  tv_tensor *weights = resize->inputs[TV_FUSED_WEIGHTS];
  tv_tensor *y = resize->outputs[0];
  tv_tensor_set_order(weights, tv_cl_filter_order(resize->node, TV_FUSED_WEIGHTS));
  if (resize->input_count > TV_FUSED_BIAS && resize->inputs[TV_FUSED_BIAS] != NULL) {
    tv_tensor_set_order(resize->inputs[TV_FUSED_BIAS], tv_order_row_major());
  }
  tv_tensor_set_order(y, tv_order_channels_last(y->rank));
  resize->flops = 2.0 * (double)tv_tensor_count(transposed ? x : y) *
                  (double)tv_dims_product(weights->dims, 1, weights->rank);
  tv_window window;
  TV_TRY(tv_window_resolve(resize->node, x, weights, transposed, &window));
  return tv_cl_window_of(&window, out_window);
}
