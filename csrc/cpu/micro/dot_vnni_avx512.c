// Byte products with AVX-512 VNNI.
//
// Its instructions are written out. That needs no flag for this file, and gcc would copy each sum to
// another register and back around its own intrinsics.
#ifndef TV_AVX512_EMULATED
#include <immintrin.h>
#include <stdbool.h>

#include "base/cpu.h"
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

// With VBMI, one instruction looks 64 bytes up in half of the table.
TV_INLINE int64_t dot_look_up_vectors(const uint8_t *table, const uint8_t *x, int64_t count, uint8_t *y) {
  int64_t done = 0;
  for (const bool can = tv_cpu_has(TV_CPU_AVX512_VBMI); can && done + 64 <= count; done += 64) {
    const __m512i bytes = _mm512_loadu_si512(x + done);
    __m512i halves[2] = {bytes, bytes};
    TV_UNROLL
    for (int64_t half = 0; half < 2; half++) {
      __asm__ volatile("vpermi2b %2, %1, %0"
                       : "+v"(halves[half])
                       : "v"(_mm512_loadu_si512(table + 128 * half)),
                         "v"(_mm512_loadu_si512(table + 128 * half + 64)));
    }
    _mm512_storeu_si512(y + done, _mm512_mask_blend_epi8(_mm512_movepi8_mask(bytes), halves[0], halves[1]));
  }
  return done;
}

#include "cpu/micro/dot_body.h"
#else
#include "cpu/micro/dot.h"

const tv_dot tv_dot_vnni = {0};  // The emulation has no VNNI, so it is never chosen.
#endif
