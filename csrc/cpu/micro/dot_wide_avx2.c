// Byte products in the 16-bit lanes of AVX2, where nothing saturates.
//
// A multiply takes half as many products as on bytes, but its sums are already 32 bits wide, so a step needs
// half the multiplies of a large step there. A is widened beforehand. B costs one shift: the weights are the
// high bytes of its lanes as they lie, or as they are loaded from one byte earlier.
#include <immintrin.h>
#include <string.h>

#include "cpu/micro/dot.h"
#include "cpu/simd/compiler.h"

enum { LANES = 8, TILE_ROWS = 6, TILE_VECTORS = 2, LINE_BYTES = 64 };

typedef __m256i tile[TILE_ROWS][TILE_VECTORS];

static void widen(const uint8_t *a, int64_t count, int16_t *wide) {
  int64_t done = 0;
  for (; done + 2 * LANES <= count; done += 2 * LANES) {
    _mm256_storeu_si256((__m256i *)(wide + done),
                        _mm256_cvtepu8_epi16(_mm_loadu_si128((const __m128i *)(a + done))));
  }
  for (; done < count; done++) {
    wide[done] = a[done];
  }
}

TV_INLINE void add_half_step(tile sums, const int16_t *const *a, int64_t offset, const int8_t *b, int rows,
                             int vectors) {
  __m256i weights[TILE_VECTORS];
  TV_UNROLL
  for (int v = 0; v < vectors; v++) {
    weights[v] = _mm256_srai_epi16(_mm256_loadu_si256((const __m256i *)(b + v * sizeof(__m256i))), 8);
  }
  TV_UNROLL
  for (int row = 0; row < rows; row++) {
    int32_t pair = 0;
    memcpy(&pair, a[row] + offset, sizeof pair);
    TV_UNROLL
    for (int v = 0; v < vectors; v++) {
      sums[row][v] = _mm256_add_epi32(sums[row][v], _mm256_madd_epi16(_mm256_set1_epi32(pair), weights[v]));
      __asm__ volatile("" : "+x"(sums[row][v]));  // Keeps this order, for which the registers just suffice.
    }
  }
}

TV_INLINE uintptr_t multiply_tile(const tv_dot_block *block, const int16_t *wide, int64_t first,
                                  uintptr_t ahead, int rows, int vectors) {
  tile sums;
  const int16_t *a[TILE_ROWS];
  TV_UNROLL
  for (int row = 0; row < rows; row++) {
    a[row] = wide + block->rows[first + row];
    TV_UNROLL
    for (int v = 0; v < vectors; v++) {
      sums[row][v] = _mm256_loadu_si256((const __m256i *)(block->starts + v * LANES));
    }
  }
  const int8_t *b = block->b;
  const int64_t b_stride = block->b_width * TV_DOT_STEP;
  int64_t segment = 0;
  do {
    int64_t offset = block->segments[segment];
    const int64_t end = offset + block->segment_length;
    do {
      tv_prefetch(ahead);
      ahead += LINE_BYTES;
      add_half_step(sums, a, offset, b - 1, rows, vectors);
      add_half_step(sums, a, offset + 2, b, rows, vectors);
      b += b_stride;
      offset += TV_DOT_STEP;
    } while (offset < end);
  } while (++segment < block->segment_count);
  int32_t *target = block->sums + first * TV_DOT_COLUMNS;
  TV_UNROLL
  for (int row = 0; row < rows; row++) {
    TV_UNROLL
    for (int v = 0; v < vectors; v++) {
      _mm256_storeu_si256((__m256i *)(target + row * TV_DOT_COLUMNS + v * LANES), sums[row][v]);
    }
  }
  return ahead;
}

// Whole tiles, and then lower ones for the rest.
TV_INLINE void multiply_tiles(const tv_dot_block *block, const int16_t *wide, int vectors) {
  uintptr_t ahead = block->prefetch;
  int64_t row = 0;
  for (; row + TILE_ROWS <= block->row_count; row += TILE_ROWS) {
    ahead = multiply_tile(block, wide, row, ahead, TILE_ROWS, vectors);
  }
  TV_UNROLL
  for (int power = 2; power >= 0; power--) {
    if (row + (1 << power) <= block->row_count) {
      ahead = multiply_tile(block, wide, row, ahead, 1 << power, vectors);
      row += 1 << power;
    }
  }
}

static void multiply(const tv_dot_block *block, const int16_t *wide) {
  if (block->columns > LANES) {
    multiply_tiles(block, wide, TILE_VECTORS);
  } else {
    multiply_tiles(block, wide, 1);
  }
}

const tv_dot_wide tv_dot_wide_avx2 = {widen, multiply};
