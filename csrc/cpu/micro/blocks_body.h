// The product's microkernel for a few rows and the strips of blocks.h, which it decodes as they stream by.
//
// A code is masked out of its word but not shifted down, which leaves it too large by a power of two. The
// prepared row is too small by the same. So a weight costs an `and`, a conversion and a multiply-add, and the
// zero and the scale are applied once for a block: sum(x * weight) = scale * (sum(x * code) - zero * sum(x)).
#pragma once

#include "base/checked.h"
#include "base/memory.h"
#include "cpu/micro/activation_body.h"
#include "cpu/micro/gemm.h"
#include "cpu/micro/sum.h"
#include "cpu/simd/vec.h"

enum {
  BLOCKS_WORD_BITS = 32,
  BLOCKS_HALF_BITS = 16,  // the upper half is shifted down, since the conversion is of signed integers
  BLOCKS_GROUP = 8,       // codes to a turn of the loops
  BLOCKS_SUMS = 4,
  BLOCKS_ROWS = 3,
  BLOCKS_STRIPS = 64,  // in one call
  // So few that further rows find them in the cache.
  BLOCKS_SHARED_STRIPS = 4,
  // Strips. Memory delivers two streams faster than one, unless each load is a whole line.
  BLOCKS_TOGETHER = sizeof(tv_vec) < TV_ALIGNMENT ? 2 : 1,
};

// Code `index` of a group, times blocks_excess.
TV_INLINE tv_vec blocks_load_code(const char *words, int index, int bits) {
  const int64_t word = index * bits / BLOCKS_WORD_BITS;
  const int place = index * bits % BLOCKS_WORD_BITS;
  return tv_vec_load_field((const uint32_t *)words + word * TV_VEC_WIDTH,
                           place / BLOCKS_HALF_BITS * BLOCKS_HALF_BITS,
                           ((1U << bits) - 1) << place % BLOCKS_HALF_BITS);
}

TV_INLINE float blocks_excess(int64_t index, int64_t bits) {
  return (float)(1 << (index * bits & (BLOCKS_HALF_BITS - 1)));
}

TV_INLINE tv_vec blocks_load_zero(const tv_block_layout *layout, const char *block, int bits) {
  const char *zeros = block + sizeof(tv_vec);
  const tv_vec stored =
      layout->float_zeros ? tv_vec_load((const float *)zeros) : tv_vec_load_int8((const int8_t *)zeros);
  return tv_vec_add(stored, tv_vec_broadcast((float)(1 << (bits - 1))));
}

static void blocks_prepare(const tv_block_layout *layout, const float *row, float *prepared) {
  float factors[TV_VEC_WIDTH];
  for (int lane = 0; lane < TV_VEC_WIDTH; lane++) {
    factors[lane] = 1 / blocks_excess(lane, layout->bits);
  }
  for (int64_t first = 0; first < layout->depth; first += layout->block) {
    const int64_t count = tv_min(layout->block, layout->depth - first);
    tv_vec sum = tv_vec_zero();
    for (int64_t i = 0; i < layout->block; i += TV_VEC_WIDTH) {
      const tv_vec x = i < count ? tv_vec_load_up_to(row + first + i, count - i) : tv_vec_zero();
      tv_vec_store_up_to(prepared + i, tv_vec_mul(x, tv_vec_load(factors)), layout->block - i);
      sum = tv_vec_add(sum, x);
    }
    prepared[layout->block] = -tv_vec_sum(sum);
    prepared += layout->block + 1;
  }
}

