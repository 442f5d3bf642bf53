// Byte products with AVX-VNNI: the multiply of AVX-512 VNNI, on the sixteen registers of AVX2.
//
// It takes up to five cycles, and two start in each, so ten sums must be under way. The tile has twelve, and
// leaves two registers to B and two to A. A step is then twelve multiplies and eight loads.
#include "cpu/simd/vec_avx2_vnni.h"

#define INT8_FAMILY tv_gemm_int8_vnni_avx2
#define INT8_NAME "int8 avx-vnni"
#define ROUNDED_FAMILY tv_gemm_rounded_vnni_avx2
#define ROUNDED_NAME "avx-vnni"
#define INT8_FEATURES TV_CPU_AVX_VNNI
enum { INT8_TILE_ROWS = 6, INT8_TILE_VECTORS = 2, INT8_RATE = 64 };

typedef uint32_t int8_vec __attribute__((vector_size(32)));

#ifndef TV_AVX_VNNI_EMULATED
TV_INLINE int8_vec int8_spread(uint32_t four) {
  return (int8_vec)_mm256_set1_epi32((int)four);
}

#define int8_add tv_words_add_fours
#endif

#include "cpu/micro/gemm_int8_body.h"
#include "cpu/micro/gemm_rounded_body.h"
