#include "base/allocator.h"

#include <string.h>

#include "base/lock.h"
#include "base/memory.h"
#include "base/poison.h"

enum {
  // Bounds the search for a block, after a long sequence has released thousands.
  MAX_KEPT_BLOCKS = 256,
  // A block is larger than was asked for by up to its size over 2 to this power, so that a size which creeps
  // up still finds one. Results get more, because a decoder's creep up in every run.
  WORKING_SLACK_SHIFT = 4,
  RESULT_SLACK_SHIFT = 2,
  // Below this the C library recycles as well, and sooner.
  LEAST_RECYCLED_RESULT = 32 << 10,
  MAX_KEPT_RESULT_BYTES = 256 << 20,
};

typedef struct block {
  tv_blob lease;  // Its size is what was asked for.
  tv_blob *memory;
  tv_allocator *allocator;
  tv_allocator *payer;  // Of a result that is not yet handed over. Retained.
  struct block *next;
} block;

struct tolva_allocator {
  atomic_long references;  // Each lease holds one.
  tv_allocator *results;   // NULL in the companion itself.
  tv_allocator *working;   // Only in the companion, which may outlive it, but then lends nothing more.
  size_t least_recycled;   // Smaller blobs come from the heap, uncounted.
  tv_lock lock;
  block *kept;  // The latest first, which the caches still hold.
  int kept_count;
  size_t kept_bytes;
  size_t max_kept_bytes;
  size_t charged;  // With `usage.reserved`, at most the limit.
  tv_allocator_usage usage;
};

static tv_allocator *create(size_t limit, size_t max_block, size_t max_kept_bytes) {
  tv_allocator *allocator = tv_allocate(1, sizeof *allocator);
  if (allocator != NULL) {
    atomic_init(&allocator->references, 1);
    allocator->max_kept_bytes = max_kept_bytes;
    allocator->usage.limit = limit;
    allocator->usage.max_block = max_block;
  }
  return allocator;
}

tv_status tv_allocator_create(size_t limit, size_t max_block, tv_allocator **out_allocator) {
  const bool is_limited = limit > 0;
  limit = is_limited ? limit : tv_memory_limit();
  max_block = max_block > 0 ? max_block : limit;
  tv_allocator *allocator = create(limit, max_block, SIZE_MAX);
  tv_allocator *results = allocator != NULL ? create(limit, max_block, MAX_KEPT_RESULT_BYTES) : NULL;
  *out_allocator = results != NULL ? allocator : NULL;
  if (results == NULL) {
    tv_free(allocator);
    return tv_out_of_memory();
  }
  allocator->results = results;
  results->working = allocator;
  results->least_recycled = is_limited ? TV_ALIGNMENT + 1 : LEAST_RECYCLED_RESULT;
  return TV_OK;
}

tv_allocator *tv_allocator_for_results(const tv_allocator *allocator) {
  return allocator != NULL ? allocator->results : NULL;
}

tv_allocator *tv_allocator_retain(tv_allocator *allocator) {
  if (allocator != NULL) {
    atomic_fetch_add_explicit(&allocator->references, 1, memory_order_relaxed);
  }
  return allocator;
}

static bool drop_reference(tv_allocator *allocator) {
  return atomic_fetch_sub_explicit(&allocator->references, 1, memory_order_acq_rel) == 1;
}

void tv_allocator_release(tv_allocator *allocator) {
  if (allocator == NULL || !drop_reference(allocator)) {
    return;
  }
  tv_allocator *results = allocator->results;
  if (results != NULL) {
    // Callers may hold results for long, and no run will come for them.
    tv_lock_acquire(&results->lock);
    results->max_kept_bytes = 0;
    tv_lock_release(&results->lock);
  }
  tv_allocator_trim(allocator);
  tv_free(allocator);
  if (results != NULL && drop_reference(results)) {
    tv_free(results);
  }
}

tv_status tv_allocator_check_total(const tv_allocator *allocator, size_t size) {
  if (allocator == NULL) {
    return tv_memory_check(size);
  }
  if (size > allocator->usage.limit) {
    return tv_fail(TV_LIMIT_ERROR, "%zu bytes are needed, but the allocator's limit is %zu", size,
                   allocator->usage.limit);
  }
  return TV_OK;
}

tv_status tv_allocator_check(const tv_allocator *allocator, size_t size) {
  TV_TRY(tv_allocator_check_total(allocator, size));
  if (allocator != NULL && size > allocator->usage.max_block) {
    return tv_fail(TV_LIMIT_ERROR, "a block of %zu bytes is needed, but the allocator's max_block is %zu",
                   size, allocator->usage.max_block);
  }
  return TV_OK;
}

