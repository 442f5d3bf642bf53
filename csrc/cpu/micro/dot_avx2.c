// Byte products with AVX2.
//
// Its multiply adds two neighbouring products in 16 bits, and saturates. Packing marks the steps whose
// weights are large enough for that, and there the even and the odd bytes are multiplied apart.
#include <immintrin.h>
#include <stdbool.h>

#include "cpu/micro/dot.h"
#include "cpu/simd/compiler.h"

extern const tv_dot_wide tv_dot_wide_avx2;

#define DOT_TABLE tv_dot_avx2
#define DOT_WIDE (&tv_dot_wide_avx2)
#define DOT_NAME "int8 avx2"
enum { DOT_LANES = 8, DOT_TILE_ROWS = 4, DOT_TILE_VECTORS = 2, DOT_A_OFFSET = 0, DOT_MAY_SATURATE = 1 };

typedef uint32_t dot_vec __attribute__((vector_size(32)));

TV_INLINE dot_vec dot_spread(uint32_t four) {
  return (dot_vec)_mm256_set1_epi32((int)four);
}

TV_INLINE dot_vec dot_add_pairs(dot_vec sums, dot_vec a, dot_vec b) {
  sums += (dot_vec)_mm256_madd_epi16(_mm256_maddubs_epi16((__m256i)a, (__m256i)b), _mm256_set1_epi16(1));
  __asm__("" : "+x"(sums));  // Keeps the compiler from gathering all products first, and spilling them.
  return sums;
}

TV_INLINE dot_vec dot_add(dot_vec sums, dot_vec a, dot_vec b, bool large) {
  if (large) {
    const dot_vec even = a & 0x00FF00FF;
    return dot_add_pairs(dot_add_pairs(sums, even, b), a ^ even, b);
  }
  return dot_add_pairs(sums, a, b);
}

TV_INLINE dot_vec dot_widen(const uint8_t *bytes) {
  return (dot_vec)_mm256_cvtepu8_epi32(_mm_loadl_epi64((const __m128i *)bytes));
}

TV_INLINE dot_vec dot_add_wide(dot_vec sums, dot_vec x, dot_vec w) {
  return sums + (dot_vec)_mm256_madd_epi16((__m256i)x, (__m256i)w);
}

// Sixteen entries at a time. A shuffle gives zero where the highest bit is set, as the saturating sum sets it
// for every byte outside those entries.
TV_INLINE int64_t dot_look_up_vectors(const uint8_t *table, const uint8_t *x, int64_t count, uint8_t *y) {
  int64_t done = 0;
  for (; done + 32 <= count; done += 32) {
    __m256i bytes = _mm256_loadu_si256((const __m256i *)(x + done));
    __m256i found = _mm256_setzero_si256();
    for (int first = 0; first <= UINT8_MAX; first += 16) {
      const __m256i entries = _mm256_broadcastsi128_si256(_mm_loadu_si128((const __m128i *)(table + first)));
      found |= _mm256_shuffle_epi8(entries, _mm256_adds_epu8(bytes, _mm256_set1_epi8(0x70)));
      bytes = _mm256_sub_epi8(bytes, _mm256_set1_epi8(16));
    }
    _mm256_storeu_si256((__m256i *)(y + done), found);
  }
  return done;
}

#include "cpu/micro/dot_body.h"
