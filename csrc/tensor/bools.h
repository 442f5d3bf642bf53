// Checks bools that come from outside. Kernels must never see one that is not 0 or 1.
#pragma once

#include <stdbool.h>
#include <stdint.h>
#include <string.h>

static inline bool tv_bools_are_plain(const uint8_t *bytes, size_t count) {
  const uint64_t low_bits = 0x0101010101010101;
  uint64_t bits = 0;
  size_t i = 0;
  for (uint64_t word = 0; i + sizeof word <= count; i += sizeof word) {
    memcpy(&word, bytes + i, sizeof word);
    bits |= word;
  }
  for (; i < count; i++) {
    bits |= bytes[i];
  }
  return (bits & ~low_bits) == 0;
}
