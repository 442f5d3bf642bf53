// Memory for packed weights. Large blocks lie in huge pages in the order in which they were asked for, which
// is the order in which they are read, and yet each gives its pages back when it is released.
#pragma once

#include "base/blob.h"

// Zero-initialise it. Its blocks may outlive it.
typedef struct tv_weight_memory {
  tv_blob *chunk;
  size_t used;   // Of the chunk.
  size_t total;  // Of all blocks so far.
} tv_weight_memory;

// Zeroed, and aligned to TV_ALIGNMENT.
TV_MUST_USE tv_status tv_weight_memory_allocate(tv_weight_memory *memory, size_t bytes, tv_blob **out_block);
void tv_weight_memory_free(tv_weight_memory *memory);
