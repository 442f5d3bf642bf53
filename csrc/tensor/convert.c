// Every type widens exactly to one of five hubs: int32, int64, uint64, float32 and float64. A conversion
// widens, crosses from hub to hub, and narrows, a chunk at a time, skipping the stages that do nothing.
//
// Where both the crossing and the narrowing would round, the crossing rounds to odd: it truncates, and sets
// the last bit if anything was lost. The narrowing then gives what a single rounding would.
#include <math.h>
#include <string.h>
#ifdef __x86_64__
#include <immintrin.h>
#endif

#include "base/checked.h"
#include "base/cpu.h"
#include "base/memory.h"
#include "tensor/copy.h"
#include "tensor/dtype.h"
#include "tensor/half.h"
#include "tensor/minifloat.h"

// The stages handle whole groups only. That, and `restrict`, is what gcc needs to vectorise at -O2.
enum { GROUP = 16, CHUNK = 256 };

typedef enum hub { HUB_INT32, HUB_INT64, HUB_UINT64, HUB_FLOAT32, HUB_FLOAT64, HUB_COUNT } hub;

// `dtype` is the source's in a widening, and otherwise the target's.
typedef void (*stage)(int64_t groups, tv_dtype dtype, const void *restrict source, void *restrict target);

#define STAGE(name, from, to, expression)                                                                \
  static void name(int64_t groups, tv_dtype dtype, const void *restrict source, void *restrict target) { \
    (void)dtype;                                                                                         \
    for (int64_t i = 0; i < groups * GROUP; i++) {                                                       \
      from x = ((const from *)source)[i];                                                                \
      ((to *)target)[i] = (to)(expression);                                                              \
    }                                                                                                    \
  }

static int32_t extend_sign(uint8_t x, int bits) {
  int32_t sign = 1 << (bits - 1);
  return ((x & (2 * sign - 1)) ^ sign) - sign;
}

// Out of range, C's conversion is undefined. These give the lowest value, as x86 does.
static inline int32_t float_to_int32(float x) {
  uint32_t bits = tv_bits_select(fabsf(x) < 0x1p31F, tv_float_to_bits(x), tv_float_to_bits(-0x1p31F));
  return (int32_t)tv_float_from_bits(bits);
}

static inline int64_t double_to_int64(double x) {
  return fabs(x) < 0x1p63 ? (int64_t)x : INT64_MIN;
}

static inline uint64_t double_to_uint64(double x) {
  return x >= 0x1p63 && x < 0x1p64 ? (uint64_t)x : (uint64_t)double_to_int64(x);
}

static inline float double_to_odd(double x) {
  float nearest = (float)x;
  if (nearest == x || isnan(x)) {
    return nearest;
  }
  return tv_float_from_bits((tv_float_to_bits(nearest) - (fabsf(nearest) > fabs(x))) | 1);
}

static inline float uint64_to_odd(uint64_t x) {
  const uint64_t beyond_double = 0x7FF;
  if (x >> 53 != 0 && (x & beyond_double) != 0) {
    x = (x & ~beyond_double) | (beyond_double + 1);
  }
  return double_to_odd((double)x);
}

static inline float int64_to_odd(int64_t x) {
  return x < 0 ? -uint64_to_odd(-(uint64_t)x) : uint64_to_odd((uint64_t)x);
}

STAGE(widen_int2, uint8_t, int32_t, extend_sign(x, 2))
STAGE(widen_int4, uint8_t, int32_t, extend_sign(x, 4))
STAGE(widen_uint2, uint8_t, int32_t, x & 0x3)
STAGE(widen_uint4, uint8_t, int32_t, x & 0xF)
STAGE(widen_int8, int8_t, int32_t, x)
STAGE(widen_uint8, uint8_t, int32_t, x)
STAGE(widen_int16, int16_t, int32_t, x)
STAGE(widen_uint16, uint16_t, int32_t, x)
STAGE(widen_uint32, uint32_t, int64_t, x)
STAGE(widen_float16_portably, uint16_t, float, tv_float16_to_float(x))
STAGE(widen_bfloat16, uint16_t, float, tv_bfloat16_to_float(x))
STAGE(widen_minifloat, uint8_t, float, tv_minifloat_decode(dtype, x))

