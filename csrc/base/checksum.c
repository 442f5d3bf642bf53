#include "base/checksum.h"

#include <string.h>

static const uint64_t PRIME_1 = 0x9E3779B185EBCA87U;
static const uint64_t PRIME_2 = 0xC2B2AE3D27D4EB4FU;
static const uint64_t PRIME_3 = 0x165667B19E3779F9U;
static const uint64_t PRIME_4 = 0x85EBCA77C2B2AE63U;
static const uint64_t PRIME_5 = 0x27D4EB2F165667C5U;

enum { LANES = 4, STRIPE = LANES * sizeof(uint64_t), PREFETCH_DISTANCE = 2048 };

static uint64_t rotate(uint64_t value, int bits) {
  return value << bits | value >> (64 - bits);
}

static uint64_t read_word(const unsigned char *bytes, size_t size) {
  uint64_t word = 0;
  memcpy(&word, bytes, size);
  return word;
}

static uint64_t absorb(uint64_t lane, uint64_t word) {
  return rotate(lane + word * PRIME_2, 31) * PRIME_1;
}

static uint64_t hash_stripes(const unsigned char *bytes, size_t count) {
  uint64_t a = PRIME_1 + PRIME_2;
  uint64_t b = PRIME_2;
  uint64_t c = 0;
  uint64_t d = 0 - PRIME_1;
  for (size_t stripe = 0; stripe < count; stripe++, bytes += STRIPE) {
    if (count - stripe > PREFETCH_DISTANCE / STRIPE) {
      __builtin_prefetch(bytes + PREFETCH_DISTANCE);
    }
    a = absorb(a, read_word(bytes, 8));
    b = absorb(b, read_word(bytes + 8, 8));
    c = absorb(c, read_word(bytes + 16, 8));
    d = absorb(d, read_word(bytes + 24, 8));
  }
  const uint64_t lanes[LANES] = {a, b, c, d};
  uint64_t hash = rotate(a, 1) + rotate(b, 7) + rotate(c, 12) + rotate(d, 18);
  for (int lane = 0; lane < LANES; lane++) {
    hash = (hash ^ absorb(0, lanes[lane])) * PRIME_1 + PRIME_4;
  }
  return hash;
}

uint64_t tv_checksum(const void *bytes, size_t length) {
  uint64_t hash = (length >= STRIPE ? hash_stripes(bytes, length / STRIPE) : PRIME_5) + length;
  const unsigned char *all = bytes;
  size_t done = length - length % STRIPE;
  for (; length - done >= 8; done += 8) {
    hash = rotate(hash ^ absorb(0, read_word(all + done, 8)), 27) * PRIME_1 + PRIME_4;
  }
  for (; length - done >= 4; done += 4) {
    hash = rotate(hash ^ read_word(all + done, 4) * PRIME_1, 23) * PRIME_2 + PRIME_3;
  }
  for (; done < length; done++) {
    hash = rotate(hash ^ all[done] * PRIME_5, 11) * PRIME_1;
  }
  hash = (hash ^ hash >> 33) * PRIME_2;
  hash = (hash ^ hash >> 29) * PRIME_3;
  return hash ^ hash >> 32;
}
