// Sorting, for every dtype at once: a number becomes an unsigned key of the same order, and keys are sorted.
#pragma once

#include <string.h>

#include "base/threads.h"
#include "tensor/dtype.h"

typedef struct tv_ranked {
  uint64_t key;
  int64_t index;
} tv_ranked;

// The two zeros share a key, and so do all NaNs, which come last.
static inline uint32_t tv_float_key(float value) {
  const float folded = value + 0.0F;
  uint32_t bits = 0;
  memcpy(&bits, &folded, sizeof bits);
  const uint32_t flips = (0 - (bits >> 31)) | 1U << 31;
  return value == value ? bits ^ flips : UINT32_MAX;
}

// The keys of `count` real numbers or bools that lie `stride` elements apart.
void tv_ranking_keys(tv_dtype dtype, const void *source, int64_t stride, int64_t count, uint64_t *out_keys);

// Sorts by rising key; equal keys keep their order. `spare` has room for `count` items too. If the pace
// stops, some items may be there twice in place of others.
void tv_ranking_sort(tv_ranked *items, tv_ranked *spare, int64_t count, tv_pace *pace);
