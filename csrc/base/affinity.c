#include "base/affinity.h"

#include <sched.h>
#include <unistd.h>

#include "base/checked.h"
#include "base/lock.h"

enum { THIS_THREAD = 0, WORD_COUNT = TV_MAX_CORES / 64 };

static _Thread_local struct {
  int count;
  unsigned generation;  // A forked child starts without pins, whatever its parent was doing.
  tv_core_set own;
} pins;

int tv_core_set_count(const tv_core_set *set) {
  int count = 0;
  for (int word = 0; word < WORD_COUNT; word++) {
    count += __builtin_popcountll(set->words[word]);
  }
  return count;
}

static tv_core_set cores_of(pid_t thread) {
  tv_core_set cores = {{0}};
#ifdef __linux__
  if (sched_getaffinity(thread, sizeof cores, (cpu_set_t *)&cores) == 0) {
    return cores;
  }
#else
  (void)thread;
#endif
  int64_t count = tv_clamp(sysconf(_SC_NPROCESSORS_ONLN), 1, TV_MAX_CORES);
  for (int core = 0; core < count; core++) {
    tv_core_set_add(&cores, core);
  }
  return cores;
}

tv_core_set tv_affinity_get(void) {
  return cores_of(THIS_THREAD);
}

void tv_affinity_set(const tv_core_set *cores) {
#ifdef __linux__
  // This fails only if all of the cores have been taken away since, and then any core is better than none.
  (void)sched_setaffinity(0, sizeof *cores, (const cpu_set_t *)cores);
#else
  (void)cores;
#endif
}

static bool is_pinned(void) {
  return pins.count > 0 && pins.generation == tv_fork_generation();
}

tv_core_set tv_affinity_narrow(const tv_core_set *wanted) {
  tv_core_set allowed = is_pinned() ? pins.own : tv_affinity_get();
  uint64_t lacking = 0;
  for (int word = 0; word < WORD_COUNT; word++) {
    lacking |= wanted->words[word] & ~allowed.words[word];
  }
  if (lacking == 0) {
    return *wanted;
  }
  tv_core_set left = cores_of(getpid());
  for (int word = 0; word < WORD_COUNT; word++) {
    allowed.words[word] |= left.words[word];
    left.words[word] = allowed.words[word] & wanted->words[word];
  }
  return tv_core_set_count(&left) > 0 ? left : allowed;
}

tv_core_set tv_affinity_pin(const tv_core_set *cores) {
  const tv_core_set before = tv_affinity_get();
  if (!is_pinned()) {
    pins.count = 0;
    pins.generation = tv_fork_generation();
    pins.own = before;
  }
  pins.count++;
  const tv_core_set narrowed = tv_affinity_narrow(cores);
  tv_affinity_set(&narrowed);
  return before;
}

void tv_affinity_unpin(const tv_core_set *before) {
  tv_affinity_set(is_pinned() && --pins.count == 0 ? &pins.own : before);
}
