#include "runtime/plan_cache.h"

#include "base/checked.h"

// A step of a plan and its frame takes about a kilobyte, so a cache is some megabytes.
enum { CACHED_STEPS = 8192, LEAST_CACHED_PLANS = 8 };

// A plan that alone keeps more packed weights than this makes way for the next. Should its shapes come back,
// those weights are packed once more, and then stay.
#define MOST_SPARE_BYTES ((size_t)4 << 20)

typedef struct tv_cached_plan {
  tv_plan *plan;
  bool cautious;  // As in its request.
  // All under the cache's lock.
  int references;
  uint64_t last_used;
  tv_frame *idle_frames;
} cached_plan;

void tv_plan_cache_init(tv_plan_cache *cache, int step_count) {
  cache->capacity =
      (int)tv_clamp(CACHED_STEPS / tv_max(step_count, 1), LEAST_CACHED_PLANS, TV_MAX_CACHED_PLANS);
}

static void destroy(cached_plan *cached) {
  if (!cached) {
    return;
  }
  while (cached->idle_frames) {
    tv_frame *frame = cached->idle_frames;
    cached->idle_frames = frame->next;
    tv_frame_destroy(frame);
  }
  tv_plan_destroy(cached->plan);
  tv_free(cached);
}

void tv_plan_cache_free(tv_plan_cache *cache) {
  for (int index = 0; index < cache->capacity; index++) {
    destroy(cache->plans[index]);
  }
}

static uint64_t hash_of(const tv_plan_request *request) {
  const uint64_t odd_multiplier = 0x9E3779B97F4A7C15U;
  uint64_t hash = 1;
  for (size_t index = 0; index < request->input_count; index++) {
    const tv_tensor *input = &request->inputs[index];
    uint32_t dynamic = request->dynamic_axes ? request->dynamic_axes[index] : 0;
    for (int axis = 0; axis < input->rank; axis++) {
      hash = hash * odd_multiplier + ((dynamic >> axis) & 1 ? UINT64_MAX : (uint64_t)input->dims[axis]);
    }
  }
  return hash;
}

static bool serves(const cached_plan *cached, const tv_plan_request *request) {
  return cached->cautious == request->cautious &&
         tv_plan_serves(cached->plan, request->inputs, request->dynamic_axes);
}

tv_plan_lease tv_plan_cache_find(tv_plan_cache *cache, const tv_plan_request *request) {
  uint64_t hash = request ? hash_of(request) : 0;
  tv_plan_lease found = {0};
  tv_lock_acquire(&cache->lock);
  for (int index = 0; index < cache->capacity && !found.plan; index++) {
    cached_plan *cached = cache->plans[index];
    if (cached && (request ? cache->hashes[index] == hash && serves(cached, request)
                           : cached->last_used == cache->clock)) {
      found = (tv_plan_lease){cached, cached->plan, cached->idle_frames};
      cached->idle_frames = found.frame ? found.frame->next : NULL;
      cached->references++;
      cached->last_used = ++cache->clock;
    }
  }
  tv_lock_release(&cache->lock);
  return found;
}

void tv_plan_cache_return(tv_plan_cache *cache, tv_plan_lease lease) {
  if (!lease.cached) {
    return;
  }
  tv_lock_acquire(&cache->lock);
  if (lease.frame) {
    lease.frame->next = lease.cached->idle_frames;
    lease.cached->idle_frames = lease.frame;
  }
  bool last = --lease.cached->references == 0;
  tv_lock_release(&cache->lock);
  if (last) {
    destroy(lease.cached);
  }
}

// A free place, or else that of the plan that has gone unused for longest.
static int oldest_place(const tv_plan_cache *cache) {
  int oldest = 0;
  for (int index = 1; index < cache->capacity && cache->plans[oldest]; index++) {
    if (!cache->plans[index] || cache->plans[index]->last_used < cache->plans[oldest]->last_used) {
      oldest = index;
    }
  }
  return oldest;
}

tv_status tv_plan_cache_add(tv_plan_cache *cache, const tv_plan_request *request, tv_plan *plan,
                            tv_plan_lease *out_lease) {
  cached_plan *added = tv_allocate(1, sizeof *added);
  if (!added) {
    tv_plan_destroy(plan);
    return tv_out_of_memory();
  }
  *added = (cached_plan){.plan = plan, .cautious = request->cautious, .references = 2};  // The lease's too.
  *out_lease = (tv_plan_lease){.cached = added, .plan = plan};
  uint64_t hash = hash_of(request);
  cached_plan *evicted[TV_MAX_CACHED_PLANS];
  int evicted_count = 0;
  tv_lock_acquire(&cache->lock);
  int place = oldest_place(cache);
  for (int index = 0; index < cache->capacity; index++) {
    cached_plan *older = cache->plans[index];
    if (older &&
        (index == place || tv_weights_spare_bytes(older->plan->weights, plan->weights) > MOST_SPARE_BYTES)) {
      evicted[evicted_count++] = older;
      cache->plans[index] = NULL;
    }
  }
  added->last_used = ++cache->clock;
  cache->hashes[place] = hash;
  cache->plans[place] = added;
  tv_lock_release(&cache->lock);
  for (int index = 0; index < evicted_count; index++) {
    tv_plan_cache_return(cache, (tv_plan_lease){.cached = evicted[index]});
  }
  return TV_OK;
}