// Each of the strips is so many `apart` from the one before.
TV_INLINE void blocks_multiply_together(const tv_block_layout *layout, const float *x, const char *strip,
                                        int64_t apart, float *y, int strips, int bits) {
  const int64_t gap = apart * tv_block_strip_bytes(layout, TV_VEC_WIDTH);
  const int64_t header = tv_block_header_bytes(layout) * TV_VEC_WIDTH;
  const int64_t group_bytes = (int64_t)bits * TV_VEC_WIDTH;
  const uintptr_t ahead = TV_BLOCKS_AHEAD_BYTES / strips;
  tv_vec totals[BLOCKS_TOGETHER] = {0};
  TV_UNROLL
  for (int s = 0; s < strips; s++) {
    tv_vec_store(y + s * apart * TV_VEC_WIDTH, tv_vec_zero());
  }
  int blocks = 0;  // since the totals were last carried to y
  for (int64_t first = 0; first < layout->depth; first += layout->block) {
    const float *end = x + layout->block;
    const char *block = strip;
    tv_vec sums[BLOCKS_TOGETHER][BLOCKS_SUMS] = {0};
    TV_UNROLL
    for (int s = 0; s < strips; s++) {
      sums[s][0] = tv_vec_mul(blocks_load_zero(layout, block + s * gap, bits), tv_vec_broadcast(*end));
      tv_prefetch((uintptr_t)(block + s * gap) + ahead);
      tv_prefetch((uintptr_t)(block + s * gap) + ahead + TV_ALIGNMENT);
    }
    for (strip += header; x != end; x += BLOCKS_GROUP, strip += group_bytes) {
      TV_UNROLL
      for (int s = 0; s < strips; s++) {
        TV_UNROLL
        for (int64_t line = 0; line < group_bytes; line += TV_ALIGNMENT) {
          tv_prefetch((uintptr_t)(strip + s * gap + line) + ahead);
        }
      }
      TV_UNROLL
      for (int i = 0; i < BLOCKS_GROUP; i++) {
        TV_UNROLL
        for (int s = 0; s < strips; s++) {
          tv_vec *sum = &sums[s][i % BLOCKS_SUMS];
          *sum = tv_vec_fma(blocks_load_code(strip + s * gap, i, bits), tv_vec_broadcast(x[i]), *sum);
        }
      }
    }
    TV_UNROLL
    for (int s = 0; s < strips; s++) {
      totals[s] = tv_vec_fma(
          tv_vec_load((const float *)(block + s * gap)),
          tv_vec_add(tv_vec_add(sums[s][0], sums[s][1]), tv_vec_add(sums[s][2], sums[s][3])), totals[s]);
    }
    x++;
    if (TV_LIKELY(++blocks < TV_SUM_BLOCK)) {
      continue;
    }
    blocks = 0;
    TV_UNROLL
    for (int s = 0; s < strips; s++) {
      tv_vec earlier = tv_vec_load(y + s * apart * TV_VEC_WIDTH);
      totals[s] = tv_vec_carry(&earlier, totals[s]);
      tv_vec_store(y + s * apart * TV_VEC_WIDTH, earlier);
    }
  }
  TV_UNROLL
  for (int s = 0; s < strips; s++) {
    float *target = y + s * apart * TV_VEC_WIDTH;
    tv_vec_store(target, tv_vec_add(tv_vec_load(target), totals[s]));
  }
}

// With 8 bits each share of the strips is one long stream. With 4 the time goes on decoding, whose masks
// leave no registers for a second.
TV_INLINE void blocks_multiply_as(const tv_block_layout *layout, const float *x, const char *strips,
                                  int64_t count, float *y, int bits) {
  const int64_t bytes = tv_block_strip_bytes(layout, TV_VEC_WIDTH);
  const int64_t each = bits == 8 ? count / BLOCKS_TOGETHER : 0;
  for (int64_t index = 0; index < each; index++) {
    blocks_multiply_together(layout, x, strips + index * bytes, each, y + index * TV_VEC_WIDTH,
                             BLOCKS_TOGETHER, bits);
  }
  for (int64_t index = each * BLOCKS_TOGETHER; index < count; index++) {
    blocks_multiply_together(layout, x, strips + index * bytes, 0, y + index * TV_VEC_WIDTH, 1, bits);
  }
}

