#include "cpu/kernels/convolver.h"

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

void tv_convolver_init(tv_convolver *convolver, const tv_micro *micro, const tv_conv *conv,
                       bool allow_winograd) {
  *convolver = (tv_convolver){.micro = micro, .conv = *conv, .filter = describe_filter(conv)};
  simplify_axes(&convolver->conv);
  if (!tv_conv_depthwise_init(convolver) && !(allow_winograd && tv_conv_winograd_init(convolver))) {
    tv_conv_direct_init(convolver);
  }
}

void tv_conv_filter_pack(const tv_micro *micro, const tv_conv_filter *filter, const float *weights,
                         float *packed) {
  switch (filter->method) {
    case TV_CONV_DEPTHWISE:
      tv_conv_depthwise_pack(filter, weights, packed);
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
  shifted.y += convolver->conv.y_offset;
  shifted.residual = operands->residual != NULL ? operands->residual + convolver->conv.y_offset : NULL;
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
