// The body of depthwise.h. Tiles are taken down a column, so that the lines that one shares with the next are
// still in the first-level cache.
#pragma once

#include "cpu/micro/depthwise_groups_body.h"

TV_INLINE void depthwise_fixed(const depthwise_tile *tile, bool whole, int kernel, int stride) {
  const tv_depthwise_block *block = tile->block;
  const float *weights = tile->weights;
  for (int64_t next = tile->first_channel; next < tile->end_channel; next += TV_VEC_WIDTH) {
    const int64_t channel = tv_min(next, tile->end_channel - TV_VEC_WIDTH);
    tv_vec sums[DEPTHWISE_PIXELS];
    depthwise_start(tile, sums, channel, TV_VEC_WIDTH);
    int64_t offset = tile->x_offset + channel;
    const float *w = weights;
    for (int64_t line = tile->lines; line > 0; line--) {
      uint32_t inside = tile->inside;
      TV_OPAQUE(inside);
      depthwise_slide(sums, block->x, offset, block->along.x_stride, w, whole ? UINT32_MAX : inside, kernel,
                      stride, NULL);
      offset += tile->line_step;
      w += (ptrdiff_t)kernel * TV_VEC_WIDTH;
    }
    depthwise_store(tile, sums, channel, whole ? DEPTHWISE_PIXELS : tile->pixels, TV_VEC_WIDTH);
    weights += block->taps * TV_VEC_WIDTH;
  }
}

#define DEPTHWISE_FIXED(kernel, stride)                                               \
  static void depthwise_##kernel##_by_##stride(const depthwise_tile *tile) {          \
    if (tile->inside == (1U << ((DEPTHWISE_PIXELS - 1) * (stride) + (kernel))) - 1) { \
      depthwise_fixed(tile, true, kernel, stride);                                    \
    } else {                                                                          \
      depthwise_fixed(tile, false, kernel, stride);                                   \
    }                                                                                 \
  }

DEPTHWISE_FIXED(3, 1)
DEPTHWISE_FIXED(3, 2)
DEPTHWISE_FIXED(5, 1)
DEPTHWISE_FIXED(5, 2)
DEPTHWISE_FIXED(7, 1)

// One line of any window, with a load for each multiply.
TV_INLINE void depthwise_any_line(const depthwise_tile *tile, tv_vec *sums, int64_t offset, const float *w,
                                  int64_t lanes) {
  const tv_depthwise_axis *along = &tile->block->along;
  const float *x = tile->block->x;
  const int64_t step = along->stride * along->x_stride;
  for (int64_t tap = 0; tap < along->kernel; tap++, w += TV_VEC_WIDTH) {
    const tv_vec weight = tv_vec_load(w);
    int64_t input = tile->start + tap * along->dilation;
    int64_t at = offset + tap * along->dilation * along->x_stride;
    if (input >= 0 && input + (DEPTHWISE_PIXELS - 1) * along->stride < along->input) {
      TV_UNROLL
      for (int p = 0; p < DEPTHWISE_PIXELS; p++, at += step) {
        TV_OPAQUE(at);
        sums[p] = tv_vec_fma(tv_vec_load_up_to(x + at, lanes), weight, sums[p]);
      }
      continue;
    }
    TV_UNROLL
    for (int p = 0; p < DEPTHWISE_PIXELS; p++, at += step, input += along->stride) {
      TV_OPAQUE(at);
      if ((uint64_t)input < (uint64_t)along->input) {
        sums[p] = tv_vec_fma(tv_vec_load_up_to(x + at, lanes), weight, sums[p]);
      }
    }
  }
}

TV_INLINE void depthwise_any_lanes(const depthwise_tile *tile, int64_t lanes) {
  const tv_depthwise_block *block = tile->block;
  const float *weights = tile->weights;
  for (int64_t next = tile->first_channel; next < tile->end_channel; next += TV_VEC_WIDTH) {
    const int64_t channel = tv_min(next, tile->end_channel - lanes);
    tv_vec sums[DEPTHWISE_PIXELS];
    depthwise_start(tile, sums, channel, lanes);
    for (int64_t plane = 0; plane < block->planes; plane++) {
      for (int64_t line = 0; line < tile->lines; line++) {
        depthwise_any_line(
            tile, sums, tile->x_offset + plane * block->plane_stride + line * tile->line_step + channel,
            weights + (plane * block->down.kernel + line) * block->along.kernel * TV_VEC_WIDTH, lanes);
      }
    }
    depthwise_store(tile, sums, channel, tile->pixels, lanes);
    weights += block->taps * TV_VEC_WIDTH;
  }
}

static void depthwise_any(const depthwise_tile *tile) {
  if (tile->block->channels >= TV_VEC_WIDTH) {
    depthwise_any_lanes(tile, TV_VEC_WIDTH);
  } else {
    depthwise_any_lanes(tile, tile->block->channels & (TV_VEC_WIDTH - 1));
  }
}

typedef void depthwise_function(const depthwise_tile *tile);

static depthwise_function *depthwise_choose(const tv_depthwise_block *block) {
  static depthwise_function *const fixed[DEPTHWISE_MAX_KERNEL + 1][2] = {
      [3] = {depthwise_3_by_1, depthwise_3_by_2},
      [5] = {depthwise_5_by_1, depthwise_5_by_2},
      [7] = {depthwise_7_by_1}};
  const tv_depthwise_axis *along = &block->along;
  if (block->group_outputs > 1) {
    const bool slides = block->group_inputs == block->group_outputs && along->kernel == 3 &&
                        along->stride <= 2 && along->dilation == 1;
    return !slides              ? depthwise_groups_any
           : along->stride == 1 ? depthwise_groups_3_by_1
                                : depthwise_groups_3_by_2;
  }
  const bool listed = along->kernel <= DEPTHWISE_MAX_KERNEL && along->stride <= 2 && along->dilation == 1 &&
                      block->planes == 1 && block->channels >= TV_VEC_WIDTH &&
                      fixed[along->kernel][along->stride - 1] != NULL;
  return listed ? fixed[along->kernel][along->stride - 1] : depthwise_any;
}

