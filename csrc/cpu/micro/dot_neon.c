// Byte products with NEON's dot product, which takes two signed operands: so A loses 128 on its way in.
#include <arm_neon.h>
#include <stdbool.h>
#include <string.h>

#include "cpu/simd/compiler.h"

#define DOT_TABLE tv_dot_neon
#define DOT_NAME "int8 neon-dot"
enum { DOT_LANES = 4, DOT_TILE_ROWS = 6, DOT_TILE_VECTORS = 4, DOT_A_OFFSET = 128, DOT_MAY_SATURATE = 0 };

typedef uint32_t dot_vec __attribute__((vector_size(16)));

TV_INLINE dot_vec dot_spread(uint32_t four) {
  return (dot_vec)vdupq_n_u32(four ^ 0x80808080U);
}

// Written out, so that the file needs no flag that would let the compiler use newer instructions elsewhere.
TV_INLINE dot_vec dot_add(dot_vec sums, dot_vec a, dot_vec b, bool large) {
  (void)large;
  __asm__(".arch armv8.2-a+dotprod\n sdot %0.4s, %1.16b, %2.16b" : "+w"(sums) : "w"(a), "w"(b));
  return sums;
}

TV_INLINE dot_vec dot_widen(const uint8_t *bytes) {
  uint32_t four = 0;
  memcpy(&four, bytes, sizeof four);
  return (dot_vec)vmovl_u16(vget_low_u16(vmovl_u8(vcreate_u8(four))));
}

TV_INLINE dot_vec dot_add_wide(dot_vec sums, dot_vec x, dot_vec w) {
  return sums + x * w;
}

// A quarter of the table at a time; a byte beyond it keeps what was found before.
TV_INLINE int64_t dot_look_up_vectors(const uint8_t *table, const uint8_t *x, int64_t count, uint8_t *y) {
  int64_t done = 0;
  for (; done + 16 <= count; done += 16) {
    uint8x16_t bytes = vld1q_u8(x + done);
    uint8x16_t found = bytes;
    TV_UNROLL
    for (int first = 0; first <= UINT8_MAX; first += 64) {
      found = vqtbx4q_u8(found, vld1q_u8_x4(table + first), bytes);
      bytes = vsubq_u8(bytes, vdupq_n_u8(64));
    }
    vst1q_u8(y + done, found);
  }
  return done;
}

#include "cpu/micro/dot_body.h"
