// Where an integer convolution reads its input: the tables of offsets, and staging.
#include <string.h>

#include "base/cpu.h"
#include "base/memory.h"
#include "cpu/quantized/integer_conv.h"

enum {
  COLOURS = 3,
  BANDS_PER_CACHE = 6,    // A band's input leaves most of the second-level cache to weights and results.
  MAX_BAND_PIXELS = 768,  // Keeps the table of offsets small.
};

static int64_t span_of(const tv_window_axis *axis, int64_t outputs) {
  return (outputs - 1) * axis->stride + (axis->kernel - 1) * axis->dilation + 1;
}

// A pointwise convolution of dense pixels does not care where rows and samples end.
static void merge_axes(tv_integer_conv *conv) {
  int64_t pixels = 1;
  for (int index = conv->window.rank - 1; index >= 0; index--) {
    const tv_window_axis *axis = &conv->window.axes[index];
    if (axis->kernel != 1 || axis->stride != 1 || axis->output != axis->input ||
        (axis->input > 1 && conv->x_strides[index] != pixels * conv->channels)) {
      return;
    }
    pixels *= axis->input;
  }
  if (conv->sample_stride == pixels * conv->channels) {
    pixels *= conv->samples;
    conv->samples = 1;
  }
  conv->window =
      (tv_window){1, {{.input = pixels, .output = pixels, .kernel = 1, .stride = 1, .dilation = 1}}};
  conv->x_strides[0] = conv->channels;
}

static void settle_filter(tv_integer_conv *conv) {
  tv_integer_filter *filter = &conv->filter;
  const tv_window_axis *last = &conv->window.axes[conv->window.rank - 1];
  filter->taps = 1;
  for (int axis = 0; axis < conv->window.rank; axis++) {
    filter->taps *= conv->window.axes[axis].kernel;
  }
  filter->segment_taps = filter->groups == 1 && last->dilation == 1 ? last->kernel : 1;
  filter->depthwise = filter->groups > 1 && filter->inputs == 1 && filter->outputs == 1;
  if (filter->depthwise) {
    filter->outputs = filter->groups;
    filter->groups = 1;
  }
  tv_integer_filter_settle(filter);
}

static bool needs_staging(const tv_integer_conv *conv) {
  const tv_integer_filter *filter = &conv->filter;
  const bool overreads = filter->depthwise ? conv->channels % tv_dot_get()->lanes != 0
                                           : filter->segment_taps * filter->inputs % TV_DOT_STEP != 0;
  bool staged = overreads || conv->x_is_signed || conv->channel_stride != 1 ||
                (filter->segment_taps > 1 && conv->x_strides[conv->window.rank - 1] != conv->channels);
  int64_t dense = conv->channels;
  for (int index = conv->window.rank - 1; index >= 0; index--) {
    const tv_window_axis *axis = &conv->window.axes[index];
    staged |= axis->pad_begin > 0 || span_of(axis, axis->output) > axis->input;
    // A band is widened as one run.
    staged |= filter->may_be_wide && axis->input > 1 && conv->x_strides[index] != dense;
    dense *= axis->input;
  }
  return staged;
}

static tv_status settle_band(tv_integer_conv *conv) {
  const tv_window_axis *first = &conv->window.axes[0];
  int64_t bytes = conv->channels;
  conv->row_pixels = 1;
  for (int axis = conv->window.rank - 1; axis >= 0; axis--) {
    int64_t outputs = conv->window.axes[axis].output;
    if (axis == 0) {
      const int64_t fitting =
          (int64_t)tv_cpu_get()->l2_bytes / BANDS_PER_CACHE / tv_max(bytes, 1) / first->stride;
      outputs = conv->band_rows = tv_clamp(
          tv_min(tv_max(fitting, TV_DOT_ROWS / conv->row_pixels), MAX_BAND_PIXELS / conv->row_pixels), 1,
          outputs);
    } else {
      conv->row_pixels *= outputs;
    }
    conv->spans[axis] = span_of(&conv->window.axes[axis], outputs);
    conv->strides[axis] = conv->staged ? bytes : conv->x_strides[axis];
    if (!tv_checked_multiply(bytes, conv->spans[axis], &bytes) || bytes > TV_MAX_ELEMENTS) {
      return tv_fail(TV_LIMIT_ERROR, "the padded input is too large");
    }
  }
  conv->scratch_bytes = (size_t)(conv->band_rows * conv->row_pixels) * sizeof(int32_t) +
                        (conv->staged ? (size_t)bytes + TV_DOT_OVERREAD + TV_ALIGNMENT : 0);
  return TV_OK;
}

