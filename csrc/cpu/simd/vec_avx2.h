// Vectors for AVX2 with FMA and F16C. The contract is in vec.h.
#pragma once

#include <immintrin.h>
#include <stdbool.h>
#include <stdint.h>

#include "cpu/simd/compiler.h"

#define TV_VEC_WIDTH 8
#define TV_VEC_REGISTERS 16

typedef __m256 tv_vec;
typedef __m256d tv_doubles;
typedef __m256 tv_mask;
typedef uint32_t tv_words __attribute__((vector_size(32)));

static inline tv_vec tv_vec_zero(void) {
  return _mm256_setzero_ps();
}

static inline tv_vec tv_vec_broadcast(float x) {
  return _mm256_set1_ps(x);
}

static inline float tv_vec_first(tv_vec x) {
  return _mm256_cvtss_f32(x);
}

static inline tv_vec tv_vec_load(const float *source) {
  return _mm256_loadu_ps(source);
}

static inline void tv_vec_store(float *target, tv_vec x) {
  _mm256_storeu_ps(target, x);
}

static inline tv_vec tv_vec_keep(tv_vec x) {
  __asm__("" : "+x"(x));
  return x;
}

static inline tv_vec tv_vec_load_partial(const float *source, int count) {
  static const int32_t ramp[16] = {-1, -1, -1, -1, -1, -1, -1, -1};
  return _mm256_maskload_ps(source, _mm256_loadu_si256((const __m256i *)(ramp + 8 - count)));
}

// In pieces, because a masked store is microcoded on AMD's AVX2 cores.
static inline void tv_vec_store_partial(float *target, tv_vec x, int count) {
  if (count == 8) {
    _mm256_storeu_ps(target, x);
    return;
  }
  __m128 rest = _mm256_castps256_ps128(x);
  if (count & 4) {
    _mm_storeu_ps(target, rest);
    rest = _mm256_extractf128_ps(x, 1);
    target += 4;
  }
  if (count & 2) {
    _mm_storel_epi64((__m128i *)target, _mm_castps_si128(rest));
    rest = _mm_movehl_ps(rest, rest);
    target += 2;
  }
  if (count & 1) {
    _mm_store_ss(target, rest);
  }
}

static inline tv_vec tv_vec_load_float16(const uint16_t *source) {
  return _mm256_cvtph_ps(_mm_loadu_si128((const __m128i *)source));
}

static inline tv_vec tv_vec_load_bfloat16(const uint16_t *source) {
  __m256i wide = _mm256_cvtepu16_epi32(_mm_loadu_si128((const __m128i *)source));
  return _mm256_castsi256_ps(_mm256_slli_epi32(wide, 16));
}

static inline tv_vec tv_vec_load_int8(const int8_t *source) {
  return _mm256_cvtepi32_ps(_mm256_cvtepi8_epi32(_mm_loadl_epi64((const __m128i *)source)));
}

TV_INLINE tv_vec tv_vec_load_field(const uint32_t *source, int shift, uint32_t mask) {
  __m256i shifted = _mm256_srli_epi32(_mm256_loadu_si256((const __m256i *)source), shift);
  return _mm256_cvtepi32_ps(_mm256_and_si256(shifted, _mm256_set1_epi32((int)mask)));
}

static inline tv_vec tv_vec_load_uint8(const uint8_t *source) {
  return _mm256_cvtepi32_ps(_mm256_cvtepu8_epi32(_mm_loadl_epi64((const __m128i *)source)));
}

static inline tv_vec tv_vec_load_int32(const int32_t *source) {
  return _mm256_cvtepi32_ps(_mm256_loadu_si256((const __m256i *)source));
}

static inline void tv_vec_store_bytes(uint8_t *target, tv_vec x, int32_t offset) {
  __m256i whole = _mm256_add_epi32(_mm256_cvtps_epi32(x), _mm256_set1_epi32(offset));
  __m256i fours = _mm256_shuffle_epi8(whole, _mm256_set1_epi32(0x0C080400));
  _mm_storel_epi64((__m128i *)target,
                   _mm_unpacklo_epi32(_mm256_castsi256_si128(fours), _mm256_extracti128_si256(fours, 1)));
}

#define TV_VEC_PACKS_BYTES 1

