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

// (1 + tanh(u)) / 2 is sigmoid(2u), which keeps its relative accuracy for negative x.
TV_INLINE tv_vec tv_vec_gelu_tanh(tv_vec x) {
  const float linear = 1.595769122F;  // 2 sqrt(2 / pi)
  tv_vec factor =
      tv_vec_fma(tv_vec_mul(x, x), tv_vec_broadcast(linear * 0.044715F), tv_vec_broadcast(linear));
  return tv_vec_times_sigmoid(x, tv_vec_mul(x, factor));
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
      return tv_vec_times_sigmoid(x, tv_vec_mul(x, tv_vec_broadcast(alpha)));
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
