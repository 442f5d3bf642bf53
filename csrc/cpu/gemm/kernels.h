// The one list of product kernels, and choosing from it by types and CPU features.
#pragma once

#include "cpu/micro/gemm.h"

// From this depth on, one column is faster with the lanes along the depth than alone in a vector.
enum { TV_GEMM_LEAST_DOT_DEPTH = 32 };

// The first kernel for these types that the processor runs, or NULL.
const tv_gemm_kernel *tv_gemm_find(tv_dtype a, tv_dtype b, tv_gemm_layout layout);

// The kernel of quantised products. Never NULL.
static inline const tv_gemm_kernel *tv_gemm_find_int8(void) {
  return tv_gemm_find(TV_UINT8, TV_INT8, TV_GEMM_PANELS);
}

static inline bool tv_gemm_is_int8(const tv_gemm_kernel *kernel) {
  return kernel->sums == TV_INT32;
}

// The best kernel for which to pack a B of that type and size. Never NULL, but it may want wider types.
const tv_gemm_kernel *tv_gemm_choose(tv_dtype a, tv_dtype b, int64_t depth, int64_t columns);

// A kernel's place in the list, which is the same in every process, and so can key packed weights.
int64_t tv_gemm_kernel_index(const tv_gemm_kernel *kernel);
const tv_gemm_kernel *tv_gemm_kernel_at(int64_t index);  // NULL past the last

// The type in which numbers of `dtype` are summed: float32, float64, or int64, which wraps.
static inline tv_dtype tv_gemm_sum_dtype(tv_dtype dtype) {
  return tv_dtype_is_integer(dtype) ? TV_INT64 : dtype == TV_FLOAT64 ? TV_FLOAT64 : TV_FLOAT32;
}

// Rows that are whole tiles, also under the lower tile of a wide panel.
static inline int64_t tv_gemm_row_unit(const tv_gemm_kernel *kernel) {
  return 2 * (int64_t)kernel->tile_rows;
}