// From here through create_block, the caller holds the lock.

static void free_block(tv_allocator *allocator, block *unused) {
  allocator->usage.reserved -= unused->memory->size;
  tv_unpoison(unused->memory->data, unused->memory->size);
  tv_blob_release(unused->memory);
  tv_free(unused);
}

static block *unlink_kept(tv_allocator *allocator, block **link) {
  block *taken = *link;
  *link = taken->next;
  allocator->kept_count--;
  allocator->kept_bytes -= taken->memory->size;
  return taken;
}

// Keeps the latest blocks, within these bounds.
static void keep_at_most(tv_allocator *allocator, size_t bytes, int count) {
  if (allocator->kept_bytes <= bytes && allocator->kept_count <= count) {
    return;
  }
  for (block **link = &allocator->kept; *link != NULL;) {
    if ((*link)->memory->size <= bytes && count > 0) {
      bytes -= (*link)->memory->size;
      count--;
      link = &(*link)->next;
    } else {
      free_block(allocator, unlink_kept(allocator, link));
    }
  }
}

static int slack_shift(const tv_allocator *allocator) {
  return allocator->results != NULL ? WORKING_SLACK_SHIFT : RESULT_SLACK_SHIFT;
}

static bool starts_a_run(const tv_allocator *allocator) {
  return allocator->results != NULL && allocator->usage.in_use == 0;
}

// Only a run's first request may take a block of more than twice its size. Another would soon be missed.
static block *take_best_fit(tv_allocator *allocator, size_t size) {
  size_t best_waste = starts_a_run(allocator) ? SIZE_MAX : size + TV_ALIGNMENT + 1;
  block **best = NULL;
  for (block **link = &allocator->kept; *link != NULL; link = &(*link)->next) {
    size_t capacity = (*link)->memory->size;
    if (capacity >= size && capacity - size < best_waste) {
      best = link;
      best_waste = capacity - size;
    }
    if (best != NULL && best_waste <= TV_ALIGNMENT + (size >> slack_shift(allocator))) {
      break;
    }
  }
  return best != NULL ? unlink_kept(allocator, best) : NULL;
}

static size_t with_slack(const tv_allocator *allocator, size_t size) {
  size_t grain = TV_ALIGNMENT;
  while (grain <= size >> (slack_shift(allocator) + 1)) {
    grain *= 2;
  }
  return (size + grain - 1) / grain * grain;
}

static size_t least(size_t a, size_t b) {
  return a < b ? a : b;
}

static tv_status refuse_more(const tv_allocator *allocator, size_t size, size_t taken) {
  return tv_fail(TV_LIMIT_ERROR, "%zu bytes are needed on top of %zu, but the allocator's limit is %zu", size,
                 taken, allocator->usage.limit);
}

// What the limit leaves for new blocks, once all that are kept have gone.
static size_t room_left(const tv_allocator *allocator) {
  const size_t taken = allocator->usage.reserved - allocator->kept_bytes + allocator->charged;
  return allocator->usage.limit - least(taken, allocator->usage.limit);
}

static tv_status create_block(tv_allocator *allocator, size_t size, block **out_block) {
  tv_allocator_usage *usage = &allocator->usage;
  size_t lent = usage->reserved - allocator->kept_bytes;
  size_t room = allocator->results != NULL ? room_left(allocator) : SIZE_MAX;
  if (size > room) {
    return refuse_more(allocator, size, lent + allocator->charged);
  }
  size_t rounded = with_slack(allocator, size);
  size_t capacity = rounded <= least(room / 2, usage->max_block) ? rounded : size;
  size_t budget = 2 * usage->peak - least(2 * usage->peak, lent + capacity);
  keep_at_most(allocator, starts_a_run(allocator) ? 0 : least(budget, room - capacity), MAX_KEPT_BLOCKS);
  tv_blob *memory = NULL;
  TV_TRY(tv_blob_allocate(capacity, &memory));
  block *created = tv_allocate(1, sizeof *created);
  if (created == NULL) {
    tv_blob_release(memory);
    return tv_out_of_memory();
  }
  created->memory = memory;
  created->allocator = allocator;
  usage->reserved += capacity;
  *out_block = created;
  return TV_OK;
}

