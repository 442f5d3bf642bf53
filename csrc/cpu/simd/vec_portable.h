// Vectors for any processor, on the compiler's generic vector types. The contract is in vec.h.
#pragma once

#include <math.h>
#include <stdbool.h>
#include <stdint.h>
#include <string.h>

#include "cpu/simd/compiler.h"

#define TV_VEC_WIDTH 4
#define TV_VEC_REGISTERS 16

typedef float tv_vec __attribute__((vector_size(16)));
typedef double tv_doubles __attribute__((vector_size(16)));
typedef int32_t tv_mask __attribute__((vector_size(16)));
typedef uint32_t tv_words __attribute__((vector_size(16)));

static inline tv_words tv_words_select(tv_mask mask, tv_words a, tv_words b) {
  return ((tv_words)mask & a) | (~(tv_words)mask & b);
}

static inline void tv_words_store_low(uint16_t *target, tv_words x) {
  for (int i = 0; i < TV_VEC_WIDTH; i++) {
    target[i] = (uint16_t)x[i];
  }
}

static inline tv_vec tv_vec_zero(void) {
  return (tv_vec){0, 0, 0, 0};
}

static inline tv_vec tv_vec_broadcast(float x) {
  return (tv_vec){x, x, x, x};
}

static inline float tv_vec_first(tv_vec x) {
  return x[0];
}

static inline tv_vec tv_vec_load(const float *source) {
  tv_vec x;
  memcpy(&x, source, sizeof x);
  return x;
}

static inline void tv_vec_store(float *target, tv_vec x) {
  memcpy(target, &x, sizeof x);
}

static inline tv_vec tv_vec_keep(tv_vec x) {
  return x;
}

static inline tv_vec tv_vec_load_partial(const float *source, int count) {
  if (count == 4) {
    return tv_vec_load(source);
  }
  return (tv_vec){count > 0 ? source[0] : 0, count > 1 ? source[1] : 0, count > 2 ? source[2] : 0, 0};
}

static inline void tv_vec_store_partial(float *target, tv_vec x, int count) {
  TV_UNROLL
  for (int i = 0; i < TV_VEC_WIDTH; i++) {
    if (i < count) {
      target[i] = x[i];
    }
  }
}

static inline tv_vec tv_vec_load_float16(const uint16_t *source) {
  tv_words half = {source[0], source[1], source[2], source[3]};
  tv_words magnitude = (half & 0x7FFF) << 13;
  // The product moves the exponent's bias from 15 to 127, and normalises subnormal numbers.
  tv_words finite = (tv_words)((tv_vec)magnitude * 0x1p112F);
  tv_words special = (tv_words)((half & 0x7C00) == 0x7C00) & 0x7F800000;
  return (tv_vec)(finite | special | (half & 0x8000) << 16);
}

static inline tv_vec tv_vec_load_bfloat16(const uint16_t *source) {
  return (tv_vec)((tv_words){source[0], source[1], source[2], source[3]} << 16);
}

static inline tv_vec tv_vec_load_int8(const int8_t *source) {
  return (tv_vec){source[0], source[1], source[2], source[3]};
}

TV_INLINE tv_vec tv_vec_load_field(const uint32_t *source, int shift, uint32_t mask) {
  tv_words words;
  memcpy(&words, source, sizeof words);
  return __builtin_convertvector((tv_mask)(words >> shift & mask), tv_vec);
}

static inline tv_vec tv_vec_load_uint8(const uint8_t *source) {
  return (tv_vec){source[0], source[1], source[2], source[3]};
}

static inline tv_vec tv_vec_load_int32(const int32_t *source) {
  return (tv_vec){(float)source[0], (float)source[1], (float)source[2], (float)source[3]};
}

static inline void tv_vec_store_bytes(uint8_t *target, tv_vec x, int32_t offset) {
  // The sum rounds to a whole number, which then stands in the lowest bits.
  tv_words whole = (tv_words)(x + 0x1.8p23F) + (uint32_t)offset;
  for (int i = 0; i < TV_VEC_WIDTH; i++) {
    target[i] = (uint8_t)whole[i];
  }
}

static inline void tv_vec_store_float16(uint16_t *target, tv_vec x) {
  tv_words bits = (tv_words)x & 0x7FFFFFFF;
  tv_vec magnitude = (tv_vec)bits;
  // One half has its last place at 2^-24, as float16's subnormal numbers have, so the sum rounds as they
  // must.
  tv_words subnormal = (tv_words)(magnitude + 0.5F) - 0x3F000000;
  tv_words normal = (bits - (112U << 23) + 0xFFF + (bits >> 13 & 1)) >> 13;
  tv_words half = tv_words_select(magnitude < 0x1p-14F, subnormal, normal);
  tv_words special = 0x7C00 | ((tv_words)(bits > 0x7F800000) & 0x200);
  half = tv_words_select(magnitude < 0x1p16F, half, special);
  tv_words_store_low(target, half | ((tv_words)x >> 16 & 0x8000));
}

