// The variants that a model's runs have asked for lately. Each holds its steps and plans, and shares the
// weights. Thread-safe, and safe across fork.
#pragma once

#include "runtime/model.h"

enum { TV_CACHED_VARIANTS = 8 };

// Zero-initialise it.
typedef struct tv_variant_cache {
  tv_lock lock;
  uint64_t uses;
  struct tv_cached_variant *entries[TV_CACHED_VARIANTS];
} tv_variant_cache;

// Finds the variant, or compiles it in place of the one that was used least recently. The caller releases it.
// All calls for one cache have the same model and the same shapes.
TV_MUST_USE tv_status tv_variant_cache_get(tv_variant_cache *cache, tv_model *model,
                                           const tv_variant_spec *spec, tv_variant **out_variant);
void tv_variant_cache_free(tv_variant_cache *cache);
