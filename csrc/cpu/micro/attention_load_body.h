// How attention's microkernels read their operands.
#pragma once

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
