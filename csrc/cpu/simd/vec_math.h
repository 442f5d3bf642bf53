// Transcendental functions on vectors. A NaN gives a NaN, and an infinity gives the limit.
//
// The coefficients are minimax fits of the relative error. The bounds stated here hold on every instruction
// set, and tests/c/cpu/test_vec.c checks them.
#pragma once

#include "cpu/simd/vec.h"

// Horner's rule, highest power first.
TV_INLINE tv_vec tv_vec_polynomial(tv_vec x, const float *coefficients, int count) {
  tv_vec sum = tv_vec_broadcast(coefficients[0]);
  TV_UNROLL
  for (int i = 1; i < count; i++) {
    sum = tv_vec_fma(sum, x, tv_vec_broadcast(coefficients[i]));
  }
  return sum;
}

// exp(x) 2^boost, for x within the range of the caller's clamp.
TV_INLINE tv_vec tv_vec_boosted_exp(tv_vec x, float boost) {
  // exp(x) = 2^(n - 1) * 2 exp(r), where n = round(x / ln 2). One factor of two sits in the polynomial so
  // that n = 128 still has a float for its power, and n = -126 gives zero.
  static const float twice_exp[] = {1.658056750e-02F, 8.379619744e-02F, 3.333527522e-01F,
                                    9.999829658e-01F, 1.999999413e+00F, 2.0F};
  // Adding this rounds to a whole number, and leaves the biased exponent of 2^(n - 1) in the low bits.
  const tv_vec rounder = tv_vec_broadcast(0x1.8p23F + 126 + boost);
  tv_vec biased = tv_vec_fma(x, tv_vec_broadcast(1.442695041F), rounder);
  tv_vec n = tv_vec_sub(biased, rounder);
  // ln 2 comes in two parts; the first is short enough for its product with n to be exact.
  tv_vec r = tv_vec_fma(n, tv_vec_broadcast(-0x1.62e4p-1F), x);
  r = tv_vec_fma(n, tv_vec_broadcast(-0x1.7f7d1cp-20F), r);
  return tv_vec_mul(tv_vec_polynomial(r, twice_exp, 6), tv_vec_shift_to_exponent(biased));
}

// Relative error below 3e-7; exp(0) is exactly 1. A result below 1.7e-38 becomes zero, so this is for terms
// that are added to 1 or more. There a subnormal number changes nothing, and it is slow to multiply on Intel.
TV_INLINE tv_vec tv_vec_exp_flushed(tv_vec x) {
  return tv_vec_boosted_exp(tv_vec_clamp(x, tv_vec_broadcast(-87.3F), tv_vec_broadcast(89.0F)), 0);
}

// For a function that tends to factor * exp(x) as x falls, with a factor below 128. Gives that where
// tv_vec_exp_flushed is too low and the result is not zero anyway, and `otherwise` in the other lanes. Masked
// scores lie below that range, and so do not take the slow branch.
TV_INLINE tv_vec tv_vec_with_exp_tail(tv_vec x, tv_vec factor, tv_vec otherwise) {
  const tv_vec middle = tv_vec_broadcast(-98.0F);
  const tv_mask in_tail = tv_vec_less(tv_vec_abs(tv_vec_sub(x, middle)), tv_vec_broadcast(11.5F));
  if (TV_LIKELY(!tv_vec_any(in_tail))) {
    return otherwise;
  }
  const tv_vec boosted = tv_vec_mul(factor, tv_vec_boosted_exp(tv_vec_select(in_tail, x, middle), 64));
  return tv_vec_select(in_tail, tv_vec_mul(boosted, tv_vec_broadcast(0x1p-64F)), otherwise);
}

// Relative error below 3e-7, before a subnormal result is rounded.
TV_INLINE tv_vec tv_vec_exp(tv_vec x) {
  return tv_vec_with_exp_tail(x, tv_vec_broadcast(1.0F), tv_vec_exp_flushed(x));
}

// x P(x^2) / Q(x^2), kept within [-1, 1], for a function that has reached 1 at `limit`.
TV_INLINE tv_vec tv_vec_odd_rational(tv_vec x, float limit, const float *p, const float *q, int count) {
  x = tv_vec_clamp(x, tv_vec_broadcast(-limit), tv_vec_broadcast(limit));
  tv_vec square = tv_vec_mul(x, x);
  tv_vec ratio =
      tv_vec_div(tv_vec_mul(x, tv_vec_polynomial(square, p, count)), tv_vec_polynomial(square, q, count));
  return tv_vec_clamp(ratio, tv_vec_broadcast(-1.0F), tv_vec_broadcast(1.0F));
}

// Relative error below 5e-7.
TV_INLINE tv_vec tv_vec_tanh(tv_vec x) {
  static const float p[] = {1.335467834e-08F, 2.060909585e-05F, 3.495589001e-03F, 1.338102639e-01F, 1.0F};
  static const float q[] = {7.776565611e-07F, 3.285636213e-04F, 2.587698557e-02F, 4.671434198e-01F, 1.0F};
  return tv_vec_odd_rational(x, 10.0F, p, q, 5);
}

// Relative error below 5e-7.
TV_INLINE tv_vec tv_vec_erf(tv_vec x) {
  static const float p[] = {2.108256696e-06F, 2.856763551e-04F, 3.674023664e-03F,
                            5.247999438e-02F, 1.878999477e-01F, 1.128379151e+00F};
  static const float q[] = {3.873175701e-05F, 1.145522443e-03F, 1.478508048e-02F,
                            1.131298811e-01F, 4.998548672e-01F, 1.0F};
  return tv_vec_odd_rational(x, 4.2F, p, q, 6);
}

// Relative error below 4e-7, before a subnormal result is rounded.
TV_INLINE tv_vec tv_vec_sigmoid(tv_vec x) {
  const tv_vec one = tv_vec_broadcast(1.0F);
  return tv_vec_with_exp_tail(x, one, tv_vec_div(one, tv_vec_add(one, tv_vec_exp_flushed(tv_vec_neg(x)))));
}
