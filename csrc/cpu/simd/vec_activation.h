// tensor/activation.h on vectors.
#pragma once

#include "cpu/simd/vec_math.h"
#include "tensor/activation.h"

TV_INLINE tv_vec tv_vec_hard_sigmoid(tv_vec x, float alpha, float beta) {
  tv_vec line = tv_vec_fma(x, tv_vec_broadcast(alpha), tv_vec_broadcast(beta));
  return tv_vec_clamp(line, tv_vec_zero(), tv_vec_broadcast(1.0F));
}

// The costly activations are long chains, so this many vectors go through them step by step together.
enum { TV_VEC_TOGETHER = 4 };

// A statement for each of `count` vectors, whose result is pinned so that the compiler keeps this order.
#define TV_VEC_EACH(target, value)    \
  TV_UNROLL                           \
  for (int i = 0; i < count; i++) {   \
    (target)[i] = tv_vec_keep(value); \
  }

TV_INLINE void tv_vec_polynomials(tv_vec *sum, const tv_vec *x, const float *coefficients, int terms,
                                  int count) {
  TV_VEC_EACH(sum, tv_vec_fma(x[i], tv_vec_broadcast(coefficients[0]), tv_vec_broadcast(coefficients[1])))
  TV_UNROLL
  for (int term = 2; term < terms; term++) {
    TV_VEC_EACH(sum, tv_vec_fma(sum[i], x[i], tv_vec_broadcast(coefficients[term])))
  }
}

// x[i] = 1 + 2^x[i]
TV_INLINE void tv_vec_one_plus_powers(tv_vec *x, int count) {
  const tv_vec one = tv_vec_broadcast(1.0F);
  tv_vec sum[TV_VEC_TOGETHER];
#ifdef TV_VEC_EXTRAS
  static const float two_to_the[] = {1.867145896e-03F, 9.016996790e-03F, 5.579993712e-02F,
                                     2.401644435e-01F, 6.931513124e-01F, 1.0F};
  tv_vec rest[TV_VEC_TOGETHER];
  TV_VEC_EACH(rest, tv_vec_fraction(x[i]))
  tv_vec_polynomials(sum, rest, two_to_the, 6, count);
  TV_VEC_EACH(x, tv_vec_add(tv_vec_scale(sum[i], x[i]), one))
#else
  static const float two_to_the[] = {1.326467765e-03F, 9.671551748e-03F, 5.550734215e-02F,
                                     2.402224149e-01F, 6.931469771e-01F, 1.0F};
  const tv_vec rounder = tv_vec_broadcast(0x1.8p23F + 127);
  tv_vec biased[TV_VEC_TOGETHER];
  TV_VEC_EACH(x, tv_vec_clamp(x[i], tv_vec_broadcast(-127.0F), tv_vec_broadcast(128.0F)))
  TV_VEC_EACH(biased, tv_vec_add(x[i], rounder))
  TV_VEC_EACH(x, tv_vec_sub(x[i], tv_vec_sub(biased[i], rounder)))
  tv_vec_polynomials(sum, x, two_to_the, 6, count);
  TV_VEC_EACH(x, tv_vec_fma(sum[i], tv_vec_shift_to_exponent(biased[i]), one))
#endif
}

// x[i] *= sigmoid(rate * u[i]), for up to TV_VEC_TOGETHER vectors. The argument is a rounded product anyway,
// so it is scaled straight to a power of two, which takes half the multiplies of tv_vec_exp.
// Relative error below 4e-7 + 1.2e-7 |rate * u|.
TV_INLINE void tv_vec_gates(tv_vec *x, const tv_vec *u, float rate, int count) {
  tv_vec divisor[TV_VEC_TOGETHER];
  TV_VEC_EACH(divisor, tv_vec_mul(u[i], tv_vec_broadcast(rate * -1.442695041F)))
  tv_vec_one_plus_powers(divisor, count);
  TV_VEC_EACH(x, tv_vec_div(x[i], divisor[i]))
}

