// Lets a kernel compute in a wider type than its tensors hold, without a wide copy of any of them. It takes a
// block at a time through a buffer that stays in the cache. A tensor of the wide type is used where it lies.
#pragma once

#include "backend/kernel.h"
#include "cpu/micro/normalize.h"

typedef struct tv_staging {
  tv_dtype dtype;  // To compute in.
  void *buffer;    // With room for a block, if any tensor is of another type.
} tv_staging;

// A block, in the type to compute in.
typedef struct tv_staged {
  void *data;
  int64_t stride;
} tv_staged;

// The bytes of a buffer for `count` elements of this tensor, a multiple of TV_ALIGNMENT. Zero if it needs
// none, or is NULL.
size_t tv_staging_bytes(const tv_tensor *tensor, tv_dtype dtype, int64_t count);

// These take the block whose first element is at `offset`. The first says where to compute a block of an
// output, from where the last stores it.
tv_staged tv_staging_room(tv_staging stage, const tv_tensor *tensor, int64_t offset, tv_columns block);
tv_staged tv_staging_read(tv_staging stage, const tv_tensor *tensor, int64_t offset, tv_columns block);
void tv_staging_write(tv_staging stage, const tv_tensor *tensor, int64_t offset, tv_columns block);

// The block of `count` neighbouring elements.
static inline tv_columns tv_dense_run(int64_t count) {
  return (tv_columns){count, 1, 1};
}

// For a kernel with `floats_as`: these spare an operand the engine's conversion, if it is present. A constant
// is left alone, since it is converted only once.
void tv_staging_keep_input(tv_resize *resize, int input);
void tv_staging_keep_output(tv_resize *resize, int output);

// Converts a block, on the calling thread.
void tv_staging_convert(int64_t rows, int64_t columns, tv_dtype from, tv_staged source, tv_dtype to,
                        tv_staged target);
