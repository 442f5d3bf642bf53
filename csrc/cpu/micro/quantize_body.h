// The body of quantize.h.
#pragma once

#include <string.h>

#include "base/checked.h"
#include "cpu/micro/quantize.h"
#include "cpu/micro/rescale_body.h"

TV_INLINE tv_vec quantize_load_bytes(const uint8_t *source, bool is_signed) {
  return is_signed ? tv_vec_load_int8((const int8_t *)source) : tv_vec_load_uint8(source);
}

TV_INLINE tv_vec quantize_saturate(tv_vec steps, tv_byte_range range) {
  return tv_vec_clamp(steps, tv_vec_broadcast(range.low), tv_vec_broadcast(range.high));
}

TV_INLINE tv_vec quantize_divide(const float *x, int64_t count, float scale, tv_byte_range range) {
  const tv_vec steps = tv_vec_div(tv_vec_load_up_to(x, count), tv_vec_broadcast(scale));
  return tv_vec_select(tv_vec_is_number(steps), steps, tv_vec_broadcast(range.low));
}

static void quantize_floats(const float *x, int64_t count, float scale, const tv_byte_range *given,
                            uint8_t *y) {
  const tv_byte_range range = *given;
  tv_vec steps[RESCALE_VECTORS];
  int64_t i = 0;
  for (; i + TV_VEC_BYTES <= count; i += TV_VEC_BYTES) {
    TV_UNROLL
    for (int v = 0; v < RESCALE_VECTORS; v++) {
      steps[v] = quantize_divide(x + i + v * TV_VEC_WIDTH, TV_VEC_WIDTH, scale, range);
    }
    rescale_store(1, RESCALE_VECTORS, steps, range, y + i, 0, TV_VEC_BYTES);
  }
  for (; i < count; i += TV_VEC_WIDTH) {
    steps[0] = quantize_divide(x + i, count - i, scale, range);
    rescale_store(1, 1, steps, range, y + i, 0, tv_min(count - i, TV_VEC_WIDTH));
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
    tv_vec_store(y + i, tv_vec_mul(tv_vec_sub(quantize_load_bytes(x + i, is_signed), center),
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
    for (; i + TV_VEC_WIDTH <= length; i += TV_VEC_WIDTH) {
      lanes += tv_words_load_uint8(run + i);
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

TV_INLINE void quantize_rescale_floats(bool adds, bool rounds, tv_rescale job) {
  for (int64_t first = 0; first < job.columns; first += TV_VEC_WIDTH) {
    const tv_vec scale = tv_vec_load(job.scales + first);
    const tv_vec shift = tv_vec_load(job.shifts + first);
    const int64_t count = job.columns - first;
    for (int64_t row = 0; row < job.rows; row++) {
      tv_vec value = tv_vec_fma(tv_vec_load_int32(job.sums + row * TV_SUM_COLUMNS + first), scale, shift);
      if (rounds) {
        value = tv_vec_add(tv_vec_mul(rescale_round(value, job.product_low, job.product_high),
                                      tv_vec_broadcast(job.product_scale)),
                           tv_vec_load(job.offsets + first));
      }
      if (adds) {
        const float *residual = (const float *)job.residual + row * job.residual_stride + first;
        value = tv_vec_add(value, tv_vec_load_up_to(residual, count));
      }
      tv_vec_store_up_to((float *)job.y + row * job.y_stride + first, value, count);
    }
  }
}

static void quantize_to_floats(const tv_rescale *job) {
  if (job->offsets != NULL) {
    quantize_rescale_floats(job->residual != NULL, true, *job);
  } else if (job->residual != NULL) {
    quantize_rescale_floats(true, false, *job);
  } else {
    quantize_rescale_floats(false, false, *job);
  }
}

// Floats in place of a job's sums.
typedef struct quantize_reals {
  const float *x;
  int64_t stride;
  float scale;
} quantize_reals;

TV_INLINE void quantize_tile(int rows, int vectors, const tv_rescale *job, const quantize_reals *reals,
                             int64_t row, int64_t column, int64_t columns) {
  tv_words sums[RESCALE_VECTORS];
  tv_vec steps[RESCALE_VECTORS];
  TV_UNROLL
  for (int i = 0; i < rows * vectors; i++) {
    const int64_t lane = column + i % vectors * TV_VEC_WIDTH;
    if (reals != NULL) {
      steps[i] = tv_vec_mul(tv_vec_load(reals->x + (row + i / vectors) * reals->stride + lane),
                            tv_vec_broadcast(reals->scale));
    } else {
      sums[i] = tv_words_load(job->sums + (row + i / vectors) * TV_SUM_COLUMNS + lane);
    }
  }
  if (reals != NULL) {
    rescale_store(rows, vectors, steps, job->range, (uint8_t *)job->y + row * job->y_stride + column,
                  job->y_stride, columns);
  } else {
    rescale_tile(rows, vectors, sums, job, row, column, columns);
  }
}

TV_INLINE void quantize_tiles(int vectors, const tv_rescale *job, const quantize_reals *reals, int64_t column,
                              int64_t columns) {
  const int rows = RESCALE_VECTORS / vectors;
  int64_t row = 0;
  for (; row + rows <= job->rows; row += rows) {
    quantize_tile(rows, vectors, job, reals, row, column, columns);
  }
  for (; rows > 1 && row < job->rows; row++) {
    quantize_tile(1, vectors, job, reals, row, column, columns);
  }
}

// The job is a copy, which the stores cannot alias.
TV_INLINE void quantize_rescale_bytes(tv_rescale job, const quantize_reals *reals) {
  for (int64_t first = 0; first < job.columns; first += TV_VEC_BYTES) {
    const int64_t columns = tv_min(job.columns - first, TV_VEC_BYTES);
    if (columns > (int64_t)3 * TV_VEC_WIDTH) {
      quantize_tiles(4, &job, reals, first, columns);
    } else if (columns > (int64_t)2 * TV_VEC_WIDTH) {
      quantize_tiles(3, &job, reals, first, columns);
    } else if (columns > TV_VEC_WIDTH) {
      quantize_tiles(2, &job, reals, first, columns);
    } else {
      quantize_tiles(1, &job, reals, first, columns);
    }
  }
}

static void quantize_to_bytes(const tv_rescale *job) {
  quantize_rescale_bytes(*job, NULL);
}

static void quantize_floats_to_bytes(const tv_rescale *job, const float *x, int64_t stride, float scale) {
  quantize_rescale_bytes(*job, &(quantize_reals){x, stride, scale});
}

static void quantize_find_terms(const tv_rescale_terms *terms, int32_t *starts, float *scales, float *shifts,
                                float *offsets) {
  const tv_vec unit = tv_vec_broadcast(terms->unit);
  for (int64_t first = 0; first < terms->columns; first += TV_VEC_WIDTH) {
    const int64_t count = tv_min(terms->columns - first, TV_VEC_WIDTH);
    tv_words bias = {0};
    if (terms->bias != NULL && count == TV_VEC_WIDTH) {
      bias = tv_words_load(terms->bias + first);
    } else if (terms->bias != NULL) {
      memcpy(&bias, terms->bias + first, (size_t)count * sizeof *terms->bias);
    }
    tv_words_store(starts + first, bias - tv_words_load(terms->weight_sums + first) * terms->a_zero_point);
    if (terms->b_scales == NULL) {
      continue;
    }
    const tv_vec b_scale = terms->has_one_scale ? tv_vec_broadcast(*terms->b_scales)
                                                : tv_vec_load_up_to(terms->b_scales + first, count);
    tv_vec_store(scales + first, tv_vec_div(tv_vec_mul(tv_vec_broadcast(terms->a_scale), b_scale), unit));
    tv_vec_store(shifts + first, terms->shifts != NULL
                                     ? tv_vec_div(tv_vec_load_up_to(terms->shifts + first, count), unit)
                                     : tv_vec_zero());
    if (terms->offsets != NULL) {
      tv_vec_store(offsets + first, tv_vec_div(tv_vec_load_up_to(terms->offsets + first, count),
                                               tv_vec_broadcast(terms->offset_unit)));
    }
  }
}

TV_INLINE void quantize_pool_channels(int vectors, const tv_byte_windows *job, int64_t first, int64_t count) {
  const uint32_t flips = job->flip * 0x01010101U;
  for (int64_t output = 0; output < job->outputs; output++) {
    tv_words best = {0};
    for (int64_t line = 0; line < job->line_count; line++) {
      const uint8_t *x = job->x + job->lines[line] + output * job->output_step + first;
      for (int64_t tap = 0; tap < job->taps; tap++) {
        best = tv_words_largest_bytes(best,
                                      tv_words_load_bytes(x + tap * job->tap_step, vectors, count) ^ flips);
      }
    }
    tv_words_store_bytes(job->y + output * job->y_stride + first, best ^ flips, 0, vectors, count);
  }
}

static void quantize_largest(const tv_byte_windows *given) {
  tv_byte_windows job = *given;
  // Neighbouring pixels without gaps are one long pixel.
  if (job.output_step == job.channels && job.y_stride == job.channels) {
    job.channels *= job.outputs;
    job.outputs = 1;
  }
  for (int64_t first = 0; first < job.channels; first += TV_VEC_BYTES) {
    const int64_t count = tv_min(job.channels - first, TV_VEC_BYTES);
    if (count > (int64_t)3 * TV_VEC_WIDTH) {
      quantize_pool_channels(4, &job, first, count);
    } else if (count > (int64_t)2 * TV_VEC_WIDTH) {
      quantize_pool_channels(3, &job, first, count);
    } else if (count > TV_VEC_WIDTH) {
      quantize_pool_channels(2, &job, first, count);
    } else {
      quantize_pool_channels(1, &job, first, count);
    }
  }
}

enum { QUANTIZE_COLOURS = 3, QUANTIZE_PIXELS = 16 };

// Compilers make shuffles of a constant count.
TV_INLINE void quantize_mix_colours(const uint8_t *restrict red, const uint8_t *restrict green,
                                    const uint8_t *restrict blue, int64_t count, uint8_t flip,
                                    uint8_t *restrict y) {
  for (int64_t i = 0; i < count; i++) {
    y[QUANTIZE_COLOURS * i] = red[i] ^ flip;
    y[QUANTIZE_COLOURS * i + 1] = green[i] ^ flip;
    y[QUANTIZE_COLOURS * i + 2] = blue[i] ^ flip;
  }
}

static void quantize_interleave_colours(const uint8_t *x, int64_t plane, int64_t count, uint8_t flip,
                                        uint8_t *y) {
  int64_t i = 0;
  for (; i + QUANTIZE_PIXELS <= count; i += QUANTIZE_PIXELS) {
    quantize_mix_colours(x + i, x + plane + i, x + 2 * plane + i, QUANTIZE_PIXELS, flip,
                         y + QUANTIZE_COLOURS * i);
  }
  quantize_mix_colours(x + i, x + plane + i, x + 2 * plane + i, count - i, flip, y + QUANTIZE_COLOURS * i);
}

static const tv_micro_quantize quantize_table = {.quantize = quantize_floats,
                                                 .round = quantize_round,
                                                 .dequantize = quantize_restore,
                                                 .extend_bounds = quantize_extend_bounds,
                                                 .flip_signs = quantize_flip_signs,
                                                 .sum_bytes = quantize_sum_bytes,
                                                 .subtract_outer = quantize_subtract_outer,
                                                 .to_floats = quantize_to_floats,
                                                 .to_bytes = quantize_to_bytes,
                                                 .floats_to_bytes = quantize_floats_to_bytes,
                                                 .find_terms = quantize_find_terms,
                                                 .largest = quantize_largest,
                                                 .interleave_colours = quantize_interleave_colours};
