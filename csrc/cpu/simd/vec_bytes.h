// A tv_words as the bytes that it holds: four for each lane, and so as many as four vectors have lanes.
// Counts of `vectors`, of `lanes` and `first` are constants. Where there is a `count` of bytes, it reaches
// into the last of those vectors, and no others are touched.
//
//   tv_vec_from_words(x)                 signed lanes as floats
//   tv_vec_load_bytes_up_to(p, count)    as load_uint8, with zeros for what is missing
//   tv_vec_pack_bytes(x, low, offset)    of four vectors: the low byte of round(max(x, low)) + offset, where
//                                        x is at most low + 255
//
// And with tv_words_ before their names:
//
//   load_bytes(p, vectors, count)               into the first places; the others hold anything
//   store_bytes(p, x, first, vectors, count)    those that stand for the vectors from `first` on
//   interleave(rows, out)                       lane i of four vectors gets byte i of each of four rows
//   largest_bytes(a, b)                         unsigned
//   repeat(p, lanes)                            so many lanes, again and again
//   add_neighbours(a, b)                        as tv_vec_add_neighbours
#pragma once

#include "cpu/simd/vec.h"

enum { TV_WORD_BYTES = 4, TV_VEC_BYTES = TV_WORD_BYTES * TV_VEC_WIDTH };

// Fewer bytes than a vector has lanes.
TV_INLINE void tv_copy_few_bytes(uint8_t *target, const uint8_t *source, int64_t count) {
  TV_UNROLL
  for (int power = 3; power >= 0; power--) {
    const size_t size = (size_t)1 << power;
    if (size < TV_VEC_WIDTH && ((size_t)count & size)) {
      memcpy(target, source, size);
      target += size;
      source += size;
    }
  }
}

#if TV_VEC_WIDTH == 16 && !defined(TV_AVX512_EMULATED)

TV_INLINE uint64_t tv_first_bytes(int64_t count) {
  return UINT64_MAX >> (TV_VEC_BYTES - count);
}

// Packing and unpacking work within each quarter of a register, which this undoes.
TV_INLINE __m512i tv_transpose_quarters(__m512i x) {
  return _mm512_permutexvar_epi32(_mm512_setr_epi32(0, 4, 8, 12, 1, 5, 9, 13, 2, 6, 10, 14, 3, 7, 11, 15), x);
}

TV_INLINE tv_vec tv_vec_from_words(tv_words x) {
  return _mm512_cvtepi32_ps((__m512i)x);
}

TV_INLINE tv_vec tv_vec_load_bytes_up_to(const uint8_t *source, int64_t count) {
  return _mm512_cvtepi32_ps(
      _mm512_cvtepu8_epi32(_mm_maskz_loadu_epi8((__mmask16)tv_first_bytes(count), source)));
}

TV_INLINE tv_words tv_vec_pack_bytes(const tv_vec *x, float low, int32_t offset) {
  const int lowest = _mm_cvtss_si32(_mm_set_ss(low));
  __m512i halves[2];
  TV_UNROLL
  for (int i = 0; i < 2; i++) {
    halves[i] = _mm512_packs_epi32(_mm512_cvtps_epi32(x[2 * i]), _mm512_cvtps_epi32(x[2 * i + 1]));
    halves[i] = _mm512_subs_epi16(halves[i], _mm512_set1_epi16((short)lowest));
  }
  return (tv_words)tv_transpose_quarters(
      _mm512_add_epi8(_mm512_packus_epi16(halves[0], halves[1]), _mm512_set1_epi8((char)(lowest + offset))));
}

// Both are no wider than they must be, so that they seldom straddle two lines of the cache.
TV_INLINE tv_words tv_words_load_bytes(const uint8_t *source, int vectors, int64_t count) {
  const uint64_t mask = tv_first_bytes(count);
  return (tv_words)(vectors == 1   ? _mm512_castsi128_si512(_mm_maskz_loadu_epi8((__mmask16)mask, source))
                    : vectors == 2 ? _mm512_castsi256_si512(_mm256_maskz_loadu_epi8((__mmask32)mask, source))
                                   : _mm512_maskz_loadu_epi8(mask, source));
}

TV_INLINE void tv_words_store_bytes(uint8_t *target, tv_words x, int first, int vectors, int64_t count) {
  const uint64_t mask = tv_first_bytes(count);
  const __m256i half =
      first < 2 ? _mm512_castsi512_si256((__m512i)x) : _mm512_extracti64x4_epi64((__m512i)x, 1);
  if (vectors == 1) {
    _mm_mask_storeu_epi8(target, (__mmask16)mask,
                         first % 2 == 0 ? _mm256_castsi256_si128(half) : _mm256_extracti128_si256(half, 1));
  } else if (vectors == 2) {
    _mm256_mask_storeu_epi8(target, (__mmask32)mask, half);
  } else {
    _mm512_mask_storeu_epi8(target, mask, (__m512i)x);
  }
}

