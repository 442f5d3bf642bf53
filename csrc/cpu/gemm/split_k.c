#include "cpu/gemm/split_k.h"

// In cycles.
static const double LEAST_STEP_CYCLES = 0.75;  // of one row: a single vector waits on its own sum
static const double SPLIT_VECTOR_CYCLES = 3;   // storing a vector of lanes, and adding and copying them

int tv_gemm_choose_split_k(const tv_gemm_kernel *kernel, int64_t depth, int64_t columns, int64_t run) {
  int best = 1;
  double least = INFINITY;
  for (int split_k = 1; split_k <= kernel->most_split_k && run % split_k == 0; split_k *= 2) {
    const int64_t width = tv_gemm_padded_width(kernel, columns * split_k);
    // Without a split, a partial vector is also slow to store and to finish.
    const double stores = split_k > 1 ? (double)width / kernel->lanes : columns < kernel->lanes ? 2 : 0;
    const double cycles = (double)depth / split_k * fmax((double)width / kernel->rate, LEAST_STEP_CYCLES) +
                          stores * SPLIT_VECTOR_CYCLES;
    if (width <= kernel->widest_panel && cycles < least) {
      best = split_k;
      least = cycles;
    }
  }
  return best;
}

void tv_gemm_pack_split_k(const tv_gemm_kernel *kernel, int split_k, const float *packed, int64_t depth,
                          int64_t columns, float *target) {
  const int64_t width = tv_gemm_padded_width(kernel, columns);
  const int64_t lanes = tv_gemm_padded_width(kernel, columns * split_k);
  for (int64_t row = 0; row < depth; row += split_k) {
    for (int64_t lane = 0; lane < lanes; lane++) {
      *target++ = lane < columns * split_k ? packed[(row + lane % split_k) * width + lane / split_k] : 0;
    }
  }
}
