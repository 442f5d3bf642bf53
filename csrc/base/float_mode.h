// The calling thread's floating-point control register: rounding, flushing of denormals, exception masks.
#pragma once

#include <stdint.h>

#if defined(__x86_64__)

#define TV_STANDARD_FLOAT_MODE 0x1F80U

static inline uint64_t tv_float_mode_get(void) {
  const unsigned sticky_flags = 0x3F;
  return __builtin_ia32_stmxcsr() & ~sticky_flags;
}

static inline void tv_float_mode_set(uint64_t mode) {
  __builtin_ia32_ldmxcsr((unsigned)mode);
}

#elif defined(__aarch64__)

#define TV_STANDARD_FLOAT_MODE 0U

static inline uint64_t tv_float_mode_get(void) {
  uint64_t mode = 0;
  __asm__ volatile("mrs %0, fpcr" : "=r"(mode));
  return mode;
}

static inline void tv_float_mode_set(uint64_t mode) {
  __asm__ volatile("msr fpcr, %0" : : "r"(mode));
}

#else

#include <fenv.h>

#define TV_STANDARD_FLOAT_MODE ((uint64_t)FE_TONEAREST)

static inline uint64_t tv_float_mode_get(void) {
  return (uint64_t)fegetround();
}

static inline void tv_float_mode_set(uint64_t mode) {
  (void)fesetround((int)mode);
}

#endif
