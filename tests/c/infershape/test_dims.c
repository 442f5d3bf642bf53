// Symbolic dimensions: normal forms, bounds, assumptions, and agreement with plain arithmetic.
#include "../check.h"
#include "base/checked.h"
#include "base/memory.h"
#include "infershape/dim.h"

static tv_dims *dims;
static tv_dim a;
static tv_dim b;

static bool start(void) {
  tv_dims_release(dims);
  dims = NULL;
  tv_status status = tv_dims_create(&dims);
  tv_status_free(status);
  a = status ? tv_dim_unknown() : tv_dim_symbol(dims, "a");
  b = status ? tv_dim_unknown() : tv_dim_symbol(dims, "b");
  return status == TV_OK;
}

#define N(value) tv_dim_of(value)
#define ADD(x, y) tv_dim_add(dims, x, y)
#define SUBTRACT(x, y) tv_dim_subtract(dims, x, y)
#define MULTIPLY(x, y) tv_dim_multiply(dims, x, y)
#define DIVIDE(x, y) tv_dim_floor_divide(dims, x, y)

static void test_equal_expressions_are_one_dimension(void) {
  start();
  CHECK(tv_dim_equal(ADD(a, b), ADD(b, a)));
  CHECK(tv_dim_equal(MULTIPLY(ADD(a, N(1)), b), ADD(b, MULTIPLY(b, a))));
  CHECK(tv_dim_is(SUBTRACT(ADD(a, N(3)), a), 3));
  CHECK(tv_dim_differ(ADD(a, N(1)), a));
  CHECK(!tv_dim_equal(a, b) && !tv_dim_differ(a, b));
  CHECK(!tv_dim_equal(tv_dim_unknown(), tv_dim_unknown()));
  CHECK_TEXT(tv_dim_phrase(ADD(b, a)).text, "a + b");
  CHECK_TEXT(tv_dim_phrase(DIVIDE(MULTIPLY(MULTIPLY(a, b), N(384)), MULTIPLY(a, N(32)))).text, "12*b");
  CHECK_TEXT(tv_dim_phrase(tv_dim_ceil_divide(dims, a, N(2))).text, "(a + 1)//2");
}

static void test_what_cannot_be_computed_is_unknown(void) {
  start();
  CHECK(tv_dim_is_unknown(DIVIDE(a, N(0))));
  CHECK(tv_dim_is_unknown(ADD(N(INT64_MAX), N(1))));
  CHECK(tv_dim_is_unknown(MULTIPLY(MULTIPLY(a, N(INT64_MAX)), N(2))));
  CHECK(tv_dim_is_unknown(DIVIDE(N(INT64_MIN), N(-1))));
  tv_dim growing = ADD(a, b);
  for (int round = 0; round < 200; round++) {
    growing = MULTIPLY(growing, ADD(DIVIDE(growing, N(3)), b));
  }
  CHECK(tv_dim_is_unknown(growing));
}

static void test_an_opaque_size_equals_only_itself_in_any_table(void) {
  start();
  tv_dim first = tv_dim_opaque(dims);
  tv_dim second = tv_dim_opaque(dims);
  CHECK(tv_dim_equal(first, first) && !tv_dim_equal(first, second) && !tv_dim_is_determined(ADD(first, a)));
  tv_dims *other = NULL;
  CHECK(tv_dims_create(&other) == TV_OK);
  CHECK(tv_dim_equal(tv_dim_import(other, first), tv_dim_import(other, first)));
  CHECK(!tv_dim_equal(tv_dim_import(other, first), tv_dim_import(other, second)));
  tv_dims_release(other);
}

// Returns whether the assumptions hold. The caller frees the values.
static bool evaluate_at(int64_t a_value, int64_t b_value, int64_t **out_values) {
  *out_values = tv_allocate(tv_dims_count(dims), sizeof(int64_t));
  tv_dims_unbind(dims, *out_values);
  CHECK(tv_dim_bind(a, a_value, *out_values) && tv_dim_bind(b, b_value, *out_values));
  CHECK(!tv_dim_bind(a, a_value + 1, *out_values));
  return tv_dims_evaluate(dims, *out_values);
}

