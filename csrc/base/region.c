#include "base/region.h"

#include <stdarg.h>
#include <stdio.h>
#include <string.h>

#include "base/allocator.h"
#include "base/checked.h"
#include "base/memory.h"
#include "base/poison.h"

// Blocks double from the smallest to the largest, so that a small region stays small.
enum { GRAIN = 16, SMALLEST_BLOCK = 1024, LARGEST_BLOCK = 64 * 1024 };

// AddressSanitizer sees overruns only between blocks, so under it every request gets its own.
enum { SHARES_BLOCKS = !TV_POISONS };

struct tv_region_block {
  struct tv_region_block *previous;
  _Alignas(GRAIN) char bytes[];
};

static char *add_block(tv_region *region, size_t size) {
  tv_status refusal = tv_allocator_charge(region->payer, sizeof(struct tv_region_block) + size);
  if (refusal != TV_OK) {
    tv_status_free(refusal);
    return NULL;
  }
  struct tv_region_block *block = tv_allocate(1, sizeof *block + size);
  if (block == NULL) {
    tv_allocator_refund(region->payer, sizeof *block + size);
    return NULL;
  }
  block->previous = region->blocks;
  region->blocks = block;
  region->reserved += sizeof *block + size;
  return block->bytes;
}

tv_region tv_region_over(void *buffer, size_t size) {
  return (tv_region){.next = buffer, .available = SHARES_BLOCKS ? size : 0};
}

void *tv_region_allocate(tv_region *region, size_t count, size_t size) {
  size_t bytes = 0;
  if (__builtin_mul_overflow(count, size, &bytes) || bytes > PTRDIFF_MAX) {
    return NULL;
  }
  size_t rounded = bytes > 0 ? (bytes + GRAIN - 1) / GRAIN * GRAIN : GRAIN;
  if (rounded > region->available) {
    size_t block_size = (size_t)tv_clamp((int64_t)region->reserved, SMALLEST_BLOCK, LARGEST_BLOCK);
    // A large request gets a block of its own, and what is left of the current one stays in use.
    if (!SHARES_BLOCKS || rounded > block_size / 4) {
      return add_block(region, bytes);
    }
    char *fresh = add_block(region, block_size);
    if (fresh == NULL) {
      return NULL;
    }
    region->next = fresh;
    region->available = block_size;
  }
  void *memory = region->next;
  region->next += rounded;
  region->available -= rounded;
  return memset(memory, 0, bytes);
}

void *tv_region_copy(tv_region *region, const void *items, size_t count, size_t size) {
  void *copy = tv_region_allocate(region, count, size);
  if (copy != NULL && count * size > 0) {
    memcpy(copy, items, count * size);
  }
  return copy;
}

char *tv_region_text(tv_region *region, const char *text, size_t length) {
  char *copy = length < SIZE_MAX ? tv_region_allocate(region, length + 1, 1) : NULL;
  if (copy != NULL && length > 0) {
    memcpy(copy, text, length);
  }
  return copy;
}

char *tv_region_format(tv_region *region, const char *format, ...) {
  va_list arguments;
  va_start(arguments, format);
  int length = vsnprintf(NULL, 0, format, arguments);
  va_end(arguments);
  char *text = length >= 0 ? tv_region_allocate(region, (size_t)length + 1, 1) : NULL;
  if (text != NULL) {
    va_start(arguments, format);
    (void)vsnprintf(text, (size_t)length + 1, format, arguments);
    va_end(arguments);
  }
  return text;
}

void tv_region_free(tv_region *region) {
  // The region may itself live in one of its blocks, so it is cleared first.
  struct tv_region_block *block = region->blocks;
  tv_allocator_refund(region->payer, region->reserved);
  *region = (tv_region){.payer = region->payer};
  while (block != NULL) {
    struct tv_region_block *previous = block->previous;
    tv_free(block);
    block = previous;
  }
}
