// A region hands out memory that is all freed together. Graphs, programs and plans each live in one, which
// is why their error paths have so little to clean up.
#pragma once

#include <stddef.h>

// Zero-initialise it. Not thread-safe.
typedef struct tv_region {
  struct tv_region_block *blocks;
  char *next;
  size_t available;
  size_t reserved;                // Bytes taken from the heap.
  struct tolva_allocator *payer;  // Optional. It is charged for those, until the region is freed.
} tv_region;

// A region that uses up `buffer`, typically on the stack and aligned to 16 bytes, before it turns to the
// heap.
tv_region tv_region_over(void *buffer, size_t size);

// These return NULL only when memory runs out. Results are aligned to 16 bytes.
void *tv_region_allocate(tv_region *region, size_t count, size_t size);  // Zeroed.
void *tv_region_copy(tv_region *region, const void *items, size_t count, size_t size);
char *tv_region_text(tv_region *region, const char *text, size_t length);  // Adds a terminator.
char *tv_region_format(tv_region *region, const char *format, ...) __attribute__((format(printf, 2, 3)));

#define TV_REGION_NEW(region, type, count) ((type *)tv_region_allocate(region, (size_t)(count), sizeof(type)))

// Leaves the region empty and usable.
void tv_region_free(tv_region *region);
