// Below the sign, a code counts up through the subnormals and the binades. Types differ in where they split
// that count, and in what they do with the codes past the largest value and with negative zero.
#include "tensor/minifloat.h"

#include <math.h>

#include "tensor/half.h"

enum { FLOAT_MANTISSA_BITS = 23, FLOAT_BIAS = 127, SIGN_OF_BYTE = 0x80 };

typedef struct layout {
  unsigned sign;  // The bit.
  int mantissa_bits;
  int bias;
  unsigned largest;
  unsigned overflow;
  unsigned nan;  // SIGN_OF_BYTE if NaN takes the place of negative zero; 0 if the type has none.
} layout;

static const layout layouts[TV_DTYPE_COUNT] = {
    [TV_FLOAT8E4M3FN] = {SIGN_OF_BYTE, 3, 7, 0x7E, 0x7F, 0x7F},
    [TV_FLOAT8E4M3FNUZ] = {SIGN_OF_BYTE, 3, 8, 0x7F, SIGN_OF_BYTE, SIGN_OF_BYTE},
    [TV_FLOAT8E5M2] = {SIGN_OF_BYTE, 2, 15, 0x7B, 0x7C, 0x7E},
    [TV_FLOAT8E5M2FNUZ] = {SIGN_OF_BYTE, 2, 16, 0x7F, SIGN_OF_BYTE, SIGN_OF_BYTE},
    [TV_FLOAT6E2M3] = {0x20, 3, 1, 0x1F, 0x1F, 0},
    [TV_FLOAT6E3M2] = {0x20, 2, 3, 0x1F, 0x1F, 0},
    [TV_FLOAT4E2M1] = {0x08, 1, 1, 0x07, 0x07, 0},
    [TV_FLOAT8E8M0] = {0, 0, FLOAT_BIAS, 0xFE, 0xFF, 0xFF},
};

static float power_of_two(int exponent) {
  return tv_float_from_bits((uint32_t)(exponent + FLOAT_BIAS) << FLOAT_MANTISSA_BITS);
}

// float8_e8m0fnu is a bare exponent, with no sign, zero or subnormals.
static float decode_exponent(uint8_t bits) {
  if (bits == layouts[TV_FLOAT8E8M0].nan) {
    return NAN;
  }
  return bits > 0 ? power_of_two(bits - FLOAT_BIAS) : 0x1p-127F;
}

static uint8_t encode_exponent(float x) {
  if (!(x > 0)) {
    return (uint8_t)layouts[TV_FLOAT8E8M0].nan;
  }
  if (x < 0x1.8p-127F) {
    return 0;
  }
  // With no mantissa to make even, a tie goes up. Infinity lands on NaN.
  return (uint8_t)((tv_float_to_bits(x) + (1U << (FLOAT_MANTISSA_BITS - 1))) >> FLOAT_MANTISSA_BITS);
}

float tv_minifloat_decode(tv_dtype dtype, uint8_t bits) {
  if (dtype == TV_FLOAT8E8M0) {
    return decode_exponent(bits);
  }
  const layout *type = &layouts[dtype];
  if (type->nan == SIGN_OF_BYTE && bits == SIGN_OF_BYTE) {
    return NAN;
  }
  unsigned code = bits & (type->sign - 1);
  float magnitude = code == type->overflow && code != type->nan ? INFINITY : NAN;
  if (code <= type->largest) {
    // The subnormals and the first binade have the same spacing.
    unsigned exponent = code >> type->mantissa_bits;
    unsigned doublings = exponent > 0 ? exponent - 1 : 0;
    unsigned steps = code - (doublings << type->mantissa_bits);
    magnitude = (float)steps * power_of_two((int)doublings + 1 - type->bias - type->mantissa_bits);
  }
  return bits & type->sign ? -magnitude : magnitude;
}

static unsigned round_magnitude(const layout *type, float magnitude) {
  int least_exponent = 1 - type->bias;
  if (magnitude < power_of_two(least_exponent)) {
    // The floats just above this are spaced as the type's subnormals are, so the sum does the rounding.
    float shifter = power_of_two(least_exponent - type->mantissa_bits + FLOAT_MANTISSA_BITS);
    return tv_float_to_bits(magnitude + shifter) - tv_float_to_bits(shifter);
  }
  int dropped = FLOAT_MANTISSA_BITS - type->mantissa_bits;
  uint32_t bits = tv_float_to_bits(magnitude) - ((uint32_t)(FLOAT_BIAS - type->bias) << FLOAT_MANTISSA_BITS);
  return (bits + (1U << (dropped - 1)) - 1 + ((bits >> dropped) & 1)) >> dropped;
}

uint8_t tv_minifloat_encode(tv_dtype dtype, float x) {
  if (dtype == TV_FLOAT8E8M0) {
    return encode_exponent(x);
  }
  const layout *type = &layouts[dtype];
  unsigned sign = signbit(x) ? type->sign : 0;
  if (isnan(x)) {
    // As in ml_dtypes, a type without NaN gets the zero of the other sign.
    return (uint8_t)(type->nan != 0 ? type->nan | sign : sign ^ type->sign);
  }
  unsigned code = round_magnitude(type, fabsf(x));
  if (code == 0 && type->nan == SIGN_OF_BYTE) {
    return 0;
  }
  return (uint8_t)(sign | (code > type->largest ? type->overflow : code));
}

float tv_minifloat_largest(tv_dtype dtype) {
  return tv_minifloat_decode(dtype, (uint8_t)layouts[dtype].largest);
}
