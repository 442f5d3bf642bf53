// The part of depthwise.h for groups of a few channels, several of which share a vector.
#pragma once

#include "cpu/micro/depthwise_tile_body.h"

// One line of any window over groups.
TV_INLINE void depthwise_groups_any_line(const depthwise_tile *tile, tv_vec *sums, int64_t offset,
                                         const float *w, depthwise_spread spread) {
  const tv_depthwise_axis *along = &tile->block->along;
  for (int64_t tap = 0; tap < along->kernel; tap++) {
    tv_vec pixels[DEPTHWISE_PIXELS];
    TV_UNROLL
    for (int p = 0; p < DEPTHWISE_PIXELS; p++) {
      const int64_t ahead = tap * along->dilation + p * along->stride;
      pixels[p] = (uint64_t)(tile->start + ahead) < (uint64_t)along->input
                      ? tv_vec_load_up_to(tile->block->x + (offset + ahead * along->x_stride), spread.loaded)
                      : tv_vec_zero();
    }
    tv_vec lanes = spread.lanes;
    for (int64_t input = 0; input < spread.group_inputs; input++, w += TV_VEC_WIDTH) {
      const tv_vec weight = tv_vec_load(w);
      TV_UNROLL
      for (int p = 0; p < DEPTHWISE_PIXELS; p++) {
        sums[p] = tv_vec_fma(tv_vec_look_up(pixels[p], lanes), weight, sums[p]);
      }
      lanes = tv_vec_add(lanes, tv_vec_broadcast(1));
    }
  }
}

// One line of three taps, where groups have as many inputs as outputs.
TV_INLINE void depthwise_groups_triple(const depthwise_tile *tile, tv_vec *sums, int64_t offset,
                                       const float *w, depthwise_spread spread, int stride) {
  for (int64_t input = 0; input < spread.group_inputs; input++, w += TV_VEC_WIDTH) {
    uint32_t inside = tile->inside;
    TV_OPAQUE(inside);
    depthwise_slide(sums, tile->block->x, offset, tile->block->along.x_stride, w, inside, 3, stride, &spread);
    spread.lanes = tv_vec_add(spread.lanes, tv_vec_broadcast(1));
  }
}

// A stride of zero stands for any window.
TV_INLINE void depthwise_groups(const depthwise_tile *tile, int stride) {
  const tv_depthwise_block *block = tile->block;
  const int shift = __builtin_ctzll((uint64_t)block->group_outputs);
  const tv_vec groups =
      tv_vec_floor(tv_vec_div(tv_vec_lanes(), tv_vec_broadcast((float)block->group_outputs)));
  const depthwise_spread spread = {
      block->group_inputs, (TV_VEC_WIDTH >> shift) * block->group_inputs,
      tv_vec_fma(groups, tv_vec_broadcast((float)block->group_inputs), tv_vec_broadcast(0x1p23F))};
  const int64_t line_floats = block->along.kernel * block->group_inputs * TV_VEC_WIDTH;
  const float *weights = tile->weights;
  for (int64_t next = tile->first_channel; next < tile->end_channel; next += TV_VEC_WIDTH) {
    const int64_t channel = tv_min(next, tile->end_channel - TV_VEC_WIDTH);
    const int64_t first = tile->x_offset + (channel >> shift) * block->group_inputs;
    tv_vec sums[DEPTHWISE_PIXELS];
    depthwise_start(tile, sums, channel, TV_VEC_WIDTH);
    for (int64_t plane = 0; plane < block->planes; plane++) {
      for (int64_t line = 0; line < tile->lines; line++) {
        const int64_t offset = first + plane * block->plane_stride + line * tile->line_step;
        const float *w = weights + (plane * block->down.kernel + line) * line_floats;
        if (stride > 0) {
          depthwise_groups_triple(tile, sums, offset, w, spread, stride);
        } else {
          depthwise_groups_any_line(tile, sums, offset, w, spread);
        }
      }
    }
    depthwise_store(tile, sums, channel, tile->pixels, TV_VEC_WIDTH);
    weights += block->taps * TV_VEC_WIDTH;
  }
}

static void depthwise_groups_any(const depthwise_tile *tile) {
  depthwise_groups(tile, 0);
}

static void depthwise_groups_3_by_1(const depthwise_tile *tile) {
  depthwise_groups(tile, 1);
}

static void depthwise_groups_3_by_2(const depthwise_tile *tile) {
  depthwise_groups(tile, 2);
}
