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
  BLOCKS_ROWS = 8,     // share the decoding of each code
  BLOCKS_STRIPS = 64,  // in one call
  // Strips that several rows take at once, so that each of their elements is loaded for more than one
  // multiply.
  BLOCKS_SHARED_STRIPS = TV_VEC_REGISTERS >= 32 ? 2 : 1,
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

typedef float blocks_results[BLOCKS_ROWS][BLOCKS_SHARED_STRIPS * TV_VEC_WIDTH];

// Some rows times one block of some strips that lie `gap` apart. Returns the end of the block.
TV_INLINE const char *blocks_share_block(int rows, int strips, int bits, const tv_block_layout *layout,
                                         const float *const *x, int64_t offset, const char *block,
                                         int64_t gap, uintptr_t ahead, blocks_results totals) {
  const int64_t group_bytes = (int64_t)bits * TV_VEC_WIDTH;
  const int64_t end = offset + layout->block;
  tv_vec sums[BLOCKS_ROWS][BLOCKS_SHARED_STRIPS];
  TV_UNROLL
  for (int s = 0; s < strips; s++) {
    const tv_vec zero = blocks_load_zero(layout, block + s * gap, bits);
    TV_UNROLL
    for (int row = 0; row < rows; row++) {
      sums[row][s] = tv_vec_mul(zero, tv_vec_broadcast(x[row][end]));
    }
    tv_prefetch((uintptr_t)(block + s * gap) + ahead);
    tv_prefetch((uintptr_t)(block + s * gap) + ahead + TV_ALIGNMENT);
  }
  const char *words = block + tv_block_header_bytes(layout) * TV_VEC_WIDTH;
  for (; offset < end; offset += BLOCKS_GROUP, words += group_bytes) {
    TV_UNROLL
    for (int64_t line = 0; line < strips * tv_divide_up(group_bytes, TV_ALIGNMENT); line++) {
      tv_prefetch((uintptr_t)(words + line % strips * gap + line / strips * TV_ALIGNMENT) + ahead);
    }
    TV_UNROLL
    for (int i = 0; i < BLOCKS_GROUP; i++) {
      tv_vec codes[BLOCKS_SHARED_STRIPS];
      TV_UNROLL
      for (int s = 0; s < strips; s++) {
        codes[s] = blocks_load_code(words + s * gap, i, bits);
      }
      TV_UNROLL
      for (int index = 0; index < rows * strips; index++) {
        tv_vec *sum = &sums[index / strips][index % strips];
        *sum = tv_vec_fma(codes[index % strips], tv_vec_broadcast(x[index / strips][offset + i]), *sum);
      }
    }
  }
  TV_UNROLL
  for (int index = 0; index < rows * strips; index++) {
    float *total = totals[index / strips] + index % strips * TV_VEC_WIDTH;
    const tv_vec scale = tv_vec_load((const float *)(block + index % strips * gap));
    tv_vec_store(total, tv_vec_fma(scale, sums[index / strips][index % strips], tv_vec_load(total)));
  }
  return words;
}

// Near a strip's end, it fetches from the one that will take its place.
TV_INLINE void blocks_share_as(int rows, int bits, const tv_block_layout *layout, const float *const *x,
                               const char *strip, int64_t gap, blocks_results y) {
  const int64_t bytes = tv_block_strip_bytes(layout, TV_VEC_WIDTH);
  const uintptr_t turn = (uintptr_t)strip + (uintptr_t)bytes - TV_BLOCKS_AHEAD_BYTES;
  blocks_results totals = {0};
  memset(y, 0, sizeof totals);
  for (int64_t index = 0, count = tv_block_count(layout); index < count; index++) {
    const uintptr_t ahead = TV_BLOCKS_AHEAD_BYTES + ((uintptr_t)strip >= turn ? (uintptr_t)gap : 0);
    strip = blocks_share_block(rows, BLOCKS_SHARED_STRIPS, bits, layout, x, index * (layout->block + 1),
                               strip, gap, ahead, totals);
    const bool carries = index + 1 == count || (index + 1) % TV_SUM_BLOCK == 0;
    for (int place = 0; carries && place < rows * BLOCKS_SHARED_STRIPS; place++) {
      const int row = place / BLOCKS_SHARED_STRIPS;
      const int lane = place % BLOCKS_SHARED_STRIPS * TV_VEC_WIDTH;
      tv_vec earlier = tv_vec_load(y[row] + lane);
      tv_vec_store(totals[row] + lane, tv_vec_carry(&earlier, tv_vec_load(totals[row] + lane)));
      tv_vec_store(y[row] + lane, earlier);
    }
  }
}

TV_INLINE void blocks_share_rows(int rows, const tv_block_layout *layout, const float *const *x,
                                 const char *strip, int64_t gap, blocks_results y) {
  if (layout->bits == 4) {
    blocks_share_as(rows, 4, layout, x, strip, gap, y);
  } else {
    blocks_share_as(rows, 8, layout, x, strip, gap, y);
  }
}

// A tile that the rows do not fill repeats the last, and likewise a strip.
TV_NOINLINE void blocks_share(const tv_gemm_call *call, int64_t first, int64_t column) {
  const int64_t rows = tv_min(call->rows - first, BLOCKS_ROWS);
  const int64_t count = tv_min((int64_t)BLOCKS_SHARED_STRIPS * TV_VEC_WIDTH, call->columns - column);
  const char *strip = (const char *)call->b + column * tv_block_strip_bytes(call->blocks, 1);
  const int64_t gap = count > TV_VEC_WIDTH ? tv_block_strip_bytes(call->blocks, TV_VEC_WIDTH) : 0;
  const float *x[BLOCKS_ROWS];
  for (int64_t row = 0; row < BLOCKS_ROWS; row++) {
    x[row] = (const float *)call->a + tv_row_map_at(call->a_rows, first + tv_min(row, rows - 1));
  }
  blocks_results y;
  if (rows <= BLOCKS_ROWS / 2) {
    blocks_share_rows(BLOCKS_ROWS / 2, call->blocks, x, strip, gap, y);
  } else {
    blocks_share_rows(BLOCKS_ROWS, call->blocks, x, strip, gap, y);
  }
  for (int64_t row = 0; row < rows; row++) {
    blocks_deliver(call, first + row, column, count, y[row]);
  }
}

// A lone row sums in another order, so the description keeps threads from cutting a product's rows apart.
static void blocks_multiply(const tv_gemm_call *call) {
  const tv_block_layout *layout = call->blocks;
  if (call->rows == 1) {
    const float *x = (const float *)call->a + tv_row_map_at(call->a_rows, 0);
    const int64_t strips = tv_divide_up(call->columns, TV_VEC_WIDTH);
    float sums[BLOCKS_STRIPS * TV_VEC_WIDTH];
    if (layout->bits == 4) {
      blocks_multiply_as(layout, x, call->b, strips, sums, 4);
    } else {
      blocks_multiply_as(layout, x, call->b, strips, sums, 8);
    }
    blocks_deliver(call, 0, 0, call->columns, sums);
    return;
  }
  for (int64_t column = 0; column < call->columns; column += (int64_t)BLOCKS_SHARED_STRIPS * TV_VEC_WIDTH) {
    for (int64_t row = 0; row < call->rows; row += BLOCKS_ROWS) {
      blocks_share(call, row, column);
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
