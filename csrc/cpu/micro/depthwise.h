// Depthwise convolution of one line of output, channels last, with the channels across the vector's lanes.
#pragma once

#include <stdint.h>

#include "cpu/micro/activation.h"

typedef struct tv_depthwise_line {
  // The input lines under the window, one for each of its rows: pixel 0 of each, or NULL for a line of
  // padding.
  const float *const *lines;
  int64_t line_count;
  int64_t input_width;
  int64_t x_stride;  // floats between input pixels

  int64_t kernel;  // the window along the line
  int64_t stride;
  int64_t dilation;
  int64_t pad;

  const float *weights;  // [line_count][kernel][weight_stride]
  int64_t weight_stride;
  int64_t channels;
  const float *bias;  // or NULL

  float *y;  // pixel 0 of the output line
  int64_t y_stride;
  int64_t first;  // the pixels to compute
  int64_t end;
  const float *residual;  // laid out as y, or NULL
  const tv_finish *finish;
} tv_depthwise_line;

typedef struct tv_micro_depthwise {
  void (*convolve)(const tv_depthwise_line *line);
} tv_micro_depthwise;
