// The body of normalize.h.
#pragma once

#include <float.h>

#include "base/checked.h"
#include "cpu/micro/normalize.h"
#include "cpu/micro/normalize_bytes_body.h"
#include "cpu/micro/reduce_body.h"
#include "cpu/simd/vec_math.h"

// A NaN may be ignored here: it spoils the sum of the exponentials anyway.
TV_INLINE float normalize_row_max(const float *x, int64_t length) {
  const tv_vec lowest = tv_vec_broadcast(-INFINITY);
  tv_vec even = lowest;
  tv_vec odd = lowest;
  int64_t i = 0;
  for (; i + 2 * TV_VEC_WIDTH <= length; i += 2 * TV_VEC_WIDTH) {
    even = tv_vec_max(even, tv_vec_load(x + i));
    odd = tv_vec_max(odd, tv_vec_load(x + i + TV_VEC_WIDTH));
  }
  if (i + TV_VEC_WIDTH <= length) {
    even = tv_vec_max(even, tv_vec_load(x + i));
    i += TV_VEC_WIDTH;
  }
  return tv_vec_max_lane(tv_vec_max(tv_vec_max(even, odd), reduce_load_filled(x + i, length - i, lowest)));
}

// Returns what to keep of a value less the largest. The logarithm of a sum just above 1 needs what is above
// it exactly, so there the largest values, whose powers are 1, are counted apart.
TV_INLINE tv_vec normalize_add_power(tv_vec shifted, bool logarithm, tv_vec *sums, tv_vec *peaks) {
  tv_vec power = tv_vec_exp(shifted);
  if (logarithm) {
    const tv_vec one = tv_vec_broadcast(1);
    const tv_vec peak = tv_vec_select(tv_vec_equal(power, one), one, tv_vec_zero());
    *peaks = tv_vec_add(*peaks, peak);
    power = tv_vec_sub(power, peak);
  }
  *sums = tv_vec_add(*sums, power);
  return logarithm ? shifted : power;
}

// Stores the row's whole vectors, and returns the rest.
TV_INLINE tv_vec normalize_row_powers(const float *x, float *y, int64_t length, float largest, bool logarithm,
                                      tv_vec *sums, tv_vec *peaks) {
  const tv_vec shift = tv_vec_broadcast(largest);
  int64_t i = 0;
  for (; i + TV_VEC_WIDTH <= length; i += TV_VEC_WIDTH) {
    tv_vec_store(y + i, normalize_add_power(tv_vec_sub(tv_vec_load(x + i), shift), logarithm, sums, peaks));
  }
  if (i == length) {
    return tv_vec_zero();
  }
  const tv_vec rest = reduce_load_filled(x + i, length - i, tv_vec_broadcast(-INFINITY));
  return normalize_add_power(tv_vec_sub(rest, shift), logarithm, sums, peaks);
}

// For up to a vector's worth of columns, side by side. Returns the largest value of each.
TV_INLINE tv_vec normalize_column_powers(const float *x, float *y, tv_columns columns, bool logarithm,
                                         tv_vec *sums, tv_vec *peaks) {
  const int64_t end = columns.length * columns.stride;
  tv_vec largest = tv_vec_broadcast(-FLT_MAX);
  for (int64_t i = 0; i < end; i += columns.stride) {
    largest = tv_vec_max(largest, tv_vec_load_up_to(x + i, columns.width));
  }
  for (int64_t i = 0; i < end; i += columns.stride) {
    const tv_vec shifted = tv_vec_sub(tv_vec_load_up_to(x + i, columns.width), largest);
    tv_vec_store_up_to(y + i, normalize_add_power(shifted, logarithm, sums, peaks), columns.width);
  }
  return largest;
}

