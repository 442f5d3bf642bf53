// What the processor offers, less what the environment switches off:
//
//   TOLVA_ISA=avx2                       keeps only the features that go with that instruction set
//   TOLVA_CPU_DISABLE=avx_vnni,avx512    drops those features, and any that depend on them
#pragma once

#include <stdbool.h>
#include <stddef.h>

#include "base/status.h"

typedef enum tv_cpu_feature {
  TV_CPU_AVX2 = 1 << 0,  // With FMA and F16C.
  TV_CPU_AVX_VNNI = 1 << 1,
  TV_CPU_AVX512 = 1 << 2,  // F, BW, DQ and VL.
  TV_CPU_AVX512_VNNI = 1 << 3,
  TV_CPU_AVX512_VBMI = 1 << 4,
  TV_CPU_AVX512_BF16 = 1 << 5,
  TV_CPU_NEON = 1 << 6,
  TV_CPU_NEON_DOTPROD = 1 << 7,
} tv_cpu_feature;

typedef unsigned tv_cpu_features;

typedef struct tv_cpu {
  tv_cpu_features features;
  tv_cpu_features offered;  // The same before TOLVA_ISA has had its say.
  size_t l2_bytes;
} tv_cpu;

// Looks once. If the system does not tell the size of the cache, it gets a typical one.
const tv_cpu *tv_cpu_get(void);

static inline bool tv_cpu_has(tv_cpu_features features) {
  return (tv_cpu_get()->features & features) == features;
}

// These two list names, as the environment spells them, and give NULL past the last. The first has the
// features in use; the second the instruction sets that TOLVA_ISA may name, fastest first.
const char *tv_cpu_feature_name(int index);
const char *tv_cpu_isa_name(int index);

// Fails if either variable holds a name that tv_cpu_get has had to ignore.
TV_MUST_USE tv_status tv_cpu_check_environment(void);
