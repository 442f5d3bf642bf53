// Direct convolution, as a matrix product whose rows are the windows themselves, a box of pixels at a time.
// Nothing like an im2col matrix is ever built: box.h says how.
#include <string.h>

#include "base/cpu.h"
#include "base/memory.h"
#include "cpu/conv/box.h"
#include "cpu/conv/conv_int8.h"
#include "cpu/conv/methods.h"
#include "cpu/gemm/rounded.h"
#include "cpu/gemm/split_k.h"

enum {
  BOXES_PER_CACHE = 4,    // the staged input leaves most of the second-level cache to the product
  MIN_BOX_PIXELS = 64,    // each box reads all the weights
  MAX_BOX_PIXELS = 2048,  // bounds the tables of offsets
  FETCHED_PER_CACHE = 8,  // the floats of one box, which are prefetched while the one before is multiplied
  KEPT_PIXELS = 256,      // for a task in int8, which rounds the lines around its own too
  MANY_GROUPS = 4,        // with so many for each share, one more or less does not matter
  MANY_BOXES = 8,         // likewise, for each thread
};

// Each region rounds its pixels again, and is shared among the threads in its own way.
static const double MOST_CLIPPED_INT8_WORK = 0.85;

// A thread's scratch memory begins with what it has staged, which its next task may well need again.
typedef struct staging {
  int64_t box;  // or -1
  int64_t group;
  _Alignas(TV_ALIGNMENT) char input[];
} staging;

static int64_t column_count(const tv_conv_channels *channels) {
  return channels->outputs * channels->phases;
}

static int64_t input_bytes(const tv_box_layout *layout) {
  return tv_round_up(layout->staged_count * tv_conv_element_bytes(layout->staged_dtype), TV_ALIGNMENT);
}

// Rounded windows follow the input.
static int64_t staged_bytes(const tv_convolver *convolver, const tv_box_layout *layout) {
  return (int64_t)sizeof(staging) + input_bytes(layout) + tv_conv_window_bytes(convolver, layout->box_pixels);
}

static bool weights_stay_cached(const tv_convolver *convolver) {
  return convolver->packed_bytes <= (int64_t)tv_cpu_get()->l2_bytes / BOXES_PER_CACHE;
}

// A pointwise product in int8 spends as long on reading its floats as on multiplying, so the two must
// overlap.
static int64_t most_box_pixels(const tv_convolver *convolver) {
  if (!tv_conv_rounds_pixels(&convolver->conv) || convolver->strips.taps > 1 ||
      !weights_stay_cached(convolver)) {
    return MAX_BOX_PIXELS;
  }
  const int64_t pixel_bytes = convolver->conv.channels.inputs * (int64_t)sizeof(float);
  return tv_clamp((int64_t)tv_cpu_get()->l2_bytes / FETCHED_PER_CACHE / pixel_bytes, MIN_BOX_PIXELS,
                  MAX_BOX_PIXELS);
}

static tv_box_layout fit_cache(const tv_convolver *convolver, const tv_conv_region *region) {
  int64_t pixels = most_box_pixels(convolver);
  tv_box_layout layout = tv_box_lay_out(convolver, region, pixels);
  while (pixels > MIN_BOX_PIXELS &&
         staged_bytes(convolver, &layout) > (int64_t)tv_cpu_get()->l2_bytes / BOXES_PER_CACHE) {
    pixels = tv_max(pixels * 3 / 4, MIN_BOX_PIXELS);
    layout = tv_box_lay_out(convolver, region, pixels);
  }
  return layout;
}

static const char *name_method(const tv_convolver *convolver) {
  const tv_conv_filter *filter = &convolver->filter;
  if (convolver->gemm_kernel->a == TV_BFLOAT16) {
    return tv_conv_taps(filter) == 1 ? "pointwise, native bfloat16" : "direct, native bfloat16";
  }
  if (convolver->gemm_kernel->a == TV_INT8) {
    return filter->variant ? "windows, int8" : tv_conv_taps(filter) == 1 ? "pointwise, int8" : "direct, int8";
  }
  return filter->variant ? "direct from planes" : tv_conv_taps(filter) == 1 ? "pointwise" : "direct";
}

