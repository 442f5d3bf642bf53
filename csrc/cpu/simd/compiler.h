// What a microkernel asks of the compiler.
#pragma once

// For a function written over constant parameters (a tile's size, an operation), to be specialised by each
// caller.
#define TV_INLINE static inline __attribute__((always_inline))

// For a specialisation that should have the registers to itself.
#define TV_NOINLINE static __attribute__((noinline))

// Goes before a loop of at most 32 turns whose count is constant. An array of vectors lives in registers only
// if every loop over it is unrolled, which gcc does not do unasked at -O2.
#ifdef __clang__
#define TV_UNROLL _Pragma("clang loop unroll(full)")
#else
#define TV_UNROLL _Pragma("GCC unroll 32")
#endif
