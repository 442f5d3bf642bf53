// The vectors of AVX2, with the dot products of AVX-VNNI, as vec_avx512_vnni.h describes them.
#pragma once

#include "cpu/simd/vec_avx2.h"

#ifndef TV_AVX_VNNI_EMULATED
// This is VEX.256.66.0F38.W0 opcode /r, in bytes. Assemblers before 2021 know only the EVEX form of these
// mnemonics, which faults without AVX-512. The loop finds the registers' numbers. Without the second, empty
// statement gcc copies a sum to another register and back.
#define TV_AVX_VNNI(opcode, sums, a, b)                                             \
  __asm__(                                                                          \
      ".irp number, 0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15\n"         \
      "  .ifc %0, %%ymm\\number\n .set .Lsums, \\number\n .endif\n"                 \
      "  .ifc %1, %%ymm\\number\n .set .La, \\number\n .endif\n"                    \
      "  .ifc %2, %%ymm\\number\n .set .Lb, \\number\n .endif\n"                    \
      ".endr\n"                                                                     \
      ".byte 0xC4, 0xE2 - (.Lsums / 8) * 0x80 - (.Lb / 8) * 0x20, 0x7D - .La * 8\n" \
      ".byte " #opcode ", 0xC0 + (.Lsums & 7) * 8 + (.Lb & 7)"                      \
      : "+x"(sums)                                                                  \
      : "x"(a), "x"(b));                                                            \
  __asm__("" : "+x"(sums))

// {vex} vpdpwssd
TV_INLINE tv_words tv_words_add_pairs(tv_words sums, tv_words a, tv_words b) {
  TV_AVX_VNNI(0x52, sums, a, b);
  return sums;
}

// {vex} vpdpbusd
TV_INLINE tv_words tv_words_add_fours(tv_words sums, tv_words a, tv_words b) {
  TV_AVX_VNNI(0x50, sums, a, b);
  return sums;
}
#else
#define tv_words_add_pairs tv_words_add_product
#endif
