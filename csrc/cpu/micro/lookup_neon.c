#include <arm_neon.h>

#include "cpu/micro/lookup.h"
#include "cpu/simd/compiler.h"

// A quarter of the table at a time; a byte beyond it keeps what was found before.
void tv_look_up_neon(const uint8_t *table, const uint8_t *x, int64_t count, uint8_t *y) {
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
  tv_look_up_portable(table, x + done, count - done, y + done);
}
