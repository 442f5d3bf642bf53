#include "cpu/conv/convolver.h"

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

int64_t tv_conv_tap_offset(const tv_conv_filter *filter, int64_t tap) {
  int64_t offset = filter->channels.w_offset;
  for (int axis = TV_CONV_AXES - 1; tap > 0; axis--) {
    offset += tap % filter->kernel[axis] * filter->w_strides[axis];
    tap /= filter->kernel[axis];
  }
  return offset;
}

bool tv_conv_taps_are_dense(const tv_conv_filter *filter) {
  int64_t expected = 1;
  for (int axis = TV_CONV_AXES - 1; axis >= 0 && filter->kernel[axis] != 1; axis--) {
    if (filter->w_strides[axis] != expected) {
      return false;
    }
    expected *= filter->kernel[axis];
  }
  return true;
}

static tv_gemm_format choose_format(const tv_micro *micro, const tv_conv *conv) {
  if (conv->weight_dtype != TV_BFLOAT16) {
    return conv->weight_dtype == TV_FLOAT16 ? TV_GEMM_FLOAT16 : TV_GEMM_FLOAT32;
  }
  bool paired =
      tv_gemm_has_pairs(micro) && conv->dtype == TV_BFLOAT16 && conv->x_channel_stride == 1 &&
      conv->channels.inputs % 2 == 0 &&
      conv->channels.outputs * conv->channels.phases > micro->width / 4;  // folding beats pairs below that
  for (int axis = 0; axis < TV_CONV_AXES; axis++) {
    paired &= conv->axes[axis].x_stride % 2 == 0 || conv->axes[axis].input == 1;
  }
  return paired ? TV_GEMM_BFLOAT16_PAIRS : TV_GEMM_BFLOAT16;
}

void tv_convolver_init(tv_convolver *convolver, const tv_micro *micro, const tv_conv *conv,
                       bool allow_winograd) {
  *convolver = (tv_convolver){.micro = micro, .conv = *conv, .filter = describe_filter(conv)};
  simplify_axes(&convolver->conv);
  convolver->filter.format = choose_format(micro, &convolver->conv);
  // Only the direct method sums in blocks.
  if (allow_winograd && conv->channels.inputs > 1 && conv->channels.inputs <= TV_GEMM_LONGEST_CHAIN / 4 &&
      tv_conv_winograd_init(convolver)) {
    convolver->conv.dtype = TV_FLOAT32;
  } else if (tv_conv_taps(&convolver->filter) * conv->channels.inputs > TV_GEMM_LONGEST_CHAIN ||
             !tv_conv_depthwise_init(convolver)) {
    tv_conv_direct_init(convolver, true);
  }
  convolver->y_dtype = convolver->conv.dtype;
}

void tv_conv_filter_pack(const tv_micro *micro, const tv_conv_filter *filter, const float *weights,
                         float *packed) {
  switch (filter->method) {
    case TV_CONV_DEPTHWISE:
      tv_conv_depthwise_pack(micro, filter, weights, packed);
      break;
    case TV_CONV_WINOGRAD:
      tv_conv_winograd_pack(micro, filter, weights, packed);
      break;
    default:
      tv_conv_direct_pack(micro, filter, weights, packed);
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
  convolver->filter.format = choose_format(micro, conv);
  for (int axis = 0; axis < TV_CONV_AXES; axis++) {
    // An empty image runs nothing, but its weights are packed all the same.
    convolver->conv.axes[axis].output = tv_max(conv->axes[axis].output, 1);
  }
  convolver->conv.axes[TV_CONV_BATCH] = TV_CONV_UNIT_AXIS;
  if (!tv_conv_depthwise_init(convolver)) {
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
