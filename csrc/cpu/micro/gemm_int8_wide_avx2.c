// Byte products in the 16-bit lanes of AVX2, where nothing saturates.
//
// A multiply takes half as many products as on bytes, but its sums are already 32 bits wide, so a step needs
// half the multiplies of a large step there. A is widened beforehand. B costs one shift: the weights are the
// high bytes of its lanes as they lie, or as they are loaded from one byte earlier. For that, the middle two
// bytes of each step are swapped.
#include "cpu/simd/vec_avx2.h"

#include "cpu/micro/gemm_int8.h"
#include "cpu/micro/rescale_body.h"

enum { LANES = 8, STEP = 4, TILE_ROWS = 6, TILE_VECTORS = 2 };
// 255 times a larger sum of two weights does not fit 16 bits.
enum { LARGEST_SAFE_PAIR = 128 };
// A large step takes nearly twice as long as a small one, and a wide step a third longer.
static const double MOST_LARGE_STEPS = 0.4;

// Two weights of opposite signs are always safe, and their sum is too small to be marked.
static bool is_large(const __m256i *weights, int64_t vectors) {
  __m256i largest = _mm256_setzero_si256();
  for (int64_t v = 0; v < vectors; v++) {
    const __m256i pairs = _mm256_maddubs_epi16(_mm256_set1_epi8(1), _mm256_loadu_si256(weights + v));
    largest = _mm256_max_epi16(largest, _mm256_abs_epi16(pairs));
  }
  return _mm256_movemask_epi8(_mm256_cmpgt_epi16(largest, _mm256_set1_epi16(LARGEST_SAFE_PAIR))) != 0;
}

static bool mark(int8_t *panel, int64_t steps, int64_t width, bool may_be_wide, uint8_t *marks) {
  __m256i *weights = (__m256i *)panel;
  const int64_t vectors = width / LANES;
  int64_t large = 0;
  for (int64_t step = 0; step < steps; step++) {
    marks[step] = is_large(weights + step * vectors, vectors);
    large += marks[step];
  }
  if (!may_be_wide || (double)large <= MOST_LARGE_STEPS * (double)steps) {
    return false;
  }
  const __m256i order =
      _mm256_broadcastsi128_si256(_mm_setr_epi8(0, 2, 1, 3, 4, 6, 5, 7, 8, 10, 9, 11, 12, 14, 13, 15));
  for (int64_t v = 0; v < steps * vectors; v++) {
    _mm256_storeu_si256(weights + v, _mm256_shuffle_epi8(_mm256_loadu_si256(weights + v), order));
  }
  return true;
}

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

TV_INLINE void add_half_step(tv_words *sums, const int16_t *const *a, int64_t offset, const int8_t *b,
                             int rows, int vectors) {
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
      tv_words *sum = &sums[row * vectors + v];
      *sum += (tv_words)_mm256_madd_epi16(_mm256_set1_epi32(pair), weights[v]);
      __asm__ volatile("" : "+x"(*sum));  // Keeps this order, for which the registers just suffice.
    }
  }
}

TV_INLINE uintptr_t multiply_tile(const tv_gemm_call *call, int64_t first, uintptr_t ahead,
                                  uintptr_t ahead_step, int rows, int vectors) {
  tv_words sums[TILE_ROWS * TILE_VECTORS];
  const int16_t *a[TILE_ROWS];
  TV_UNROLL
  for (int row = 0; row < rows; row++) {
    a[row] = (const int16_t *)call->a + tv_row_map_at(call->a_rows, first + row);
    TV_UNROLL
    for (int v = 0; v < vectors; v++) {
      sums[row * vectors + v] = tv_words_load((const int32_t *)call->bias + v * LANES);
    }
  }
  const int8_t *b = call->b;
  const int64_t b_stride = call->b_stride * STEP;
  int64_t segment = 0;
  do {
    int64_t offset = call->segments[segment];
    const int64_t end = offset + call->segment_length;
    do {
      tv_prefetch(ahead);
      ahead += ahead_step;
      add_half_step(sums, a, offset, b - 1, rows, vectors);
      add_half_step(sums, a, offset + 2, b, rows, vectors);
      b += b_stride;
      offset += STEP;
    } while (offset < end);
  } while (++segment < call->segment_count);
  rescale_finish(rows, vectors, sums, call->rescale, call->c, first, 0, call->columns);
  return ahead;
}

// Whole tiles, and then lower ones for the rest.
TV_INLINE void multiply_tiles(const tv_gemm_call *call, int vectors) {
  const uintptr_t ahead_step = tv_gemm_int8_prefetch_step(call, TILE_ROWS);
  uintptr_t ahead = (uintptr_t)call->next_b;
  int64_t row = 0;
  for (; row + TILE_ROWS <= call->rows; row += TILE_ROWS) {
    ahead = multiply_tile(call, row, ahead, ahead_step, TILE_ROWS, vectors);
  }
  TV_UNROLL
  for (int power = 2; power >= 0; power--) {
    if (row + (1 << power) <= call->rows) {
      ahead = multiply_tile(call, row, ahead, ahead_step, 1 << power, vectors);
      row += 1 << power;
    }
  }
}

static void multiply(const tv_gemm_call *call) {
  if (call->columns > LANES) {
    multiply_tiles(call, TILE_VECTORS);
  } else {
    multiply_tiles(call, 1);
  }
}

const tv_gemm_saturation tv_gemm_int8_wide_avx2 = {mark, {0, 2, 1, 3}, widen, multiply};