static void blocks_deliver(const tv_gemm_call *call, int64_t row, int64_t column, int64_t count,
                           const float *sums) {
  const float *bias = call->bias != NULL ? (const float *)call->bias + column : NULL;
  const float *residual =
      call->residual != NULL ? call->residual + tv_row_map_at(call->residual_rows, row) + column : NULL;
  float *y = (float *)call->c + tv_row_map_at(call->c_rows, row) + column;
  for (int64_t i = 0; i < count; i += TV_VEC_WIDTH) {
    tv_vec x = tv_vec_load(sums + i);
    x = bias != NULL ? tv_vec_add(x, tv_vec_load_up_to(bias + i, count - i)) : x;
    x = residual != NULL ? tv_vec_add(x, tv_vec_load_up_to(residual + i, count - i)) : x;
    tv_vec_store_up_to(y + i, x, count - i);
  }
  if (call->epilogue != NULL) {
    activation_epilogue(call->epilogue, y, 1, count, count);
  }
}

static void blocks_multiply(const tv_gemm_call *call) {
  const tv_block_layout *layout = call->blocks;
  const int64_t step = (int64_t)(call->rows > 1 ? BLOCKS_SHARED_STRIPS : BLOCKS_STRIPS) * TV_VEC_WIDTH;
  for (int64_t column = 0; column < call->columns; column += step) {
    const char *strips = (const char *)call->b + column * tv_block_strip_bytes(layout, 1);
    const int64_t count = tv_min(step, call->columns - column);
    for (int64_t row = 0; row < call->rows; row++) {
      const float *x = (const float *)call->a + tv_row_map_at(call->a_rows, row);
      float sums[BLOCKS_STRIPS * TV_VEC_WIDTH];
      if (layout->bits == 4) {
        blocks_multiply_as(layout, x, strips, tv_divide_up(count, TV_VEC_WIDTH), sums, 4);
      } else {
        blocks_multiply_as(layout, x, strips, tv_divide_up(count, TV_VEC_WIDTH), sums, 8);
      }
      blocks_deliver(call, row, column, count, sums);
    }
  }
}

TV_INLINE void blocks_widen_as(tv_block_layout layout, const char *strip, int64_t first, int64_t end,
                               float *target, int64_t stride, int bits) {
  const int64_t block_bytes = tv_block_bytes(&layout) * TV_VEC_WIDTH;
  const char *block = strip + first / layout.block * block_bytes;
  for (int64_t row = first, start = first - first % layout.block; row < end;
       start += layout.block, block += block_bytes) {
    const tv_vec scale = tv_vec_load((const float *)block);
    const tv_vec shift = tv_vec_neg(blocks_load_zero(&layout, block, bits));
    const char *words =
        block + (tv_block_header_bytes(&layout) + (row - start) / BLOCKS_GROUP * bits) * TV_VEC_WIDTH;
    for (const int64_t last = tv_min(start + layout.block, end); row < last; row += BLOCKS_GROUP) {
      tv_prefetch((uintptr_t)words + TV_BLOCKS_AHEAD_BYTES);
      TV_UNROLL
      for (int i = 0; i < BLOCKS_GROUP; i++) {
        if (TV_LIKELY(row + i < end)) {
          const tv_vec level = tv_vec_fma(blocks_load_code(words, i, bits),
                                          tv_vec_broadcast(1 / blocks_excess(i, bits)), shift);
          tv_vec_store(target + (row - first + i) * stride, tv_vec_mul(level, scale));
        }
      }
      words += (int64_t)bits * TV_VEC_WIDTH;
    }
  }
}

static void blocks_widen(const tv_block_layout *layout, const char *strip, int64_t first, int64_t end,
                         void *target, int64_t stride) {
  if (layout->bits == 4) {
    blocks_widen_as(*layout, strip, first, end, target, stride, 4);
  } else {
    blocks_widen_as(*layout, strip, first, end, target, stride, 8);
  }
}
