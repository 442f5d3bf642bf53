// Takes blocks of tiles through Winograd's three stages. conv_winograd.h has the design.
#include "cpu/kernels/conv_winograd.h"

#include <string.h>

enum {
  MIN_SHARED_TILES = 18,  // with fewer for each thread, the threads share out the weights instead
  MANY_PARTS = 4,         // with so many for each thread, one more or less does not matter
};

typedef struct winograd_job {
  const tv_convolver *convolver;
  const tv_conv_operands *operands;
  tv_winograd_tiling tiling;
  int64_t blocks;
  int64_t panel_parts;
} winograd_job;

// A thread's scratch memory, and the output channels that it computes.
typedef struct winograd_block {
  tv_span tiles;
  tv_span panels;
  tv_span columns;
  float *inputs;  // [point][tile][channel]
  int64_t input_width;
  int64_t input_stride;
  float *products;  // likewise
  int64_t product_width;
  int64_t product_stride;
  float *zeros;      // stands for a pixel of padding
  float *discarded;  // stands for a pixel beyond the output
} winograd_block;

// Walks over the tiles without dividing.
typedef struct tile_cursor {
  int64_t index[TV_CONV_AXES];
  int64_t phase[TV_CONV_AXES];  // among the tiles that interleave
  int64_t at[TV_CONV_AXES];     // the first output
} tile_cursor;

static int64_t phase_count(const winograd_job *job, int axis) {
  return job->tiling.outputs[axis] > 1 ? job->convolver->conv.axes[axis].dilation : 1;
}

static tile_cursor find_tile(const winograd_job *job, int64_t tile) {
  tile_cursor cursor;
  for (int axis = TV_CONV_AXES - 1; axis >= 0; axis--) {
    cursor.index[axis] = tile % job->tiling.tiles[axis];
    cursor.phase[axis] = cursor.index[axis] % phase_count(job, axis);
    cursor.at[axis] =
        (cursor.index[axis] - cursor.phase[axis]) * job->tiling.outputs[axis] + cursor.phase[axis];
    tile /= job->tiling.tiles[axis];
  }
  return cursor;
}

static void next_tile(const winograd_job *job, tile_cursor *cursor) {
  for (int axis = TV_CONV_AXES - 1; axis >= 0; axis--) {
    if (++cursor->index[axis] < job->tiling.tiles[axis]) {
      cursor->phase[axis] = cursor->phase[axis] + 1 < phase_count(job, axis) ? cursor->phase[axis] + 1 : 0;
      cursor->at[axis] =
          (cursor->index[axis] - cursor->phase[axis]) * job->tiling.outputs[axis] + cursor->phase[axis];
      return;
    }
    cursor->index[axis] = cursor->phase[axis] = cursor->at[axis] = 0;
  }
}

// The pixels of a tile. Most tiles lie wholly inside their image, and one list serves all of those, with a
// shift.
typedef struct pixel_list {
  float *pixels[TV_WINOGRAD_MAX_TILE];
  int64_t offset;  // of the tile that it was made for
  bool whole;
} pixel_list;

// A tile's pixels along the form's two axes.
typedef struct tile_extent {
  const int *sizes;
  int64_t steps[2];    // in memory
  int64_t offset;      // of the first
  unsigned inside[2];  // a bit for each
} tile_extent;

static unsigned find_inside(int64_t start, int64_t step, int count, int64_t size) {
  if (start >= 0 && start + (count - 1) * step < size) {
    return (1U << count) - 1;
  }
  unsigned inside = 0;
  for (int i = 0; i < count; i++) {
    inside |= (unsigned)((uint64_t)(start + i * step) < (uint64_t)size) << i;
  }
  return inside;
}

// Brings the list up to date, and returns the shift.
static int64_t list_pixels(pixel_list *list, const tile_extent *tile, const float *image, float *outside) {
  const bool whole =
      tile->inside[0] + 1 == 1U << tile->sizes[0] && tile->inside[1] + 1 == 1U << tile->sizes[1];
  if (whole && list->whole) {
    return tile->offset - list->offset;
  }
  float **pixel = list->pixels;
  for (int y = 0; y < tile->sizes[0]; y++) {
    const unsigned inside = tile->inside[0] >> y & 1 ? tile->inside[1] : 0;
    for (int x = 0; x < tile->sizes[1]; x++) {
      *pixel++ = inside >> x & 1 ? (float *)image + (tile->offset + y * tile->steps[0] + x * tile->steps[1])
                                 : outside;
    }
  }
  list->offset = tile->offset;
  list->whole = whole;
  return 0;
}

