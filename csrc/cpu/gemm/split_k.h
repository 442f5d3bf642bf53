// Split-K within a vector. Where columns are too few to fill the vectors, each gets several lanes, which sum
// different steps of the depth. cpu/micro/gemm.h has the layout. Such a product is cut by rows only.
#pragma once

#include "cpu/gemm/panels.h"

// The best number of lanes for each column, or 1. It divides `run`, which must divide the length of every
// segment.
int tv_gemm_choose_split_k(const tv_gemm_kernel *kernel, int64_t depth, int64_t columns, int64_t run);

// Rearranges a panel that is packed as usual, into tv_gemm_packed_bytes(kernel, depth / split_k, columns *
// split_k).
void tv_gemm_pack_split_k(const tv_gemm_kernel *kernel, int split_k, const float *packed, int64_t depth,
                          int64_t columns, float *target);
