// The body of dot.h. The file that includes it defines:
//
//   dot_vec                            DOT_LANES lanes of uint32_t, as a vector type of the compiler's
//   DOT_TILE_ROWS, DOT_TILE_VECTORS    the tile whose sums fill the registers
//   dot_spread(four)                   four bytes of A in every lane
//   dot_add(sums, a, b, large)         adds the four products in each lane; `large` is a constant
//   DOT_MAY_SATURATE                   whether `large` matters, and DOT_WIDE is then the table's `wide`
//   dot_widen(bytes)                   one byte in each lane
//   dot_add_wide(sums, x, w)           adds x * w, for a widened byte and a weight that fits 16 bits
//   dot_look_up_vectors(...)           does as much of `look_up` as it can do fast, and returns that count
#pragma once

#include <string.h>

#include "cpu/micro/dot.h"
#include "cpu/simd/compiler.h"

#ifndef DOT_WIDE
#define DOT_WIDE NULL
#endif

enum { DOT_VECTOR_BYTES = sizeof(dot_vec), DOT_LINE_BYTES = 64, DOT_DEPTHWISE_ROWS = 4 };

TV_INLINE dot_vec dot_load(const void *source) {
  dot_vec vector;
  memcpy(&vector, source, sizeof vector);
  return vector;
}

TV_INLINE void dot_store(int32_t *target, dot_vec vector) {
  memcpy(target, &vector, sizeof vector);
}

TV_INLINE void dot_step(int rows, int vectors, bool large, const uint8_t *const *a, int64_t offset,
                        const int8_t *b, dot_vec sums[DOT_TILE_ROWS][DOT_TILE_VECTORS]) {
  dot_vec weights[DOT_TILE_VECTORS];
  TV_UNROLL
  for (int v = 0; v < vectors; v++) {
    weights[v] = dot_load(b + v * DOT_VECTOR_BYTES);
  }
  TV_UNROLL
  for (int row = 0; row < rows; row++) {
    uint32_t four = 0;
    memcpy(&four, a[row] + offset, sizeof four);
    const dot_vec spread = dot_spread(four);
    TV_UNROLL
    for (int v = 0; v < vectors; v++) {
      sums[row][v] = dot_add(sums[row][v], spread, weights[v], large);
    }
  }
}

TV_INLINE void dot_tile(int rows, int vectors, const tv_dot_block *block, int64_t first,
                        uintptr_t *prefetch) {
  dot_vec sums[DOT_TILE_ROWS][DOT_TILE_VECTORS];
  const uint8_t *a[DOT_TILE_ROWS];
  TV_UNROLL
  for (int row = 0; row < rows; row++) {
    a[row] = block->a + block->rows[first + row];
    TV_UNROLL
    for (int v = 0; v < vectors; v++) {
      sums[row][v] = dot_load(block->starts + v * DOT_LANES);
    }
  }
  const int8_t *b = block->b;
  int64_t step = 0;
  const int64_t b_stride = block->b_width * TV_DOT_STEP;
  uintptr_t ahead = *prefetch;
  int64_t segment = 0;
  do {
    int64_t offset = block->segments[segment];
    const int64_t end = offset + block->segment_length;
    do {
      tv_prefetch(ahead);
      ahead += DOT_LINE_BYTES;
      if (DOT_MAY_SATURATE && block->large_steps[step]) {
        dot_step(rows, vectors, true, a, offset, b, sums);
      } else {
        dot_step(rows, vectors, false, a, offset, b, sums);
      }
      step++;
      b += b_stride;
      offset += TV_DOT_STEP;
    } while (offset < end);
  } while (++segment < block->segment_count);
  *prefetch = ahead;
  int32_t *target = block->sums + first * TV_DOT_COLUMNS;
  TV_UNROLL
  for (int row = 0; row < rows; row++) {
    TV_UNROLL
    for (int v = 0; v < vectors; v++) {
      dot_store(target + row * TV_DOT_COLUMNS + v * DOT_LANES, sums[row][v]);
    }
  }
}

// Whole tiles, and then lower ones for the rest.
TV_INLINE void dot_tiles(int vectors, const tv_dot_block *block) {
  uintptr_t prefetch = block->prefetch;
  int64_t row = 0;
  for (; row + DOT_TILE_ROWS <= block->row_count; row += DOT_TILE_ROWS) {
    dot_tile(DOT_TILE_ROWS, vectors, block, row, &prefetch);
  }
  TV_UNROLL
  for (int power = 2; power >= 0; power--) {
    if (1 << power < DOT_TILE_ROWS && row + (1 << power) <= block->row_count) {
      dot_tile(1 << power, vectors, block, row, &prefetch);
      row += 1 << power;
    }
  }
}

static void dot_multiply(const tv_dot_block *block) {
  TV_UNROLL
  for (int vectors = 1; vectors <= DOT_TILE_VECTORS; vectors++) {
    if (vectors == (block->columns + DOT_LANES - 1) / DOT_LANES) {
      dot_tiles(vectors, block);
    }
  }
}

