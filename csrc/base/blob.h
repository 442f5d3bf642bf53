// Reference-counted bytes. Counting is thread-safe.
#pragma once

#include <stdatomic.h>
#include <stddef.h>

#include "base/status.h"

typedef struct tv_blob {
  atomic_long references;
  void *data;
  size_t size;
  // Runs when the last reference goes, on any thread, and frees this struct too.
  void (*destroy)(struct tv_blob *blob);
} tv_blob;

// Not zeroed; aligned to TV_ALIGNMENT. A size past tv_memory_limit() is a TV_LIMIT_ERROR.
TV_MUST_USE tv_status tv_blob_allocate(size_t size, tv_blob **out_blob);
// Zeroed, and only the pages that are written take memory.
TV_MUST_USE tv_status tv_blob_allocate_sparse(size_t size, tv_blob **out_blob);
// Wraps memory that somebody else owns. `release(owner)` runs exactly once, also if this call fails.
TV_MUST_USE tv_status tv_blob_wrap(void *data, size_t size, void (*release)(void *owner), void *owner,
                                   tv_blob **out_blob);

// Some of another blob's bytes. Retains that blob.
TV_MUST_USE tv_status tv_blob_slice(tv_blob *whole, size_t offset, size_t size, tv_blob **out_blob);

// Both accept NULL.
tv_blob *tv_blob_retain(tv_blob *blob);
void tv_blob_release(tv_blob *blob);
// The same, but the last reference gives the pages back to the system, where the heap would keep them idle.
// For weights, of which many are freed between others that stay.
void tv_blob_release_pages(tv_blob *blob);