STAGE(narrow_2_bits, uint32_t, uint8_t, x & 0x3)
STAGE(narrow_4_bits, uint32_t, uint8_t, x & 0xF)
STAGE(narrow_8_bits, uint32_t, uint8_t, x)
STAGE(narrow_16_bits, uint32_t, uint16_t, x)
STAGE(narrow_32_bits, uint64_t, uint32_t, x)
STAGE(narrow_float16_portably, float, uint16_t, tv_float16_from_float(x))
STAGE(narrow_bfloat16, float, uint16_t, tv_bfloat16_from_float(x))
STAGE(narrow_minifloat, float, uint8_t, tv_minifloat_encode(dtype, x))

// All weights in float16 come this way, and F16C is many times as fast. It treats a NaN's payload in its own
// way, so these return whether there was none.
#ifdef __x86_64__
enum { F16C_LANES = 8 };

__attribute__((target("avx,f16c"))) static bool widen_with_f16c(int64_t count, const uint16_t *source,
                                                                float *target) {
  __m256 nans = _mm256_setzero_ps();
  for (int64_t i = 0; i < count; i += F16C_LANES) {
    const __m256 x = _mm256_cvtph_ps(_mm_loadu_si128((const void *)(source + i)));
    nans = _mm256_or_ps(nans, _mm256_cmp_ps(x, x, _CMP_UNORD_Q));
    _mm256_storeu_ps(target + i, x);
  }
  return _mm256_movemask_ps(nans) == 0;
}

__attribute__((target("avx,f16c"))) static bool narrow_with_f16c(int64_t count, const float *source,
                                                                 uint16_t *target) {
  __m256 nans = _mm256_setzero_ps();
  for (int64_t i = 0; i < count; i += F16C_LANES) {
    const __m256 x = _mm256_loadu_ps(source + i);
    nans = _mm256_or_ps(nans, _mm256_cmp_ps(x, x, _CMP_UNORD_Q));
    _mm_storeu_si128((void *)(target + i), _mm256_cvtps_ph(x, _MM_FROUND_TO_NEAREST_INT));
  }
  return _mm256_movemask_ps(nans) == 0;
}
#endif

static void widen_float16(int64_t groups, tv_dtype dtype, const void *restrict source,
                          void *restrict target) {
#ifdef __x86_64__
  if (tv_cpu_has(TV_CPU_AVX2) && widen_with_f16c(groups * GROUP, source, target)) {
    return;
  }
#endif
  widen_float16_portably(groups, dtype, source, target);
}

static void narrow_float16(int64_t groups, tv_dtype dtype, const void *restrict source,
                           void *restrict target) {
#ifdef __x86_64__
  if (tv_cpu_has(TV_CPU_AVX2) && narrow_with_f16c(groups * GROUP, source, target)) {
    return;
  }
#endif
  narrow_float16_portably(groups, dtype, source, target);
}

STAGE(int32_as_int64, int32_t, int64_t, x)
STAGE(int32_as_float32, int32_t, float, x)
STAGE(int32_as_float64, int32_t, double, x)
STAGE(int32_as_odd, int32_t, float, double_to_odd(x))
STAGE(int32_as_bool, int32_t, uint8_t, x != 0)
STAGE(int64_as_float32, int64_t, float, x)
STAGE(int64_as_float64, int64_t, double, x)
STAGE(int64_as_odd, int64_t, float, int64_to_odd(x))
STAGE(int64_as_bool, uint64_t, uint8_t, x != 0)
STAGE(uint64_as_float32, uint64_t, float, x)
STAGE(uint64_as_float64, uint64_t, double, x)
STAGE(uint64_as_odd, uint64_t, float, uint64_to_odd(x))
STAGE(float32_as_int32, float, int32_t, float_to_int32(x))
STAGE(float32_as_int64, float, int64_t, double_to_int64(x))
STAGE(float32_as_uint64, float, uint64_t, double_to_uint64(x))
STAGE(float32_as_float64, float, double, x)
STAGE(float32_as_bool, float, uint8_t, x != 0)
STAGE(float64_as_int32, double, int32_t, fabs(x) < 0x1p31 ? x : -0x1p31)
STAGE(float64_as_int64, double, int64_t, double_to_int64(x))
STAGE(float64_as_uint64, double, uint64_t, double_to_uint64(x))
STAGE(float64_as_float32, double, float, x)
STAGE(float64_as_odd, double, float, double_to_odd(x))
STAGE(float64_as_bool, double, uint8_t, x != 0)

