// Rounded rows times strips, with AVX-512 but without VNNI. It is the method of gemm_int8_avx2.c, at the
// width that the strips have on such a processor.
#include "cpu/simd/vec_avx512.h"

#define ROUNDED_FAMILY tv_gemm_rounded_avx512
#define ROUNDED_NAME "avx512"
#define INT8_FEATURES TV_CPU_AVX512
enum { INT8_TILE_ROWS = 4, INT8_TILE_VECTORS = 4, INT8_RATE = 48 };

typedef uint32_t int8_vec __attribute__((vector_size(64)));

#ifndef TV_AVX512_EMULATED
TV_INLINE int8_vec int8_add(int8_vec sums, int8_vec a, int8_vec b) {
  sums += (int8_vec)_mm512_madd_epi16(_mm512_maddubs_epi16((__m512i)a, (__m512i)b), _mm512_set1_epi16(1));
  __asm__("" : "+v"(sums));  // Keeps the compiler from gathering all products first, and spilling them.
  return sums;
}

#define ROUNDED_HALVES true

TV_INLINE int8_vec int8_add_halves(int8_vec halves, int8_vec a, int8_vec b) {
  halves = (int8_vec)_mm512_add_epi16((__m512i)halves, _mm512_maddubs_epi16((__m512i)a, (__m512i)b));
  __asm__("" : "+v"(halves));
  return halves;
}

TV_INLINE int8_vec int8_join_halves(int8_vec halves) {
  return (int8_vec)_mm512_madd_epi16((__m512i)halves, _mm512_set1_epi16(1));
}

#define ROUNDED_SIGNED true
#define ROUNDED_SIGNED_RATE 36

TV_INLINE int8_vec int8_add_signed(int8_vec sums, int8_vec a, int8_vec b) {
  const __m512i signed_b =
      _mm512_mask_sub_epi8((__m512i)b, _mm512_movepi8_mask((__m512i)a), _mm512_setzero_si512(), (__m512i)b);
  return int8_add(sums, (int8_vec)_mm512_abs_epi8((__m512i)a), (int8_vec)signed_b);
}
#endif

#include "cpu/micro/gemm_rounded_body.h"
