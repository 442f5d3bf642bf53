// Sums, products and quotients of dimensions.
#include "base/checked.h"
#include "infershape/polynomial.h"

tv_dim tv_dim_add(tv_dims *dims, tv_dim a, tv_dim b) {
  if (tv_dim_is_known(a) || tv_dim_is_known(b)) {
    return tv_dim_is_known(b) ? tv_dim_offset(a, b.value) : tv_dim_offset(b, a.value);
  }
  tv_polynomial sum = tv_polynomial_of(a);
  tv_polynomial_add_dim(&sum, b, 1);
  return tv_polynomial_finish(dims, &sum);
}

tv_dim tv_dim_subtract(tv_dims *dims, tv_dim a, tv_dim b) {
  if (tv_dim_is_known(b)) {
    bool lost = tv_dim_is_unknown(a) || __builtin_sub_overflow(a.value, b.value, &a.value);
    return lost ? tv_dim_unknown() : a;
  }
  tv_polynomial difference = tv_polynomial_of(a);
  tv_polynomial_add_dim(&difference, b, -1);
  return tv_polynomial_finish(dims, &difference);
}

tv_dim tv_dim_multiply(tv_dims *dims, tv_dim a, tv_dim b) {
  if (tv_dim_is_known(a) && tv_dim_is_known(b)) {
    return tv_checked_multiply(a.value, b.value, &a.value) ? a : tv_dim_unknown();
  }
  if (tv_dim_is(a, 0) || tv_dim_is(b, 0)) {
    return tv_dim_of(0);
  }
  tv_polynomial left = tv_polynomial_of(a);
  tv_polynomial right = tv_polynomial_of(b);
  tv_polynomial product = {0};
  tv_polynomial_add_product(dims, &product, &left, &right);
  return tv_polynomial_finish(dims, &product);
}

// Of `start` and every coefficient. It is at least 1, and 1 wherever a sign could not be dropped.
static int64_t common_divisor(const tv_polynomial *polynomial, int64_t start) {
  int64_t divisor = start;
  for (int index = 0; index < polynomial->count && divisor != INT64_MIN; index++) {
    int64_t other = polynomial->terms[index].value;
    if (other == INT64_MIN) {
      return 1;
    }
    while (other != 0) {
      int64_t remainder = divisor % other;
      divisor = other;
      other = remainder;
    }
  }
  return divisor == INT64_MIN || divisor == 0 ? 1 : tv_max(divisor, -divisor);
}

// Splits every coefficient by a positive divisor, so that what stays in `polynomial` is in [0, divisor).
static tv_polynomial take_multiples(tv_polynomial *polynomial, int64_t divisor) {
  tv_polynomial whole = {0};
  tv_polynomial rest = {0};
  for (int index = 0; index <= polynomial->count; index++) {
    tv_dim term = index < polynomial->count ? polynomial->terms[index] : tv_dim_of(polynomial->constant);
    int64_t remainder = term.value % divisor;
    tv_polynomial_add_term(&whole, term.expression, term.value / divisor - (remainder < 0));
    tv_polynomial_add_term(&rest, term.expression, remainder < 0 ? remainder + divisor : remainder);
  }
  *polynomial = rest;
  return whole;
}

static tv_dim divide_by_constant(tv_dims *dims, tv_polynomial dividend, int64_t divisor);

// For coefficients that are below the divisor and have no factor in common with it.
static tv_dim divide_remainder(tv_dims *dims, const tv_polynomial *dividend, int64_t divisor) {
  for (int index = 0; index < dividend->count; index++) {
    tv_dim term = dividend->terms[index];
    const tv_dim *inner = term.expression->operands;
    int64_t merged_divisor = 0;
    if (term.value == 1 && term.expression->kind == TV_EXPRESSION_QUOTIENT && tv_dim_is_known(inner[1]) &&
        tv_checked_multiply(inner[1].value, divisor, &merged_divisor)) {
      // (x//m + rest)//k is (x + m*rest)//(m*k).
      tv_polynomial merged = tv_polynomial_of(inner[0]);
      tv_polynomial_add_scaled(&merged, dividend, inner[1].value);
      tv_polynomial_add_term(&merged, term.expression, -inner[1].value);
      return divide_by_constant(dims, merged, merged_divisor);
    }
  }
  tv_dim operands[] = {tv_polynomial_finish(dims, dividend), tv_dim_of(divisor)};
  return tv_expression_intern(dims, TV_EXPRESSION_QUOTIENT, operands, 2);
}

