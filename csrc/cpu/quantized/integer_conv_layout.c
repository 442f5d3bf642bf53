// Where an integer convolution reads its input: the tables of offsets, and staging.
#include <string.h>

#include "base/cpu.h"
#include "base/memory.h"
#include "cpu/conv/conv.h"
#include "cpu/micro/quantize.h"
#include "cpu/quantized/integer_depthwise.h"

enum {
  COLOURS = 3,
  MAX_PLANES = 8,  // An image of so few channels is staged plane by plane, with no copy before.
  OVERREAD = TV_GEMM_INT8_LONGEST_STEP,  // Bytes past a run that is not whole steps.
  BANDS_PER_CACHE = 6,    // A band's input leaves most of the second-level cache to weights and results.
  MAX_BAND_PIXELS = 768,  // Keeps the table of offsets small.
};

void tv_integer_conv_require_readable(tv_tensor *x, bool depthwise) {
  if (x->dims[1] > MAX_PLANES || depthwise) {
    tv_conv_require_channels_last(x);
  }
}

tv_integer_conv tv_integer_conv_describe(const tv_tensor *x, const tv_tensor *w, int64_t groups) {
  const int64_t taps = tv_dims_product(w->dims, 2, w->rank);
  tv_integer_conv conv = {.samples = x->dims[0],
                          .channels = x->dims[1],
                          .x_is_signed = x->dtype == TV_INT8,
                          .sample_stride = x->strides[0],
                          .channel_stride = x->strides[1],
                          .filter = {.groups = groups,
                                     .inputs = w->dims[1],
                                     .columns = w->dims[0] / groups,
                                     .input_stride = taps,
                                     .column_stride = w->dims[1] * taps,
                                     .is_unsigned = w->dtype == TV_UINT8}};
  for (int axis = 2; axis < x->rank; axis++) {
    conv.x_strides[axis - 2] = x->strides[axis];
  }
  return conv;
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

static const tv_gemm_kernel *settle_filter(tv_integer_conv *conv) {
  tv_int8_filter *filter = &conv->filter;
  const tv_window_axis *last = &conv->window.axes[conv->window.rank - 1];
  filter->taps = 1;
  for (int axis = 0; axis < conv->window.rank; axis++) {
    filter->taps *= conv->window.axes[axis].kernel;
  }
  conv->depthwise =
      tv_integer_conv_is_depthwise(filter->groups, filter->inputs, filter->groups * filter->columns);
  filter->segment_taps = conv->depthwise || (filter->groups == 1 && last->dilation == 1) ? last->kernel : 1;
  const tv_gemm_kernel *kernel = tv_gemm_find_int8();
  if (conv->depthwise) {
    filter->columns = filter->groups;
    filter->groups = 1;
  } else {
    kernel = tv_gemm_choose_int8(filter->taps / filter->segment_taps, filter->segment_taps * filter->inputs,
                                 filter->columns);
  }
  filter->kernel = tv_gemm_kernel_index(kernel);
  conv->panel_width = conv->depthwise ? TV_SUM_COLUMNS : kernel->panel_width;
  conv->panels = filter->groups * tv_divide_up(filter->columns, conv->panel_width);
  return kernel;
}

static bool needs_staging(const tv_integer_conv *conv, const tv_gemm_kernel *kernel) {
  const tv_int8_filter *filter = &conv->filter;
  const bool overreads = filter->segment_taps * filter->inputs % kernel->step != 0;
  bool staged = overreads || conv->x_is_signed || conv->channel_stride != 1 ||
                (filter->segment_taps > 1 && conv->x_strides[conv->window.rank - 1] != conv->channels);
  for (int index = conv->window.rank - 1; index >= 0; index--) {
    const tv_window_axis *axis = &conv->window.axes[index];
    staged |= axis->pad_begin > 0 || tv_integer_conv_span(axis, axis->output) > axis->input;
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
          tv_min(tv_max(fitting, TV_SUM_ROWS / conv->row_pixels), MAX_BAND_PIXELS / conv->row_pixels), 1,
          outputs);
    } else {
      conv->row_pixels *= outputs;
    }
    conv->spans[axis] = tv_integer_conv_span(&conv->window.axes[axis], outputs);
    conv->strides[axis] = conv->staged ? bytes : conv->x_strides[axis];
    if (!tv_checked_multiply(bytes, conv->spans[axis], &bytes) || bytes > TV_MAX_ELEMENTS) {
      return tv_fail(TV_LIMIT_ERROR, "the padded input is too large");
    }
  }
  conv->staged_bytes = conv->staged ? (size_t)tv_round_up(bytes + OVERREAD, TV_ALIGNMENT) : 0;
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

// Lists where each output of a band starts to read, and where its segments do.
static void list_offsets(const tv_integer_conv *conv, int64_t *pixels, int64_t *segments) {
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
  fill_offsets(rank, sizes[0], steps[0], pixels);
  fill_offsets(rank, sizes[1], steps[1], segments);
}

