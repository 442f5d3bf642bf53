// tensor/formula.h on vectors. tests/cpu/elementwise/test_elementwise_accuracy.py checks the bounds stated
// here.
#pragma once

#include <float.h>
#include <string.h>

#include "cpu/simd/vec_math.h"
#include "tensor/formula.h"

TV_INLINE tv_vec tv_vec_truth(tv_mask mask) {
  return tv_vec_select(mask, tv_vec_broadcast(1.0F), tv_vec_zero());
}

TV_INLINE tv_vec tv_vec_falsity(tv_mask mask) {
  return tv_vec_select(mask, tv_vec_zero(), tv_vec_broadcast(1.0F));
}

// pow(x, 0.5), which differs from the root at -0 and at -infinity.
TV_INLINE tv_vec tv_vec_half_power(tv_vec x) {
  const tv_mask lowest = tv_vec_equal(x, tv_vec_broadcast(-INFINITY));
  return tv_vec_abs(tv_vec_select(lowest, x, tv_vec_sqrt(x)));
}

// Relative error below 6e-7. Near zero, where exp(x) - 1 would cancel, it is Taylor's series.
TV_INLINE tv_vec tv_vec_expm1(tv_vec x) {
  static const float series[] = {1.0F / 40320, 1.0F / 5040, 1.0F / 720, 1.0F / 120,
                                 1.0F / 24,    1.0F / 6,    1.0F / 2,   1.0F};
  const tv_mask small = tv_vec_less(tv_vec_abs(x), tv_vec_broadcast(0.6F));
  return tv_vec_select(small, tv_vec_mul(x, tv_vec_polynomial(x, series, 8)),
                       tv_vec_sub(tv_vec_exp_flushed(x), tv_vec_broadcast(1.0F)));
}

// log(1 + x) for x in [-0.3, 1], as 2 atanh(x / (2 + x)).
TV_INLINE tv_vec tv_vec_log1p_near_zero(tv_vec x) {
  static const float series[] = {1.0F / 13, 1.0F / 11, 1.0F / 9, 1.0F / 7, 1.0F / 5, 1.0F / 3, 1.0F};
  const tv_vec twice = tv_vec_div(x, tv_vec_fma(x, tv_vec_broadcast(0.5F), tv_vec_broadcast(1.0F)));
  const tv_vec square = tv_vec_mul(tv_vec_mul(twice, twice), tv_vec_broadcast(0.25F));
  return tv_vec_mul(twice, tv_vec_polynomial(square, series, 7));
}

// Writes a positive normal number as m 2^e, with m within a factor of sqrt(2) of 1, and returns m.
TV_INLINE tv_vec tv_vec_split(tv_vec x, tv_vec *out_exponent) {
  typedef int32_t integers __attribute__((vector_size(sizeof(tv_vec))));
  typedef float floats __attribute__((vector_size(sizeof(tv_vec))));
  enum { ROOT_HALF = 0x3F3504F3, ONE_BINADE = 1 << 23 };
  integers bits;
  memcpy(&bits, &x, sizeof x);
  const integers exponent = (bits - ROOT_HALF) >> 23;
  const floats converted = __builtin_convertvector(exponent, floats);
  bits -= exponent * ONE_BINADE;
  memcpy(out_exponent, &converted, sizeof x);
  memcpy(&x, &bits, sizeof x);
  return x;
}

// Relative error below 3e-7.
TV_INLINE tv_vec tv_vec_log(tv_vec x) {
  const tv_vec zero = tv_vec_zero();
  const tv_vec infinity = tv_vec_broadcast(INFINITY);
  const tv_vec magnitude = tv_vec_abs(x);
  const tv_mask subnormal = tv_vec_less(magnitude, tv_vec_broadcast(FLT_MIN));
  tv_vec exponent;
  const tv_vec significand = tv_vec_split(
      tv_vec_select(subnormal, tv_vec_mul(magnitude, tv_vec_broadcast(0x1p24F)), magnitude), &exponent);
  exponent = tv_vec_sub(exponent, tv_vec_select(subnormal, tv_vec_broadcast(24.0F), zero));
  const tv_vec rest = tv_vec_log1p_near_zero(tv_vec_sub(significand, tv_vec_broadcast(1.0F)));
  const tv_vec finite = tv_vec_fma(exponent, tv_vec_broadcast(0.693147181F), rest);
  const tv_vec otherwise = tv_vec_select(tv_vec_equal(x, zero), tv_vec_neg(infinity), tv_vec_broadcast(NAN));
  return tv_vec_select(tv_vec_less(zero, x), tv_vec_select(tv_vec_less(x, infinity), finite, x), otherwise);
}

