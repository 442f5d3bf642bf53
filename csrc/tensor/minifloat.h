// The floats of eight bits and fewer, as their bits.
#pragma once

#include "tensor/dtype.h"

#define TV_MINIFLOATS                                                                      \
  (TV_FLOAT8S | TV_ONLY(TV_FLOAT8E8M0) | TV_ONLY(TV_FLOAT6E2M3) | TV_ONLY(TV_FLOAT6E3M2) | \
   TV_ONLY(TV_FLOAT4E2M1))

float tv_minifloat_decode(tv_dtype dtype, uint8_t bits);
// Rounds to nearest even. What is too large becomes infinite if the type can say so, or else NaN, or else the
// largest value. To saturate, clamp to tv_minifloat_largest first.
uint8_t tv_minifloat_encode(tv_dtype dtype, float x);
float tv_minifloat_largest(tv_dtype dtype);