static void test_assumptions_are_checked(void) {
  start();
  CHECK(!tv_dim_assume_equal(dims, a, b));
  tv_dims_allow_assumptions(dims);
  CHECK(!tv_dim_assume_equal(dims, a, ADD(a, N(1))) && !tv_dim_assume_equal(dims, a, tv_dim_opaque(dims)));
  CHECK(tv_dim_assume_equal(dims, MULTIPLY(a, N(2)), b));
  for (int64_t b_value = 5; b_value <= 7; b_value++) {
    int64_t *values = NULL;
    CHECK_EQUAL(evaluate_at(3, b_value, &values), b_value == 6);
    tv_free(values);
  }
}

static int pick(int count) {
  return (int)((check_random() + 1) / 2 * (float)count);
}

// An expression, and its value by plain arithmetic.
typedef struct sample {
  tv_dim dim;
  int64_t value;
} sample;

static int64_t floor_divide(int64_t x, int64_t y) {
  return x / y - (x % y != 0 && (x < 0) != (y < 0));
}

static sample combine(sample x, sample y) {
  switch (pick(7)) {
    case 0:
      return (sample){SUBTRACT(x.dim, y.dim), x.value - y.value};
    case 1:
      return (sample){MULTIPLY(x.dim, y.dim), x.value * y.value};
    case 2:
      return y.value == 0 ? x : (sample){DIVIDE(x.dim, y.dim), floor_divide(x.value, y.value)};
    case 3:
      return y.value == 0
                 ? x
                 : (sample){tv_dim_ceil_divide(dims, x.dim, y.dim), -floor_divide(-x.value, y.value)};
    case 4:
      return (sample){tv_dim_min(dims, x.dim, y.dim), tv_min(x.value, y.value)};
    case 5:
      return (sample){tv_dim_max(dims, x.dim, y.dim), tv_max(x.value, y.value)};
    default:
      return (sample){ADD(x.dim, y.dim), x.value + y.value};
  }
}

static sample random_sample(const sample *symbols, int depth) {
  if (depth > 0) {
    sample x = random_sample(symbols, pick(depth));
    return combine(x, random_sample(symbols, depth - 1));
  }
  int64_t number = pick(12) - 4;
  return pick(3) == 0 ? (sample){N(number), number} : symbols[pick(2)];
}

static void test_simplifying_never_changes_a_value(void) {
  enum { ROUNDS = 30000 };
  int evaluated = 0;
  for (int round = 0; round < ROUNDS; round++) {
    start();
    sample symbols[2] = {{a, pick(9)}};
    symbols[1] = (sample){b, pick(9)};
    sample x = random_sample(symbols, 1 + pick(4));
    sample y = random_sample(symbols, pick(3));
    check_context("%s and %s at a=%d, b=%d", tv_dim_phrase(x.dim).text, tv_dim_phrase(y.dim).text,
                  (int)symbols[0].value, (int)symbols[1].value);
    CHECK(tv_dim_lower_bound(x.dim) <= x.value && x.value <= tv_dim_upper_bound(x.dim));
    CHECK(!tv_dim_at_most(x.dim, y.dim) || x.value <= y.value);
    CHECK(!tv_dim_equal(x.dim, y.dim) || x.value == y.value);
    int64_t *values = NULL;
    int64_t value = 0;
    evaluate_at(symbols[0].value, symbols[1].value, &values);
    if (tv_dim_evaluate(x.dim, values, &value)) {
      CHECK_EQUAL(value, x.value);
      evaluated++;
    }
    tv_free(values);
  }
  CHECK(evaluated > ROUNDS * 9 / 10);
}

static void test_lack_of_memory_is_reported(void) {
  for (int64_t allowed = 0, left = -1; left < 0; allowed++) {
    tv_memory_fail_after(allowed);
    tv_dim sum = N(0);
    bool started = start();
    for (int divisor = 2; started && divisor < 300; divisor++) {
      sum = ADD(DIVIDE(a, N(divisor)), b);
    }
    left = tv_memory_fail_after(-1);
    tv_status status = started ? tv_dims_status(dims) : tv_out_of_memory();
    CHECK_EQUAL(status != TV_OK, left < 0);
    CHECK(status != TV_OK || tv_dim_is_determined(sum));
    tv_status_free(status);
  }
}

int main(void) {
  RUN(test_equal_expressions_are_one_dimension);
  RUN(test_what_cannot_be_computed_is_unknown);
  RUN(test_an_opaque_size_equals_only_itself_in_any_table);
  RUN(test_assumptions_are_checked);
  RUN(test_simplifying_never_changes_a_value);
  RUN(test_lack_of_memory_is_reported);
  tv_dims_release(dims);
  return check_report();
}
