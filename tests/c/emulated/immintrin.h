// The AVX-512 intrinsics that the engine uses, lane by lane from their definitions, so that the AVX-512 table
// and the AVX-VNNI kernel can be tested on a processor with only AVX2. `make test-avx512-emulated` puts this
// folder first on the include path.
#pragma once
#pragma GCC system_header

#include_next <immintrin.h>
#include <math.h>
#include <stdbool.h>
#include <stdint.h>

typedef union emulated_vector {
  float f[16];
  uint32_t u[16];
} emulated_vector;

typedef union emulated_pair {
  double both;
  float each[2];
} emulated_pair;

typedef union emulated_half {
  __m256i whole;
  __m128i low;
  uint16_t u16[16];
  int8_t i8[32];
} emulated_half;

#define __m512 emulated_vector
#define __m512i emulated_vector

// Defines a function that gives each lane `i` of its result the value of an expression. Inlining these into
// an unrolled microkernel would take minutes to compile.
// clang-format off
#define LANES(name, parameters, member, ...) \
  __attribute__((noinline, unused)) static emulated_vector emulated_##name parameters { \
    emulated_vector out; \
    for (int i = 0; i < 16; i++) { \
      out.member[i] = (__VA_ARGS__); \
    } \
    return out; \
  }

LANES(add_ps, (__m512 a, __m512 b), f, a.f[i] + b.f[i])
LANES(sub_ps, (__m512 a, __m512 b), f, a.f[i] - b.f[i])
LANES(mul_ps, (__m512 a, __m512 b), f, a.f[i] * b.f[i])
LANES(div_ps, (__m512 a, __m512 b), f, a.f[i] / b.f[i])
LANES(min_ps, (__m512 a, __m512 b), f, a.f[i] < b.f[i] ? a.f[i] : b.f[i])
LANES(max_ps, (__m512 a, __m512 b), f, a.f[i] > b.f[i] ? a.f[i] : b.f[i])
LANES(fmadd_ps, (__m512 a, __m512 b, __m512 c), f, fmaf(a.f[i], b.f[i], c.f[i]))
LANES(sqrt_ps, (__m512 a), f, sqrtf(a.f[i]))
LANES(roundscale_ps, (__m512 a, int mode), f, (mode & 3) == 0 ? rintf(a.f[i]) : (mode & 3) == 1 ? floorf(a.f[i]) : ceilf(a.f[i]))
LANES(and_ps, (__m512 a, __m512 b), u, a.u[i] & b.u[i])
LANES(andnot_ps, (__m512 a, __m512 b), u, ~a.u[i] & b.u[i])
LANES(or_ps, (__m512 a, __m512 b), u, a.u[i] | b.u[i])
LANES(xor_ps, (__m512 a, __m512 b), u, a.u[i] ^ b.u[i])
LANES(add_epi32, (__m512 a, __m512 b), u, a.u[i] + b.u[i])
LANES(slli_epi32, (__m512 a, int n), u, a.u[i] << n)
LANES(srli_epi32, (__m512 a, int n), u, a.u[i] >> n)
LANES(set1_ps, (float x), f, x)
LANES(repeat, (const void *p, int count), f, ((const float *)p)[i % count])
LANES(permutex2var_ps, (__m512 a, __m512i index, __m512 b), u, (index.u[i] & 16 ? b : a).u[index.u[i] & 15])
LANES(set_epi32, (const int *reversed), u, (uint32_t)reversed[15 - i])
LANES(set1_epi32, (int x), u, (uint32_t)x)
LANES(loadu_ps, (const float *p), f, p[i])
LANES(maskz_loadu_ps, (__mmask16 k, const float *p), f, k >> i & 1 ? p[i] : 0)
LANES(mask_blend_ps, (__mmask16 k, __m512 a, __m512 b), u, k >> i & 1 ? b.u[i] : a.u[i])
LANES(cvtepi32_ps, (__m512 a), f, (float)(int32_t)a.u[i])
LANES(cvtepi8_epi32, (__m128i a), u, (uint32_t)(emulated_half){.low = a}.i8[i])
LANES(cvtepu8_epi32, (__m128i a), u, (uint8_t)(emulated_half){.low = a}.i8[i])
LANES(cvtps_epi32, (__m512 a), u, (uint32_t)lrintf(a.f[i]))
LANES(loadu_epi32, (const int32_t *p), u, (uint32_t)p[i])
LANES(cvtepu16_epi32, (__m256i a), u, (emulated_half){a}.u16[i])
LANES(cvtph_ps, (__m256i a), f, _cvtsh_ss((emulated_half){a}.u16[i]))
LANES(unpacklo_ps, (__m512 a, __m512 b), u, (i % 2 ? b : a).u[i / 4 * 4 + i % 4 / 2])
LANES(unpackhi_ps, (__m512 a, __m512 b), u, (i % 2 ? b : a).u[i / 4 * 4 + i % 4 / 2 + 2])
LANES(shuffle_ps, (__m512 a, __m512 b, int order), u, (i % 4 < 2 ? a : b).u[i / 4 * 4 + (order >> i % 4 * 2 & 3)])
LANES(shuffle_f32x4, (__m512 a, __m512 b, int order), u, (i < 8 ? a : b).u[(order >> i / 4 * 2 & 3) * 4 + i % 4])
// clang-format on