// Fills the offsets of a box of `sizes`, in row-major order, whose positions are `steps` apart.
static void fill_offsets(int rank, const int64_t *sizes, const int64_t *steps, int64_t *offsets) {
  int64_t count = 1;
  for (int axis = rank - 1; axis >= 0; axis--) {
    for (int64_t index = count; index < count * sizes[axis]; index++) {
      offsets[index] = offsets[index - count] + steps[axis];
    }
    count *= sizes[axis];
  }
}

tv_status tv_integer_conv_settle(tv_integer_conv *conv, tv_region *region) {
  conv->channel_stride = conv->channels > 1 ? conv->channel_stride : 1;
  merge_axes(conv);
  settle_filter(conv);
  conv->staged = needs_staging(conv);
  TV_TRY(settle_band(conv));
  TV_TRY(tv_memory_check(conv->scratch_bytes));
  conv->pixels = TV_REGION_NEW(region, int64_t, conv->band_rows * conv->row_pixels);
  conv->segments = TV_REGION_NEW(region, int64_t, conv->filter.taps / conv->filter.segment_taps);
  if (conv->pixels == NULL || conv->segments == NULL) {
    return tv_out_of_memory();
  }
  const int rank = conv->window.rank;
  int64_t sizes[2][TV_MAX_SPATIAL_RANK];
  int64_t steps[2][TV_MAX_SPATIAL_RANK];
  for (int index = 0; index < rank; index++) {
    const tv_window_axis *axis = &conv->window.axes[index];
    sizes[0][index] = index == 0 ? conv->band_rows : axis->output;
    steps[0][index] = sizes[0][index] > 1 ? axis->stride * conv->strides[index] : 0;
    sizes[1][index] = axis->kernel / (index == rank - 1 ? conv->filter.segment_taps : 1);
    steps[1][index] = sizes[1][index] > 1 ? axis->dilation * conv->strides[index] : 0;
  }
  fill_offsets(rank, sizes[0], steps[0], conv->pixels);
  fill_offsets(rank, sizes[1], steps[1], conv->segments);
  if (conv->filter.may_be_wide) {
    conv->wide_offset = (size_t)tv_round_up((int64_t)conv->scratch_bytes, TV_ALIGNMENT);
    conv->scratch_bytes =
        conv->wide_offset +
        (size_t)tv_integer_conv_reach(conv, conv->band_rows * conv->row_pixels) * sizeof(int16_t);
    TV_TRY(tv_memory_check(conv->scratch_bytes));
  }
  return TV_OK;
}

int64_t tv_integer_conv_reach(const tv_integer_conv *conv, int64_t pixels) {
  const tv_integer_filter *filter = &conv->filter;
  return conv->pixels[pixels - 1] + conv->segments[filter->taps / filter->segment_taps - 1] +
         (filter->groups - 1) * filter->inputs +
         tv_round_up(filter->segment_taps * filter->inputs, TV_DOT_STEP);
}

static void copy_flipped(uint8_t *restrict target, const uint8_t *restrict source, int64_t count) {
  enum { CHUNK = 32 };  // A constant count lets the compiler use vectors.
  int64_t done = 0;
  for (; done + CHUNK <= count; done += CHUNK) {
    for (int i = 0; i < CHUNK; i++) {
      target[done + i] = source[done + i] ^ 0x80;
    }
  }
  for (; done < count; done++) {
    target[done] = source[done] ^ 0x80;
  }
}

