// What the product kernels of bytes add to gemm.h. They multiply uint8 by int8 exactly, into sums of 32 bits
// that wrap. gemm_int8_body.h is such a kernel, written once, and each gemm_int8_*.c gives it one processor's
// instructions.
//
// For each step of the depth, a panel has `step` bytes of each column. `pack_b` reads int8. A call always has
// a bias, which is readable to whole vectors, and takes the whole depth. With a `rescale` it writes bytes as
// that says. Otherwise it writes whole vectors of sums, in rows that are TV_SUM_COLUMNS apart.
//
// After its first kernel, a family has some for columns too few to fill the vectors. They take a longer step,
// of which each column's lanes sum different parts (split-K).
#pragma once

#include "cpu/micro/gemm.h"

enum { TV_GEMM_INT8_STEP = 4, TV_GEMM_INT8_LONGEST_STEP = 64 };  // without split-K, and with it

// A multiply that adds neighbouring products in 16 bits can saturate. Its kernel has a `mark`, which sorts
// each segment's steps, in runs, by how large their weights are:
//
//   paired  Two steps whose products fit 16 bits even together, and are widened once.
//   small   A step that cannot saturate.
//   large   The weights' magnitudes are multiplied by a - 128, or by 127 - a where a weight is negative.
//
// A mark is one of those kinds plus a step's place in its run, and a run lists its marks in that order. What
// the large steps leave out of each lane's sum does not depend on A, and is stored just before the weights.
enum {
  TV_INT8_RUN_STEPS = 64,
  TV_INT8_PAIRED = 0,
  TV_INT8_SMALL = TV_INT8_RUN_STEPS,
  TV_INT8_LARGE = 2 * TV_INT8_RUN_STEPS,
};

// The bytes to fetch in each step, when tiles of that height each go over the whole depth.
static inline uintptr_t tv_gemm_int8_prefetch_step(const tv_gemm_call *call, int tile_rows) {
  if (call->next_bytes == 0) {
    return 0;
  }
  const int64_t steps =
      call->segment_count * call->segment_length >> __builtin_ctz((unsigned)call->kernel->step);
  return tv_gemm_prefetch_step(call, (call->rows + tile_rows - 1) / tile_rows * steps);
}
