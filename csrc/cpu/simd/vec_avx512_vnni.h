// The vectors of AVX-512, with the dot products of VNNI. Each adds the products in a lane to that lane's sum.
//
// They are written out: that needs no flag, and gcc would copy each sum to another register and back around
// its own intrinsics.
#pragma once

#include "cpu/simd/vec_avx512.h"

#ifndef TV_AVX512_EMULATED
// Of two int16.
TV_INLINE tv_words tv_words_add_pairs(tv_words sums, tv_words a, tv_words b) {
  __asm__("vpdpwssd %2, %1, %0" : "+v"(sums) : "v"(a), "v"(b));
  return sums;
}

// Of four uint8 in `a` and four int8 in `b`.
TV_INLINE tv_words tv_words_add_fours(tv_words sums, tv_words a, tv_words b) {
  __asm__("vpdpbusd %2, %1, %0" : "+v"(sums) : "v"(a), "v"(b));
  return sums;
}
#else
#define tv_words_add_pairs tv_words_add_product
#endif
