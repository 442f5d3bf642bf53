// The geometry of a sliding window, shared by convolutions and pooling.
//
// It comes from a node's attributes, any of which the operator may lack: kernel_shape, strides, dilations,
// pads, auto_pad and ceil_mode; and for the transposed form, output_padding and output_shape.
#pragma once

#include "graph/infer.h"

#define TV_MAX_SPATIAL_RANK (TV_MAX_RANK - 2)

// Tap k of output o reads input o * stride + k * dilation - pad_begin. In the transposed form the roles swap:
// tap k of input i adds to output i * stride + k * dilation - pad_begin.
//
// Kernel, stride, dilation, their extent and the pads are all below 2^31, so such positions cannot overflow.
typedef struct tv_window_axis {
  int64_t input;
  int64_t output;
  int64_t kernel;
  int64_t stride;
  int64_t dilation;
  int64_t pad_begin;  // Never negative.
  // With ceil_mode the last window may reach past it. In the transposed form it is what is cut from the end
  // of the full result, and is negative where output_padding or output_shape add to that instead.
  int64_t pad_end;
} tv_window_axis;

typedef struct tv_window {
  int rank;  // The number of spatial axes.
  tv_window_axis axes[TV_MAX_SPATIAL_RANK];
} tv_window;

// Gives the output the shape (N, channels, spatial sizes...), for an input of (N, C, spatial sizes...).
// `weights` is the shape of a convolution's weights, or NULL for pooling.
TV_MUST_USE tv_status tv_window_infer(const tv_infer *infer, const tv_shape *weights, bool transposed,
                                      tv_dim channels, tv_shape *out_shape);

// The same geometry in numbers, for a kernel's `resize`. Neither tensor needs data; `weights` may be NULL.
TV_MUST_USE tv_status tv_window_resolve(const tv_node *node, const tv_tensor *input, const tv_tensor *weights,
                                        bool transposed, tv_window *out_window);

// The taps of one output that fall inside the input: `count` of them, from tap `first`, which reads
// `position`.
typedef struct tv_window_taps {
  int64_t first;
  int64_t count;
  int64_t position;
} tv_window_taps;

tv_window_taps tv_window_taps_at(const tv_window_axis *axis, int64_t output);

// For a prototype's TV_ATTRIBUTES.
// clang-format off
#define TV_WINDOW_ATTRIBUTES                                                         \
  {TV_TEXT("auto_pad", "NOTSET"), .choices = "NOTSET|SAME_UPPER|SAME_LOWER|VALID"}, \
  {TV_MAYBE("pads", INTS)}, {TV_MAYBE("strides", INTS)}
// clang-format on
