// Direct convolution, as a matrix product whose rows are the windows themselves.
//
// Every window has the same shape in memory, so a row of the product is a pixel's address plus one shared
// list of runs, and nothing like an im2col matrix is ever built. Only padding breaks that. Where there is
// some, a thread first stages the input of its box of pixels, with a border of zeros, in scratch memory that
// stays in its cache.
#include <string.h>

#include "base/cpu.h"
#include "base/memory.h"
#include "cpu/kernels/convolver.h"

enum {
  // An input that is read by planes has its channels as one more axis, outside the others, under a window as
  // long.
  AXES = TV_CONV_AXES + 1,
  PLANES = 0,
  LAST = AXES - 1,
  BOXES_PER_CACHE = 4,    // the staged input leaves most of the second-level cache to the product
  MIN_BOX_PIXELS = 64,    // each box reads all the weights
  MAX_BOX_PIXELS = 2048,  // bounds the tables of offsets
};

// Where the product finds the inputs of a box of output pixels.
typedef struct window_layout {
  tv_conv_axis axes[AXES];
  int64_t unit;  // floats that lie together at each position
  int64_t box[AXES];
  int64_t box_pixels;
  bool staged;
  // Windows that hardly overlap are staged one after another, without the gaps between their taps.
  bool gathered[AXES];
  int64_t staged_strides[AXES];
  int64_t staged_count;
  int64_t pixel_steps[AXES];
  int64_t tap_steps[AXES];
  int64_t runs[AXES];  // the window's size, less the axes that are contiguous within one run
  int64_t run_count;
} window_layout;

static int64_t covered_extent(const tv_conv_axis *axis, int64_t outputs) {
  return (outputs - 1) * axis->stride + (axis->kernel - 1) * axis->dilation + 1;
}

static int64_t staged_extent(const window_layout *layout, int axis, int64_t outputs) {
  return layout->gathered[axis] ? outputs * layout->axes[axis].kernel
                                : covered_extent(&layout->axes[axis], outputs);
}

// Chooses a box of at most `pixels`, in equal pieces of the axis that it cuts.
static void cut_box(window_layout *layout, int64_t pixels) {
  layout->box_pixels = 1;
  for (int axis = LAST; axis >= 0; axis--) {
    const int64_t outputs = layout->axes[axis].output;
    layout->box[axis] = tv_divide_up(outputs, tv_divide_up(outputs, tv_max(pixels, 1)));
    layout->box_pixels *= layout->box[axis];
    pixels = layout->box[axis] == outputs ? pixels / outputs : 0;
  }
}

static void find_runs(window_layout *layout) {
  int64_t length = layout->unit;
  layout->run_count = 1;
  for (int axis = LAST; axis >= 0; axis--) {
    const int64_t kernel = layout->axes[axis].kernel;
    const bool joins = layout->run_count == 1 && layout->tap_steps[axis] == length && kernel > 0;
    layout->runs[axis] = joins ? 1 : kernel;
    layout->run_count *= layout->runs[axis];
    length *= joins ? kernel : 1;
  }
}

// A smaller box never needs more scratch memory.
static window_layout lay_out(const tv_convolver *convolver, int64_t pixels) {
  const tv_conv *conv = &convolver->conv;
  window_layout layout = {.axes = {TV_CONV_UNIT_AXIS}, .unit = conv->channels.inputs};
  memcpy(&layout.axes[PLANES + 1], conv->axes, sizeof conv->axes);
  if (convolver->filter.variant) {
    layout.axes[PLANES].input = layout.axes[PLANES].kernel = conv->channels.inputs;
    layout.axes[PLANES].x_stride = conv->x_channel_stride;
    layout.unit = 1;
  }
  cut_box(&layout, pixels);
  for (int axis = 0; axis < AXES; axis++) {
    const tv_conv_axis *a = &layout.axes[axis];
    layout.staged |= a->pad > 0 || covered_extent(a, a->output) - a->pad > a->input;
  }
  layout.staged &= tv_conv_taps(&convolver->filter) * conv->channels.inputs > 0;
  int64_t count = layout.unit;
  for (int axis = LAST; axis >= 0; axis--) {
    const tv_conv_axis *a = &layout.axes[axis];
    const bool gathered = layout.staged && layout.box[axis] * a->kernel < covered_extent(a, layout.box[axis]);
    const int64_t stride = layout.staged ? count : a->x_stride;
    layout.gathered[axis] = gathered;
    layout.staged_strides[axis] = stride;
    layout.pixel_steps[axis] = stride * (gathered ? a->kernel : a->stride);
    layout.tap_steps[axis] = stride * (gathered ? 1 : a->dilation);
    count *= layout.staged ? staged_extent(&layout, axis, layout.box[axis]) : 0;
  }
  layout.staged_count = count;
  find_runs(&layout);
  return layout;
}

