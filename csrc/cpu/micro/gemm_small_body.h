// The steps of gemm_body.h for small products, where the work around a tile counts. All strides but A's are
// constants here. A is read only once and B is at hand, so the tiles are as high as the registers allow.
#pragma once

#include "cpu/micro/gemm_body.h"

enum { SMALL_VECTORS = 3 };

// What a specialisation is made for.
typedef struct small_form {
  gemm_format format;
  bool transposed;
  int vectors;
} small_form;

typedef struct small_prefetch {
  uintptr_t address;
  uintptr_t step;
} small_prefetch;

// A tile fetches one cache line of each row of an upcoming matrix, while any is left.
TV_INLINE small_prefetch small_plan_prefetch(const tv_gemm_small *call, int64_t tile) {
  int64_t byte = tile * GEMM_LINE_BYTES;
  TV_UNROLL
  for (int index = 0; index < TV_GEMM_UPCOMING; index++) {
    const tv_gemm_upcoming_rows *rows = &call->upcoming[index];
    if (byte < rows->bytes) {
      return (small_prefetch){(uintptr_t)rows->data + (uintptr_t)byte, (uintptr_t)rows->stride_bytes};
    }
    byte -= (rows->bytes + GEMM_LINE_BYTES - 1) & -GEMM_LINE_BYTES;
  }
  return (small_prefetch){(uintptr_t)call->b, 0};
}

// The rows of a transposed A lie side by side, so one pointer serves them all.
TV_INLINE void small_sum(const tv_gemm_small *call, gemm_sums sums, int64_t tile, int64_t row, int rows,
                         small_form form) {
  const int64_t lane_bytes = gemm_lane_bytes(form.format);
  const int64_t row_bytes = form.transposed ? lane_bytes : call->a_stride * gemm_a_bytes(form.format);
  const int64_t a_step = (form.transposed ? call->a_stride : 1) * gemm_step_depth(form.format);
  const int64_t b_step = lane_bytes * form.vectors * TV_VEC_WIDTH;
  const char *a[GEMM_MAX_ROWS] = {(const char *)call->a + row * row_bytes};
  TV_UNROLL
  for (int r = 1; r < rows; r++) {
    a[r] = a[r - 1] + row_bytes;
  }
  small_prefetch prefetch = small_plan_prefetch(call, tile);
  const char *const end = (const char *)call->b + call->depth / gemm_step_depth(form.format) * b_step;
  int64_t k = 0;
  for (const char *b = call->b; b != end; b += b_step, k += a_step) {
    if (form.transposed) {
      tv_prefetch(prefetch.address);
      prefetch.address += prefetch.step;
    }
    gemm_step(sums, a, k, b, rows, form.vectors, form.format);
  }
}

TV_INLINE void small_tile(const tv_gemm_small *call, int64_t tile, int64_t row, int rows, small_form form) {
  const int vectors = form.vectors;
  TV_OPAQUE(row);  // Addresses carried from tile to tile would take the registers of the rows of A.
  gemm_sums sums;
  TV_UNROLL
  for (int i = 0; i < rows * vectors; i++) {
    sums[i / vectors][i % vectors] = tv_vec_zero();
  }
  small_sum(call, sums, tile, row, rows, form);
  float *const c = call->c + row * vectors * TV_VEC_WIDTH;
  if (call->scale != 1) {
    TV_UNROLL
    for (int i = 0; i < rows * vectors; i++) {
      sums[i / vectors][i % vectors] =
          tv_vec_mul(sums[i / vectors][i % vectors], tv_vec_broadcast(call->scale));
    }
  }
  if (call->c_scales != NULL) {
    TV_UNROLL
    for (int64_t i = 0; i < (int64_t)rows * vectors; i++) {
      const tv_vec scales = tv_vec_load(call->c_scales + i % vectors * TV_VEC_WIDTH);
      sums[i / vectors][i % vectors] =
          tv_vec_fma(tv_vec_load(c + i * TV_VEC_WIDTH), scales, sums[i / vectors][i % vectors]);
    }
  }
  TV_UNROLL
  for (int64_t i = 0; i < (int64_t)rows * vectors; i++) {
    tv_vec_store(c + i * TV_VEC_WIDTH, sums[i / vectors][i % vectors]);
  }
}

// A very short tile waits on its own sums, so the last two tiles share what is left evenly.
TV_INLINE int64_t small_next_height(int64_t left, int64_t height) {
  return left > height ? tv_min((left + 1) / 2, height) : left;
}

// No tile is higher than the one before it.
TV_INLINE void small_tiles(const tv_gemm_small *call, small_form form) {
  // A step also needs registers for a row of B and for a value of A.
  const int fitting = (TV_VEC_REGISTERS - form.vectors - 1) / form.vectors;
  const int height = fitting < GEMM_MAX_ROWS ? fitting : GEMM_MAX_ROWS;
  int64_t tile = 0;
  int64_t row = 0;
  TV_UNROLL
  for (int rows = height; rows > 0; rows--) {
    for (; small_next_height(call->rows - row, height) == rows; row += rows) {
      small_tile(call, tile++, row, rows, form);
    }
    if (row == call->rows) {
      return;
    }
  }
}

TV_INLINE void small_multiply(const tv_gemm_small *call, gemm_format format) {
  TV_UNROLL
  for (int vectors = 1; vectors <= SMALL_VECTORS; vectors++) {
    if (vectors * TV_VEC_WIDTH == call->columns && call->a_is_transposed) {
      small_tiles(call, (small_form){format, true, vectors});
    } else if (vectors * TV_VEC_WIDTH == call->columns) {
      small_tiles(call, (small_form){format, false, vectors});
    }
  }
}

static void small_multiply_floats(const tv_gemm_small *call) {
  small_multiply(call, GEMM_FLOAT32);
}

#if TV_VEC_BFLOAT16_PAIRS
static void small_multiply_pairs(const tv_gemm_small *call) {
  small_multiply(call, GEMM_PAIRS);
}
#endif
