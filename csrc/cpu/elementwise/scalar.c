#include "cpu/elementwise/scalar.h"

#include "cpu/simd/compiler.h"

static double floored_remainder(double x, double y) {
  const double remainder = fmod(x, y);
  if (remainder == 0) {
    return copysign(0, y);
  }
  return (remainder < 0) != (y < 0) ? remainder + y : remainder;
}

static float float_power(float x, float y) {
  if (!tv_exponent_is_simple(y)) {
    return powf(x, y);
  }
  float power = 1;
  if (fabsf(y) == 0.5F) {
    power = x == -INFINITY ? INFINITY : fabsf(sqrtf(x));
  }
  for (int factors = (int)fabsf(y); factors > 0; factors--) {
    power *= x;
  }
  return y < 0 ? 1 / power : power;
}

static double softplus(double x) {
  return (x > 0 ? x : 0) + log1p(exp(-fabs(x)));
}

static double shrink(double x, double threshold, double bias) {
  if (x < -threshold) {
    return x + bias;
  }
  return x > threshold ? x - bias : 0;
}

TV_INLINE double least(double x, double y) {
  return x < y || isnan(x) ? x : y;
}

TV_INLINE double greatest(double x, double y) {
  return x > y || isnan(x) ? x : y;
}

static double (*const library[TV_FUNCTION_COUNT])(double) = {
    [TV_FUNCTION_SQRT] = sqrt,       [TV_FUNCTION_EXP] = exp,     [TV_FUNCTION_EXPM1] = expm1,
    [TV_FUNCTION_LOG] = log,         [TV_FUNCTION_LOG1P] = log1p, [TV_FUNCTION_ERF] = erf,
    [TV_FUNCTION_SIN] = sin,         [TV_FUNCTION_COS] = cos,     [TV_FUNCTION_TAN] = tan,
    [TV_FUNCTION_ASIN] = asin,       [TV_FUNCTION_ACOS] = acos,   [TV_FUNCTION_ATAN] = atan,
    [TV_FUNCTION_SINH] = sinh,       [TV_FUNCTION_COSH] = cosh,   [TV_FUNCTION_ASINH] = asinh,
    [TV_FUNCTION_ACOSH] = acosh,     [TV_FUNCTION_ATANH] = atanh, [TV_FUNCTION_FLOOR] = floor,
    [TV_FUNCTION_CEIL] = ceil,       [TV_FUNCTION_ABS] = fabs,    [TV_FUNCTION_SOFTPLUS] = softplus,
    [TV_FUNCTION_ROUND] = nearbyint,
};

TV_INLINE double real_function(tv_function function, const tv_term *term, double x, double y, double z) {
  const double alpha = term->alpha;
  const double beta = term->beta;
  switch (function) {
    case TV_FUNCTION_ACTIVATION:
      if (term->activation == TV_ACTIVATION_RELU) {
        return x < 0 ? 0 : x;
      }
      return tv_activation_apply((tv_activation){term->activation, term->alpha, term->beta}, x);
    case TV_FUNCTION_NEG:
      return -x;
    case TV_FUNCTION_SIGN:
      return fabs(x) > 0 ? copysign(1, x) : fabs(x);
    case TV_FUNCTION_RECIPROCAL:
      return 1 / x;
    case TV_FUNCTION_THRESHOLDED_RELU:
      return x > alpha ? x : 0;
    case TV_FUNCTION_SELU:
      return beta * (x > 0 ? x : alpha * expm1(x));
    case TV_FUNCTION_CELU:
      return x > 0 ? x : alpha * expm1(x / alpha);
    case TV_FUNCTION_SOFTSIGN:
      return x / (1 + fabs(x));
    case TV_FUNCTION_MISH:
      return x * tanh(softplus(x));
    case TV_FUNCTION_SHRINK:
      return shrink(x, alpha, beta);
    case TV_FUNCTION_IS_NAN:
      return isnan(x) != 0;
    case TV_FUNCTION_IS_INF:
      return (x == -INFINITY) * alpha + (x == INFINITY) * beta;
    case TV_FUNCTION_ADD:
      return x + y;
    case TV_FUNCTION_SUB:
      return x - y;
    case TV_FUNCTION_MUL:
      return x * y;
    case TV_FUNCTION_DIV:
      return x / y;
    case TV_FUNCTION_POW:
      return y == 2 ? x * x : pow(x, y);
    case TV_FUNCTION_MOD:
      return floored_remainder(x, y);
    case TV_FUNCTION_FMOD:
      return fmod(x, y);
    case TV_FUNCTION_MIN:
      return least(x, y);
    case TV_FUNCTION_MAX:
      return greatest(x, y);
    case TV_FUNCTION_PRELU:
      return x < 0 ? x * y : x;
    case TV_FUNCTION_EQUAL:
      return x == y;
    case TV_FUNCTION_LESS:
      return x < y;
    case TV_FUNCTION_LESS_OR_EQUAL:
      return x <= y;
    case TV_FUNCTION_CLIP:
      return least(greatest(x, y), z);
    case TV_FUNCTION_WHERE:
      return x != 0 ? y : z;
    default:
      return library[function] ? library[function](x) : x;
  }
}

// Integers are computed as unsigned, so that they wrap. `sign` is the sign bit, or 0 for uint64.
#define SIGN_BIT ((uint64_t)1 << 63)
#define WORD_BITS 64

TV_INLINE bool is_less(uint64_t x, uint64_t y, uint64_t sign) {
  return (x ^ sign) < (y ^ sign);
}

TV_INLINE uint64_t magnitude_of(uint64_t x, uint64_t sign) {
  return x & sign ? -x : x;
}

