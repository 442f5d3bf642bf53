// The part of attention_integers_body.h that rounds floats to codes.
//
// A query's or a key's word has two fields, with an element of each half of the depth, or four, with
// neighbouring elements. A word of the values holds one element of neighbouring keys. So most words are put
// together lane by lane, without a shuffle.
#pragma once

#include "cpu/micro/attention_integers.h"
#include "cpu/micro/attention_load_body.h"

enum {
  INTEGERS_KEYS_IN_WORD = INTEGERS_HAS_VNNI ? 4 : 2,
  INTEGERS_LENGTH = 32000,    // of a query's or a key's codes, which leaves room for rounding
  INTEGERS_KEY_OFFSET = 128,  // makes a key's bytes unsigned
  // The largest codes of the second product.
  INTEGERS_WEIGHT_LIMIT = INTEGERS_HAS_VNNI ? UINT8_MAX : 4095,
  INTEGERS_VALUE_LIMIT = INTEGERS_HAS_VNNI ? INT8_MAX : 4095,
};

_Static_assert(INT32_MAX / TV_ATTENTION_BLOCK_KEYS / INTEGERS_WEIGHT_LIMIT >= INTEGERS_VALUE_LIMIT,
               "a block's sums cannot overflow");

// Rows below these sizes get fewer bits. So factors stay finite, and scales and their products normal.
#define INTEGERS_LEAST_SQUARE 0x1p-90F  // of a length
#define INTEGERS_LEAST_PEAK 0x1p-80F

typedef int32_t integers_signed __attribute__((vector_size(sizeof(tv_words))));
typedef float integers_floats __attribute__((vector_size(sizeof(tv_words))));

TV_INLINE tv_words integers_bits(tv_vec x) {
  return tv_words_load(&x);
}

TV_INLINE tv_vec integers_from_bits(tv_words bits) {
  tv_vec x;
  tv_words_store(&x, bits);
  return x;
}

TV_INLINE tv_vec integers_to_floats(tv_words x) {
  return integers_from_bits((tv_words) __builtin_convertvector((integers_signed)x, integers_floats));
}

// Rounds each x times its factor into a field of the result. Adding 2^23 leaves a whole number in the low
// bits of a float. A signed one is made positive for that, by half its range.
TV_INLINE tv_words integers_round(const tv_vec *x, const tv_vec *factors, int fields, bool is_signed) {
  const int bits = 32 / fields;
  const uint32_t offset = is_signed ? 1U << (bits - 1) : 0;
  const tv_vec rounder = tv_vec_broadcast(0x1p23F + (float)offset);
  tv_words word = {0};
  uint32_t surplus = 0x4B000000;  // the first field's exponent; the others lose theirs in the shift
  TV_UNROLL
  for (int field = 0; field < fields; field++) {
    word ^= integers_bits(tv_vec_fma(x[field], factors[field], rounder)) << (field * bits);
    surplus ^= offset << (field * bits);
  }
  return word ^ surplus;
}

// Adds the products of a word's fields. Of four, those in `a` are unsigned.
TV_INLINE tv_words integers_add(tv_words sums, tv_words a, tv_words b, int fields) {
#if INTEGERS_HAS_VNNI
  return fields == 4 ? tv_words_add_fours(sums, a, b) : tv_words_add_pairs(sums, a, b);
#elif defined(TV_AVX512_EMULATED) || defined(__clang__)
  (void)fields;
  return tv_words_add_product(sums, a, b);
#else
  // Written out, or gcc gathers all the products first, and spills the sums.
  (void)fields;
  tv_words product;
  __asm__("vpmaddwd %2, %3, %1\n vpaddd %1, %0, %0" : "+v"(sums), "=&v"(product) : "vm"(a), "v"(b));
  return sums;
#endif
}

// Returns the factors that take rows of these sizes to codes of size `limit`, and gives their scales.
TV_INLINE tv_vec integers_find_factors(tv_vec sizes, float limit, tv_vec *scales) {
  const tv_vec least = tv_vec_max(tv_vec_broadcast(INTEGERS_LEAST_PEAK), sizes);
  *scales = tv_vec_select(tv_vec_equal(sizes, tv_vec_zero()), tv_vec_zero(),
                          tv_vec_mul(least, tv_vec_broadcast(1 / limit)));
  return tv_vec_div(tv_vec_broadcast(limit), least);
}

// A head's keys or values, to be rounded.
typedef struct integers_source {
  tv_attention_rows rows;
  int64_t count;
  int64_t depth;
  bool is_plain;  // float32, and half the depth is whole vectors; a constant where the source is used
} integers_source;