void tv_conv_direct_init(tv_convolver *convolver, bool may_clip) {
  const tv_conv_channels *channels = &convolver->conv.channels;
  tv_conv_filter *filter = &convolver->filter;
  const int64_t depth = tv_conv_taps(filter) * channels->inputs;
  filter->method = TV_CONV_DIRECT;
  const bool is_int8 = convolver->gemm_kernel->a == TV_INT8;
  filter->variant = is_int8 ? tv_conv_rounds_windows(&convolver->conv)
                            : convolver->conv.x_channel_stride != 1 && channels->inputs > 1;
  const tv_gemm_kernel *wide = tv_gemm_find(TV_FLOAT32, TV_FLOAT32, TV_GEMM_PANELS);
  filter->split_k = 1;
  if (convolver->gemm_kernel->a == wide->a && !filter->variant && depth > 0) {
    filter->split_k = tv_gemm_choose_split_k(wide, depth, column_count(channels), channels->inputs);
  }
  if (filter->split_k > 1) {
    tv_convolver_use_kernel(convolver, wide);
  } else if (may_clip && !filter->variant) {
    const double work = tv_conv_choose_clipping(&convolver->conv, &convolver->clipped_axes);
    convolver->clipped_axes = is_int8 && work > MOST_CLIPPED_INT8_WORK ? 0 : convolver->clipped_axes;
  }
  convolver->name = name_method(convolver);
  convolver->packed_bytes =
      channels->groups * (is_int8 ? tv_conv_int8_packed_bytes(convolver)
                                  : tv_conv_direct_packed_bytes(filter, depth, column_count(channels)));
  for (tv_conv_region region = {0};
       tv_conv_next_region(&convolver->conv, convolver->clipped_axes, &region);) {
    const tv_box_layout layout = fit_cache(convolver, &region);
    // Pieces are made equal, so a lower limit could give a larger box. With the box's own size as the limit
    // it cannot.
    convolver->block = layout.box_pixels;
    const int64_t offsets =
        2 * layout.box_pixels + tv_conv_taps(filter) * (filter->variant ? channels->inputs : 1);
    convolver->scratch_bytes = tv_max(convolver->scratch_bytes,
                                      staged_bytes(convolver, &layout) + offsets * (int64_t)sizeof(int64_t) +
                                          column_count(channels) * (int64_t)sizeof(float));
  }
}

typedef struct direct_job {
  const tv_convolver *convolver;
  const tv_conv_operands *operands;
  int64_t y_offset;  // of the region
  tv_box_layout layout;
  int64_t shares;  // of each box
} direct_job;

static tv_row_map map_pixels(const tv_box *box, const int64_t steps[TV_BOX_AXES], int64_t *offsets) {
  const int last = TV_BOX_AXES - 1;
  bool even = true;
  int64_t inner_pixels = 1;
  for (int axis = last; axis >= 0; inner_pixels *= box->size[axis--]) {
    even &= box->size[axis] == 1 || steps[axis] == inner_pixels * steps[last];
  }
  return (tv_row_map){steps[last], even ? NULL : tv_box_list_offsets(box->size, steps, offsets)};
}

static const float *repeat_bias(const tv_conv_channels *channels, const float *bias, float *target) {
  for (int64_t phase = 0; phase < channels->phases; phase++) {
    memcpy(target + phase * channels->outputs, bias, (size_t)channels->outputs * sizeof(float));
  }
  return target;
}

