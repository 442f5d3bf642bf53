#include "cpu/kernels/real.h"

#include <math.h>

static void softmax(const void *source, void *target, tv_columns columns, bool logarithm) {
  const double *x = source;
  double *y = target;
  const int64_t end = columns.length * columns.stride;
  for (int64_t column = 0; column < columns.width; column++) {
    double largest = -INFINITY;
    for (int64_t i = column; i < end; i += columns.stride) {
      largest = x[i] > largest ? x[i] : largest;
    }
    double peaks = 0;  // Apart from the rest, which would be lost beside them.
    double rest = 0;
    for (int64_t i = column; i < end; i += columns.stride) {
      const double power = exp(x[i] - largest);
      *(power == 1 ? &peaks : &rest) += power;
      y[i] = logarithm ? x[i] - largest : power;
    }
    const double sum = peaks + rest;
    const double shift = log1p(peaks - 1 + rest);
    for (int64_t i = column; i < end; i += columns.stride) {
      y[i] = logarithm ? y[i] - shift : y[i] / sum;
    }
  }
}

static double mean_of(const double *x, int64_t length, int64_t stride) {
  double sum = 0;
  for (int64_t i = 0; i < length; i++) {
    sum += x[i * stride];
  }
  return sum / (double)length;
}

static double squares_about(const double *x, int64_t length, int64_t stride, double center) {
  double sum = 0;
  for (int64_t i = 0; i < length; i++) {
    sum += (x[i * stride] - center) * (x[i * stride] - center);
  }
  return sum;
}

static void layer_norm(const tv_layer_norm *norm) {
  const double *scale = norm->scale;
  const double *bias = norm->bias;
  for (int64_t row = 0; row < norm->rows; row++) {
    const double *x = (const double *)norm->x + row * norm->length;
    double *y = (double *)norm->y + row * norm->length;
    const double mean = norm->centered ? mean_of(x, norm->length, 1) : 0;
    const double inverse =
        1 / sqrt(squares_about(x, norm->length, 1, mean) / (double)norm->length + norm->epsilon);
    for (int64_t i = 0; i < norm->length; i++) {
      y[i] = (x[i] - mean) * inverse * (scale != NULL ? scale[i] : 1) + (bias != NULL ? bias[i] : 0);
    }
    if (norm->means != NULL) {
      ((double *)norm->means)[row] = mean;
    }
    if (norm->inverse_deviations != NULL) {
      ((double *)norm->inverse_deviations)[row] = inverse;
    }
  }
}

static void moments(const void *source, tv_columns columns, double *out_means, double *out_squares) {
  for (int64_t column = 0; column < columns.width; column++) {
    const double *x = (const double *)source + column;
    out_means[column] = mean_of(x, columns.length, columns.stride);
    out_squares[column] = squares_about(x, columns.length, columns.stride, out_means[column]);
  }
}

static void affine(const void *source, void *target, tv_columns columns, const tv_column_affine *map) {
  const double *means = map->means;
  const double *scales = map->scales;
  const double *shifts = map->shifts;
  for (int64_t row = 0; row < columns.length; row++) {
    const double *x = (const double *)source + row * columns.stride;
    double *y = (double *)target + row * columns.stride;
    for (int64_t column = 0; column < columns.width; column++) {
      y[column] = (x[column] - means[column]) * scales[column] + shifts[column];
    }
  }
}

const tv_micro_normalize *tv_normalize_functions(tv_dtype dtype) {
  static const tv_micro_normalize doubles = {
      .softmax = softmax, .layer_norm = layer_norm, .moments = moments, .affine = affine};
  return dtype == TV_FLOAT64 ? &doubles : tv_micro_get()->normalize;
}

void tv_real_blend(tv_dtype dtype, const tv_reduce_blend *blend) {
  if (dtype == TV_FLOAT32) {
    tv_micro_get()->reduce->blend(blend);
    return;
  }
  const double *x = blend->x;
  double *y = blend->y;
  for (int64_t output = 0; output < blend->output_count; output++) {
    for (int64_t i = 0; i < blend->width; i++) {
      double sum = 0;
      for (int64_t tap = output * blend->tap_count; tap < (output + 1) * blend->tap_count; tap++) {
        sum += blend->weights[tap] * x[blend->offsets[tap] + i];
      }
      y[output * (blend->width + blend->y_gap) + i] = sum;
    }
  }
}
