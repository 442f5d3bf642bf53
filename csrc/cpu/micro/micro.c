#include "cpu/micro/micro.h"

#include <stdatomic.h>

#include "base/cpu.h"

extern const tv_micro tv_micro_portable, tv_micro_avx2, tv_micro_avx512, tv_micro_neon;

static const tv_micro *choose_table(void) {
#if defined(__x86_64__)
  return tv_cpu_has(TV_CPU_AVX512) ? &tv_micro_avx512
         : tv_cpu_has(TV_CPU_AVX2) ? &tv_micro_avx2
                                   : &tv_micro_portable;
#elif defined(__aarch64__)
  return tv_cpu_has(TV_CPU_NEON) ? &tv_micro_neon : &tv_micro_portable;
#else
  return &tv_micro_portable;
#endif
}

const tv_micro *tv_micro_get(void) {
  // Threads that race here all store the same value.
  static _Atomic(const tv_micro *) chosen;
  const tv_micro *table = atomic_load_explicit(&chosen, memory_order_relaxed);
  if (table == NULL) {
    table = choose_table();
    atomic_store_explicit(&chosen, table, memory_order_relaxed);
  }
  return table;
}
