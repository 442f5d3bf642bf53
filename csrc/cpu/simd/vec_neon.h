// Vectors for 64-bit Arm's NEON. The contract is in vec.h.
#pragma once

#include <arm_neon.h>
#include <stdbool.h>
#include <stdint.h>
#include <string.h>

#include "cpu/simd/compiler.h"

#define TV_VEC_WIDTH 4
#define TV_VEC_REGISTERS 32

typedef float32x4_t tv_vec;
typedef double tv_doubles __attribute__((vector_size(16)));
typedef uint32x4_t tv_mask;
typedef uint32_t tv_words __attribute__((vector_size(16)));

static inline tv_vec tv_vec_zero(void) {
  return vdupq_n_f32(0);
}

static inline tv_vec tv_vec_broadcast(float x) {
  return vdupq_n_f32(x);
}

static inline float tv_vec_first(tv_vec x) {
  return vgetq_lane_f32(x, 0);
}

static inline tv_vec tv_vec_load(const float *source) {
  return vld1q_f32(source);
}

static inline void tv_vec_store(float *target, tv_vec x) {
  vst1q_f32(target, x);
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
  return vcvt_f32_f16(vreinterpret_f16_u16(vld1_u16(source)));
}

static inline tv_vec tv_vec_load_bfloat16(const uint16_t *source) {
  return vreinterpretq_f32_u32(vshll_n_u16(vld1_u16(source), 16));
}

static inline tv_vec tv_vec_load_int8(const int8_t *source) {
  uint32_t four;
  memcpy(&four, source, sizeof four);
  return vcvtq_f32_s32(vmovl_s16(vget_low_s16(vmovl_s8(vcreate_s8(four)))));
}

TV_INLINE tv_vec tv_vec_load_field(const uint32_t *source, int shift, uint32_t mask) {
  return vcvtq_f32_u32(vandq_u32(vshlq_u32(vld1q_u32(source), vdupq_n_s32(-shift)), vdupq_n_u32(mask)));
}

static inline tv_vec tv_vec_load_uint8(const uint8_t *source) {
  uint32_t four;
  memcpy(&four, source, sizeof four);
  return vcvtq_f32_u32(vmovl_u16(vget_low_u16(vmovl_u8(vcreate_u8(four)))));
}

static inline tv_vec tv_vec_load_int32(const int32_t *source) {
  return vcvtq_f32_s32(vld1q_s32(source));
}

static inline void tv_vec_store_bytes(uint8_t *target, tv_vec x, int32_t offset) {
  uint16x4_t halves = vmovn_u32(vreinterpretq_u32_s32(vaddq_s32(vcvtnq_s32_f32(x), vdupq_n_s32(offset))));
  uint32_t four = vget_lane_u32(vreinterpret_u32_u8(vmovn_u16(vcombine_u16(halves, halves))), 0);
  memcpy(target, &four, sizeof four);
}

static inline void tv_vec_store_float16(uint16_t *target, tv_vec x) {
  vst1_u16(target, vreinterpret_u16_f16(vcvt_f16_f32(x)));
}

static inline void tv_vec_store_bfloat16(uint16_t *target, tv_vec x) {
  uint32x4_t bits = vreinterpretq_u32_f32(x);
  uint32x4_t odd = vandq_u32(vshrq_n_u32(bits, 16), vdupq_n_u32(1));
  uint32x4_t rounded = vaddq_u32(bits, vaddq_u32(odd, vdupq_n_u32(0x7FFF)));
  uint32x4_t quiet = vorrq_u32(bits, vdupq_n_u32(0x400000));
  vst1_u16(target, vshrn_n_u32(vbslq_u32(vceqq_f32(x, x), rounded, quiet), 16));
}

static inline tv_vec tv_vec_add(tv_vec a, tv_vec b) {
  return vaddq_f32(a, b);
}

static inline tv_vec tv_vec_sub(tv_vec a, tv_vec b) {
  return vsubq_f32(a, b);
}

static inline tv_vec tv_vec_mul(tv_vec a, tv_vec b) {
  return vmulq_f32(a, b);
}

static inline tv_vec tv_vec_div(tv_vec a, tv_vec b) {
  return vdivq_f32(a, b);
}

static inline tv_vec tv_vec_fma(tv_vec a, tv_vec b, tv_vec c) {
  return vfmaq_f32(c, a, b);
}

