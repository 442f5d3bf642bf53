// What the depthwise microkernels share.
//
// A tile is eight neighbouring pixels of one vector of channels. For the common windows, each input is loaded
// once a line and goes into every sum that needs it. Padding is skipped rather than stored.
#pragma once

#include "base/checked.h"
#include "cpu/micro/activation_body.h"
#include "cpu/micro/depthwise.h"

enum {
  DEPTHWISE_PIXELS = 8,
  DEPTHWISE_MAX_KERNEL = 7,
  DEPTHWISE_CHUNK = 128,  // channels: a tile of these, with its inputs and weights, fits that cache
  DEPTHWISE_POOLED = 4,   // vectors whose maxima are sought side by side
};

// The taps of one output that are not padding.
typedef struct depthwise_taps {
  int64_t first;
  int64_t count;
  int64_t offset;  // of the first one's input
} depthwise_taps;

TV_INLINE depthwise_taps depthwise_find_taps(const tv_depthwise_axis *axis, int64_t output) {
  const int64_t start = output * axis->stride - axis->pad;
  int64_t first = tv_max(-start, 0);
  int64_t end = tv_max(axis->input - start, 0);
  if (axis->dilation > 1) {
    first = tv_divide_up(first, axis->dilation);
    end = tv_divide_up(end, axis->dilation);
  }
  const int64_t count = tv_min(end, axis->kernel) - first;
  return count > 0 ? (depthwise_taps){first, count, (start + first * axis->dilation) * axis->x_stride}
                   : (depthwise_taps){0, 0, 0};
}

// The tiles of some channels at one place.
typedef struct depthwise_tile {
  const tv_depthwise_block *block;
  int64_t first_channel;
  int64_t end_channel;
  int64_t start;  // the input pixel under the first tap, which may be padding
  int64_t pixels;
  uint32_t inside;   // bit i says that input pixel `start + i` is wanted and is not padding
  int64_t lines;     // of the window in one plane, less those in the padding
  int64_t x_offset;  // of the first of those lines, at pixel `start`
  int64_t line_step;
  const float *weights;  // of that line
  float *y;
  activation_light light;
} depthwise_tile;

TV_INLINE void depthwise_start(const depthwise_tile *tile, tv_vec *sums, int64_t channel, int64_t lanes) {
  const float *bias = tile->block->bias;
  const tv_vec first = bias != NULL ? tv_vec_load_up_to(bias + channel, lanes) : tv_vec_zero();
  TV_UNROLL
  for (int p = 0; p < DEPTHWISE_PIXELS; p++) {
    sums[p] = first;
  }
}

TV_INLINE void depthwise_store(const depthwise_tile *tile, tv_vec *sums, int64_t channel, int64_t pixels,
                               int64_t lanes) {
  if (tile->light.gates) {
    TV_UNROLL
    for (int p = 0; p < DEPTHWISE_PIXELS; p++) {
      sums[p] = activation_gate(tile->light, sums[p]);
    }
  } else {
    TV_UNROLL
    for (int p = 0; p < DEPTHWISE_PIXELS; p++) {
      sums[p] = activation_clamp(tile->light, sums[p]);
    }
  }
  const int64_t step = tile->block->along.y_stride;
  float *y = tile->y;
  TV_UNROLL
  for (int p = 0; p < DEPTHWISE_PIXELS; p++) {
    if (TV_LIKELY(p < pixels)) {
      tv_vec_store_up_to(y + channel, sums[p], lanes);
      channel += step;
      TV_OPAQUE(channel);
    }
  }
}

// Where lanes are in groups, a load brings the inputs of all the groups in a vector, and each input of a
// group in turn is spread over the group's lanes.
typedef struct depthwise_spread {
  int64_t group_inputs;
  int64_t loaded;  // floats
  tv_vec lanes;    // for tv_vec_look_up
} depthwise_spread;

// Adds one line of the window. Its input i is at x[offset + i * step]. `spread` is NULL without groups.
TV_INLINE void depthwise_slide(tv_vec *sums, const float *x, int64_t offset, int64_t step, const float *w,
                               uint32_t inside, int kernel, int stride, const depthwise_spread *spread) {
  tv_vec weights[DEPTHWISE_MAX_KERNEL];
  TV_UNROLL
  for (int64_t tap = 0; tap < kernel; tap++) {
    weights[tap] =
        tv_vec_keep(tv_vec_load(w + tap * (spread != NULL ? spread->group_inputs : 1) * TV_VEC_WIDTH));
  }
  TV_UNROLL
  for (int i = 0; i < (DEPTHWISE_PIXELS - 1) * stride + kernel; i++) {
    TV_OPAQUE(offset);
    if (TV_LIKELY(inside >> i & 1)) {
      const tv_vec value = tv_vec_keep(spread != NULL ? tv_vec_look_up(tv_vec_load(x + offset), spread->lanes)
                                                      : tv_vec_load(x + offset));
      TV_UNROLL
      for (int tap = 0; tap < kernel; tap++) {
        const int p = (i - tap) / stride;
        if (i >= tap && (i - tap) % stride == 0 && p < DEPTHWISE_PIXELS) {
          sums[p] = tv_vec_fma(value, weights[tap], sums[p]);
        }
      }
    }
    offset += step;
  }
}
