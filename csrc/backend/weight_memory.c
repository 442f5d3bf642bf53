#include "backend/weight_memory.h"

#include <string.h>

#include "base/allocator.h"
#include "base/checked.h"
#include "base/memory.h"

// Below this, a block comes from the heap, so that a tiny model does not occupy a huge page.
#define SMALL_BLOCK_BYTES ((size_t)64 << 10)
// Chunks double up to this size. Their unused ends are never touched, and so cost only address space.
#define LARGEST_CHUNK_BYTES ((int64_t)64 << 20)

static void release_block(void *slice) {
  tv_blob_release_pages(slice);
}

tv_status tv_weight_memory_allocate(tv_weight_memory *memory, size_t bytes, tv_blob **out_block) {
  TV_TRY(tv_allocator_check(NULL, bytes));
  bytes = (size_t)tv_round_up((int64_t)bytes, TV_ALIGNMENT);
  const size_t available = memory->chunk ? memory->chunk->size - memory->used : 0;
  memory->total += bytes;
  if (bytes < SMALL_BLOCK_BYTES && bytes >= available) {
    TV_TRY(tv_blob_allocate(bytes, out_block));
    memset((*out_block)->data, 0, bytes);
    return TV_OK;
  }
  if (bytes > available) {
    const int64_t wanted =
        tv_max((int64_t)bytes, tv_min((int64_t)(memory->total - bytes), LARGEST_CHUNK_BYTES));
    tv_weight_memory_free(memory);
    // A blob of a huge page or more has fresh pages, which are zero.
    TV_TRY(tv_blob_allocate((size_t)tv_round_up(wanted, TV_HUGE_PAGE), &memory->chunk));
  }
  tv_blob *slice = NULL;
  TV_TRY(tv_blob_slice(memory->chunk, memory->used, bytes, &slice));
  memory->used += bytes;
  return tv_blob_wrap(slice->data, bytes, release_block, slice, out_block);
}

void tv_weight_memory_free(tv_weight_memory *memory) {
  tv_blob_release(memory->chunk);
  memory->chunk = NULL;
  memory->used = 0;
}
