#include "cpu/quantized/integer_filter.h"

#include <string.h>

#include "base/memory.h"

// 255 times a larger sum of two weights does not fit 16 bits.
enum { LARGEST_SAFE_PAIR = 128 };
enum { COLUMN_CHUNK = 16 };
// Widened pixels of a multiple of this many channels contend for the first-level cache's banks.
enum { CONTENDING_CHANNELS = 512 };
// A large step takes nearly twice as long as a small one, and a wide step a third longer.
static const double MOST_LARGE_STEPS = 0.4;

static int64_t segment_bytes(const tv_integer_filter *filter) {
  return tv_round_up(filter->segment_taps * filter->inputs, TV_DOT_STEP);
}

void tv_integer_filter_settle(tv_integer_filter *filter) {
  const tv_dot *dot = tv_dot_get();
  filter->has_marks = dot->wide != NULL && !filter->depthwise;
  filter->may_be_wide = filter->has_marks && filter->groups * filter->inputs % CONTENDING_CHANNELS != 0;
  filter->steps = filter->taps / filter->segment_taps * segment_bytes(filter) / TV_DOT_STEP;
  filter->width =
      tv_min(filter->depthwise ? TV_DOT_COLUMNS : dot->panel_width, tv_round_up(filter->outputs, dot->lanes));
  filter->panels = tv_divide_up(filter->outputs, filter->width);
  filter->weights_offset = tv_round_up(filter->width * (int64_t)sizeof(int32_t), TV_ALIGNMENT);
  filter->marks_offset = filter->weights_offset + filter->steps * filter->width * TV_DOT_STEP;
  filter->panel_bytes = tv_round_up(filter->marks_offset + filter->steps + 1, TV_ALIGNMENT);
}

static size_t depth_of_tap(const tv_integer_filter *filter, int64_t tap) {
  return (size_t)(tap / filter->segment_taps * segment_bytes(filter) +
                  tap % filter->segment_taps * filter->inputs);
}

static size_t place_of(const tv_integer_filter *filter, size_t depth, int64_t column) {
  return (depth / TV_DOT_STEP * (size_t)filter->width + (size_t)column) * TV_DOT_STEP + depth % TV_DOT_STEP;
}

static void pack_column(const tv_integer_filter *filter, const uint8_t *source, int64_t column,
                        uint8_t *panel) {
  const tv_integer_filter own = *filter;  // A copy, which the stores cannot alias.
  const uint8_t flip = own.is_unsigned ? 0x80 : 0;
  uint8_t *weights = panel + own.weights_offset;
  uint32_t sum = 0;
  for (int64_t tap = 0; tap < own.taps; tap++) {
    size_t depth = depth_of_tap(&own, tap);
    for (int64_t input = 0; input < own.inputs; input++, depth++) {
      const int32_t weight = (source[input * own.input_stride + tap] ^ flip ^ 0x80) - 0x80;
      sum += (uint32_t)weight;
      if (own.depthwise) {
        ((int32_t *)weights)[tap * own.width + column] = weight;
      } else {
        weights[place_of(&own, depth, column)] = (uint8_t)weight;
      }
    }
  }
  ((uint32_t *)panel)[column] = sum;
}

// One step of some columns of a row-major matrix. A constant count makes this vector code.
static void pack_step(const uint8_t *restrict rows, int64_t stride, uint8_t flip, uint8_t *restrict target,
                      uint32_t *restrict sums) {
  for (int64_t column = 0; column < COLUMN_CHUNK; column++) {
    const uint8_t four[TV_DOT_STEP] = {rows[column] ^ flip, rows[stride + column] ^ flip,
                                       rows[2 * stride + column] ^ flip, rows[3 * stride + column] ^ flip};
    target[TV_DOT_STEP * column] = four[0];
    target[TV_DOT_STEP * column + 1] = four[1];
    target[TV_DOT_STEP * column + 2] = four[2];
    target[TV_DOT_STEP * column + 3] = four[3];
    sums[column] += (uint32_t)((int8_t)four[0] + (int8_t)four[1] + (int8_t)four[2] + (int8_t)four[3]);
  }
}

