// Direct convolution, as a matrix product whose rows are the windows themselves.
//
// Every window has the same shape in memory, so a row of the product is a pixel's address plus one shared
// list of runs, and nothing like an im2col matrix is ever built. Only padding breaks that. Where there is
// some, a thread first stages the input of its box of pixels, with a border of zeros, in scratch memory that
// stays in its cache. Input of 16 bits is widened on the way, unless it is multiplied in pairs: a pair then
// counts as one float, and the rest of this file need not know.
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
  MANY_GROUPS = 4,        // with so many for each share, one more or less does not matter
  MANY_BOXES = 8,         // likewise, for each thread
  MAX_BOX_PIXELS = 2048,  // bounds the tables of offsets
};

// Where the product finds the inputs of a box of output pixels.
typedef struct window_layout {
  tv_conv_axis axes[AXES];
  const tv_micro *micro;
  tv_dtype source_dtype;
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
  window_layout layout = {.axes = {TV_CONV_UNIT_AXIS},
                          .micro = convolver->micro,
                          .source_dtype = conv->dtype,
                          .unit = conv->channels.inputs};
  memcpy(&layout.axes[PLANES + 1], conv->axes, sizeof conv->axes);
  if (convolver->filter.format == TV_GEMM_BFLOAT16_PAIRS) {
    layout.source_dtype = TV_FLOAT32;
    layout.unit /= 2;
    for (int axis = 0; axis < AXES; axis++) {
      layout.axes[axis].x_stride /= 2;
    }
  }
  layout.staged = tv_is_narrow(layout.source_dtype);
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
  if (convolver->filter.format == TV_GEMM_BFLOAT16_PAIRS) {
    convolver->name = taps == 1 ? "pointwise, native bfloat16" : "direct, native bfloat16";
  }
  const int64_t depth = taps * channels->inputs;
  convolver->filter.fold = 1;
  if (convolver->filter.format != TV_GEMM_BFLOAT16_PAIRS && !convolver->filter.variant && depth > 0) {
    convolver->filter.fold =
        tv_gemm_choose_fold(convolver->micro, depth, column_count(channels), channels->inputs);
  }
  if (convolver->filter.fold > 1) {
    convolver->filter.format = TV_GEMM_FLOAT32;
  }
  convolver->packed_count =
      channels->groups *
      tv_conv_direct_packed_count(convolver->micro, &convolver->filter, depth, column_count(channels));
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

typedef struct direct_job {
  const tv_convolver *convolver;
  const tv_conv_operands *operands;
  window_layout layout;
  int64_t shares;  // of each box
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

static void fetch(const window_layout *layout, const void *source, int64_t offset, float *target,
                  int64_t count) {
  source = tv_conv_advance(source, offset, layout->source_dtype);
  if (tv_is_narrow(layout->source_dtype)) {
    layout->micro->narrow->widen(layout->source_dtype, source, target, count);
  } else {
    memcpy(target, source, (size_t)count * sizeof(float));
  }
}

// NOLINTNEXTLINE(misc-no-recursion): once for each axis.
static void stage(const window_layout *layout, const pixel_box *box, int axis, const void *source,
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
      fetch(layout, source, (start + first) * stride, target + first * stride, (end - first) * stride);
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
      fetch(layout, source, position * a->x_stride, target, stride);
    } else {
      stage(layout, box, axis + 1, tv_conv_advance(source, position * a->x_stride, layout->source_dtype),
            target);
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
                  .depth = tv_conv_taps(&job->convolver->filter) * layout->unit * layout->axes[PLANES].kernel,
                  .format = (tv_gemm_format)job->convolver->filter.format,
                  .fold = (int)job->convolver->filter.fold,
                  .c_dtype = job->convolver->y_dtype,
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
  gemm.a = tv_conv_advance(operands->x, x_offset, layout->source_dtype);
  gemm.a_rows = gemm.depth > 0 ? map_pixels(box, layout->pixel_steps, tables) : (tv_row_map){0, NULL};
  gemm.c = tv_conv_advance(operands->y, y_offset, gemm.c_dtype);
  gemm.residual = tv_conv_advance(operands->residual, y_offset, gemm.c_dtype);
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
  const pixel_box box = find_box(&job->layout, task / job->shares);
  const tv_gemm first = describe_product(job, &box, (int64_t *)(scratch + staged_bytes(&job->layout)));

  // A share is some whole groups, or else a share of each.
  const int64_t share = task % job->shares;
  const bool by_groups = channels->groups % job->shares == 0 || channels->groups > MANY_GROUPS * job->shares;
  const tv_span groups =
      by_groups ? tv_span_part(channels->groups, 1, job->shares, share) : (tv_span){0, channels->groups};
  const int64_t group_inputs = job->layout.unit * job->layout.axes[PLANES].kernel * conv->x_channel_stride;
  for (int64_t group = groups.first; group < groups.end; group++) {
    tv_gemm gemm = first;
    gemm.a = tv_conv_advance(gemm.a, group * group_inputs, job->layout.source_dtype);
    gemm.b += job->convolver->packed_count / channels->groups * group;
    gemm.c = tv_conv_advance(gemm.c, group * gemm.columns, gemm.c_dtype);
    gemm.bias = tv_conv_advance(gemm.bias, group * gemm.columns, TV_FLOAT32);
    gemm.residual = tv_conv_advance(gemm.residual, group * gemm.columns, gemm.c_dtype);
    if (job->layout.staged) {
      stage(&job->layout, &box, 0, gemm.a, (float *)scratch);
      gemm.a = (const float *)scratch;
    }
    tv_gemm_run_share(micro, &gemm, by_groups ? 1 : job->shares, by_groups ? 0 : share);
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
  const int64_t columns = tv_round_up(column_count(channels), convolver->micro->width);
  const int64_t taps = tv_conv_taps(&convolver->filter);
  const int threads = tv_team_size(operands->team);
  const int64_t tasks = tv_gemm_share_count(
      pixels, (double)(channels->groups * columns) * (double)(channels->inputs * taps), threads);
  // Every task reads the whole of the operand that is not cut, so cut the larger one.
  const int64_t boxes_wanted = pixels >= columns * taps ? tasks : 1;
  direct_job job = {convolver, operands,
                    lay_out(convolver, tv_min(convolver->block, tv_divide_up(pixels, boxes_wanted))), 1};
  const int64_t boxes = count_boxes(&job.layout);
  while (boxes * job.shares < tasks || (tasks >= threads && boxes * job.shares % threads != 0 &&
                                        boxes * job.shares < (int64_t)MANY_BOXES * threads)) {
    job.shares++;
  }
  tv_parallel_for(operands->team, boxes * job.shares, run_task, &job);
}
