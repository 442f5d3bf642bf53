// The body of depthwise_int8.h, over the instructions that gemm_int8_body.h is given. A multiply that can
// saturate is of no use here, so such a kernel defines int8_add_pairs, for lanes of two 16-bit numbers.
#pragma once

#include "base/checked.h"
#include "cpu/micro/depthwise_int8.h"
#include "cpu/micro/rescale_body.h"

#ifdef INT8_MARK
enum { DEPTHWISE_LINES = 2 };
#define depthwise_add int8_add_pairs
#else
enum { DEPTHWISE_LINES = 4 };
#define depthwise_add int8_add
#endif

// One pixel of a group's lines.
TV_INLINE void depthwise_mix(int vectors, const tv_words *bytes, uint32_t flips, uint32_t *room) {
  tv_words rows[TV_WORD_BYTES] = {0};
  tv_words lanes[TV_WORD_BYTES];
  TV_UNROLL
  for (int line = 0; line < DEPTHWISE_LINES; line++) {
    rows[line * TV_WORD_BYTES / DEPTHWISE_LINES] = bytes[line] ^ flips;
  }
  tv_words_interleave(rows, lanes);
  TV_UNROLL
  for (int v = 0; v < vectors; v++) {
    tv_words_store(room + v * TV_VEC_WIDTH, lanes[v]);
  }
}

// Some channels of the call, which go through it together.
typedef struct depthwise_block {
  uint8_t padding[TV_VEC_BYTES];  // as the input would have it
  uint32_t flips;
  int64_t first;
  int64_t count;
  int64_t ends[2];  // of the first run's pixels in the padding before the line, and of those in the line
} depthwise_block;

TV_INLINE void depthwise_find_ends(const tv_depthwise_int8_call *call, int64_t start, int64_t *ends) {
  const int64_t borders[] = {0, call->width};
  for (int i = 0; i < 2; i++) {
    const int64_t distance = tv_max(borders[i] - start, 0);
    ends[i] =
        tv_min(call->run_step == 1 ? distance : tv_divide_up(distance, call->run_step), call->run_length);
  }
}

TV_INLINE uint32_t *depthwise_pad(int vectors, const depthwise_block *block, int64_t pixels, uint32_t *room) {
  const tv_words lanes =
      (tv_words_load(block->padding) ^ block->flips) & (DEPTHWISE_LINES == 2 ? 0x00FF00FFU : UINT32_MAX);
  for (int64_t pixel = 0; pixel < pixels; pixel++, room += vectors * TV_VEC_WIDTH) {
    TV_UNROLL
    for (int v = 0; v < vectors; v++) {
      tv_words_store(room + v * TV_VEC_WIDTH, lanes);
    }
  }
  return room;
}

// One run of one group. Returns the end of what it has filled.
TV_INLINE uint32_t *depthwise_interleave(int vectors, const tv_depthwise_int8_call *call,
                                         const depthwise_block *block, const int64_t *lines, int64_t run,
                                         uint32_t *room) {
  const int64_t start = call->first_input + run * call->run_distance;
  int64_t ends[2] = {block->ends[0], block->ends[1]};
  if (run > 0) {
    depthwise_find_ends(call, start, ends);
  }
  room = depthwise_pad(vectors, block, ends[0], room);
  const uint8_t *x[DEPTHWISE_LINES];
  int64_t steps[DEPTHWISE_LINES];
  TV_UNROLL
  for (int line = 0; line < DEPTHWISE_LINES; line++) {
    const bool is_padding = lines[line] == TV_DEPTHWISE_PADDING || ends[0] == ends[1];
    x[line] = is_padding ? block->padding
                         : call->x + lines[line] + (start + ends[0] * call->run_step) * call->pixel_stride +
                               block->first;
    steps[line] = is_padding ? 0 : call->run_step * call->pixel_stride;
  }
  const uint32_t flips = block->flips;
  const int64_t count = block->count;
  for (int64_t pixel = 0; pixel < ends[1] - ends[0]; pixel++, room += vectors * TV_VEC_WIDTH) {
    tv_words bytes[DEPTHWISE_LINES];
    TV_UNROLL
    for (int line = 0; line < DEPTHWISE_LINES; line++) {
      bytes[line] = tv_words_load_bytes(x[line] + pixel * steps[line], vectors, count);
    }
    if (TV_LIKELY(flips == 0)) {
      depthwise_mix(vectors, bytes, 0, room);
    } else {
      depthwise_mix(vectors, bytes, flips, room);
    }
  }
  return depthwise_pad(vectors, block, call->run_length - ends[1], room);
}

TV_INLINE void depthwise_taps(int rows, int vectors, const tv_depthwise_int8_call *call, const uint32_t *x,
                              const uint32_t *weights, int64_t weight_stride, tv_words *sums) {
  const int64_t pixel = (int64_t)vectors * TV_VEC_WIDTH;
  const int64_t output_step = call->output_step * pixel;
  int64_t group = 0;
  do {
    const uint32_t *column = x + group * call->runs * call->run_length * pixel;
    int64_t tap = 0;
    do {
      TV_UNROLL
      for (int v = 0; v < vectors; v++) {
        const tv_words weight = tv_words_load(weights + v * TV_VEC_WIDTH);
        TV_UNROLL
        for (int row = 0; row < rows; row++) {
          const tv_words lanes = tv_words_load(column + row * output_step + v * TV_VEC_WIDTH);
          sums[row * vectors + v] = depthwise_add(sums[row * vectors + v], lanes, weight);
        }
      }
      weights += weight_stride;
      column += tap + 1 < call->taps ? call->tap_step * pixel : 0;
    } while (++tap < call->taps);
  } while (++group < call->groups);
}

