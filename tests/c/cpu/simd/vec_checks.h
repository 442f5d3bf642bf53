// The contract of cpu/simd/vec.h and the bounds of vec_math.h, for whichever vectors were included before
// this.
#pragma once

#include <float.h>

#include "../../check.h"
#include "cpu/simd/vec_math.h"

enum { WIDTH = TV_VEC_WIDTH };

static float float_from_bits(uint32_t bits) {
  float value;
  memcpy(&value, &bits, sizeof value);
  return value;
}

static void fill(float *values, int count, float scale) {
  for (int i = 0; i < count; i++) {
    values[i] = check_random() * scale;
  }
}

static float lane(tv_vec x, int index) {
  float lanes[WIDTH];
  tv_vec_store(lanes, x);
  return lanes[index];
}

static void test_arithmetic_is_lane_by_lane(void) {
  float a[WIDTH];
  float b[WIDTH];
  fill(a, WIDTH, 9);
  fill(b, WIDTH, 9);
  b[1] = a[1];
  tv_vec x = tv_vec_load(a);
  tv_vec y = tv_vec_load(b);
  tv_vec one = tv_vec_broadcast(1);
  for (int i = 0; i < WIDTH; i++) {
    CHECK(lane(tv_vec_add(x, y), i) == a[i] + b[i] && lane(tv_vec_sub(x, y), i) == a[i] - b[i]);
    CHECK(lane(tv_vec_mul(x, y), i) == a[i] * b[i] && lane(tv_vec_div(x, y), i) == a[i] / b[i]);
    CHECK_NEAR(lane(tv_vec_fma(x, y, one), i), (double)a[i] * b[i] + 1, 1e-5);
    CHECK(lane(tv_vec_sqrt(tv_vec_abs(x)), i) == sqrtf(fabsf(a[i])) && lane(tv_vec_neg(x), i) == -a[i]);
    CHECK(lane(tv_vec_min(x, y), i) == fminf(a[i], b[i]) && lane(tv_vec_max(x, y), i) == fmaxf(a[i], b[i]));
    CHECK(lane(tv_vec_copysign(x, y), i) == copysignf(a[i], b[i]));
    CHECK_EQUAL(lane(tv_vec_select(tv_vec_less(x, y), one, tv_vec_zero()), i), a[i] < b[i]);
    CHECK_EQUAL(lane(tv_vec_select(tv_vec_less_equal(x, y), one, tv_vec_zero()), i), a[i] <= b[i]);
    CHECK_EQUAL(lane(tv_vec_select(tv_vec_equal(x, y), one, tv_vec_zero()), i), a[i] == b[i]);
  }
  CHECK(tv_vec_any(tv_vec_equal(x, y)) && !tv_vec_any(tv_vec_less(x, x)));
  CHECK(tv_vec_first(tv_vec_shift_to_exponent(tv_vec_broadcast(0x1p23F + 127 - 5))) == 0x1p-5F);
}

static void test_minimum_and_maximum_pass_nan(void) {
  tv_vec one = tv_vec_broadcast(1);
  tv_vec nan = tv_vec_broadcast(NAN);
  CHECK(isnan(tv_vec_first(tv_vec_min(one, nan))) && isnan(tv_vec_first(tv_vec_max(one, nan))));
  CHECK(isnan(tv_vec_first(tv_vec_min_nan(nan, one))) && isnan(tv_vec_first(tv_vec_max_nan(nan, one))));
}

static void test_rounding_matches_the_c_library(void) {
  const float values[] = {0.5F, 1.5F,       2.5F,   -0.5F, -2.5F,    0.3F, -0.3F,
                          7.7F, 8388607.5F, -1e30F, -0.0F, INFINITY, NAN};
  for (size_t i = 0; i < sizeof values / sizeof *values; i++) {
    tv_vec x = tv_vec_broadcast(values[i]);
    CHECK_NEAR(1 / tv_vec_first(tv_vec_round(x)), 1 / rintf(values[i]), 0);
    CHECK_NEAR(1 / tv_vec_first(tv_vec_floor(x)), 1 / floorf(values[i]), 0);
    CHECK_NEAR(1 / tv_vec_first(tv_vec_ceil(x)), 1 / ceilf(values[i]), 0);
  }
}

static void test_partial_loads_and_stores_touch_only_their_lanes(void) {
  float source[WIDTH];
  fill(source, WIDTH, 1);
  for (int count = 0; count <= WIDTH; count++) {
    float target[WIDTH] = {0};
    tv_vec_store_partial(target, tv_vec_load(source), count);
    for (int i = 0; i < WIDTH; i++) {
      CHECK(target[i] == (i < count ? source[i] : 0));
      CHECK(lane(tv_vec_load_partial(source, count), i) == target[i]);
    }
  }
}

static void test_reductions_and_transposition_see_every_lane(void) {
  tv_vec rows[WIDTH];
  for (int row = 0; row < WIDTH; row++) {
    float values[WIDTH] = {0};
    values[row] = 3;
    CHECK(tv_vec_sum(tv_vec_load(values)) == 3 && tv_vec_max_lane(tv_vec_load(values)) == 3);
    for (int i = 0; i < WIDTH; i++) {
      values[i] = (float)(row * WIDTH + i);
    }
    rows[row] = tv_vec_load(values);
  }
  tv_vec_transpose(rows);
  for (int i = 0; i < WIDTH * WIDTH; i++) {
    CHECK_EQUAL(lane(rows[i % WIDTH], i / WIDTH), i);
  }
}