static tv_dim divide_by_constant(tv_dims *dims, tv_polynomial dividend, int64_t divisor) {
  if (divisor < 0 && divisor != INT64_MIN) {
    tv_polynomial negated = {0};
    tv_polynomial_add_scaled(&negated, &dividend, -1);
    return divide_by_constant(dims, negated, -divisor);
  }
  if (dividend.lost || divisor <= 0) {
    return tv_dim_unknown();
  }
  tv_polynomial quotient = take_multiples(&dividend, divisor);
  if (dividend.count > 0) {
    // (g*x + c)//(g*k) is (x + c//g)//k.
    int64_t common = common_divisor(&dividend, divisor);
    tv_polynomial reduced = take_multiples(&dividend, common);
    tv_polynomial_add_dim(&quotient, divide_remainder(dims, &reduced, divisor / common), 1);
  }
  return tv_polynomial_finish(dims, &quotient);
}

// Divides both by each atom, and by the largest number, that divides both.
static void cancel_common_factors(tv_dims *dims, tv_polynomial *dividend, tv_polynomial *divisor) {
  tv_dim factors[TV_MAX_OPERANDS];
  int count = tv_monomial_factors(divisor->terms[0].expression, factors);
  for (int index = 0; index < count; index++) {
    tv_polynomial factor = tv_polynomial_of(factors[index]);
    tv_polynomial above;
    tv_polynomial below;
    if (tv_polynomial_divide(dims, dividend, &factor, &above) &&
        tv_polynomial_divide(dims, divisor, &factor, &below)) {
      *dividend = above;
      *divisor = below;
    }
  }
  int64_t common = common_divisor(dividend, common_divisor(divisor, divisor->constant));
  if (dividend->constant % common == 0) {
    *dividend = take_multiples(dividend, common);
    *divisor = take_multiples(divisor, common);
  }
}

static tv_dim divide_by_expression(tv_dims *dims, tv_polynomial dividend, tv_polynomial divisor) {
  int64_t content = common_divisor(&divisor, divisor.constant);
  tv_polynomial scratch = divisor;
  tv_polynomial primitive = take_multiples(&scratch, content);
  if (tv_polynomial_divide(dims, &dividend, &primitive, &scratch)) {
    return divide_by_constant(dims, scratch, content);
  }
  cancel_common_factors(dims, &dividend, &divisor);
  if (divisor.count == 0) {
    return divide_by_constant(dims, dividend, divisor.constant);
  }
  tv_dim operands[] = {tv_polynomial_finish(dims, &dividend), tv_polynomial_finish(dims, &divisor)};
  return tv_expression_intern(dims, TV_EXPRESSION_QUOTIENT, operands, 2);
}

tv_dim tv_dim_floor_divide(tv_dims *dims, tv_dim a, tv_dim b) {
  if (tv_dim_is_known(a) && tv_dim_is_known(b)) {
    return tv_floor_divide(a.value, b.value, &a.value) ? a : tv_dim_unknown();
  }
  if (tv_dim_is_unknown(a) || tv_dim_is_unknown(b)) {
    return tv_dim_unknown();
  }
  return tv_dim_is_known(b) ? divide_by_constant(dims, tv_polynomial_of(a), b.value)
                            : divide_by_expression(dims, tv_polynomial_of(a), tv_polynomial_of(b));
}

tv_dim tv_dim_ceil_divide(tv_dims *dims, tv_dim a, tv_dim b) {
  if (tv_dim_is_known(a) && tv_dim_is_known(b)) {
    tv_dim floor = tv_dim_floor_divide(dims, a, b);
    return tv_dim_is_known(floor) ? tv_dim_offset(floor, a.value % b.value != 0) : floor;
  }
  if (tv_dim_is_known(b) && b.value > 0) {
    return tv_dim_offset(tv_dim_floor_divide(dims, tv_dim_offset(a, -1), b), 1);
  }
  tv_dim zero = tv_dim_of(0);
  return tv_dim_subtract(dims, zero, tv_dim_floor_divide(dims, tv_dim_subtract(dims, zero, a), b));
}
