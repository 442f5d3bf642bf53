// How attention's microkernels read their operands.
#pragma once

#include "base/checked.h"
#include "cpu/micro/attention.h"
#include "cpu/micro/narrow_body.h"

enum { ATTENTION_LINE_FLOATS = 16 };

TV_INLINE int64_t attention_bytes(tv_dtype dtype, int64_t count) {
  return count * (int64_t)(dtype == TV_FLOAT32 ? sizeof(float) : sizeof(uint16_t));
}

// Fetches from `data`, whose rows lie like `like`'s.
static inline void attention_prefetch_rows(const void *data, tv_attention_rows like, int64_t first,
                                           int64_t count, int64_t depth) {
  const int64_t bytes = attention_bytes(like.dtype, depth);
  for (int64_t row = first; row < first + count; row++) {
    for (int64_t byte = 0; byte < bytes; byte += ATTENTION_LINE_FLOATS * sizeof(float)) {
      tv_prefetch((uintptr_t)data + row * like.stride + byte);
    }
  }
}

// `count` elements of a row from `first` on, or a vector's worth.
TV_INLINE tv_vec attention_load(tv_dtype dtype, const void *row, int64_t first, int64_t count) {
  return dtype == TV_FLOAT32 ? tv_vec_load_up_to((const float *)row + first, count)
                             : narrow_load(dtype, (const uint16_t *)row + first, count);
}

// The largest magnitude in some rows, or infinity if there is a NaN.
static inline float attention_magnitude(tv_attention_rows rows, int64_t first, int64_t end, int64_t depth) {
  enum { AT_ONCE = 4 };
  tv_vec largest[AT_ONCE] = {0};
  tv_vec zeros[AT_ONCE] = {0};  // unless an element is not finite
  for (int64_t row = first; row < end; row += AT_ONCE) {
    for (int64_t step = 0; step < depth; step += TV_VEC_WIDTH) {
      TV_UNROLL
      for (int i = 0; i < AT_ONCE; i++) {
        const tv_vec x =
            attention_load(rows.dtype, tv_attention_row(rows, tv_min(row + i, end - 1)), step, depth - step);
        largest[i] = tv_vec_max(largest[i], tv_vec_abs(x));
        zeros[i] = tv_vec_fma(x, tv_vec_zero(), zeros[i]);
      }
    }
  }
  if (tv_vec_sum(tv_vec_add(tv_vec_add(zeros[0], zeros[1]), tv_vec_add(zeros[2], zeros[3]))) != 0) {
    return INFINITY;
  }
  return tv_vec_max_lane(tv_vec_max(tv_vec_max(largest[0], largest[1]), tv_vec_max(largest[2], largest[3])));
}

static inline float attention_largest_scale(const float *scales, int64_t first, int64_t end) {
  return attention_magnitude((tv_attention_rows){scales + first, 0, TV_FLOAT32}, 0, 1, end - first);
}