// Relative error below 4e-7. What rounding 1 + x loses comes back through the logarithm's slope.
TV_INLINE tv_vec tv_vec_log1p(tv_vec x) {
  const tv_vec one = tv_vec_broadcast(1.0F);
  const tv_vec sum = tv_vec_add(one, x);
  const tv_vec lost = tv_vec_div(tv_vec_sub(x, tv_vec_sub(sum, one)), sum);
  const tv_vec result =
      tv_vec_add(tv_vec_log(sum), tv_vec_select(tv_vec_is_number(lost), lost, tv_vec_zero()));
  return tv_vec_select(tv_vec_equal(sum, one), x, result);
}

// sin(x + phase * pi) for a phase of 0 or 1/2, with an absolute error below 2e-7. Beyond the range in which
// multiples of pi's parts are exact, it is the C library's.
TV_INLINE tv_vec tv_vec_wave(tv_vec x, float phase) {
  static const float pi_parts[] = {0x1.92p1F, 0x1.fbp-11F, 0x1.51p-21F, 0x1.0b4612p-33F};
  static const float series[] = {1.0F / 6227020800.0F, -1.0F / 39916800.0F, 1.0F / 362880, -1.0F / 5040,
                                 1.0F / 120,           -1.0F / 6,           1.0F};
  const float limit = 30000;
  const tv_vec turns = tv_vec_round(tv_vec_fma(x, tv_vec_broadcast(0.318309886F), tv_vec_broadcast(phase)));
  const tv_vec multiple = tv_vec_sub(tv_vec_broadcast(phase), turns);
  tv_vec rest = x;
  TV_UNROLL
  for (int part = 0; part < 4; part++) {
    rest = tv_vec_fma(multiple, tv_vec_broadcast(pi_parts[part]), rest);
  }
  const tv_vec half_turns = tv_vec_mul(turns, tv_vec_broadcast(0.5F));
  rest = tv_vec_select(tv_vec_equal(half_turns, tv_vec_floor(half_turns)), rest, tv_vec_neg(rest));
  const tv_vec wave = tv_vec_mul(rest, tv_vec_polynomial(tv_vec_mul(rest, rest), series, 7));
  tv_vec result = tv_vec_clamp(wave, tv_vec_broadcast(-1.0F), tv_vec_broadcast(1.0F));
  if (tv_vec_any(tv_vec_less(tv_vec_broadcast(limit), tv_vec_abs(x)))) {
    float angles[TV_VEC_WIDTH];
    float results[TV_VEC_WIDTH];
    tv_vec_store(angles, x);
    tv_vec_store(results, result);
    for (int lane = 0; lane < TV_VEC_WIDTH; lane++) {
      if (fabsf(angles[lane]) > limit) {
        results[lane] = phase == 0 ? sinf(angles[lane]) : cosf(angles[lane]);
      }
    }
    result = tv_vec_load(results);
  }
  return phase == 0 ? tv_vec_select(tv_vec_equal(x, tv_vec_zero()), x, result) : result;
}

// atan(y / x) for y and x that are not negative, with a relative error below 3e-7. Turning back by no, one or
// two eighths of a circle leaves a tangent of at most tan(pi / 8), where Taylor's series is short.
TV_INLINE tv_vec tv_vec_angle(tv_vec y, tv_vec x) {
  static const float series[] = {1.0F / 17, -1.0F / 15, 1.0F / 13, -1.0F / 11, 1.0F / 9,
                                 -1.0F / 7, 1.0F / 5,   -1.0F / 3, 1.0F};
  const tv_vec slope = tv_vec_broadcast(0.414213562F);
  const tv_mask flat = tv_vec_less(y, tv_vec_mul(x, slope));
  const tv_mask steep = tv_vec_less(x, tv_vec_mul(y, slope));
  const tv_vec rise = tv_vec_select(flat, y, tv_vec_select(steep, tv_vec_neg(x), tv_vec_sub(y, x)));
  const tv_vec run = tv_vec_select(flat, x, tv_vec_select(steep, y, tv_vec_add(y, x)));
  const tv_vec turned = tv_vec_select(steep, tv_vec_broadcast(1.570796327F), tv_vec_broadcast(0.785398163F));
  const tv_vec tangent = tv_vec_div(rise, run);
  return tv_vec_fma(tangent, tv_vec_polynomial(tv_vec_mul(tangent, tangent), series, 9),
                    tv_vec_select(flat, tv_vec_zero(), turned));
}

