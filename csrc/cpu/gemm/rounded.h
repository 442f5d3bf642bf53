// Products that multiply integers because `precision="int8"` has asked for it. B is strips, as it is for any
// weights in blocks. A is floats that were first rounded to bytes (cpu/micro/rounded_rows.h), and has the
// dtype int8. All else is as in a product of floats, so gemm.h does the rest.
#pragma once

#include "cpu/gemm/gemm.h"

// The layout that strips of such weights must have for these products: with sums and float zeros, or with
// neither.
tv_block_layout tv_gemm_layout_for_rounded(tv_block_layout layout);

// Never NULL.
const tv_gemm_kernel *tv_gemm_find_rounded(const tv_block_layout *layout);

// Whether this processor multiplies integers faster than floats.
bool tv_gemm_rounding_pays(void);

// Whether each thread has rows enough to repay reading all the weights. It should then keep to its own, which
// it has just rounded and will read again, since these products are too quick to hide a trip between two
// caches.
static inline bool tv_gemm_keeps_rows(int64_t rows, int threads) {
  enum { LEAST_ROWS = 84 };
  return rows >= (int64_t)threads * LEAST_ROWS;
}

enum { TV_GEMM_BAND_ROWS = 132 };  // at most; whole tiles for every kernel

// Into how many bands such rows are cut, each of which is one task.
static inline int64_t tv_gemm_band_count(int64_t rows, int threads) {
  return tv_round_up(tv_divide_up(rows, TV_GEMM_BAND_ROWS), threads);
}

static inline tv_rows tv_rounded_rows(const tv_block_layout *layout, const void *data) {
  return (tv_rows){TV_INT8, data, {tv_rounded_row_bytes(layout), NULL}};
}

// Rounds rows of floats of up to 32 bits, which are evenly spaced. `target` is aligned as a float is. Without
// a team, the calling thread does it all.
void tv_gemm_round(const tv_block_layout *layout, tv_rows source, int64_t rows, void *target, tv_team *team);

// Rounds such rows into the product's A, and multiplies.
void tv_gemm_round_and_run(const tv_gemm *gemm, tv_rows source);
