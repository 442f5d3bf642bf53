// Makes the rows of rounded_rows.h.
//
// A block is short, so finding its range across the lanes of a vector would cost more than rounding it.
// Blocks therefore go in batches of a vector's width. Each leaves its extremes in a vector of its own, and
// one transposition then gives each block a lane.
#pragma once

#include <float.h>

#include "base/checked.h"
#include "cpu/micro/rounded_rows.h"
#include "cpu/simd/vec.h"

enum { ROUNDING_RUN = 4 };  // vectors whose bytes are packed together

// A little under 127, so that rounding both the zero and a code cannot carry that past 127.
static const float ROUNDING_REACH = 126.99F;

typedef struct rounding_block {
  const float *x;
  int64_t count;
  int8_t *codes;
  tv_block_terms *terms;
} rounding_block;

// Lane i is the greatest of rows[i], which are lost.
TV_INLINE tv_vec rounding_max_each(tv_vec rows[TV_VEC_WIDTH]) {
  tv_vec_transpose(rows);
  TV_UNROLL
  for (int i = TV_VEC_WIDTH - 1; i > 0; i--) {
    rows[i & (i - 1)] = tv_vec_max(rows[i & (i - 1)], rows[i]);
  }
  return rows[0];
}

// How far the lanes reach above zero, and below it.
TV_INLINE void rounding_measure(const rounding_block *block, tv_vec *out_above, tv_vec *out_below) {
  tv_vec high = tv_vec_zero();
  tv_vec low = tv_vec_zero();
  int64_t i = 0;
  for (; i + 2 * TV_VEC_WIDTH <= block->count; i += 2 * TV_VEC_WIDTH) {
    const tv_vec first = tv_vec_load(block->x + i);
    const tv_vec second = tv_vec_load(block->x + i + TV_VEC_WIDTH);
    high = tv_vec_max(high, tv_vec_max(first, second));
    low = tv_vec_min(low, tv_vec_min(first, second));
  }
  for (; i < block->count; i += TV_VEC_WIDTH) {
    const tv_vec x = tv_vec_load_up_to(block->x + i, block->count - i);
    high = tv_vec_max(high, x);
    low = tv_vec_min(low, x);
  }
  *out_above = high;
  *out_below = tv_vec_neg(low);
}

// Goes on from `*done`, so many whole vectors at a time, and adds the codes to `sum`.
TV_INLINE tv_vec rounding_store_runs(int vectors, rounding_block block, tv_vec inverse, tv_vec zero,
                                     tv_vec sum, int64_t *done) {
  for (; *done + vectors * TV_VEC_WIDTH <= block.count; *done += vectors * TV_VEC_WIDTH) {
    tv_vec codes[ROUNDING_RUN];
    TV_UNROLL
    for (int v = 0; v < vectors; v++) {
      codes[v] = tv_vec_round(tv_vec_fma(tv_vec_load(block.x + *done + v * TV_VEC_WIDTH), inverse, zero));
    }
    TV_UNROLL
    for (int v = 0; v < vectors; v += 2) {
      sum = tv_vec_add(sum, tv_vec_add(codes[v], codes[v + 1]));
    }
    tv_vec_store_byte_run((uint8_t *)block.codes + *done, codes, vectors, 0);
  }
  return sum;
}

// Returns the sums of the codes in each lane. That is also how a NaN gets into the block's terms.
TV_INLINE tv_vec rounding_store(rounding_block block, int64_t length, tv_vec inverse, tv_vec zero) {
  int64_t i = 0;
  tv_vec sum = rounding_store_runs(ROUNDING_RUN, block, inverse, zero, tv_vec_zero(), &i);
  sum = rounding_store_runs(2, block, inverse, zero, sum, &i);
  for (; i < length; i += TV_VEC_WIDTH) {
    const int64_t left = block.count - i;
    const tv_vec x = left > 0 ? tv_vec_load_up_to(block.x + i, left) : tv_vec_zero();
    const tv_vec codes = tv_vec_select(tv_vec_less(tv_vec_lanes(), tv_vec_broadcast((float)left)),
                                       tv_vec_round(tv_vec_fma(x, inverse, zero)), tv_vec_zero());
    sum = tv_vec_add(sum, codes);
    uint8_t bytes[TV_VEC_WIDTH];
    tv_vec_store_bytes(bytes, codes, 0);
    // Blocks are multiples of 8, so only the widest vectors can stick out, and then by half.
    if (i + TV_VEC_WIDTH <= length) {
      memcpy(block.codes + i, bytes, TV_VEC_WIDTH);
    } else {
      memcpy(block.codes + i, bytes, TV_VEC_WIDTH / 2);
    }
  }
  return sum;
}

