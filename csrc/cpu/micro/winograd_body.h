// The body of winograd.h. Sizes are constants in every instance, so the compiler works out each coefficient.
#pragma once

#include "cpu/micro/winograd.h"
#include "cpu/simd/vec.h"

enum { WINOGRAD_MAX_PAIRS = TV_WINOGRAD_MAX_POINTS / 2 - 1 };

// Applies the polynomial that vanishes at every pair but `skipped` to d[0], d[2], d[4]..., as if d[i] were
// x^i.
TV_INLINE tv_vec winograd_vanishing(const tv_vec *d, int points, int skipped) {
  // Multiplies out the factors (x^2 - p^2). The leading coefficient is 1.
  float coefficients[WINOGRAD_MAX_PAIRS + 1] = {1};
  int degree = 0;
  TV_UNROLL
  for (int pair = 0; pair < points / 2 - 1; pair++) {
    const float square = tv_winograd_point(points, pair) * tv_winograd_point(points, pair);
    TV_UNROLL
    for (int i = WINOGRAD_MAX_PAIRS; i > 0; i--) {
      coefficients[i] -= pair != skipped ? square * coefficients[i - 1] : 0;
    }
    degree += pair != skipped;
  }
  tv_vec sum = d[degree + degree];
  TV_UNROLL
  for (int i = 1; i <= WINOGRAD_MAX_PAIRS; i++) {
    if (i <= degree) {
      sum = tv_vec_fma(d[(ptrdiff_t)2 * (degree - i)], tv_vec_broadcast(coefficients[i]), sum);
    }
  }
  return sum;
}

// a + b * factor, for a constant factor.
TV_INLINE tv_vec winograd_add_times(tv_vec a, tv_vec b, float factor) {
  if (factor == 1 || factor == -1) {
    return factor == 1 ? tv_vec_add(a, b) : tv_vec_sub(a, b);
  }
  return tv_vec_fma(b, tv_vec_broadcast(factor), a);
}

TV_INLINE void winograd_input_axis(const tv_vec *d, tv_vec *out, int points) {
  if (points == 1) {
    out[0] = d[0];
    return;
  }
  out[0] = winograd_vanishing(d, points, -1);
  TV_UNROLL
  for (int pair = 0; pair < points / 2 - 1; pair++) {
    const tv_vec odd = winograd_vanishing(d + 1, points, pair);
    const tv_vec even = winograd_vanishing(d + 2, points, pair);
    out[2 * pair + 1] = winograd_add_times(even, odd, tv_winograd_point(points, pair));
    out[2 * pair + 2] = winograd_add_times(even, odd, -tv_winograd_point(points, pair));
  }
  out[points - 1] = winograd_vanishing(d + 1, points, -1);
}

// out[i] is the sum of m[point] * point^i.
TV_INLINE void winograd_output_axis(const tv_vec *m, tv_vec *out, int points, int outputs) {
  out[0] = m[0];
  if (points == 1) {
    return;
  }
  out[outputs - 1] = m[points - 1];
  TV_UNROLL
  for (int pair = 0; pair < points / 2 - 1; pair++) {
    const tv_vec even = tv_vec_add(m[2 * pair + 1], m[2 * pair + 2]);
    const tv_vec odd = tv_vec_sub(m[2 * pair + 1], m[2 * pair + 2]);
    float power = 1;
    TV_UNROLL
    for (int i = 0; i < outputs; i++) {
      const tv_vec term = i % 2 == 0 ? even : odd;
      const bool begins = pair == 0 && i > 0 && i < outputs - 1;
      out[i] = begins ? tv_vec_mul(term, tv_vec_broadcast(power)) : winograd_add_times(out[i], term, power);
      power *= tv_winograd_point(points, pair);
    }
  }
}

// The last vector of channels overlaps the one before it.
TV_INLINE int64_t winograd_channel(int64_t next, int64_t channels) {
  return next + TV_VEC_WIDTH <= channels ? next : channels - TV_VEC_WIDTH;
}

