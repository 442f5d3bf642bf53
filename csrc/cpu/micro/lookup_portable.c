#include "cpu/micro/lookup.h"

void tv_look_up_portable(const uint8_t *table, const uint8_t *x, int64_t count, uint8_t *y) {
  for (int64_t i = 0; i < count; i++) {
    y[i] = table[x[i]];
  }
}
