// Byte products with AVX-512 VNNI.
#include "cpu/simd/vec_avx512_vnni.h"

#define INT8_FAMILY tv_gemm_int8_vnni_avx512
#define INT8_NAME "int8 vnni"
#define ROUNDED_FAMILY tv_gemm_rounded_vnni_avx512
#define ROUNDED_NAME "vnni"
#define INT8_FEATURES TV_CPU_AVX512_VNNI
enum { INT8_TILE_ROWS = 6, INT8_TILE_VECTORS = 4, INT8_RATE = 128 };

typedef uint32_t int8_vec __attribute__((vector_size(64)));

#ifndef TV_AVX512_EMULATED
TV_INLINE int8_vec int8_spread(uint32_t four) {
  return (int8_vec)_mm512_set1_epi32((int)four);
}

#define int8_add tv_words_add_fours
#endif

#include "cpu/micro/gemm_int8_body.h"
#include "cpu/micro/gemm_rounded_body.h"
