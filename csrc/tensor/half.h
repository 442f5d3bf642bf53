// The 16-bit floats, as their bits. Rounding is to nearest even. There are no branches, so loops vectorise.
#pragma once

#include <stdbool.h>
#include <stdint.h>
#include <string.h>

#define TV_FLOAT_SIGN 0x80000000U
#define TV_FLOAT_INFINITY 0x7F800000U

static inline uint32_t tv_float_to_bits(float x) {
  uint32_t bits = 0;
  memcpy(&bits, &x, sizeof bits);
  return bits;
}

static inline float tv_float_from_bits(uint32_t bits) {
  float x = 0;
  memcpy(&x, &bits, sizeof x);
  return x;
}

// Compilers will not turn `?:` into a vector select once they have moved arithmetic into one of its arms.
static inline uint32_t tv_bits_select(bool condition, uint32_t yes, uint32_t no) {
  uint32_t mask = -(uint32_t)condition;
  return (yes & mask) | (no & ~mask);
}

static inline float tv_bfloat16_to_float(uint16_t bits) {
  return tv_float_from_bits((uint32_t)bits << 16);
}

static inline uint16_t tv_bfloat16_from_float(float x) {
  uint32_t bits = tv_float_to_bits(x);
  uint32_t rounded = bits + 0x7FFFU + ((bits >> 16) & 1);
  uint32_t quiet_nan = (bits & TV_FLOAT_SIGN) | 0x7FC00000U;
  return (uint16_t)(tv_bits_select(x != x, quiet_nan, rounded) >> 16);
}

// float16 has 13 mantissa bits fewer than float32, and its exponent's bias is 112 less.
enum { TV_FLOAT16_SHIFT = 13, TV_FLOAT16_REBIAS = 112 << 23 };

static inline float tv_float16_to_float(uint16_t bits) {
  int32_t magnitude = bits & 0x7FFF;
  uint32_t shifted = (uint32_t)magnitude << TV_FLOAT16_SHIFT;
  uint32_t subnormal = tv_float_to_bits((float)magnitude * 0x1p-24F);
  uint32_t finite = tv_bits_select(magnitude < 0x400, subnormal, shifted + TV_FLOAT16_REBIAS);
  uint32_t result = tv_bits_select(magnitude < 0x7C00, finite, shifted | TV_FLOAT_INFINITY);
  return tv_float_from_bits(result | (((uint32_t)bits << 16) & TV_FLOAT_SIGN));
}

static inline uint16_t tv_float16_from_float(float x) {
  uint32_t bits = tv_float_to_bits(x) & ~TV_FLOAT_SIGN;
  float magnitude = tv_float_from_bits(bits);
  // The floats just above one half are spaced as float16's subnormals are, so this sum does their rounding.
  uint32_t subnormal = tv_float_to_bits(magnitude + 0.5F) - tv_float_to_bits(0.5F);
  uint32_t normal =
      (bits - TV_FLOAT16_REBIAS + 0xFFFU + ((bits >> TV_FLOAT16_SHIFT) & 1)) >> TV_FLOAT16_SHIFT;
  uint32_t finite = tv_bits_select(magnitude < 0x1p-14F, subnormal, normal);
  uint32_t result = tv_bits_select(magnitude < 0x1p16F, finite, tv_bits_select(x != x, 0x7E00U, 0x7C00U));
  return (uint16_t)(result | ((tv_float_to_bits(x) & TV_FLOAT_SIGN) >> 16));
}
