// What the tests of microkernels share.
#pragma once

#include <stdlib.h>

#include "../check.h"
#include "cpu/micro/micro.h"

// The table under test.
static const tv_micro *micro;

// Exactly `count` random floats on the heap, where a sanitizer sees any access beyond them. The caller frees
// them.
static inline float *random_floats(int64_t count) {
  float *values = malloc(count > 0 ? (size_t)count * sizeof(float) : 1);
  for (int64_t i = 0; i < count; i++) {
    values[i] = check_random();
  }
  return values;
}

// Calls `run_tests` once for each table that this processor runs, and returns the program's exit status.
static inline int check_every_table(void (*run_tests)(void)) {
  const tv_micro *tables[TV_MICRO_MAX_TABLES];
  const int count = tv_micro_list(tables);
  for (int i = 0; i < count; i++) {
    const int failed_before = check_state.failed;
    micro = tables[i];
    run_tests();
    if (check_state.failed > failed_before) {
      printf("those failures were on the %s table\n", micro->name);
    }
  }
  return check_report();
}
