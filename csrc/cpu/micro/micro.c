#include "cpu/micro/micro.h"

#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "base/cpu.h"

extern const tv_micro tv_micro_portable, tv_micro_avx2, tv_micro_avx512, tv_micro_neon;

int tv_micro_list(const tv_micro *out_tables[TV_MICRO_MAX_TABLES]) {
  int count = 0;
#if defined(TV_AVX512_EMULATED)
  out_tables[count++] = &tv_micro_avx512;
#elif defined(__x86_64__)
  if (tv_cpu_get()->avx512) {
    out_tables[count++] = &tv_micro_avx512;
  }
  if (tv_cpu_get()->avx2) {
    out_tables[count++] = &tv_micro_avx2;
  }
#elif defined(__aarch64__)
  if (tv_cpu_get()->neon) {
    out_tables[count++] = &tv_micro_neon;
  }
#endif
  out_tables[count++] = &tv_micro_portable;
  return count;
}

// The usable table called `name`, the fastest if there is no name, or NULL.
static const tv_micro *find_table(const char *name) {
  const tv_micro *tables[TV_MICRO_MAX_TABLES];
  int count = tv_micro_list(tables);
  for (int i = 0; i < count; i++) {
    if (name == NULL || name[0] == '\0' || strcmp(name, tables[i]->name) == 0) {
      return tables[i];
    }
  }
  return NULL;
}

const tv_micro *tv_micro_get(void) {
  // Threads that race here all store the same value.
  static _Atomic(const tv_micro *) chosen;
  const tv_micro *table = atomic_load_explicit(&chosen, memory_order_relaxed);
  if (table == NULL) {
    table = find_table(getenv("TOLVA_ISA"));
    table = table != NULL ? table : find_table(NULL);
    atomic_store_explicit(&chosen, table, memory_order_relaxed);
  }
  return table;
}

int tv_micro_check_environment(char *out_message, size_t capacity) {
  const char *name = getenv("TOLVA_ISA");
  if (find_table(name) != NULL) {
    return 0;
  }
  const tv_micro *tables[TV_MICRO_MAX_TABLES];
  int count = tv_micro_list(tables);
  int length = snprintf(out_message, capacity, "TOLVA_ISA is '%.40s', but this processor runs only", name);
  for (int i = 0; i < count && length >= 0 && (size_t)length < capacity; i++) {
    length +=
        snprintf(out_message + length, capacity - (size_t)length, "%s %s", i > 0 ? "," : "", tables[i]->name);
  }
  return -1;
}
