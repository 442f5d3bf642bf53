// Softmax and the normalisations. Everywhere, `y` may be `x`.
//
// Variances take two passes, the second about the mean, so that a large offset loses nothing. Sums are plain
// chains, so a caller cuts a long axis into pieces, and merges their `powers` or `moments`.
#pragma once

#include <stdbool.h>
#include <stdint.h>

#include "cpu/micro/micro.h"

// A block of `length` rows, `stride` elements apart, whose first `width` columns each are worked on alone.
// With a stride of 1 there is one column, and it is dense.
typedef struct tv_columns {
  int64_t length;
  int64_t width;
  int64_t stride;
} tv_columns;

// y = (x - mean) / sqrt(variance + epsilon) * scale + bias, for each of `rows` dense rows.
typedef struct tv_layer_norm {
  const void *x;
  void *y;
  int64_t rows;
  int64_t length;
  bool centered;  // Otherwise the mean is taken as zero.
  float epsilon;
  const void *scale;  // These two have `length` elements, or are NULL.
  const void *bias;
  void *means;  // These two get one element for each row, or are NULL.
  void *inverse_deviations;
  bool measured;  // Those two are given, since each row is a piece of a longer one.
} tv_layer_norm;

// y = (x - mean) * scale + shift, with one of each for every column.
typedef struct tv_column_affine {
  const void *means;
  const void *scales;
  const void *shifts;
} tv_column_affine;

// A column's sum of exp(x - largest) is peaks + rest. For a logarithm, `peaks` has the terms that are 1.
typedef struct tv_power_sum {
  double largest;  // Never minus infinity.
  double peaks;
  double rest;
} tv_power_sum;

// The softmax of each row, quantised to uint8. A row without one gives zeros, as QuantizeLinear does for
// NaNs.
typedef struct tv_byte_softmax {
  float *x;  // Dense, overwritten, and readable to a whole vector past its end.
  int64_t rows;
  int64_t length;
  float scale;
  int32_t zero_point;
  uint8_t *y;  // Each row is written to whole vectors.
  int64_t y_stride;
} tv_byte_softmax;

enum { TV_SHORT_ROW_VECTORS = 2 };

// The elements are floats here. cpu/common/real.h has the same functions on doubles.
typedef struct tv_micro_normalize {
  void (*softmax)(const void *x, void *y, tv_columns columns, bool logarithm);
  // For many dense rows of at most TV_SHORT_ROW_VECTORS. Only on floats.
  void (*softmax_short_rows)(const float *x, float *y, int64_t rows, int64_t length, bool logarithm);
  // The first half of a softmax: y = exp(x - largest), or for a logarithm y = x - largest.
  void (*powers)(const void *x, void *y, tv_columns columns, bool logarithm, tv_power_sum *out_sums);
  void (*layer_norm)(const tv_layer_norm *norm);
  // Each column's mean, and the sum of its squared deviations from that.
  void (*moments)(const void *x, tv_columns columns, double *out_means, double *out_squares);
  void (*affine)(const void *x, void *y, tv_columns columns, const tv_column_affine *affine);
  // These two have no counterpart on doubles. The second adds each column of bytes to its sum.
  void (*softmax_to_bytes)(const tv_byte_softmax *softmax);
  void (*add_byte_columns)(const uint8_t *x, tv_columns columns, uint32_t *sums);
} tv_micro_normalize;