TV_INLINE void winograd_input(const float *const *pixels, int64_t shift, int64_t channels, float *target,
                              int64_t point_stride, int height, int width) {
  for (int64_t next = 0; next < channels; next += TV_VEC_WIDTH) {
    const int64_t channel = winograd_channel(next, channels);
    tv_vec columns[TV_WINOGRAD_MAX_POINTS][TV_WINOGRAD_MAX_POINTS];
    tv_vec line[TV_WINOGRAD_MAX_POINTS];
    TV_UNROLL
    for (int x = 0; x < width; x++) {
      TV_UNROLL
      for (int y = 0; y < height; y++) {
        line[y] = tv_vec_keep(tv_vec_load(pixels[y * width + x] + (shift + channel)));
      }
      winograd_input_axis(line, columns[x], height);
    }
    int64_t offset = channel;
    TV_UNROLL
    for (int y = 0; y < height; y++) {
      tv_vec out[TV_WINOGRAD_MAX_POINTS];
      TV_UNROLL
      for (int x = 0; x < width; x++) {
        line[x] = columns[x][y];
      }
      winograd_input_axis(line, out, width);
      TV_UNROLL
      for (int x = 0; x < width; x++) {
        tv_vec_store(target + offset, out[x]);
        offset += point_stride;
        TV_OPAQUE(offset);
      }
    }
  }
}

TV_INLINE void winograd_output_vector(const tv_winograd_output *output, int64_t channel, tv_vec low,
                                      tv_vec high, const int points[2], const int outputs[2]) {
  tv_vec rows[TV_WINOGRAD_MAX_POINTS][TV_WINOGRAD_MAX_POINTS];
  tv_vec line[TV_WINOGRAD_MAX_POINTS];
  int64_t offset = channel;
  TV_UNROLL
  for (int y = 0; y < points[0]; y++) {
    TV_UNROLL
    for (int x = 0; x < points[1]; x++) {
      line[x] = tv_vec_keep(tv_vec_load(output->products + offset));
      offset += output->point_stride;
      TV_OPAQUE(offset);
    }
    winograd_output_axis(line, rows[y], points[1], outputs[1]);
  }
  const tv_vec bias = output->bias != NULL ? tv_vec_load(output->bias + channel) : tv_vec_zero();
  TV_UNROLL
  for (int x = 0; x < outputs[1]; x++) {
    tv_vec out[TV_WINOGRAD_MAX_POINTS];
    TV_UNROLL
    for (int y = 0; y < points[0]; y++) {
      line[y] = rows[y][x];
    }
    winograd_output_axis(line, out, points[0], outputs[0]);
    TV_UNROLL
    for (int y = 0; y < outputs[0]; y++) {
      tv_vec value = tv_vec_add(out[y], bias);
      if (output->residuals != NULL) {
        value =
            tv_vec_add(value, tv_vec_load(output->residuals[y * outputs[1] + x] + (output->shift + channel)));
      }
      tv_vec_store(output->pixels[y * outputs[1] + x] + (output->shift + channel),
                   tv_vec_clamp(value, low, high));
    }
  }
}

TV_INLINE void winograd_output(tv_winograd_output output, const int points[2], const int outputs[2]) {
  for (int64_t next = 0; next < output.channels; next += TV_VEC_WIDTH) {
    winograd_output_vector(&output, winograd_channel(next, output.channels), tv_vec_broadcast(output.low),
                           tv_vec_broadcast(output.high), points, outputs);
  }
}

// Channels under the last vector's overlap count twice, which the guard can afford.
TV_INLINE void winograd_measure(const float *const *pixels, int64_t shift, int64_t channels,
                                const float *importance, float *energies, int height, int width) {
  for (int y = 0; y < height; y++, pixels += width, energies += width) {
    tv_vec sums[TV_WINOGRAD_MAX_POINTS];
    TV_UNROLL
    for (int x = 0; x < width; x++) {
      sums[x] = tv_vec_zero();
    }
    for (int64_t next = 0; next < channels; next += TV_VEC_WIDTH) {
      const int64_t channel = winograd_channel(next, channels);
      const tv_vec factor = tv_vec_load(importance + channel);
      TV_UNROLL
      for (int x = 0; x < width; x++) {
        const tv_vec value = tv_vec_keep(tv_vec_load(pixels[x] + (shift + channel)));
        sums[x] = tv_vec_fma(tv_vec_mul(value, value), factor, sums[x]);
      }
    }
    TV_UNROLL
    for (int x = 0; x < width; x++) {
      energies[x] += tv_vec_sum(sums[x]);
    }
  }
}

