// Takes blocks of tiles through Winograd's three stages. winograd.h has the design.
#include <string.h>

#include "cpu/conv/methods.h"
#include "cpu/conv/winograd_tiles.h"

enum {
  MIN_SHARED_TILES = 18,  // with fewer for each thread, the threads share out the weights instead
  MANY_PARTS = 4,         // with so many for each thread, one more or less does not matter
};

// Also lists the guarded tiles. The next tile's transform takes the place of such a one's.
static void transform_inputs(const tv_winograd_job *job, tv_winograd_block *block) {
  const tv_winograd_form *form = job->tiling.form;
  const int64_t channels = job->convolver->conv.channels.inputs;
  float *target = block->inputs;
  tv_pixel_list list = {.whole = false};
  const float *const *pixels = (const float *const *)list.pixels;
  int64_t tap[TV_CONV_AXES] = {0};
  tv_tile_cursor cursor = tv_tile_find(job, block->tiles.first);
  for (int64_t tile = block->tiles.first; tile < block->tiles.end; tile++, tv_tile_next(job, &cursor)) {
    float energies[TV_WINOGRAD_MAX_TILE] = {0};
    for (int64_t outer = 0; outer < job->tiling.outer_taps; outer++, tv_tile_next_tap(job, tap)) {
      const tv_tile_extent extent = tv_tile_inputs(job, &cursor, tap);
      const int64_t shift = tv_tile_list_pixels(&list, &extent, job->operands->x, block->zeros);
      form->transform_input(pixels, shift, channels, target + outer * channels, block->input_stride);
      form->measure(pixels, shift, channels, job->operands->importance, energies);
    }
    if (tv_winograd_passes_guard(job, &cursor, energies)) {
      target += block->input_width;
    } else {
      block->guarded[block->guarded_count++] = tile;
    }
  }
}

// An activation that the transform has no registers for, a line of the tile at a time.
static void finish_tile(const tv_winograd_job *job, const tv_tile_extent *extent, int64_t channels) {
  for (int y = 0; y < tv_tile_count(extent, 0) && extent->inside[1] != 0; y++) {
    job->convolver->micro->activation->epilogue(
        job->operands->epilogue, (float *)job->operands->y + extent->offset + y * extent->steps[0],
        tv_tile_count(extent, 1), channels, extent->steps[1]);
  }
}

static void transform_outputs(const tv_winograd_job *job, const tv_winograd_block *block) {
  const tv_conv_operands *operands = job->operands;
  const tv_winograd_tiling *tiling = &job->tiling;
  tv_pixel_list results = {.whole = false};
  tv_pixel_list residuals = {.whole = false};
  tv_winograd_output output = {
      .products = block->products + block->columns.first,
      .point_stride = block->product_stride,
      .channels = block->columns.end - block->columns.first,
      .bias = tv_conv_advance(operands->bias, block->columns.first, TV_FLOAT32),
      .pixels = results.pixels,
      .residuals = operands->residual != NULL ? (const float *const *)residuals.pixels : NULL};
  const bool clamps = tv_epilogue_as_clamp(operands->epilogue, &output.low, &output.high);
  int64_t skipped = 0;
  tv_tile_cursor cursor = tv_tile_find(job, block->tiles.first);
  for (int64_t tile = block->tiles.first; tile < block->tiles.end; tile++, tv_tile_next(job, &cursor)) {
    if (skipped < block->guarded_count && block->guarded[skipped] == tile) {
      skipped++;
      continue;
    }
    tv_tile_extent extent = tv_tile_outputs(job, &cursor);
    extent.offset += block->columns.first;
    output.shift = tv_tile_list_pixels(&results, &extent, operands->y, block->discarded);
    if (operands->residual != NULL) {
      tv_tile_list_pixels(&residuals, &extent, operands->residual, block->zeros);
    }
    tiling->form->transform_output(&output);
    if (!clamps) {
      finish_tile(job, &extent, output.channels);
    }
    output.products += block->product_width;
  }
}

