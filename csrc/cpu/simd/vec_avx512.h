// Vectors for AVX-512 (F, BW, DQ and VL). The contract is in vec.h.
#pragma once

#include <immintrin.h>
#include <stdbool.h>
#include <stdint.h>

#include "cpu/simd/compiler.h"

#define TV_VEC_WIDTH 16
#define TV_VEC_REGISTERS 32

typedef __m512 tv_vec;
typedef __m512d tv_doubles;
typedef __mmask16 tv_mask;
typedef uint32_t tv_words __attribute__((vector_size(64)));

static inline tv_vec tv_vec_zero(void) {
  return _mm512_setzero_ps();
}

static inline tv_vec tv_vec_broadcast(float x) {
  return _mm512_set1_ps(x);
}

static inline float tv_vec_first(tv_vec x) {
  return _mm512_cvtss_f32(x);
}

static inline tv_vec tv_vec_load(const float *source) {
  return _mm512_loadu_ps(source);
}

static inline void tv_vec_store(float *target, tv_vec x) {
  _mm512_storeu_ps(target, x);
}

static inline tv_vec tv_vec_keep(tv_vec x) {
#ifndef TV_AVX512_EMULATED
  __asm__("" : "+v"(x));
#endif
  return x;
}

static inline tv_vec tv_vec_load_partial(const float *source, int count) {
  return _mm512_maskz_loadu_ps((tv_mask)((1U << count) - 1), source);
}

// A load must wait for a masked store that it overlaps, even in lanes that are not written: so must each row
// of a tensor that is changed in place. Half a vector is by far the commonest remainder.
static inline void tv_vec_store_partial(float *target, tv_vec x, int count) {
  if (count == TV_VEC_WIDTH / 2) {
    _mm256_storeu_ps(target, _mm512_castps512_ps256(x));
    return;
  }
  _mm512_mask_storeu_ps(target, (tv_mask)((1U << count) - 1), x);
}

static inline tv_vec tv_vec_load_float16(const uint16_t *source) {
  return _mm512_cvtph_ps(_mm256_loadu_si256((const __m256i *)source));
}

static inline tv_vec tv_vec_load_bfloat16(const uint16_t *source) {
  __m512i wide = _mm512_cvtepu16_epi32(_mm256_loadu_si256((const __m256i *)source));
  return _mm512_castsi512_ps(_mm512_slli_epi32(wide, 16));
}

static inline tv_vec tv_vec_load_int8(const int8_t *source) {
  return _mm512_cvtepi32_ps(_mm512_cvtepi8_epi32(_mm_loadu_si128((const __m128i *)source)));
}

TV_INLINE tv_vec tv_vec_load_field(const uint32_t *source, int shift, uint32_t mask) {
  __m512i shifted = _mm512_srli_epi32(_mm512_castps_si512(_mm512_loadu_ps((const float *)source)), shift);
  return _mm512_cvtepi32_ps(_mm512_and_si512(shifted, _mm512_set1_epi32((int)mask)));
}

static inline tv_vec tv_vec_load_uint8(const uint8_t *source) {
  return _mm512_cvtepi32_ps(_mm512_cvtepu8_epi32(_mm_loadu_si128((const __m128i *)source)));
}

static inline tv_vec tv_vec_load_int32(const int32_t *source) {
  return _mm512_cvtepi32_ps(_mm512_loadu_epi32(source));
}

static inline void tv_vec_store_bytes(uint8_t *target, tv_vec x, int32_t offset) {
  __m512i whole = _mm512_add_epi32(_mm512_cvtps_epi32(x), _mm512_set1_epi32(offset));
  _mm_storeu_si128((__m128i *)target, _mm512_cvtepi32_epi8(whole));
}

static inline void tv_vec_store_float16(uint16_t *target, tv_vec x) {
  _mm256_storeu_si256((__m256i *)target, _mm512_cvtps_ph(x, _MM_FROUND_TO_NEAREST_INT));
}

static inline void tv_vec_store_bfloat16(uint16_t *target, tv_vec x) {
  __m512i bits = _mm512_castps_si512(x);
  __m512i odd = _mm512_and_si512(_mm512_srli_epi32(bits, 16), _mm512_set1_epi32(1));
  __m512i rounded = _mm512_add_epi32(bits, _mm512_add_epi32(odd, _mm512_set1_epi32(0x7FFF)));
  __m512i quiet = _mm512_or_si512(bits, _mm512_set1_epi32(0x400000));
  __m512i chosen = _mm512_mask_blend_epi32(_mm512_cmp_ps_mask(x, x, _CMP_UNORD_Q), rounded, quiet);
  _mm256_storeu_si256((__m256i *)target, _mm512_cvtepi32_epi16(_mm512_srli_epi32(chosen, 16)));
}

