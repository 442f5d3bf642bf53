// The body of token.h.
#pragma once

#include "cpu/micro/token.h"
#include "cpu/simd/vec.h"

static void token_rotate(const tv_rotation *rotation, const float *x, const float *cos, const float *sin,
                         float *y) {
  const int64_t pairs = rotation->pairs;
  const float *b_cos = cos + rotation->b_offset;
  const float *b_sin = sin + rotation->b_offset;
  if (rotation->interleaved) {
    for (int64_t i = 0; i < pairs; i++) {
      const float a = x[2 * i];
      const float b = x[2 * i + 1];
      y[2 * i] = a * cos[i] - b * sin[i];
      y[2 * i + 1] = b * b_cos[i] + a * b_sin[i];
    }
    return;
  }
  for (int64_t i = 0; i < pairs; i += TV_VEC_WIDTH) {
    const int64_t count = pairs - i;
    const tv_vec a = tv_vec_load_up_to(x + i, count);
    const tv_vec b = tv_vec_load_up_to(x + pairs + i, count);
    const tv_vec new_a = tv_vec_sub(tv_vec_mul(a, tv_vec_load_up_to(cos + i, count)),
                                    tv_vec_mul(b, tv_vec_load_up_to(sin + i, count)));
    const tv_vec new_b = tv_vec_add(tv_vec_mul(b, tv_vec_load_up_to(b_cos + i, count)),
                                    tv_vec_mul(a, tv_vec_load_up_to(b_sin + i, count)));
    tv_vec_store_up_to(y + i, new_a, count);
    tv_vec_store_up_to(y + pairs + i, new_b, count);
  }
}

static void token_multiply(const float *x, const float *factors, float *y, int64_t count) {
  for (int64_t i = 0; i < count; i += TV_VEC_WIDTH) {
    const tv_vec product =
        tv_vec_mul(tv_vec_load_up_to(x + i, count - i), tv_vec_load_up_to(factors + i, count - i));
    tv_vec_store_up_to(y + i, product, count - i);
  }
}

static void token_combine(tv_token_matrix memory, const float *weights, float scale, float shift, float *y) {
  for (int64_t i = 0; i < memory.columns; i += TV_VEC_WIDTH) {
    tv_vec sum = tv_vec_zero();
    for (int64_t row = 0; row < memory.rows; row++) {
      const tv_vec stored = tv_vec_load_up_to(memory.data + row * memory.stride + i, memory.columns - i);
      sum = tv_vec_fma(tv_vec_broadcast(weights[row]), stored, sum);
    }
    tv_vec_store_up_to(y + i, tv_vec_fma(sum, tv_vec_broadcast(scale), tv_vec_broadcast(shift)),
                       memory.columns - i);
  }
}

static void token_remember(tv_token_matrix memory, const float *decay, const float *key, const float *value) {
  for (int64_t row = 0; row < memory.rows; row++) {
    float *stored = memory.data + row * memory.stride;
    for (int64_t i = 0; i < memory.columns; i += TV_VEC_WIDTH) {
      const int64_t count = memory.columns - i;
      const tv_vec kept = tv_vec_mul(tv_vec_broadcast(decay[row]), tv_vec_load_up_to(stored + i, count));
      tv_vec_store_up_to(stored + i,
                         tv_vec_fma(tv_vec_broadcast(key[row]), tv_vec_load_up_to(value + i, count), kept),
                         count);
    }
  }
}

static const tv_micro_token token_table = {
    .rotate = token_rotate,
    .multiply = token_multiply,
    .combine = token_combine,
    .remember = token_remember,
};
