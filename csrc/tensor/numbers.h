// What kind of numbers a weight holds. That decides whether its arithmetic can be rearranged.
#pragma once

#include <math.h>
#include <stdbool.h>
#include <stdint.h>

#include "tensor/tensor.h"

typedef struct tv_magnitudes {
  double least;    // Other than zero; infinity if there is none.
  double largest;  // Infinity if there is a NaN.
} tv_magnitudes;

static inline tv_magnitudes tv_magnitudes_of(double number) {
  const double magnitude = isnan(number) ? INFINITY : fabs(number);
  return (tv_magnitudes){magnitude > 0 ? magnitude : INFINITY, magnitude};
}

static inline tv_magnitudes tv_join_magnitudes(tv_magnitudes a, tv_magnitudes b) {
  return (tv_magnitudes){fmin(a.least, b.least), fmax(a.largest, b.largest)};
}

tv_magnitudes tv_find_magnitudes(const float *numbers, int64_t count);

// Whether they are integers, or small integers times one factor, as in a box blur or Sobel's filter over 8.
// Their users count on sums that are exact. Zeros alone pass too. Other numbers are refused after a few.
bool tv_are_scaled_integers(const float *numbers, int64_t count);

// The largest finite magnitude among a float tensor's elements, which is dense.
float tv_largest_magnitude(const tv_tensor *tensor);
// Whether a number becomes infinite in a 16-bit dtype.
bool tv_overflows(float number, tv_dtype dtype);