TV_INLINE void tv_words_interleave(const tv_words *rows, tv_words *out) {
  __m512i pairs[2][2];
  TV_UNROLL
  for (int i = 0; i < 2; i++) {
    const __m512i even = tv_transpose_quarters((__m512i)rows[2 * i]);
    const __m512i odd = tv_transpose_quarters((__m512i)rows[2 * i + 1]);
    pairs[0][i] = _mm512_unpacklo_epi8(even, odd);
    pairs[1][i] = _mm512_unpackhi_epi8(even, odd);
  }
  TV_UNROLL
  for (int i = 0; i < 2; i++) {
    out[2 * i] = (tv_words)_mm512_unpacklo_epi16(pairs[i][0], pairs[i][1]);
    out[2 * i + 1] = (tv_words)_mm512_unpackhi_epi16(pairs[i][0], pairs[i][1]);
  }
}

TV_INLINE tv_words tv_words_largest_bytes(tv_words a, tv_words b) {
  return (tv_words)_mm512_max_epu8((__m512i)a, (__m512i)b);
}

TV_INLINE tv_words tv_words_repeat(const uint8_t *source, int lanes) {
  int64_t pair = 0;
  memcpy(&pair, source, sizeof pair);
  return (tv_words)(lanes == 2   ? _mm512_set1_epi64(pair)
                    : lanes == 4 ? _mm512_broadcast_i32x4(_mm_loadu_si128((const __m128i *)source))
                                 : _mm512_loadu_si512(source));
}

TV_INLINE tv_words tv_words_add_neighbours(tv_words a, tv_words b) {
  const tv_words even = {0, 2, 4, 6, 8, 10, 12, 14, 16, 18, 20, 22, 24, 26, 28, 30};
  return (tv_words)_mm512_permutex2var_epi32((__m512i)a, (__m512i)even, (__m512i)b) +
         (tv_words)_mm512_permutex2var_epi32((__m512i)a, (__m512i)(even + 1), (__m512i)b);
}

#else

TV_INLINE tv_vec tv_vec_from_words(tv_words x) {
  int32_t lanes[TV_VEC_WIDTH];
  tv_words_store(lanes, x);
  return tv_vec_load_int32(lanes);
}

TV_INLINE tv_vec tv_vec_load_bytes_up_to(const uint8_t *source, int64_t count) {
  if (TV_LIKELY(count == TV_VEC_WIDTH)) {
    return tv_vec_load_uint8(source);
  }
  uint8_t few[TV_VEC_WIDTH] = {0};
  tv_copy_few_bytes(few, source, count);
  return tv_vec_load_uint8(few);
}

TV_NOINLINE __attribute__((unused)) tv_words tv_words_load_ragged(const uint8_t *source, int64_t count) {
  tv_words x = {0};
  memcpy(&x, source, (size_t)count);
  return x;
}

TV_INLINE void tv_words_store_bytes(uint8_t *target, tv_words x, int first, int vectors, int64_t count) {
  const size_t whole = (size_t)(vectors - 1) * TV_VEC_WIDTH;
  if (TV_LIKELY(count == (int64_t)vectors * TV_VEC_WIDTH)) {
    memcpy(target, (const uint8_t *)&x + first * TV_VEC_WIDTH, whole + TV_VEC_WIDTH);
    return;
  }
  uint8_t bytes[TV_VEC_BYTES];
  tv_words_store(bytes, x);
  memcpy(target, bytes + first * TV_VEC_WIDTH, whole);
  tv_copy_few_bytes(target + whole, bytes + first * TV_VEC_WIDTH + whole, count - (int64_t)whole);
}

#if TV_VEC_WIDTH == 8

TV_INLINE tv_words tv_vec_pack_bytes(const tv_vec *x, float low, int32_t offset) {
  const int lowest = _mm_cvtss_si32(_mm_set_ss(low));
  __m256i halves[2];
  TV_UNROLL
  for (int i = 0; i < 2; i++) {
    halves[i] = _mm256_packs_epi32(_mm256_cvtps_epi32(x[2 * i]), _mm256_cvtps_epi32(x[2 * i + 1]));
    halves[i] = _mm256_subs_epi16(halves[i], _mm256_set1_epi16((short)lowest));
  }
  return (tv_words)_mm256_permutevar8x32_epi32(
      _mm256_add_epi8(_mm256_packus_epi16(halves[0], halves[1]), _mm256_set1_epi8((char)(lowest + offset))),
      _mm256_setr_epi32(0, 4, 1, 5, 2, 6, 3, 7));
}

TV_INLINE tv_words tv_words_load_bytes(const uint8_t *source, int vectors, int64_t count) {
  if (!TV_LIKELY(count == (int64_t)vectors * TV_VEC_WIDTH)) {
    return tv_words_load_ragged(source, count);
  }
  if (vectors == TV_WORD_BYTES) {
    return tv_words_load(source);
  }
  const __m128i *first = (const __m128i *)source;
  const __m256i low = _mm256_castsi128_si256(vectors == 1 ? _mm_loadl_epi64(first) : _mm_loadu_si128(first));
  return (tv_words)(vectors < 3 ? low : _mm256_inserti128_si256(low, _mm_loadl_epi64(first + 1), 1));
}