static int64_t column_count(const tv_conv_channels *channels) {
  return channels->outputs * channels->phases;
}

static int64_t staged_bytes(const window_layout *layout) {
  return tv_round_up(layout->staged_count * (int64_t)sizeof(float), TV_ALIGNMENT);
}

void tv_conv_direct_init(tv_convolver *convolver) {
  const tv_conv_channels *channels = &convolver->conv.channels;
  const int64_t taps = tv_conv_taps(&convolver->filter);
  convolver->filter.method = TV_CONV_DIRECT;
  convolver->filter.variant = convolver->conv.x_channel_stride != 1 && channels->inputs > 1;
  convolver->name = convolver->filter.variant ? "direct from planes" : taps == 1 ? "pointwise" : "direct";
  convolver->packed_count = channels->groups * tv_gemm_packed_count(convolver->micro, taps * channels->inputs,
                                                                    column_count(channels));
  int64_t pixels = MAX_BOX_PIXELS;
  window_layout layout = lay_out(convolver, pixels);
  while (pixels > MIN_BOX_PIXELS &&
         staged_bytes(&layout) > (int64_t)tv_cpu_get()->l2_bytes / BOXES_PER_CACHE) {
    pixels = tv_max(pixels * 3 / 4, MIN_BOX_PIXELS);
    layout = lay_out(convolver, pixels);
  }
  // Pieces are made equal, so a lower limit could give a larger box. With the box's own size as the limit it
  // cannot.
  convolver->block = layout.box_pixels;
  const int64_t offsets = 2 * layout.box_pixels + taps * (convolver->filter.variant ? channels->inputs : 1);
  convolver->scratch_bytes = staged_bytes(&layout) + offsets * (int64_t)sizeof(int64_t) +
                             column_count(channels) * (int64_t)sizeof(float);
}

// Packing. The depth runs over (tap, input), or by planes over (input, tap).

typedef struct panel_target {
  float *rows;
  int64_t tap_stride;
  int64_t input_stride;
} panel_target;

static void pack_phased_panel(const tv_conv_filter *filter, const float *weights, tv_span columns,
                              int64_t width, panel_target target) {
  const tv_conv_channels *channels = &filter->channels;
  for (int64_t tap = 0; tap < tv_conv_taps(filter); tap++) {
    for (int64_t i = 0; i < width; i++) {
      const int64_t column = columns.first + i;
      const int64_t offset = tv_conv_tap_offset(filter, tap) +
                             column / channels->outputs * channels->w_phase_stride +
                             column % channels->outputs * channels->w_output_stride;
      for (int64_t input = 0; input < channels->inputs; input++) {
        target.rows[tap * target.tap_stride + input * target.input_stride + i] =
            column < columns.end ? weights[offset + input * channels->w_input_stride] : 0;
      }
    }
  }
}

// Transposes along whichever of taps and inputs is contiguous in the source.
static void pack_panel(const tv_micro *micro, const tv_conv_filter *filter, const float *weights,
                       int64_t columns, panel_target target) {
  const tv_conv_channels *channels = &filter->channels;
  const int64_t taps = tv_conv_taps(filter);
  if (tv_conv_taps_are_dense(filter) && taps > 1) {
    for (int64_t input = 0; input < channels->inputs; input++) {
      micro->gemm->pack(weights + channels->w_offset + input * channels->w_input_stride, 1,
                        channels->w_output_stride, taps, columns, target.rows + input * target.input_stride,
                        target.tap_stride);
    }
    return;
  }
  for (int64_t tap = 0; tap < taps; tap++) {
    micro->gemm->pack(weights + tv_conv_tap_offset(filter, tap), channels->w_input_stride,
                      channels->w_output_stride, channels->inputs, columns,
                      target.rows + tap * target.tap_stride, target.input_stride);
  }
}

