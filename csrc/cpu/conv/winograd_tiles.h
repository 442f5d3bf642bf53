// What a thread has in hand while it runs Winograd's method, and where a tile's pixels lie.
#pragma once

#include "cpu/conv/winograd.h"

typedef struct tv_winograd_job {
  const tv_convolver *convolver;
  const tv_conv_operands *operands;
  tv_winograd_tiling tiling;
  int64_t blocks;
  int64_t panel_parts;
} tv_winograd_job;

// A thread's scratch memory, and the output channels that it computes.
typedef struct tv_winograd_block {
  tv_span tiles;
  tv_span panels;
  tv_span columns;
  float *inputs;  // [point][tile][channel], without the guarded tiles
  int64_t input_width;
  int64_t input_stride;
  float *products;  // likewise
  int64_t product_width;
  int64_t product_stride;
  float *zeros;      // stands for a pixel of padding
  float *discarded;  // stands for a pixel beyond the output
  int64_t *guarded;  // the tiles that are left to the direct method, in order
  int64_t guarded_count;
  int64_t *tables;  // for their product
} tv_winograd_block;

// Walks over the tiles without dividing.
typedef struct tv_tile_cursor {
  int64_t index[TV_CONV_AXES];
  int64_t phase[TV_CONV_AXES];  // among the tiles that interleave
  int64_t at[TV_CONV_AXES];     // the first output
} tv_tile_cursor;

static inline int64_t tv_tile_phases(const tv_winograd_job *job, int axis) {
  return job->tiling.outputs[axis] > 1 ? job->convolver->conv.axes[axis].dilation : 1;
}

static inline tv_tile_cursor tv_tile_find(const tv_winograd_job *job, int64_t tile) {
  tv_tile_cursor cursor;
  for (int axis = TV_CONV_AXES - 1; axis >= 0; axis--) {
    cursor.index[axis] = tile % job->tiling.tiles[axis];
    cursor.phase[axis] = cursor.index[axis] % tv_tile_phases(job, axis);
    cursor.at[axis] =
        (cursor.index[axis] - cursor.phase[axis]) * job->tiling.outputs[axis] + cursor.phase[axis];
    tile /= job->tiling.tiles[axis];
  }
  return cursor;
}

static inline void tv_tile_next(const tv_winograd_job *job, tv_tile_cursor *cursor) {
  for (int axis = TV_CONV_AXES - 1; axis >= 0; axis--) {
    if (++cursor->index[axis] < job->tiling.tiles[axis]) {
      cursor->phase[axis] = cursor->phase[axis] + 1 < tv_tile_phases(job, axis) ? cursor->phase[axis] + 1 : 0;
      cursor->at[axis] =
          (cursor->index[axis] - cursor->phase[axis]) * job->tiling.outputs[axis] + cursor->phase[axis];
      return;
    }
    cursor->index[axis] = cursor->phase[axis] = cursor->at[axis] = 0;
  }
}

// The pixels of a tile. Most tiles lie wholly inside their image, and one list serves all of those, with a
// shift.
typedef struct tv_pixel_list {
  float *pixels[TV_WINOGRAD_MAX_TILE];
  int64_t offset;  // of the tile that it was made for
  bool whole;
} tv_pixel_list;

// A tile's pixels along the form's two axes.
typedef struct tv_tile_extent {
  const int *sizes;
  int64_t steps[2];    // in memory
  int64_t offset;      // of the first
  unsigned inside[2];  // a bit for each
} tv_tile_extent;

static inline unsigned tv_tile_inside(int64_t start, int64_t step, int count, int64_t size) {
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
static inline int64_t tv_tile_list_pixels(tv_pixel_list *list, const tv_tile_extent *tile, const float *image,
                                          float *outside) {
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

// Steps through the outer taps in row-major order, from one that is zeroed. It comes back to that after the
// last.
static inline void tv_tile_next_tap(const tv_winograd_job *job, int64_t tap[TV_CONV_AXES]) {
  for (int axis = TV_CONV_AXES - 1; axis >= 0; axis--) {
    if (job->tiling.outputs[axis] == 1 && ++tap[axis] < job->convolver->conv.axes[axis].kernel) {
      return;
    }
    tap[axis] = 0;
  }
}

// What a tile sees through one of the outer taps.
static inline tv_tile_extent tv_tile_inputs(const tv_winograd_job *job, const tv_tile_cursor *cursor,
                                            const int64_t tap[TV_CONV_AXES]) {
  const tv_conv_axis *axes = job->convolver->conv.axes;
  const tv_winograd_tiling *tiling = &job->tiling;
  tv_tile_extent extent = {.sizes = tiling->form->points};
  int64_t start[TV_CONV_AXES];
  bool present = true;
  for (int axis = 0; axis < TV_CONV_AXES; axis++) {
    start[axis] = cursor->at[axis] * axes[axis].stride + tap[axis] * axes[axis].dilation - axes[axis].pad;
    extent.offset += start[axis] * axes[axis].x_stride;
    present &= tiling->outputs[axis] > 1 || (uint64_t)start[axis] < (uint64_t)axes[axis].input;
  }
  for (int own = 0; own < 2; own++) {
    const tv_conv_axis *a = &axes[tiling->axes[own]];
    extent.steps[own] = a->dilation * a->x_stride;
    extent.inside[own] =
        present ? tv_tile_inside(start[tiling->axes[own]], a->dilation, extent.sizes[own], a->input) : 0;
  }
  return extent;
}

static inline tv_tile_extent tv_tile_outputs(const tv_winograd_job *job, const tv_tile_cursor *cursor) {
  const tv_conv_axis *axes = job->convolver->conv.axes;
  const tv_winograd_tiling *tiling = &job->tiling;
  tv_tile_extent extent = {.sizes = tiling->form->outputs};
  for (int axis = 0; axis < TV_CONV_AXES; axis++) {
    extent.offset += cursor->at[axis] * axes[axis].y_stride;
  }
  for (int own = 0; own < 2; own++) {
    const tv_conv_axis *a = &axes[tiling->axes[own]];
    extent.steps[own] = a->dilation * a->y_stride;
    extent.inside[own] =
        tv_tile_inside(cursor->at[tiling->axes[own]], a->dilation, extent.sizes[own], a->output);
  }
  return extent;
}

// How many of a tile's outputs exist along one of the form's axes. They are the first.
static inline int tv_tile_count(const tv_tile_extent *outputs, int own) {
  return __builtin_ctz(~outputs->inside[own]);
}

// From the energy of each of the tile's pixels, as the form measures it.
bool tv_winograd_passes_guard(const tv_winograd_job *job, const tv_tile_cursor *cursor,
                              const float *energies);
// Computes the guarded tiles. It overwrites the block's inputs.
void tv_winograd_convolve_guarded(const tv_winograd_job *job, const tv_winograd_block *block);