static void normalize_powers(const void *source, void *target, tv_columns columns, bool logarithm,
                             tv_power_sum *out_sums) {
  for (int64_t done = 0; done < columns.width; done += TV_VEC_WIDTH) {
    const float *x = (const float *)source + done;
    float *y = (float *)target + done;
    tv_vec sums = tv_vec_zero();
    tv_vec peaks = tv_vec_zero();
    if (columns.stride == 1) {
      const float largest = fmaxf(normalize_row_max(x, columns.length), -FLT_MAX);
      const int rest = (int)(columns.length % TV_VEC_WIDTH);
      const tv_vec tail = normalize_row_powers(x, y, columns.length, largest, logarithm, &sums, &peaks);
      tv_vec_store_partial(y + columns.length - rest, tail, rest);
      *out_sums = (tv_power_sum){largest, tv_vec_sum(peaks), tv_vec_sum(sums)};
      return;
    }
    const tv_columns rest = {columns.length, columns.width - done, columns.stride};
    float found[3][TV_VEC_WIDTH];
    tv_vec_store(found[0], normalize_column_powers(x, y, rest, logarithm, &sums, &peaks));
    tv_vec_store(found[1], peaks);
    tv_vec_store(found[2], sums);
    for (int lane = 0; lane < TV_VEC_WIDTH && lane < rest.width; lane++) {
      out_sums[done + lane] = (tv_power_sum){found[0][lane], found[1][lane], found[2][lane]};
    }
  }
}

static void normalize_softmax_row(const float *x, float *y, int64_t length, bool logarithm) {
  if (length <= TV_VEC_WIDTH && !logarithm) {
    const tv_vec all = reduce_load_filled(x, length, tv_vec_broadcast(-INFINITY));
    const tv_vec powers = tv_vec_exp(tv_vec_sub(all, tv_vec_broadcast(tv_vec_max_lane(all))));
    tv_vec_store_partial(y, tv_vec_div(powers, tv_vec_broadcast(tv_vec_sum(powers))), (int)length);
    return;
  }
  const int64_t whole = length - length % TV_VEC_WIDTH;
  const int rest = (int)(length - whole);
  tv_vec sums = tv_vec_zero();
  tv_vec peaks = tv_vec_zero();
  const tv_vec tail =
      normalize_row_powers(x, y, length, normalize_row_max(x, length), logarithm, &sums, &peaks);
  const float sum = tv_vec_sum(sums);
  const tv_vec scale = tv_vec_broadcast(logarithm ? 1 : 1 / sum);
  const tv_vec shift = tv_vec_broadcast(logarithm ? -log1pf(tv_vec_sum(peaks) - 1 + sum) : 0);
  for (int64_t i = 0; i < whole; i += TV_VEC_WIDTH) {
    tv_vec_store(y + i, tv_vec_fma(tv_vec_load(y + i), scale, shift));
  }
  if (rest > 0) {
    tv_vec_store_partial(y + whole, tv_vec_fma(tail, scale, shift), rest);
  }
}

// Up to a vector's worth of columns, side by side.
static void normalize_softmax_columns(const float *x, float *y, tv_columns columns, bool logarithm) {
  const int64_t end = columns.length * columns.stride;
  tv_vec sums = tv_vec_zero();
  tv_vec peaks = tv_vec_zero();
  normalize_column_powers(x, y, columns, logarithm, &sums, &peaks);
  float shifts[TV_VEC_WIDTH];
  tv_vec_store(shifts, tv_vec_add(tv_vec_sub(peaks, tv_vec_broadcast(1)), sums));
  for (int lane = 0; logarithm && lane < TV_VEC_WIDTH; lane++) {
    shifts[lane] = -log1pf(shifts[lane]);
  }
  const tv_vec scale = logarithm ? tv_vec_broadcast(1) : tv_vec_div(tv_vec_broadcast(1), sums);
  const tv_vec shift = logarithm ? tv_vec_load(shifts) : tv_vec_zero();
  for (int64_t i = 0; i < end; i += columns.stride) {
    tv_vec_store_up_to(y + i, tv_vec_fma(tv_vec_load_up_to(y + i, columns.width), scale, shift),
                       columns.width);
  }
}

static void normalize_softmax(const void *x, void *y, tv_columns columns, bool logarithm) {
  if (columns.stride == 1) {
    normalize_softmax_row(x, y, columns.length, logarithm);
    return;
  }
  for (int64_t done = 0; done < columns.width; done += TV_VEC_WIDTH) {
    const tv_columns rest = {columns.length, columns.width - done, columns.stride};
    normalize_softmax_columns((const float *)x + done, (float *)y + done, rest, logarithm);
  }
}

