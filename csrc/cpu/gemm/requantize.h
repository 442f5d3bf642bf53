// Both ends of a quantised product: what its sums start from, and how they become results. A depthwise
// convolution makes its sums by itself, and has the same ends.
#pragma once

#include "cpu/gemm/gemm.h"
#include "cpu/micro/quantize.h"

typedef struct tv_requantizer {
  // For the columns that it is aimed at.
  _Alignas(TV_ALIGNMENT) int32_t starts[TV_SUM_COLUMNS];
  int32_t zero_points[TV_SUM_COLUMNS];  // of B as it is packed: signed
  float scales[TV_SUM_COLUMNS];
  float shifts[TV_SUM_COLUMNS];
  float offsets[TV_SUM_COLUMNS];
  tv_span columns;

  const tv_gemm *gemm;
  const tv_micro *micro;
  uint32_t a_zero_point;        // of A as it is read: unsigned
  bool asymmetric;              // Some zero point of B is not 0.
  const tv_epilogue *epilogue;  // NULL if it would change nothing.
  // Whether sums become bytes at once. Otherwise they go through floats, for an activation or a residual.
  bool straight_to_bytes;
  tv_rescale rescale;
} tv_requantizer;

// For some columns of a product. Reads neither A nor B, and needs no kernel.
void tv_requantizer_start(tv_requantizer *requantizer, const tv_gemm *gemm, tv_span columns);

// Works out the terms of up to TV_SUM_COLUMNS of those columns, from the sum of each one's packed weights,
// which are readable to a whole cache line. The multiplies will subtract `a_offset` from each byte of A. What
// a row's own sum and the zero points of B add is left to the caller.
void tv_requantizer_aim(tv_requantizer *requantizer, tv_span columns, const int32_t *weight_sums,
                        int a_offset);

// Writes some rows of C, from sums whose rows are TV_SUM_COLUMNS apart.
void tv_requantizer_deliver(tv_requantizer *requantizer, tv_span rows, const int32_t *sums);

// Puts results that have all been written through the table, if there is one.
void tv_requantizer_finish(const tv_requantizer *requantizer, tv_span rows, tv_span columns);

// Whether a kernel can write the results itself.
static inline bool tv_requantizer_is_direct(const tv_requantizer *requantizer) {
  return requantizer->straight_to_bytes && requantizer->gemm->c.map.offsets == NULL &&
         requantizer->gemm->residual.map.offsets == NULL;
}

// What it needs for that, from this row on, and without the first `skipped` of the columns aimed at. The next
// call overwrites it.
const tv_rescale *tv_requantizer_point(tv_requantizer *requantizer, int64_t row, int64_t skipped);
