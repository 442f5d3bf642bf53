// Byte products with AVX-512 VNNI.
//
// The two instructions are written out. That needs no flag for this file, and gcc would copy each sum to
// another register and back around its own intrinsics.
#ifndef TV_AVX512_EMULATED
#include <immintrin.h>
#include <stdbool.h>

#include "cpu/simd/compiler.h"

#define DOT_TABLE tv_dot_vnni
#define DOT_NAME "int8 vnni"
enum { DOT_LANES = 16, DOT_TILE_ROWS = 6, DOT_TILE_VECTORS = 4, DOT_A_OFFSET = 0, DOT_MAY_SATURATE = 0 };

typedef uint32_t dot_vec __attribute__((vector_size(64)));

TV_INLINE dot_vec dot_spread(uint32_t four) {
  return (dot_vec)_mm512_set1_epi32((int)four);
}

TV_INLINE dot_vec dot_add(dot_vec sums, dot_vec a, dot_vec b, bool large) {
  (void)large;
  __asm__("vpdpbusd %2, %1, %0" : "+v"(sums) : "v"(a), "v"(b));
  return sums;
}

TV_INLINE dot_vec dot_widen(const uint8_t *bytes) {
  return (dot_vec)_mm512_cvtepu8_epi32(_mm_loadu_si128((const __m128i *)bytes));
}

TV_INLINE dot_vec dot_add_wide(dot_vec sums, dot_vec x, dot_vec w) {
  __asm__("vpdpwssd %2, %1, %0" : "+v"(sums) : "v"(x), "v"(w));
  return sums;
}

#include "cpu/micro/dot_body.h"
#endif
