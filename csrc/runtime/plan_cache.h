// A program's shape plans, each with its idle frames. It keeps those that were used last. Thread-safe.
#pragma once

#include "base/lock.h"
#include "runtime/executor.h"

// Enough for the lengths that a stream of sentences keeps coming back to.
#define TV_MAX_CACHED_PLANS 64

// What a plan is wanted for.
typedef struct tv_plan_request {
  const tv_tensor *inputs;
  size_t input_count;
  const uint32_t *dynamic_axes;  // May be NULL.
  bool cautious;                 // The dynamic sizes are known to break an assumption.
} tv_plan_request;

typedef struct tv_plan_cache {
  tv_lock lock;
  int capacity;
  uint64_t clock;
  uint64_t hashes[TV_MAX_CACHED_PLANS];  // Of the requests, so that a search reads no plan but the right one.
  struct tv_cached_plan *plans[TV_MAX_CACHED_PLANS];
} tv_plan_cache;

// A plan, held for one caller even if it leaves the cache, and a frame of it if one was idle.
typedef struct tv_plan_lease {
  struct tv_cached_plan *cached;
  const tv_plan *plan;  // NULL if none was found.
  tv_frame *frame;      // The holder may create one, which the cache then takes over.
} tv_plan_lease;

// On zeroed memory. Larger graphs get room for fewer plans.
void tv_plan_cache_init(tv_plan_cache *cache, int step_count);
void tv_plan_cache_free(tv_plan_cache *cache);

// Without a request, finds the plan used last.
tv_plan_lease tv_plan_cache_find(tv_plan_cache *cache, const tv_plan_request *request);
// Takes over the plan, also on failure.
TV_MUST_USE tv_status tv_plan_cache_add(tv_plan_cache *cache, const tv_plan_request *request, tv_plan *plan,
                                        tv_plan_lease *out_lease);
void tv_plan_cache_return(tv_plan_cache *cache, tv_plan_lease lease);
