#include "base/allocator.h"

#include "base/lock.h"
#include "base/memory.h"

// Bounds the search for a block, after a long sequence has released thousands.
enum { MAX_KEPT_BLOCKS = 64 };

typedef struct block {
  tv_blob lease;  // Its size is what was asked for.
  tv_blob *memory;
  tv_allocator *allocator;
  struct block *next;
} block;

struct tv_allocator {
  atomic_long references;  // Each lease holds one.
  tv_lock lock;
  block *kept;
  int kept_count;
  tv_allocator_usage usage;
};

tv_status tv_allocator_create(size_t limit, size_t max_block, tv_allocator **out_allocator) {
  tv_allocator *allocator = tv_allocate(1, sizeof *allocator);
  *out_allocator = allocator;
  if (allocator == NULL) {
    return tv_out_of_memory();
  }
  atomic_init(&allocator->references, 1);
  allocator->usage.limit = limit > 0 ? limit : tv_memory_limit();
  allocator->usage.max_block = max_block > 0 ? max_block : allocator->usage.limit;
  return TV_OK;
}

tv_allocator *tv_allocator_retain(tv_allocator *allocator) {
  if (allocator != NULL) {
    atomic_fetch_add_explicit(&allocator->references, 1, memory_order_relaxed);
  }
  return allocator;
}

void tv_allocator_release(tv_allocator *allocator) {
  if (allocator != NULL && atomic_fetch_sub_explicit(&allocator->references, 1, memory_order_acq_rel) == 1) {
    tv_allocator_trim(allocator);
    tv_free(allocator);
  }
}

tv_status tv_allocator_check(const tv_allocator *allocator, size_t size) {
  if (allocator == NULL) {
    return tv_memory_check(size);
  }
  if (size > allocator->usage.limit) {
    return tv_fail(TV_LIMIT_ERROR, "%zu bytes are needed, but the allocator's limit is %zu", size,
                   allocator->usage.limit);
  }
  if (size > allocator->usage.max_block) {
    return tv_fail(TV_LIMIT_ERROR, "a block of %zu bytes is needed, but the allocator's max_block is %zu",
                   size, allocator->usage.max_block);
  }
  return TV_OK;
}

// From here to tv_allocator_lease, what touches the allocator does so with the lock held.

static void free_block(tv_allocator *allocator, block *unused) {
  allocator->usage.reserved -= unused->memory->size;
  tv_blob_release(unused->memory);
  tv_free(unused);
}

static void free_kept(tv_allocator *allocator) {
  while (allocator->kept != NULL) {
    block *first = allocator->kept;
    allocator->kept = first->next;
    free_block(allocator, first);
  }
  allocator->kept_count = 0;
}

static block *take_best_fit(tv_allocator *allocator, size_t size) {
  block **best = NULL;
  for (block **link = &allocator->kept; *link != NULL; link = &(*link)->next) {
    size_t capacity = (*link)->memory->size;
    if (capacity >= size && (best == NULL || capacity < (*best)->memory->size)) {
      best = link;
    }
  }
  if (best == NULL) {
    return NULL;
  }
  block *taken = *best;
  *best = taken->next;
  allocator->kept_count--;
  return taken;
}

static tv_status create_block(tv_allocator *allocator, size_t size, block **out_block) {
  free_kept(allocator);
  tv_allocator_usage *usage = &allocator->usage;
  if (usage->reserved > usage->limit - size) {
    return tv_fail(TV_LIMIT_ERROR, "%zu bytes are needed on top of %zu, but the allocator's limit is %zu",
                   size, usage->reserved, usage->limit);
  }
  tv_blob *memory = NULL;
  TV_TRY(tv_blob_allocate(size, &memory));
  block *created = tv_allocate(1, sizeof *created);
  if (created == NULL) {
    tv_blob_release(memory);
    return tv_out_of_memory();
  }
  created->memory = memory;
  created->allocator = allocator;
  usage->reserved += size;
  *out_block = created;
  return TV_OK;
}

static void end_lease(tv_blob *lease) {
  block *returned = (block *)lease;
  tv_allocator *allocator = returned->allocator;
  tv_lock_acquire(&allocator->lock);
  allocator->usage.in_use -= lease->size;
  if (allocator->kept_count < MAX_KEPT_BLOCKS) {
    returned->next = allocator->kept;
    atomic_signal_fence(memory_order_release);  // A fork must not see the two stores swapped.
    allocator->kept = returned;
    allocator->kept_count++;
  } else {
    free_block(allocator, returned);
  }
  tv_lock_release(&allocator->lock);
  tv_allocator_release(allocator);
}

tv_status tv_allocator_lease(tv_allocator *allocator, size_t size, tv_blob **out_blob) {
  if (allocator == NULL) {
    return tv_blob_allocate(size, out_blob);
  }
  *out_blob = NULL;
  TV_TRY(tv_allocator_check(allocator, size));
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
    *out_blob = &leased->lease;
  }
  tv_lock_release(&allocator->lock);
  return status;
}

void tv_allocator_trim(tv_allocator *allocator) {
  if (allocator != NULL) {
    tv_lock_acquire(&allocator->lock);
    free_kept(allocator);
    tv_lock_release(&allocator->lock);
  }
}

tv_allocator_usage tv_allocator_get_usage(tv_allocator *allocator) {
  tv_lock_acquire(&allocator->lock);
  tv_allocator_usage usage = allocator->usage;
  tv_lock_release(&allocator->lock);
  return usage;
}