static inline tv_doubles tv_doubles_fma(tv_doubles a, tv_doubles b, tv_doubles c) {
  return (tv_doubles)vfmaq_f64((float64x2_t)c, (float64x2_t)a, (float64x2_t)b);
}

static inline tv_mask tv_vec_less(tv_vec a, tv_vec b) {
  return vcltq_f32(a, b);
}

static inline tv_mask tv_vec_less_equal(tv_vec a, tv_vec b) {
  return vcleq_f32(a, b);
}

static inline tv_mask tv_vec_equal(tv_vec a, tv_vec b) {
  return vceqq_f32(a, b);
}

static inline tv_vec tv_vec_select(tv_mask mask, tv_vec a, tv_vec b) {
  return vbslq_f32(mask, a, b);
}

static inline bool tv_vec_any(tv_mask mask) {
  return vmaxvq_u32(mask) != 0;
}

static inline tv_vec tv_vec_min(tv_vec a, tv_vec b) {
  return vminq_f32(a, b);
}

static inline tv_vec tv_vec_max(tv_vec a, tv_vec b) {
  return vmaxq_f32(a, b);
}

static inline tv_vec tv_vec_sqrt(tv_vec x) {
  return vsqrtq_f32(x);
}

static inline tv_vec tv_vec_abs(tv_vec x) {
  return vabsq_f32(x);
}

static inline tv_vec tv_vec_neg(tv_vec x) {
  return vnegq_f32(x);
}

static inline tv_vec tv_vec_copysign(tv_vec magnitude, tv_vec sign) {
  return vbslq_f32(vdupq_n_u32(0x80000000U), sign, magnitude);
}

static inline tv_vec tv_vec_round(tv_vec x) {
  return vrndnq_f32(x);
}

static inline tv_vec tv_vec_floor(tv_vec x) {
  return vrndmq_f32(x);
}

static inline tv_vec tv_vec_ceil(tv_vec x) {
  return vrndpq_f32(x);
}

static inline tv_vec tv_vec_shift_to_exponent(tv_vec x) {
  return vreinterpretq_f32_u32(vshlq_n_u32(vreinterpretq_u32_f32(x), 23));
}

static inline tv_vec tv_vec_look_up(tv_vec table, tv_vec index) {
  const uint32x4_t lanes = vandq_u32(vreinterpretq_u32_f32(index), vdupq_n_u32(TV_VEC_WIDTH - 1));
  const uint32x4_t bytes = vmlaq_n_u32(vdupq_n_u32(0x03020100), lanes, 0x04040404);
  return vreinterpretq_f32_u8(vqtbl1q_u8(vreinterpretq_u8_f32(table), vreinterpretq_u8_u32(bytes)));
}

static inline float tv_vec_sum(tv_vec x) {
  return vaddvq_f32(x);
}

static inline float tv_vec_max_lane(tv_vec x) {
  return vmaxvq_f32(x);
}

static inline void tv_vec_transpose(tv_vec rows[TV_VEC_WIDTH]) {
  float32x4x2_t even = vzipq_f32(rows[0], rows[2]);
  float32x4x2_t odd = vzipq_f32(rows[1], rows[3]);
  rows[0] = vzip1q_f32(even.val[0], odd.val[0]);
  rows[1] = vzip2q_f32(even.val[0], odd.val[0]);
  rows[2] = vzip1q_f32(even.val[1], odd.val[1]);
  rows[3] = vzip2q_f32(even.val[1], odd.val[1]);
}

TV_INLINE tv_vec tv_vec_broadcast_run(const float *source, int count) {
  return count == 2 ? vcombine_f32(vld1_f32(source), vld1_f32(source)) : vld1q_f32(source);
}

static inline tv_vec tv_vec_add_neighbours(tv_vec a, tv_vec b) {
  return vpaddq_f32(a, b);
}

static inline tv_words tv_words_load_uint8(const uint8_t *source) {
  uint32_t four = 0;
  memcpy(&four, source, sizeof four);
  return (tv_words)vmovl_u16(vget_low_u16(vmovl_u8(vcreate_u8(four))));
}

static inline tv_words tv_words_add_product(tv_words sums, tv_words bytes, tv_words weights) {
  return sums + bytes * weights;
}
