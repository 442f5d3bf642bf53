// MatMulNBits' inputs, and how their small integers lie.
#pragma once

#include <stddef.h>
#include <stdint.h>

enum { TV_NBITS_A, TV_NBITS_CODES, TV_NBITS_SCALES, TV_NBITS_ZEROS, TV_NBITS_GROUPS, TV_NBITS_BIAS };

static inline uint8_t tv_nbits_field(const uint8_t *bytes, int64_t index, int64_t bits) {
  return (uint8_t)(bytes[index * bits / 8] >> (index * bits % 8) & ((1 << bits) - 1));
}

// A zero point that is no float. Each column's start at a whole byte, and `zeros` is NULL if there are none.
static inline uint8_t tv_nbits_zero(const uint8_t *zeros, int64_t bits, int64_t blocks, int64_t column,
                                    int64_t block) {
  return zeros != NULL ? tv_nbits_field(zeros + column * ((blocks * bits + 7) / 8), block, bits)
                       : (uint8_t)(1 << (bits - 1));
}