TV_INLINE void tv_vec_store_byte_run(uint8_t *target, const tv_vec *x, int count, int32_t offset) {
  if (count == 1) {
    tv_vec_store_bytes(target, x[0], offset);
    return;
  }
  __m256i halves[2];
  TV_UNROLL
  for (int i = 0; i < count; i += 2) {
    const __m256i words = _mm256_packs_epi32(_mm256_cvtps_epi32(x[i]), _mm256_cvtps_epi32(x[i + 1]));
    halves[i / 2] = _mm256_and_si256(words, _mm256_set1_epi16(UINT8_MAX));
  }
  const __m256i bytes =
      _mm256_add_epi8(_mm256_packus_epi16(halves[0], halves[count / 4]), _mm256_set1_epi8((char)offset));
  const __m256i ordered = _mm256_permutevar8x32_epi32(bytes, _mm256_setr_epi32(0, 4, 1, 5, 2, 6, 3, 7));
  if (count == 2) {
    _mm_storeu_si128((__m128i *)target, _mm256_castsi256_si128(ordered));
  } else {
    _mm256_storeu_si256((__m256i *)target, ordered);
  }
}

static inline void tv_vec_store_float16(uint16_t *target, tv_vec x) {
  _mm_storeu_si128((__m128i *)target, _mm256_cvtps_ph(x, _MM_FROUND_TO_NEAREST_INT));
}

static inline void tv_vec_store_bfloat16(uint16_t *target, tv_vec x) {
  __m256i bits = _mm256_castps_si256(x);
  __m256i odd = _mm256_and_si256(_mm256_srli_epi32(bits, 16), _mm256_set1_epi32(1));
  __m256i rounded = _mm256_add_epi32(bits, _mm256_add_epi32(odd, _mm256_set1_epi32(0x7FFF)));
  __m256i quiet = _mm256_or_si256(bits, _mm256_set1_epi32(0x400000));
  __m256i is_nan = _mm256_castps_si256(_mm256_cmp_ps(x, x, _CMP_UNORD_Q));
  __m256i high = _mm256_srli_epi32(_mm256_blendv_epi8(rounded, quiet, is_nan), 16);
  _mm_storeu_si128((__m128i *)target,
                   _mm_packus_epi32(_mm256_castsi256_si128(high), _mm256_extracti128_si256(high, 1)));
}

static inline tv_vec tv_vec_add(tv_vec a, tv_vec b) {
  return _mm256_add_ps(a, b);
}

static inline tv_vec tv_vec_sub(tv_vec a, tv_vec b) {
  return _mm256_sub_ps(a, b);
}

static inline tv_vec tv_vec_mul(tv_vec a, tv_vec b) {
  return _mm256_mul_ps(a, b);
}

static inline tv_vec tv_vec_div(tv_vec a, tv_vec b) {
  return _mm256_div_ps(a, b);
}

static inline tv_vec tv_vec_fma(tv_vec a, tv_vec b, tv_vec c) {
  return _mm256_fmadd_ps(a, b, c);
}

static inline tv_doubles tv_doubles_fma(tv_doubles a, tv_doubles b, tv_doubles c) {
  return _mm256_fmadd_pd(a, b, c);
}

static inline tv_mask tv_vec_less(tv_vec a, tv_vec b) {
  return _mm256_cmp_ps(a, b, _CMP_LT_OQ);
}

static inline tv_mask tv_vec_less_equal(tv_vec a, tv_vec b) {
  return _mm256_cmp_ps(a, b, _CMP_LE_OQ);
}

static inline tv_mask tv_vec_equal(tv_vec a, tv_vec b) {
  return _mm256_cmp_ps(a, b, _CMP_EQ_OQ);
}

static inline tv_vec tv_vec_select(tv_mask mask, tv_vec a, tv_vec b) {
  return _mm256_blendv_ps(b, a, mask);
}

static inline bool tv_vec_any(tv_mask mask) {
  return _mm256_movemask_ps(mask) != 0;
}

static inline tv_vec tv_vec_min(tv_vec a, tv_vec b) {
  return _mm256_min_ps(a, b);
}

static inline tv_vec tv_vec_max(tv_vec a, tv_vec b) {
  return _mm256_max_ps(a, b);
}

static inline tv_vec tv_vec_sqrt(tv_vec x) {
  return _mm256_sqrt_ps(x);
}

static inline tv_vec tv_vec_abs(tv_vec x) {
  return _mm256_andnot_ps(_mm256_set1_ps(-0.0F), x);
}

static inline tv_vec tv_vec_neg(tv_vec x) {
  return _mm256_xor_ps(_mm256_set1_ps(-0.0F), x);
}