static void multiply_points(const tv_winograd_job *job, const tv_winograd_block *block) {
  const tv_convolver *convolver = job->convolver;
  const char *packed = job->operands->packed;
  tv_gemm gemm = {.kernel = convolver->point_kernel,
                  .rows = block->tiles.end - block->tiles.first - block->guarded_count,
                  .columns = block->product_width,
                  .depth = job->tiling.outer_taps * convolver->conv.channels.inputs,
                  .a = {TV_FLOAT32, block->inputs, {block->input_width, NULL}},
                  .b.data = packed,
                  .c = {TV_FLOAT32, block->products, {block->product_width, NULL}}};
  if (convolver->filter.compact) {
    tv_compact_multiply(convolver->micro, &gemm, block->panels, block->input_stride, block->product_stride,
                        block->discarded + tv_max(block->input_width, block->product_width));
    return;
  }
  const int64_t matrix_bytes = tv_gemm_packed_bytes(gemm.kernel, gemm.depth, gemm.columns);
  const int64_t first_panel = tv_gemm_packed_bytes(gemm.kernel, gemm.depth, block->columns.first);
  const tv_span padded = {block->columns.first, tv_gemm_padded_width(gemm.kernel, block->columns.end)};
  for (int64_t point = 0; point < job->tiling.points; point++) {
    const int64_t next = point + 1 < job->tiling.points ? point + 1 : 0;
    gemm.a.data = block->inputs + point * block->input_stride;
    gemm.b.data = packed + point * matrix_bytes;
    gemm.next_b = packed + next * matrix_bytes + first_panel;
    gemm.c.data = block->products + point * block->product_stride;
    tv_gemm_run_part(&gemm, (tv_span){0, gemm.rows}, padded);
  }
}

// For one group, to which the job's operands point.
static void run_block(const tv_winograd_job *job, int64_t task, int worker) {
  const tv_gemm_kernel *kernel = job->convolver->point_kernel;
  const tv_conv_channels *channels = &job->convolver->conv.channels;
  tv_winograd_block block = {
      .tiles = tv_span_part(job->tiling.tile_count, 1, job->blocks, task % job->blocks),
      .panels = tv_span_part(tv_gemm_panel_count(kernel, channels->outputs), 1, job->panel_parts,
                             task / job->blocks),
      .inputs = (float *)(job->operands->scratch + (size_t)worker * job->operands->scratch_stride),
      .input_width = tv_gemm_padded_width(kernel, job->tiling.outer_taps * channels->inputs),
      .product_width = tv_gemm_padded_width(kernel, channels->outputs),
  };
  block.columns.first = tv_gemm_panel_columns(kernel, channels->outputs, block.panels.first).first;
  block.columns.end = tv_gemm_panel_columns(kernel, channels->outputs, block.panels.end - 1).end;
  block.input_stride = tv_spread_stride(job->convolver->block * block.input_width);
  block.product_stride = tv_spread_stride(job->convolver->block * block.product_width);
  block.products = block.inputs + job->tiling.points * block.input_stride;
  block.zeros = block.products + job->tiling.points * block.product_stride;
  block.discarded = block.zeros + tv_max(block.input_width, block.product_width);
  memset(block.zeros, 0, (size_t)(block.discarded - block.zeros) * sizeof(float));
  block.tables = (int64_t *)((char *)block.inputs + job->convolver->scratch_bytes) -
                 tv_winograd_table_count(&job->tiling, job->convolver->block);
  block.guarded = block.tables - job->convolver->block;

  transform_inputs(job, &block);
  if (block.guarded_count < block.tiles.end - block.tiles.first) {
    multiply_points(job, &block);
    transform_outputs(job, &block);
  }
  if (block.guarded_count > 0) {
    tv_winograd_convolve_guarded(job, &block);
  }
}

static void run_task(void *context, int64_t task, int worker) {
  tv_winograd_job job = *(const tv_winograd_job *)context;
  const tv_conv_channels *channels = &job.convolver->conv.channels;
  const int64_t group = task % channels->groups;
  tv_conv_operands operands = *job.operands;
  operands.x = tv_conv_advance(operands.x, group * channels->inputs, TV_FLOAT32);
  operands.packed = (const char *)operands.packed + job.convolver->packed_bytes / channels->groups * group;
  operands.direct_packed =
      (const char *)operands.direct_packed +
      group * tv_conv_direct_packed_bytes(&job.convolver->filter,
                                          tv_conv_taps(&job.convolver->filter) * channels->inputs,
                                          channels->outputs);
  operands.importance += group * channels->inputs;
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
  tv_winograd_job job = {.convolver = convolver, .operands = operands};
  tv_winograd_lay_tiles(conv, &convolver->micro->winograd->forms[convolver->filter.variant], &job.tiling);
  const int64_t parts = parts_of_group(conv->channels.groups, tv_team_size(operands->team));
  const int64_t sharing = tv_clamp(job.tiling.tile_count / MIN_SHARED_TILES, 1, parts);
  job.blocks = tv_round_up(tv_divide_up(job.tiling.tile_count, convolver->block), sharing);
  job.panel_parts =
      tv_min(parts / sharing, tv_gemm_panel_count(convolver->point_kernel, conv->channels.outputs));
  tv_parallel_for(operands->team, job.blocks * job.panel_parts * conv->channels.groups, run_task, &job);
}
