// What the processor offers.
#pragma once

#include <stdbool.h>
#include <stddef.h>

typedef struct tv_cpu {
  bool avx2;      // With FMA and F16C.
  bool avx512;    // F, BW, DQ and VL.
  bool bfloat16;  // AVX-512 BF16.
  bool neon;
  size_t l1_bytes;  // Data cache of one core.
  size_t l2_bytes;
  size_t l3_bytes;
} tv_cpu;

// Looks once. Cache sizes that the system does not tell get typical values, never zero.
const tv_cpu *tv_cpu_get(void);
