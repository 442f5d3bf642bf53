// Exact products of unsigned bytes and signed bytes, summed in 32 bits that wrap.
//
// These microkernels have tables of their own, because the instructions that suit them come and go apart from
// the float ones. dot_body.h is written once, and each dot_*.c gives it one processor's primitives.
//
// The depth goes in steps of four bytes. A panel of B holds, for each step, four bytes of each column.
#pragma once

#include <stdint.h>

enum {
  TV_DOT_STEP = 4,
  TV_DOT_COLUMNS = 64,   // No panel is wider. Rows of sums are this far apart.
  TV_DOT_ROWS = 24,      // The most rows in one call.
  TV_DOT_OVERREAD = 16,  // Bytes that must be readable past a run that is not whole steps, or whole vectors.
};

typedef struct tv_dot_block {
  // A row of A is `segment_count` runs of `segment_length` bytes, at these offsets from the row's start.
  const uint8_t *a;
  const int64_t *rows;
  int64_t row_count;
  const int64_t *segments;
  int64_t segment_count;
  int64_t segment_length;  // Both are at least 1.

  const void *b;    // Each segment is padded with zeros to whole steps.
  int64_t b_width;  // Columns in the panel: whole vectors.
  int64_t columns;  // Those that are wanted.
  // For each step: whether two neighbouring weights are so large that their products may overflow 16 bits.
  const uint8_t *large_steps;
  uintptr_t prefetch;  // What a later call will read; need not be readable.

  const int32_t *starts;  // For each column, what its sums start from.
  int32_t *sums;          // TV_DOT_ROWS by TV_DOT_COLUMNS.
} tv_dot_block;

// Multiplies in 16-bit lanes, which is faster for a panel that has many large steps. Such a panel has the
// middle two bytes of each column's step swapped, and the byte before it must be readable.
typedef struct tv_dot_wide {
  void (*widen)(const uint8_t *a, int64_t count, int16_t *wide);
  // Reads `wide` in place of the block's A, at the same offsets.
  void (*multiply)(const tv_dot_block *block, const int16_t *wide);
} tv_dot_wide;

typedef struct tv_dot {
  const char *name;
  int lanes;
  int panel_width;
  int a_offset;             // What `multiply` subtracts from each byte of A.
  const tv_dot_wide *wide;  // NULL unless `multiply` reads `large_steps`.
  void (*multiply)(const tv_dot_block *block);
  // Column c reads byte c of each segment. B has a row of int32 for each segment, from which the columns'
  // zero points are subtracted.
  void (*depthwise)(const tv_dot_block *block, const int32_t *zero_points);
  // The sum of each row's bytes.
  void (*sum_rows)(const tv_dot_block *block, int32_t *out_sums);
  // sums[r][c] -= row_factors[r] * column_factors[c]
  void (*subtract_outer)(const tv_dot_block *block, const int32_t *row_factors,
                         const int32_t *column_factors);
  // y[i] = table[x[i]]. `y` may be `x`.
  void (*look_up)(const uint8_t *table, const uint8_t *x, int64_t count, uint8_t *y);
} tv_dot;

// The best table that goes with tv_micro_get().
const tv_dot *tv_dot_get(void);
