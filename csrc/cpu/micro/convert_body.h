// The body of convert.h. The compiler vectorises a loop of a constant count over `restrict` pointers.
#pragma once

#include <math.h>

#include "cpu/micro/convert.h"
#include "cpu/micro/narrow_body.h"
#include "tensor/half.h"

// Enough of the narrowest element to fill the widest vector.
enum { CONVERT_GROUP = 64 };

#define CONVERT_LOOP(name, from, to, expression)                                                  \
  static void convert_##name(int64_t count, const void *restrict source, void *restrict target) { \
    int64_t i = 0;                                                                                \
    for (; i < (count & -CONVERT_GROUP); i++) {                                                   \
      const from x = ((const from *)source)[i];                                                   \
      ((to *)target)[i] = (to)(expression);                                                       \
    }                                                                                             \
    for (; i < count; i++) {                                                                      \
      const from x = ((const from *)source)[i];                                                   \
      ((to *)target)[i] = (to)(expression);                                                       \
    }                                                                                             \
  }

// C leaves the conversion undefined out of range, so there it gets the lowest value instead.
TV_INLINE float convert_within(float x, float limit) {
  return tv_float_from_bits(tv_bits_select(fabsf(x) < limit, tv_float_to_bits(x), tv_float_to_bits(-limit)));
}

CONVERT_LOOP(uint8_float32, uint8_t, float, x)
CONVERT_LOOP(int8_float32, int8_t, float, x)
CONVERT_LOOP(uint16_float32, uint16_t, float, x)
CONVERT_LOOP(int16_float32, int16_t, float, x)
CONVERT_LOOP(int32_float32, int32_t, float, x)
CONVERT_LOOP(int64_float32, int64_t, float, x)
CONVERT_LOOP(float64_float32, double, float, x)
CONVERT_LOOP(float32_bool, float, uint8_t, x != 0)
CONVERT_LOOP(float32_byte, float, uint8_t, (int32_t)convert_within(x, 0x1p31F))
CONVERT_LOOP(float32_short, float, uint16_t, (int32_t)convert_within(x, 0x1p31F))
CONVERT_LOOP(float32_int32, float, int32_t, convert_within(x, 0x1p31F))
CONVERT_LOOP(float32_int64, float, int64_t, convert_within(x, 0x1p63F))
CONVERT_LOOP(float32_float64, float, double, x)
CONVERT_LOOP(uint8_int64, uint8_t, int64_t, x)
CONVERT_LOOP(int8_int64, int8_t, int64_t, x)
CONVERT_LOOP(int32_int64, int32_t, int64_t, x)
CONVERT_LOOP(int64_bool, int64_t, uint8_t, x != 0)
CONVERT_LOOP(int64_byte, uint64_t, uint8_t, x)
CONVERT_LOOP(int64_int32, uint64_t, uint32_t, x)
#undef CONVERT_LOOP

TV_INLINE void convert_widen(tv_dtype dtype, int64_t count, const uint16_t *source, float *target) {
  int64_t done = 0;
  for (; done + CONVERT_GROUP <= count; done += CONVERT_GROUP) {
    TV_UNROLL
    for (int i = 0; i < CONVERT_GROUP; i += TV_VEC_WIDTH) {
      tv_vec_store(target + done + i, narrow_load(dtype, source + done + i, TV_VEC_WIDTH));
    }
  }
  narrow_widen(dtype, source + done, target + done, count - done);
}

TV_INLINE void convert_narrow(tv_dtype dtype, int64_t count, const float *source, uint16_t *target) {
  int64_t done = 0;
  for (; done + CONVERT_GROUP <= count; done += CONVERT_GROUP) {
    TV_UNROLL
    for (int i = 0; i < CONVERT_GROUP; i += TV_VEC_WIDTH) {
      narrow_store(dtype, false, target + done + i, tv_vec_load(source + done + i), TV_VEC_WIDTH);
    }
  }
  narrow_narrow(dtype, source + done, target + done, count - done);
}

static void convert_float16_float32(int64_t count, const void *restrict source, void *restrict target) {
  convert_widen(TV_FLOAT16, count, source, target);
}

static void convert_bfloat16_float32(int64_t count, const void *restrict source, void *restrict target) {
  convert_widen(TV_BFLOAT16, count, source, target);
}

static void convert_float32_float16(int64_t count, const void *restrict source, void *restrict target) {
  convert_narrow(TV_FLOAT16, count, source, target);
}

static void convert_float32_bfloat16(int64_t count, const void *restrict source, void *restrict target) {
  convert_narrow(TV_BFLOAT16, count, source, target);
}

// Every pair has float32 or int64, the types that formulas are computed in, on one side.
static tv_converter convert_find(tv_dtype from, tv_dtype to) {
  static const struct {
    tv_converter to_float32, from_float32, to_int64, from_int64;
  } converters[TV_DTYPE_COUNT] = {
      [TV_FLOAT16] = {convert_float16_float32, convert_float32_float16, NULL, NULL},
      [TV_BFLOAT16] = {convert_bfloat16_float32, convert_float32_bfloat16, NULL, NULL},
      [TV_FLOAT64] = {convert_float64_float32, convert_float32_float64, NULL, NULL},
      [TV_BOOL] = {convert_uint8_float32, convert_float32_bool, convert_uint8_int64, convert_int64_bool},
      [TV_UINT8] = {convert_uint8_float32, convert_float32_byte, convert_uint8_int64, convert_int64_byte},
      [TV_INT8] = {convert_int8_float32, convert_float32_byte, convert_int8_int64, convert_int64_byte},
      [TV_UINT16] = {convert_uint16_float32, convert_float32_short, NULL, NULL},
      [TV_INT16] = {convert_int16_float32, convert_float32_short, NULL, NULL},
      [TV_INT32] = {convert_int32_float32, convert_float32_int32, convert_int32_int64, convert_int64_int32},
      [TV_INT64] = {convert_int64_float32, convert_float32_int64, NULL, NULL},
  };
  if (from == TV_FLOAT32 || to == TV_FLOAT32) {
    return to == TV_FLOAT32 ? converters[from].to_float32 : converters[to].from_float32;
  }
  if (from == TV_INT64 || to == TV_INT64) {
    return to == TV_INT64 ? converters[from].to_int64 : converters[to].from_int64;
  }
  return NULL;
}

static const tv_micro_convert convert_table = {.find = convert_find};