static inline tv_vec tv_vec_add(tv_vec a, tv_vec b) {
  return _mm512_add_ps(a, b);
}

static inline tv_vec tv_vec_sub(tv_vec a, tv_vec b) {
  return _mm512_sub_ps(a, b);
}

static inline tv_vec tv_vec_mul(tv_vec a, tv_vec b) {
  return _mm512_mul_ps(a, b);
}

static inline tv_vec tv_vec_div(tv_vec a, tv_vec b) {
  return _mm512_div_ps(a, b);
}

static inline tv_vec tv_vec_fma(tv_vec a, tv_vec b, tv_vec c) {
  return _mm512_fmadd_ps(a, b, c);
}

static inline tv_doubles tv_doubles_fma(tv_doubles a, tv_doubles b, tv_doubles c) {
  return _mm512_fmadd_pd(a, b, c);
}

#define TV_VEC_BFLOAT16_PAIRS 1

#ifndef TV_AVX512_EMULATED
// In assembly, so that nothing else in the table comes to need AVX-512 BF16.
static inline tv_vec tv_vec_fma_bfloat16_pairs(tv_vec a, tv_vec b, tv_vec c) {
  __asm__("vdpbf16ps %2, %1, %0" : "+v"(c) : "v"(a), "v"(b));
  return c;
}

static inline tv_vec tv_vec_make_bfloat16_pairs(tv_vec low, tv_vec high) {
  const __m512i half = _mm512_set1_epi32(0x8000);
  const __m512i lows = _mm512_srli_epi32(_mm512_add_epi32(_mm512_castps_si512(low), half), 16);
  return _mm512_castsi512_ps(
      _mm512_mask_blend_epi16(0xAAAAAAAA, lows, _mm512_add_epi32(_mm512_castps_si512(high), half)));
}

static inline void tv_vec_store_bfloat16_natively(uint16_t *target, tv_vec x) {
  __m256i halves;
  __asm__("vcvtneps2bf16 %1, %0" : "=v"(halves) : "v"(x));
  _mm256_storeu_si256((__m256i *)target, halves);
}
#endif

static inline tv_mask tv_vec_less(tv_vec a, tv_vec b) {
  return _mm512_cmp_ps_mask(a, b, _CMP_LT_OQ);
}

static inline tv_mask tv_vec_less_equal(tv_vec a, tv_vec b) {
  return _mm512_cmp_ps_mask(a, b, _CMP_LE_OQ);
}

static inline tv_mask tv_vec_equal(tv_vec a, tv_vec b) {
  return _mm512_cmp_ps_mask(a, b, _CMP_EQ_OQ);
}

static inline tv_vec tv_vec_select(tv_mask mask, tv_vec a, tv_vec b) {
  return _mm512_mask_blend_ps(mask, b, a);
}

static inline bool tv_vec_any(tv_mask mask) {
  return mask != 0;
}

static inline tv_vec tv_vec_min(tv_vec a, tv_vec b) {
  return _mm512_min_ps(a, b);
}

static inline tv_vec tv_vec_max(tv_vec a, tv_vec b) {
  return _mm512_max_ps(a, b);
}

static inline tv_vec tv_vec_sqrt(tv_vec x) {
  return _mm512_sqrt_ps(x);
}

static inline tv_vec tv_vec_abs(tv_vec x) {
  return _mm512_andnot_ps(_mm512_set1_ps(-0.0F), x);
}

static inline tv_vec tv_vec_neg(tv_vec x) {
  return _mm512_xor_ps(_mm512_set1_ps(-0.0F), x);
}

static inline tv_vec tv_vec_copysign(tv_vec magnitude, tv_vec sign) {
  return _mm512_or_ps(tv_vec_abs(magnitude), _mm512_and_ps(_mm512_set1_ps(-0.0F), sign));
}

static inline tv_vec tv_vec_round(tv_vec x) {
  return _mm512_roundscale_ps(x, _MM_FROUND_TO_NEAREST_INT | _MM_FROUND_NO_EXC);
}

static inline tv_vec tv_vec_floor(tv_vec x) {
  return _mm512_roundscale_ps(x, _MM_FROUND_TO_NEG_INF | _MM_FROUND_NO_EXC);
}

static inline tv_vec tv_vec_ceil(tv_vec x) {
  return _mm512_roundscale_ps(x, _MM_FROUND_TO_POS_INF | _MM_FROUND_NO_EXC);
}

