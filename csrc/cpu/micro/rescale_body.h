// Turns a tile of sums into bytes while it is in registers, as a tv_rescale says. The kernels of bytes end
// with this, and quantize_body.h does the same with sums that it loads, so all give the same bits.
//
// A tile is `rows` times `vectors`, row after row. Each phase goes over all of it, which leaves few constants
// to keep beside it.
#pragma once

#include "cpu/micro/quantize.h"
#include "cpu/simd/vec_bytes.h"

enum { RESCALE_TILE = 24, RESCALE_VECTORS = TV_WORD_BYTES };  // at most: in a tile, and in a row

// Rows of one or two vectors are packed together.
TV_INLINE void rescale_store(int rows, int vectors, const tv_vec *steps, tv_byte_range range, uint8_t *y,
                             int64_t stride, int64_t columns) {
  const int together = RESCALE_VECTORS / vectors;
  TV_UNROLL
  for (int first = 0; first < rows; first += together) {
    const int count = (rows - first < together ? rows - first : together) * vectors;
    tv_vec four[RESCALE_VECTORS];
    TV_UNROLL
    for (int v = 0; v < RESCALE_VECTORS; v++) {
      four[v] = tv_vec_min(tv_vec_broadcast(range.high), steps[first * vectors + (v < count ? v : 0)]);
    }
    const tv_words bytes = tv_vec_pack_bytes(four, range.low, range.zero_point);
    TV_UNROLL
    for (int v = 0; v < count; v += vectors, y += stride) {
      tv_words_store_bytes(y, bytes, v, vectors, columns);
    }
  }
}

TV_INLINE tv_vec rescale_round(tv_vec steps, float low, float high) {
  return tv_vec_round(tv_vec_clamp(steps, tv_vec_broadcast(low), tv_vec_broadcast(high)));
}

TV_INLINE void rescale_add_offsets(int rows, int vectors, tv_vec *steps, const tv_rescale *job,
                                   const float *offsets) {
  TV_UNROLL
  for (int i = 0; i < rows * vectors; i++) {
    steps[i] = tv_vec_keep(tv_vec_fma(rescale_round(steps[i], job->product_low, job->product_high),
                                      tv_vec_broadcast(job->product_scale),
                                      tv_vec_load(offsets + i % vectors * TV_VEC_WIDTH)));
  }
}

TV_INLINE void rescale_add_residual(int rows, int vectors, tv_vec *steps, const tv_rescale *job,
                                    const uint8_t *residual, int64_t columns) {
  TV_UNROLL
  for (int i = 0; i < rows * vectors; i++) {
    steps[i] = tv_vec_keep(rescale_round(steps[i], job->sum_low, job->sum_high));
  }
  TV_UNROLL
  for (int row = 0; row < rows; row++, residual += job->residual_stride) {
    TV_UNROLL
    for (int v = 0; v < vectors; v++) {
      const uint8_t *bytes = residual + v * TV_VEC_WIDTH;
      const tv_vec addend =
          tv_vec_fma(v + 1 < vectors ? tv_vec_load_uint8(bytes)
                                     : tv_vec_load_bytes_up_to(bytes, columns - v * TV_VEC_WIDTH),
                     tv_vec_broadcast(job->residual_scale), tv_vec_broadcast(job->residual_shift));
      steps[row * vectors + v] =
          tv_vec_keep(tv_vec_fma(steps[row * vectors + v], tv_vec_broadcast(job->sum_scale), addend));
    }
  }
}

// The tile starts at that row and column of the job, and `columns` reach into its last vector.
TV_INLINE void rescale_tile(int rows, int vectors, const tv_words *sums, const tv_rescale *job, int64_t row,
                            int64_t column, int64_t columns) {
  tv_vec steps[RESCALE_TILE];
  TV_UNROLL
  for (int v = 0; v < vectors; v++) {
    const tv_vec scale = tv_vec_load(job->scales + column + v * TV_VEC_WIDTH);
    const tv_vec shift = tv_vec_load(job->shifts + column + v * TV_VEC_WIDTH);
    TV_UNROLL
    for (int i = v; i < rows * vectors; i += vectors) {
      steps[i] = tv_vec_keep(tv_vec_fma(tv_vec_from_words(sums[i]), scale, shift));
    }
  }
  uint8_t *y = (uint8_t *)job->y + row * job->y_stride + column;
  if (job->offsets != NULL) {
    rescale_add_offsets(rows, vectors, steps, job, job->offsets + column);
  }
  if (job->residual != NULL) {
    rescale_add_residual(rows, vectors, steps, job,
                         (const uint8_t *)job->residual + row * job->residual_stride + column, columns);
  } else if (job->gates) {
    TV_UNROLL
    for (int i = 0; i < rows * vectors; i++) {
      const tv_vec line = tv_vec_fma(steps[i], tv_vec_broadcast(job->alpha), tv_vec_broadcast(job->beta));
      steps[i] = tv_vec_keep(tv_vec_mul(steps[i], tv_vec_clamp(line, tv_vec_zero(), tv_vec_broadcast(1))));
    }
  }
  rescale_store(rows, vectors, steps, job->range, y, job->y_stride, columns);
}

// How a kernel ends a tile: with bytes if it has a job, and otherwise with sums in rows that are
// TV_SUM_COLUMNS apart.
TV_INLINE void rescale_finish(int rows, int vectors, const tv_words *sums, const tv_rescale *job,
                              int32_t *target, int64_t row, int64_t column, int64_t columns) {
  if (job != NULL) {
    rescale_tile(rows, vectors, sums, job, row, column, columns);
    return;
  }
  TV_UNROLL
  for (int i = 0; i < rows * vectors; i++) {
    tv_words_store(target + (row + i / vectors) * TV_SUM_COLUMNS + column + i % vectors * TV_VEC_WIDTH,
                   sums[i]);
  }
}
