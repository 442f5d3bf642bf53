// The body of depthwise.h.
//
// A tile is eight neighbouring pixels of one vector of channels. For the common windows, each input is loaded
// once a line and goes into every sum that needs it. Padding is skipped rather than stored.
#pragma once

#include "cpu/micro/activation_body.h"
#include "cpu/micro/depthwise.h"

enum { DEPTHWISE_PIXELS = 8, DEPTHWISE_MAX_KERNEL = 7 };

typedef struct depthwise_tile {
  const tv_depthwise_line *line;
  int64_t first;  // output pixel
  int pixels;
  float low;  // the clamp to apply, which may be no clamp
  float high;
} depthwise_tile;

TV_INLINE void depthwise_start(const tv_depthwise_line *line, tv_vec *sums, int64_t channel, int lanes) {
  const tv_vec bias = line->bias != NULL ? tv_vec_load_up_to(line->bias + channel, lanes) : tv_vec_zero();
  TV_UNROLL
  for (int p = 0; p < DEPTHWISE_PIXELS; p++) {
    sums[p] = bias;
  }
}

TV_INLINE void depthwise_store(const tv_depthwise_line *line, depthwise_tile tile, const tv_vec *sums,
                               int64_t channel, int lanes) {
  float *y = line->y + channel;
  int64_t offset = tile.first * line->y_stride;
  TV_UNROLL
  for (int p = 0; p < DEPTHWISE_PIXELS; p++) {
    if (TV_LIKELY(p < tile.pixels)) {
      tv_vec_store_up_to(
          y + offset, tv_vec_clamp(sums[p], tv_vec_broadcast(tile.low), tv_vec_broadcast(tile.high)), lanes);
      offset += line->y_stride;
    }
  }
}

// Adds one line of the window. Bit i of `inside` says that the tile's input i, at x[offset + i * step], is
// wanted and is not padding.
TV_INLINE void depthwise_slide(tv_vec *sums, const float *x, int64_t offset, int64_t step,
                               const tv_vec *weights, uint32_t inside, int kernel, int stride) {
  TV_UNROLL
  for (int i = 0; i < (DEPTHWISE_PIXELS - 1) * stride + kernel; i++) {
    if (TV_LIKELY(inside >> i & 1)) {
      const tv_vec value = tv_vec_load(x + offset);
      TV_UNROLL
      for (int tap = 0; tap < kernel; tap++) {
        const int p = (i - tap) / stride;
        if (i >= tap && (i - tap) % stride == 0 && p < DEPTHWISE_PIXELS) {
          sums[p] = tv_vec_fma(value, weights[tap], sums[p]);
        }
      }
    }
    offset += step;
    TV_OPAQUE(offset);
  }
}

// A tile of every channel, of which there is at least a vector. The last vector overlaps the one before it.
TV_INLINE void depthwise_channels(depthwise_tile tile, uint32_t inside, int kernel, int stride) {
  const tv_depthwise_line line = *tile.line;
  const int64_t start = (tile.first * stride - line.pad) * line.x_stride;
  for (int64_t next = 0; next < line.channels; next += TV_VEC_WIDTH) {
    const int64_t channel = next + TV_VEC_WIDTH <= line.channels ? next : line.channels - TV_VEC_WIDTH;
    tv_vec sums[DEPTHWISE_PIXELS];
    depthwise_start(&line, sums, channel, TV_VEC_WIDTH);
    for (int64_t row = 0; row < line.line_count; row++) {
      if (TV_LIKELY(line.lines[row] != NULL)) {
        tv_vec weights[DEPTHWISE_MAX_KERNEL];
        TV_UNROLL
        for (int tap = 0; tap < kernel; tap++) {
          weights[tap] = tv_vec_load(line.weights + (row * kernel + tap) * line.weight_stride + channel);
        }
        depthwise_slide(sums, line.lines[row], start + channel, line.x_stride, weights, inside, kernel,
                        stride);
      }
    }
    depthwise_store(&line, tile, sums, channel, TV_VEC_WIDTH);
  }
}

TV_INLINE void depthwise_fixed(depthwise_tile tile, int kernel, int stride) {
  const int64_t start = tile.first * stride - tile.line->pad;
  const int64_t wanted = (int64_t)(tile.pixels - 1) * stride + kernel;
  const int64_t first = start < 0 ? -start : 0;
  const int64_t end = tile.line->input_width - start < wanted ? tile.line->input_width - start : wanted;
  if (first == 0 && end == (DEPTHWISE_PIXELS - 1) * stride + kernel) {
    tile.pixels = DEPTHWISE_PIXELS;
    depthwise_channels(tile, UINT32_MAX, kernel, stride);
  } else {
    depthwise_channels(tile, first < end ? (1U << end) - (1U << first) : 0, kernel, stride);
  }
}