static inline tv_vec tv_vec_copysign(tv_vec magnitude, tv_vec sign) {
  return _mm256_or_ps(tv_vec_abs(magnitude), _mm256_and_ps(_mm256_set1_ps(-0.0F), sign));
}

static inline tv_vec tv_vec_round(tv_vec x) {
  return _mm256_round_ps(x, _MM_FROUND_TO_NEAREST_INT | _MM_FROUND_NO_EXC);
}

static inline tv_vec tv_vec_floor(tv_vec x) {
  return _mm256_round_ps(x, _MM_FROUND_TO_NEG_INF | _MM_FROUND_NO_EXC);
}

static inline tv_vec tv_vec_ceil(tv_vec x) {
  return _mm256_round_ps(x, _MM_FROUND_TO_POS_INF | _MM_FROUND_NO_EXC);
}

static inline tv_vec tv_vec_shift_to_exponent(tv_vec x) {
  return _mm256_castsi256_ps(_mm256_slli_epi32(_mm256_castps_si256(x), 23));
}

static inline tv_vec tv_vec_look_up(tv_vec table, tv_vec index) {
  return _mm256_permutevar8x32_ps(table, _mm256_castps_si256(index));
}

static inline float tv_vec_sum(tv_vec x) {
  __m128 four = _mm_add_ps(_mm256_castps256_ps128(x), _mm256_extractf128_ps(x, 1));
  __m128 two = _mm_add_ps(four, _mm_movehl_ps(four, four));
  return _mm_cvtss_f32(_mm_add_ss(two, _mm_movehdup_ps(two)));
}

static inline float tv_vec_max_lane(tv_vec x) {
  __m128 four = _mm_max_ps(_mm256_castps256_ps128(x), _mm256_extractf128_ps(x, 1));
  __m128 two = _mm_max_ps(four, _mm_movehl_ps(four, four));
  return _mm_cvtss_f32(_mm_max_ss(two, _mm_movehdup_ps(two)));
}

static inline void tv_vec_transpose(tv_vec rows[TV_VEC_WIDTH]) {
  tv_vec pairs[TV_VEC_WIDTH];
  TV_UNROLL
  for (int i = 0; i < TV_VEC_WIDTH; i += 2) {
    pairs[i] = _mm256_unpacklo_ps(rows[i], rows[i + 1]);
    pairs[i + 1] = _mm256_unpackhi_ps(rows[i], rows[i + 1]);
  }
  tv_vec quads[TV_VEC_WIDTH];
  TV_UNROLL
  for (int i = 0; i < TV_VEC_WIDTH; i += 4) {
    quads[i] = _mm256_shuffle_ps(pairs[i], pairs[i + 2], 0x44);
    quads[i + 1] = _mm256_shuffle_ps(pairs[i], pairs[i + 2], 0xEE);
    quads[i + 2] = _mm256_shuffle_ps(pairs[i + 1], pairs[i + 3], 0x44);
    quads[i + 3] = _mm256_shuffle_ps(pairs[i + 1], pairs[i + 3], 0xEE);
  }
  TV_UNROLL
  for (int i = 0; i < 4; i++) {
    rows[i] = _mm256_permute2f128_ps(quads[i], quads[i + 4], 0x20);
    rows[i + 4] = _mm256_permute2f128_ps(quads[i], quads[i + 4], 0x31);
  }
}

TV_INLINE tv_vec tv_vec_broadcast_run(const float *source, int count) {
  if (count == 2) {
    double pair;
    __builtin_memcpy(&pair, source, sizeof pair);
    return _mm256_castpd_ps(_mm256_set1_pd(pair));
  }
  return count == 4 ? _mm256_broadcast_ps((const __m128 *)source) : _mm256_loadu_ps(source);
}

static inline tv_vec tv_vec_add_neighbours(tv_vec a, tv_vec b) {
  const tv_vec by_halves = _mm256_add_ps(_mm256_shuffle_ps(a, b, 0x88), _mm256_shuffle_ps(a, b, 0xDD));
  return _mm256_castpd_ps(_mm256_permute4x64_pd(_mm256_castps_pd(by_halves), 0xD8));
}

static inline tv_words tv_words_load_uint8(const uint8_t *source) {
  return (tv_words)_mm256_cvtepu8_epi32(_mm_loadl_epi64((const __m128i *)source));
}

static inline tv_words tv_words_add_product(tv_words sums, tv_words bytes, tv_words weights) {
  return sums + (tv_words)_mm256_madd_epi16((__m256i)bytes, (__m256i)weights);
}