TV_INLINE uint64_t quotient_of(uint64_t x, uint64_t y, uint64_t sign) {
  const uint64_t magnitude = y != 0 ? magnitude_of(x, sign) / magnitude_of(y, sign) : 0;
  return (x ^ y) & sign ? -magnitude : magnitude;
}

static uint64_t remainder_of(uint64_t x, uint64_t y, uint64_t sign, bool floored) {
  const uint64_t remainder = y != 0 ? x - quotient_of(x, y, sign) * y : 0;
  return floored && remainder != 0 && ((remainder ^ y) & sign) ? remainder + y : remainder;
}

// A negative power is truncated, which leaves something only of 1 and -1.
static uint64_t power_of(uint64_t base, uint64_t exponent, uint64_t sign) {
  if ((exponent & sign) && magnitude_of(base, sign) != 1) {
    return 0;
  }
  uint64_t power = 1;
  for (; exponent != 0; exponent >>= 1) {
    power *= exponent & 1 ? base : 1;
    base *= base;
  }
  return power;
}

TV_INLINE uint64_t shifted_right(uint64_t x, uint64_t places, uint64_t sign) {
  const uint64_t fill = x & sign ? UINT64_MAX : 0;
  return places < WORD_BITS ? ((x ^ fill) >> places) ^ fill : fill;
}

TV_INLINE uint64_t integer_function(tv_function function, uint64_t sign, uint64_t x, uint64_t y, uint64_t z) {
  switch (function) {
    case TV_FUNCTION_ACTIVATION:  // Only Relu takes integers.
      return x & sign ? 0 : x;
    case TV_FUNCTION_NEG:
      return -x;
    case TV_FUNCTION_ABS:
      return magnitude_of(x, sign);
    case TV_FUNCTION_SIGN:
      return x & sign ? UINT64_MAX : x != 0;
    case TV_FUNCTION_BITWISE_NOT:
      return ~x;
    case TV_FUNCTION_ADD:
      return x + y;
    case TV_FUNCTION_SUB:
      return x - y;
    case TV_FUNCTION_MUL:
      return x * y;
    case TV_FUNCTION_DIV:
      return quotient_of(x, y, sign);
    case TV_FUNCTION_POW:
      return power_of(x, y, sign);
    case TV_FUNCTION_MOD:
    case TV_FUNCTION_FMOD:
      return remainder_of(x, y, sign, function == TV_FUNCTION_MOD);
    case TV_FUNCTION_MIN:
      return is_less(x, y, sign) ? x : y;
    case TV_FUNCTION_MAX:
      return is_less(x, y, sign) ? y : x;
    case TV_FUNCTION_PRELU:
      return x & sign ? x * y : x;
    case TV_FUNCTION_EQUAL:
      return x == y;
    case TV_FUNCTION_LESS:
      return is_less(x, y, sign);
    case TV_FUNCTION_LESS_OR_EQUAL:
      return !is_less(y, x, sign);
    case TV_FUNCTION_BITWISE_AND:
      return x & y;
    case TV_FUNCTION_BITWISE_OR:
      return x | y;
    case TV_FUNCTION_BITWISE_XOR:
      return x ^ y;
    case TV_FUNCTION_SHIFT_LEFT:
      return y < WORD_BITS ? x << y : 0;
    case TV_FUNCTION_SHIFT_RIGHT:
      return shifted_right(x, y, sign);
    case TV_FUNCTION_CLIP:
      x = is_less(x, y, sign) ? y : x;
      return is_less(x, z, sign) ? x : z;
    case TV_FUNCTION_WHERE:
      return x != 0 ? y : z;
    default:
      return x;
  }
}

#define AT(type, operand, index) (((const type *)(operand).data)[(index) & (operand).mask])

TV_INLINE void apply_function(tv_function function, tv_dtype dtype, tv_term term, const tv_operand *operands,
                              void *result, int64_t begin, int64_t end) {
  const tv_operand x = operands[0];
  const tv_operand y = operands[1];
  const tv_operand z = operands[2];
  if (dtype == TV_FLOAT64) {
    for (int64_t i = begin; i < end; i++) {
      ((double *)result)[i] =
          real_function(function, &term, AT(double, x, i), AT(double, y, i), AT(double, z, i));
    }
    return;
  }
  const uint64_t sign = dtype == TV_INT64 ? SIGN_BIT : 0;
  for (int64_t i = begin; i < end; i++) {
    ((uint64_t *)result)[i] =
        integer_function(function, sign, AT(uint64_t, x, i), AT(uint64_t, y, i), AT(uint64_t, z, i));
  }
}

void tv_scalar_apply(tv_dtype dtype, const tv_term *term, const tv_operand *operands, void *result,
                     int64_t begin, int64_t end) {
  if (dtype == TV_FLOAT32) {
    for (int64_t i = begin; i < end; i++) {
      const float x = AT(float, operands[0], i);
      const float y = AT(float, operands[1], i);
      ((float *)result)[i] =
          term->function == TV_FUNCTION_POW
              ? float_power(x, y)
              : (float)real_function(term->function, term, x, y, AT(float, operands[2], i));
    }
    return;
  }
  // These are cheap enough for the choice among functions to cost more than they do, so each has a loop.
  static const tv_function cheap[] = {TV_FUNCTION_ACTIVATION, TV_FUNCTION_DIV,   TV_FUNCTION_MIN,
                                      TV_FUNCTION_MAX,        TV_FUNCTION_EQUAL, TV_FUNCTION_LESS,
                                      TV_FUNCTION_WHERE};
  TV_UNROLL
  for (size_t index = 0; index < sizeof cheap / sizeof cheap[0]; index++) {
    if (term->function == cheap[index]) {
      apply_function(cheap[index], dtype, *term, operands, result, begin, end);
      return;
    }
  }
  apply_function(term->function, dtype, *term, operands, result, begin, end);
}