#define DEPTHWISE_FIXED(kernel, stride)                                      \
  static void depthwise_##kernel##_by_##stride(const depthwise_tile *tile) { \
    depthwise_fixed(*tile, kernel, stride);                                  \
  }

DEPTHWISE_FIXED(3, 1)
DEPTHWISE_FIXED(3, 2)
DEPTHWISE_FIXED(5, 1)
DEPTHWISE_FIXED(5, 2)
DEPTHWISE_FIXED(7, 1)

// One vector of channels under any window, with a load for each multiply.
TV_INLINE void depthwise_any_vector(depthwise_tile tile, int64_t channel, int lanes) {
  const tv_depthwise_line *line = tile.line;
  tv_vec sums[DEPTHWISE_PIXELS];
  depthwise_start(line, sums, channel, lanes);
  for (int64_t row = 0; row < line->line_count; row++) {
    for (int64_t tap = 0; tap < line->kernel && line->lines[row] != NULL; tap++) {
      const tv_vec weight = tv_vec_load_up_to(
          line->weights + (row * line->kernel + tap) * line->weight_stride + channel, lanes);
      int64_t input = tile.first * line->stride + tap * line->dilation - line->pad;
      TV_UNROLL
      for (int p = 0; p < DEPTHWISE_PIXELS; p++) {
        if (TV_LIKELY((uint64_t)input < (uint64_t)line->input_width)) {
          sums[p] = tv_vec_fma(tv_vec_load_up_to(line->lines[row] + input * line->x_stride + channel, lanes),
                               weight, sums[p]);
        }
        input += line->stride;
      }
    }
  }
  depthwise_store(line, tile, sums, channel, lanes);
}

static void depthwise_any(const depthwise_tile *tile) {
  int64_t channel = 0;
  for (; channel + TV_VEC_WIDTH <= tile->line->channels; channel += TV_VEC_WIDTH) {
    depthwise_any_vector(*tile, channel, TV_VEC_WIDTH);
  }
  if (channel < tile->line->channels) {
    depthwise_any_vector(*tile, channel, (int)(tile->line->channels - channel));
  }
}

typedef void depthwise_function(const depthwise_tile *tile);

static depthwise_function *depthwise_choose(const tv_depthwise_line *line) {
  static depthwise_function *const fixed[DEPTHWISE_MAX_KERNEL + 1][2] = {
      [3] = {depthwise_3_by_1, depthwise_3_by_2},
      [5] = {depthwise_5_by_1, depthwise_5_by_2},
      [7] = {depthwise_7_by_1}};
  const bool listed = line->kernel <= DEPTHWISE_MAX_KERNEL && line->stride <= 2 && line->dilation == 1 &&
                      line->channels >= TV_VEC_WIDTH && fixed[line->kernel][line->stride - 1] != NULL;
  return listed ? fixed[line->kernel][line->stride - 1] : depthwise_any;
}

static void depthwise_add_residual(const depthwise_tile *tile) {
  const tv_depthwise_line *line = tile->line;
  for (int64_t pixel = tile->first; pixel < tile->first + tile->pixels; pixel++) {
    for (int64_t channel = 0; channel < line->channels; channel += TV_VEC_WIDTH) {
      const int64_t at = pixel * line->y_stride + channel;
      const int64_t lanes = line->channels - channel;
      tv_vec_store_up_to(
          line->y + at,
          tv_vec_add(tv_vec_load_up_to(line->y + at, lanes), tv_vec_load_up_to(line->residual + at, lanes)),
          lanes);
    }
  }
}

static void depthwise_convolve(const tv_depthwise_line *line) {
  depthwise_function *const run = depthwise_choose(line);
  depthwise_tile tile = {.line = line, .low = -INFINITY, .high = INFINITY};
  const bool clamps = line->residual == NULL && tv_finish_as_clamp(line->finish, &tile.low, &tile.high);
  for (tile.first = line->first; tile.first < line->end; tile.first += DEPTHWISE_PIXELS) {
    tile.pixels =
        line->end - tile.first < DEPTHWISE_PIXELS ? (int)(line->end - tile.first) : DEPTHWISE_PIXELS;
    run(&tile);
    if (line->residual != NULL) {
      depthwise_add_residual(&tile);
    }
    if (!clamps) {
      activation_finish(line->finish, line->y + tile.first * line->y_stride, tile.pixels, line->channels,
                        line->y_stride);
    }
  }
}

static const tv_micro_depthwise depthwise_table = {.convolve = depthwise_convolve};
