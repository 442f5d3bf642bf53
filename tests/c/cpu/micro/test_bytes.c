// The microkernels on bytes that are not matrix products, against plain loops.
#include <math.h>

#include "../micro_check.h"
#include "cpu/micro/depthwise_int8.h"
#include "cpu/micro/quantize.h"

static int32_t sums[TV_SUM_ROWS * TV_SUM_COLUMNS];

static int random_byte(void) {
  return (int)floorf(check_random() * 128);
}

static void test_depthwise_sums_subtract_the_zero_points(void) {
  enum { TAPS = 2, PIXEL_BYTES = 160 };
  static uint8_t x[TV_SUM_ROWS * PIXEL_BYTES];
  const int64_t taps[TAPS] = {80, 3};
  int64_t pixels[TV_SUM_ROWS];
  int32_t weights[TAPS * TV_SUM_COLUMNS];
  int32_t zero_points[TV_SUM_COLUMNS];
  int32_t starts[TV_SUM_COLUMNS];
  for (int64_t i = 0; i < (int64_t)sizeof x; i++) {
    x[i] = (uint8_t)random_byte();
    pixels[i % TV_SUM_ROWS] = i % TV_SUM_ROWS * PIXEL_BYTES;
    weights[i % ((int64_t)TAPS * TV_SUM_COLUMNS)] = random_byte();
    zero_points[i % TV_SUM_COLUMNS] = random_byte();
    starts[i % TV_SUM_COLUMNS] = 1000 * random_byte();
  }
  tv_depthwise_int8_call call = {.x = x,
                                 .pixels = pixels,
                                 .taps = taps,
                                 .tap_count = TAPS,
                                 .weights = weights,
                                 .weight_stride = TV_SUM_COLUMNS,
                                 .zero_points = zero_points,
                                 .starts = starts,
                                 .sums = sums};
  for (call.channels = 1; call.channels <= TV_SUM_COLUMNS; call.channels++) {
    call.pixel_count = call.channels % TV_SUM_ROWS + 1;
    micro->depthwise_int8->sum(&call);
    for (int64_t i = 0; i < call.pixel_count * call.channels; i++) {
      const int64_t pixel = i / call.channels;
      const int64_t channel = i % call.channels;
      int32_t expected = starts[channel];
      for (int64_t tap = 0; tap < TAPS; tap++) {
        expected += x[pixels[pixel] + taps[tap] + channel] *
                    (weights[tap * TV_SUM_COLUMNS + channel] - zero_points[channel]);
      }
      CHECK_EQUAL(sums[pixel * TV_SUM_COLUMNS + channel], expected);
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
  RUN(test_depthwise_sums_subtract_the_zero_points);
  RUN(test_every_byte_finds_its_entry);
  RUN(test_floats_and_sums_round_to_even_and_saturate);
}

int main(void) {
  return check_every_table(run_tests);
}
