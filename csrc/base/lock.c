// A held lock stores the fork generation of its holder, above one bit that says whether anybody sleeps on it.
// Any other state is free: zero, or what a thread of some ancestor left behind.
#include "base/lock.h"

#include <pthread.h>

#include "base/wait.h"

// Most locks are held for less time than a system call takes.
enum { HAS_SLEEPERS = 1, SPINS_BEFORE_SLEEP = 100 };

static atomic_uint generation = 1;

static void count_fork(void) {
  atomic_fetch_add(&generation, 1);
}

__attribute__((constructor)) static void watch_forks(void) {
  (void)pthread_atfork(NULL, NULL, count_fork);
}

unsigned tv_fork_generation(void) {
  return atomic_load_explicit(&generation, memory_order_relaxed);
}

bool tv_lock_try_acquire(tv_lock *lock) {
  unsigned holder = tv_fork_generation();
  unsigned state = atomic_load_explicit(&lock->state, memory_order_relaxed);
  return state >> 1 != holder && atomic_compare_exchange_strong(&lock->state, &state, holder << 1);
}

void tv_lock_acquire(tv_lock *lock) {
  for (int spin = 0; spin < SPINS_BEFORE_SLEEP; spin++) {
    if (tv_lock_try_acquire(lock)) {
      return;
    }
    tv_wait_pause();
  }
  unsigned holder = tv_fork_generation();
  unsigned contended = holder << 1 | HAS_SLEEPERS;
  while (atomic_exchange(&lock->state, contended) >> 1 == holder) {
    tv_wait_while(&lock->state, contended);
  }
}

void tv_lock_release(tv_lock *lock) {
  if (atomic_exchange(&lock->state, 0) & HAS_SLEEPERS) {
    tv_wake_all(&lock->state);
  }
}