// The product of one box, for the first group, with its tables in `tables`. A is where it lies in the input.
static tv_gemm describe_product(const direct_job *job, const tv_box *box, int64_t *tables) {
  const tv_box_layout *layout = &job->layout;
  const tv_conv_operands *operands = job->operands;
  const tv_convolver *convolver = job->convolver;
  tv_gemm gemm = {
      .kernel = convolver->gemm_kernel,
      .rows = box->pixels,
      .columns = column_count(&convolver->conv.channels),
      .depth = tv_conv_taps(&convolver->filter) * layout->unit * layout->axes[TV_BOX_PLANES].kernel,
      .split_k = (int)convolver->filter.split_k,
      .b = tv_convolver_weights(convolver, operands->packed),
      .bias = operands->bias,
      .epilogue = operands->epilogue,
      .team = operands->team};
  bool reads = layout->unit > 0;
  int64_t x_offset = 0;
  int64_t y_offset = job->y_offset;
  int64_t y_steps[TV_BOX_AXES];
  for (int axis = 0; axis < TV_BOX_AXES; axis++) {
    const tv_conv_axis *a = &layout->axes[axis];
    reads &= a->kernel > 0;
    x_offset += (box->first[axis] * a->stride - a->pad) * a->x_stride;
    y_offset += box->first[axis] * a->y_stride;
    y_steps[axis] = a->y_stride;
  }
  const tv_dtype y_dtype = tv_is_narrow(convolver->y_dtype) ? convolver->y_dtype : TV_FLOAT32;
  const tv_row_map y_rows = map_pixels(box, y_steps, tables + box->pixels);
  gemm.a =
      (tv_rows){layout->staged_dtype,
                tv_conv_advance(operands->x, reads && !layout->staged ? x_offset : 0, layout->source_dtype),
                reads ? map_pixels(box, layout->pixel_steps, tables) : (tv_row_map){0, NULL}};
  gemm.c = (tv_rows){y_dtype, tv_conv_advance(operands->y, y_offset, y_dtype), y_rows};
  gemm.residual = (tv_rows){y_dtype, tv_conv_advance(operands->residual, y_offset, y_dtype), y_rows};
  tables += 2 * box->pixels;
  if (layout->run_count > 1) {
    gemm.segments = tv_box_list_runs(layout, tables);
    gemm.segment_count = layout->run_count;
  }
  if (gemm.bias != NULL && convolver->conv.channels.phases > 1) {
    gemm.bias = repeat_bias(&convolver->conv.channels, gemm.bias, (float *)(tables + gemm.segment_count));
  }
  return gemm;
}

// Where a staged box is whole lines of an image, or a part of one line, the next one's input is what follows.
static void look_ahead(const direct_job *job, const tv_box *box, tv_gemm *gemm) {
  const tv_box_layout *layout = &job->layout;
  const int last = TV_BOX_AXES - 1;
  const int axis = box->size[last] < layout->axes[last].output ? last : last - 1;
  const tv_conv_axis *down = &layout->axes[axis];
  if (box->pixels != box->size[axis] * (axis < last ? box->size[last] : 1) ||
      job->convolver->filter.variant || down->x_stride <= 0 || !weights_stay_cached(job->convolver) ||
      job->shares * job->convolver->conv.channels.groups > 1) {
    return;
  }
  const int64_t last_output = box->first[axis] + box->size[axis] - 1;
  const int64_t line = last_output * down->stride + (down->kernel - 1) * down->dilation + 1 - down->pad;
  if (line >= 0 && line < down->input) {
    int64_t offset = line * down->x_stride;
    for (int outer = 0; outer < axis; outer++) {
      offset += box->first[outer] * layout->axes[outer].x_stride *
                (layout->axes[outer].output == layout->axes[outer].input);
    }
    gemm->upcoming = tv_conv_advance(job->operands->x, offset, layout->source_dtype);
    gemm->upcoming_bytes = tv_min(box->size[axis] * down->stride, down->input - line) * down->x_stride *
                           tv_conv_element_bytes(layout->source_dtype);
  }
}

static void take_rounded_windows(tv_gemm *gemm, char *room, bool are_new) {
  if (are_new) {
    tv_conv_round_windows(gemm, room);
  }
  gemm->a = tv_rounded_rows(&gemm->b.blocks, room);
  gemm->segments = NULL;
  gemm->segment_count = 0;
}

static staging *staging_of(const tv_conv_operands *operands, int worker) {
  return (staging *)(operands->scratch + (size_t)worker * operands->scratch_stride);
}

