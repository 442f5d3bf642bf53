// The cores on which the calling thread may run.
#pragma once

#include <stdbool.h>
#include <stdint.h>

#define TV_MAX_CORES 1024

typedef struct tv_core_set {
  uint64_t words[TV_MAX_CORES / 64];
} tv_core_set;

static inline void tv_core_set_add(tv_core_set *set, int core) {
  set->words[core / 64] |= (uint64_t)1 << (core % 64);
}

static inline bool tv_core_set_has(const tv_core_set *set, int core) {
  return core >= 0 && core < TV_MAX_CORES && ((set->words[core / 64] >> (core % 64)) & 1);
}

int tv_core_set_count(const tv_core_set *set);

// Where the system has no affinity, this is every core, and setting does nothing.
tv_core_set tv_affinity_get(void);
void tv_affinity_set(const tv_core_set *cores);

// Those of `wanted` that the process still has, which are the cores of this thread and of the main one. If
// none is left, all that it has.
tv_core_set tv_affinity_narrow(const tv_core_set *wanted);

// Confines the thread for a while, and returns what to give tv_affinity_unpin. Pins may end in any order, as
// those of greenlets do, and the last to end gives the thread its own cores back.
tv_core_set tv_affinity_pin(const tv_core_set *cores);
void tv_affinity_unpin(const tv_core_set *before);
