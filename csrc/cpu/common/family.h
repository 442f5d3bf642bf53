// This folder has what the kernels of several rooms share: checked indices, sorting, conversions between
// types, computing on 16-bit tensors a piece at a time (staging.h), and copies that can be interrupted
// (paced.h). Start with this file, which every kernel uses.
//
// A file of kernels defines one family, and the families.h of its folder lists them. Where two families serve
// one operator, their `dtypes` and `supports` must not overlap.
#pragma once

#include "backend/kernel.h"

// Ends a family's file: TV_DEFINE_KERNELS(pooling, kernels), for `static const tv_kernel kernels[]`.
#define TV_DEFINE_KERNELS(name, list) \
  const tv_kernel_family tv_##name##_kernels = {(list), sizeof(list) / sizeof((list)[0])}
