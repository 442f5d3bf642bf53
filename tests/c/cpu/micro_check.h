// What the tests of microkernels share.
#pragma once

#include <stdlib.h>
#include <sys/wait.h>
#include <unistd.h>

#include "../check.h"
#include "base/cpu.h"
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

// In a process of its own, since features are read once. Returns false if a test has failed.
static inline bool check_without(const char *disabled, tv_cpu_features needed, void (*run_tests)(void)) {
  const pid_t child = fork();
  if (child == 0) {
    setenv("TOLVA_CPU_DISABLE", disabled, 1);
    if (!tv_cpu_has(needed)) {
      exit(0);
    }
    if (needed == 0 && tv_cpu_get()->features != 0) {
      abort();  // They were read before the fork.
    }
    micro = tv_micro_get();
    run_tests();
    printf("[%s%s%s] ", micro->name, *disabled != '\0' ? " without " : "", disabled);
    exit(check_report());
  }
  int status = -1;
  return waitpid(child, &status, 0) == child && status == 0;
}

// Calls `run_tests` once for each feature of this processor, with that as the best one left, and returns the
// program's exit status.
static inline int check_every_table(void (*run_tests)(void)) {
  static const struct {
    tv_cpu_features needed;
    const char *disabled;
  } settings[] = {
      {TV_CPU_AVX512, ""},
      {TV_CPU_AVX512, "avx_vnni,avx512_vnni,avx512_vbmi,avx512_bf16"},
      {TV_CPU_AVX_VNNI, "avx512"},
      {TV_CPU_AVX2, "avx_vnni,avx512"},
      {TV_CPU_NEON_DOTPROD, ""},
      {TV_CPU_NEON, "neon_dotprod"},
      {0, "avx2,neon"},
  };
  bool passed = true;
  for (size_t index = 0; index < sizeof settings / sizeof *settings; index++) {
    passed &= check_without(settings[index].disabled, settings[index].needed, run_tests);
  }
  return !passed;
}
