// Byte products on any processor, in 16-bit lanes: a single product always fits one.
#include "cpu/simd/vec_portable.h"

#define INT8_FAMILY tv_gemm_int8_portable
#define INT8_NAME "int8 portable"
#define ROUNDED_FAMILY tv_gemm_rounded_portable
#define ROUNDED_NAME "portable"
#define INT8_FEATURES 0
enum { INT8_TILE_ROWS = 3, INT8_TILE_VECTORS = 2, INT8_RATE = 4 };

typedef uint32_t int8_vec __attribute__((vector_size(16)));
typedef int32_t signed_words __attribute__((vector_size(16)));
typedef int16_t halves __attribute__((vector_size(16)));

TV_INLINE int8_vec int8_spread(uint32_t four) {
  return (int8_vec){four, four, four, four};
}

// Adds the products of the low bytes of `a`'s halves and the high bytes of `b`'s.
TV_INLINE int8_vec add_halves(int8_vec sums, int8_vec a, int8_vec b) {
  const int8_vec products = (int8_vec)((halves)(a & 0x00FF00FF) * ((halves)b >> 8));
  return sums + (int8_vec)(((signed_words)(products << 16) >> 16) + ((signed_words)products >> 16));
}

TV_INLINE int8_vec int8_add(int8_vec sums, int8_vec a, int8_vec b) {
  return add_halves(add_halves(sums, a, b << 8), a >> 8, b);
}

#include "cpu/micro/gemm_int8_body.h"
#include "cpu/micro/gemm_rounded_body.h"
