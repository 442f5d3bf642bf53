#include <immintrin.h>

#include "base/cpu.h"
#include "cpu/micro/lookup.h"
#include "cpu/simd/compiler.h"

// With VBMI, one instruction looks 64 bytes up in half of the table. It is written out, so that the file
// needs no flag.
void tv_look_up_avx512(const uint8_t *table, const uint8_t *x, int64_t count, uint8_t *y) {
#ifndef TV_AVX512_EMULATED
  if (tv_cpu_has(TV_CPU_AVX512_VBMI)) {
    for (int64_t done = 0; done < count; done += 64) {
      const __mmask64 mask = count - done < 64 ? UINT64_MAX >> (64 - (count - done)) : UINT64_MAX;
      const __m512i bytes = _mm512_maskz_loadu_epi8(mask, x + done);
      __m512i halves[2] = {bytes, bytes};
      TV_UNROLL
      for (int64_t half = 0; half < 2; half++) {
        __asm__ volatile("vpermi2b %2, %1, %0"
                         : "+v"(halves[half])
                         : "v"(_mm512_loadu_si512(table + 128 * half)),
                           "v"(_mm512_loadu_si512(table + 128 * half + 64)));
      }
      _mm512_mask_storeu_epi8(y + done, mask,
                              _mm512_mask_blend_epi8(_mm512_movepi8_mask(bytes), halves[0], halves[1]));
    }
    return;
  }
#endif
  tv_look_up_avx2(table, x, count, y);
}
