// Working memory for runs: arenas, and values whose size depends on data. Thread-safe and safe across fork.
//
// Released blocks are kept for the next request, since touching fresh pages costs as much as a small model's
// whole run. A run's first request, if no kept block fits it, gives all kept blocks back, so models that take
// turns need the largest of their arenas and not the sum. Later requests keep up to twice the peak in use.
#pragma once

#include "base/blob.h"
#include "base/memory.h"

typedef struct tolva_allocator tv_allocator;

typedef struct tv_allocator_usage {
  size_t in_use;
  size_t peak;      // Of in_use.
  size_t reserved;  // In use or kept.
  size_t limit;
  size_t max_block;
} tv_allocator_usage;

// A `limit` of 0 means tv_memory_limit(), and a `max_block` of 0 means the limit.
TV_MUST_USE tv_status tv_allocator_create(size_t limit, size_t max_block, tv_allocator **out_allocator);
tv_allocator *tv_allocator_retain(tv_allocator *allocator);
void tv_allocator_release(tv_allocator *allocator);

// Tells, without allocating, whether a block of this size is within the limits. NULL has only the process's.
TV_MUST_USE tv_status tv_allocator_check(const tv_allocator *allocator, size_t size);
// The same for blocks that are needed at one time, and have this size together.
TV_MUST_USE tv_status tv_allocator_check_total(const tv_allocator *allocator, size_t size);
// The blob is aligned to TV_ALIGNMENT, is not zeroed, and may outlive the caller's reference to the
// allocator. With a NULL allocator this is tv_blob_allocate.
TV_MUST_USE tv_status tv_allocator_lease(tv_allocator *allocator, size_t size, tv_blob **out_blob);
// Counts memory from elsewhere against the limit, until it is refunded. Both accept NULL.
TV_MUST_USE tv_status tv_allocator_charge(tv_allocator *allocator, size_t size);
void tv_allocator_refund(tv_allocator *allocator, size_t size);

// Its companion for the arrays that callers get, which recycles them once they are dropped. It is borrowed,
// and trimmed with the allocator. NULL gives NULL. Until a result is handed over or dropped, it is charged to
// the allocator, unless it is as small as a scalar.
tv_allocator *tv_allocator_for_results(const tv_allocator *allocator);
static inline size_t tv_result_charge(size_t size) {
  return size > TV_ALIGNMENT ? size : 0;
}
// For a blob that its run is done with. Ignores NULL, and blobs from elsewhere.
void tv_allocator_hand_over(tv_blob *result);
bool tv_allocator_has_lent(const tv_allocator *allocator, const tv_blob *blob);
void tv_allocator_trim(tv_allocator *allocator);
tv_allocator_usage tv_allocator_get_usage(tv_allocator *allocator);
