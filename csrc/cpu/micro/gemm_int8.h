// What the product kernels of bytes add to gemm.h. They multiply uint8 by int8 exactly, into sums of 32 bits
// that wrap. gemm_int8_body.h is such a kernel, written once, and each gemm_int8_*.c gives it one processor's
// instructions.
//
// For each step of the depth, a panel has `step` bytes of each column. `pack_b` reads int8. A call always has
// a bias, takes the whole depth, and writes rows that are evenly spaced and have room for whole vectors.
#pragma once

#include "cpu/micro/gemm.h"

// For a multiply that adds two neighbouring products in 16 bits, where large weights could saturate it. Such
// a kernel takes a slower way through the steps that are marked. A panel with many of those is "wide": it
// goes to another microkernel, for which A is widened to 16 bits.
typedef struct tv_gemm_saturation {
  // Sets a mark for each step of a panel. Returns whether it has also rearranged the panel as a wide one.
  bool (*mark)(int8_t *panel, int64_t steps, int64_t width, bool may_be_wide, uint8_t *marks);
  uint8_t wide_order[4];  // where a wide panel has each of a step's bytes

  void (*widen_a)(const uint8_t *a, int64_t count, int16_t *wide);
  // The byte before the panel must be readable.
  void (*multiply_wide)(const tv_gemm_call *call);
} tv_gemm_saturation;

// The bytes to fetch in each step, when so many tiles each go over the whole depth.
static inline uintptr_t tv_gemm_int8_prefetch_step(const tv_gemm_call *call, int tile_rows) {
  const uint32_t line_bytes = 64;
  const uint32_t tiles = ((uint32_t)call->rows + (uint32_t)tile_rows - 1) / (uint32_t)tile_rows;
  const uint32_t bytes = ((uint32_t)(call->b_stride * call->kernel->step) + tiles - 1) / tiles;
  return bytes < line_bytes ? bytes : line_bytes;
}
