// Multiplies weights that are encoded in integers by a factor for each channel. Only their scales change, so
// they are not rounded again.
#pragma once

#include "tensor/encoded_constant.h"

// Whether the weights are in integer blocks, each of which has a single index along that axis.
bool tv_constant_can_scale_along(const tv_constant *weights, int axis);

// `factors` holds float32: one for each index along the axis. The result refers to both constants.
TV_MUST_USE tv_status tv_constant_scale_along(const tv_constant *weights, int axis, tv_constant *factors,
                                              bool divides, tv_constant **out_constant);