TV_INLINE void depthwise_tile(int rows, int vectors, const tv_depthwise_int8_call *call,
                              const depthwise_block *block, int64_t line, int64_t output) {
  const uint32_t *x = call->room + output * call->output_step * vectors * TV_VEC_WIDTH;
  tv_words sums[RESCALE_TILE];
  TV_UNROLL
  for (int i = 0; i < rows * vectors; i++) {
    sums[i] = tv_words_load(call->starts + block->first + i % vectors * TV_VEC_WIDTH);
  }
  if (rows == 1 && call->zero_points != NULL) {
    tv_words excess[RESCALE_VECTORS] = {0};
    depthwise_taps(1, vectors, call, x, call->zero_points + block->first, TV_SUM_COLUMNS, excess);
    TV_UNROLL
    for (int v = 0; v < vectors; v++) {
      sums[v] -= excess[v];
    }
  }
  depthwise_taps(rows, vectors, call, x, call->weights + block->first, call->weight_stride, sums);
  rescale_finish(rows, vectors, sums, call->rescale, call->sums, line * call->line_rows + output,
                 block->first, block->count);
}

TV_INLINE void depthwise_channels(int vectors, const tv_depthwise_int8_call *call,
                                  const depthwise_block *block) {
  const int rows = TV_VEC_REGISTERS < 32 && vectors > 2 ? 2 : 4;
  const int64_t *lines = call->lines;
  for (int64_t line = 0; line < call->line_count; line++) {
    uint32_t *room = call->room;
    for (int64_t group = 0; group < call->groups; group++, lines += DEPTHWISE_LINES) {
      for (int64_t run = 0; run < call->runs; run++) {
        room = depthwise_interleave(vectors, call, block, lines, run, room);
      }
    }
    int64_t output = 0;
    // Where most of a tile is left, it goes back over some results.
    for (; call->zero_points == NULL && call->outputs >= rows && 2 * (call->outputs - output) > rows;
         output += rows) {
      depthwise_tile(rows, vectors, call, block, line, tv_min(output, call->outputs - rows));
    }
    for (; output < call->outputs; output++) {
      depthwise_tile(1, vectors, call, block, line, output);
    }
  }
}

// A lane's other weights are zero, so a widened byte serves as it is.
TV_INLINE void depthwise_scale_tile(int rows, const tv_depthwise_int8_call *call,
                                    const depthwise_block *block, int64_t line, int64_t output) {
  const int64_t step = call->run_step * call->pixel_stride;
  const uint8_t *x = call->x + call->lines[line * DEPTHWISE_LINES] + call->first_input * call->pixel_stride +
                     output * step + block->first;
  tv_words sums[RESCALE_TILE];
  TV_UNROLL
  for (int i = 0; i < rows * RESCALE_VECTORS; i++) {
    const int64_t lane = (int64_t)(i % RESCALE_VECTORS) * TV_VEC_WIDTH;
    const tv_words bytes =
        tv_words_load_uint8(x + i / RESCALE_VECTORS * step + lane) ^ (block->flips & UINT8_MAX);
    sums[i] = depthwise_add(tv_words_load(call->starts + block->first + lane), bytes,
                            tv_words_load(call->weights + block->first + lane));
  }
  rescale_finish(rows, RESCALE_VECTORS, sums, call->rescale, call->sums, line * call->line_rows + output,
                 block->first, TV_VEC_BYTES);
}

TV_NOINLINE void depthwise_scale(tv_depthwise_int8_call call, depthwise_block block) {
  const int rows = TV_VEC_REGISTERS < 32 ? 2 : 4;
  for (int64_t line = 0; line < call.line_count; line++) {
    int64_t output = 0;
    for (; output + rows <= call.outputs; output += rows) {
      depthwise_scale_tile(rows, &call, &block, line, output);
    }
    for (; output < call.outputs; output++) {
      depthwise_scale_tile(1, &call, &block, line, output);
    }
  }
}

static void depthwise_convolve(const tv_depthwise_int8_call *given) {
  const tv_depthwise_int8_call call = *given;  // A copy, which the stores cannot alias.
  depthwise_block block = {.flips = (uint32_t)(call.flip ^ INT8_A_OFFSET) * 0x01010101U};
  memset(block.padding, call.padding, sizeof block.padding);
  depthwise_find_ends(&call, call.first_input, block.ends);
  for (; block.first < call.channels; block.first += TV_VEC_BYTES) {
    block.count = tv_min(call.channels - block.first, TV_VEC_BYTES);
    if (call.only_scales && block.count == TV_VEC_BYTES) {
      depthwise_scale(call, block);
    } else if (block.count > (int64_t)3 * TV_VEC_WIDTH) {
      depthwise_channels(4, &call, &block);
    } else if (block.count > (int64_t)2 * TV_VEC_WIDTH) {
      depthwise_channels(3, &call, &block);
    } else if (block.count > TV_VEC_WIDTH) {
      depthwise_channels(2, &call, &block);
    } else {
      depthwise_channels(1, &call, &block);
    }
  }
}

static const tv_depthwise_int8 depthwise_kernel = {DEPTHWISE_LINES, depthwise_convolve};