// What the registers had no room for.
static void depthwise_finish(const depthwise_tile *tile) {
  const tv_depthwise_block *block = tile->block;
  const int64_t channels = tile->end_channel - tile->first_channel;
  float *first = tile->y + tile->first_channel;
  for (int64_t pixel = 0; pixel < tile->pixels && block->residual != NULL; pixel++) {
    float *y = first + pixel * block->along.y_stride;
    const float *residual = block->residual + (y - block->y);
    for (int64_t i = 0; i < channels; i += TV_VEC_WIDTH) {
      const int64_t left = channels - i;
      tv_vec_store_up_to(
          y + i, tv_vec_add(tv_vec_load_up_to(y + i, left), tv_vec_load_up_to(residual + i, left)), left);
    }
  }
  activation_epilogue(block->epilogue, first, tile->pixels, channels, block->along.y_stride);
}

static void depthwise_place(depthwise_tile *tile, int64_t pixel) {
  const tv_depthwise_axis *along = &tile->block->along;
  tile->start = pixel * along->stride - along->pad;
  tile->pixels = tv_min(along->output - pixel, DEPTHWISE_PIXELS);
  const int64_t wanted = tv_min((tile->pixels - 1) * along->stride + along->kernel, 31);
  const int64_t first = tv_max(-tile->start, 0);
  const int64_t end = tv_min(along->input - tile->start, wanted);
  tile->inside = first < end ? (1U << end) - (1U << first) : 0;
}

static void depthwise_convolve(const tv_depthwise_block *block) {
  depthwise_function *const run = depthwise_choose(block);
  const tv_depthwise_axis *down = &block->down;
  const tv_depthwise_axis *along = &block->along;
  depthwise_tile tile = {
      .block = block, .line_step = down->dilation * down->x_stride, .light = ACTIVATION_NONE};
  const bool finished = block->residual == NULL && activation_as_light(block->epilogue, &tile.light);
  for (; tile.first_channel < block->channels; tile.first_channel = tile.end_channel) {
    const bool last = block->channels - tile.first_channel < DEPTHWISE_CHUNK * 3 / 2;
    tile.end_channel = last ? block->channels : tile.first_channel + DEPTHWISE_CHUNK;
    for (int64_t pixel = 0; pixel < along->output; pixel += DEPTHWISE_PIXELS) {
      depthwise_place(&tile, pixel);
      for (int64_t row = 0; row < down->output; row++) {
        const depthwise_taps lines = depthwise_find_taps(down, row);
        tile.lines = lines.count;
        tile.x_offset = lines.offset + tile.start * along->x_stride;
        tile.weights = block->weights + tile.first_channel * block->taps +
                       lines.first * along->kernel * block->group_inputs * TV_VEC_WIDTH;
        tile.y = block->y + row * down->y_stride + pixel * along->y_stride;
        run(&tile);
        if (!finished) {
          depthwise_finish(&tile);
        }
      }
    }
  }
}

TV_INLINE void depthwise_pool(const tv_depthwise_block *block, const float *x, float *y, int64_t lines,
                              int64_t taps, int vectors, int64_t lanes) {
  tv_vec largest[DEPTHWISE_POOLED];
  TV_UNROLL
  for (int v = 0; v < vectors; v++) {
    largest[v] = tv_vec_broadcast(-INFINITY);
  }
  for (int64_t line = 0; line < lines; line++) {
    for (int64_t tap = 0; tap < taps; tap++) {
      const float *pixel = x + line * block->down.dilation * block->down.x_stride +
                           tap * block->along.dilation * block->along.x_stride;
      TV_UNROLL
      for (int64_t v = 0; v < vectors; v++) {
        largest[v] =
            tv_vec_max_nan(tv_vec_keep(tv_vec_load_up_to(pixel + v * TV_VEC_WIDTH, lanes)), largest[v]);
      }
    }
  }
  TV_UNROLL
  for (int64_t v = 0; v < vectors; v++) {
    tv_vec_store_up_to(y + v * TV_VEC_WIDTH, largest[v], lanes);
  }
}

static void depthwise_largest(const tv_depthwise_block *given) {
  const tv_depthwise_block block = *given;
  const int64_t several = (int64_t)DEPTHWISE_POOLED * TV_VEC_WIDTH;
  for (int64_t row = 0; row < block.down.output; row++) {
    const depthwise_taps lines = depthwise_find_taps(&block.down, row);
    for (int64_t pixel = 0; pixel < block.along.output; pixel++) {
      const depthwise_taps taps = depthwise_find_taps(&block.along, pixel);
      const float *x = block.x + lines.offset + taps.offset;
      float *y = block.y + row * block.down.y_stride + pixel * block.along.y_stride;
      int64_t i = 0;
      for (; i + several <= block.channels; i += several) {
        depthwise_pool(&block, x + i, y + i, lines.count, taps.count, DEPTHWISE_POOLED, TV_VEC_WIDTH);
      }
      for (; i < block.channels; i += TV_VEC_WIDTH) {
        depthwise_pool(&block, x + i, y + i, lines.count, taps.count, 1, block.channels - i);
      }
    }
  }
}

static const tv_micro_depthwise depthwise_table = {.convolve = depthwise_convolve,
                                                   .largest = depthwise_largest};