__attribute__((noinline, unused)) static void emulated_mask_storeu_ps(float *p, __mmask16 k, __m512 a) {
  for (int i = 0; i < 16; i++) {
    if (k >> i & 1) {
      p[i] = a.f[i];
    }
  }
}

__attribute__((noinline, unused)) static __mmask16 emulated_cmp_ps_mask(__m512 a, __m512 b, int predicate) {
  unsigned mask = 0;
  for (int i = 0; i < 16; i++) {
    const bool holds[] = {[_CMP_EQ_OQ] = a.f[i] == b.f[i],
                          [_CMP_LT_OQ] = a.f[i] < b.f[i],
                          [_CMP_LE_OQ] = a.f[i] <= b.f[i],
                          [_CMP_UNORD_Q] = isunordered(a.f[i], b.f[i])};
    mask |= (unsigned)holds[predicate] << i;
  }
  return (__mmask16)mask;
}

static inline __m128i emulated_low_bytes(__m512 a) {
  emulated_half out = {0};
  for (int i = 0; i < 16; i++) {
    out.i8[i] = (int8_t)a.u[i];
  }
  return out.low;
}

static inline __m256i emulated_narrow(__m512 a, bool to_float16) {
  emulated_half out;
  for (int i = 0; i < 16; i++) {
    out.u16[i] = to_float16 ? _cvtss_sh(a.f[i], _MM_FROUND_TO_NEAREST_INT) : (uint16_t)a.u[i];
  }
  return out.whole;
}

static inline __m256 emulated_low_half(__m512 a) {
  return _mm256_loadu_ps(a.f);
}

static inline __m512 emulated_reduce_ps(__m512 a, int mode) {
  const __m512 whole = emulated_roundscale_ps(a, mode);
  for (int i = 0; i < 16; i++) {
    a.f[i] = isinf(a.f[i]) ? 0 : a.f[i] - whole.f[i];
  }
  return a;
}

static inline __m512 emulated_scalef_ps(__m512 a, __m512 b) {
  for (int i = 0; i < 16; i++) {
    a.f[i] = (float)(a.f[i] * exp2(floor(b.f[i])));
  }
  return a;
}

static inline float emulated_reduce(__m512 a, __m512 (*combine)(__m512, __m512)) {
  for (int half = 8; half > 0; half /= 2) {
    __m512 upper = a;
    for (int i = 0; i < half; i++) {
      upper.f[i] = a.f[i + half];
    }
    a = combine(upper, a);
  }
  return a.f[0];
}

#define _mm512_add_epi32 emulated_add_epi32
#define _mm512_add_ps emulated_add_ps
#define _mm512_and_ps emulated_and_ps
#define _mm512_and_si512 emulated_and_ps
#define _mm512_andnot_ps emulated_andnot_ps
#define _mm512_broadcast_f32x4(a) emulated_repeat((__m128[]){a}, 4)
#define _mm512_broadcast_f32x8(a) emulated_repeat((__m256[]){a}, 8)
#define _mm512_castpd_ps(a) (a)
#define _mm512_castps512_ps256 emulated_low_half
#define _mm512_castps_si512(a) (a)
#define _mm512_castsi512_ps(a) (a)
#define _mm512_cmp_ps_mask emulated_cmp_ps_mask
#define _mm512_cvtepi32_epi16(a) emulated_narrow(a, false)
#define _mm512_cvtepi32_epi8 emulated_low_bytes
#define _mm512_cvtepu8_epi32 emulated_cvtepu8_epi32
#define _mm512_cvtps_epi32 emulated_cvtps_epi32
#define _mm512_loadu_epi32 emulated_loadu_epi32
#define _mm512_cvtepi32_ps emulated_cvtepi32_ps
#define _mm512_cvtepi8_epi32 emulated_cvtepi8_epi32
#define _mm512_cvtepu16_epi32 emulated_cvtepu16_epi32
#define _mm512_cvtph_ps emulated_cvtph_ps
#define _mm512_cvtps_ph(a, mode) emulated_narrow(a, true)
#define _mm512_cvtss_f32(a) ((a).f[0])
#define _mm512_div_ps emulated_div_ps
#define _mm512_fmadd_ps emulated_fmadd_ps
#define _mm512_fmadd_pd(a, b, c) ((a) * (b) + (c))
#define _mm512_loadu_ps emulated_loadu_ps
#define _mm512_mask_blend_epi32 emulated_mask_blend_ps
#define _mm512_mask_blend_ps emulated_mask_blend_ps
#define _mm512_mask_storeu_ps emulated_mask_storeu_ps
#define _mm512_maskz_loadu_ps emulated_maskz_loadu_ps
#define _mm512_max_ps emulated_max_ps
#define _mm512_min_ps emulated_min_ps
#define _mm512_mul_ps emulated_mul_ps
#define _mm512_or_ps emulated_or_ps
#define _mm512_or_si512 emulated_or_ps
#define _mm512_permutex2var_ps emulated_permutex2var_ps
#define _mm512_permutexvar_ps(index, table) emulated_permutex2var_ps(table, index, table)
#define _mm512_reduce_add_ps(a) emulated_reduce(a, emulated_add_ps)
#define _mm512_reduce_max_ps(a) emulated_reduce(a, emulated_max_ps)
#undef _mm512_reduce_ps
#define _mm512_reduce_ps emulated_reduce_ps
#define _mm512_roundscale_ps emulated_roundscale_ps
#define _mm512_scalef_ps emulated_scalef_ps
#define _mm512_set1_epi32 emulated_set1_epi32
#define _mm512_set1_pd(x) emulated_repeat((emulated_pair){.both = (x)}.each, 2)
#define _mm512_set_epi32(...) emulated_set_epi32((const int[]){__VA_ARGS__})
#define _mm512_set1_ps emulated_set1_ps
#define _mm512_setzero_ps() emulated_set1_ps(0)
#define _mm512_shuffle_f32x4 emulated_shuffle_f32x4
#define _mm512_shuffle_ps emulated_shuffle_ps
#define _mm512_slli_epi32 emulated_slli_epi32
#define _mm512_sqrt_ps emulated_sqrt_ps
#define _mm512_srli_epi32 emulated_srli_epi32
#define _mm512_storeu_ps(p, a) emulated_mask_storeu_ps(p, 0xFFFF, a)
#define _mm512_sub_ps emulated_sub_ps
#define _mm512_unpackhi_ps emulated_unpackhi_ps
#define _mm512_unpacklo_ps emulated_unpacklo_ps
#define _mm512_xor_ps emulated_xor_ps

