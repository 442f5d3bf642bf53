// The layout of weights that are 4-bit or 8-bit codes: weight = scale * (code - zero), where each column
// has a scale and a zero for each block of its depth.
//
// A strip is one vector's worth of columns, block after block, so that a product streams it once. A block is
//
//   a float32 scale for each column
//   a zero for each column, less half the codes' range: int8, or float32 if `float_zeros`
//   if there are `sums`, a float32 for each column: the sum of its codes, each less the zero
//   rows of 32-bit words, one for each column, that hold consecutive codes from the low bits up
#pragma once

#include <stdbool.h>
#include <stdint.h>

// A kernel that streams strips prefetches so far ahead, which keeps enough lines in flight to cover the
// latency of memory.
enum { TV_BLOCKS_AHEAD_BYTES = 4096 };

typedef struct tv_block_layout {
  int64_t bits;   // 4 or 8
  int64_t block;  // a multiple of 8
  int64_t depth;  // the last block is stored whole, however much of it this leaves unused
  int64_t float_zeros;
  int64_t sums;  // for an A that has zero points: see rounded_rows.h. The zeros are then floats.
  int64_t taps;  // if above 1, a strip holds so many of these depths in turn, one for each segment of A
} tv_block_layout;

static inline int64_t tv_block_count(const tv_block_layout *layout) {
  return (layout->depth + layout->block - 1) / layout->block;
}

// These two count bytes for one column.
static inline int64_t tv_block_header_bytes(const tv_block_layout *layout) {
  return (int64_t)(sizeof(float) + (layout->float_zeros ? sizeof(float) : sizeof(int8_t)) +
                   (layout->sums ? sizeof(float) : 0));
}

static inline int64_t tv_block_bytes(const tv_block_layout *layout) {
  return tv_block_header_bytes(layout) + layout->block * layout->bits / 8;
}

static inline int64_t tv_block_strip_bytes(const tv_block_layout *layout, int64_t vector_width) {
  return (layout->taps > 1 ? layout->taps : 1) * tv_block_count(layout) * tv_block_bytes(layout) *
         vector_width;
}

// The floats of a row of A as the streaming kernels read it: each block, and then its sum.
static inline int64_t tv_block_prepared_count(const tv_block_layout *layout) {
  return tv_block_count(layout) * (layout->block + 1);
}