// A last tile repeats its first row in place of those that are missing.
TV_INLINE void dot_depthwise_columns(int vectors, const tv_dot_block *block, int64_t column,
                                     const int32_t *zero_points) {
  const int64_t *const end = block->segments + block->segment_count;
  for (int64_t first = 0; first < block->row_count; first += DOT_DEPTHWISE_ROWS) {
    const uint8_t *a[DOT_DEPTHWISE_ROWS];
    dot_vec sums[DOT_DEPTHWISE_ROWS][DOT_TILE_VECTORS];
    TV_UNROLL
    for (int row = 0; row < DOT_DEPTHWISE_ROWS; row++) {
      a[row] = block->a + block->rows[first + row < block->row_count ? first + row : first] + column;
      TV_UNROLL
      for (int v = 0; v < vectors; v++) {
        sums[row][v] = dot_load(block->starts + column + v * DOT_LANES);
      }
    }
    const int32_t *b = (const int32_t *)block->b + column;
    const int64_t *segment = block->segments;
    do {
      TV_UNROLL
      for (int v = 0; v < vectors; v++) {
        const dot_vec weights = dot_load(b + v * DOT_LANES) - dot_load(zero_points + column + v * DOT_LANES);
        TV_UNROLL
        for (int row = 0; row < DOT_DEPTHWISE_ROWS; row++) {
          sums[row][v] = dot_add_wide(sums[row][v], dot_widen(a[row] + *segment + v * DOT_LANES), weights);
        }
      }
      b += block->b_width;
    } while (++segment < end);
    int32_t *target = block->sums + first * TV_DOT_COLUMNS + column;
    TV_UNROLL
    for (int row = 0; row < DOT_DEPTHWISE_ROWS; row++) {
      TV_UNROLL
      for (int v = 0; v < vectors; v++) {
        dot_store(target + row * TV_DOT_COLUMNS + v * DOT_LANES, sums[row][v]);
      }
    }
  }
}

static void dot_depthwise(const tv_dot_block *given, const int32_t *zero_points) {
  const tv_dot_block block = *given;  // A copy, which the stores cannot alias.
  int64_t column = 0;
  TV_UNROLL
  for (int power = 2; power >= 0; power--) {
    const int vectors = 1 << power;
    for (; vectors <= DOT_TILE_VECTORS && column + (vectors - 1) * DOT_LANES < block.columns;
         column += vectors * DOT_LANES) {
      dot_depthwise_columns(vectors, &block, column, zero_points);
    }
  }
}

static void dot_sum_rows(const tv_dot_block *block, int32_t *out_sums) {
  const uint32_t low_bytes = 0x00FF00FF;
  for (int64_t row = 0; row < block->row_count; row++) {
    dot_vec lanes = {0};
    uint32_t sum = 0;
    for (int64_t segment = 0; segment < block->segment_count; segment++) {
      const uint8_t *a = block->a + block->rows[row] + block->segments[segment];
      int64_t i = 0;
      for (; i + DOT_VECTOR_BYTES <= block->segment_length; i += DOT_VECTOR_BYTES) {
        const dot_vec pairs = (dot_load(a + i) & low_bytes) + (dot_load(a + i) >> 8 & low_bytes);
        lanes += (pairs & UINT16_MAX) + (pairs >> 16);
      }
      for (; i < block->segment_length; i++) {
        sum += a[i];
      }
    }
    for (int lane = 0; lane < DOT_LANES; lane++) {
      sum += lanes[lane];
    }
    out_sums[row] = (int32_t)sum;
  }
}

static void dot_subtract_outer(const tv_dot_block *block, const int32_t *row_factors,
                               const int32_t *column_factors) {
  for (int64_t row = 0; row < block->row_count; row++) {
    int32_t *sums = block->sums + row * TV_DOT_COLUMNS;
    for (int64_t column = 0; column < block->columns; column += DOT_LANES) {
      dot_store(sums + column,
                dot_load(sums + column) - dot_load(column_factors + column) * (uint32_t)row_factors[row]);
    }
  }
}

static void dot_look_up(const uint8_t *table, const uint8_t *x, int64_t count, uint8_t *y) {
  for (int64_t i = dot_look_up_vectors(table, x, count, y); i < count; i++) {
    y[i] = table[x[i]];
  }
}

const tv_dot DOT_TABLE = {.name = DOT_NAME,
                          .lanes = DOT_LANES,
                          .panel_width = DOT_TILE_VECTORS * DOT_LANES,
                          .a_offset = DOT_A_OFFSET,
                          .wide = DOT_WIDE,
                          .multiply = dot_multiply,
                          .depthwise = dot_depthwise,
                          .look_up = dot_look_up,
                          .sum_rows = dot_sum_rows,
                          .subtract_outer = dot_subtract_outer};
