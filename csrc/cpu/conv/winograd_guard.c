// Decides which tiles Winograd's method would get wrong, and convolves those directly.
//
// Their inputs are copied side by side, padding included, so that all their windows are the rows of one
// product, which reads the weights once.
#include <float.h>
#include <string.h>

#include "cpu/conv/winograd_tiles.h"

// Rounding errors grow with the root of a tile's energy. In an even image that is 4.5 times a window's, and
// in the activations of trained networks up to about 30 times.
static const float MAX_ENERGY_RATIO = 64;
// Below this, squares that underflow could hide an uneven tile.
static const float MIN_WINDOW_ENERGY = 0x1p-100F;

// The strongest pixel does not count. Where a lone outlier meets a small weight, the result is far smaller
// than the window's energy suggests.
static float window_energy(const float *first, int height, int width, int64_t stride) {
  float sum = 0;
  float strongest = 0;
  for (int y = 0; y < height; y++, first += stride) {
    for (int x = 0; x < width; x++) {
      sum += first[x];
      strongest = first[x] > strongest ? first[x] : strongest;
    }
  }
  return sum - strongest;
}

bool tv_winograd_passes_guard(const tv_winograd_job *job, const tv_tile_cursor *cursor,
                              const float *energies) {
  const tv_winograd_form *form = job->tiling.form;
  const int height = form->points[0] - form->outputs[0] + 1;
  const int width = form->points[1] - form->outputs[1] + 1;
  float total = 0;
  float weakest = INFINITY;
  // Every form has an even number of points.
  for (int64_t point = 0; point < job->tiling.points; point += 2) {
    const float lesser = energies[point] < energies[point + 1] ? energies[point] : energies[point + 1];
    total += energies[point] + energies[point + 1];
    weakest = lesser < weakest ? lesser : weakest;
  }
  if (!(total <= FLT_MAX)) {
    return false;
  }
  const float needed = total / MAX_ENERGY_RATIO + MIN_WINDOW_ENERGY;
  if (weakest * (float)(height * width - 1) >= needed) {
    return true;
  }
  const tv_tile_extent outputs = tv_tile_outputs(job, cursor);
  for (int64_t y = 0; y < tv_tile_count(&outputs, 0); y++) {
    for (int64_t x = 0; x < tv_tile_count(&outputs, 1); x++) {
      if (window_energy(energies + y * form->points[1] + x, height, width, form->points[1]) < needed) {
        return false;
      }
    }
  }
  return true;
}

// Writes [outer tap][point][channel].
static void copy_inputs(const tv_winograd_job *job, const tv_winograd_block *block,
                        const tv_tile_cursor *cursor, float *target) {
  const int64_t channels = job->convolver->conv.channels.inputs;
  tv_pixel_list list = {.whole = false};
  int64_t tap[TV_CONV_AXES] = {0};
  for (int64_t outer = 0; outer < job->tiling.outer_taps; outer++, tv_tile_next_tap(job, tap)) {
    const tv_tile_extent extent = tv_tile_inputs(job, cursor, tap);
    const int64_t shift = tv_tile_list_pixels(&list, &extent, job->operands->x, block->zeros);
    float *const *pixel = list.pixels;
    for (int y = 0; y < extent.sizes[0]; y++) {
      for (int x = 0; x < extent.sizes[1]; x++, target += channels) {
        memcpy(target, *pixel++ + shift, (size_t)channels * sizeof(float));
      }
    }
  }
}

// One for each line of the window. Returns their number.
static int64_t list_segments(const tv_winograd_tiling *tiling, int64_t channels, int64_t *out_segments) {
  const tv_winograd_form *form = tiling->form;
  const int64_t lines = form->points[0] - form->outputs[0] + 1;
  for (int64_t line = 0; line < tiling->outer_taps * lines; line++) {
    out_segments[line] = (line / lines * tiling->points + line % lines * form->points[1]) * channels;
  }
  return tiling->outer_taps * lines;
}

void tv_winograd_convolve_guarded(const tv_winograd_job *job, const tv_winograd_block *block) {
  const tv_convolver *convolver = job->convolver;
  const tv_conv_operands *operands = job->operands;
  const tv_winograd_form *form = job->tiling.form;
  const int64_t channels = convolver->conv.channels.inputs;
  const int64_t most_rows = block->guarded_count * form->outputs[0] * form->outputs[1];
  int64_t *windows = block->tables;
  int64_t *results = windows + most_rows;
  int64_t *segments = results + most_rows;
  tv_gemm gemm = {.kernel = convolver->gemm_kernel,
                  .columns = convolver->conv.channels.outputs,
                  .depth = tv_conv_taps(&convolver->filter) * channels,
                  .a = {TV_FLOAT32, block->inputs, {0, windows}},
                  .segments = segments,
                  .segment_count = list_segments(&job->tiling, channels, segments),
                  .b.data = operands->direct_packed,
                  .c = {TV_FLOAT32, operands->y, {0, results}},
                  .bias = operands->bias,
                  .residual = {TV_FLOAT32, operands->residual, {0, results}},
                  .epilogue = operands->epilogue,
                  .team = operands->team};
  for (int64_t index = 0; index < block->guarded_count; index++) {
    const tv_tile_cursor cursor = tv_tile_find(job, block->guarded[index]);
    const tv_tile_extent outputs = tv_tile_outputs(job, &cursor);
    const int64_t start = index * job->tiling.outer_taps * job->tiling.points * channels;
    copy_inputs(job, block, &cursor, block->inputs + start);
    for (int64_t y = 0; y < tv_tile_count(&outputs, 0); y++) {
      for (int64_t x = 0; x < tv_tile_count(&outputs, 1); x++) {
        windows[gemm.rows] = start + (y * form->points[1] + x) * channels;
        results[gemm.rows++] = outputs.offset + y * outputs.steps[0] + x * outputs.steps[1];
      }
    }
  }
  tv_gemm_run_part(&gemm, (tv_span){0, gemm.rows}, block->columns);
}
