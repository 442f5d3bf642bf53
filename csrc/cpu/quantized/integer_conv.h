// Exact convolutions of bytes, of any rank. A matrix product is one with a single tap, over the rows of A.
//
// A task takes a band of outputs along the first spatial axis, and some panels of the weights. It reads the
// input in place if that is unsigned, channels-last and needs no padding; otherwise it first stages its band
// in that form. Then, a few pixels at a time, it makes int32 sums and rescales them while they are in the
// first-level cache. The output is channels-last.
#pragma once

#include "base/threads.h"
#include "cpu/common/span.h"
#include "cpu/micro/quantize.h"
#include "cpu/quantized/integer_filter.h"
#include "ops/window.h"
#include "tensor/activation.h"

typedef struct tv_integer_conv {
  tv_window window;
  int64_t samples;
  int64_t channels;  // Of the input.
  bool x_is_signed;
  int64_t sample_stride;
  int64_t channel_stride;
  int64_t x_strides[TV_MAX_SPATIAL_RANK];
  tv_integer_filter filter;  // The caller sets its groups, inputs, outputs, strides and sign.

  // Set by tv_integer_conv_settle.
  bool staged;
  int64_t spans[TV_MAX_SPATIAL_RANK];    // The inputs under a band, padding included.
  int64_t strides[TV_MAX_SPATIAL_RANK];  // Of what the microkernel reads.
  int64_t row_pixels;                    // Outputs for one position of the first axis.
  int64_t band_rows;                     // At most.
  int64_t *pixels;                       // Where each output of a band starts to read.
  int64_t *segments;
  size_t wide_offset;    // In the scratch, of the band in 16 bits, where some panel may need that.
  size_t scratch_bytes;  // For each worker.
} tv_integer_conv;

// The output must not be empty.
TV_MUST_USE tv_status tv_integer_conv_settle(tv_integer_conv *conv, tv_region *region);

// The bytes from where the first of so many pixels starts to read to where the last ends, if no stride is
// negative.
int64_t tv_integer_conv_reach(const tv_integer_conv *conv, int64_t pixels);

// See ops/quantized_product.h. A pointer is NULL where its input is absent; without scales, `y` takes the
// sums.
typedef struct tv_integer_operands {
  const uint8_t *x;
  int32_t x_zero_point;
  float x_scale;
  const void *packed;
  const uint8_t *w_zero_points;
  int64_t w_zero_point_stride;  // 0 or 1, like the next.
  const float *w_scales;
  int64_t w_scale_stride;
  const int32_t *bias;
  const float *shifts;
  const void *residual;
  tv_dtype residual_dtype;
  tv_epilogue epilogue;

  void *y;
  tv_dtype y_dtype;
  float y_scale;
  int32_t y_zero_point;
  float sum_scale;
  float sum_low;
  float sum_high;
  float residual_scale;
  float residual_zero_point;

  tv_team *team;
  char *scratch;
  size_t scratch_stride;
} tv_integer_operands;

void tv_integer_conv_run(const tv_integer_conv *conv, const tv_integer_operands *operands);

// Copies the inputs under some rows of outputs, and of those some channels, into `target`, padded with the
// zero point.
void tv_integer_conv_stage(const tv_integer_conv *conv, const uint8_t *sample, uint8_t zero_point,
                           tv_span rows, tv_span channels, uint8_t *target);
