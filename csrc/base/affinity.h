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

// Where the system has no affinity, this is every core, and setting does nothing.
tv_core_set tv_affinity_get(void);
void tv_affinity_set(const tv_core_set *cores);
