// Copies on one thread that stay interruptible however long they are. If the pace stops, the rest of the
// target is left as it was.
#pragma once

#include <string.h>

#include "base/threads.h"
#include "tensor/dtype.h"

static inline void tv_paced_copy(tv_pace *pace, void *target, const void *source, size_t bytes) {
  TV_FOR_PIECES (first, length, (int64_t)bytes, 1, pace) {
    memcpy((char *)target + first, (const char *)source + first, (size_t)length);
  }
}

static inline void tv_paced_zero(tv_pace *pace, void *target, size_t bytes) {
  TV_FOR_PIECES (first, length, (int64_t)bytes, 1, pace) {
    memset((char *)target + first, 0, (size_t)length);
  }
}

// As tv_dtype_convert.
static inline void tv_paced_convert(tv_pace *pace, int64_t count, tv_dtype from, const void *source,
                                    int64_t source_stride, tv_dtype to, void *target, int64_t target_stride) {
  TV_FOR_PIECES (first, length, count, 1, pace) {
    tv_dtype_convert(length, from,
                     (const char *)source + first * source_stride * (int64_t)tv_dtype_size(from),
                     source_stride, to, (char *)target + first * target_stride * (int64_t)tv_dtype_size(to),
                     target_stride);
  }
}
