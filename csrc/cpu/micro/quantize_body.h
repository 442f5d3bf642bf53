// The body of quantize.h.
#pragma once

#include <string.h>

#include "cpu/micro/quantize.h"
#include "cpu/simd/vec.h"

// The vectors of a row that are handled together, so that their bytes are packed together.
enum { QUANTIZE_VECTORS = 4 };

// Fewer bytes than a vector has lanes.
TV_INLINE void quantize_copy_few(uint8_t *target, const uint8_t *source, int64_t count) {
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

TV_INLINE tv_vec quantize_load_bytes(const uint8_t *source, int64_t count, bool is_signed) {
  uint8_t few[TV_VEC_WIDTH] = {0};
  if (count < TV_VEC_WIDTH) {
    quantize_copy_few(few, source, count);
    source = few;
  }
  return is_signed ? tv_vec_load_int8((const int8_t *)source) : tv_vec_load_uint8(source);
}

TV_INLINE tv_vec quantize_saturate(tv_vec steps, tv_byte_range range) {
  return tv_vec_clamp(steps, tv_vec_broadcast(range.low), tv_vec_broadcast(range.high));
}

// Several whole vectors of saturated steps, or up to `count` lanes of one.
TV_INLINE void quantize_store(uint8_t *target, const tv_vec *steps, int vectors, int32_t zero_point,
                              int64_t count) {
  if (TV_LIKELY(count >= TV_VEC_WIDTH)) {
    tv_vec_store_byte_run(target, steps, vectors, zero_point);
  } else {
    uint8_t few[TV_VEC_WIDTH];
    tv_vec_store_bytes(few, steps[0], zero_point);
    quantize_copy_few(target, few, count);
  }
}

TV_INLINE tv_vec quantize_divide(const float *x, int64_t count, float scale, tv_byte_range range) {
  const tv_vec steps = tv_vec_div(tv_vec_load_up_to(x, count), tv_vec_broadcast(scale));
  return tv_vec_select(tv_vec_is_number(steps), steps, tv_vec_broadcast(range.low));
}

static void quantize_floats(const float *x, int64_t count, float scale, const tv_byte_range *given,
                            uint8_t *y) {
  const tv_byte_range range = *given;
  for (int64_t i = 0; i < count; i += TV_VEC_WIDTH) {
    const tv_vec steps = quantize_saturate(quantize_divide(x + i, count - i, scale, range), range);
    quantize_store(y + i, &steps, 1, range.zero_point, count - i);
  }
}

static void quantize_round(const float *x, int64_t count, float scale, const tv_byte_range *given, float *y) {
  const tv_byte_range range = *given;
  for (int64_t i = 0; i < count; i += TV_VEC_WIDTH) {
    const tv_vec steps = quantize_saturate(quantize_divide(x + i, count - i, scale, range), range);
    tv_vec_store_up_to(y + i, tv_vec_add(tv_vec_round(steps), tv_vec_broadcast((float)range.zero_point)),
                       count - i);
  }
}

TV_INLINE void quantize_widen(const uint8_t *x, bool is_signed, int64_t count, float scale, float zero_point,
                              float *y) {
  const tv_vec center = tv_vec_broadcast(zero_point);
  int64_t i = 0;
  for (; i + TV_VEC_WIDTH <= count; i += TV_VEC_WIDTH) {
    tv_vec_store(y + i, tv_vec_mul(tv_vec_sub(quantize_load_bytes(x + i, TV_VEC_WIDTH, is_signed), center),
                                   tv_vec_broadcast(scale)));
  }
  for (; i < count; i++) {
    y[i] = ((is_signed ? (float)(int8_t)x[i] : (float)x[i]) - zero_point) * scale;
  }
}

static void quantize_restore(const void *x, bool is_signed, int64_t count, float scale, float zero_point,
                             float *y) {
  if (is_signed) {
    quantize_widen(x, true, count, scale, zero_point, y);
  } else {
    quantize_widen(x, false, count, scale, zero_point, y);
  }
}

static void quantize_extend_bounds(const float *x, int64_t count, float *bounds) {
  tv_vec low[2] = {tv_vec_broadcast(bounds[0]), tv_vec_broadcast(bounds[0])};
  tv_vec high[2] = {tv_vec_broadcast(bounds[1]), tv_vec_broadcast(bounds[1])};
  int64_t i = 0;
  for (; i + 2 * TV_VEC_WIDTH <= count; i += 2 * TV_VEC_WIDTH) {
    TV_UNROLL
    for (int chain = 0; chain < 2; chain++) {
      const tv_vec value = tv_vec_load(x + i + chain * TV_VEC_WIDTH);
      const tv_vec number = tv_vec_select(tv_vec_is_number(value), value, tv_vec_broadcast(bounds[0]));
      low[chain] = tv_vec_min(low[chain], number);
      high[chain] = tv_vec_max(high[chain], number);
    }
  }
  bounds[0] = -tv_vec_max_lane(tv_vec_neg(tv_vec_min(low[0], low[1])));
  bounds[1] = tv_vec_max_lane(tv_vec_max(high[0], high[1]));
  for (; i < count; i++) {
    bounds[0] = x[i] < bounds[0] ? x[i] : bounds[0];
    bounds[1] = x[i] > bounds[1] ? x[i] : bounds[1];
  }
}

static void quantize_flip_signs(const uint8_t *x, int64_t count, uint8_t *y) {
  int64_t i = 0;
  for (; i + (int64_t)sizeof(tv_words) <= count; i += sizeof(tv_words)) {
    tv_words_store(y + i, tv_words_load(x + i) ^ 0x80808080U);
  }
  for (; i < count; i++) {
    y[i] = x[i] ^ 0x80;
  }
}

static uint32_t quantize_sum_bytes(const uint8_t *x, const int64_t *segments, int64_t segment_count,
                                   int64_t length) {
  const uint32_t low_bytes = 0x00FF00FF;
  tv_words lanes = {0};
  uint32_t sum = 0;
  for (int64_t segment = 0; segment < segment_count; segment++) {
    const uint8_t *run = x + segments[segment];
    int64_t i = 0;
    for (; i + (int64_t)sizeof(tv_words) <= length; i += sizeof(tv_words)) {
      const tv_words pairs = (tv_words_load(run + i) & low_bytes) + (tv_words_load(run + i) >> 8 & low_bytes);
      lanes += (pairs & UINT16_MAX) + (pairs >> 16);
    }
    for (; i < length; i++) {
      sum += run[i];
    }
  }
  for (int lane = 0; lane < TV_VEC_WIDTH; lane++) {
    sum += lanes[lane];
  }
  return sum;
}

static void quantize_subtract_outer(int32_t *sums, int64_t rows, int64_t columns, const uint32_t *row_factors,
                                    const int32_t *column_factors) {
  for (int64_t row = 0; row < rows; row++, sums += TV_SUM_COLUMNS) {
    for (int64_t column = 0; column < columns; column += TV_VEC_WIDTH) {
      tv_words_store(sums + column, tv_words_load(sums + column) -
                                        tv_words_load(column_factors + column) * row_factors[row]);
    }
  }
}

// The steps of a vector of rescaled sums and its residual, of which `count` or all lanes are wanted.
TV_INLINE tv_vec quantize_add_bytes(const tv_rescale *job, tv_vec value, const uint8_t *residual,
                                    int64_t count) {
  const tv_vec sum =
      tv_vec_round(tv_vec_clamp(value, tv_vec_broadcast(job->sum_low), tv_vec_broadcast(job->sum_high)));
  const tv_vec addend =
      tv_vec_fma(quantize_load_bytes(residual, count, false), tv_vec_broadcast(job->residual_scale),
                 tv_vec_broadcast(job->residual_shift));
  return tv_vec_fma(sum, tv_vec_broadcast(job->sum_scale), addend);
}

// Either several whole vectors of each row, or `count` lanes of one.
TV_INLINE void quantize_columns(bool to_bytes, bool adds, int vectors, const tv_rescale *job, int64_t first,
                                int64_t count) {
  tv_vec scales[QUANTIZE_VECTORS];
  tv_vec shifts[QUANTIZE_VECTORS];
  TV_UNROLL
  for (int v = 0; v < vectors; v++) {
    scales[v] = tv_vec_load(job->scales + first + v * TV_VEC_WIDTH);
    shifts[v] = tv_vec_load(job->shifts + first + v * TV_VEC_WIDTH);
  }
  for (int64_t row = 0; row < job->rows; row++) {
    const int64_t from = row * job->residual_stride + first;
    const int64_t to = row * job->y_stride + first;
    tv_vec steps[QUANTIZE_VECTORS];
    TV_UNROLL
    for (int v = 0; v < vectors; v++) {
      const int lane = v * TV_VEC_WIDTH;
      tv_vec value = tv_vec_fma(tv_vec_load_int32(job->sums + row * TV_SUM_COLUMNS + first + lane), scales[v],
                                shifts[v]);
      if (!to_bytes) {
        value = adds ? tv_vec_add(value, tv_vec_load_up_to((const float *)job->residual + from + lane, count))
                     : value;
        tv_vec_store_up_to((float *)job->y + to + lane, value, count);
        continue;
      }
      value =
          adds ? quantize_add_bytes(job, value, (const uint8_t *)job->residual + from + lane, count) : value;
      steps[v] = quantize_saturate(value, job->range);
    }
    if (to_bytes) {
      quantize_store((uint8_t *)job->y + to, steps, vectors, job->range.zero_point, count);
    }
  }
}

TV_INLINE void quantize_rescale(bool to_bytes, bool adds, tv_rescale job) {
  int64_t first = 0;
  TV_UNROLL
  for (int power = 2; power >= 0; power--) {
    for (; first + (TV_VEC_WIDTH << power) <= job.columns; first += TV_VEC_WIDTH << power) {
      quantize_columns(to_bytes, adds, 1 << power, &job, first, TV_VEC_WIDTH);
    }
  }
  if (first < job.columns) {
    quantize_columns(to_bytes, adds, 1, &job, first, (job.columns - first) % TV_VEC_WIDTH);
  }
}

static void quantize_to_floats(const tv_rescale *job) {
  if (job->residual != NULL) {
    quantize_rescale(false, true, *job);
  } else {
    quantize_rescale(false, false, *job);
  }
}

static void quantize_to_bytes(const tv_rescale *job) {
  if (job->residual != NULL) {
    quantize_rescale(true, true, *job);
  } else {
    quantize_rescale(true, false, *job);
  }
}

static const tv_micro_quantize quantize_table = {.quantize = quantize_floats,
                                                 .round = quantize_round,
                                                 .dequantize = quantize_restore,
                                                 .extend_bounds = quantize_extend_bounds,
                                                 .flip_signs = quantize_flip_signs,
                                                 .sum_bytes = quantize_sum_bytes,
                                                 .subtract_outer = quantize_subtract_outer,
                                                 .to_floats = quantize_to_floats,
                                                 .to_bytes = quantize_to_bytes};
