// What a microkernel asks of the compiler.
#pragma once

#include <stdint.h>

// For a function written over constant parameters (a tile's size, an operation), to be specialised by each
// caller.
#define TV_INLINE static inline __attribute__((always_inline))

// For a specialisation that should have the registers to itself.
#define TV_NOINLINE static __attribute__((noinline))

// Goes before a loop of at most 32 turns whose count is constant. An array of vectors lives in registers only
// if every loop over it is unrolled, which gcc does not do unasked at -O2.
#ifdef TV_ROLLED_LOOPS  // Under a sanitizer they would take minutes to compile.
#define TV_UNROLL
#elif defined(__clang__)
#define TV_UNROLL _Pragma("clang loop unroll(full)")
#else
#define TV_UNROLL _Pragma("GCC unroll 32")
#endif

#define TV_LIKELY(condition) __builtin_expect((condition) != 0, 1)

// Hides an integer's value, so that an offset stepped through an unrolled loop stays one register and one
// addition. Otherwise the compiler works out every multiple of the step beforehand, and spills them.
#define TV_OPAQUE(variable) __asm__("" : "+r"(variable))

// Asks for a line in the second-level cache. The address is an integer because it may lie outside any object.
TV_INLINE void tv_prefetch(uintptr_t address) {
  __builtin_prefetch((const void *)address, 0, 2);  // NOLINT(performance-no-int-to-ptr)
}

// The same into the first-level cache, for a stream that is read once.
TV_INLINE void tv_prefetch_near(uintptr_t address) {
  __builtin_prefetch((const void *)address, 0, 3);  // NOLINT(performance-no-int-to-ptr)
}

// Asks for a line that is about to be written. If another core has read it, a plain prefetch would leave the
// store to wait until that core gives it up.
TV_INLINE void tv_prefetch_to_write(uintptr_t address) {
#if defined(__x86_64__)
  __asm__ volatile("prefetchw (%0)" : : "r"(address));  // The builtin would need a flag.
#else
  __builtin_prefetch((const void *)address, 1, 2);  // NOLINT(performance-no-int-to-ptr)
#endif
}
