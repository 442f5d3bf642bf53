#include "cpu/common/real.h"

#include <float.h>
#include <math.h>

#include "cpu/micro/sum.h"
#include "tensor/half.h"

double tv_real_load_other(const void *data, tv_dtype dtype, int64_t index) {
  double value = 0;
  switch (dtype) {
    case TV_FLOAT16:
      return tv_float16_to_float(((const uint16_t *)data)[index]);
    case TV_BFLOAT16:
      return tv_bfloat16_to_float(((const uint16_t *)data)[index]);
    case TV_UINT8:
      return ((const uint8_t *)data)[index];
    case TV_INT8:
      return ((const int8_t *)data)[index];
    case TV_UINT16:
      return ((const uint16_t *)data)[index];
    case TV_INT16:
      return ((const int16_t *)data)[index];
    case TV_INT32:
      return ((const int32_t *)data)[index];
    case TV_INT64:
      return (double)((const int64_t *)data)[index];
    default:
      tv_dtype_convert(1, dtype, tv_real_address(data, dtype, index), 1, TV_FLOAT64, &value, 1);
      return value;
  }
}

void tv_real_store_other(void *data, tv_dtype dtype, int64_t index, double value) {
  if (dtype == TV_FLOAT16) {
    ((uint16_t *)data)[index] = tv_float16_from_float((float)value);
  } else if (dtype == TV_BFLOAT16) {
    ((uint16_t *)data)[index] = tv_bfloat16_from_float((float)value);
  } else {
    tv_dtype_convert(1, TV_FLOAT64, &value, 1, dtype, tv_real_address(data, dtype, index), 1);
  }
}

static tv_power_sum column_powers(const double *x, double *y, tv_columns columns, bool logarithm) {
  const int64_t end = columns.length * columns.stride;
  double largest = -DBL_MAX;
  for (int64_t i = 0; i < end; i += columns.stride) {
    largest = x[i] > largest ? x[i] : largest;
  }
  double peaks = 0;  // Apart from the rest, which would be lost beside them.
  tv_sum rest = {0};
  for (int64_t i = 0; i < end; i += columns.stride) {
    const double power = exp(x[i] - largest);
    peaks += power == 1;
    tv_sum_add(&rest, power == 1 ? 0 : power);
    y[i] = logarithm ? x[i] - largest : power;
  }
  return (tv_power_sum){largest, peaks, tv_sum_value(rest)};
}

static void powers(const void *x, void *y, tv_columns columns, bool logarithm, tv_power_sum *out_sums) {
  for (int64_t column = 0; column < columns.width; column++) {
    out_sums[column] = column_powers((const double *)x + column, (double *)y + column, columns, logarithm);
  }
}

static void softmax(const void *x, void *target, tv_columns columns, bool logarithm) {
  for (int64_t column = 0; column < columns.width; column++) {
    double *y = (double *)target + column;
    const tv_power_sum sum = column_powers((const double *)x + column, y, columns, logarithm);
    const double shift = log1p(sum.peaks - 1 + sum.rest);
    for (int64_t i = 0; i < columns.length * columns.stride; i += columns.stride) {
      y[i] = logarithm ? y[i] - shift : y[i] / (sum.peaks + sum.rest);
    }
  }
}

static double mean_of(const double *x, int64_t length, int64_t stride) {
  tv_sum sum = {0};
  for (int64_t i = 0; i < length; i++) {
    tv_sum_add(&sum, x[i * stride]);
  }
  return tv_sum_value(sum) / (double)length;
}

static double squares_about(const double *x, int64_t length, int64_t stride, double center) {
  tv_sum sum = {0};
  for (int64_t i = 0; i < length; i++) {
    tv_sum_add(&sum, (x[i * stride] - center) * (x[i * stride] - center));
  }
  return tv_sum_value(sum);
}

static void layer_norm(const tv_layer_norm *norm) {
  const double *scale = norm->scale;
  const double *bias = norm->bias;
  for (int64_t row = 0; row < norm->rows; row++) {
    const double *x = (const double *)norm->x + row * norm->length;
    double *y = (double *)norm->y + row * norm->length;
    double mean = 0;
    double inverse = 0;
    if (norm->measured) {
      mean = ((const double *)norm->means)[row];
      inverse = ((const double *)norm->inverse_deviations)[row];
    } else {
      mean = norm->centered ? mean_of(x, norm->length, 1) : 0;
      inverse = 1 / sqrt(squares_about(x, norm->length, 1, mean) / (double)norm->length + norm->epsilon);
    }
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
      .softmax = softmax, .powers = powers, .layer_norm = layer_norm, .moments = moments, .affine = affine};
  return dtype == TV_FLOAT64 ? &doubles : tv_micro_get()->normalize;
}

void tv_real_magnitudes(tv_dtype dtype, const void *x, tv_columns columns, bool squares, double *out_sums) {
  if (dtype == TV_FLOAT32 && columns.stride == 1) {
    float sum = 0;
    tv_micro_get()->reduce->rows(squares ? TV_REDUCE_SQUARES : TV_REDUCE_MAGNITUDES, x, 1, columns.length, 1,
                                 &sum);
    *out_sums = sum;
    return;
  }
  for (int64_t column = 0; column < columns.width; column++) {
    double of_floats = 0;
    tv_sum of_doubles = {0};
    for (int64_t row = 0; dtype == TV_FLOAT32 && row < columns.length; row++) {
      const double value = ((const float *)x)[row * columns.stride + column];
      of_floats += squares ? value * value : fabs(value);
    }
    for (int64_t row = 0; dtype == TV_FLOAT64 && row < columns.length; row++) {
      const double value = ((const double *)x)[row * columns.stride + column];
      tv_sum_add(&of_doubles, squares ? value * value : fabs(value));
    }
    out_sums[column] = dtype == TV_FLOAT32 ? of_floats : tv_sum_value(of_doubles);
  }
}