// The normal distribution's tail beyond each size.
TV_INLINE void tv_vec_normal_tails(tv_vec *tail, const tv_vec *size, int count) {
#ifdef TV_VEC_EXTRAS
  // A polynomial for the neighbourhood of each multiple of 3/8. The last is zero.
  static const float fits[][TV_VEC_WIDTH] = {
      {-9.15761545e-05F, -3.25805091e-04F, -4.50454151e-04F, -3.39276277e-04F, -1.20737540e-04F,
       5.33463605e-05F, 1.20332146e-04F, 1.06763392e-04F, 6.58448346e-05F, 3.14945764e-05F, 1.21905837e-05F,
       3.90160362e-06F, 1.04565346e-06F, 2.36595776e-07F, 4.54513739e-08F, 0},
      {3.54620193e-03F, 2.79308882e-03F, 1.15824969e-03F, -4.82475345e-04F, -1.40936999e-03F,
       -1.51324793e-03F, -1.13218951e-03F, -6.60995770e-04F, -3.14174724e-04F, -1.24144785e-04F,
       -4.12755352e-05F, -1.16350898e-05F, -2.79510788e-06F, -5.74345326e-07F, -1.01221327e-07F, 0},
      {-7.09976305e-06F, 9.80451688e-03F, 1.58799986e-02F, 1.67596462e-02F, 1.36601223e-02F, 9.06863888e-03F,
       5.02140887e-03F, 2.34853554e-03F, 9.34832425e-04F, 3.18234934e-04F, 9.29566148e-05F, 2.33537910e-05F,
       5.05516554e-06F, 9.44032669e-07F, 1.52249511e-07F, 0},
      {-1.49602912e-01F, -1.39444688e-01F, -1.12926556e-01F, -7.94545014e-02F, -4.85699444e-02F,
       -2.57953294e-02F, -1.19024382e-02F, -4.77142939e-03F, -1.66178328e-03F, -5.02815274e-04F,
       -1.32173637e-04F, -3.01840034e-05F, -5.98820891e-06F, -1.03204053e-06F, -1.54513684e-07F, 0},
      {5.00000000e-01F, 3.53830237e-01F, 2.26627356e-01F, 1.30294519e-01F, 6.68072004e-02F, 3.03963599e-02F,
       1.22244713e-02F, 4.33244795e-03F, 1.34989818e-03F, 3.69078716e-04F, 8.84174651e-05F, 1.85368224e-05F,
       3.39770357e-06F, 5.44051055e-07F, 7.60516803e-08F, 0}};
  tv_vec rest[TV_VEC_TOGETHER];
  tv_vec piece[TV_VEC_TOGETHER];
  TV_VEC_EACH(rest,
              tv_vec_min(tv_vec_broadcast(TV_VEC_WIDTH - 1), tv_vec_mul(size[i], tv_vec_broadcast(8.0F / 3))))
  TV_VEC_EACH(piece, tv_vec_add(rest[i], tv_vec_broadcast(0x1p23F)))
  TV_VEC_EACH(rest, tv_vec_remainder(rest[i]))
  TV_VEC_EACH(tail, tv_vec_look_up(tv_vec_load(fits[0]), piece[i]))
  TV_UNROLL
  for (int term = 1; term < 5; term++) {
    TV_VEC_EACH(tail, tv_vec_fma(tail[i], rest[i], tv_vec_look_up(tv_vec_load(fits[term]), piece[i])))
  }
#else
  // The inverse eighth power of a polynomial, which needs no clamp.
  static const float fit[] = {2.871281140e-06F, -1.416482792e-05F, 8.594756218e-05F,
                              1.736530539e-04F, 9.968195809e-04F,  9.423278272e-03F,
                              4.882309958e-02F, 1.087615415e-01F,  1.090507746e+00F};
  tv_vec_polynomials(tail, size, fit, 9, count);
  TV_UNROLL
  for (int squaring = 0; squaring < 3; squaring++) {
    TV_VEC_EACH(tail, tv_vec_mul(tail[i], tail[i]))
  }
  TV_VEC_EACH(tail, tv_vec_div(tv_vec_broadcast(1.0F), tail[i]))
#endif
}