typedef struct staging {
  const tv_integer_conv *conv;
  tv_span channels;
  uint8_t zero_point;
} staging;

static void copy_run(const tv_integer_conv *conv, uint8_t *target, const uint8_t *source, int64_t count) {
  if (conv->x_is_signed) {
    copy_flipped(target, source, count);
  } else {
    memcpy(target, source, (size_t)count);
  }
}

static void interleave_colours(uint8_t *restrict target, const uint8_t *restrict source, int64_t plane,
                               int64_t pixels, uint8_t flip) {
  for (int64_t pixel = 0; pixel < pixels; pixel++, target += COLOURS) {
    target[0] = source[pixel] ^ flip;
    target[1] = source[pixel + plane] ^ flip;
    target[2] = source[pixel + 2 * plane] ^ flip;
  }
}

static void stage_pixels(const staging *job, const uint8_t *source, int64_t pixels, uint8_t *target) {
  const tv_integer_conv *conv = job->conv;
  const int64_t channels = conv->channels;
  const int64_t first = job->channels.first;
  const int64_t count = job->channels.end - first;
  const int64_t stride = conv->x_strides[conv->window.rank - 1];
  const uint8_t flip = conv->x_is_signed ? 0x80 : 0;
  if (conv->channel_stride == 1 && stride == channels && count == channels) {
    copy_run(conv, target, source, pixels * channels);
  } else if (conv->channel_stride == 1) {
    for (int64_t pixel = 0; pixel < pixels; pixel++) {
      copy_run(conv, target + pixel * channels + first, source + pixel * stride + first, count);
    }
  } else if (channels == COLOURS && stride == 1) {
    interleave_colours(target, source, conv->channel_stride, pixels, flip);
  } else {
    for (int64_t channel = first; channel < first + count; channel++) {
      const uint8_t *plane = source + channel * conv->channel_stride;
      for (int64_t pixel = 0; pixel < pixels; pixel++) {
        target[pixel * channels + channel] = plane[pixel * stride] ^ flip;
      }
    }
  }
}

static void pad_pixels(const staging *job, uint8_t *target, int64_t bytes) {
  const int64_t channels = job->conv->channels;
  const int64_t count = job->channels.end - job->channels.first;
  if (count == channels) {
    memset(target, job->zero_point, (size_t)bytes);
    return;
  }
  for (int64_t start = job->channels.first; start < bytes; start += channels) {
    memset(target + start, job->zero_point, (size_t)count);
  }
}

// Stages `count` positions of an axis, from `start` on, which may lie in the padding.
static void stage_axis(const staging *job, int axis, int64_t start, int64_t count, const uint8_t *source,
                       uint8_t *target) {
  const tv_integer_conv *conv = job->conv;
  const int64_t stride = conv->strides[axis];
  const int64_t before = tv_clamp(-start, 0, count);
  const int64_t end = tv_clamp(conv->window.axes[axis].input - start, before, count);
  pad_pixels(job, target, before * stride);
  pad_pixels(job, target + end * stride, (count - end) * stride);
  for (int64_t position = before; position < end && conv->channels > 0; position++) {
    const uint8_t *line = source + (start + position) * conv->x_strides[axis];
    if (axis == conv->window.rank - 1) {
      stage_pixels(job, line, end - before, target + position * stride);
      return;
    }
    stage_axis(job, axis + 1, -conv->window.axes[axis + 1].pad_begin, conv->spans[axis + 1], line,
               target + position * stride);
  }
}

void tv_integer_conv_stage(const tv_integer_conv *conv, const uint8_t *sample, uint8_t zero_point,
                           tv_span rows, tv_span channels, uint8_t *target) {
  const tv_window_axis *axis = &conv->window.axes[0];
  const int64_t span = span_of(axis, rows.end - rows.first);
  stage_axis(&(staging){conv, channels, zero_point}, 0, rows.first * axis->stride - axis->pad_begin, span,
             sample, target);
  memset(target + span * conv->strides[0], 0, TV_DOT_OVERREAD);
}
