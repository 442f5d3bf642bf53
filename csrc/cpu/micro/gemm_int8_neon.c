// Byte products with NEON's dot product, which takes two signed operands: so A loses 128 on its way in.
#include "cpu/simd/vec_neon.h"

#define INT8_FAMILY tv_gemm_int8_neon
#define INT8_NAME "int8 neon-dot"
#define ROUNDED_FAMILY tv_gemm_rounded_neon
#define ROUNDED_NAME "neon-dot"
#define INT8_FEATURES TV_CPU_NEON_DOTPROD
#define INT8_A_OFFSET 128
enum { INT8_TILE_ROWS = 6, INT8_TILE_VECTORS = 4, INT8_RATE = 32 };

typedef uint32_t int8_vec __attribute__((vector_size(16)));

TV_INLINE int8_vec int8_spread(uint32_t four) {
  return (int8_vec)vdupq_n_u32(four ^ 0x80808080U);
}

// Written out, so that the file needs no flag that would let the compiler use newer instructions elsewhere.
TV_INLINE int8_vec int8_add(int8_vec sums, int8_vec a, int8_vec b) {
  __asm__(".arch armv8.2-a+dotprod\n sdot %0.4s, %1.16b, %2.16b" : "+w"(sums) : "w"(a), "w"(b));
  return sums;
}

#define ROUNDED_SIGNED true
#define int8_add_signed int8_add

#include "cpu/micro/gemm_int8_body.h"
#include "cpu/micro/gemm_rounded_body.h"
