// Interval arithmetic: what an expression certainly lies within.
#include "base/checked.h"
#include "infershape/expression.h"
#include "tensor/tensor.h"

static const tv_interval ANYTHING = {INT64_MIN, INT64_MAX};

static bool is_infinite(int64_t bound) {
  return bound == INT64_MIN || bound == INT64_MAX;
}

// `loose` is the infinity that is always a safe answer for this end of the interval.
static int64_t add_bounds(int64_t a, int64_t b, int64_t loose) {
  int64_t sum = 0;
  return a != loose && b != loose && tv_checked_add(a, b, &sum) ? sum : loose;
}

static tv_interval add(tv_interval a, tv_interval b) {
  return (tv_interval){add_bounds(a.lower, b.lower, INT64_MIN), add_bounds(a.upper, b.upper, INT64_MAX)};
}

static int64_t multiply_bounds(int64_t a, int64_t b) {
  int64_t product = 0;
  if (a != 0 && b != 0 && (is_infinite(a) || is_infinite(b) || !tv_checked_multiply(a, b, &product))) {
    return (a < 0) == (b < 0) ? INT64_MAX : INT64_MIN;
  }
  return product;
}

// For a positive divisor.
static int64_t divide_bounds(int64_t a, int64_t b) {
  int64_t quotient = a;
  return !is_infinite(a) && tv_floor_divide(a, b, &quotient) ? quotient : a;
}

// For an operation that is monotonic in each operand, whose extremes are therefore at the corners.
static tv_interval corners(tv_interval a, tv_interval b, int64_t (*operation)(int64_t, int64_t)) {
  int64_t first = operation(a.lower, b.lower);
  int64_t second = operation(a.lower, b.upper);
  int64_t third = operation(a.upper, b.lower);
  int64_t fourth = operation(a.upper, b.upper);
  return (tv_interval){tv_min(tv_min(first, second), tv_min(third, fourth)),
                       tv_max(tv_max(first, second), tv_max(third, fourth))};
}

static tv_interval combine(tv_expression_kind kind, tv_interval a, tv_interval b) {
  switch (kind) {
    case TV_EXPRESSION_PRODUCT:
      return corners(a, b, multiply_bounds);
    case TV_EXPRESSION_QUOTIENT:
      return b.lower < 0 || b.upper < 1
                 ? ANYTHING
                 : corners(a, (tv_interval){tv_max(b.lower, 1), b.upper}, divide_bounds);
    case TV_EXPRESSION_MIN:
      return corners(a, b, tv_min);
    case TV_EXPRESSION_MAX:
      return corners(a, b, tv_max);
    default:  // A broadcast is one of its operands, which are sizes.
      return (tv_interval){tv_max(tv_min(a.lower, b.lower), 0), tv_max(a.upper, b.upper)};
  }
}

tv_interval tv_dim_bounds(tv_dim dim) {
  tv_interval constant = {dim.value, dim.value};
  return tv_dim_is_known(dim) ? constant : add(dim.expression->bounds, constant);
}

tv_interval tv_sum_bounds(const tv_dim *terms, int count, int64_t constant) {
  tv_interval sum = {constant, constant};
  for (int index = 0; index < count; index++) {
    tv_interval coefficient = {terms[index].value, terms[index].value};
    sum = add(sum, corners(terms[index].expression->bounds, coefficient, multiply_bounds));
  }
  return sum;
}

tv_interval tv_expression_bounds(tv_expression_kind kind, const tv_dim *operands, int count) {
  if (kind == TV_EXPRESSION_OPAQUE) {
    return (tv_interval){0, TV_MAX_ELEMENTS};
  }
  if (kind == TV_EXPRESSION_SUM) {
    return tv_sum_bounds(operands, count, 0);
  }
  tv_interval bounds = tv_dim_bounds(operands[0]);
  for (int index = 1; index < count; index++) {
    bounds = combine(kind, bounds, tv_dim_bounds(operands[index]));
  }
  return bounds;
}

int64_t tv_dim_lower_bound(tv_dim dim) {
  return tv_dim_bounds(dim).lower;
}

int64_t tv_dim_upper_bound(tv_dim dim) {
  return tv_dim_bounds(dim).upper;
}
