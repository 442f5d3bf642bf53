// Places blocks of known size and lifetime in one arena, so that blocks alive together never overlap.
#pragma once

#include <stddef.h>

#include "base/status.h"

typedef struct tv_block {
  size_t bytes;  // A multiple of TV_ALIGNMENT. Empty blocks are ignored.
  int first;     // The block is in use from this moment through `last`.
  int last;
  size_t offset;  // The result.
} tv_block;

typedef struct tv_arena_size {
  size_t bytes;
  size_t live_bytes;  // The most that is in use at one moment.
} tv_arena_size;

// The blocks come in order of `first`.
TV_MUST_USE tv_status tv_arena_place(tv_block *blocks, int count, tv_arena_size *out_size);