// Packs as many of a panel's columns as it can row by row, and returns their number.
static int64_t pack_rows(const tv_integer_filter *filter, const uint8_t *source, int64_t columns,
                         uint8_t *panel) {
  if (filter->output_stride != 1 || filter->taps != 1 || filter->inputs % TV_DOT_STEP != 0) {
    return 0;
  }
  columns -= columns % COLUMN_CHUNK;
  for (int64_t step = 0; step < filter->steps; step++) {
    for (int64_t column = 0; column < columns; column += COLUMN_CHUNK) {
      pack_step(source + step * TV_DOT_STEP * filter->input_stride + column, filter->input_stride,
                filter->is_unsigned ? 0x80 : 0,
                panel + filter->weights_offset + (step * filter->width + column) * TV_DOT_STEP,
                (uint32_t *)panel + column);
    }
  }
  return columns;
}

// Two weights of opposite signs are always safe, and their sum is too small to be marked. Returns the number
// of marks.
static int64_t mark_large_steps(const tv_integer_filter *filter, uint8_t *panel) {
  int64_t count = 0;
  const int64_t step_bytes = filter->width * TV_DOT_STEP;
  for (int64_t step = 0; step < filter->steps; step++) {
    const int8_t *weights = (const int8_t *)panel + filter->weights_offset + step * step_bytes;
    bool large = false;
    for (int64_t i = 0; i < step_bytes; i += 2) {
      large |= (unsigned)(weights[i] + weights[i + 1] + LARGEST_SAFE_PAIR) > 2 * LARGEST_SAFE_PAIR;
    }
    panel[filter->marks_offset + step] = large;
    count += large;
  }
  return count;
}

static void make_wide(const tv_integer_filter *filter, uint8_t *panel) {
  for (uint8_t *four = panel + filter->weights_offset; four < panel + filter->marks_offset;
       four += TV_DOT_STEP) {
    const uint8_t second = four[1];
    four[1] = four[2];
    four[2] = second;
  }
  panel[filter->marks_offset + filter->steps] = true;
}

void tv_integer_filter_pack(const tv_integer_filter *filter, const uint8_t *source, int64_t first,
                            int64_t end, void *packed) {
  for (int64_t index = first; index < end; index++) {
    uint8_t *panel = (uint8_t *)packed + index * filter->panel_bytes;
    const int64_t start = index % filter->panels * filter->width;
    const int64_t output = index / filter->panels * filter->outputs + start;
    memset(panel, 0, (size_t)filter->panel_bytes);
    const int64_t columns = tv_min(filter->width, filter->outputs - start);
    for (int64_t column = pack_rows(filter, source + output, columns, panel); column < columns; column++) {
      pack_column(filter, source + (output + column) * filter->output_stride, column, panel);
    }
    const int64_t large = filter->has_marks ? mark_large_steps(filter, panel) : 0;
    if (filter->may_be_wide && (double)large > MOST_LARGE_STEPS * (double)filter->steps) {
      make_wide(filter, panel);
    }
  }
}

static void unpack_column(const tv_integer_filter *filter, const uint8_t *panel, int64_t column,
                          uint8_t *source) {
  static const size_t WIDE_ORDER[TV_DOT_STEP] = {0, 2, 1, 3};
  const bool is_wide = panel[filter->marks_offset + filter->steps];
  const uint8_t *weights = panel + filter->weights_offset;
  for (int64_t tap = 0; tap < filter->taps; tap++) {
    size_t depth = depth_of_tap(filter, tap);
    for (int64_t input = 0; input < filter->inputs; input++, depth++) {
      const size_t stored = is_wide ? depth - depth % TV_DOT_STEP + WIDE_ORDER[depth % TV_DOT_STEP] : depth;
      const uint8_t weight = filter->depthwise
                                 ? (uint8_t)((const int32_t *)weights)[tap * filter->width + column]
                                 : weights[place_of(filter, stored, column)];
      source[input * filter->input_stride + tap] = weight ^ (filter->is_unsigned ? 0x80 : 0);
    }
  }
}

void tv_integer_filter_unpack(const tv_integer_filter *filter, const void *packed, uint8_t *source) {
  for (int64_t output = 0; output < filter->groups * filter->outputs; output++) {
    const int64_t column = output % filter->outputs;
    const int64_t panel = output / filter->outputs * filter->panels + column / filter->width;
    unpack_column(filter, (const uint8_t *)packed + panel * filter->panel_bytes, column % filter->width,
                  source + output * filter->output_stride);
  }
}
