// B, and how it is packed into a kernel's panels. Each panel holds its whole depth in one run of memory.
#pragma once

#include "cpu/common/real.h"
#include "cpu/common/span.h"
#include "cpu/gemm/kernels.h"

typedef struct tv_gemm_matrix {
  tv_gemm_layout layout;
  const void *data;
  // If it is strided. Strides count elements.
  tv_dtype dtype;
  int64_t row_stride;
  int64_t column_stride;
  tv_block_layout blocks;  // If it is strips.
} tv_gemm_matrix;

static inline tv_gemm_matrix tv_gemm_strided(tv_dtype dtype, const void *data, int64_t row_stride,
                                             int64_t column_stride) {
  return (tv_gemm_matrix){TV_GEMM_STRIDED, data, dtype, row_stride, column_stride, {0}};
}

// NULL stays NULL.
static inline void *tv_gemm_advance(const void *data, int64_t elements, tv_dtype dtype) {
  return data != NULL ? tv_real_address(data, dtype, elements) : NULL;
}

static inline int64_t tv_gemm_padded_width(const tv_gemm_kernel *kernel, int64_t columns) {
  return (columns + kernel->lanes - 1) & -(int64_t)kernel->lanes;
}

static inline int64_t tv_gemm_panel_count(const tv_gemm_kernel *kernel, int64_t columns) {
  const int64_t spare = kernel->widest_panel - kernel->panel_width;
  return columns > spare ? tv_divide_up(columns - spare, kernel->panel_width) : columns > 0;
}

// The columns of the panel that starts at column `first`.
static inline tv_span tv_gemm_panel_from(const tv_gemm_kernel *kernel, int64_t columns, int64_t first) {
  return (tv_span){first, columns - first <= kernel->widest_panel ? columns : first + kernel->panel_width};
}

static inline tv_span tv_gemm_panel_columns(const tv_gemm_kernel *kernel, int64_t columns, int64_t panel) {
  return tv_gemm_panel_from(kernel, columns, panel * kernel->panel_width);
}

// The columns of the panel in which a column lies.
static inline tv_span tv_gemm_panel_around(const tv_gemm_kernel *kernel, int64_t columns, int64_t column) {
  const int64_t panel = column / kernel->panel_width;
  const bool joined = panel > 0 && columns - (panel - 1) * kernel->panel_width <= kernel->widest_panel;
  return tv_gemm_panel_columns(kernel, columns, panel - joined);
}

int64_t tv_gemm_packed_int8_bytes(const tv_gemm_kernel *kernel, int64_t depth, int64_t columns);

// Of a packed B, which is faster if it is aligned to TV_ALIGNMENT. A panel starts where a B of only the
// columns before it would end.
static inline int64_t tv_gemm_packed_bytes(const tv_gemm_kernel *kernel, int64_t depth, int64_t columns) {
  if (tv_gemm_is_int8(kernel)) {
    return tv_gemm_packed_int8_bytes(kernel, depth, columns);
  }
  const int64_t whole_steps = (depth + kernel->step - 1) & -(int64_t)kernel->step;
  return whole_steps * tv_gemm_padded_width(kernel, columns) * tv_real_size(kernel->b);
}

// Packs some steps of some columns as a matrix of their own. `b` is strided, or else strips, which the kernel
// must be able to decode; the columns then start at a whole strip.
void tv_gemm_pack(const tv_gemm_kernel *kernel, const tv_gemm_matrix *b, tv_span steps, tv_span columns,
                  void *packed);
