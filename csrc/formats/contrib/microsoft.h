// What the adapters of ONNX Runtime's operators share.
#pragma once

#include "formats/contrib/adapter.h"

// Begins an adapter's `origin`.
#define TV_FOREIGN(type) .name = (type), .domain = TV_MICROSOFT, .since = 1

// clang-format off
#define TV_WINDOW_ATTRIBUTE_NAMES "auto_pad kernel_shape pads strides"
#define TV_WINDOW_ATTRIBUTE_SPECS \
  {TV_MAYBE("auto_pad", STRING)}, {TV_MAYBE("kernel_shape", INTS)}, {TV_MAYBE("pads", INTS)}, {TV_MAYBE("strides", INTS)}
#define TV_CONV_ATTRIBUTE_NAMES TV_WINDOW_ATTRIBUTE_NAMES " dilations group"
#define TV_CONV_ATTRIBUTE_SPECS TV_WINDOW_ATTRIBUTE_SPECS, {TV_MAYBE("dilations", INTS)}, {TV_MAYBE("group", INT)}
// clang-format on

// The sizes of some axes, as a vector.
tv_value *tv_expand_sizes(tv_expansion *to, tv_value *value, int first, int end);
tv_value *tv_expand_transpose(tv_expansion *to, tv_value *value, const tv_order *order, int rank);
