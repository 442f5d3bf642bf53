// The working form of a dimension during arithmetic; private to this folder. It lives on the stack, so the
// steps of a calculation leave no sums behind in the table.
#pragma once

#include "infershape/expression.h"

// Zero-initialised, it is zero.
typedef struct tv_polynomial {
  int count;
  tv_dim terms[TV_MAX_OPERANDS];  // Monomials in rising order, each with a coefficient other than zero.
  int64_t constant;
  bool lost;  // To an unknown operand, an overflow or too many terms.
} tv_polynomial;

tv_polynomial tv_polynomial_of(tv_dim dim);
tv_dim tv_polynomial_finish(tv_dims *dims, const tv_polynomial *polynomial);

// These add their last two arguments' product to `sum`. A NULL monomial is 1.
void tv_polynomial_add_term(tv_polynomial *sum, const tv_expression *monomial, int64_t coefficient);
void tv_polynomial_add_dim(tv_polynomial *sum, tv_dim dim, int64_t scale);
void tv_polynomial_add_scaled(tv_polynomial *sum, const tv_polynomial *addend, int64_t scale);
void tv_polynomial_add_product(tv_dims *dims, tv_polynomial *sum, const tv_polynomial *a,
                               const tv_polynomial *b);

// Returns false unless the division leaves nothing over. `divisor` is not a constant.
bool tv_polynomial_divide(tv_dims *dims, const tv_polynomial *dividend, const tv_polynomial *divisor,
                          tv_polynomial *out_quotient);
// Writes a monomial's atoms, at most TV_MAX_OPERANDS of them in rising order, and returns their number.
int tv_monomial_factors(const tv_expression *monomial, tv_dim *out_factors);
