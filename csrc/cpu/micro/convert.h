// The common conversions between dtypes, with the results of tv_dtype_convert.
#pragma once

#include "cpu/micro/micro.h"
#include "tensor/dtype.h"

// Both sides are contiguous, and do not overlap.
typedef void (*tv_converter)(int64_t count, const void *restrict source, void *restrict target);

typedef struct tv_micro_convert {
  tv_converter (*find)(tv_dtype from, tv_dtype to);  // NULL for a pair that has no vector code.
} tv_micro_convert;
