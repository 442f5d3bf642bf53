#include "infershape/polynomial.h"

#include <string.h>

#include "base/checked.h"

tv_polynomial tv_polynomial_of(tv_dim dim) {
  tv_polynomial polynomial = {.constant = dim.value, .lost = tv_dim_is_unknown(dim)};
  if (tv_dim_has_kind(dim, TV_EXPRESSION_SUM)) {
    polynomial.count = dim.expression->count;
    memcpy(polynomial.terms, dim.expression->operands, (size_t)polynomial.count * sizeof(tv_dim));
  } else if (!tv_dim_is_known(dim) && !polynomial.lost) {
    polynomial.terms[polynomial.count++] = (tv_dim){dim.expression, 1};
  }
  return polynomial;
}

tv_dim tv_polynomial_finish(tv_dims *dims, const tv_polynomial *polynomial) {
  if (polynomial->lost) {
    return tv_dim_unknown();
  }
  if (polynomial->count == 0) {
    return tv_dim_of(polynomial->constant);
  }
  if (polynomial->count == 1 && polynomial->terms[0].value == 1) {
    return (tv_dim){polynomial->terms[0].expression, polynomial->constant};
  }
  tv_dim sum = tv_expression_intern(dims, TV_EXPRESSION_SUM, polynomial->terms, polynomial->count);
  return tv_dim_offset(sum, polynomial->constant);
}

void tv_polynomial_add_term(tv_polynomial *sum, const tv_expression *monomial, int64_t coefficient) {
  sum->lost |= monomial == &tv_unknown_expression;
  if (sum->lost || coefficient == 0) {
    return;
  }
  if (monomial == NULL) {
    sum->lost = !tv_checked_add(sum->constant, coefficient, &sum->constant);
    return;
  }
  tv_dim *term = sum->terms;
  tv_dim *end = sum->terms + sum->count;
  while (term < end && tv_expression_compare(term->expression, monomial) < 0) {
    term++;
  }
  if (term < end && term->expression == monomial) {
    sum->lost = !tv_checked_add(term->value, coefficient, &term->value);
    if (term->value == 0) {
      memmove(term, term + 1, (size_t)(end - term - 1) * sizeof *term);
      sum->count--;
    }
  } else if (sum->count < TV_MAX_OPERANDS) {
    memmove(term + 1, term, (size_t)(end - term) * sizeof *term);
    *term = (tv_dim){monomial, coefficient};
    sum->count++;
  } else {
    sum->lost = true;
  }
}

// Counts the constant as one more term, after the others.
static tv_dim term_at(const tv_polynomial *polynomial, int index) {
  return index < polynomial->count ? polynomial->terms[index] : tv_dim_of(polynomial->constant);
}

void tv_polynomial_add_scaled(tv_polynomial *sum, const tv_polynomial *addend, int64_t scale) {
  sum->lost |= addend->lost;
  for (int index = 0; index <= addend->count; index++) {
    tv_dim term = term_at(addend, index);
    sum->lost |= !tv_checked_multiply(term.value, scale, &term.value);
    tv_polynomial_add_term(sum, term.expression, term.value);
  }
}

void tv_polynomial_add_dim(tv_polynomial *sum, tv_dim dim, int64_t scale) {
  tv_polynomial addend = tv_polynomial_of(dim);
  tv_polynomial_add_scaled(sum, &addend, scale);
}

int tv_monomial_factors(const tv_expression *monomial, tv_dim *out_factors) {
  if (monomial == NULL) {
    return 0;
  }
  if (monomial->kind != TV_EXPRESSION_PRODUCT) {
    out_factors[0] = (tv_dim){monomial, 0};
    return 1;
  }
  memcpy(out_factors, monomial->operands, (size_t)monomial->count * sizeof(tv_dim));
  return monomial->count;
}

static const tv_expression *monomial_of(tv_dims *dims, const tv_dim *factors, int count) {
  if (count <= 1) {
    return count == 0 ? NULL : factors[0].expression;
  }
  // No atom's bounds meet, so neither do a product's: this is never a constant.
  return tv_expression_intern(dims, TV_EXPRESSION_PRODUCT, factors, count).expression;
}

static const tv_expression *multiply_monomials(tv_dims *dims, const tv_expression *a,
                                               const tv_expression *b) {
  tv_dim factors[2 * TV_MAX_OPERANDS];
  int count = tv_monomial_factors(a, factors);
  count += tv_monomial_factors(b, factors + count);
  for (int index = 1; index < count; index++) {
    for (int place = index; place > 0 && tv_dim_compare(factors[place - 1], factors[place]) > 0; place--) {
      tv_dim larger = factors[place - 1];
      factors[place - 1] = factors[place];
      factors[place] = larger;
    }
  }
  return monomial_of(dims, factors, count);
}

// The unknown expression if `b` does not divide `a`.
static const tv_expression *divide_monomials(tv_dims *dims, const tv_expression *a, const tv_expression *b) {
  tv_dim factors[TV_MAX_OPERANDS];
  tv_dim divisors[TV_MAX_OPERANDS];
  int count = tv_monomial_factors(a, factors);
  int divisor_count = tv_monomial_factors(b, divisors);
  int kept = 0;
  int cancelled = 0;
  for (int index = 0; index < count; index++) {
    if (cancelled < divisor_count && tv_dim_equal(factors[index], divisors[cancelled])) {
      cancelled++;
    } else {
      factors[kept++] = factors[index];
    }
  }
  return cancelled == divisor_count ? monomial_of(dims, factors, kept) : &tv_unknown_expression;
}

void tv_polynomial_add_product(tv_dims *dims, tv_polynomial *sum, const tv_polynomial *a,
                               const tv_polynomial *b) {
  sum->lost |= a->lost || b->lost;
  for (int row = 0; row <= a->count; row++) {
    for (int column = 0; column <= b->count && !sum->lost; column++) {
      tv_dim left = term_at(a, row);
      tv_dim right = term_at(b, column);
      int64_t coefficient = 0;
      sum->lost = !tv_checked_multiply(left.value, right.value, &coefficient);
      if (coefficient != 0) {
        tv_polynomial_add_term(sum, multiply_monomials(dims, left.expression, right.expression), coefficient);
      }
    }
  }
}

// Long division: each step cancels the remainder's leading term, and so gives the quotient a new term.
bool tv_polynomial_divide(tv_dims *dims, const tv_polynomial *dividend, const tv_polynomial *divisor,
                          tv_polynomial *out_quotient) {
  tv_polynomial remainder = *dividend;
  tv_polynomial quotient = {0};
  tv_dim lead = divisor->terms[divisor->count - 1];
  while (remainder.count > 0 && !remainder.lost && !quotient.lost) {
    tv_dim top = remainder.terms[remainder.count - 1];
    if (top.value == INT64_MIN || top.value % lead.value != 0) {
      return false;
    }
    const tv_expression *monomial = divide_monomials(dims, top.expression, lead.expression);
    tv_polynomial step = {0};
    tv_polynomial_add_term(&step, monomial, -(top.value / lead.value));
    tv_polynomial_add_product(dims, &remainder, &step, divisor);
    tv_polynomial_add_scaled(&quotient, &step, -1);
  }
  *out_quotient = quotient;
  return !remainder.lost && !quotient.lost && remainder.constant == 0;
}