TV_INLINE integers_source integers_source_of(tv_attention_rows rows, int64_t first, int64_t end,
                                             int64_t depth) {
  rows.data = tv_attention_row(rows, first);
  return (integers_source){rows, end - first, depth,
                           rows.dtype == TV_FLOAT32 && depth % (2 * (int64_t)TV_VEC_WIDTH) == 0};
}

TV_INLINE integers_source integers_as(integers_source source, bool is_plain) {
  source.is_plain = is_plain;
  return source;
}

TV_INLINE tv_vec integers_load(integers_source source, const void *row, int64_t first, int64_t end) {
  return source.is_plain ? tv_vec_load((const float *)row + first)
                         : attention_load(source.rows.dtype, row, first, end - first);
}

// A vector's worth of rows. Those past the end repeat the last.
typedef struct integers_rows {
  const void *starts[TV_VEC_WIDTH];
  float factors[TV_VEC_WIDTH];  // that turn them into codes
} integers_rows;

TV_INLINE void integers_take_rows(integers_source source, int64_t first, integers_rows *rows) {
  TV_UNROLL
  for (int i = 0; i < TV_VEC_WIDTH; i++) {
    rows->starts[i] = tv_attention_row(source.rows, tv_min(first + i, source.count - 1));
  }
}

TV_INLINE bool integers_are_finite(tv_vec x) {
  const tv_mask is_finite = tv_vec_is_number(tv_vec_mul(x, tv_vec_zero()));
  return !tv_vec_any(
      tv_vec_equal(tv_vec_select(is_finite, tv_vec_broadcast(1), tv_vec_zero()), tv_vec_zero()));
}

// Measures again, in float64, the rows whose squares have overflowed. Returns whether they are finite.
TV_NOINLINE bool integers_measure_huge(tv_dtype dtype, int64_t depth, integers_rows *rows, float *scales) {
  for (int i = 0; i < TV_VEC_WIDTH; i++) {
    if (isfinite(scales[i])) {
      continue;
    }
    double square = 0;
    for (int64_t step = 0; step < depth; step++) {
      const double x = tv_vec_first(attention_load(dtype, rows->starts[i], step, 1));
      square += x * x;
    }
    if (!isfinite(square)) {
      return false;
    }
    rows->factors[i] = (float)(INTEGERS_LENGTH / sqrt(square));
    scales[i] = (float)(sqrt(square) / INTEGERS_LENGTH);
  }
  return true;
}

// Finds the factors and the scales of 16-bit keys. Returns whether they are all finite.
TV_INLINE bool integers_measure_lengths(integers_source source, integers_rows *rows, float *scales) {
  tv_vec squares[TV_VEC_WIDTH] = {0};
  for (int64_t step = 0; step < source.depth; step += TV_VEC_WIDTH) {
    TV_UNROLL
    for (int i = 0; i < TV_VEC_WIDTH; i++) {
      const tv_vec x = integers_load(source, rows->starts[i], step, source.depth);
      squares[i] = tv_vec_fma(x, x, squares[i]);
    }
  }
  const tv_vec length =
      tv_vec_sqrt(tv_vec_add(tv_vec_sum_each(squares), tv_vec_broadcast(INTEGERS_LEAST_SQUARE)));
  tv_vec_store(rows->factors, tv_vec_div(tv_vec_broadcast(INTEGERS_LENGTH), length));
  tv_vec_store(scales, tv_vec_mul(length, tv_vec_broadcast(1.0F / INTEGERS_LENGTH)));
  return TV_LIKELY(integers_are_finite(length)) ||
         integers_measure_huge(source.rows.dtype, source.depth, rows, scales);
}

// The same for values, and keys in bytes, whose scale follows their largest element.
TV_INLINE bool integers_measure_peaks(integers_source source, integers_rows *rows, float *scales) {
  tv_vec largest[TV_VEC_WIDTH] = {0};
  tv_vec zeros[4] = {0};  // unless an element is not finite
  for (int64_t step = 0; step < source.depth; step += TV_VEC_WIDTH) {
    TV_UNROLL
    for (int i = 0; i < TV_VEC_WIDTH; i++) {
      const tv_vec x = tv_vec_abs(integers_load(source, rows->starts[i], step, source.depth));
      largest[i] = tv_vec_max(largest[i], x);
      zeros[i % 4] = tv_vec_fma(x, tv_vec_zero(), zeros[i % 4]);
    }
  }
  tv_vec_transpose(largest);
  TV_UNROLL
  for (int i = TV_VEC_WIDTH - 1; i > 0; i--) {
    largest[i & (i - 1)] = tv_vec_max(largest[i & (i - 1)], largest[i]);
  }
  tv_vec found;
  tv_vec_store(rows->factors, integers_find_factors(largest[0], INTEGERS_VALUE_LIMIT, &found));
  tv_vec_store(scales, found);
  return integers_are_finite(tv_vec_add(tv_vec_add(zeros[0], zeros[1]), tv_vec_add(zeros[2], zeros[3])));
}

