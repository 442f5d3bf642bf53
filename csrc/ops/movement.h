// What the operators that only move data share with each other, and with their kernels.
#pragma once

#include "graph/infer.h"

// ONNX's "all tensor types" before opset 13, and its widest list since.
#define TV_CLASSIC_BEFORE_13 (TV_CLASSIC & ~TV_ONLY(TV_BFLOAT16))
#define TV_MOVABLE (TV_ANY & ~(TV_ONLY(TV_FLOAT6E2M3) | TV_ONLY(TV_FLOAT6E3M2)))

// Arithmetic on sizes gives the unknown size when it overflows. In a shape plan, where that would read as
// "only running can tell", this turns it into an error.
TV_MUST_USE tv_status tv_infer_check_overflow(const tv_infer *infer);
// The node's "axis" attribute, counted from 0, for a tensor of that rank.
TV_MUST_USE tv_status tv_infer_axis(const tv_infer *infer, int rank, int *out_axis);
// The same for a node that inference has accepted.
int tv_node_axis(const tv_node *node, int rank);
// The shape that an input spells out, as Expand's and ConstantOfShape's do.
TV_MUST_USE tv_status tv_infer_spelled_shape(const tv_infer *infer, int input, tv_shape *out_shape);
// Sets the first output's dtype to the one whose number the attribute holds, or else to `fallback`.
TV_MUST_USE tv_status tv_infer_dtype_attribute(tv_infer *infer, const char *name, tv_dtype fallback);
// Describes a dense tensor of the fact's shape. False unless that is static.
bool tv_fact_describe(const tv_fact *fact, tv_tensor *out_tensor);

// A view rule gives `output`, which has its sizes, the strides under which it reads `input` in place, and
// returns its offset in elements. One rule serves both the kernel and the tracking of symbolic contents.
typedef int64_t (*tv_view_rule)(const tv_infer *infer, const tv_tensor *input, tv_tensor *output);

int64_t tv_transpose_view(const tv_infer *infer, const tv_tensor *input, tv_tensor *output);
int64_t tv_expand_view(const tv_infer *infer, const tv_tensor *input, tv_tensor *output);
int64_t tv_slice_view(const tv_infer *infer, const tv_tensor *input, tv_tensor *output);

// Tracks the elements of `view`, which reads the first input's row-major elements from `offset` on.
void tv_track_strided(const tv_infer *infer, const tv_tensor *view, int64_t offset, tv_dim *out_elements);
void tv_track_view(const tv_infer *infer, tv_view_rule rule, tv_dim *out_elements);

// The size, along the axis of length `size`, of one of a Split's outputs.
tv_dim tv_split_size(const tv_infer *infer, tv_dim size, int output);

// What Pad, CenterCropPad or Tile puts before each axis of its input; negative where it cuts. For a shape
// plan.
void tv_leading_pads(const tv_infer *infer, int64_t *out_pads);

// The axis of a CumSum, CumProd or LogCumSumExp, as the node gives it.
tv_dim tv_cumulative_axis(const tv_infer *infer);
