#pragma once

#include "graph/infer.h"
#include "ops/window.h"

// The shape of a convolution of input 0 by the input `weights`, for every operator that convolves. It checks
// the channels against `group`, and the size of the input `bias` if that is present.
TV_MUST_USE tv_status tv_conv_infer(const tv_infer *infer, int weights, int bias, bool transposed);

// Whether the node is a ConvTranspose, fused or not.
bool tv_conv_is_transposed(const tv_node *node);

// For a prototype's TV_ATTRIBUTES.
// clang-format off
#define TV_CONV_ATTRIBUTES \
  TV_WINDOW_ATTRIBUTES, {TV_MAYBE("dilations", INTS)}, {TV_INT("group", 1)}, {TV_MAYBE("kernel_shape", INTS)}
// clang-format on
