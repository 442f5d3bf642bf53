// The body of pixels.h.
#pragma once

#include "base/checked.h"
#include "cpu/micro/narrow_body.h"
#include "cpu/micro/pixels.h"
#include "cpu/micro/sum.h"

TV_INLINE tv_vec pixels_load(tv_dtype dtype, const void *data, int64_t offset, int64_t count) {
  return dtype == TV_FLOAT32 ? tv_vec_load_up_to((const float *)data + offset, count)
                             : narrow_load(dtype, (const uint16_t *)data + offset, count);
}

TV_INLINE void pixels_convert_vector(tv_pixels x, const float *gate, tv_pixels y, bool native, int64_t pixel,
                                     int64_t i, int64_t lanes) {
  tv_vec value = pixels_load(x.dtype, x.data, pixel * x.stride + i, lanes);
  if (gate != NULL) {
    value = tv_vec_mul(value, tv_vec_load_up_to(gate + i, lanes));
  }
  if (y.dtype == TV_FLOAT32) {
    tv_vec_store_up_to((float *)y.data + pixel * y.stride + i, value, lanes);
  } else {
    narrow_store(y.dtype, native, (uint16_t *)y.data + pixel * y.stride + i, value, lanes);
  }
}

TV_INLINE void pixels_convert_all(tv_pixels x, const float *gate, tv_pixels y, int64_t count,
                                  int64_t channels) {
  const bool native = narrow_is_native(y.dtype);
  for (int64_t pixel = 0; pixel < count; pixel++) {
    int64_t i = 0;
    for (; i + TV_VEC_WIDTH <= channels; i += TV_VEC_WIDTH) {
      pixels_convert_vector(x, gate, y, native, pixel, i, TV_VEC_WIDTH);
    }
    if (i < channels) {
      pixels_convert_vector(x, gate, y, native, pixel, i, (channels - i) & (TV_VEC_WIDTH - 1));
    }
  }
}

static void pixels_convert(const tv_pixels *x, const float *gate, const tv_pixels *y, int64_t count,
                           int64_t channels) {
  if (gate == NULL && x->stride == channels && y->stride == channels) {
    channels *= count;
    count = 1;
  }
  if (gate == NULL && count == 1 && x->dtype == TV_FLOAT32 && y->dtype != TV_FLOAT32) {
    narrow_round(y->dtype, narrow_is_native(y->dtype), x->data, y->data, channels);
  } else if (gate == NULL && count == 1 && x->dtype != TV_FLOAT32 && y->dtype == TV_FLOAT32) {
    narrow_widen(x->dtype, x->data, y->data, channels);
  } else if (gate != NULL && x->dtype == TV_FLOAT32 && y->dtype == TV_FLOAT32) {
    pixels_convert_all((tv_pixels){TV_FLOAT32, x->data, x->stride}, gate,
                       (tv_pixels){TV_FLOAT32, y->data, y->stride}, count, channels);
  } else {
    pixels_convert_all(*x, gate, *y, count, channels);
  }
}

static void pixels_round_to_float16(const tv_pixels *x, int64_t count, int64_t channels) {
  for (int64_t pixel = 0; pixel < count; pixel++) {
    float *values = (float *)x->data + pixel * x->stride;
    for (int64_t i = 0; i < channels; i += TV_VEC_WIDTH) {
      uint16_t halves[TV_VEC_WIDTH];
      tv_vec_store_float16(halves, tv_vec_load_up_to(values + i, channels - i));
      tv_vec_store_up_to(values + i, tv_vec_load_float16(halves), channels - i);
    }
  }
}

enum { PIXELS_SUMMED = 4 };  // vectors side by side

