// Reductions: along rows, and over windows of rows. A NaN among the operands gives a NaN.
#pragma once

#include <stdbool.h>
#include <stdint.h>

#include "cpu/micro/micro.h"

typedef enum tv_reduce_kind {
  TV_REDUCE_SUM,
  TV_REDUCE_MAX,
  TV_REDUCE_MIN,
  TV_REDUCE_MAGNITUDES,  // their sum
  TV_REDUCE_SQUARES,     // their sum
  TV_REDUCE_KIND_COUNT,
} tv_reduce_kind;

// One output's window along a line: `count` taps from `offset` on. Its result is multiplied by `scale`.
typedef struct tv_reduce_taps {
  int64_t offset;
  int64_t count;
  float scale;
} tv_reduce_taps;

// For each output o and each i below `width`:
//
//   y[o * (width + y_gap) + i] =
//       scale * taps[o].scale * reduction over l, t of x[lines[l] + taps[o].offset + t * step + i]
//
// That is a row of channels-last pooling; with one line and one output, it reduces a matrix's columns.
typedef struct tv_reduce_windows {
  tv_reduce_kind kind;
  const float *x;
  const int64_t *lines;
  int64_t line_count;
  const tv_reduce_taps *taps;
  int64_t output_count;
  int64_t step;
  int64_t width;
  float scale;
  float *y;
  int64_t y_gap;
} tv_reduce_windows;

// y[o * (width + y_gap) + i] = sum over t of weights[o * tap_count + t] * x[offsets[o * tap_count + t] + i]
typedef struct tv_reduce_blend {
  const void *x;
  const int64_t *offsets;
  const double *weights;
  int64_t tap_count;
  int64_t output_count;
  int64_t width;
  void *y;
  int64_t y_gap;
} tv_reduce_blend;

typedef struct tv_micro_reduce {
  // y[r] = scale * reduction of the r-th of `rows` dense rows.
  void (*rows)(tv_reduce_kind kind, const float *x, int64_t rows, int64_t length, float scale, float *y);
  void (*windows)(const tv_reduce_windows *windows);
  void (*blend)(const tv_reduce_blend *blend);  // on floats
  // The first or last place of `value`, which must be there. A NaN matches a NaN.
  int64_t (*find)(const float *x, int64_t length, float value, bool last);
  // For each of `width` columns, the row of its first or last extreme. A NaN beats every number. It
  // counts rows in floats, so there are at most 2^24.
  void (*locate)(const float *x, int64_t length, int64_t stride, int64_t width, bool smallest, bool last,
                 int64_t *out_places);
} tv_micro_reduce;
