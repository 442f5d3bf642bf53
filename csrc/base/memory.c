#include "base/memory.h"

#include <errno.h>
#include <pthread.h>
#include <stdatomic.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <sys/resource.h>
#include <unistd.h>
#ifdef __GLIBC__
#include <malloc.h>
#endif

#include "base/system_file.h"

#ifdef __linux__
#include <sys/sysinfo.h>
#endif

static _Atomic int64_t allocations_until_failure = -1;
static _Atomic int64_t live_blocks;

int64_t tv_memory_live_blocks(void) {
  return atomic_load(&live_blocks);
}

static void *counted(void *memory, int change) {
  atomic_fetch_add_explicit(&live_blocks, memory != NULL ? change : 0, memory_order_relaxed);
  return memory;
}

int64_t tv_memory_fail_after(int64_t count) {
  return atomic_exchange(&allocations_until_failure, count);
}

static bool may_allocate(size_t count, size_t size) {
  if (atomic_load_explicit(&allocations_until_failure, memory_order_relaxed) >= 0 &&
      atomic_fetch_sub(&allocations_until_failure, 1) == 0) {
    errno = ENOMEM;
    return false;
  }
  size_t bytes = 0;
  return !__builtin_mul_overflow(count, size, &bytes) && bytes <= PTRDIFF_MAX;
}

static size_t at_least_one(size_t bytes) {
  return bytes > 0 ? bytes : 1;
}

void *tv_allocate(size_t count, size_t size) {
  return may_allocate(count, size) ? counted(calloc(1, at_least_one(count * size)), 1) : NULL;
}

void *tv_allocate_aligned(size_t bytes) {
  void *memory = NULL;
  if (!may_allocate(1, bytes) || posix_memalign(&memory, TV_ALIGNMENT, at_least_one(bytes)) != 0) {
    return NULL;
  }
  return counted(memory, 1);
}

void *tv_reallocate(void *memory, size_t count, size_t size) {
  const bool is_new = memory == NULL;
  return may_allocate(count, size) ? counted(realloc(memory, at_least_one(count * size)), is_new) : NULL;
}

void tv_free(void *memory) {
  if (memory != NULL) {
    free(counted(memory, -1));
  }
}

static size_t whole_pages(size_t bytes) {
  size_t page = (size_t)sysconf(_SC_PAGESIZE);
  return (at_least_one(bytes) + page - 1) / page * page;
}

void *tv_pages_map(size_t bytes) {
  if (!may_allocate(1, bytes)) {
    return NULL;
  }
  // A huge page must be aligned to its size, so map one more and cut off both ends.
  size_t length = whole_pages(bytes);
  size_t slack = length >= TV_HUGE_PAGE ? TV_HUGE_PAGE : 0;
  char *start = mmap(NULL, length + slack, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  if (start == MAP_FAILED) {
    return NULL;
  }
  if (slack == 0) {
    return start;
  }
  size_t before = -(uintptr_t)start % TV_HUGE_PAGE;
  if (before > 0) {
    (void)munmap(start, before);
  }
  (void)munmap(start + before + length, slack - before);
#ifdef MADV_HUGEPAGE
  (void)madvise(start + before, length, MADV_HUGEPAGE);
#endif
  return start + before;
}

void *tv_pages_map_sparse(size_t bytes) {
  if (!may_allocate(1, bytes)) {
    return NULL;
  }
  const int flags = MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE;
  void *pages = mmap(NULL, whole_pages(bytes), PROT_READ | PROT_WRITE, flags, -1, 0);
  if (pages == MAP_FAILED) {
    return NULL;
  }
#ifdef MADV_NOHUGEPAGE
  (void)madvise(pages, whole_pages(bytes), MADV_NOHUGEPAGE);
#endif
  return pages;
}

void tv_heap_trim(void) {
#ifdef __GLIBC__
  (void)malloc_trim(0);
#endif
}

void tv_pages_discard(void *memory, size_t bytes) {
  const size_t page = whole_pages(1);
  const size_t before = -(uintptr_t)memory % page;
  if (bytes >= before + page) {
    (void)madvise((char *)memory + before, (bytes - before) / page * page, MADV_DONTNEED);
  }
}

void tv_pages_unmap(void *pages, size_t bytes) {
  if (pages != NULL) {
    (void)munmap(pages, whole_pages(bytes));
  }
}

static size_t machine_limit;

static int64_t read_cgroup_limit(const char *folder) {
  int64_t limit = tv_system_number(tv_system_read("%s/memory.max", folder).text);
  return limit > 0 ? limit : tv_system_number(tv_system_read("%s/memory.limit_in_bytes", folder).text);
}

static void find_machine_limit(void) {
  long pages = sysconf(_SC_PHYS_PAGES);
  machine_limit = pages > 0 ? (size_t)pages * whole_pages(1) : PTRDIFF_MAX;
#ifdef __linux__
  struct sysinfo system;
  if (sysinfo(&system) == 0) {
    machine_limit = ((size_t)system.totalram + system.totalswap) * system.mem_unit;
  }
#endif
  size_t cgroup_limit = (size_t)tv_cgroup_least("", "memory", read_cgroup_limit);
  if (cgroup_limit > 0 && cgroup_limit < machine_limit) {
    machine_limit = cgroup_limit;
  }
}

size_t tv_memory_limit(void) {
  static pthread_once_t once = PTHREAD_ONCE_INIT;
  (void)pthread_once(&once, find_machine_limit);
  struct rlimit address_space;
  if (getrlimit(RLIMIT_AS, &address_space) == 0 && address_space.rlim_cur < machine_limit) {
    return (size_t)address_space.rlim_cur;
  }
  return machine_limit;
}

tv_status tv_memory_check(size_t bytes) {
  // No process runs in less than a huge page, so small requests save the system call.
  if (bytes < TV_HUGE_PAGE || bytes <= tv_memory_limit()) {
    return TV_OK;
  }
  return tv_fail(TV_LIMIT_ERROR, "%zu bytes are needed, but this process may use only %zu", bytes,
                 tv_memory_limit());
}
