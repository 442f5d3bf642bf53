// A recurrent layer's W or R, as the B of its products: panels of floats, or strips if it is stored in
// blocks.
#pragma once

#include "cpu/gemm/gemm.h"

// All that decides the packed form. Each direction has two parts: a GRU's third gate of R is a matrix of its
// own, and otherwise the second part is empty.
typedef struct tv_gate_matrices {
  int64_t directions;
  int64_t depth;
  int64_t columns[2];
  int64_t gemm_kernel;     // For panels: its index.
  tv_block_layout blocks;  // For strips; otherwise zeros.
} tv_gate_matrices;

typedef struct tv_recurrent_weights {
  tv_gate_matrices matrices;
  const tv_gemm_kernel *kernel;
  const char *packed;  // NULL if they are fed.
  size_t packed_bytes;
} tv_recurrent_weights;

// For weights whose sizes are set, and that are that input of the node. `constant` is NULL if they are fed.
// Settles the kernel for so many rows of `a_dtype` and sums of `dtype`, and sees to the threads' scratch
// memory.
TV_MUST_USE tv_status tv_recurrent_weights_plan(tv_resize *resize, int input, const tv_constant *constant,
                                                tv_dtype a_dtype, tv_dtype dtype, int64_t rows,
                                                tv_recurrent_weights *weights);

// For weights that are fed.
void tv_recurrent_weights_pack(const tv_recurrent_weights *weights, const tv_tensor *source, void *packed);

// Whether their A is rounded rows.
static inline bool tv_recurrent_weights_round(const tv_recurrent_weights *weights) {
  return weights->kernel->round_a != NULL;
}

// So many rows of A times one part. C has the part's columns among those of all gates.
tv_gemm tv_recurrent_product(const tv_recurrent_weights *weights, int64_t direction, int part, tv_rows a,
                             int64_t rows, void *gates);
