#include "cpu/quantized/integer_depthwise.h"

#include <string.h>

#include "base/memory.h"
#include "cpu/gemm/requantize.h"
#include "cpu/micro/depthwise_int8.h"

// The last panel is as wide as the others, and a single one is whole vectors on every processor.
static int64_t panel_width(int64_t channels) {
  return tv_min(TV_SUM_COLUMNS, tv_round_up(channels, TV_ALIGNMENT / sizeof(int32_t)));
}

// Where a channel has its sum.
static int64_t place_of(int64_t channels, int64_t taps, int64_t channel) {
  return channel / TV_SUM_COLUMNS * (1 + taps) * panel_width(channels) + channel % TV_SUM_COLUMNS;
}

int64_t tv_integer_depthwise_bytes(const tv_int8_filter *filter) {
  return place_of(filter->columns, filter->taps, tv_round_up(filter->columns, TV_SUM_COLUMNS)) *
         (int64_t)sizeof(int32_t);
}

void tv_integer_depthwise_pack(const tv_int8_filter *filter, const uint8_t *source, tv_span panels,
                               void *packed) {
  const int64_t width = panel_width(filter->columns);
  const uint8_t flip = filter->is_unsigned ? 0 : 0x80;
  for (int64_t first = panels.first * TV_SUM_COLUMNS; first < panels.end * TV_SUM_COLUMNS;
       first += TV_SUM_COLUMNS) {
    int32_t *panel = (int32_t *)packed + place_of(filter->columns, filter->taps, first);
    memset(panel, 0, (size_t)((1 + filter->taps) * width) * sizeof *panel);
    for (int64_t channel = 0; channel < tv_min(width, filter->columns - first); channel++) {
      for (int64_t tap = 0; tap < filter->taps; tap++) {
        const int32_t weight = (source[(first + channel) * filter->column_stride + tap] ^ flip) - 0x80;
        panel[(1 + tap) * width + channel] = weight;
        ((uint32_t *)panel)[channel] += (uint32_t)weight;
      }
    }
  }
}

void tv_integer_depthwise_unpack(const tv_int8_filter *filter, const void *packed, uint8_t *source) {
  const int64_t width = panel_width(filter->columns);
  for (int64_t channel = 0; channel < filter->columns; channel++) {
    const int32_t *sum = (const int32_t *)packed + place_of(filter->columns, filter->taps, channel);
    for (int64_t tap = 0; tap < filter->taps; tap++) {
      source[channel * filter->column_stride + tap] =
          (uint8_t)(sum[(1 + tap) * width] + (filter->is_unsigned ? 0x80 : 0));
    }
  }
}

void tv_integer_depthwise_run(const tv_gemm *gemm, tv_span channels) {
  _Alignas(TV_ALIGNMENT) int32_t sums[TV_SUM_ROWS * TV_SUM_COLUMNS];
  tv_requantizer requantizer;
  tv_requantizer_start(&requantizer, gemm, channels);
  tv_depthwise_int8_call call = {.taps = gemm->segments,
                                 .tap_count = gemm->segment_count,
                                 .weight_stride = panel_width(gemm->columns),
                                 .zero_points = requantizer.zero_points,
                                 .starts = requantizer.starts,
                                 .sums = sums};
  tv_pace pace = {.team = gemm->team};
  for (int64_t first = channels.first;
       first < channels.end && !tv_pace_stops(&pace, gemm->rows * call.tap_count); first += TV_SUM_COLUMNS) {
    const int32_t *panel = (const int32_t *)gemm->b.data + place_of(gemm->columns, call.tap_count, first);
    call.x = (const uint8_t *)gemm->a.data + first;
    call.channels = tv_min(TV_SUM_COLUMNS, channels.end - first);
    call.weights = panel + call.weight_stride;
    tv_requantizer_aim(&requantizer, (tv_span){first, first + call.channels}, panel, 0);
    for (int64_t row = 0; row < gemm->rows; row += TV_SUM_ROWS) {
      call.pixels = gemm->a.map.offsets + row;
      call.pixel_count = tv_min(TV_SUM_ROWS, gemm->rows - row);
      requantizer.micro->depthwise_int8->sum(&call);
      tv_requantizer_deliver(&requantizer, (tv_span){row, row + call.pixel_count}, sums);
    }
  }
}
