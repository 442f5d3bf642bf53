// The integer microkernels, and the conversions around them, against plain loops.
#include <math.h>

#include "../micro_check.h"
#include "base/cpu.h"
#include "cpu/micro/quantize.h"

enum { SEGMENTS = 2, LENGTH = 68, STEPS = SEGMENTS * LENGTH / TV_DOT_STEP, ROW_BYTES = 160 };

static const tv_dot *dot;
static uint8_t a[TV_DOT_ROWS * ROW_BYTES];
static int64_t rows[TV_DOT_ROWS];
static const int64_t segments[SEGMENTS] = {80, 3};
static int32_t starts[TV_DOT_COLUMNS];
static int32_t sums[TV_DOT_ROWS * TV_DOT_COLUMNS];

static int random_byte(void) {
  return (int)floorf(check_random() * 128);
}

static tv_dot_block random_block(const void *b, int64_t width) {
  for (size_t i = 0; i < sizeof a; i++) {
    a[i] = (uint8_t)random_byte();
  }
  for (int i = 0; i < TV_DOT_COLUMNS; i++) {
    starts[i] = 1000 * random_byte();
    rows[i % TV_DOT_ROWS] = i % TV_DOT_ROWS * ROW_BYTES;
  }
  return (tv_dot_block){.a = a,
                        .rows = rows,
                        .segments = segments,
                        .segment_count = SEGMENTS,
                        .segment_length = LENGTH,
                        .b = b,
                        .b_width = width,
                        .starts = starts,
                        .sums = sums};
}

static void check_every_tile(bool wide) {
  static int8_t b[STEPS * TV_DOT_COLUMNS * TV_DOT_STEP];
  uint8_t large[STEPS];
  static int8_t swapped[1 + sizeof b];
  static int16_t widened[sizeof a];
  const int width = dot->panel_width;
  for (int i = 0; i < STEPS * width * TV_DOT_STEP; i++) {
    const int step = i / width / TV_DOT_STEP;
    large[step] = step % 2 == 1;
    b[i] = (int8_t)(large[step] ? random_byte() : random_byte() / 2);
    swapped[1 + (i % 4 == 1 || i % 4 == 2 ? i ^ 3 : i)] = b[i];
  }
  tv_dot_block block = random_block(wide ? swapped + 1 : b, width);
  block.large_steps = large;
  for (block.row_count = 1; block.row_count <= TV_DOT_ROWS; block.row_count++) {
    for (block.columns = dot->lanes - 1; block.columns <= width; block.columns += dot->lanes) {
      if (wide) {
        dot->wide->widen(a, sizeof a - 1, widened);
        dot->wide->multiply(&block, widened);
      } else {
        dot->multiply(&block);
      }
      for (int64_t i = 0; i < block.row_count * block.columns; i++) {
        const int64_t row = i / block.columns;
        const int64_t column = i % block.columns;
        int32_t expected = starts[column];
        for (int k = 0; k < SEGMENTS * LENGTH; k++) {
          expected += (a[rows[row] + segments[k / LENGTH] + k % LENGTH] - dot->a_offset) *
                      b[(k / TV_DOT_STEP * width + column) * TV_DOT_STEP + k % TV_DOT_STEP];
        }
        CHECK_EQUAL(sums[row * TV_DOT_COLUMNS + column], expected);
      }
    }
  }
}

static void test_products_are_exact_in_every_tile(void) {
  check_every_tile(false);
  if (dot->wide != NULL) {
    check_every_tile(true);
  }
}

static void test_depthwise_products_subtract_the_zero_points(void) {
  int32_t b[(SEGMENTS + 1) * TV_DOT_COLUMNS];
  const int32_t *zero_points = b + SEGMENTS * TV_DOT_COLUMNS;
  for (int i = 0; i < (SEGMENTS + 1) * TV_DOT_COLUMNS; i++) {
    b[i] = random_byte();
  }
  tv_dot_block block = random_block(b, TV_DOT_COLUMNS);
  for (block.columns = 1; block.columns <= TV_DOT_COLUMNS; block.columns++) {
    block.row_count = block.columns % TV_DOT_ROWS + 1;
    dot->depthwise(&block, zero_points);
    for (int64_t i = 0; i < block.row_count * block.columns; i++) {
      const int64_t row = i / block.columns;
      const int64_t column = i % block.columns;
      int32_t expected = starts[column];
      for (int tap = 0; tap < SEGMENTS; tap++) {
        expected +=
            a[rows[row] + segments[tap] + column] * (b[tap * TV_DOT_COLUMNS + column] - zero_points[column]);
      }
      CHECK_EQUAL(sums[row * TV_DOT_COLUMNS + column], expected);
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
  dot->look_up(table, bytes, COUNT, bytes);
  for (int i = 0; i < COUNT; i++) {
    CHECK_EQUAL(bytes[i], table[(uint8_t)(i * 5)]);
  }
}

static void test_floats_and_sums_round_to_even_and_saturate(void) {
  const tv_byte_range range = {-3, 252, 3};
  float x[TV_DOT_COLUMNS];
  float halves[TV_DOT_COLUMNS];
  const float zeros[TV_DOT_COLUMNS] = {0};
  for (int i = 0; i < TV_DOT_COLUMNS; i++) {
    sums[i] = 9 * i - 20;
    x[i] = (float)sums[i];
    halves[i] = 0.5F;
  }
  for (int count = 1; count <= TV_DOT_COLUMNS; count++) {
    uint8_t quantized[TV_DOT_COLUMNS + 1] = {0};
    uint8_t rescaled[TV_DOT_COLUMNS + 1] = {0};
    float restored[TV_DOT_COLUMNS];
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

static void run_dot_tests(const tv_dot *table) {
  dot = table;
  RUN(test_products_are_exact_in_every_tile);
  RUN(test_depthwise_products_subtract_the_zero_points);
  RUN(test_every_byte_finds_its_entry);
}

static void run_tests(void) {
  run_dot_tests(tv_dot_get());
  RUN(test_floats_and_sums_round_to_even_and_saturate);
}

int main(void) {
  return check_every_table(run_tests);
}
