#include "cpu/micro/dot.h"

#include "base/cpu.h"

extern const tv_dot tv_dot_portable, tv_dot_avx2, tv_dot_vnni, tv_dot_neon;

const tv_dot *tv_dot_get(void) {
#if defined(__x86_64__)
  return tv_cpu_has(TV_CPU_AVX512_VNNI) ? &tv_dot_vnni
         : tv_cpu_has(TV_CPU_AVX2)      ? &tv_dot_avx2
                                        : &tv_dot_portable;
#elif defined(__aarch64__)
  return tv_cpu_has(TV_CPU_NEON_DOTPROD) ? &tv_dot_neon : &tv_dot_portable;
#else
  return &tv_dot_portable;
#endif
}
