// tensor/activation.h on vectors.
#pragma once

#include "cpu/simd/vec_math.h"
#include "tensor/activation.h"

TV_INLINE tv_vec tv_vec_hard_sigmoid(tv_vec x, float alpha, float beta) {
  tv_vec line = tv_vec_fma(x, tv_vec_broadcast(alpha), tv_vec_broadcast(beta));
  return tv_vec_clamp(line, tv_vec_zero(), tv_vec_broadcast(1.0F));
}

TV_INLINE tv_vec tv_vec_gelu_erf(tv_vec x) {
  const float root_half = 0.707106781F;
  tv_vec half = tv_vec_mul(x, tv_vec_broadcast(0.5F));
  return tv_vec_fma(half, tv_vec_erf(tv_vec_mul(x, tv_vec_broadcast(root_half))), half);
}

enum { TV_VEC_GATES = TV_VEC_REGISTERS / 8 };

// A statement for each of `count` vectors, whose result is pinned so that the compiler keeps this order.
#define TV_VEC_EACH(target, value)    \
  TV_UNROLL                           \
  for (int i = 0; i < count; i++) {   \
    (target)[i] = tv_vec_keep(value); \
  }

// x[i] *= sigmoid(rate * u[i]), for up to TV_VEC_GATES vectors. They go step by step together, since one
// alone would wait on its own latency. The argument is a rounded product anyway, so it is scaled straight to
// a power of two, which takes half the multiplies of tv_vec_exp. Relative error below 4e-7 + 1.2e-7 |rate *
// u|.
TV_INLINE void tv_vec_gates(tv_vec *x, const tv_vec *u, float rate, int count) {
  static const float two_to_the[] = {1.326467765e-03F, 9.671551748e-03F, 5.550734215e-02F,
                                     2.402224149e-01F, 6.931469771e-01F, 1.0F};
  const tv_vec rounder = tv_vec_broadcast(0x1.8p23F + 127);
  tv_vec rest[TV_VEC_GATES];
  tv_vec biased[TV_VEC_GATES];
  tv_vec sum[TV_VEC_GATES];
  TV_VEC_EACH(rest, tv_vec_mul(u[i], tv_vec_broadcast(rate * -1.442695041F)))
  TV_VEC_EACH(rest, tv_vec_clamp(rest[i], tv_vec_broadcast(-127.0F), tv_vec_broadcast(128.0F)))
  TV_VEC_EACH(biased, tv_vec_add(rest[i], rounder))
  TV_VEC_EACH(rest, tv_vec_sub(rest[i], tv_vec_sub(biased[i], rounder)))
  TV_VEC_EACH(sum, tv_vec_fma(rest[i], tv_vec_broadcast(two_to_the[0]), tv_vec_broadcast(two_to_the[1])))
  TV_UNROLL
  for (int term = 2; term < 6; term++) {
    TV_VEC_EACH(sum, tv_vec_fma(sum[i], rest[i], tv_vec_broadcast(two_to_the[term])))
  }
  TV_VEC_EACH(sum, tv_vec_fma(sum[i], tv_vec_shift_to_exponent(biased[i]), tv_vec_broadcast(1.0F)))
  TV_VEC_EACH(x, tv_vec_div(x[i], sum[i]))
}

TV_INLINE tv_vec tv_vec_gate(tv_vec x, tv_vec u, float rate) {
  tv_vec_gates(&x, &u, rate, 1);
  return x;
}

// (1 + tanh(u)) / 2 is sigmoid(2u), which keeps its relative accuracy for negative x.
TV_INLINE tv_vec tv_vec_gelu_tanh(tv_vec x) {
  const float linear = 1.595769122F;  // 2 sqrt(2 / pi)
  tv_vec factor =
      tv_vec_fma(tv_vec_mul(x, x), tv_vec_broadcast(linear * 0.044715F), tv_vec_broadcast(linear));
  return tv_vec_gate(x, tv_vec_mul(x, factor), 1.0F);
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
      return tv_vec_gate(x, x, alpha);
    case TV_ACTIVATION_TANH:
      return tv_vec_tanh(x);
    case TV_ACTIVATION_GELU_ERF:
      return tv_vec_gelu_erf(x);
    case TV_ACTIVATION_GELU_TANH:
      return tv_vec_gelu_tanh(x);
    default:
      return x;
  }
}