static float float16_value(uint32_t bits) {
  int exponent = (int)(bits >> 10 & 31);
  float fraction = (float)(bits & 1023);
  float magnitude = exponent == 0 ? ldexpf(fraction, -24) : ldexpf(1024 + fraction, exponent - 25);
  if (exponent == 31) {
    magnitude = fraction == 0 ? INFINITY : NAN;
  }
  return bits >> 15 ? -magnitude : magnitude;
}

static float bfloat16_value(uint32_t bits) {
  return float_from_bits(bits << 16);
}

// Every 16-bit number widens exactly and comes back; the midpoint to the next one goes to the even of the
// two.
static void check_narrow_type(float (*value_of)(uint32_t), tv_vec (*load)(const uint16_t *),
                              void (*store)(uint16_t *, tv_vec)) {
  for (uint32_t bits = 0; bits < 0xFFFF; bits++) {
    uint16_t narrow[WIDTH] = {0};
    int index = (int)(bits % WIDTH);
    narrow[index] = (uint16_t)bits;
    tv_vec wide = load(narrow);
    CHECK_NEAR(lane(wide, index), value_of(bits), 0);
    store(narrow, wide);
    CHECK_NEAR(value_of(narrow[index]), value_of(bits), 0);
    float middle = (float)(((double)value_of(bits) + value_of(bits + 1)) / 2);
    if (isfinite(middle)) {
      store(narrow, tv_vec_broadcast(middle));
      CHECK_EQUAL(narrow[index], bits + bits % 2);
    }
  }
  uint16_t narrow[WIDTH];
  store(narrow, tv_vec_broadcast(FLT_MAX));
  CHECK(value_of(narrow[0]) == INFINITY);
  store(narrow, tv_vec_broadcast(float_from_bits(0x7F800001)));
  CHECK(isnan(value_of(narrow[0])));
}

static void test_narrow_types_convert_exactly(void) {
  check_narrow_type(float16_value, tv_vec_load_float16, tv_vec_store_float16);
  check_narrow_type(bfloat16_value, tv_vec_load_bfloat16, tv_vec_store_bfloat16);
  const int8_t bytes[16] = {-128, 127, -1, 5, 6, -7, 8, 9, 10, 11, -12, 13, 14, 15, 16, -17};
  for (int i = 0; i < WIDTH; i++) {
    CHECK_EQUAL(lane(tv_vec_load_int8(bytes), i), bytes[i]);
  }
}

static double sigmoid(double x) {
  return 1 / (1 + exp(-x));
}

static void check_function(float x, double actual, double expected, double bound) {
  expected = expected > FLT_MAX ? INFINITY : expected;
  if (!CHECK_NEAR(actual, expected, fabs(expected) * bound + FLT_TRUE_MIN)) {
    check_context("after x = %.9g", x);
  }
}

static void check_functions(float x) {
  tv_vec v = tv_vec_broadcast(x);
  check_function(x, tv_vec_first(tv_vec_exp(v)), exp((double)x), 3e-7);
  check_function(x, tv_vec_first(tv_vec_tanh(v)), tanh((double)x), 5e-7);
  check_function(x, tv_vec_first(tv_vec_erf(v)), erf((double)x), 5e-7);
  check_function(x, tv_vec_first(tv_vec_sigmoid(v)), sigmoid(x), 4e-7);
}

static void test_functions_keep_their_bounds(void) {
  for (uint64_t bits = 0; bits <= UINT32_MAX; bits += 100003) {
    check_functions(float_from_bits((uint32_t)bits));
  }
  for (int i = 0; i < 50000; i++) {
    check_functions(check_random() * (i % 2 ? 10.0F : 112.0F));
  }
}

static void test_functions_reach_their_limits_exactly(void) {
  tv_vec top = tv_vec_broadcast(INFINITY);
  tv_vec bottom = tv_vec_neg(top);
  CHECK(tv_vec_first(tv_vec_exp(top)) == INFINITY && tv_vec_first(tv_vec_exp(bottom)) == 0);
  CHECK(tv_vec_first(tv_vec_exp(tv_vec_zero())) == 1);
  CHECK(tv_vec_first(tv_vec_tanh(top)) == 1 && tv_vec_first(tv_vec_tanh(bottom)) == -1);
  CHECK(tv_vec_first(tv_vec_erf(top)) == 1 && tv_vec_first(tv_vec_erf(bottom)) == -1);
  CHECK(tv_vec_first(tv_vec_sigmoid(top)) == 1 && tv_vec_first(tv_vec_sigmoid(bottom)) == 0);
}

// Not inlined, so that none of its instructions runs before main has asked the processor.
TV_NOINLINE void run_vec_checks(void) {
  RUN(test_arithmetic_is_lane_by_lane);
  RUN(test_minimum_and_maximum_pass_nan);
  RUN(test_rounding_matches_the_c_library);
  RUN(test_partial_loads_and_stores_touch_only_their_lanes);
  RUN(test_reductions_and_transposition_see_every_lane);
  RUN(test_narrow_types_convert_exactly);
  RUN(test_functions_keep_their_bounds);
  RUN(test_functions_reach_their_limits_exactly);
}
