#include "runtime/variant_cache.h"

typedef struct tv_cached_variant {
  tv_variant *variant;
  uint64_t last_use;
  bool chooses_outputs;
  bool fed[];  // For each input of the source graph.
} entry;

static bool serves(const entry *cached, const tv_variant_spec *spec) {
  if (cached->chooses_outputs != (spec->outputs != NULL)) {
    return false;
  }
  for (size_t index = 0; index < cached->variant->model->source->inputs.count; index++) {
    if (cached->fed[index] != spec->inputs[index].fed) {
      return false;
    }
  }
  return !spec->outputs || tv_variant_has_outputs(cached->variant, spec->outputs, spec->output_count);
}

// Needs the lock. The result is retained.
static tv_variant *find(tv_variant_cache *cache, const tv_variant_spec *spec) {
  for (int index = 0; index < TV_CACHED_VARIANTS; index++) {
    entry *cached = cache->entries[index];
    if (cached && serves(cached, spec)) {
      cached->last_use = ++cache->uses;
      return tv_variant_retain(cached->variant);
    }
  }
  return NULL;
}

static uint64_t last_use(const entry *cached) {
  return cached ? cached->last_use : 0;
}

// Needs the lock. Returns the entry that had to go, or NULL.
static entry *insert(tv_variant_cache *cache, entry *fresh) {
  entry **oldest = &cache->entries[0];
  for (int index = 1; index < TV_CACHED_VARIANTS; index++) {
    oldest = last_use(cache->entries[index]) < last_use(*oldest) ? &cache->entries[index] : oldest;
  }
  entry *evicted = *oldest;
  fresh->last_use = ++cache->uses;
  atomic_signal_fence(memory_order_release);  // A fork must not see the entry before its contents.
  *oldest = fresh;
  return evicted;
}

static void destroy(entry *cached) {
  if (cached) {
    tv_variant_release(cached->variant);
    tv_free(cached);
  }
}

// Compiling and destroying may call a user's code, so they happen without the lock. Threads that race here
// each compile, and all then use the variant that was finished first.
static tv_status compile(tv_variant_cache *cache, tv_model *model, const tv_variant_spec *spec,
                         tv_variant **out_variant) {
  const size_t input_count = model->source->inputs.count;
  entry *fresh = tv_allocate(1, sizeof *fresh + input_count * sizeof(bool));
  tv_status status = fresh ? tv_variant_create(model, spec, &fresh->variant) : tv_out_of_memory();
  if (status) {
    tv_free(fresh);
    return status;
  }
  fresh->chooses_outputs = spec->outputs != NULL;
  for (size_t index = 0; index < input_count; index++) {
    fresh->fed[index] = spec->inputs[index].fed;
  }
  entry *unwanted = fresh;
  tv_lock_acquire(&cache->lock);
  *out_variant = find(cache, spec);
  if (!*out_variant) {
    *out_variant = tv_variant_retain(fresh->variant);
    unwanted = insert(cache, fresh);
  }
  tv_lock_release(&cache->lock);
  destroy(unwanted);
  return TV_OK;
}

tv_status tv_variant_cache_get(tv_variant_cache *cache, tv_model *model, const tv_variant_spec *spec,
                               tv_variant **out_variant) {
  tv_lock_acquire(&cache->lock);
  *out_variant = find(cache, spec);
  tv_lock_release(&cache->lock);
  return *out_variant ? TV_OK : compile(cache, model, spec, out_variant);
}

void tv_variant_cache_free(tv_variant_cache *cache) {
  for (int index = 0; index < TV_CACHED_VARIANTS; index++) {
    destroy(cache->entries[index]);
    cache->entries[index] = NULL;
  }
}
