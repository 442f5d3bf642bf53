#include "base/cpu.h"

#include <pthread.h>

#include "base/system_file.h"

#ifdef __x86_64__
#include <cpuid.h>
#endif

enum { KIB = 1024, MAX_CACHES = 8 };

static tv_cpu cpu = {
    .l1_bytes = (size_t)32 * KIB, .l2_bytes = (size_t)512 * KIB, .l3_bytes = (size_t)8192 * KIB};

static void find_features(void) {
#if defined(__x86_64__)
  // The builtins also check that the system saves the wide registers. Older compilers have none for F16C.
  unsigned eax = 0;
  unsigned ebx = 0;
  unsigned ecx = 0;
  unsigned edx = 0;
  bool f16c = __get_cpuid(1, &eax, &ebx, &ecx, &edx) && (ecx & bit_F16C);
  __builtin_cpu_init();
  cpu.avx2 = f16c && __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma");
  cpu.avx512 = cpu.avx2 && __builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512bw") &&
               __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512vl");
#ifdef TV_AVX512_EMULATED
  cpu.bfloat16 = true;
#else
  cpu.bfloat16 = cpu.avx512 && __builtin_cpu_supports("avx512bf16");
#endif
#elif defined(__aarch64__)
  cpu.neon = true;
#endif
}

static void find_caches(void) {
  size_t *levels[] = {&cpu.l1_bytes, &cpu.l2_bytes, &cpu.l3_bytes};
  const char *folder = "/sys/devices/system/cpu/cpu0/cache/index";
  for (int index = 0; index < MAX_CACHES; index++) {
    int64_t level = tv_system_number(tv_system_read("%s%d/level", folder, index).text);
    int64_t kibibytes = tv_system_number(tv_system_read("%s%d/size", folder, index).text);
    bool holds_data = tv_system_read("%s%d/type", folder, index).text[0] != 'I';
    if (holds_data && level >= 1 && level <= 3 && kibibytes > 0) {
      *levels[level - 1] = (size_t)kibibytes * KIB;
    }
  }
}

static void look(void) {
  find_features();
  find_caches();
}

const tv_cpu *tv_cpu_get(void) {
  static pthread_once_t once = PTHREAD_ONCE_INIT;
  (void)pthread_once(&once, look);
  return &cpu;
}
