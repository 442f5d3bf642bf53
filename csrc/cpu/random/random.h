// Random numbers for kernels. Each run of a node has a stream of its own, and a number is a function of the
// stream and its position, so threads may draw in any order. A node with a `seed` attribute gives the same
// series of streams in every model that is built from it.
#pragma once

#include <stdatomic.h>

#include "backend/kernel.h"

// Part of a kernel's state.
typedef struct tv_random_source {
  bool seeded;
  uint64_t seed;
  atomic_uint_fast64_t *runs;
} tv_random_source;

TV_MUST_USE tv_status tv_random_prepare(tv_prepare *prepare, tv_random_source *out_source);
uint64_t tv_random_next_stream(const tv_random_source *source);

// SplitMix64.
static inline uint64_t tv_random_bits(uint64_t stream, uint64_t position) {
  uint64_t bits = stream + (position + 1) * 0x9e3779b97f4a7c15U;
  bits = (bits ^ bits >> 30) * 0xbf58476d1ce4e5b9U;
  bits = (bits ^ bits >> 27) * 0x94d049bb133111ebU;
  return bits ^ bits >> 31;
}

// From 0 up to, but never, 1.
static inline double tv_random_unit(uint64_t stream, int64_t position) {
  return (double)(int64_t)(tv_random_bits(stream, (uint64_t)position) >> 11) * 0x1p-53;
}