#define WINOGRAD_INPUT(height, width)                                                                        \
  static void winograd_input_##height##x##width(const float *const *pixels, int64_t shift, int64_t channels, \
                                                float *target, int64_t point_stride) {                       \
    winograd_input(pixels, shift, channels, target, point_stride, height, width);                            \
  }                                                                                                          \
  static void winograd_measure_##height##x##width(const float *const *pixels, int64_t shift,                 \
                                                  int64_t channels, const float *importance,                 \
                                                  float *energies) {                                         \
    winograd_measure(pixels, shift, channels, importance, energies, height, width);                          \
  }

#define WINOGRAD_OUTPUT(height, width, rows, columns)                                                        \
  static void winograd_output_##height##x##width##_to_##rows##x##columns(const tv_winograd_output *output) { \
    winograd_output(*output, (const int[]){height, width}, (const int[]){rows, columns});                    \
  }

WINOGRAD_INPUT(6, 6)
WINOGRAD_INPUT(4, 4)
WINOGRAD_INPUT(1, 6)
WINOGRAD_INPUT(1, 8)
WINOGRAD_OUTPUT(6, 6, 4, 4)
WINOGRAD_OUTPUT(4, 4, 2, 2)
WINOGRAD_OUTPUT(6, 6, 2, 2)
WINOGRAD_OUTPUT(1, 6, 1, 4)
WINOGRAD_OUTPUT(1, 8, 1, 4)
WINOGRAD_OUTPUT(1, 8, 1, 2)

static const tv_winograd_form winograd_forms[] = {
    {"winograd F(4x4,3x3)",
     {6, 6},
     {4, 4},
     winograd_input_6x6,
     winograd_output_6x6_to_4x4,
     winograd_measure_6x6},
    {"winograd F(2x2,3x3)",
     {4, 4},
     {2, 2},
     winograd_input_4x4,
     winograd_output_4x4_to_2x2,
     winograd_measure_4x4},
    {"winograd F(2x2,5x5)",
     {6, 6},
     {2, 2},
     winograd_input_6x6,
     winograd_output_6x6_to_2x2,
     winograd_measure_6x6},
    {"winograd F(4,3)", {1, 6}, {1, 4}, winograd_input_1x6, winograd_output_1x6_to_1x4, winograd_measure_1x6},
    {"winograd F(4,5)", {1, 8}, {1, 4}, winograd_input_1x8, winograd_output_1x8_to_1x4, winograd_measure_1x8},
    {"winograd F(2,7)", {1, 8}, {1, 2}, winograd_input_1x8, winograd_output_1x8_to_1x2, winograd_measure_1x8},
};

TV_INLINE tv_vec winograd_load_weights(bool halves, const void *weights, int64_t offset) {
  return halves ? tv_vec_load_float16((const uint16_t *)weights + offset)
                : tv_vec_load((const float *)weights + offset);
}

TV_INLINE void winograd_derive_as(bool halves, const void *a, const void *b, const void *c, float *out,
                                  int64_t count) {
  for (int64_t i = 0; i < count; i += TV_VEC_WIDTH) {
    const tv_vec difference =
        tv_vec_sub(winograd_load_weights(halves, a, i), winograd_load_weights(halves, b, i));
    tv_vec_store(out + i, tv_vec_sub(difference, winograd_load_weights(halves, c, i)));
  }
}

static void winograd_derive(bool halves, const void *a, const void *b, const void *c, float *out,
                            int64_t count) {
  if (halves) {
    winograd_derive_as(true, a, b, c, out, count);
  } else {
    winograd_derive_as(false, a, b, c, out, count);
  }
}

static const tv_micro_winograd winograd_table = {
    winograd_forms, sizeof winograd_forms / sizeof *winograd_forms, winograd_derive};