// Relative error below 6e-7.
TV_INLINE tv_vec tv_vec_softplus(tv_vec x) {
  const tv_vec tail = tv_vec_log1p_near_zero(tv_vec_exp_flushed(tv_vec_neg(tv_vec_abs(x))));
  return tv_vec_with_exp_tail(x, tv_vec_broadcast(1.0F), tv_vec_add(tv_vec_max(tv_vec_zero(), x), tail));
}

// Relative error below 6e-7. With e = exp(x), tanh(log(1 + e)) is n / (n + 2) for n = e (e + 2).
TV_INLINE tv_vec tv_vec_mish(tv_vec x) {
  const tv_vec two = tv_vec_broadcast(2.0F);
  const tv_vec saturated = tv_vec_broadcast(20.0F);
  const tv_vec e = tv_vec_exp_flushed(tv_vec_min(saturated, x));
  const tv_vec n = tv_vec_mul(e, tv_vec_add(e, two));
  return tv_vec_with_exp_tail(x, x, tv_vec_mul(x, tv_vec_div(n, tv_vec_add(n, two))));
}

// The byte that QuantizeLinear stores, from `lowest` on, which a NaN gives too.
TV_INLINE tv_vec tv_vec_quantize(tv_vec x, float scale, float zero_point, float lowest) {
  // A sum of this size is a whole number, and the number is even, so ties go as they should.
  const float rounder = 0x1.8p23F;
  const tv_vec low = tv_vec_broadcast(lowest - zero_point);
  const tv_vec steps = tv_vec_div(x, tv_vec_broadcast(scale));
  const tv_vec saturated = tv_vec_min(tv_vec_select(tv_vec_less(low, steps), steps, low),
                                      tv_vec_broadcast(lowest + UINT8_MAX - zero_point));
  return tv_vec_sub(tv_vec_add(saturated, tv_vec_broadcast(rounder)), tv_vec_broadcast(rounder - zero_point));
}

