// Byte products with AVX2.
//
// Its multiply adds two neighbouring products in 16 bits, and saturates. gemm_int8.h says how the sums stay
// exact.
#include "cpu/micro/gemm_int8.h"
#include "cpu/simd/vec_avx2.h"

void tv_gemm_int8_mark_avx2(int8_t *panel, int64_t segments, int64_t steps, int64_t lanes, uint8_t *marks);

#define INT8_FAMILY tv_gemm_int8_avx2
#define INT8_NAME "int8 avx2"
#define ROUNDED_FAMILY tv_gemm_rounded_avx2
#define ROUNDED_NAME "avx2"
#define INT8_FEATURES TV_CPU_AVX2
#define INT8_MARK tv_gemm_int8_mark_avx2
enum { INT8_TILE_ROWS = 4, INT8_TILE_VECTORS = 2, INT8_RATE = 32 };

typedef uint32_t int8_vec __attribute__((vector_size(32)));

TV_INLINE int8_vec int8_spread(uint32_t four) {
  return (int8_vec)_mm256_set1_epi32((int)four);
}

TV_INLINE int8_vec int8_add(int8_vec sums, int8_vec a, int8_vec b) {
  sums += (int8_vec)_mm256_madd_epi16(_mm256_maddubs_epi16((__m256i)a, (__m256i)b), _mm256_set1_epi16(1));
  __asm__("" : "+x"(sums));  // Keeps the compiler from gathering all products first, and spilling them.
  return sums;
}

// These are written out, since the registers just suffice if some operands stay in memory.
TV_INLINE int8_vec int8_add_paired(int8_vec sums, const int8_vec *a, int8_vec first, const int8_t *second) {
  int8_vec products;
  int8_vec others;
  __asm__(
      "vpmaddubsw %5, %3, %1\n vpmaddubsw %6, %4, %2\n vpaddw %2, %1, %1\n"
      "vpmaddwd %7, %1, %1\n vpaddd %1, %0, %0"
      : "+x"(sums), "=&x"(products), "=&x"(others)
      : "x"(a[0]), "x"(a[1]), "x"(first), "m"(*(const __m256i_u *)second), "x"(_mm256_set1_epi16(1)));
  return sums;
}

TV_INLINE int8_vec int8_magnitudes(int8_vec b) {
  return (int8_vec)_mm256_abs_epi8((__m256i)b);
}

// What turns a byte of A into the signed factor of a weight's magnitude.
TV_INLINE int8_vec int8_flips(int8_vec b) {
  static const __m256i minus_ones = {-1, -1, -1, -1};
  static const __m256i flips_if_negative = {0x7F7F7F7F7F7F7F7F, 0x7F7F7F7F7F7F7F7F, 0x7F7F7F7F7F7F7F7F,
                                            0x7F7F7F7F7F7F7F7F};
  __asm__("vpcmpgtb %1, %0, %0\n vpxor %2, %0, %0" : "+x"(b) : "m"(minus_ones), "m"(flips_if_negative));
  return b;
}

TV_INLINE int8_vec int8_add_large(int8_vec sums, int8_vec a, int8_vec magnitudes, int8_vec flips) {
  int8_vec products;
  __asm__("vpxor %4, %2, %1\n vpmaddubsw %1, %3, %1\n vpmaddwd %5, %1, %1\n vpaddd %1, %0, %0"
          : "+x"(sums), "=&x"(products)
          : "x"(a), "x"(magnitudes), "x"(flips), "x"(_mm256_set1_epi16(1)));
  return sums;
}

TV_INLINE int8_vec int8_add_pairs(int8_vec sums, int8_vec a, int8_vec b) {
  return sums + (int8_vec)_mm256_madd_epi16((__m256i)a, (__m256i)b);
}

#define ROUNDED_HALVES true

TV_INLINE int8_vec int8_add_halves(int8_vec halves, int8_vec a, int8_vec b) {
  halves = (int8_vec)_mm256_add_epi16((__m256i)halves, _mm256_maddubs_epi16((__m256i)a, (__m256i)b));
  __asm__("" : "+x"(halves));
  return halves;
}

TV_INLINE int8_vec int8_join_halves(int8_vec halves) {
  return (int8_vec)_mm256_madd_epi16((__m256i)halves, _mm256_set1_epi16(1));
}

#define ROUNDED_SIGNED true
#define ROUNDED_SIGNED_RATE 23

// With its sign moved to `b`, which is never -128, `a` is at most 128, and two products fit.
TV_INLINE int8_vec int8_add_signed(int8_vec sums, int8_vec a, int8_vec b) {
  return int8_add(sums, (int8_vec)_mm256_abs_epi8((__m256i)a),
                  (int8_vec)_mm256_sign_epi8((__m256i)b, (__m256i)a));
}

#include "cpu/micro/gemm_int8_body.h"
#include "cpu/micro/gemm_rounded_body.h"
