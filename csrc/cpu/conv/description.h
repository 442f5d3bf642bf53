// How a convolution, its packed filter, its plan and its operands are described, both to the entry
// (convolver.h) and to the methods that it calls (methods.h).
#pragma once

#include "base/threads.h"
#include "cpu/gemm/gemm.h"
#include "cpu/micro/depthwise.h"
#include "cpu/micro/micro.h"
#include "cpu/micro/winograd.h"
#include "tensor/constant.h"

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
  // In elements.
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
  // Float16 or bfloat16 ask for that type, and anything else for float32. Winograd's method does not read or
  // write 16 bits, so for it tv_convolver_init changes `dtype` to float32.
  tv_dtype dtype;         // of x, y and the residual
  tv_dtype weight_dtype;  // once they are packed
  bool saves_memory;      // `weights=` has narrowed them, so Winograd's method transforms them into float16
  tv_encoding encoding;   // of the weights, if it is to multiply integers: see conv_int8.h
} tv_conv;

typedef enum tv_conv_method { TV_CONV_DIRECT, TV_CONV_DEPTHWISE, TV_CONV_WINOGRAD } tv_conv_method;

// All that decides the packed weights. It has no padding, so its bytes can key a cache.
typedef struct tv_conv_filter {
  tv_conv_channels channels;
  int64_t kernel[TV_CONV_AXES];  // the sizes other than 1 come last
  int64_t w_strides[TV_CONV_AXES];
  int64_t method;
  int64_t gemm_kernel;  // the index of the direct method's
  int64_t split_k;      // direct: as in tv_gemm
  int64_t compact;      // Winograd: whether some points are derived from the others
  int64_t halves;       // Winograd: whether the transformed weights are float16
  int64_t variant;      // direct: whether by planes; Winograd: the index of the form
} tv_conv_filter;

typedef struct tv_convolver {
  const tv_micro *micro;
  tv_conv conv;
  tv_conv_filter filter;
  const tv_gemm_kernel *gemm_kernel;   // the filter's
  const tv_gemm_kernel *point_kernel;  // Winograd: for the transformed weights
  tv_block_layout strips;              // in int8; otherwise zeros
  const char *name;
  int64_t packed_bytes;
  int64_t scratch_bytes;  // for each thread
  tv_dtype y_dtype;       // and the residual's
  unsigned clipped_axes;  // direct: a bit for each
  int64_t block;          // the most pixels (direct) or tiles (Winograd) that a thread has in hand
} tv_convolver;

typedef struct tv_conv_operands {
  const void *x;
  const void *packed;
  // Winograd: the weights as the direct method packs them, and the survey's importance of each input channel.
  const void *direct_packed;
  const float *importance;
  const float *bias;     // or NULL
  const void *residual;  // laid out as y, or NULL
  void *y;
  const tv_epilogue *epilogue;
  tv_team *team;
  char *scratch;
  size_t scratch_stride;  // from one thread's scratch to the next
} tv_conv_operands;

static inline void tv_convolver_use_kernel(tv_convolver *convolver, const tv_gemm_kernel *kernel) {
  convolver->gemm_kernel = kernel;
  convolver->filter.gemm_kernel = tv_gemm_kernel_index(kernel);
}

// The direct method's packed weights of one group, as a product's B.
static inline tv_gemm_matrix tv_convolver_weights(const tv_convolver *convolver, const void *packed) {
  return (tv_gemm_matrix){
      .layout = convolver->gemm_kernel->layout, .data = packed, .blocks = convolver->strips};
}

static inline int64_t tv_conv_element_bytes(tv_dtype dtype) {
  return dtype == TV_INT8 || dtype == TV_UINT8 ? 1 : tv_is_narrow(dtype) ? 2 : 4;
}

// NULL stays NULL.
static inline void *tv_conv_advance(const void *data, int64_t elements, tv_dtype dtype) {
  return data != NULL ? (char *)data + elements * tv_conv_element_bytes(dtype) : NULL;
}

// Some outputs of an axis, whose input is given from `first_input` on.
static inline tv_depthwise_axis tv_conv_axis_part(const tv_conv_axis *axis, tv_span outputs,
                                                  int64_t first_input) {
  return (tv_depthwise_axis){.input = axis->input - first_input,
                             .output = outputs.end - outputs.first,
                             .kernel = axis->kernel,
                             .stride = axis->stride,
                             .dilation = axis->dilation,
                             .pad = axis->pad - outputs.first * axis->stride + first_input,
                             .x_stride = axis->x_stride,
                             .y_stride = axis->y_stride};
}

// Channels cut at whole vectors, with what is left over in the last part. There are no more parts than whole
// vectors, or only one.
static inline tv_span tv_conv_channel_part(const tv_micro *micro, int64_t channels, int64_t parts,
                                           int64_t index) {
  const tv_span part = tv_span_part(channels - channels % micro->width, micro->width, parts, index);
  return (tv_span){part.first, index + 1 < parts ? part.end : channels};
}

static inline int64_t tv_conv_taps(const tv_conv_filter *filter) {
  return filter->kernel[TV_CONV_DEPTH] * filter->kernel[TV_CONV_HEIGHT] * filter->kernel[TV_CONV_WIDTH];
}

// A part of a transposed convolution may have only some of the operator's.
static inline int64_t tv_conv_weight_count(const tv_conv_filter *filter) {
  const tv_conv_channels *channels = &filter->channels;
  return tv_conv_taps(filter) * channels->groups * channels->inputs * channels->outputs * channels->phases;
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
