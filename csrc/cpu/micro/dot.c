#include "cpu/micro/dot.h"

#include <string.h>

#include "cpu/micro/micro.h"

#if defined(__aarch64__) && defined(__linux__)
#include <sys/auxv.h>
#endif

extern const tv_dot tv_dot_portable, tv_dot_avx2, tv_dot_vnni, tv_dot_neon;

const tv_dot *tv_dot_get(void) {
  const char *isa = tv_micro_get()->name;
  if (strcmp(isa, "portable") == 0) {
    return &tv_dot_portable;
  }
#if defined(TV_AVX512_EMULATED)
  return &tv_dot_avx2;
#elif defined(__x86_64__)
  return strcmp(isa, "avx512") == 0 && __builtin_cpu_supports("avx512vnni") ? &tv_dot_vnni : &tv_dot_avx2;
#elif defined(__aarch64__) && defined(__linux__)
  return getauxval(AT_HWCAP) & HWCAP_ASIMDDP ? &tv_dot_neon : &tv_dot_portable;
#elif defined(__aarch64__) && defined(__ARM_FEATURE_DOTPROD)
  return &tv_dot_neon;
#else
  return &tv_dot_portable;
#endif
}
