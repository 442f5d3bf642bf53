// Float convolution on memory, apart from any graph. The Conv and ConvTranspose kernels describe their work
// as one or more tv_conv, and a convolver plans each and runs it by the method that suits it.
//
// Results are channels-last. The method depends on sizes, the instruction set and the caches, and never on
// the number of threads; how the work is cut between threads does not change any sum.
#pragma once

#include "base/threads.h"
#include "cpu/kernels/gemm.h"
#include "cpu/micro/winograd.h"

// The batch is an axis like the others, under a window of one.
enum { TV_CONV_BATCH, TV_CONV_DEPTH, TV_CONV_HEIGHT, TV_CONV_WIDTH, TV_CONV_AXES };

// Output o reads input o * stride + tap * dilation - pad. What lies outside the input is zero.
typedef struct tv_conv_axis {
  int64_t input;
  int64_t output;
  int64_t kernel;
  int64_t stride;
  int64_t dilation;
  int64_t pad;  // may be negative
  // In floats.
  int64_t x_stride;
  int64_t y_stride;
  int64_t w_stride;
} tv_conv_axis;

#define TV_CONV_UNIT_AXIS ((tv_conv_axis){.input = 1, .output = 1, .kernel = 1, .stride = 1, .dilation = 1})

// The channels, and where their weights lie in the source.
typedef struct tv_conv_channels {
  int64_t groups;
  int64_t inputs;   // of one group
  int64_t outputs;  // of one group
  // Usually 1. A transposed convolution of one group may compute this many neighbouring pixels as one wide
  // pixel.
  int64_t phases;
  int64_t w_offset;
  int64_t w_group_stride;
  int64_t w_input_stride;
  int64_t w_output_stride;
  int64_t w_phase_stride;
} tv_conv_channels;

typedef struct tv_conv {
  tv_conv_axis axes[TV_CONV_AXES];
  tv_conv_channels channels;
  int64_t x_channel_stride;  // if not 1, the input is read plane by plane, which suits only a few channels
  int64_t y_offset;
} tv_conv;

typedef enum tv_conv_method { TV_CONV_DIRECT, TV_CONV_DEPTHWISE, TV_CONV_WINOGRAD } tv_conv_method;

// All that decides the packed weights. It has no padding, so its bytes can key a cache.
typedef struct tv_conv_filter {
  tv_conv_channels channels;
  int64_t kernel[TV_CONV_AXES];  // the sizes other than 1 come last
  int64_t w_strides[TV_CONV_AXES];
  int64_t method;
  int64_t variant;  // direct: whether by planes; Winograd: the index of the form
} tv_conv_filter;

typedef struct tv_convolver {
  const tv_micro *micro;
  tv_conv conv;
  tv_conv_filter filter;
  const char *name;
  int64_t packed_count;   // floats of packed weights
  int64_t scratch_bytes;  // for each thread
  int64_t block;          // the most pixels (direct) or tiles (Winograd) that a thread has in hand
} tv_convolver;

typedef struct tv_conv_operands {
  const float *x;
  const float *packed;
  const float *bias;      // or NULL
  const float *residual;  // laid out as y, or NULL
  float *y;
  const tv_finish *finish;
  tv_team *team;
  char *scratch;
  size_t scratch_stride;  // from one thread's scratch to the next
} tv_conv_operands;

// The output must not be empty.
void tv_convolver_init(tv_convolver *convolver, const tv_micro *micro, const tv_conv *conv,
                       bool allow_winograd);
void tv_conv_filter_pack(const tv_micro *micro, const tv_conv_filter *filter, const float *weights,
                         float *packed);
void tv_convolver_run(const tv_convolver *convolver, const tv_conv_operands *operands);

static inline int64_t tv_conv_taps(const tv_conv_filter *filter) {
  return filter->kernel[TV_CONV_DEPTH] * filter->kernel[TV_CONV_HEIGHT] * filter->kernel[TV_CONV_WIDTH];
}

static inline int64_t tv_conv_pixels(const tv_conv *conv) {
  int64_t pixels = 1;
  for (int axis = 0; axis < TV_CONV_AXES; axis++) {
    pixels *= conv->axes[axis].output;
  }
  return pixels;
}

// Where a tap, counted in row-major order, lies in the source weights.
int64_t tv_conv_tap_offset(const tv_conv_filter *filter, int64_t tap);

// Whether that order is also the source's.
bool tv_conv_taps_are_dense(const tv_conv_filter *filter);

// The methods, each in a file of its own. Those that suit only some convolutions say whether they took this
// one.
void tv_conv_direct_init(tv_convolver *convolver);
void tv_conv_direct_pack(const tv_micro *micro, const tv_conv_filter *filter, const float *weights,
                         float *packed);
void tv_conv_direct_run(const tv_convolver *convolver, const tv_conv_operands *operands);

bool tv_conv_depthwise_init(tv_convolver *convolver);
void tv_conv_depthwise_pack(const tv_conv_filter *filter, const float *weights, float *packed);
void tv_conv_depthwise_run(const tv_convolver *convolver, const tv_conv_operands *operands);

bool tv_conv_winograd_init(tv_convolver *convolver);
void tv_conv_winograd_pack(const tv_micro *micro, const tv_conv_filter *filter, const float *weights,
                           float *packed);
void tv_conv_winograd_run(const tv_convolver *convolver, const tv_conv_operands *operands);
