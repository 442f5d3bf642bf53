// Reads a channels-last image between its pixels: the taps of each axis in turn multiply out to a list of
// weighted pixels, and then all channels are blended at once.
#pragma once

#include "cpu/common/blend.h"

// The caller gives both lists room for the product of the axes' taps, and starts with one entry.
typedef struct tv_sampler {
  int64_t count;
  int64_t *offsets;
  double *weights;
} tv_sampler;

enum { TV_SAMPLER_AXIS_TAPS = 4 };

typedef struct tv_sampler_axis {
  int count;
  int64_t offsets[TV_SAMPLER_AXIS_TAPS];
  double weights[TV_SAMPLER_AXIS_TAPS];
} tv_sampler_axis;

static inline void tv_sampler_start(tv_sampler *sampler, int64_t offset, double weight) {
  sampler->count = 1;
  sampler->offsets[0] = offset;
  sampler->weights[0] = weight;
}

static inline void tv_sampler_extend(tv_sampler *sampler, const tv_sampler_axis *axis) {
  const int64_t count = sampler->count;
  for (int tap = axis->count - 1; tap >= 0; tap--) {
    for (int64_t entry = 0; entry < count; entry++) {
      sampler->offsets[tap * count + entry] = sampler->offsets[entry] + axis->offsets[tap];
      sampler->weights[tap * count + entry] = sampler->weights[entry] * axis->weights[tap];
    }
  }
  sampler->count *= axis->count;
}

// The two pixels around `position`, as far as they are inside an axis of that size.
static inline tv_sampler_axis tv_sampler_linear(double position, int64_t size, int64_t stride) {
  tv_sampler_axis axis = {0};
  if (position > -1 && position < (double)size) {
    const int64_t upper = (int64_t)(position + 1);
    const double fraction = position + 1 - (double)upper;
    for (int64_t place = upper - 1; place <= upper; place++) {
      axis.offsets[axis.count] = place * stride;
      axis.weights[axis.count] = place == upper ? fraction : 1 - fraction;
      axis.count += place >= 0 && place < size;
    }
  }
  return axis;
}

// Writes `width` channels. Without any pixel they are zeros.
void tv_sampler_read(const tv_sampler *sampler, tv_blend_types types, const void *image, int64_t width,
                     void *target);