static const struct {
  hub hub;
  stage widen;
  stage narrow;
} routes[TV_DTYPE_COUNT] = {
    [TV_BOOL] = {HUB_INT32, widen_uint8, NULL},
    [TV_INT2] = {HUB_INT32, widen_int2, narrow_2_bits},
    [TV_UINT2] = {HUB_INT32, widen_uint2, narrow_2_bits},
    [TV_INT4] = {HUB_INT32, widen_int4, narrow_4_bits},
    [TV_UINT4] = {HUB_INT32, widen_uint4, narrow_4_bits},
    [TV_INT8] = {HUB_INT32, widen_int8, narrow_8_bits},
    [TV_UINT8] = {HUB_INT32, widen_uint8, narrow_8_bits},
    [TV_INT16] = {HUB_INT32, widen_int16, narrow_16_bits},
    [TV_UINT16] = {HUB_INT32, widen_uint16, narrow_16_bits},
    [TV_INT32] = {HUB_INT32, NULL, NULL},
    [TV_UINT32] = {HUB_INT64, widen_uint32, narrow_32_bits},
    [TV_INT64] = {HUB_INT64, NULL, NULL},
    [TV_UINT64] = {HUB_UINT64, NULL, NULL},
    [TV_FLOAT4E2M1] = {HUB_FLOAT32, widen_minifloat, narrow_minifloat},
    [TV_FLOAT6E2M3] = {HUB_FLOAT32, widen_minifloat, narrow_minifloat},
    [TV_FLOAT6E3M2] = {HUB_FLOAT32, widen_minifloat, narrow_minifloat},
    [TV_FLOAT8E4M3FN] = {HUB_FLOAT32, widen_minifloat, narrow_minifloat},
    [TV_FLOAT8E4M3FNUZ] = {HUB_FLOAT32, widen_minifloat, narrow_minifloat},
    [TV_FLOAT8E5M2] = {HUB_FLOAT32, widen_minifloat, narrow_minifloat},
    [TV_FLOAT8E5M2FNUZ] = {HUB_FLOAT32, widen_minifloat, narrow_minifloat},
    [TV_FLOAT8E8M0] = {HUB_FLOAT32, widen_minifloat, narrow_minifloat},
    [TV_FLOAT16] = {HUB_FLOAT32, widen_float16, narrow_float16},
    [TV_BFLOAT16] = {HUB_FLOAT32, widen_bfloat16, narrow_bfloat16},
    [TV_FLOAT32] = {HUB_FLOAT32, NULL, NULL},
    [TV_FLOAT64] = {HUB_FLOAT64, NULL, NULL},
};

static const struct {
  stage to_hub[HUB_COUNT];
  stage to_odd;
  stage to_bool;
} crossings[HUB_COUNT] = {
    [HUB_INT32] = {{NULL, int32_as_int64, int32_as_int64, int32_as_float32, int32_as_float64},
                   int32_as_odd,
                   int32_as_bool},
    [HUB_INT64] = {{narrow_32_bits, NULL, NULL, int64_as_float32, int64_as_float64},
                   int64_as_odd,
                   int64_as_bool},
    [HUB_UINT64] = {{narrow_32_bits, NULL, NULL, uint64_as_float32, uint64_as_float64},
                    uint64_as_odd,
                    int64_as_bool},
    [HUB_FLOAT32] = {{float32_as_int32, float32_as_int64, float32_as_uint64, NULL, float32_as_float64},
                     NULL,
                     float32_as_bool},
    [HUB_FLOAT64] = {{float64_as_int32, float64_as_int64, float64_as_uint64, float64_as_float32, NULL},
                     float64_as_odd,
                     float64_as_bool},
};

