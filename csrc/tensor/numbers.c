#include "tensor/numbers.h"

#include "base/checked.h"
#include "base/cpu.h"
#include "tensor/half.h"

#define MAX_MULTIPLE 1024
// For the quotient of two floats that have each been rounded twice.
#define TOLERANCE 0x1p-22

enum { LANES = 16 };  // Loops of a known length become vector instructions.

tv_magnitudes tv_find_magnitudes(const float *numbers, int64_t count) {
  float least[LANES];
  float largest[LANES] = {0};
  float spoilt[LANES] = {0};
  for (int lane = 0; lane < LANES; lane++) {
    least[lane] = INFINITY;
  }
  int64_t index = 0;
  for (; index + LANES <= count; index += LANES) {
    for (int lane = 0; lane < LANES; lane++) {
      const float magnitude = fabsf(numbers[index + lane]);
      const float above_zero = magnitude + (magnitude == 0 ? INFINITY : 0);
      least[lane] = above_zero < least[lane] ? above_zero : least[lane];
      largest[lane] = magnitude > largest[lane] ? magnitude : largest[lane];
      spoilt[lane] += magnitude * 0;
    }
  }
  tv_magnitudes found = tv_magnitudes_of(0);
  for (int lane = 0; lane < LANES; lane++) {
    found =
        tv_join_magnitudes(found, (tv_magnitudes){least[lane], spoilt[lane] == 0 ? largest[lane] : INFINITY});
  }
  for (; index < count; index++) {
    found = tv_join_magnitudes(found, tv_magnitudes_of(numbers[index]));
  }
  return found;
}

static bool is_nearly_whole(double x) {
  return fabs(x - rint(x)) <= x * TOLERANCE;
}

// The least factor that makes a positive number whole, by continued fractions, or one beyond MAX_MULTIPLE.
static double find_denominator(double x) {
  double previous = 0;
  double denominator = 1;
  for (double rest = x; denominator <= MAX_MULTIPLE && !is_nearly_whole(x * denominator);) {
    rest = 1 / (rest - floor(rest));
    const double next = floor(rest) * denominator + previous;
    previous = denominator;
    denominator = next;
  }
  return denominator;
}

static bool are_small_multiples(const float *numbers, int64_t count) {
  double unit = 0;
  double largest = 0;
  for (int64_t index = 0; index < count; index++) {
    const double magnitude = fabsf(numbers[index]);
    if (magnitude == 0) {
      continue;
    }
    unit = unit == 0 ? magnitude : unit / find_denominator(magnitude / unit);
    largest = fmax(largest, magnitude);
    if (!(largest / unit <= MAX_MULTIPLE)) {
      return false;
    }
  }
  return true;
}

bool tv_are_scaled_integers(const float *numbers, int64_t count) {
  int64_t whole = 0;
  while (whole < count && numbers[whole] == truncf(numbers[whole])) {
    whole++;
  }
  return whole == count || are_small_multiples(numbers, count);
}

enum { CHUNK = 512 };

// Positive floats are ordered as their bits are, and those vectorise. These take a whole chunk.
static inline int32_t largest_of_floats(const float *numbers) {
  int32_t largest = 0;
  for (int index = 0; index < CHUNK; index++) {
    const int32_t bits = (int32_t)(tv_float_to_bits(numbers[index]) & ~TV_FLOAT_SIGN);
    const int32_t finite = bits < (int32_t)TV_FLOAT_INFINITY ? bits : 0;
    largest = finite > largest ? finite : largest;
  }
  return largest;
}

static inline int32_t largest_of_halves(tv_dtype dtype, const int16_t *numbers) {
  enum { MAGNITUDE = 0x7FFF, FLOAT16_INFINITY = 0x7C00, BFLOAT16_INFINITY = 0x7F80 };
  const int16_t infinity = dtype == TV_FLOAT16 ? FLOAT16_INFINITY : BFLOAT16_INFINITY;
  int16_t largest = 0;
  for (int index = 0; index < CHUNK; index++) {
    const int16_t bits = (int16_t)(numbers[index] & MAGNITUDE);
    const int16_t finite = (int16_t)(bits < infinity ? bits : 0);
    largest = (int16_t)(finite > largest ? finite : largest);
  }
  return (int32_t)tv_float_to_bits(dtype == TV_FLOAT16 ? tv_float16_to_float((uint16_t)largest)
                                                       : tv_bfloat16_to_float((uint16_t)largest));
}

static inline float find_largest(const tv_tensor *tensor) {
  const int64_t count = tv_tensor_count(tensor);
  const int64_t size = (int64_t)tv_dtype_size(tensor->dtype);
  int32_t largest = 0;
  for (int64_t done = 0; done < count; done += CHUNK) {
    const void *chunk = (const char *)tensor->data + done * size;
    if (done + CHUNK <= count && tv_dtypes_have(TV_FLOATS_TO_32, tensor->dtype)) {
      largest =
          (int32_t)tv_max(largest, tensor->dtype == TV_FLOAT32 ? largest_of_floats(chunk)
                                                               : largest_of_halves(tensor->dtype, chunk));
    } else {
      float numbers[CHUNK] = {0};
      tv_dtype_convert(tv_min(count - done, CHUNK), tensor->dtype, chunk, 1, TV_FLOAT32, numbers, 1);
      largest = (int32_t)tv_max(largest, largest_of_floats(numbers));
    }
  }
  return tv_float_from_bits((uint32_t)largest);
}

#ifdef __x86_64__
__attribute__((target("avx2"), flatten)) static float find_largest_with_avx2(const tv_tensor *tensor) {
  return find_largest(tensor);
}
#endif

float tv_largest_magnitude(const tv_tensor *tensor) {
#ifdef __x86_64__
  if (tv_cpu_has(TV_CPU_AVX2)) {
    return find_largest_with_avx2(tensor);
  }
#endif
  return find_largest(tensor);
}

bool tv_overflows(float number, tv_dtype dtype) {
  return isinf(dtype == TV_BFLOAT16 ? tv_bfloat16_to_float(tv_bfloat16_from_float(number))
                                    : tv_float16_to_float(tv_float16_from_float(number)));
}