tv_status tv_integer_conv_settle(tv_integer_conv *conv, tv_gemm *gemm, tv_region *region) {
  const tv_int8_filter *filter = &conv->filter;
  conv->channel_stride = conv->channels > 1 ? conv->channel_stride : 1;
  if (!conv->keeps_axes) {
    merge_axes(conv);
  }
  gemm->kernel = settle_filter(conv);
  conv->staged = !conv->depthwise && needs_staging(conv, gemm->kernel);
  TV_TRY(settle_band(conv));
  gemm->rows = conv->band_rows * conv->row_pixels;
  gemm->columns = gemm->c.map.stride = gemm->residual.map.stride = filter->groups * filter->columns;
  gemm->depth = filter->taps * filter->inputs;
  gemm->a = (tv_rows){.dtype = TV_UINT8};
  if (conv->depthwise) {
    conv->scratch_bytes = tv_integer_depthwise_plan(conv);
    return tv_memory_check(conv->scratch_bytes);
  }
  gemm->segment_count = filter->taps / filter->segment_taps;
  gemm->groups = filter->groups;
  gemm->group_stride = filter->inputs;
  TV_TRY(tv_memory_check(conv->staged_bytes + (size_t)gemm->rows * sizeof(int64_t)));
  int64_t *pixels = TV_REGION_NEW(region, int64_t, gemm->rows);
  int64_t *segments = TV_REGION_NEW(region, int64_t, gemm->segment_count);
  if (pixels == NULL || segments == NULL) {
    return tv_out_of_memory();
  }
  list_offsets(conv, pixels, segments);
  gemm->a.map =
      conv->row_pixels > 1 ? (tv_row_map){0, pixels} : (tv_row_map){gemm->rows > 1 ? pixels[1] : 0, NULL};
  gemm->segments = segments;
  conv->scratch_bytes = conv->staged_bytes + tv_gemm_plan(gemm);
  return tv_memory_check(conv->scratch_bytes);
}

typedef struct staging {
  const tv_integer_conv *conv;
  int64_t first_input;
  uint8_t zero_point;
} staging;

static void copy_run(const tv_integer_conv *conv, uint8_t *target, const uint8_t *source, int64_t count) {
  if (conv->x_is_signed) {
    tv_micro_get()->quantize->flip_signs(source, count, target);
  } else {
    memcpy(target, source, (size_t)count);
  }
}

static void stage_pixels(const tv_integer_conv *conv, const uint8_t *source, int64_t pixels,
                         uint8_t *target) {
  const int64_t channels = conv->channels;
  const int64_t stride = conv->x_strides[conv->window.rank - 1];
  const uint8_t flip = conv->x_is_signed ? 0x80 : 0;
  if (conv->channel_stride == 1 && stride == channels) {
    copy_run(conv, target, source, pixels * channels);
  } else if (conv->channel_stride == 1) {
    for (int64_t pixel = 0; pixel < pixels; pixel++) {
      copy_run(conv, target + pixel * channels, source + pixel * stride, channels);
    }
  } else if (channels == COLOURS && stride == 1) {
    tv_micro_get()->quantize->interleave_colours(source, conv->channel_stride, pixels, flip, target);
  } else {
    for (int64_t channel = 0; channel < channels; channel++) {
      const uint8_t *plane = source + channel * conv->channel_stride;
      for (int64_t pixel = 0; pixel < pixels; pixel++) {
        target[pixel * channels + channel] = plane[pixel * stride] ^ flip;
      }
    }
  }
}

// Stages `count` positions of an axis, from `start` on, which may lie in the padding.
static void stage_axis(const staging *job, int axis, int64_t start, int64_t count, const uint8_t *source,
                       uint8_t *target) {
  const tv_integer_conv *conv = job->conv;
  const int64_t stride = conv->strides[axis];
  const int64_t before = tv_clamp(-start, 0, count);
  const int64_t end = tv_clamp(conv->window.axes[axis].input - start, before, count);
  const int64_t held = axis == 0 ? job->first_input : 0;
  memset(target, job->zero_point, (size_t)(before * stride));
  memset(target + end * stride, job->zero_point, (size_t)((count - end) * stride));
  for (int64_t position = before; position < end && conv->channels > 0; position++) {
    const uint8_t *line = source + (start + position - held) * conv->x_strides[axis];
    if (axis == conv->window.rank - 1) {
      stage_pixels(conv, line, end - before, target + position * stride);
      return;
    }
    stage_axis(job, axis + 1, -conv->window.axes[axis + 1].pad_begin, conv->spans[axis + 1], line,
               target + position * stride);
  }
}

void tv_integer_conv_stage(const tv_integer_conv *conv, const tv_integer_band *band, uint8_t zero_point,
                           uint8_t *target) {
  const tv_window_axis *axis = &conv->window.axes[0];
  const int64_t span = tv_integer_conv_span(axis, tv_span_length(band->rows));
  stage_axis(&(staging){conv, band->first_input, zero_point}, 0,
             band->rows.first * axis->stride - axis->pad_begin, span, band->x, target);
  memset(target + span * conv->strides[0], 0, OVERREAD);
}
