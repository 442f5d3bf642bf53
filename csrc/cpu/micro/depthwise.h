// Windows that keep the channels, or small groups of them, apart, on channels-last pixels, with the channels
// across the vector's lanes.
#pragma once

#include <stdint.h>

#include "cpu/micro/activation.h"

// Output o reads input o * stride + tap * dilation - pad, unless that is outside [0, input).
typedef struct tv_depthwise_axis {
  int64_t input;
  int64_t output;
  int64_t kernel;
  int64_t stride;
  int64_t dilation;
  int64_t pad;
  int64_t x_stride;  // in floats
  int64_t y_stride;
} tv_depthwise_axis;

// A rectangle of output pixels.
//
// Channels go a vector at a time. If some are left over, the last vector overlaps the one before it; only
// where there is less than one vector in all is it partial. The weights are [vector][tap][input][lane] to
// match.
typedef struct tv_depthwise_block {
  const float *x;
  float *y;
  int64_t channels;  // of the output
  tv_depthwise_axis down;
  tv_depthwise_axis along;

  // The rest is for `convolve` alone. A window of three dimensions covers several planes of the input.
  int64_t planes;
  int64_t plane_stride;
  // Of one group. Where they are not both 1, the outputs divide the vector's width and are no fewer than the
  // inputs, and there is a whole vector of channels.
  int64_t group_inputs;
  int64_t group_outputs;
  const float *weights;   // at the first plane's first tap
  int64_t taps;           // times the group's inputs: from one vector's weights to the next's
  const float *bias;      // or NULL
  const float *residual;  // laid out as y, or NULL
  const tv_epilogue *epilogue;
} tv_depthwise_block;

typedef struct tv_micro_depthwise {
  void (*convolve)(const tv_depthwise_block *block);
  // Max pooling. A NaN wins, and a window that lies wholly in the padding gives minus infinity.
  void (*largest)(const tv_depthwise_block *block);
} tv_micro_depthwise;
