// The insides of a pool, for the three files that implement threads.h: thread_pool.c starts and stops the
// workers, thread_team.c lends them to a run and interrupts it, and thread_loop.c shares out its loops.
//
// Only the caller polls. What it finds reaches the workers as an order, which they read between tasks and
// whenever a long task asks whether to stop.
#pragma once

#include "base/clock.h"
#include "base/lock.h"
#include "base/memory.h"
#include "base/threads.h"
#include "base/wait.h"

// The values of a pool's `alarm`, and of its `order`.
enum { TV_POOL_AWAKE, TV_POOL_SOME_ASLEEP, TV_POOL_CLOSING };
enum { TV_POOL_GO_ON, TV_POOL_PAUSE, TV_POOL_STOP };

typedef struct tv_pool_loop {
  tv_task task;
  void *context;
  int64_t first;  // Added to the 32-bit indices of the shares.
} tv_pool_loop;

typedef struct tv_pool_share {
  _Alignas(2 * TV_ALIGNMENT) _Atomic uint64_t range;  // Processors fetch cache lines in pairs.
  atomic_uint number;
  tv_pool_loop loop;
  _Alignas(TV_ALIGNMENT) atomic_bool is_busy;  // The owner may be reading the caller's stack.
} tv_pool_share;

typedef struct tv_pool_worker {
  tv_pool *pool;
  int index;
  pthread_t thread;
} tv_pool_worker;

struct tv_pool {
  int size;
  bool pins;
  tv_core_set cores;
  // These two change only while there are no workers.
  int members;  // At most `size`.
  tv_core_set worker_cores;
  void *memory;             // Of `shares`.
  tv_pool_share *shares;    // The first is the caller's.
  tv_pool_worker *workers;  // The first is unused.

  _Alignas(TV_ALIGNMENT) atomic_uint alarm;

  _Alignas(TV_ALIGNMENT) atomic_uint order;
  atomic_int paused;  // Of the busy workers.

  // The rest belongs to whoever holds `owner`.
  _Alignas(TV_ALIGNMENT) tv_lock owner;
  unsigned loop_number;
  unsigned generation;  // The fork generation in which the workers were started.
  int started;
  double next_affinity_read;

  _Alignas(TV_ALIGNMENT) _Atomic int64_t unfinished;
};

// Sees to it that the workers are this process's, and on cores that it still has. Each new one runs `serve`
// on its tv_pool_worker, until the alarm says that the pool is closing.
void tv_pool_muster(tv_pool *pool, void *(*serve)(void *worker));

// For a busy worker: waits out a pause, and tells whether to go on.
static inline bool tv_pool_obey(tv_pool *pool) {
  unsigned given = atomic_load(&pool->order);
  for (; given == TV_POOL_PAUSE; given = atomic_load(&pool->order)) {
    atomic_fetch_add(&pool->paused, 1);
    tv_wait_while(&pool->order, TV_POOL_PAUSE);
    atomic_fetch_sub(&pool->paused, 1);
  }
  return given == TV_POOL_GO_ON;
}

static inline bool tv_team_is_interrupted(const tv_team *team) {
  return team != NULL && team->interruption != TV_OK;
}

static inline void tv_team_poll(tv_team *team) {
  if (team->poll != NULL && team->interruption == TV_OK) {
    team->interruption = team->poll(team->poll_context);
    if (team->interruption != TV_OK && team->is_sharing) {
      atomic_store(&team->pool->order, TV_POOL_STOP);
    }
  }
}

// Polls if some milliseconds have passed since the last time. It costs a few nanoseconds, so loops ask after
// every task: quick tasks say nothing of the next, which may have to wait for fresh pages.
static inline void tv_team_poll_if_due(tv_team *team) {
  if (team == NULL || team->poll == NULL) {
    return;
  }
  const int64_t tick = tv_clock_tick();
  if (tick != team->polled_tick) {
    team->polled_tick = tick;
    tv_team_poll(team);
  }
}
