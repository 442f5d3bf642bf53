#include "cpu/conv/clip.h"

enum {
  MAX_STRETCHES = 7,  // of a clipped axis
  REGION_ROWS = 16,   // reading a region's weights, in pixels' worth of multiplies
};

static const double REQUIRED_GAIN = 1.05;

typedef struct stretch {
  tv_span outputs;
  tv_span taps;
} stretch;

static stretch stretch_from(const tv_conv_axis *axis, int64_t output) {
  const int64_t start = output * axis->stride - axis->pad;
  const int64_t first = tv_min(tv_divide_up(tv_max(-start, 0), axis->dilation), axis->kernel);
  const int64_t end = tv_min(tv_divide_up(tv_max(axis->input - start, 0), axis->dilation), axis->kernel);
  int64_t next = axis->output;
  if (first > 0) {
    next = tv_min(next, tv_divide_up(axis->pad - (first - 1) * axis->dilation, axis->stride));
  }
  if (end > 0) {
    next = tv_min(next, tv_divide_up(axis->input + axis->pad - (end - 1) * axis->dilation, axis->stride));
  }
  return (stretch){{output, next}, {first, tv_max(end, first)}};
}

// Over an axis's stretches: the sum of their taps, and the same weighted by their outputs.
typedef struct axis_work {
  double reads;
  double multiplies;
} axis_work;

static axis_work measure_clipped(const tv_conv_axis *axis) {
  axis_work work = {0, 0};
  stretch each = {.outputs = {0, 0}};
  for (int count = 0; each.outputs.end < axis->output; count++) {
    if (count == MAX_STRETCHES) {
      return (axis_work){INFINITY, INFINITY};
    }
    each = stretch_from(axis, each.outputs.end);
    work.reads += (double)(each.taps.end - each.taps.first);
    work.multiplies +=
        (double)(each.taps.end - each.taps.first) * (double)(each.outputs.end - each.outputs.first);
  }
  return work;
}

double tv_conv_choose_clipping(const tv_conv *conv, unsigned *out_axes) {
  axis_work work = {(double)REGION_ROWS, 1};
  for (int axis = 0; axis < TV_CONV_AXES; axis++) {
    work.reads *= (double)conv->axes[axis].kernel;
    work.multiplies *= (double)conv->axes[axis].kernel * (double)conv->axes[axis].output;
  }
  const double whole = work.reads + work.multiplies;
  *out_axes = 0;
  for (int axis = 0; axis < TV_CONV_AXES && whole > 0; axis++) {
    const tv_conv_axis *a = &conv->axes[axis];
    const axis_work own = measure_clipped(a);
    const axis_work clipped = {work.reads * own.reads / (double)a->kernel,
                               work.multiplies * own.multiplies / ((double)a->kernel * (double)a->output)};
    if (a->kernel > 1 &&
        (clipped.reads + clipped.multiplies) * REQUIRED_GAIN < work.reads + work.multiplies) {
      *out_axes |= 1U << axis;
      work = clipped;
    }
  }
  return whole > 0 ? (work.reads + work.multiplies) / whole : 1;
}

bool tv_conv_next_region(const tv_conv *whole, unsigned axes, tv_conv_region *region) {
  int moving = TV_CONV_AXES;
  if (region->outputs[0].end > 0) {
    do {
      moving--;
    } while (moving >= 0 && region->outputs[moving].end == whole->axes[moving].output);
    if (moving < 0) {
      return false;
    }
  }
  region->conv = *whole;
  region->conv.y_offset = 0;
  for (int index = 0; index < TV_CONV_AXES; index++) {
    tv_conv_axis *axis = &region->conv.axes[index];
    const tv_span before = region->outputs[index];
    const int64_t output = index == moving ? before.end : index < moving ? before.first : 0;
    const stretch found =
        axes >> index & 1 ? stretch_from(axis, output) : (stretch){{0, axis->output}, {0, axis->kernel}};
    region->outputs[index] = found.outputs;
    region->taps[index] = found.taps;
    region->conv.y_offset += output * axis->y_stride;
    axis->pad -= output * axis->stride + found.taps.first * axis->dilation;
    axis->output = found.outputs.end - output;
    axis->kernel = found.taps.end - found.taps.first;
  }
  return true;
}