tv_status tv_allocator_charge(tv_allocator *allocator, size_t size) {
  if (allocator == NULL) {
    return TV_OK;
  }
  tv_lock_acquire(&allocator->lock);
  // The slack of blocks that are in use is no reason to refuse a run that was found to fit.
  const size_t taken = allocator->usage.in_use + allocator->charged;
  const bool fits = size <= allocator->usage.limit - least(taken, allocator->usage.limit);
  if (fits) {
    allocator->charged += size;
    keep_at_most(allocator, room_left(allocator), MAX_KEPT_BLOCKS);
  }
  tv_lock_release(&allocator->lock);
  return fits ? TV_OK : refuse_more(allocator, size, taken);
}

void tv_allocator_refund(tv_allocator *allocator, size_t size) {
  if (allocator != NULL && size > 0) {
    tv_lock_acquire(&allocator->lock);
    allocator->charged -= size;
    tv_lock_release(&allocator->lock);
  }
}

static void settle(block *result) {
  tv_allocator_refund(result->payer, result->lease.size);
  tv_allocator_release(result->payer);
  result->payer = NULL;
}

static void end_lease(tv_blob *lease) {
  block *returned = (block *)lease;
  settle(returned);
  tv_allocator *allocator = returned->allocator;
  tv_poison(returned->memory->data, returned->memory->size);
  tv_lock_acquire(&allocator->lock);
  allocator->usage.in_use -= lease->size;
  returned->next = allocator->kept;
  atomic_signal_fence(memory_order_release);  // A fork must not see the two stores swapped.
  allocator->kept = returned;
  allocator->kept_count++;
  allocator->kept_bytes += returned->memory->size;
  // Halving leaves room for many more before the list is walked again.
  keep_at_most(allocator, allocator->max_kept_bytes,
               allocator->kept_count > MAX_KEPT_BLOCKS ? MAX_KEPT_BLOCKS / 2 : MAX_KEPT_BLOCKS);
  tv_lock_release(&allocator->lock);
  tv_allocator_release(allocator);
}

// For AddressSanitizer: the slack is off limits, and what is read before it is written shows as NaNs.
static void fence_lease(const block *leased) {
  if (TV_POISONS) {
    tv_poison(leased->memory->data, leased->memory->size);
    tv_unpoison(leased->lease.data, leased->lease.size);
    memset(leased->lease.data, 0xFF, leased->lease.size);
  }
}

void tv_allocator_hand_over(tv_blob *result) {
  if (result != NULL && result->destroy == end_lease) {
    settle((block *)result);
  }
}

bool tv_allocator_has_lent(const tv_allocator *allocator, const tv_blob *blob) {
  return blob->destroy == end_lease && ((const block *)blob)->allocator == allocator;
}

tv_status tv_allocator_lease(tv_allocator *allocator, size_t size, tv_blob **out_blob) {
  if (allocator == NULL) {
    return tv_blob_allocate(size, out_blob);
  }
  *out_blob = NULL;
  TV_TRY(tv_allocator_check(allocator, size));
  if (size < allocator->least_recycled) {
    return tv_blob_allocate(size, out_blob);
  }
  TV_TRY(tv_allocator_charge(allocator->working, size));
  tv_lock_acquire(&allocator->lock);
  block *leased = take_best_fit(allocator, size);
  tv_status status = leased != NULL ? TV_OK : create_block(allocator, size, &leased);
  if (leased != NULL) {
    tv_allocator_usage *usage = &tv_allocator_retain(allocator)->usage;
    usage->in_use += size;
    usage->peak = usage->in_use > usage->peak ? usage->in_use : usage->peak;
    atomic_init(&leased->lease.references, 1);
    leased->lease.data = leased->memory->data;
    leased->lease.size = size;
    leased->lease.destroy = end_lease;
    leased->payer = tv_allocator_retain(allocator->working);
    *out_blob = &leased->lease;
    fence_lease(leased);
  }
  tv_lock_release(&allocator->lock);
  if (leased == NULL) {
    tv_allocator_refund(allocator->working, size);
  }
  return status;
}

void tv_allocator_trim(tv_allocator *allocator) {
  for (; allocator != NULL; allocator = allocator->results) {
    tv_lock_acquire(&allocator->lock);
    keep_at_most(allocator, 0, 0);
    tv_lock_release(&allocator->lock);
  }
}

tv_allocator_usage tv_allocator_get_usage(tv_allocator *allocator) {
  tv_lock_acquire(&allocator->lock);
  tv_allocator_usage usage = allocator->usage;
  tv_lock_release(&allocator->lock);
  return usage;
}
