// The transforms of Winograd's convolution, on one tile, channels last.
//
// Along an axis, F(m, r) gets m outputs of a window of r taps from n = m + r - 1 products, by evaluating both
// operands as polynomials at n points. The points here are 0, then pairs +p and -p, then infinity.
// cpu/conv/winograd.h has the rest of the method.
#pragma once

#include <stdbool.h>
#include <stdint.h>

#include "cpu/micro/micro.h"

enum { TV_WINOGRAD_MAX_POINTS = 8, TV_WINOGRAD_MAX_TILE = 36 };

// The p of a pair, for n points. Points near 1 and their reciprocals keep the rounding error smallest.
static inline float tv_winograd_point(int points, int pair) {
  static const float values[][3] = {{1.0F}, {0.707106781F, 1.414213562F}, {1.0F, 0.5F, 2.0F}};
  return values[points / 2 - 2][pair];
}

typedef struct tv_winograd_output {
  const float *products;  // [point][channel]
  int64_t point_stride;
  int64_t channels;               // at least a vector
  const float *bias;              // or NULL
  float *const *pixels;           // the tile's outputs, row by row
  const float *const *residuals;  // likewise, or NULL
  int64_t shift;                  // in floats, added to each of those
  float low;                      // the clamp to apply
  float high;
} tv_winograd_output;

// Axis 0 runs down the tile and axis 1 along it. A one-dimensional form has one point and one output on axis
// 0.
typedef struct tv_winograd_form {
  const char *name;
  int points[2];
  int outputs[2];
  // Reads the tile's inputs, given row by row and `shift` floats before their places,
  // and writes target[point][channel]. Needs at least a vector of
  // channels.
  void (*transform_input)(const float *const *pixels, int64_t shift, int64_t channels, float *target,
                          int64_t point_stride);
  void (*transform_output)(const tv_winograd_output *output);
  // Reads the same inputs, and adds to each pixel's energy the sum of importance[channel] * input^2. That is
  // infinite or NaN if any input is, or if its square overflows.
  void (*measure)(const float *const *pixels, int64_t shift, int64_t channels, const float *importance,
                  float *energies);
} tv_winograd_form;

typedef struct tv_micro_winograd {
  const tv_winograd_form *forms;
  int form_count;
  // out = a - b - c, for whole vectors of float32 or of float16.
  void (*derive)(bool halves, const void *a, const void *b, const void *c, float *out, int64_t count);
} tv_micro_winograd;