static void run_task(void *context, int64_t task, int worker) {
  const direct_job *job = context;
  const tv_box_layout *layout = &job->layout;
  const tv_conv *conv = &job->convolver->conv;
  const int64_t group_count = conv->channels.groups;
  staging *staged = staging_of(job->operands, worker);
  const int64_t index = task / job->shares;
  const tv_box box = tv_box_find(layout, index);
  const tv_gemm first =
      describe_product(job, &box, (int64_t *)((char *)staged + staged_bytes(job->convolver, layout)));

  // A share is some whole groups, or else a share of each.
  const int64_t share = task % job->shares;
  const bool by_groups = group_count % job->shares == 0 || group_count > MANY_GROUPS * job->shares;
  const tv_span groups =
      by_groups ? tv_span_part(group_count, 1, job->shares, share) : (tv_span){0, group_count};
  const int64_t group_inputs = layout->unit * layout->axes[TV_BOX_PLANES].kernel * conv->x_channel_stride;
  tv_pace pace = {.team = job->operands->team};
  for (int64_t group = groups.first; group < groups.end && !tv_pace_stops(&pace, first.rows * first.depth);
       group++) {
    tv_gemm gemm = first;
    const int64_t source_group = layout->all_groups ? 0 : group;
    gemm.a.data = tv_conv_advance(gemm.a.data, source_group * group_inputs, layout->source_dtype);
    gemm.b.data = (const char *)gemm.b.data + job->convolver->packed_bytes / group_count * group;
    gemm.c = tv_rows_from(gemm.c, 0, group * gemm.columns);
    gemm.bias = tv_conv_advance(gemm.bias, group * gemm.columns, TV_FLOAT32);
    gemm.residual = tv_rows_from(gemm.residual, 0, group * gemm.columns);
    if (layout->staged) {
      const bool is_new = staged->box != index || staged->group != source_group;
      if (is_new) {
        tv_box_stage(layout, &box, gemm.a.data, staged->input);
        staged->box = index;
        staged->group = source_group;
      }
      gemm.a.data = tv_conv_advance(staged->input, (group - source_group) * layout->unit, gemm.a.dtype);
      look_ahead(job, &box, &gemm);
      if (tv_conv_rounds_windows(conv)) {
        take_rounded_windows(&gemm, staged->input + input_bytes(layout), is_new);
      }
    }
    tv_gemm_run_share(&gemm, by_groups ? 1 : job->shares, by_groups ? 0 : share);
  }
}

static void run_region(const tv_convolver *convolver, const tv_conv_region *region,
                       const tv_conv_operands *operands) {
  const tv_conv_channels *channels = &convolver->conv.channels;
  const int64_t pixels = tv_conv_pixels(&region->conv);
  const int64_t columns = tv_gemm_padded_width(convolver->gemm_kernel, column_count(channels));
  const int64_t taps = tv_conv_taps(&convolver->filter);
  const int threads = tv_team_size(operands->team);
  const bool keeps_rows = convolver->gemm_kernel->a == TV_INT8 && tv_gemm_keeps_rows(pixels, threads);
  const int64_t worthwhile =
      tv_gemm_share_count(convolver->gemm_kernel, pixels,
                          (double)(channels->groups * columns) * (double)(channels->inputs * taps), threads);
  const int64_t tasks =
      keeps_rows ? tv_min(worthwhile, threads * tv_max(pixels / threads / KEPT_PIXELS, 1)) : worthwhile;
  // Every task reads the whole of the operand that is not cut, so cut the larger one.
  const int64_t boxes_wanted = keeps_rows || pixels >= columns * taps ? tasks : 1;
  const int64_t fitting =
      convolver->clipped_axes != 0 ? fit_cache(convolver, region).box_pixels : convolver->block;
  direct_job job = {convolver, operands, region->conv.y_offset,
                    tv_box_lay_out(convolver, region, tv_min(fitting, tv_divide_up(pixels, boxes_wanted))),
                    1};
  const int64_t boxes = tv_box_count(&job.layout);
  while (boxes * job.shares < tasks || (tasks >= threads && boxes * job.shares % threads != 0 &&
                                        boxes * job.shares < (int64_t)MANY_BOXES * threads)) {
    job.shares++;
  }
  for (int worker = 0; worker < threads && job.layout.staged; worker++) {
    staging_of(operands, worker)->box = -1;
  }
  tv_parallel_for(operands->team, boxes * job.shares, run_task, &job);
}

void tv_conv_direct_run(const tv_convolver *convolver, const tv_conv_operands *operands) {
  for (tv_conv_region region = {0};
       tv_conv_next_region(&convolver->conv, convolver->clipped_axes, &region);) {
    run_region(convolver, &region, operands);
  }
}
