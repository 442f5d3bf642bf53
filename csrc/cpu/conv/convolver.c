#include "cpu/conv/convolver.h"

#include "cpu/conv/conv_int8.h"
#include "cpu/conv/methods.h"

static bool is_pointwise(const tv_conv_axis *axis) {
  return axis->kernel == 1 && axis->stride == 1 && axis->pad == 0 && axis->input == axis->output;
}

// Drops the axes on which nothing happens, and joins neighbours that the window does not see, so that the
// last axis is as long as it can be. A 1x1 convolution becomes one line of pixels, and a column becomes a
// row.
static void simplify_axes(tv_conv *conv) {
  int last = TV_CONV_AXES;
  for (int index = TV_CONV_AXES - 1; index >= 0; index--) {
    tv_conv_axis axis = conv->axes[index];
    conv->axes[index] = TV_CONV_UNIT_AXIS;
    axis.stride = axis.output > 1 ? axis.stride : 1;
    axis.dilation = axis.kernel > 1 ? axis.dilation : 1;
    if (is_pointwise(&axis) && axis.output == 1) {
      continue;
    }
    tv_conv_axis *inner = last < TV_CONV_AXES ? &conv->axes[last] : NULL;
    if (inner != NULL && is_pointwise(&axis) && is_pointwise(inner) &&
        axis.x_stride == inner->x_stride * inner->input && axis.y_stride == inner->y_stride * inner->output) {
      inner->input *= axis.input;
      inner->output *= axis.output;
    } else {
      conv->axes[--last] = axis;
    }
  }
}

static tv_conv_filter describe_filter(const tv_conv *conv) {
  tv_conv_filter filter = {.channels = conv->channels, .kernel = {1, 1, 1, 1}};
  int last = TV_CONV_AXES;
  for (int axis = TV_CONV_AXES - 1; axis >= 0; axis--) {
    if (conv->axes[axis].kernel != 1) {
      last--;
      filter.kernel[last] = conv->axes[axis].kernel;
      filter.w_strides[last] = conv->axes[axis].w_stride;
    }
  }
  return filter;
}

// A kernel that reads 16-bit inputs as they are needs whole steps of channels at each pixel. For very few
// outputs, split-K in float32 is faster.
static const tv_gemm_kernel *choose_kernel(const tv_conv *conv) {
  const tv_dtype weights = tv_is_narrow(conv->weight_dtype) ? conv->weight_dtype : TV_FLOAT32;
  const tv_gemm_kernel *native =
      tv_is_narrow(conv->dtype) ? tv_gemm_find(conv->dtype, weights, TV_GEMM_PANELS) : NULL;
  const bool suits = native != NULL && conv->x_channel_stride == 1 &&
                     conv->channels.inputs % native->step == 0 &&
                     conv->channels.outputs * conv->channels.phases > native->lanes / 4;
  return suits ? native : tv_gemm_find(TV_FLOAT32, weights, TV_GEMM_PANELS);
}

void tv_convolver_init(tv_convolver *convolver, const tv_micro *micro, const tv_conv *conv,
                       bool allow_winograd) {
  *convolver = (tv_convolver){.micro = micro, .conv = *conv, .filter = describe_filter(conv)};
  simplify_axes(&convolver->conv);
  tv_convolver_use_kernel(convolver, choose_kernel(conv));
  // Only the direct method multiplies integers, or sums in blocks.
  if (conv->encoding.block > 0) {
    tv_conv_int8_init(convolver);
    tv_conv_direct_init(convolver, true);
  } else if (allow_winograd && conv->channels.inputs > 1 &&
             conv->channels.inputs <= TV_GEMM_LONGEST_CHAIN / 4 && tv_conv_winograd_init(convolver)) {
    convolver->conv.dtype = TV_FLOAT32;
  } else if (tv_conv_taps(&convolver->filter) * conv->channels.inputs > TV_GEMM_LONGEST_CHAIN ||
             !tv_conv_depthwise_init(convolver)) {
    tv_conv_direct_init(convolver, true);
  }
  convolver->y_dtype = convolver->conv.dtype;
}

void tv_conv_filter_pack(const tv_micro *micro, const tv_conv_filter *filter, const float *weights,
                         void *packed) {
  switch (filter->method) {
    case TV_CONV_DEPTHWISE:
      tv_conv_depthwise_pack(micro, filter, weights, packed);
      break;
    case TV_CONV_WINOGRAD:
      tv_conv_winograd_pack(micro, filter, weights, packed);
      break;
    default:
      tv_conv_direct_pack(filter, weights, packed);
  }
}

void tv_convolver_run(const tv_convolver *convolver, const tv_conv_operands *operands) {
  tv_conv_operands shifted = *operands;
  shifted.y = tv_conv_advance(operands->y, convolver->conv.y_offset, convolver->conv.dtype);
  shifted.residual = tv_conv_advance(operands->residual, convolver->conv.y_offset, convolver->conv.dtype);
  switch (convolver->filter.method) {
    case TV_CONV_DEPTHWISE:
      tv_conv_depthwise_run(convolver, &shifted);
      break;
    case TV_CONV_WINOGRAD:
      tv_conv_winograd_run(convolver, &shifted);
      break;
    default:
      tv_conv_direct_run(convolver, &shifted);
  }
}

void tv_convolver_init_by_rows(tv_convolver *convolver, const tv_micro *micro, const tv_conv *conv) {
  *convolver = (tv_convolver){.micro = micro, .conv = *conv, .filter = describe_filter(conv)};
  tv_convolver_use_kernel(convolver, choose_kernel(conv));
  for (int axis = 0; axis < TV_CONV_AXES; axis++) {
    // An empty image runs nothing, but its weights are packed all the same.
    convolver->conv.axes[axis].output = tv_max(conv->axes[axis].output, 1);
  }
  convolver->conv.axes[TV_CONV_BATCH] = TV_CONV_UNIT_AXIS;
  if (conv->encoding.block > 0) {
    tv_conv_int8_init(convolver);
    tv_conv_direct_init(convolver, false);
  } else if (!tv_conv_depthwise_init(convolver)) {
    tv_conv_direct_init(convolver, false);
  }
}

void tv_convolver_run_rows(const tv_convolver *convolver, tv_span rows, tv_dtype y_dtype, int64_t y_stride,
                           const tv_conv_operands *operands) {
  tv_convolver part = *convolver;
  tv_conv_axis *down = &part.conv.axes[TV_CONV_HEIGHT];
  tv_conv_axis *along = &part.conv.axes[TV_CONV_WIDTH];
  part.y_dtype = y_dtype;
  along->y_stride = y_stride;
  down->y_stride = y_stride * along->output;
  down->pad -= rows.first * down->stride;
  down->output = rows.end - rows.first;
  tv_conv_direct_run(&part, operands);
}
