#include "cpu/conv/description.h"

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
