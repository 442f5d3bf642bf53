// The thread pool.
//
// A run enters the pool once and gets a team: its own thread, plus the pool's workers if nobody else has
// them. Workers spin between the parallel loops of a run and sleep soon after it. Each takes a contiguous
// share of a loop's tasks, so that consecutive steps find their data in the same core's cache, and then
// steals from the others.
#pragma once

#include <stdint.h>

#include "base/affinity.h"
#include "base/status.h"

typedef struct tv_pool tv_pool;

// `threads` counts the caller. `cores` may be NULL; otherwise the team runs only on those. Workers start on
// first need, and again after a fork.
TV_MUST_USE tv_status tv_pool_create(int threads, const int *cores, int core_count, tv_pool **out_pool);
void tv_pool_destroy(tv_pool *pool);

typedef struct tv_team {
  tv_pool *pool;  // NULL when the caller computes alone.
  int size;
  // Optional. Called on the caller's thread now and then, between the tasks of a loop and from
  // tv_team_check, to look for a deadline or a signal. An error ends the loop early and stays in
  // `interruption`; until tv_team_check hands it over, further loops do nothing.
  tv_status (*poll)(void *context);
  void *poll_context;
  tv_status interruption;
} tv_team;

// Never waits. Sets `pool` and `size`, the caller's affinity if the pool has cores, and the floating-point
// mode that all workers share (round to nearest, denormals kept, exceptions masked). `pool` may be NULL.
// Leaving restores the caller's affinity and mode from `saved`.
typedef struct tv_thread_settings {
  uint64_t float_mode;
  bool pinned;
  tv_core_set cores;
} tv_thread_settings;
tv_thread_settings tv_team_enter(tv_team *team, tv_pool *pool);
void tv_team_leave(tv_team *team, tv_thread_settings saved);

// Polls, and hands over the interruption if there is one. A long serial loop calls it now and then.
TV_MUST_USE tv_status tv_team_check(tv_team *team);

// Everywhere below, a NULL team is the caller alone.
static inline int tv_team_size(const tv_team *team) {
  return team ? team->size : 1;
}

// Runs task(context, index, worker) for every index below `count`; `worker` is below the team's size. Loops
// do not nest. Results must not depend on the team's size, so never split one sum by it.
typedef void (*tv_task)(void *context, int64_t index, int worker);
void tv_parallel_for(tv_team *team, int64_t count, tv_task task, void *context);

// The same over pieces [begin, end) of `count` items, each about `cost` simple operations (one for an
// element that is added or copied). Work too small to pay for a hand-over stays on the caller.
typedef void (*tv_range_task)(void *context, int64_t begin, int64_t end, int worker);
void tv_parallel_range(tv_team *team, int64_t count, int64_t cost, tv_range_task task, void *context);
