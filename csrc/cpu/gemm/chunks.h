// Products whose B is not packed ahead. Each task packs a chunk of its columns just before their use, small
// enough to stay in the second-level cache.
#pragma once

#include "cpu/gemm/gemm.h"

// Packs these columns of B as a matrix of their own. They start at a whole number of vectors.
typedef void (*tv_chunk_packer)(const void *context, tv_span columns, float *packed);

// The scratch memory that one task needs.
size_t tv_chunk_bytes(int64_t depth, int64_t columns);

// `gemm` is in float32, and lacks its B.
void tv_chunks_multiply(const tv_gemm *gemm, tv_gemm_part part, tv_chunk_packer pack, const void *context,
                        float *scratch);