// From one key's words to the next's.
TV_INLINE int64_t integers_key_stride(int64_t depth, int fields) {
  return fields == 4 ? tv_round_up(depth, TV_VEC_WIDTH) / 4
                     : tv_round_up(tv_divide_up(depth, 2), TV_VEC_WIDTH);
}

TV_INLINE bool integers_round_keys_to_pairs(integers_source source, tv_attention_codes codes) {
  const int64_t stride = integers_key_stride(source.depth, 2);
  const int64_t half = tv_divide_up(source.depth, 2);
  for (int64_t first = 0; first < source.count; first += TV_VEC_WIDTH) {
    integers_rows rows;
    integers_take_rows(source, first, &rows);
    if (!integers_measure_lengths(source, &rows, codes.scales + first)) {
      return false;
    }
    for (int64_t step = 0; step < stride; step += TV_VEC_WIDTH) {
      uint32_t *target = codes.words + first * stride + step;
#pragma GCC unroll 4
      for (int row = 0; row < TV_VEC_WIDTH; row++, target += stride) {
        const tv_vec x[] = {integers_load(source, rows.starts[row], step, half),
                            integers_load(source, rows.starts[row], half + step, source.depth)};
        const tv_vec factor = tv_vec_broadcast(rows.factors[row]);
        tv_words_store(target, integers_round(x, (tv_vec[]){factor, factor}, 2, true));
      }
    }
  }
  return true;
}

TV_INLINE bool integers_round_keys_to_bytes(integers_source source, tv_attention_codes codes) {
  const int64_t stride = integers_key_stride(source.depth, 4);
  for (int64_t first = 0; first < source.count; first += TV_VEC_WIDTH) {
    integers_rows rows;
    integers_take_rows(source, first, &rows);
    if (!integers_measure_peaks(source, &rows, codes.scales + first)) {
      return false;
    }
    for (int64_t step = 0; step < source.depth; step += TV_VEC_WIDTH) {
      uint32_t *target = codes.words + first * stride + step / 4;
#pragma GCC unroll 8
      for (int row = 0; row < TV_VEC_WIDTH; row++, target += stride) {
        const tv_vec x = integers_load(source, rows.starts[row], step, source.depth);
        tv_vec_store_bytes((uint8_t *)target, tv_vec_mul(x, tv_vec_broadcast(rows.factors[row])),
                           INTEGERS_KEY_OFFSET);
      }
    }
  }
  return true;
}

TV_INLINE bool integers_round_value_rows(integers_source source, tv_attention_codes codes) {
  const int64_t stride = tv_round_up(source.depth, TV_VEC_WIDTH);
  uint32_t *target = codes.words;
  for (int64_t first = 0; first < source.count; first += TV_VEC_WIDTH) {
    integers_rows rows;
    integers_take_rows(source, first, &rows);
    if (!integers_measure_peaks(source, &rows, codes.scales + first)) {
      return false;
    }
    for (int row = 0; row < TV_VEC_WIDTH; row += INTEGERS_KEYS_IN_WORD) {
      for (int64_t step = 0; step < stride; step += TV_VEC_WIDTH, target += TV_VEC_WIDTH) {
        tv_vec x[INTEGERS_KEYS_IN_WORD];
        tv_vec factors[INTEGERS_KEYS_IN_WORD];
        TV_UNROLL
        for (int i = 0; i < INTEGERS_KEYS_IN_WORD; i++) {
          x[i] = integers_load(source, rows.starts[row + i], step, source.depth);
          factors[i] = tv_vec_broadcast(rows.factors[row + i]);
        }
        tv_words_store(target, integers_round(x, factors, INTEGERS_KEYS_IN_WORD, true));
      }
    }
  }
  return true;
}

// These two return whether the rows are all finite.
TV_INLINE bool integers_round_keys(const tv_attention_head *head, int fields) {
  const integers_source keys = integers_source_of(head->keys, head->first_key, head->key_count, head->depth);
  if (fields == 4) {
    return keys.is_plain ? integers_round_keys_to_bytes(integers_as(keys, true), head->key_codes)
                         : integers_round_keys_to_bytes(integers_as(keys, false), head->key_codes);
  }
  return keys.is_plain ? integers_round_keys_to_pairs(integers_as(keys, true), head->key_codes)
                       : integers_round_keys_to_pairs(integers_as(keys, false), head->key_codes);
}

