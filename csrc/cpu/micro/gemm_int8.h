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

// For a multiply that adds two neighbouring products in 16 bits, where large weights could saturate it. Such
// a kernel takes a slower way through the steps that are marked. A panel with many of those is "wide": it
// goes to another microkernel, for which A is widened to 16 bits.
typedef struct tv_gemm_saturation {
  // Sets a mark for each step of a panel, which has `width` lanes. Returns whether it has also rearranged the
  // panel as a wide one.
  bool (*mark)(int8_t *panel, int64_t steps, int64_t width, bool may_be_wide, uint8_t *marks);
  uint8_t wide_order[4];  // where a wide panel has each of a step's bytes

  void (*widen_a)(const uint8_t *a, int64_t count, int16_t *wide);
  // The byte before the panel must be readable.
  void (*multiply_wide)(const tv_gemm_call *call);
} tv_gemm_saturation;

// The bytes to fetch in each step, when tiles of that height each go over the whole depth.
static inline uintptr_t tv_gemm_int8_prefetch_step(const tv_gemm_call *call, int tile_rows) {
  if (call->next_bytes == 0) {
    return 0;
  }
  const int64_t steps =
      call->segment_count * call->segment_length >> __builtin_ctz((unsigned)call->kernel->step);
  return tv_gemm_prefetch_step(call, (call->rows + tile_rows - 1) / tile_rows * steps);
}
