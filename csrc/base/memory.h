// The heap. Everything allocates through here, so that tests can make any one allocation fail.
#pragma once

#include <stddef.h>
#include <stdint.h>

#include "base/status.h"

// A cache line, and the widest vector.
#define TV_ALIGNMENT 64
#define TV_HUGE_PAGE ((size_t)2 << 20)

#define TV_COUNT_OF(array) (sizeof(array) / sizeof((array)[0]))

// These return NULL on failure or overflow, and never for a size of zero. tv_free releases all three.
void *tv_allocate(size_t count, size_t size);                  // Zeroed.
void *tv_allocate_aligned(size_t bytes);                       // Not zeroed; aligned to TV_ALIGNMENT.
void *tv_reallocate(void *memory, size_t count, size_t size);  // On failure `memory` stays valid.
void tv_free(void *memory);

// Gives the heap's free pages back to the system, where the C library can. It may take milliseconds.
void tv_heap_trim(void);

// Zeroed pages straight from the kernel, huge ones where the size allows. Unmapping gives them back at once.
void *tv_pages_map(size_t bytes);
// The same, for a range of which little is ever touched: small pages, with no memory set aside for them.
void *tv_pages_map_sparse(size_t bytes);
void tv_pages_unmap(void *pages, size_t bytes);
// Gives back the whole pages within any range of the process's own memory. Their contents are lost.
void tv_pages_discard(void *memory, size_t bytes);

// The memory that this process may use: the least of RAM plus swap, its cgroup's limit and RLIMIT_AS.
size_t tv_memory_limit(void);
// A TV_LIMIT_ERROR if one block of that size is past the limit.
TV_MUST_USE tv_status tv_memory_check(size_t bytes);

// For tests: lets `count` allocations succeed, then fails one. A negative count switches this off. Returns
// what was left of the previous count, negative if that failure has happened.
int64_t tv_memory_fail_after(int64_t count);
// For tests: how many blocks of the heap have been allocated and not freed.
int64_t tv_memory_live_blocks(void);