TV_INLINE tv_vec tv_vec_function_of_one(tv_function function, float first, float second, tv_vec x) {
  const tv_vec zero = tv_vec_zero();
  const tv_vec one = tv_vec_broadcast(1.0F);
  const tv_vec alpha = tv_vec_broadcast(first);
  const tv_vec beta = tv_vec_broadcast(second);
  uint16_t halves[TV_VEC_WIDTH];
  switch (function) {
    case TV_FUNCTION_TO_FLOAT16:
      tv_vec_store_float16(halves, x);
      return tv_vec_load_float16(halves);
    case TV_FUNCTION_TO_BFLOAT16:
      tv_vec_store_bfloat16(halves, x);
      return tv_vec_load_bfloat16(halves);
    case TV_FUNCTION_QUANTIZE_UINT8:
      return tv_vec_quantize(x, first, second, 0);
    case TV_FUNCTION_QUANTIZE_INT8:
      return tv_vec_quantize(x, first, second, INT8_MIN);
    case TV_FUNCTION_DEQUANTIZE:
      return tv_vec_mul(tv_vec_sub(x, beta), alpha);
    case TV_FUNCTION_NEG:
      return tv_vec_neg(x);
    case TV_FUNCTION_ABS:
      return tv_vec_abs(x);
    case TV_FUNCTION_SIGN:
      return tv_vec_select(tv_vec_less(zero, tv_vec_abs(x)), tv_vec_copysign(one, x), tv_vec_abs(x));
    case TV_FUNCTION_RECIPROCAL:
      return tv_vec_div(one, x);
    case TV_FUNCTION_SQRT:
      return tv_vec_sqrt(x);
    case TV_FUNCTION_EXP:
      return tv_vec_exp(x);
    case TV_FUNCTION_EXPM1:
      return tv_vec_expm1(x);
    case TV_FUNCTION_LOG:
      return tv_vec_log(x);
    case TV_FUNCTION_LOG1P:
      return tv_vec_log1p(x);
    case TV_FUNCTION_SIN:
      return tv_vec_wave(x, 0);
    case TV_FUNCTION_COS:
      return tv_vec_wave(x, 0.5F);
    case TV_FUNCTION_ASIN:
      return tv_vec_copysign(
          tv_vec_angle(tv_vec_abs(x), tv_vec_sqrt(tv_vec_mul(tv_vec_sub(one, x), tv_vec_add(one, x)))), x);
    case TV_FUNCTION_ACOS:
      return tv_vec_mul(tv_vec_broadcast(2.0F),
                        tv_vec_angle(tv_vec_sqrt(tv_vec_sub(one, x)), tv_vec_sqrt(tv_vec_add(one, x))));
    case TV_FUNCTION_ATAN:
      return tv_vec_copysign(tv_vec_angle(tv_vec_abs(x), one), x);
    case TV_FUNCTION_ERF:
      return tv_vec_erf(x);
    case TV_FUNCTION_FLOOR:
      return tv_vec_floor(x);
    case TV_FUNCTION_CEIL:
      return tv_vec_ceil(x);
    case TV_FUNCTION_ROUND:
      return tv_vec_round(x);
    case TV_FUNCTION_THRESHOLDED_RELU:
      return tv_vec_select(tv_vec_less(alpha, x), x, zero);
    case TV_FUNCTION_SELU:
      return tv_vec_mul(beta, tv_vec_select(tv_vec_less(zero, x), x, tv_vec_mul(alpha, tv_vec_expm1(x))));
    case TV_FUNCTION_CELU:
      return tv_vec_select(tv_vec_less(zero, x), x, tv_vec_mul(alpha, tv_vec_expm1(tv_vec_div(x, alpha))));
    case TV_FUNCTION_SOFTPLUS:
      return tv_vec_softplus(x);
    case TV_FUNCTION_SOFTSIGN:
      return tv_vec_div(x, tv_vec_add(one, tv_vec_abs(x)));
    case TV_FUNCTION_MISH:
      return tv_vec_mish(x);
    case TV_FUNCTION_SHRINK:
      return tv_vec_select(tv_vec_less(x, tv_vec_neg(alpha)), tv_vec_add(x, beta),
                           tv_vec_select(tv_vec_less(alpha, x), tv_vec_sub(x, beta), zero));
    case TV_FUNCTION_IS_NAN:
      return tv_vec_falsity(tv_vec_is_number(x));
    case TV_FUNCTION_IS_INF:
      return tv_vec_select(tv_vec_equal(tv_vec_abs(x), tv_vec_broadcast(INFINITY)),
                           tv_vec_select(tv_vec_less(x, zero), alpha, beta), zero);
    case TV_FUNCTION_IS_NONZERO:
      return tv_vec_falsity(tv_vec_equal(x, zero));
    case TV_FUNCTION_NOT:
      return tv_vec_truth(tv_vec_equal(x, zero));
    default:
      return x;
  }
}

// Give it a constant `function`.
TV_INLINE tv_vec tv_vec_function(tv_function function, float alpha, float beta, tv_vec x, tv_vec y,
                                 tv_vec z) {
  const tv_vec zero = tv_vec_zero();
  switch (function) {
    case TV_FUNCTION_ADD:
      return tv_vec_add(x, y);
    case TV_FUNCTION_SUB:
      return tv_vec_sub(x, y);
    case TV_FUNCTION_MUL:
      return tv_vec_mul(x, y);
    case TV_FUNCTION_DIV:
      return tv_vec_div(x, y);
    case TV_FUNCTION_MIN:
      return tv_vec_min_nan(x, y);
    case TV_FUNCTION_MAX:
      return tv_vec_max_nan(x, y);
    case TV_FUNCTION_PRELU:
      return tv_vec_select(tv_vec_less(x, zero), tv_vec_mul(x, y), x);
    case TV_FUNCTION_EQUAL:
      return tv_vec_truth(tv_vec_equal(x, y));
    case TV_FUNCTION_NOT_EQUAL:
      return tv_vec_falsity(tv_vec_equal(x, y));
    case TV_FUNCTION_LESS:
      return tv_vec_truth(tv_vec_less(x, y));
    case TV_FUNCTION_LESS_OR_EQUAL:
      return tv_vec_truth(tv_vec_less_equal(x, y));
    case TV_FUNCTION_CLIP:
      return tv_vec_min_nan(z, tv_vec_max_nan(y, x));
    case TV_FUNCTION_WHERE:
      return tv_vec_select(tv_vec_equal(x, zero), z, y);
    default:
      return tv_vec_function_of_one(function, alpha, beta, x);
  }
}