// Error below 5e-7 |x|, and relative error below 2e-4 from -4 up.
TV_INLINE void tv_vec_gelus_erf(tv_vec *x, int count) {
  const tv_vec one = tv_vec_broadcast(1.0F);
  tv_vec size[TV_VEC_TOGETHER];
  tv_vec tail[TV_VEC_TOGETHER];
  TV_VEC_EACH(size, tv_vec_abs(x[i]))
  tv_vec_normal_tails(tail, size, count);
  TV_VEC_EACH(
      x, tv_vec_mul(x[i], tv_vec_select(tv_vec_less(x[i], tv_vec_zero()), tail[i], tv_vec_sub(one, tail[i]))))
}

// (1 + tanh(u)) / 2 is sigmoid(2u), which keeps its relative accuracy for negative x.
TV_INLINE void tv_vec_gelus_tanh(tv_vec *x, int count) {
  const float linear = 1.595769122F;  // 2 sqrt(2 / pi)
  tv_vec u[TV_VEC_TOGETHER];
  TV_VEC_EACH(
      u, tv_vec_fma(tv_vec_mul(x[i], x[i]), tv_vec_broadcast(linear * 0.044715F), tv_vec_broadcast(linear)))
  TV_VEC_EACH(u, tv_vec_mul(x[i], u[i]))
  tv_vec_gates(x, u, 1.0F, count);
}

// Give it a constant `kind` in a hot loop, so that the choice is made outside. Where the kind is not known,
// store the values and call the table's activation->apply on them while they are in the first-level cache.
TV_INLINE tv_vec tv_vec_activate(tv_vec x, tv_activation_kind kind, float alpha, float beta) {
  switch (kind) {
    case TV_ACTIVATION_RELU:
      return tv_vec_max(tv_vec_zero(), x);
    case TV_ACTIVATION_CLIP:
      return tv_vec_clamp(x, tv_vec_broadcast(alpha), tv_vec_broadcast(beta));
    case TV_ACTIVATION_LEAKY_RELU:
      return tv_vec_select(tv_vec_less(x, tv_vec_zero()), tv_vec_mul(x, tv_vec_broadcast(alpha)), x);
    case TV_ACTIVATION_SIGMOID:
      return tv_vec_sigmoid(x);
    case TV_ACTIVATION_HARD_SIGMOID:
      return tv_vec_hard_sigmoid(x, alpha, beta);
    case TV_ACTIVATION_HARD_SWISH:
      return tv_vec_mul(x, tv_vec_hard_sigmoid(x, alpha, beta));
    case TV_ACTIVATION_SWISH:
      tv_vec_gates(&x, &x, alpha, 1);
      return x;
    case TV_ACTIVATION_TANH:
      return tv_vec_tanh(x);
    case TV_ACTIVATION_GELU_ERF:
      tv_vec_gelus_erf(&x, 1);
      return x;
    case TV_ACTIVATION_GELU_TANH:
      tv_vec_gelus_tanh(&x, 1);
      return x;
    default:
      return x;
  }
}

// The same on TV_VEC_TOGETHER vectors.
TV_INLINE void tv_vec_activate_together(tv_vec *x, tv_activation_kind kind, float alpha, float beta) {
  if (kind == TV_ACTIVATION_SWISH) {
    tv_vec_gates(x, x, alpha, TV_VEC_TOGETHER);
  } else if (kind == TV_ACTIVATION_GELU_ERF) {
    tv_vec_gelus_erf(x, TV_VEC_TOGETHER);
  } else if (kind == TV_ACTIVATION_GELU_TANH) {
    tv_vec_gelus_tanh(x, TV_VEC_TOGETHER);
  } else {
    TV_UNROLL
    for (int i = 0; i < TV_VEC_TOGETHER; i++) {
      x[i] = tv_vec_activate(x[i], kind, alpha, beta);
    }
  }
}
