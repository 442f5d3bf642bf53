// Exact convolutions of bytes, of any rank, as quantised products whose rows are windows.
//
// A task takes a band of outputs along the first spatial axis, and some panels of the weights. It reads the
// input in place if that is unsigned, channels-last and needs no padding; otherwise it first stages its band
// in that form. The output is channels-last.
#pragma once

#include "cpu/gemm/gemm.h"
#include "cpu/gemm/int8_panels.h"
#include "ops/window.h"

typedef struct tv_integer_conv {
  tv_window window;
  int64_t samples;
  int64_t channels;  // Of the input.
  bool x_is_signed;
  int64_t sample_stride;
  int64_t channel_stride;
  int64_t x_strides[TV_MAX_SPATIAL_RANK];
  bool keeps_axes;        // even if it is pointwise, since its bands are to be lines
  tv_int8_filter filter;  // The caller sets all but its kernel and its taps.

  // Set by tv_integer_conv_settle.
  bool depthwise;   // See integer_depthwise.h.
  int64_t stretch;  // The most outputs of a line that it takes at a time.
  int64_t panels;   // Of all groups.
  int64_t panel_width;
  bool staged;
  int64_t spans[TV_MAX_SPATIAL_RANK];    // The inputs under a band, padding included.
  int64_t strides[TV_MAX_SPATIAL_RANK];  // Of what the microkernel reads.
  int64_t row_pixels;                    // Outputs for one position of the first axis.
  int64_t band_rows;                     // At most.
  size_t staged_bytes;                   // In a worker's scratch memory, before the product's own.
  size_t scratch_bytes;
} tv_integer_conv;

static inline bool tv_integer_conv_is_depthwise(int64_t groups, int64_t inputs, int64_t outputs) {
  return groups > 1 && inputs == 1 && outputs == groups;
}

// The inputs under so many outputs, padding included.
static inline int64_t tv_integer_conv_span(const tv_window_axis *axis, int64_t outputs) {
  return (outputs - 1) * axis->stride + (axis->kernel - 1) * axis->dilation + 1;
}

// Asks for the input channels-last, unless it is quicker to read it as it lies.
void tv_integer_conv_require_readable(tv_tensor *x, bool depthwise);

// All but the window, for an input and weights with these shapes and strides.
tv_integer_conv tv_integer_conv_describe(const tv_tensor *x, const tv_tensor *w, int64_t groups);

// The output must not be empty. `gemm` has its quantisation, and gets its kernel, and the sizes and strides
// of the largest band's product.
TV_MUST_USE tv_status tv_integer_conv_settle(tv_integer_conv *conv, tv_gemm *gemm, tv_region *region);

// `gemm` now also has a team, the packed filter, and the addresses of the whole input, output and residual.
void tv_integer_conv_run(const tv_integer_conv *conv, const tv_gemm *gemm);

// Some positions of the output's first axis, for some output channels.
typedef struct tv_integer_band {
  tv_span rows;
  tv_span columns;
  const uint8_t *x;  // One sample, from this position of its first axis on.
  int64_t first_input;
  int64_t pixel_stride;  // Only if it is depthwise. Then `x` also starts at the first of the columns.
} tv_integer_band;

// Computes a band of any height on the calling thread, with the product's scratch memory as its own. Its C
// and its residual start at the band's first pixel.
void tv_integer_conv_run_band(const tv_integer_conv *conv, tv_gemm gemm, const tv_integer_band *band);

// Copies the inputs under at most `band_rows` into `target`: unsigned, and padded with `zero_point`.
void tv_integer_conv_stage(const tv_integer_conv *conv, const tv_integer_band *band, uint8_t zero_point,
                           uint8_t *target);
