// Convolutions whose windows cannot be read where they lie. A thread writes those of a few pixels into rows,
// and multiplies them by the weights, which are packed on each run. The output is channels-last.
#pragma once

#include "cpu/gemm/gemm.h"

typedef struct tv_im2col {
  tv_gemm gemm;  // Of one group, without addresses.
  int64_t groups;
  int bias_input;
  int residual_input;  // -1 for an operator that has none.
  tv_epilogue epilogue;
  // Writes a window, in the order of an output channel's weights and in the type of the sums. Pixels are
  // counted through all samples.
  void (*write_window)(const tv_call *call, int64_t pixel, int64_t group, void *row);
} tv_im2col;

// The caller has set all but `gemm`. The weights are the second input, and have a dense run for each output
// channel.
void tv_im2col_resize(tv_resize *resize, tv_im2col *plan);
// For a kernel whose plan starts with a tv_im2col.
TV_MUST_USE tv_status tv_im2col_run(const tv_call *call);
