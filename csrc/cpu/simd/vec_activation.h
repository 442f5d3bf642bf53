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

// x * sigmoid(rate * u). The argument is a rounded product anyway, so it is scaled straight to a power of
// two, which takes half the multiplies of tv_vec_exp. Relative error below 4e-7 + 1.2e-7 |rate * u|.
TV_INLINE tv_vec tv_vec_gate(tv_vec x, tv_vec u, float rate) {
  const tv_vec one = tv_vec_broadcast(1.0F);
  const tv_vec rounder = tv_vec_broadcast(0x1.8p23F + 127);
  const tv_vec power = tv_vec_clamp(tv_vec_mul(u, tv_vec_broadcast(rate * -1.442695041F)),
                                    tv_vec_broadcast(-127.0F), tv_vec_broadcast(128.0F));
  const tv_vec biased = tv_vec_add(power, rounder);
  const tv_vec r = tv_vec_sub(power, tv_vec_sub(biased, rounder));
  // 2^r in Estrin's order, because a loop of these waits on latency.
  const tv_vec square = tv_vec_mul(r, r);
  const tv_vec low = tv_vec_fma(r, tv_vec_broadcast(6.931469772e-01F), one);
  const tv_vec middle = tv_vec_fma(r, tv_vec_broadcast(5.550733738e-02F), tv_vec_broadcast(2.402224208e-01F));
  const tv_vec high = tv_vec_fma(r, tv_vec_broadcast(1.326472695e-03F), tv_vec_broadcast(9.671512648e-03F));
  const tv_vec fraction = tv_vec_fma(tv_vec_fma(high, square, middle), square, low);
  return tv_vec_div(x, tv_vec_fma(fraction, tv_vec_shift_to_exponent(biased), one));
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