// A vector's worth of rows at a time becomes columns, so that nothing is reduced across lanes.
static void normalize_softmax_short_rows(const float *x, float *y, int64_t rows, int64_t length,
                                         bool logarithm) {
  float columns[TV_SHORT_ROW_VECTORS * TV_VEC_WIDTH * TV_VEC_WIDTH];
  for (int64_t first = 0; first < rows; first += TV_VEC_WIDTH) {
    const int64_t count = tv_min(rows - first, TV_VEC_WIDTH);
    tv_vec square[TV_VEC_WIDTH];
    for (int64_t done = 0; done < length; done += TV_VEC_WIDTH) {
      TV_UNROLL
      for (int i = 0; i < TV_VEC_WIDTH; i++) {
        square[i] = tv_vec_load_up_to(x + (first + tv_min(i, count - 1)) * length + done, length - done);
      }
      tv_vec_transpose(square);
      TV_UNROLL
      for (int i = 0; i < TV_VEC_WIDTH; i++) {
        tv_vec_store(columns + (done + i) * TV_VEC_WIDTH, square[i]);
      }
    }
    normalize_softmax_columns(columns, columns, (tv_columns){length, TV_VEC_WIDTH, TV_VEC_WIDTH}, logarithm);
    for (int64_t done = 0; done < length; done += TV_VEC_WIDTH) {
      TV_UNROLL
      for (int i = 0; i < TV_VEC_WIDTH; i++) {
        square[i] = tv_vec_load(columns + (done + i) * TV_VEC_WIDTH);
      }
      tv_vec_transpose(square);
      TV_UNROLL
      for (int i = 0; i < TV_VEC_WIDTH; i++) {
        if (i < count) {
          tv_vec_store_up_to(y + (first + i) * length + done, square[i], length - done);
        }
      }
    }
  }
}

// The sum of (x - center), or of its squares.
TV_INLINE float normalize_deviations(const float *x, int64_t length, float center, bool squared) {
  const tv_reduce_kind kind = squared ? TV_REDUCE_SQUARES : TV_REDUCE_SUM;
  const tv_vec centers = tv_vec_broadcast(center);
  tv_vec sums[REDUCE_CHAINS] = {tv_vec_zero(), tv_vec_zero(), tv_vec_zero(), tv_vec_zero()};
  int64_t i = 0;
  for (; i + REDUCE_CHAINS * TV_VEC_WIDTH <= length; i += REDUCE_CHAINS * TV_VEC_WIDTH) {
    TV_UNROLL
    for (int chain = 0; chain < REDUCE_CHAINS; chain++) {
      sums[chain] =
          reduce_step(kind, sums[chain], tv_vec_sub(tv_vec_load(x + i + chain * TV_VEC_WIDTH), centers));
    }
  }
  for (; i + TV_VEC_WIDTH <= length; i += TV_VEC_WIDTH) {
    sums[0] = reduce_step(kind, sums[0], tv_vec_sub(tv_vec_load(x + i), centers));
  }
  if (i < length) {
    sums[1] = reduce_step(kind, sums[1], tv_vec_sub(reduce_load_filled(x + i, length - i, centers), centers));
  }
  return tv_vec_sum(tv_vec_add(tv_vec_add(sums[0], sums[1]), tv_vec_add(sums[2], sums[3])));
}

// Returns the sum of the squared deviations from the mean. Where the mean is far larger than those, its own
// rounding matters, and a third pass finds that.
TV_INLINE float normalize_row_moments(const float *x, int64_t length, double *out_mean) {
  const float far = 64;
  const float mean = normalize_deviations(x, length, 0, false) / (float)length;
  const float squares = normalize_deviations(x, length, mean, true);
  *out_mean = mean;
  if (TV_LIKELY(!(mean * mean * (float)length > far * squares))) {
    return squares;
  }
  const float error = normalize_deviations(x, length, mean, false) / (float)length;
  *out_mean += error;
  return fmaxf(squares - error * error * (float)length, 0);
}

static void normalize_layer(const tv_layer_norm *given) {
  const tv_layer_norm norm = *given;
  const float *scale = norm.scale;
  const float *bias = norm.bias;
  for (int64_t row = 0; row < norm.rows; row++) {
    const float *x = (const float *)norm.x + row * norm.length;
    float *y = (float *)norm.y + row * norm.length;
    float mean = 0;
    float inverse = 0;
    if (norm.measured) {
      mean = ((const float *)norm.means)[row];
      inverse = ((const float *)norm.inverse_deviations)[row];
    } else {
      double center = 0;
      const float squares = norm.centered ? normalize_row_moments(x, norm.length, &center)
                                          : normalize_deviations(x, norm.length, 0, true);
      mean = (float)center;
      inverse = 1 / sqrtf(squares / (float)norm.length + norm.epsilon);
    }
    for (int64_t i = 0; i < norm.length; i += TV_VEC_WIDTH) {
      const int64_t count = norm.length - i;
      tv_vec value = tv_vec_mul(tv_vec_sub(tv_vec_load_up_to(x + i, count), tv_vec_broadcast(mean)),
                                tv_vec_broadcast(inverse));
      value = scale != NULL ? tv_vec_mul(value, tv_vec_load_up_to(scale + i, count)) : value;
      value = bias != NULL ? tv_vec_add(value, tv_vec_load_up_to(bias + i, count)) : value;
      tv_vec_store_up_to(y + i, value, count);
    }
    if (norm.means != NULL) {
      ((float *)norm.means)[row] = mean;
    }
    if (norm.inverse_deviations != NULL) {
      ((float *)norm.inverse_deviations)[row] = inverse;
    }
  }
}