static inline void tv_vec_store_bfloat16(uint16_t *target, tv_vec x) {
  tv_words bits = (tv_words)x;
  tv_words rounded = bits + 0x7FFF + (bits >> 16 & 1);
  tv_words_store_low(target,
                     tv_words_select((bits & 0x7FFFFFFF) > 0x7F800000, bits | 0x400000, rounded) >> 16);
}

static inline tv_vec tv_vec_add(tv_vec a, tv_vec b) {
  return a + b;
}

static inline tv_vec tv_vec_sub(tv_vec a, tv_vec b) {
  return a - b;
}

static inline tv_vec tv_vec_mul(tv_vec a, tv_vec b) {
  return a * b;
}

static inline tv_vec tv_vec_div(tv_vec a, tv_vec b) {
  return a / b;
}

static inline tv_vec tv_vec_fma(tv_vec a, tv_vec b, tv_vec c) {
  return a * b + c;
}

static inline tv_doubles tv_doubles_fma(tv_doubles a, tv_doubles b, tv_doubles c) {
  return a * b + c;
}

static inline tv_mask tv_vec_less(tv_vec a, tv_vec b) {
  return a < b;
}

static inline tv_mask tv_vec_less_equal(tv_vec a, tv_vec b) {
  return a <= b;
}

static inline tv_mask tv_vec_equal(tv_vec a, tv_vec b) {
  return a == b;
}

static inline tv_vec tv_vec_select(tv_mask mask, tv_vec a, tv_vec b) {
  return (tv_vec)tv_words_select(mask, (tv_words)a, (tv_words)b);
}

static inline bool tv_vec_any(tv_mask mask) {
  return (mask[0] | mask[1] | mask[2] | mask[3]) != 0;
}

static inline tv_vec tv_vec_min(tv_vec a, tv_vec b) {
  return tv_vec_select(a < b, a, b);
}

static inline tv_vec tv_vec_max(tv_vec a, tv_vec b) {
  return tv_vec_select(a > b, a, b);
}

static inline tv_vec tv_vec_sqrt(tv_vec x) {
  return (tv_vec){sqrtf(x[0]), sqrtf(x[1]), sqrtf(x[2]), sqrtf(x[3])};
}

static inline tv_vec tv_vec_abs(tv_vec x) {
  return (tv_vec)((tv_words)x & 0x7FFFFFFF);
}

static inline tv_vec tv_vec_neg(tv_vec x) {
  return -x;
}

static inline tv_vec tv_vec_copysign(tv_vec magnitude, tv_vec sign) {
  return (tv_vec)((tv_words)tv_vec_abs(magnitude) | ((tv_words)sign & 0x80000000U));
}

// From 2^23 up every float is whole, so adding that much rounds the fraction away.
static inline tv_vec tv_vec_round(tv_vec x) {
  tv_vec magnitude = tv_vec_abs(x);
  return tv_vec_select(magnitude < 0x1p23F, tv_vec_copysign(magnitude + 0x1p23F - 0x1p23F, x), x);
}

static inline tv_vec tv_vec_floor(tv_vec x) {
  tv_vec nearest = tv_vec_round(x);
  return tv_vec_select(nearest > x, nearest - 1.0F, nearest);
}

static inline tv_vec tv_vec_ceil(tv_vec x) {
  return -tv_vec_floor(-x);
}

static inline tv_vec tv_vec_shift_to_exponent(tv_vec x) {
  return (tv_vec)((tv_words)x << 23);
}

static inline tv_vec tv_vec_look_up(tv_vec table, tv_vec index) {
  const tv_words lanes = (tv_words)index % TV_VEC_WIDTH;
  return (tv_vec){table[lanes[0]], table[lanes[1]], table[lanes[2]], table[lanes[3]]};
}

static inline float tv_vec_sum(tv_vec x) {
  return (x[0] + x[2]) + (x[1] + x[3]);
}

static inline float tv_vec_max_lane(tv_vec x) {
  tv_vec two = tv_vec_max(x, (tv_vec){x[2], x[3], x[0], x[1]});
  return two[0] > two[1] ? two[0] : two[1];
}

static inline void tv_vec_transpose(tv_vec rows[TV_VEC_WIDTH]) {
  tv_vec old[4] = {rows[0], rows[1], rows[2], rows[3]};
  TV_UNROLL
  for (int i = 0; i < 4; i++) {
    rows[i] = (tv_vec){old[0][i], old[1][i], old[2][i], old[3][i]};
  }
}

TV_INLINE tv_vec tv_vec_broadcast_run(const float *source, int count) {
  return count == 2 ? (tv_vec){source[0], source[1], source[0], source[1]} : tv_vec_load(source);
}

static inline tv_vec tv_vec_add_neighbours(tv_vec a, tv_vec b) {
  return (tv_vec){a[0], a[2], b[0], b[2]} + (tv_vec){a[1], a[3], b[1], b[3]};
}

static inline tv_words tv_words_load_uint8(const uint8_t *source) {
  return (tv_words){source[0], source[1], source[2], source[3]};
}

static inline tv_words tv_words_add_product(tv_words sums, tv_words bytes, tv_words weights) {
  return sums + bytes * weights;
}
