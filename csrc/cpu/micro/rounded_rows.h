// Rows of floats that are rounded to bytes as a model runs, to be multiplied by the strips of blocks.h.
//
// A row is cut into the same blocks as the weights, and each block spans its own range:
//
//   x = scale * (code - zero)          for a signed code from -127 to 127
//
// So an outlier coarsens only its own block, and no row depends on another. Zero is always exact. A block
// that holds a NaN or an infinity makes NaN of all that it is summed into.
//
// A rounded row is the codes of all its blocks, and then a tv_block_terms for each block. The last block is
// filled up with codes of 0. Under 4-bit weights each eight codes lie as the halves of a word of weights
// do: first the even ones, and then the odd ones.
#pragma once

#include "cpu/micro/blocks.h"

typedef struct tv_block_terms {
  float scale;
  float minus_sum;   // of the codes
  float minus_zero;  // It is 0, and the range is symmetric, unless the strips have `sums`.
} tv_block_terms;

static inline int64_t tv_rounded_code_bytes(const tv_block_layout *layout) {
  return tv_block_count(layout) * layout->block;
}

// Bytes of 0 are a row of zeros.
static inline int64_t tv_rounded_row_bytes(const tv_block_layout *layout) {
  return tv_block_count(layout) * (layout->block + (int64_t)sizeof(tv_block_terms));
}

// The same columns of some rows. They start at a whole block, and end at one or with the row.
typedef struct tv_rounding {
  const tv_block_layout *layout;
  int64_t rows;
  int64_t first_column;
  int64_t end_column;
  const float *x;  // at the first of those columns
  int64_t x_stride;
  int8_t *y;  // at the start of the first row; the others follow without gaps
} tv_rounding;