static void normalize_moments(const void *data, tv_columns columns, double *out_means, double *out_squares) {
  const float *x = data;
  if (columns.stride == 1) {
    *out_squares = normalize_row_moments(x, columns.length, out_means);
    return;
  }
  const int64_t end = columns.length * columns.stride;
  for (int64_t done = 0; done < columns.width; done += TV_VEC_WIDTH) {
    const int64_t count = columns.width - done;
    tv_vec sums = tv_vec_zero();
    for (int64_t i = done; i < end; i += columns.stride) {
      sums = tv_vec_add(sums, tv_vec_load_up_to(x + i, count));
    }
    // Under a large offset this mean has lost digits, which the sum of the deviations from it gives back.
    const tv_vec rough = tv_vec_div(sums, tv_vec_broadcast((float)columns.length));
    tv_vec squared = tv_vec_zero();
    sums = tv_vec_zero();
    for (int64_t i = done; i < end; i += columns.stride) {
      const tv_vec deviation = tv_vec_sub(tv_vec_load_up_to(x + i, count), rough);
      sums = tv_vec_add(sums, deviation);
      squared = reduce_step(TV_REDUCE_SQUARES, squared, deviation);
    }
    float means[TV_VEC_WIDTH];
    float deviations[TV_VEC_WIDTH];
    float squares[TV_VEC_WIDTH];
    tv_vec_store(means, rough);
    tv_vec_store(deviations, sums);
    tv_vec_store(squares, squared);
    for (int lane = 0; lane < TV_VEC_WIDTH && lane < count; lane++) {
      const double correction = deviations[lane] / (double)columns.length;
      out_means[done + lane] = means[lane] + correction;
      out_squares[done + lane] = squares[lane] - correction * deviations[lane];
    }
  }
}

static void normalize_affine(const void *source, void *target, tv_columns columns,
                             const tv_column_affine *affine) {
  const float *x = source;
  float *y = target;
  const float *means = affine->means;
  const float *scales = affine->scales;
  const float *shifts = affine->shifts;
  if (columns.stride == 1) {
    const tv_vec mean = tv_vec_broadcast(*means);
    const tv_vec scale = tv_vec_broadcast(*scales);
    const tv_vec shift = tv_vec_broadcast(*shifts);
    for (int64_t i = 0; i < columns.length; i += TV_VEC_WIDTH) {
      const tv_vec centered = tv_vec_sub(tv_vec_load_up_to(x + i, columns.length - i), mean);
      tv_vec_store_up_to(y + i, tv_vec_fma(centered, scale, shift), columns.length - i);
    }
    return;
  }
  for (int64_t row = 0; row < columns.length; row++) {
    for (int64_t i = 0; i < columns.width; i += TV_VEC_WIDTH) {
      const int64_t count = columns.width - i;
      const int64_t place = row * columns.stride + i;
      const tv_vec centered =
          tv_vec_sub(tv_vec_load_up_to(x + place, count), tv_vec_load_up_to(means + i, count));
      tv_vec_store_up_to(
          y + place,
          tv_vec_fma(centered, tv_vec_load_up_to(scales + i, count), tv_vec_load_up_to(shifts + i, count)),
          count);
    }
  }
}

static const tv_micro_normalize normalize_table = {.softmax = normalize_softmax,
                                                   .softmax_short_rows = normalize_softmax_short_rows,
                                                   .powers = normalize_powers,
                                                   .layer_norm = normalize_layer,
                                                   .moments = normalize_moments,
                                                   .affine = normalize_affine,
                                                   .softmax_to_bytes = normalize_byte_softmax,
                                                   .add_byte_columns = normalize_byte_add_columns};
