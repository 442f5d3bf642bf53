// The exact sums of a depthwise convolution of bytes, for a few pixels and up to TV_SUM_COLUMNS channels.
#pragma once

#include "cpu/micro/quantize.h"

// Whatever has an entry for each channel is readable to the end of the last vector.
typedef struct tv_depthwise_int8_call {
  // A pixel's tap reads the channels at x + pixels[pixel] + taps[tap].
  const uint8_t *x;
  const int64_t *pixels;
  int64_t pixel_count;  // at most TV_SUM_ROWS
  const int64_t *taps;
  int64_t tap_count;  // at least 1
  int64_t channels;

  const int32_t *weights;  // a row for each tap, with values that fit a byte
  int64_t weight_stride;
  const int32_t *zero_points;  // are subtracted from the weights

  const int32_t *starts;  // what each channel's sums start from
  int32_t *sums;          // TV_SUM_ROWS by TV_SUM_COLUMNS
} tv_depthwise_int8_call;

typedef struct tv_micro_depthwise_int8 {
  void (*sum)(const tv_depthwise_int8_call *call);
} tv_micro_depthwise_int8;