TV_NOINLINE bool integers_round_values(const tv_attention_head *head) {
  const integers_source values =
      integers_source_of(head->values, head->first_key, head->key_count, head->value_depth);
  return values.is_plain ? integers_round_value_rows(integers_as(values, true), head->value_codes)
                         : integers_round_value_rows(integers_as(values, false), head->value_codes);
}

// The largest element of each query in one vector of a panel, or NaN if it is not finite.
TV_INLINE tv_vec integers_query_peaks(const float *column, int64_t lanes, int64_t depth) {
  tv_vec largest[4] = {0};
  tv_vec zeros[4] = {0};
  for (int64_t step = 0; step < depth; step += 4) {
    TV_UNROLL
    for (int i = 0; i < 4; i++, column += lanes) {
      const tv_vec x = tv_vec_load(column);
      largest[i] = tv_vec_max(largest[i], tv_vec_abs(x));
      zeros[i] = tv_vec_fma(x, tv_vec_zero(), zeros[i]);
    }
  }
  return tv_vec_add(tv_vec_max(tv_vec_max(largest[0], largest[1]), tv_vec_max(largest[2], largest[3])),
                    tv_vec_add(tv_vec_add(zeros[0], zeros[1]), tv_vec_add(zeros[2], zeros[3])));
}

// The lengths of such queries times their factors, but at least 1.
TV_INLINE tv_vec integers_query_lengths(const float *column, int64_t lanes, int64_t depth, tv_vec factors) {
  tv_vec squares[4] = {0};
  for (int64_t step = 0; step < depth; step += 4) {
    TV_UNROLL
    for (int i = 0; i < 4; i++, column += lanes) {
      const tv_vec x = tv_vec_mul(tv_vec_load(column), factors);
      squares[i] = tv_vec_fma(x, x, squares[i]);
    }
  }
  const tv_vec sum = tv_vec_add(tv_vec_add(squares[0], squares[1]), tv_vec_add(squares[2], squares[3]));
  return tv_vec_sqrt(tv_vec_max(tv_vec_broadcast(1), sum));
}

static float integers_round_queries_to_pairs(const tv_attention_head *head, int64_t lanes,
                                             tv_attention_codes codes) {
  const int64_t half = tv_divide_up(head->depth, 2);
  for (int64_t lane = 0; lane < lanes; lane += TV_VEC_WIDTH) {
    float *column = (float *)codes.words + lane;
    tv_vec scales;
    tv_vec factors = integers_find_factors(integers_query_peaks(column, lanes, head->depth), 1, &scales);
    const tv_vec lengths = tv_vec_mul(integers_query_lengths(column, lanes, head->depth, factors),
                                      tv_vec_broadcast(1.0F / INTEGERS_LENGTH));
    tv_vec_store(codes.scales + lane, tv_vec_mul(scales, lengths));
    factors = tv_vec_div(factors, lengths);
    for (int64_t step = 0; step < half; step++, column += lanes) {
      const tv_vec x[] = {tv_vec_load(column), tv_vec_load(column + half * lanes)};
      tv_words_store(column, integers_round(x, (tv_vec[]){factors, factors}, 2, true));
    }
  }
  return attention_largest_scale(codes.scales, 0, lanes) * 0x1p30F;
}

// After the last step comes a row from which the sums start. It takes back the keys' offset.
static float integers_round_queries_to_bytes(const tv_attention_head *head, int64_t lanes,
                                             tv_attention_codes codes) {
  const int64_t steps = tv_divide_up(head->depth, 4);
  const tv_words offsets = (tv_words){0} + 0x01010101U * INTEGERS_KEY_OFFSET;
  for (int64_t lane = 0; lane < lanes; lane += TV_VEC_WIDTH) {
    float *column = (float *)codes.words + lane;
    tv_vec scales;
    const tv_vec factors =
        integers_find_factors(integers_query_peaks(column, lanes, head->depth), INT8_MAX, &scales);
    tv_vec_store(codes.scales + lane, scales);
    tv_words surplus = {0};
    for (int64_t step = 0; step < steps; step++) {
      tv_vec x[4];
      TV_UNROLL
      for (int i = 0; i < 4; i++) {
        x[i] = tv_vec_load(column + (4 * step + i) * lanes);
      }
      const tv_words word = integers_round(x, (tv_vec[]){factors, factors, factors, factors}, 4, true);
      tv_words_store(column + step * lanes, word);
      surplus = integers_add(surplus, offsets, word, 4);
    }
    tv_words_store(column + steps * lanes, -surplus);
  }
  return attention_largest_scale(codes.scales, 0, lanes) * (float)(head->depth * INT8_MAX * INT8_MAX);
}
