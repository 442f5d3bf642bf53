// Byte products on any processor, in 16-bit lanes: a single product always fits one.
#include <stdbool.h>

#include "cpu/simd/compiler.h"

#define DOT_TABLE tv_dot_portable
#define DOT_NAME "int8 portable"
enum { DOT_LANES = 4, DOT_TILE_ROWS = 3, DOT_TILE_VECTORS = 2, DOT_A_OFFSET = 0, DOT_MAY_SATURATE = 0 };

typedef uint32_t dot_vec __attribute__((vector_size(16)));
typedef int32_t dot_signed __attribute__((vector_size(16)));
typedef int16_t dot_halves __attribute__((vector_size(16)));

TV_INLINE dot_vec dot_spread(uint32_t four) {
  return (dot_vec){four, four, four, four};
}

// Adds the products of the low bytes of `a`'s halves and the high bytes of `b`'s.
TV_INLINE dot_vec dot_add_halves(dot_vec sums, dot_vec a, dot_vec b) {
  const dot_vec products = (dot_vec)((dot_halves)(a & 0x00FF00FF) * ((dot_halves)b >> 8));
  return sums + (dot_vec)(((dot_signed)(products << 16) >> 16) + ((dot_signed)products >> 16));
}

TV_INLINE dot_vec dot_add(dot_vec sums, dot_vec a, dot_vec b, bool large) {
  (void)large;
  return dot_add_halves(dot_add_halves(sums, a, b << 8), a >> 8, b);
}

TV_INLINE dot_vec dot_widen(const uint8_t *bytes) {
  return (dot_vec){bytes[0], bytes[1], bytes[2], bytes[3]};
}

TV_INLINE dot_vec dot_add_wide(dot_vec sums, dot_vec x, dot_vec w) {
  return sums + x * w;
}

TV_INLINE int64_t dot_look_up_vectors(const uint8_t *table, const uint8_t *x, int64_t count, uint8_t *y) {
  (void)table;
  (void)x;
  (void)count;
  (void)y;
  return 0;
}

#include "cpu/micro/dot_body.h"
