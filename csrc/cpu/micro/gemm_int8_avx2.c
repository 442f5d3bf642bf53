// Byte products with AVX2.
//
// Its multiply adds two neighbouring products in 16 bits, and saturates. Packing marks the steps whose
// weights are large enough for that, and there the even and the odd bytes are multiplied apart.
#include "cpu/micro/gemm_int8.h"
#include "cpu/simd/vec_avx2.h"

extern const tv_gemm_saturation tv_gemm_int8_wide_avx2;

#define INT8_FAMILY tv_gemm_int8_avx2
#define INT8_NAME "int8 avx2"
#define ROUNDED_FAMILY tv_gemm_rounded_avx2
#define ROUNDED_NAME "avx2"
#define INT8_FEATURES TV_CPU_AVX2
#define INT8_SATURATION (&tv_gemm_int8_wide_avx2)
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

TV_INLINE int8_vec int8_add_large(int8_vec sums, int8_vec a, int8_vec b) {
  const int8_vec even = a & 0x00FF00FF;
  return int8_add(int8_add(sums, even, b), a ^ even, b);
}

TV_INLINE int8_vec int8_add_pairs(int8_vec sums, int8_vec a, int8_vec b) {
  return sums + (int8_vec)_mm256_madd_epi16((__m256i)a, (__m256i)b);
}

#define ROUNDED_SIGNED true

// With its sign moved to `b`, which is never -128, `a` is at most 128, and two products fit.
TV_INLINE int8_vec int8_add_signed(int8_vec sums, int8_vec a, int8_vec b) {
  return int8_add(sums, (int8_vec)_mm256_abs_epi8((__m256i)a),
                  (int8_vec)_mm256_sign_epi8((__m256i)b, (__m256i)a));
}

#include "cpu/micro/gemm_int8_body.h"
#include "cpu/micro/gemm_rounded_body.h"
