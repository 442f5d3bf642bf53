// The loops under tv_tensor_copy, for kernels that gather and scatter tiles of their own. `size` is that of a
// dtype, strides count elements, and source and target do not overlap.
#pragma once

#include <stddef.h>
#include <stdint.h>

typedef struct tv_copy_strides {
  int64_t row;
  int64_t element;
} tv_copy_strides;

void tv_copy_row(int64_t count, size_t size, const void *source, int64_t source_stride, void *target,
                 int64_t target_stride);
// Meant for a tile that fits the cache, if it is a transposition.
void tv_copy_rows(int64_t rows, int64_t count, size_t size, const void *source,
                  tv_copy_strides source_strides, void *target, tv_copy_strides target_strides);