void tv_conv_direct_pack(const tv_micro *micro, const tv_conv_filter *filter, const float *weights,
                         float *packed) {
  const tv_conv_channels *channels = &filter->channels;
  const int64_t taps = tv_conv_taps(filter);
  const int64_t depth = taps * channels->inputs;
  for (int64_t group = 0; group < channels->groups && depth > 0; group++) {
    const float *source = weights + group * channels->w_group_stride;
    for (int64_t panel = 0; panel < tv_gemm_panel_count(micro, column_count(channels)); panel++) {
      const tv_span columns = tv_gemm_panel_columns(micro, column_count(channels), panel);
      const int64_t width = tv_round_up(columns.end - columns.first, micro->width);
      const panel_target target = {packed, filter->variant ? width : channels->inputs * width,
                                   filter->variant ? taps * width : width};
      if (channels->phases > 1) {
        pack_phased_panel(filter, source, columns, width, target);
      } else {
        pack_panel(micro, filter, source + columns.first * channels->w_output_stride,
                   columns.end - columns.first, target);
      }
      packed += depth * width;
    }
  }
}

// Running.

typedef struct direct_job {
  const tv_convolver *convolver;
  const tv_conv_operands *operands;
  window_layout layout;
  int64_t panel_parts;
} direct_job;

typedef struct pixel_box {
  int64_t first[AXES];
  int64_t size[AXES];
  int64_t pixels;
} pixel_box;

static pixel_box find_box(const window_layout *layout, int64_t index) {
  pixel_box box = {.pixels = 1};
  for (int axis = LAST; axis >= 0; axis--) {
    const int64_t pieces = tv_divide_up(layout->axes[axis].output, layout->box[axis]);
    box.first[axis] = index % pieces * layout->box[axis];
    box.size[axis] = tv_min(layout->box[axis], layout->axes[axis].output - box.first[axis]);
    box.pixels *= box.size[axis];
    index /= pieces;
  }
  return box;
}

// Lists the offsets of a grid's points, in row-major order.
static int64_t *list_offsets(const int64_t sizes[AXES], const int64_t steps[AXES], int64_t *offsets) {
  int64_t count = 1;
  offsets[0] = 0;
  for (int axis = LAST; axis >= 0; axis--) {
    for (int64_t i = count; i < count * sizes[axis]; i++) {
      offsets[i] = offsets[i - count] + steps[axis];
    }
    count *= sizes[axis];
  }
  return offsets;
}

static tv_row_map map_pixels(const pixel_box *box, const int64_t steps[AXES], int64_t *offsets) {
  return (tv_row_map){steps[LAST],
                      box->pixels == box->size[LAST] ? NULL : list_offsets(box->size, steps, offsets)};
}

// NOLINTNEXTLINE(misc-no-recursion): once for each axis.
static void stage(const window_layout *layout, const pixel_box *box, int axis, const float *source,
                  float *target) {
  const tv_conv_axis *a = &layout->axes[axis];
  const int64_t stride = layout->staged_strides[axis];
  const size_t bytes = (size_t)stride * sizeof(float);
  const int64_t extent = staged_extent(layout, axis, box->size[axis]);
  const int64_t start = box->first[axis] * a->stride - a->pad;
  if (axis == LAST && !layout->gathered[axis] && a->x_stride == stride) {
    const int64_t first = tv_clamp(-start, 0, extent);
    const int64_t end = tv_clamp(a->input - start, first, extent);
    memset(target, 0, (size_t)first * bytes);
    if (first < end) {
      memcpy(target + first * stride, source + (start + first) * stride, (size_t)(end - first) * bytes);
    }
    memset(target + end * stride, 0, (size_t)(extent - end) * bytes);
    return;
  }
  for (int64_t i = 0; i < extent; i++, target += stride) {
    const int64_t position =
        start + (layout->gathered[axis] ? i / a->kernel * a->stride + i % a->kernel * a->dilation : i);
    if (position < 0 || position >= a->input) {
      memset(target, 0, bytes);
    } else if (axis == LAST) {
      memcpy(target, source + position * a->x_stride, bytes);
    } else {
      stage(layout, box, axis + 1, source + position * a->x_stride, target);
    }
  }
}

static const float *repeat_bias(const tv_conv_channels *channels, const float *bias, float *target) {
  for (int64_t phase = 0; phase < channels->phases; phase++) {
    memcpy(target + phase * channels->outputs, bias, (size_t)channels->outputs * sizeof(float));
  }
  return target;
}

