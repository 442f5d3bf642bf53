// Each kernel file in this folder defines one family, and families.def lists them. Where two families serve
// one operator, their `dtypes` and `supports` must not overlap.
#pragma once

#include "backend/kernel.h"

#define TV_FAMILY(name) extern const tv_kernel_family tv_##name##_kernels;
#include "cpu/families.def"
#undef TV_FAMILY

// Ends a family's file: TV_DEFINE_KERNELS(pooling, kernels), for `static const tv_kernel kernels[]`.
#define TV_DEFINE_KERNELS(name, list) \
  const tv_kernel_family tv_##name##_kernels = {(list), sizeof(list) / sizeof((list)[0])}