static void rounding_batch(const tv_block_layout *layout, const rounding_block *blocks, int count) {
  tv_vec above[TV_VEC_WIDTH];
  tv_vec below[TV_VEC_WIDTH];
  for (int index = 0; index < count; index++) {
    rounding_measure(&blocks[index], &above[index], &below[index]);
  }
  for (int index = count; index < TV_VEC_WIDTH; index++) {
    above[index] = below[index] = tv_vec_zero();
  }
  for (int index = 0; !layout->sums && index < count; index++) {
    above[index] = tv_vec_max(above[index], below[index]);
  }
  // Halves of the range, in steps of a code, which cannot overflow when they are added.
  const tv_vec per_step = tv_vec_broadcast(0.5F / ROUNDING_REACH);
  const tv_vec upper = tv_vec_mul(rounding_max_each(above), per_step);
  const tv_vec lower = layout->sums ? tv_vec_mul(rounding_max_each(below), per_step) : upper;
  const tv_vec scale = tv_vec_max(tv_vec_broadcast(FLT_MIN), tv_vec_add(upper, lower));
  const tv_vec inverse = tv_vec_div(tv_vec_broadcast(1), scale);
  const tv_vec zero = tv_vec_round(
      tv_vec_mul(tv_vec_mul(tv_vec_sub(lower, upper), inverse), tv_vec_broadcast(ROUNDING_REACH)));
  float scales[TV_VEC_WIDTH];
  float inverses[TV_VEC_WIDTH];
  float zeros[TV_VEC_WIDTH];
  float sums[TV_VEC_WIDTH];
  tv_vec_store(scales, scale);
  tv_vec_store(inverses, inverse);
  tv_vec_store(zeros, zero);
  tv_vec *totals = above;
  for (int index = 0; index < count; index++) {
    totals[index] = rounding_store(blocks[index], layout->block, tv_vec_broadcast(inverses[index]),
                                   tv_vec_broadcast(zeros[index]));
  }
  tv_vec_store(sums, tv_vec_sum_each(totals));
  for (int index = 0; index < count; index++) {
    *blocks[index].terms = (tv_block_terms){scales[index], -sums[index], -zeros[index]};
  }
}

typedef uint64_t rounding_eights __attribute__((vector_size(sizeof(tv_vec))));

// Puts the even bytes of each eight before the odd ones, by two exchanges. It serves a vector and a number.
#define ROUNDING_PART_BYTES(x, type)                            \
  do {                                                          \
    const type bytes = ((x) ^ (x) >> 8) & 0x0000FF000000FF00U;  \
    (x) ^= bytes ^ bytes << 8;                                  \
    const type pairs = ((x) ^ (x) >> 16) & 0x00000000FFFF0000U; \
    (x) ^= pairs ^ pairs << 16;                                 \
  } while (0)

static void rounding_part_codes(int8_t *codes, int64_t count) {
  int64_t i = 0;
  for (rounding_eights x; i + (int64_t)sizeof x <= count; i += sizeof x) {
    memcpy(&x, codes + i, sizeof x);
    ROUNDING_PART_BYTES(x, rounding_eights);
    memcpy(codes + i, &x, sizeof x);
  }
  for (uint64_t x = 0; i < count; i += sizeof x) {
    memcpy(&x, codes + i, sizeof x);
    ROUNDING_PART_BYTES(x, uint64_t);
    memcpy(codes + i, &x, sizeof x);
  }
}

static void rounding_run(const tv_rounding *given) {
  const tv_rounding job = *given;
  const int64_t length = job.layout->block;
  const int64_t row_bytes = tv_rounded_row_bytes(job.layout);
  const int64_t first_terms =
      tv_rounded_code_bytes(job.layout) + job.first_column / length * (int64_t)sizeof(tv_block_terms);
  rounding_block blocks[TV_VEC_WIDTH];
  int count = 0;
  for (int64_t row = 0; row < job.rows; row++) {
    int8_t *y = job.y + row * row_bytes;
    tv_block_terms *terms = (tv_block_terms *)(y + first_terms);
    for (int64_t column = job.first_column; column < job.end_column; column += length) {
      blocks[count++] = (rounding_block){job.x + row * job.x_stride + (column - job.first_column),
                                         tv_min(length, job.end_column - column), y + column, terms++};
      if (count == TV_VEC_WIDTH) {
        rounding_batch(job.layout, blocks, count);
        count = 0;
      }
    }
  }
  if (count > 0) {
    rounding_batch(job.layout, blocks, count);
  }
  const int64_t codes = tv_round_up(job.end_column - job.first_column, length);
  for (int64_t row = 0; job.layout->bits == 4 && row < job.rows; row++) {
    rounding_part_codes(job.y + row * row_bytes + job.first_column, codes);
  }
}