// Transforms what all the block's tiles see through one of the outer taps.
static void transform_inputs(const winograd_job *job, const winograd_block *block, int64_t outer_tap) {
  const tv_conv *conv = &job->convolver->conv;
  const tv_winograd_tiling *tiling = &job->tiling;
  float *target = block->inputs + outer_tap * conv->channels.inputs;
  int64_t reach[TV_CONV_AXES];
  for (int axis = TV_CONV_AXES - 1; axis >= 0; axis--) {
    const tv_conv_axis *a = &conv->axes[axis];
    const int64_t taps = tiling->outputs[axis] > 1 ? 1 : a->kernel;
    reach[axis] = outer_tap % taps * a->dilation - a->pad;
    outer_tap /= taps;
  }
  pixel_list list = {.whole = false};
  tile_cursor cursor = find_tile(job, block->tiles.first);
  for (int64_t tile = block->tiles.first; tile < block->tiles.end; tile++, next_tile(job, &cursor)) {
    tile_extent extent = {.sizes = tiling->form->points};
    int64_t start[TV_CONV_AXES];
    bool present = true;
    for (int axis = 0; axis < TV_CONV_AXES; axis++) {
      start[axis] = cursor.at[axis] * conv->axes[axis].stride + reach[axis];
      extent.offset += start[axis] * conv->axes[axis].x_stride;
      present &= tiling->outputs[axis] > 1 || (uint64_t)start[axis] < (uint64_t)conv->axes[axis].input;
    }
    for (int own = 0; own < 2; own++) {
      const tv_conv_axis *a = &conv->axes[tiling->axes[own]];
      extent.steps[own] = a->dilation * a->x_stride;
      extent.inside[own] =
          present ? find_inside(start[tiling->axes[own]], a->dilation, extent.sizes[own], a->input) : 0;
    }
    const int64_t shift = list_pixels(&list, &extent, job->operands->x, block->zeros);
    tiling->form->transform_input((const float *const *)list.pixels, shift, conv->channels.inputs, target,
                                  block->input_stride);
    target += block->input_width;
  }
}

// An activation that the transform has no registers for, a line of the tile at a time.
static void finish_tile(const winograd_job *job, const tile_extent *extent, int64_t channels) {
  for (int y = 0; y < __builtin_popcount(extent->inside[0]) && extent->inside[1] != 0; y++) {
    job->convolver->micro->activation->finish(
        job->operands->finish, (float *)job->operands->y + extent->offset + y * extent->steps[0],
        __builtin_popcount(extent->inside[1]), channels, extent->steps[1]);
  }
}

static void transform_outputs(const winograd_job *job, const winograd_block *block) {
  const tv_conv *conv = &job->convolver->conv;
  const tv_conv_operands *operands = job->operands;
  const tv_winograd_tiling *tiling = &job->tiling;
  pixel_list results = {.whole = false};
  pixel_list residuals = {.whole = false};
  tv_winograd_output output = {
      .products = block->products + block->columns.first,
      .point_stride = block->product_stride,
      .channels = block->columns.end - block->columns.first,
      .bias = tv_conv_advance(operands->bias, block->columns.first, TV_FLOAT32),
      .pixels = results.pixels,
      .residuals = operands->residual != NULL ? (const float *const *)residuals.pixels : NULL};
  const bool clamps = tv_finish_as_clamp(operands->finish, &output.low, &output.high);
  tile_cursor cursor = find_tile(job, block->tiles.first);
  for (int64_t tile = block->tiles.first; tile < block->tiles.end; tile++, next_tile(job, &cursor)) {
    tile_extent extent = {.sizes = tiling->form->outputs, .offset = block->columns.first};
    for (int axis = 0; axis < TV_CONV_AXES; axis++) {
      extent.offset += cursor.at[axis] * conv->axes[axis].y_stride;
    }
    for (int own = 0; own < 2; own++) {
      const tv_conv_axis *a = &conv->axes[tiling->axes[own]];
      extent.steps[own] = a->dilation * a->y_stride;
      extent.inside[own] =
          find_inside(cursor.at[tiling->axes[own]], a->dilation, extent.sizes[own], a->output);
    }
    output.shift = list_pixels(&results, &extent, operands->y, block->discarded);
    if (operands->residual != NULL) {
      list_pixels(&residuals, &extent, operands->residual, block->zeros);
    }
    tiling->form->transform_output(&output);
    if (!clamps) {
      finish_tile(job, &extent, output.channels);
    }
    output.products += block->product_width;
  }
}

