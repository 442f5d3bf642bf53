// Working memory for runs: arenas, and values whose size depends on data. Thread-safe and safe across fork.
//
// Released blocks are kept for the next request, since touching fresh pages costs as much as a small model's
// whole run. A run's first request, if no kept block fits it, gives all kept blocks back, so models that take
// turns need the largest of their arenas and not the sum. Later requests keep up to twice the peak in use.
#pragma once

#include "base/blob.h"

typedef struct tv_allocator tv_allocator;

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
// The blob is aligned to TV_ALIGNMENT, is not zeroed, and may outlive the caller's reference to the
// allocator. With a NULL allocator this is tv_blob_allocate.
TV_MUST_USE tv_status tv_allocator_lease(tv_allocator *allocator, size_t size, tv_blob **out_blob);
// Its companion for the arrays that callers get, which recycles them once they are dropped. Each is subject
// to the limits, but they are not counted. It is borrowed, and trimmed with the allocator. NULL gives NULL.
tv_allocator *tv_allocator_for_results(const tv_allocator *allocator);
bool tv_allocator_has_lent(const tv_allocator *allocator, const tv_blob *blob);
void tv_allocator_trim(tv_allocator *allocator);
tv_allocator_usage tv_allocator_get_usage(tv_allocator *allocator);
