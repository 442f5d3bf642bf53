#include "../micro_check.h"
#include "cpu/micro/activation.h"

static void test_every_kind_matches_its_definition_at_every_length(void) {
  for (int kind = 0; kind < TV_ACTIVATION_COUNT; kind++) {
    const tv_activation activation = {(tv_activation_kind)kind, 0.25F, 0.5F};
    for (int count = 0; count <= 2 * micro->width + 1; count++) {
      check_context("kind %d, length %d", kind, count);
      float *x = random_floats(count);
      float *y = random_floats(count);
      for (int i = 0; i < count; i++) {
        x[i] *= 8;
      }
      micro->activation->apply(&activation, x, y, count);
      for (int i = 0; i < count; i++) {
        CHECK_NEAR(y[i], tv_activation_apply(activation, x[i]), 2e-6);
      }
      free(x);
      free(y);
    }
  }
}

static void test_nan_and_infinity_follow_the_definition(void) {
  const float x[] = {NAN, INFINITY, -INFINITY, 1e30F, -1e30F};
  for (int kind = 0; kind < TV_ACTIVATION_COUNT; kind++) {
    const tv_activation activation = {(tv_activation_kind)kind, 0.25F, 0.5F};
    float y[5];
    micro->activation->apply(&activation, x, y, 5);
    for (int i = 0; i < 5; i++) {
      check_context("kind %d of %g", kind, x[i]);
      CHECK_NEAR(y[i], tv_activation_apply(activation, x[i]), 0);
    }
  }
}

static void test_finishing_leaves_the_gaps_between_rows(void) {
  float block[] = {-1, 2, -7, 3, -4, -7};
  micro->activation->epilogue(&(tv_epilogue){{TV_ACTIVATION_RELU, 0, 0}, 2, 1}, block, 2, 2, 3);
  const float expected[] = {1, 5, -7, 7, 1, -7};
  for (int i = 0; i < 6; i++) {
    CHECK(block[i] == expected[i]);
  }
}

static void run_tests(void) {
  RUN(test_every_kind_matches_its_definition_at_every_length);
  RUN(test_nan_and_infinity_follow_the_definition);
  RUN(test_finishing_leaves_the_gaps_between_rows);
}

int main(void) {
  return check_every_table(run_tests);
}
