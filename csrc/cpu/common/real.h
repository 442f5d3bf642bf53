// Lets one kernel serve float32, through the microkernels, and float64, through plain loops. Other
// types are staged (see staging.h), or read and written an element at a time.
#pragma once

#include "cpu/micro/normalize.h"
#include "cpu/micro/reduce.h"
#include "tensor/tensor.h"

// The type to compute in for a tensor of `dtype`.
static inline tv_dtype tv_real_dtype(tv_dtype dtype) {
  return dtype == TV_FLOAT32 || tv_dtype_size(dtype) < sizeof(float) ? TV_FLOAT32 : TV_FLOAT64;
}

// The functions for elements of `dtype`, which is one of those two.
const tv_micro_normalize *tv_normalize_functions(tv_dtype dtype);
// Each column's sum of magnitudes, or of squares.
void tv_real_magnitudes(tv_dtype dtype, const void *x, tv_columns columns, bool squares, double *out_sums);

// tv_dtype_size, without a call for the usual type.
static inline int64_t tv_real_size(tv_dtype dtype) {
  return (int64_t)(dtype == TV_FLOAT32 ? sizeof(float) : tv_dtype_size(dtype));
}

// These three take any real number or bool. A value is stored as Cast does it, by way of float32 if it
// becomes a narrower float.
static inline void *tv_real_address(const void *data, tv_dtype dtype, int64_t index) {
  return (char *)data + index * tv_real_size(dtype);
}

double tv_real_load_other(const void *data, tv_dtype dtype, int64_t index) __attribute__((pure));
void tv_real_store_other(void *data, tv_dtype dtype, int64_t index, double value);

static inline double tv_real_load(const void *data, tv_dtype dtype, int64_t index) {
  if (dtype == TV_FLOAT32) {
    return ((const float *)data)[index];
  }
  return dtype == TV_FLOAT64 ? ((const double *)data)[index] : tv_real_load_other(data, dtype, index);
}

static inline void tv_real_store(void *data, tv_dtype dtype, int64_t index, double value) {
  if (dtype == TV_FLOAT32) {
    ((float *)data)[index] = (float)value;
  } else if (dtype == TV_FLOAT64) {
    ((double *)data)[index] = value;
  } else {
    tv_real_store_other(data, dtype, index, value);
  }
}

// Two entries of a list of kernels, which differ only in the type that they compute in.
// clang-format off
#define TV_REAL_KERNELS(...)                                         \
  {.dtypes = TV_FLOATS_TO_32, .floats_as = TV_FLOAT32, __VA_ARGS__}, \
  {.dtypes = TV_ONLY(TV_FLOAT64), .floats_as = TV_FLOAT64, __VA_ARGS__}
// clang-format on