// The product of one box, for the first group, with its tables in `tables`. A is where it lies in the input.
static tv_gemm describe_product(const direct_job *job, const pixel_box *box, int64_t *tables) {
  const window_layout *layout = &job->layout;
  const tv_conv_operands *operands = job->operands;
  const tv_conv_channels *channels = &job->convolver->conv.channels;
  tv_gemm gemm = {.rows = box->pixels,
                  .columns = column_count(channels),
                  .depth = tv_conv_taps(&job->convolver->filter) * channels->inputs,
                  .b = operands->packed,
                  .bias = operands->bias,
                  .finish = operands->finish};
  int64_t x_offset = 0;
  int64_t y_offset = 0;
  int64_t y_steps[AXES];
  for (int axis = 0; axis < AXES; axis++) {
    const tv_conv_axis *a = &layout->axes[axis];
    x_offset += layout->staged || gemm.depth == 0 ? 0 : (box->first[axis] * a->stride - a->pad) * a->x_stride;
    y_offset += box->first[axis] * a->y_stride;
    y_steps[axis] = a->y_stride;
  }
  gemm.a = operands->x + x_offset;
  gemm.a_rows = gemm.depth > 0 ? map_pixels(box, layout->pixel_steps, tables) : (tv_row_map){0, NULL};
  gemm.c = operands->y + y_offset;
  gemm.residual = operands->residual != NULL ? operands->residual + y_offset : NULL;
  gemm.c_rows = gemm.residual_rows = map_pixels(box, y_steps, tables + box->pixels);
  tables += 2 * box->pixels;
  if (layout->run_count > 1) {
    gemm.segments = list_offsets(layout->runs, layout->tap_steps, tables);
    gemm.segment_count = layout->run_count;
  }
  if (gemm.bias != NULL && channels->phases > 1) {
    gemm.bias = repeat_bias(channels, gemm.bias, (float *)(tables + gemm.segment_count));
  }
  return gemm;
}

static void run_task(void *context, int64_t task, int worker) {
  const direct_job *job = context;
  const tv_micro *micro = job->convolver->micro;
  const tv_conv *conv = &job->convolver->conv;
  const tv_conv_channels *channels = &conv->channels;
  char *scratch = job->operands->scratch + (size_t)worker * job->operands->scratch_stride;
  const pixel_box box = find_box(&job->layout, task / job->panel_parts);
  const tv_gemm first = describe_product(job, &box, (int64_t *)(scratch + staged_bytes(&job->layout)));

  // A part is a range of panels, counted through all the groups.
  const int64_t panels = tv_gemm_panel_count(micro, first.columns);
  const tv_span part = tv_span_part(channels->groups * panels, 1, job->panel_parts, task % job->panel_parts);
  const int64_t packed_count = tv_gemm_packed_count(micro, first.depth, first.columns);
  for (int64_t group = part.first / panels; group * panels < part.end; group++) {
    tv_gemm gemm = first;
    gemm.a += group * channels->inputs * conv->x_channel_stride;
    gemm.b += group * packed_count;
    gemm.c += group * gemm.columns;
    gemm.bias = gemm.bias != NULL ? gemm.bias + group * gemm.columns : NULL;
    gemm.residual = gemm.residual != NULL ? gemm.residual + group * gemm.columns : NULL;
    if (job->layout.staged) {
      stage(&job->layout, &box, 0, gemm.a, (float *)scratch);
      gemm.a = (const float *)scratch;
    }
    tv_gemm_run_part(
        micro, &gemm, (tv_span){0, gemm.rows},
        (tv_span){tv_max(part.first - group * panels, 0), tv_min(part.end - group * panels, panels)});
  }
}

static int64_t count_boxes(const window_layout *layout) {
  int64_t count = 1;
  for (int axis = 0; axis < AXES; axis++) {
    count *= tv_divide_up(layout->axes[axis].output, layout->box[axis]);
  }
  return count;
}

void tv_conv_direct_run(const tv_convolver *convolver, const tv_conv_operands *operands) {
  const tv_conv_channels *channels = &convolver->conv.channels;
  const int64_t pixels = tv_conv_pixels(&convolver->conv);
  const int64_t taps = tv_conv_taps(&convolver->filter);
  const tv_gemm_extent extent = {
      .rows = pixels,
      .panels = channels->groups * tv_gemm_panel_count(convolver->micro, column_count(channels)),
      .a_floats = (double)pixels * (double)(channels->groups * channels->inputs),
      .b_floats = (double)(channels->groups * column_count(channels)) * (double)(channels->inputs * taps)};
  const tv_gemm_split split = tv_gemm_split_extent(extent, tv_team_size(operands->team));
  direct_job job = {convolver, operands,
                    lay_out(convolver, tv_min(convolver->block, tv_divide_up(pixels, split.row_parts))),
                    split.panel_parts};
  tv_parallel_for(operands->team, count_boxes(&job.layout) * job.panel_parts, run_task, &job);
}
