// Lets one kernel serve float32, through the microkernels, and float64, through plain loops.
#pragma once

#include "cpu/micro/normalize.h"
#include "cpu/micro/reduce.h"
#include "tensor/tensor.h"

// The functions for elements of `dtype`, which is one of those two.
const tv_micro_normalize *tv_normalize_functions(tv_dtype dtype);
void tv_real_blend(tv_dtype dtype, const tv_reduce_blend *blend);

static inline void *tv_real_address(const void *data, tv_dtype dtype, int64_t index) {
  return dtype == TV_FLOAT64 ? (void *)((double *)data + index) : (void *)((float *)data + index);
}

static inline double tv_real_load(const void *data, tv_dtype dtype, int64_t index) {
  return dtype == TV_FLOAT64 ? ((const double *)data)[index] : ((const float *)data)[index];
}

static inline void tv_real_store(void *data, tv_dtype dtype, int64_t index, double value) {
  if (dtype == TV_FLOAT64) {
    ((double *)data)[index] = value;
  } else {
    ((float *)data)[index] = (float)value;
  }
}

// Two entries of a list of kernels, which differ only in the type that they compute in.
// clang-format off
#define TV_REAL_KERNELS(...)                                         \
  {.dtypes = TV_FLOATS_TO_32, .floats_as = TV_FLOAT32, __VA_ARGS__}, \
  {.dtypes = TV_ONLY(TV_FLOAT64), .floats_as = TV_FLOAT64, __VA_ARGS__}
// clang-format on