static inline tv_vec tv_vec_shift_to_exponent(tv_vec x) {
  return _mm512_castsi512_ps(_mm512_slli_epi32(_mm512_castps_si512(x), 23));
}

static inline tv_vec tv_vec_look_up(tv_vec table, tv_vec index) {
  return _mm512_permutexvar_ps(_mm512_castps_si512(index), table);
}

#define TV_VEC_EXTRAS 1

static inline tv_vec tv_vec_fraction(tv_vec x) {
  return _mm512_reduce_ps(x, _MM_FROUND_TO_NEG_INF | _MM_FROUND_NO_EXC);
}

static inline tv_vec tv_vec_remainder(tv_vec x) {
  return _mm512_reduce_ps(x, _MM_FROUND_TO_NEAREST_INT | _MM_FROUND_NO_EXC);
}

static inline tv_vec tv_vec_scale(tv_vec x, tv_vec exponent) {
  return _mm512_scalef_ps(x, exponent);
}

static inline float tv_vec_sum(tv_vec x) {
  return _mm512_reduce_add_ps(x);
}

static inline float tv_vec_max_lane(tv_vec x) {
  return _mm512_reduce_max_ps(x);
}

TV_INLINE void tv_vec_transpose(tv_vec rows[TV_VEC_WIDTH]) {
  tv_vec pairs[TV_VEC_WIDTH];
  TV_UNROLL
  for (int i = 0; i < TV_VEC_WIDTH; i += 2) {
    pairs[i] = _mm512_unpacklo_ps(rows[i], rows[i + 1]);
    pairs[i + 1] = _mm512_unpackhi_ps(rows[i], rows[i + 1]);
  }
  tv_vec quads[TV_VEC_WIDTH];
  TV_UNROLL
  for (int i = 0; i < TV_VEC_WIDTH; i += 4) {
    quads[i] = _mm512_shuffle_ps(pairs[i], pairs[i + 2], 0x44);
    quads[i + 1] = _mm512_shuffle_ps(pairs[i], pairs[i + 2], 0xEE);
    quads[i + 2] = _mm512_shuffle_ps(pairs[i + 1], pairs[i + 3], 0x44);
    quads[i + 3] = _mm512_shuffle_ps(pairs[i + 1], pairs[i + 3], 0xEE);
  }
  TV_UNROLL
  for (int i = 0; i < 4; i++) {
    tv_vec top_even = _mm512_shuffle_f32x4(quads[i], quads[i + 4], 0x88);
    tv_vec top_odd = _mm512_shuffle_f32x4(quads[i], quads[i + 4], 0xDD);
    tv_vec bottom_even = _mm512_shuffle_f32x4(quads[i + 8], quads[i + 12], 0x88);
    tv_vec bottom_odd = _mm512_shuffle_f32x4(quads[i + 8], quads[i + 12], 0xDD);
    rows[i] = _mm512_shuffle_f32x4(top_even, bottom_even, 0x88);
    rows[i + 4] = _mm512_shuffle_f32x4(top_odd, bottom_odd, 0x88);
    rows[i + 8] = _mm512_shuffle_f32x4(top_even, bottom_even, 0xDD);
    rows[i + 12] = _mm512_shuffle_f32x4(top_odd, bottom_odd, 0xDD);
  }
}

TV_INLINE tv_vec tv_vec_broadcast_run(const float *source, int count) {
  if (count == 2) {
    double pair;
    __builtin_memcpy(&pair, source, sizeof pair);
    return _mm512_castpd_ps(_mm512_set1_pd(pair));
  }
  return count == 4 ? _mm512_broadcast_f32x4(_mm_loadu_ps(source))
                    : _mm512_broadcast_f32x8(_mm256_loadu_ps(source));
}

static inline tv_vec tv_vec_add_neighbours(tv_vec a, tv_vec b) {
  const __m512i even = _mm512_set_epi32(30, 28, 26, 24, 22, 20, 18, 16, 14, 12, 10, 8, 6, 4, 2, 0);
  const __m512i odd = _mm512_add_epi32(even, _mm512_set1_epi32(1));
  return _mm512_add_ps(_mm512_permutex2var_ps(a, even, b), _mm512_permutex2var_ps(a, odd, b));
}

#ifndef TV_AVX512_EMULATED
static inline tv_words tv_words_load_uint8(const uint8_t *source) {
  return (tv_words)_mm512_cvtepu8_epi32(_mm_loadu_si128((const __m128i *)source));
}

static inline tv_words tv_words_add_product(tv_words sums, tv_words bytes, tv_words weights) {
  return sums + (tv_words)_mm512_madd_epi16((__m512i)bytes, (__m512i)weights);
}
#endif