TV_INLINE void tv_words_interleave(const tv_words *rows, tv_words *out) {
  const __m256i order = _mm256_setr_epi32(0, 2, 4, 6, 1, 3, 5, 7);
  __m256i pairs[2][2];
  TV_UNROLL
  for (int i = 0; i < 2; i++) {
    const __m256i even = _mm256_permutevar8x32_epi32((__m256i)rows[2 * i], order);
    const __m256i odd = _mm256_permutevar8x32_epi32((__m256i)rows[2 * i + 1], order);
    pairs[0][i] = _mm256_unpacklo_epi8(even, odd);
    pairs[1][i] = _mm256_unpackhi_epi8(even, odd);
  }
  TV_UNROLL
  for (int i = 0; i < 2; i++) {
    out[2 * i] = (tv_words)_mm256_unpacklo_epi16(pairs[i][0], pairs[i][1]);
    out[2 * i + 1] = (tv_words)_mm256_unpackhi_epi16(pairs[i][0], pairs[i][1]);
  }
}

TV_INLINE tv_words tv_words_largest_bytes(tv_words a, tv_words b) {
  return (tv_words)_mm256_max_epu8((__m256i)a, (__m256i)b);
}

TV_INLINE tv_words tv_words_repeat(const uint8_t *source, int lanes) {
  int64_t pair = 0;
  memcpy(&pair, source, sizeof pair);
  return lanes == 2   ? (tv_words)_mm256_set1_epi64x(pair)
         : lanes == 4 ? (tv_words)_mm256_broadcastsi128_si256(_mm_loadu_si128((const __m128i *)source))
                      : tv_words_load(source);
}

TV_INLINE tv_words tv_words_add_neighbours(tv_words a, tv_words b) {
  return (tv_words)_mm256_permute4x64_epi64(_mm256_hadd_epi32((__m256i)a, (__m256i)b), 0xD8);
}

#else  // Loops of a constant length, of which compilers make vector code.

TV_INLINE tv_words tv_vec_pack_bytes(const tv_vec *x, float low, int32_t offset) {
  const tv_vec lowest = tv_vec_broadcast(low);
  uint8_t bytes[TV_VEC_BYTES];
  TV_UNROLL
  for (int i = 0; i < TV_WORD_BYTES; i++) {
    tv_vec_store_bytes(bytes + i * TV_VEC_WIDTH, tv_vec_select(tv_vec_less(lowest, x[i]), x[i], lowest),
                       offset);
  }
  return tv_words_load(bytes);
}

TV_INLINE tv_words tv_words_load_bytes(const uint8_t *source, int vectors, int64_t count) {
  if (!TV_LIKELY(count == (int64_t)vectors * TV_VEC_WIDTH)) {
    return tv_words_load_ragged(source, count);
  }
  tv_words x = {0};
  memcpy(&x, source, (size_t)vectors * TV_VEC_WIDTH);
  return x;
}

TV_INLINE void tv_words_interleave(const tv_words *rows, tv_words *out) {
  uint8_t given[TV_WORD_BYTES][TV_VEC_BYTES];
  uint8_t mixed[TV_VEC_BYTES][TV_WORD_BYTES];
  memcpy(given, rows, sizeof given);
  for (int i = 0; i < TV_VEC_BYTES; i++) {
    mixed[i][0] = given[0][i];
    mixed[i][1] = given[1][i];
    mixed[i][2] = given[2][i];
    mixed[i][3] = given[3][i];
  }
  memcpy(out, mixed, sizeof mixed);
}

TV_INLINE tv_words tv_words_largest_bytes(tv_words a, tv_words b) {
  typedef uint8_t bytes __attribute__((vector_size(TV_VEC_BYTES)));
  const tv_words is_larger = (tv_words)((bytes)a > (bytes)b);
  return (a & is_larger) | (b & ~is_larger);
}

TV_INLINE tv_words tv_words_repeat(const uint8_t *source, int lanes) {
  uint32_t run[TV_VEC_WIDTH];
  TV_UNROLL
  for (int first = 0; first < TV_VEC_WIDTH; first += lanes) {
    memcpy(run + first, source, (size_t)lanes * TV_WORD_BYTES);
  }
  return tv_words_load(run);
}

TV_INLINE tv_words tv_words_add_neighbours(tv_words a, tv_words b) {
  tv_words sums = {0};
  TV_UNROLL
  for (int i = 0; i < TV_VEC_WIDTH; i += 2) {
    sums[i / 2] = a[i] + a[i + 1];
    sums[(TV_VEC_WIDTH + i) / 2] = b[i] + b[i + 1];
  }
  return sums;
}

#endif
#endif