static stage crossing_for(tv_dtype from, tv_dtype to) {
  hub start = routes[from].hub;
  if (to == TV_BOOL) {
    return crossings[start].to_bool;
  }
  bool exact_in_float32 = tv_dtype_bits(from) <= 16;
  if (tv_dtype_is_float(to) && routes[to].narrow != NULL && !exact_in_float32) {
    return crossings[start].to_odd;
  }
  return crossings[start].to_hub[routes[to].hub];
}

typedef struct conversion {
  int stage_count;
  stage stages[3];
  tv_dtype dtypes[3];
} conversion;

static void add_stage(conversion *plan, stage next, tv_dtype dtype) {
  if (next != NULL) {
    plan->stages[plan->stage_count] = next;
    plan->dtypes[plan->stage_count++] = dtype;
  }
}

// A strided or partial chunk goes through a buffer, where it is dense and padded to whole groups.
static void convert_chunk(const conversion *plan, int64_t count, size_t source_size, const void *source,
                          int64_t source_stride, size_t target_size, void *target, int64_t target_stride) {
  _Alignas(TV_ALIGNMENT) char buffers[2][CHUNK * sizeof(double)];
  int64_t groups = tv_divide_up(count, GROUP);
  bool whole = count % GROUP == 0;
  if (!whole || source_stride != 1) {
    memset(buffers[1] + (size_t)(groups - 1) * GROUP * source_size, 0, GROUP * source_size);
    tv_copy_row(count, source_size, source, source_stride, buffers[1], 1);
    source = buffers[1];
  }
  for (int i = 0; i < plan->stage_count; i++) {
    bool straight = i == plan->stage_count - 1 && whole && target_stride == 1;
    void *result = straight ? target : buffers[i % 2];
    plan->stages[i](groups, plan->dtypes[i], source, result);
    source = result;
  }
  if (source != target) {
    tv_copy_row(count, target_size, source, 1, target, target_stride);
  }
}

static void convert_reals(int64_t count, tv_dtype from, const char *source, int64_t source_stride,
                          tv_dtype to, char *target, int64_t target_stride) {
  conversion plan = {0};
  add_stage(&plan, routes[from].widen, from);
  add_stage(&plan, crossing_for(from, to), to);
  add_stage(&plan, routes[to].narrow, to);
  size_t source_size = tv_dtype_size(from);
  size_t target_size = tv_dtype_size(to);
  for (int64_t done = 0; done < count; done += CHUNK) {
    convert_chunk(&plan, tv_min(count - done, CHUNK), source_size,
                  source + done * source_stride * (int64_t)source_size, source_stride, target_size,
                  target + done * target_stride * (int64_t)target_size, target_stride);
  }
}

static tv_dtype real_part(tv_dtype dtype) {
  if (dtype == TV_COMPLEX64) {
    return TV_FLOAT32;
  }
  return dtype == TV_COMPLEX128 ? TV_FLOAT64 : dtype;
}

void tv_dtype_convert(int64_t count, tv_dtype from, const void *source, int64_t source_stride, tv_dtype to,
                      void *target, int64_t target_stride) {
  if (from == to) {
    tv_copy_row(count, tv_dtype_size(from), source, source_stride, target, target_stride);
    return;
  }
  // A complex number is two reals. A real gains a zero imaginary part, and a complex number loses its own.
  tv_dtype real_from = real_part(from);
  tv_dtype real_to = real_part(to);
  source_stride *= real_from != from ? 2 : 1;
  target_stride *= real_to != to ? 2 : 1;
  convert_reals(count, real_from, source, source_stride, real_to, target, target_stride);
  if (real_to != to && count > 0) {
    static const double zero = 0;
    char *imaginary = (char *)target + tv_dtype_size(real_to);
    if (real_from != from) {
      const char *part = (const char *)source + tv_dtype_size(real_from);
      convert_reals(count, real_from, part, source_stride, real_to, imaginary, target_stride);
    } else {
      tv_copy_row(count, tv_dtype_size(real_to), &zero, 0, imaginary, target_stride);
    }
  }
}