#ifdef TV_AVX512_EMULATED
// The table has AVX-512 BF16 in assembly, so these stand in for its own functions. The instructions take
// subnormal numbers for zero, and give none.
static inline float emulated_flushed(float x) {
  return fabsf(x) < 0x1p-126F ? copysignf(0, x) : x;
}

static inline float emulated_add_product(uint32_t a, uint32_t b, float sum) {
  const emulated_vector factors = {.u = {a, b}};
  return emulated_flushed(
      fmaf(emulated_flushed(factors.f[0]), emulated_flushed(factors.f[1]), emulated_flushed(sum)));
}

// clang-format off
LANES(fma_pairs, (__m512 a, __m512 b, __m512 c), f, emulated_add_product(a.u[i] << 16, b.u[i] << 16,
      emulated_add_product(a.u[i] & 0xFFFF0000, b.u[i] & 0xFFFF0000, c.f[i])))
LANES(make_pairs, (__m512 low, __m512 high), u, (low.u[i] + 0x8000) >> 16 | ((high.u[i] + 0x8000) & 0xFFFF0000))
// clang-format on
#define tv_vec_fma_bfloat16_pairs emulated_fma_pairs
#define tv_vec_make_bfloat16_pairs emulated_make_pairs

static inline void tv_vec_store_bfloat16_natively(uint16_t *target, emulated_vector x) {
  for (int i = 0; i < 16; i++) {
    x.f[i] = isnan(x.f[i]) ? x.f[i] : emulated_flushed(x.f[i]);
    target[i] = (uint16_t)((isnan(x.f[i]) ? x.u[i] | 0x400000 : x.u[i] + 0x7FFF + (x.u[i] >> 16 & 1)) >> 16);
  }
}

// What vec_avx512.h and the kernels of bytes do to integers, on the compiler's own vectors.
typedef uint32_t emulated_words __attribute__((vector_size(64)));

static inline emulated_words tv_words_load_uint8(const uint8_t *source) {
  emulated_words out;
  for (int i = 0; i < 16; i++) {
    out[i] = source[i];
  }
  return out;
}

// vpmaddwd and an addition.
__attribute__((noinline, unused)) static emulated_words tv_words_add_product(emulated_words sums,
                                                                             emulated_words a,
                                                                             emulated_words b) {
  for (int i = 0; i < 16; i++) {
    sums[i] +=
        (uint32_t)((int16_t)a[i] * (int16_t)b[i]) + (uint32_t)((int16_t)(a[i] >> 16) * (int16_t)(b[i] >> 16));
  }
  return sums;
}
#endif

// vpdpbusd, on vectors of any size.
__attribute__((noinline, unused)) static void emulated_add_fours(uint32_t *sums, const uint8_t *a,
                                                                 const int8_t *b, int bytes) {
  for (int i = 0; i < bytes; i++) {
    sums[i / 4] += (uint32_t)(a[i] * b[i]);
  }
}

#define tv_words_add_fours(sums, a, b)                                                            \
  ({                                                                                              \
    __typeof__(sums) operands[] = {sums, a, b};                                                   \
    emulated_add_fours((uint32_t *)operands, (uint8_t *)(operands + 1), (int8_t *)(operands + 2), \
                       sizeof operands[0]);                                                       \
    operands[0];                                                                                  \
  })
#define int8_add tv_words_add_fours
#define int8_spread(four) ((int8_vec){0} + (four))
