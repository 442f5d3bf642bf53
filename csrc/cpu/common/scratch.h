// For a kernel that divides the team's scratch memory into areas.
#pragma once

#include "backend/kernel.h"
#include "base/checked.h"
#include "base/memory.h"

// Adds an area after those that there are, and returns its offset, which is a multiple of TV_ALIGNMENT.
static inline size_t tv_scratch_reserve(tv_resize *resize, size_t bytes) {
  const size_t offset = (size_t)tv_round_up((int64_t)resize->scratch_bytes, TV_ALIGNMENT);
  resize->scratch_bytes = offset + bytes;
  return offset;
}
