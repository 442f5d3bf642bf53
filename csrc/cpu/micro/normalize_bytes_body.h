// The functions of normalize.h that read or write bytes.
#pragma once

#include "base/checked.h"
#include "cpu/micro/normalize.h"
#include "cpu/simd/vec_math.h"

// Each stage goes over several rows, so that one row's work hides the wait for another's sum across lanes.
enum { NORMALIZE_BYTE_ROWS = 8, NORMALIZE_BYTE_RUN = 4 };

// A row is `whole` elements in whole vectors, and then the lanes of `rest`, if it is longer.
typedef struct normalize_byte_cut {
  int64_t length;
  int64_t whole;
  tv_mask rest;
} normalize_byte_cut;

TV_INLINE float normalize_byte_largest(const float *x, normalize_byte_cut cut) {
  tv_vec largest = tv_vec_select(cut.rest, tv_vec_load(x + cut.whole), tv_vec_broadcast(-INFINITY));
  for (int64_t i = 0; i < cut.whole; i += TV_VEC_WIDTH) {
    largest = tv_vec_max(largest, tv_vec_load(x + i));
  }
  return tv_vec_max_lane(largest);
}

// As tv_vec_exp_flushed, for an argument that is never positive.
TV_INLINE tv_vec normalize_byte_power(const float *x, float largest) {
  const tv_vec shifted = tv_vec_sub(tv_vec_load(x), tv_vec_broadcast(largest));
  return tv_vec_boosted_exp(tv_vec_max(tv_vec_broadcast(-87.3F), shifted), 0);
}

// Stores the powers of the whole vectors, and gives the rest.
TV_INLINE float normalize_byte_add_powers(float *x, normalize_byte_cut cut, float largest, tv_vec *out_rest) {
  *out_rest = tv_vec_zero();
  if (cut.whole < cut.length) {
    *out_rest = tv_vec_select(cut.rest, normalize_byte_power(x + cut.whole, largest), tv_vec_zero());
  }
  tv_vec sums = *out_rest;
  for (int64_t i = 0; i < cut.whole; i += TV_VEC_WIDTH) {
    const tv_vec power = normalize_byte_power(x + i, largest);
    tv_vec_store(x + i, power);
    sums = tv_vec_add(sums, power);
  }
  return tv_vec_sum(sums);
}

TV_INLINE tv_vec normalize_byte_steps(tv_vec power, float factor, int32_t zero_point) {
  return tv_vec_min(tv_vec_broadcast((float)(UINT8_MAX - zero_point)),
                    tv_vec_mul(power, tv_vec_broadcast(factor)));
}

TV_INLINE void normalize_byte_store(const float *x, tv_vec rest, normalize_byte_cut cut, float factor,
                                    int32_t zero_point, uint8_t *y) {
  const int64_t span = (int64_t)NORMALIZE_BYTE_RUN * TV_VEC_WIDTH;
  int64_t i = 0;
  for (; i + span <= cut.whole; i += span) {
    tv_vec steps[NORMALIZE_BYTE_RUN];
    TV_UNROLL
    for (int64_t v = 0; v < NORMALIZE_BYTE_RUN; v++) {
      steps[v] = normalize_byte_steps(tv_vec_load(x + i + v * TV_VEC_WIDTH), factor, zero_point);
    }
    tv_vec_store_byte_run(y + i, steps, NORMALIZE_BYTE_RUN, zero_point);
  }
  for (; i < cut.length; i += TV_VEC_WIDTH) {
    tv_vec_store_bytes(y + i,
                       normalize_byte_steps(i < cut.whole ? tv_vec_load(x + i) : rest, factor, zero_point),
                       zero_point);
  }
}

static void normalize_byte_softmax(const tv_byte_softmax *given) {
  const tv_byte_softmax job = *given;  // A copy, which the stores cannot alias.
  const int64_t odd = job.length % TV_VEC_WIDTH;
  const normalize_byte_cut cut = {job.length, job.length - odd,
                                  tv_vec_less(tv_vec_lanes(), tv_vec_broadcast((float)odd))};
  for (int64_t first = 0; first < job.rows; first += NORMALIZE_BYTE_ROWS) {
    const int64_t rows = tv_min(NORMALIZE_BYTE_ROWS, job.rows - first);
    float *x = job.x + first * job.length;
    float numbers[NORMALIZE_BYTE_ROWS];
    tv_vec rests[NORMALIZE_BYTE_ROWS];
    for (int64_t row = 0; row < rows; row++) {
      numbers[row] = normalize_byte_largest(x + row * job.length, cut);
    }
    for (int64_t row = 0; row < rows; row++) {
      numbers[row] =
          1 / normalize_byte_add_powers(x + row * job.length, cut, numbers[row], &rests[row]) / job.scale;
    }
    for (int64_t row = 0; row < rows; row++) {
      uint8_t *y = job.y + (first + row) * job.y_stride;
      if (isnan(numbers[row])) {
        memset(y, 0, (size_t)job.length);
      } else {
        normalize_byte_store(x + row * job.length, rests[row], cut, numbers[row], job.zero_point, y);
      }
    }
  }
}

TV_INLINE void normalize_byte_add_run(int64_t vectors, const uint8_t *x, int64_t rows, int64_t stride,
                                      uint32_t *sums) {
  tv_words totals[NORMALIZE_BYTE_RUN] = {0};
  for (int64_t row = 0; row < rows; row++) {
    TV_UNROLL
    for (int64_t v = 0; v < vectors; v++) {
      totals[v] += tv_words_load_uint8(x + row * stride + v * TV_VEC_WIDTH);
    }
  }
  TV_UNROLL
  for (int64_t v = 0; v < vectors; v++) {
    tv_words_store(sums + v * TV_VEC_WIDTH, tv_words_load(sums + v * TV_VEC_WIDTH) + totals[v]);
  }
}

static void normalize_byte_add_columns(const uint8_t *x, tv_columns block, uint32_t *sums) {
  const int64_t rows = block.length;
  const int64_t columns = block.width;
  const int64_t stride = block.stride;
  const int64_t span = (int64_t)NORMALIZE_BYTE_RUN * TV_VEC_WIDTH;
  int64_t column = 0;
  for (; column + span <= columns; column += span) {
    normalize_byte_add_run(NORMALIZE_BYTE_RUN, x + column, rows, stride, sums + column);
  }
  for (; column + TV_VEC_WIDTH <= columns; column += TV_VEC_WIDTH) {
    normalize_byte_add_run(1, x + column, rows, stride, sums + column);
  }
  if (column < columns && column > 0) {
    // The last vector overlaps the one before.
    uint32_t last[TV_VEC_WIDTH] = {0};
    normalize_byte_add_run(1, x + columns - TV_VEC_WIDTH, rows, stride, last);
    for (; column < columns; column++) {
      sums[column] += last[TV_VEC_WIDTH - (columns - column)];
    }
  }
  for (; column < columns; column++) {
    for (int64_t row = 0; row < rows; row++) {
      sums[column] += x[row * stride + column];
    }
  }
}