static void multiply_points(const winograd_job *job, const winograd_block *block) {
  const tv_convolver *convolver = job->convolver;
  const int64_t matrix_floats =
      convolver->packed_count / convolver->conv.channels.groups / job->tiling.points;
  tv_gemm gemm = {.rows = block->tiles.end - block->tiles.first,
                  .columns = block->product_width,
                  .depth = job->tiling.outer_taps * convolver->conv.channels.inputs,
                  .a_rows = {block->input_width, NULL},
                  .format = tv_winograd_format(&convolver->filter),
                  .c_rows = {block->product_width, NULL}};
  if (convolver->filter.compact) {
    gemm.a = block->inputs;
    gemm.b = job->operands->packed;
    gemm.c = block->products;
    tv_compact_multiply(convolver->micro, &gemm, block->panels, block->input_stride, block->product_stride,
                        block->discarded + tv_max(block->input_width, block->product_width));
    return;
  }
  const int64_t first_panel =
      tv_gemm_packed_count_as(convolver->micro, gemm.format, gemm.depth, block->columns.first);
  for (int64_t point = 0; point < job->tiling.points; point++) {
    const int64_t next = point + 1 < job->tiling.points ? point + 1 : 0;
    gemm.a = block->inputs + point * block->input_stride;
    gemm.b = job->operands->packed + point * matrix_floats;
    gemm.next_b = job->operands->packed + next * matrix_floats + first_panel;
    gemm.c = block->products + point * block->product_stride;
    tv_gemm_run_part(convolver->micro, &gemm, (tv_span){0, gemm.rows}, block->panels);
  }
}

// For one group, to which the job's operands point.
static void run_block(const winograd_job *job, int64_t task, int worker) {
  const tv_micro *micro = job->convolver->micro;
  const tv_conv_channels *channels = &job->convolver->conv.channels;
  winograd_block block = {
      .tiles = tv_span_part(job->tiling.tile_count, 1, job->blocks, task % job->blocks),
      .panels = tv_span_part(tv_gemm_panel_count(micro, channels->outputs), 1, job->panel_parts,
                             task / job->blocks),
      .inputs = (float *)(job->operands->scratch + (size_t)worker * job->operands->scratch_stride),
      .input_width = tv_gemm_padded_width(micro, job->tiling.outer_taps * channels->inputs),
      .product_width = tv_gemm_padded_width(micro, channels->outputs),
  };
  block.columns.first = tv_gemm_panel_columns(micro, channels->outputs, block.panels.first).first;
  block.columns.end = tv_gemm_panel_columns(micro, channels->outputs, block.panels.end - 1).end;
  block.input_stride = tv_spread_stride(job->convolver->block * block.input_width);
  block.product_stride = tv_spread_stride(job->convolver->block * block.product_width);
  block.products = block.inputs + job->tiling.points * block.input_stride;
  block.zeros = block.products + job->tiling.points * block.product_stride;
  block.discarded = block.zeros + tv_max(block.input_width, block.product_width);
  memset(block.zeros, 0, (size_t)(block.discarded - block.zeros) * sizeof(float));

  for (int64_t tap = 0; tap < job->tiling.outer_taps; tap++) {
    transform_inputs(job, &block, tap);
  }
  multiply_points(job, &block);
  transform_outputs(job, &block);
}

static void run_task(void *context, int64_t task, int worker) {
  winograd_job job = *(const winograd_job *)context;
  const tv_conv_channels *channels = &job.convolver->conv.channels;
  const int64_t group = task % channels->groups;
  tv_conv_operands operands = *job.operands;
  operands.x = tv_conv_advance(operands.x, group * channels->inputs, TV_FLOAT32);
  operands.packed += job.convolver->packed_count / channels->groups * group;
  operands.bias = tv_conv_advance(operands.bias, group * channels->outputs, TV_FLOAT32);
  operands.residual = tv_conv_advance(operands.residual, group * channels->outputs, TV_FLOAT32);
  operands.y = tv_conv_advance(operands.y, group * channels->outputs, TV_FLOAT32);
  job.operands = &operands;
  run_block(&job, task / channels->groups, worker);
}

// The fewest parts of each group that come out even over the threads.
static int64_t parts_of_group(int64_t groups, int64_t threads) {
  int64_t parts = 1;
  while (groups * parts % threads != 0 && groups * parts < MANY_PARTS * threads) {
    parts++;
  }
  return parts;
}

void tv_conv_winograd_run(const tv_convolver *convolver, const tv_conv_operands *operands) {
  const tv_conv *conv = &convolver->conv;
  winograd_job job = {.convolver = convolver, .operands = operands};
  tv_winograd_lay_tiles(conv, &convolver->micro->winograd->forms[convolver->filter.variant], &job.tiling);
  const int64_t parts = parts_of_group(conv->channels.groups, tv_team_size(operands->team));
  const int64_t sharing = tv_clamp(job.tiling.tile_count / MIN_SHARED_TILES, 1, parts);
  job.blocks = tv_round_up(tv_divide_up(job.tiling.tile_count, convolver->block), sharing);
  job.panel_parts = tv_min(parts / sharing, tv_gemm_panel_count(convolver->micro, conv->channels.outputs));
  tv_parallel_for(operands->team, job.blocks * job.panel_parts * conv->channels.groups, run_task, &job);
}
