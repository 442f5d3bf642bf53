// The microkernels on bytes that are not matrix products, against plain loops.
#include <math.h>

#include "../micro_check.h"
#include "base/checked.h"
#include "cpu/micro/quantize.h"

static int32_t sums[TV_SUM_ROWS * TV_SUM_COLUMNS];

static void test_a_pooling_finds_the_largest_byte_of_each_window(void) {
  enum { MOST_CHANNELS = 133, LINE = 7 * MOST_CHANNELS, OUTPUTS = 3, TAPS = 3 };
  static uint8_t x[2 * LINE];
  const int64_t lines[] = {LINE, 0};
  for (size_t i = 0; i < sizeof x; i++) {
    x[i] = (uint8_t)(int)(check_random() * 128);
  }
  for (int64_t channels = 1; channels <= MOST_CHANNELS; channels++) {
    uint8_t y[OUTPUTS * (MOST_CHANNELS + 1)] = {0};
    const uint8_t flip = channels % 3 == 0 ? 0x80 : 0;
    const int64_t stride = channels % 4 == 1 ? 1 : 2;
    const int64_t y_stride = channels + (channels % 8 != 1);
    micro->quantize->largest(&(tv_byte_windows){x, lines, 2, TAPS, channels, OUTPUTS, stride * channels,
                                                channels, flip, y, y_stride});
    for (int64_t i = 0; i < (int64_t)sizeof y; i++) {
      const int64_t channel = i % y_stride;
      const bool is_written = channel < channels && i < OUTPUTS * y_stride;
      int64_t best = 0;
      for (int tap = 0; tap < 2 * TAPS && is_written; tap++) {
        best =
            tv_max(best, x[lines[tap % 2] + (i / y_stride * stride + tap / 2) * channels + channel] ^ flip);
      }
      CHECK_EQUAL(y[i], is_written ? best ^ flip : 0);
    }
  }
}

static void test_every_byte_finds_its_entry(void) {
  enum { COUNT = 301 };
  uint8_t table[UINT8_MAX + 1];
  uint8_t bytes[COUNT];
  for (int i = 0; i < COUNT; i++) {
    table[(uint8_t)i] = (uint8_t)(i * 37 + 11);
    bytes[i] = (uint8_t)(i * 5);
  }
  micro->look_up(table, bytes, COUNT, bytes);
  for (int i = 0; i < COUNT; i++) {
    CHECK_EQUAL(bytes[i], table[(uint8_t)(i * 5)]);
  }
}

static void test_floats_and_sums_round_to_even_and_saturate(void) {
  const tv_byte_range range = {-3, 252, 3};
  float x[TV_SUM_COLUMNS];
  float halves[TV_SUM_COLUMNS];
  const float zeros[TV_SUM_COLUMNS] = {0};
  for (int i = 0; i < TV_SUM_COLUMNS; i++) {
    sums[i] = 9 * i - 20;
    x[i] = (float)sums[i];
    halves[i] = 0.5F;
  }
  for (int count = 1; count <= TV_SUM_COLUMNS; count++) {
    uint8_t quantized[TV_SUM_COLUMNS + 1] = {0};
    uint8_t rescaled[TV_SUM_COLUMNS + 1] = {0};
    float restored[TV_SUM_COLUMNS];
    micro->quantize->quantize(x, count, 2, &range, quantized);
    micro->quantize->dequantize(quantized, false, count, 2, 3, restored);
    micro->quantize->to_bytes(&(tv_rescale){.sums = sums,
                                            .rows = 1,
                                            .columns = count,
                                            .scales = halves,
                                            .shifts = zeros,
                                            .y = rescaled,
                                            .range = range});
    for (int i = 0; i < count; i++) {
      const int steps = (int)fminf(fmaxf(rintf(x[i] / 2), range.low), range.high);
      CHECK(quantized[i] == steps + 3 && rescaled[i] == steps + 3 && restored[i] == (float)(2 * steps));
    }
    CHECK(quantized[count] == 0 && rescaled[count] == 0);
  }
}

static void run_tests(void) {
  RUN(test_a_pooling_finds_the_largest_byte_of_each_window);
  RUN(test_every_byte_finds_its_entry);
  RUN(test_floats_and_sums_round_to_even_and_saturate);
}

int main(void) {
  return check_every_table(run_tests);
}
