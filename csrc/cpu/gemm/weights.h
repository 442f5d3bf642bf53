// A matrix product's constant B, packed in the format that holds its dtype or its encoding.
#pragma once

#include "cpu/gemm/strips.h"

typedef struct tv_matmul_weights {
  // Either one matrix of blocks, if that has strips,
  tv_block_matrix blocks;
  // or matrix after matrix for gemm.h, if this is set.
  const float *packed;
  int64_t packed_count;  // of each
  tv_gemm_format format;
} tv_matmul_weights;

// Takes and packs the node's second input if it is a constant that is not empty.
TV_MUST_USE tv_status tv_matmul_weights_prepare(tv_prepare *prepare, tv_matmul_weights *out_weights);
