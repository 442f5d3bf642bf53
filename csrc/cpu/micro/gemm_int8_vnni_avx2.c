// Byte products with AVX-VNNI: the multiply of AVX-512 VNNI, on the sixteen registers of AVX2.
//
// It takes up to five cycles, and two start in each, so ten sums must be under way. The tile has twelve, and
// leaves two registers to B and two to A. A step is then twelve multiplies and eight loads.
#include "cpu/simd/vec_avx2.h"

#define INT8_FAMILY tv_gemm_int8_vnni_avx2
#define INT8_NAME "int8 avx-vnni"
#define ROUNDED_FAMILY tv_gemm_rounded_vnni_avx2
#define ROUNDED_NAME "avx-vnni"
#define INT8_FEATURES TV_CPU_AVX_VNNI
enum { INT8_TILE_ROWS = 6, INT8_TILE_VECTORS = 2, INT8_RATE = 64 };

typedef uint32_t int8_vec __attribute__((vector_size(32)));

#ifndef TV_AVX_VNNI_EMULATED
TV_INLINE int8_vec int8_spread(uint32_t four) {
  return (int8_vec)_mm256_set1_epi32((int)four);
}

// This is `{vex} vpdpbusd b, a, sums`, or VEX.256.66.0F38.W0 50 /r, in bytes. Assemblers before 2021 know
// only the EVEX form of that mnemonic, which faults without AVX-512. The loop finds the registers' numbers.
TV_INLINE int8_vec int8_add(int8_vec sums, int8_vec a, int8_vec b) {
  __asm__(
      ".irp number, 0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15\n"
      "  .ifc %0, %%ymm\\number\n .set .Lsums, \\number\n .endif\n"
      "  .ifc %1, %%ymm\\number\n .set .La, \\number\n .endif\n"
      "  .ifc %2, %%ymm\\number\n .set .Lb, \\number\n .endif\n"
      ".endr\n"
      ".byte 0xC4, 0xE2 - (.Lsums / 8) * 0x80 - (.Lb / 8) * 0x20, 0x7D - .La * 8\n"
      ".byte 0x50, 0xC0 + (.Lsums & 7) * 8 + (.Lb & 7)"
      : "+x"(sums)
      : "x"(a), "x"(b));
  __asm__("" : "+x"(sums));  // Or gcc copies a sum to another register and back.
  return sums;
}
#endif

#include "cpu/micro/gemm_int8_body.h"
#include "cpu/micro/gemm_rounded_body.h"
