// A transposed convolution is a set of ordinary ones.
//
// Along an axis of stride s, the outputs fall into s phases, by their position modulo s. All outputs of a
// phase use the same taps, so each phase is a convolution of stride 1 with those taps reversed, which writes
// every s-th pixel. No multiply is spent on the zeros between the inputs, and no output is written twice.
//
// Neighbouring phases along the last axis are neighbours in memory. Where they also read the same inputs,
// they are computed as one pixel of more channels, which fills the vectors even if there is only one output
// channel.
#include "cpu/conv/conv.h"

// With more output channels than this the vectors are full anyway, so it is not worth packing extra weights
// for the partial pixels at the ends of a line.
enum { FEW_CHANNELS = 32 };

// `count` runs of `phases` outputs, a stride apart, from output `first`.
typedef struct output_set {
  int64_t first;
  int64_t phases;
  int64_t count;
} output_set;

static int64_t greatest_common_divisor(int64_t a, int64_t b) {
  while (b != 0) {
    const int64_t rest = a % b;
    a = b;
    b = rest;
  }
  return a;
}

// Turns one axis of `conv` from its transposed form into the ordinary convolution that gives these outputs.
static void select_outputs(tv_conv *conv, int index, output_set set) {
  tv_conv_axis *axis = &conv->axes[index];
  const int64_t divisor = greatest_common_divisor(axis->stride, axis->dilation);
  const int64_t tap_step = axis->stride / divisor;
  int64_t last_tap = axis->kernel - 1;
  while (last_tap >= 0 && (set.first + axis->pad - last_tap * axis->dilation) % axis->stride != 0) {
    last_tap--;
  }
  conv->y_offset += set.first * axis->y_stride;
  conv->channels.w_offset += tv_max(last_tap, 0) * axis->w_stride;
  conv->channels.phases *= set.phases;
  conv->channels.w_phase_stride += set.phases > 1 ? axis->w_stride : 0;
  axis->kernel = last_tap < 0 ? 0 : last_tap / tap_step + 1;
  axis->pad = (last_tap * axis->dilation - set.first - axis->pad) / axis->stride;
  axis->output = set.count;
  axis->y_stride *= set.count > 1 ? axis->stride : 1;
  axis->w_stride *= axis->kernel > 1 ? -tap_step : 1;
  axis->dilation /= divisor;
  axis->stride = 1;
}

// The part of a stride at the start of a line, the whole strides, and the part at its end; some may be empty.
static void cut_line(const tv_conv_axis *axis, output_set out_sets[3]) {
  const int64_t head = tv_min((axis->stride - axis->pad % axis->stride) % axis->stride, axis->output);
  const int64_t rest = axis->output - head;
  out_sets[0] = (output_set){0, head, head > 0};
  out_sets[1] = (output_set){head, axis->stride, rest / axis->stride};
  out_sets[2] =
      (output_set){axis->output - rest % axis->stride, rest % axis->stride, rest % axis->stride > 0};
}

static bool joins_phases(const tv_conv *conv, int index) {
  const tv_conv_axis *axis = &conv->axes[index];
  const bool whole_strides = axis->pad % axis->stride == 0 && axis->output % axis->stride == 0;
  return index == TV_CONV_WIDTH && conv->channels.groups == 1 && axis->dilation == 1 &&
         axis->kernel % axis->stride == 0 && (whole_strides || conv->channels.outputs < FEW_CHANNELS);
}

static int64_t count_sets(const tv_conv *conv, int index) {
  return joins_phases(conv, index) ? 3 : tv_min(conv->axes[index].stride, conv->axes[index].output);
}

static output_set find_set(const tv_conv *conv, int index, int64_t set) {
  const tv_conv_axis *axis = &conv->axes[index];
  if (!joins_phases(conv, index)) {
    return (output_set){set, 1, tv_divide_up(axis->output - set, axis->stride)};
  }
  output_set sets[3];
  cut_line(axis, sets);
  return sets[set];
}

tv_status tv_conv_split_transposed(const tv_conv *whole, tv_region *region, tv_conv **out_parts,
                                   int64_t *out_count) {
  int64_t combinations = 1;
  for (int axis = 0; axis < TV_CONV_AXES; axis++) {
    combinations *= count_sets(whole, axis);
  }
  tv_conv *parts = TV_REGION_NEW(region, tv_conv, combinations);
  if (parts == NULL) {
    return tv_out_of_memory();
  }
  int64_t count = 0;
  for (int64_t combination = 0; combination < combinations; combination++) {
    parts[count] = *whole;
    int64_t rest = combination;
    for (int axis = TV_CONV_AXES - 1; axis >= 0; axis--) {
      select_outputs(&parts[count], axis, find_set(whole, axis, rest % count_sets(whole, axis)));
      rest /= count_sets(whole, axis);
    }
    count += tv_conv_pixels(&parts[count]) > 0;
  }
  *out_parts = parts;
  *out_count = count;
  return TV_OK;
}