// So many whole vectors from channel `first`, or one of so many lanes.
TV_INLINE void pixels_sum_vectors(tv_pixels x, int64_t count, int64_t first, int vectors, int64_t lanes,
                                  float *out_sums) {
  tv_vec even[PIXELS_SUMMED];
  tv_vec odd[PIXELS_SUMMED];
  TV_UNROLL
  for (int64_t v = 0; v < vectors; v++) {
    even[v] = tv_vec_zero();
    odd[v] = count % 2 == 1 ? pixels_load(x.dtype, x.data, first + v * TV_VEC_WIDTH, lanes) : tv_vec_zero();
  }
  for (int64_t pixel = count % 2; pixel < count; pixel += 2) {
    TV_UNROLL
    for (int64_t v = 0; v < vectors; v++) {
      const int64_t offset = pixel * x.stride + first + v * TV_VEC_WIDTH;
      even[v] = tv_vec_add(even[v], pixels_load(x.dtype, x.data, offset, lanes));
      odd[v] = tv_vec_add(odd[v], pixels_load(x.dtype, x.data, offset + x.stride, lanes));
    }
  }
  TV_UNROLL
  for (int64_t v = 0; v < vectors; v++) {
    tv_vec_store_up_to(out_sums + first + v * TV_VEC_WIDTH, tv_vec_add(even[v], odd[v]), lanes);
  }
}

static void pixels_sum_in_blocks(const tv_pixels *x, int64_t count, int64_t channels, float *out_sums) {
  for (int64_t i = 0; i < channels; i += TV_VEC_WIDTH) {
    tv_vec total = tv_vec_zero();
    tv_vec block = tv_vec_zero();
    for (int64_t pixel = 0; pixel < count; block = tv_vec_carry(&total, block)) {
      for (const int64_t end = tv_min(pixel + TV_SUM_BLOCK, count); pixel < end; pixel++) {
        block = tv_vec_add(block, pixels_load(x->dtype, x->data, pixel * x->stride + i, channels - i));
      }
    }
    tv_vec_store_up_to(out_sums + i, total, channels - i);
  }
}

static void pixels_sum(const tv_pixels *x, int64_t count, int64_t channels, float *out_sums) {
  if (count > (int64_t)4 * TV_SUM_BLOCK) {
    pixels_sum_in_blocks(x, count, channels, out_sums);
    return;
  }
  const tv_pixels floats = {TV_FLOAT32, x->data, x->stride};
  const int64_t several = (int64_t)PIXELS_SUMMED * TV_VEC_WIDTH;
  int64_t i = 0;
  for (; i + several <= channels && x->dtype == TV_FLOAT32; i += several) {
    pixels_sum_vectors(floats, count, i, PIXELS_SUMMED, TV_VEC_WIDTH, out_sums);
  }
  for (; i + TV_VEC_WIDTH <= channels && x->dtype == TV_FLOAT32; i += TV_VEC_WIDTH) {
    pixels_sum_vectors(floats, count, i, 1, TV_VEC_WIDTH, out_sums);
  }
  for (; i < channels; i += TV_VEC_WIDTH) {
    pixels_sum_vectors(*x, count, i, 1, channels - i, out_sums);
  }
}

static void pixels_scale_panel(const float *panel, const float *factors, int split_k, int64_t rows,
                               int64_t width, float *target) {
  for (int64_t row = 0; row < rows; row++, factors += split_k) {
    tv_vec factor = tv_vec_broadcast(*factors);
    TV_UNROLL
    for (int power = 1; power <= 3; power++) {
      if (split_k == 1 << power && 1 << power <= TV_VEC_WIDTH) {
        factor = tv_vec_broadcast_run(factors, 1 << power);
      }
    }
    for (int64_t i = row * width; i < (row + 1) * width; i += TV_VEC_WIDTH) {
      tv_vec_store(target + i, tv_vec_mul(tv_vec_load(panel + i), factor));
    }
  }
}

static const tv_micro_pixels pixels_table = {.scale_panel = pixels_scale_panel,
                                             .convert = pixels_convert,
                                             .round_to_float16 = pixels_round_to_float16,
                                             .sum = pixels_sum};
