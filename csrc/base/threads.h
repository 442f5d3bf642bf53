// The thread pool.
//
// A run enters the pool once and gets a team: its own thread, plus the pool's workers if nobody else has
// them. Workers spin between the parallel loops of a run and sleep soon after it. Each takes a contiguous
// share of a loop's tasks, so that consecutive steps find their data in the same core's cache, and then
// steals from the others.
//
// A run can be interrupted at any time. The loops here look for that between their tasks, so a kernel whose
// tasks each take some milliseconds at most has nothing to do. Any other work that can grow long, inside a
// task or outside of one, keeps a tv_pace. An interrupted loop leaves its results unwritten, so a kernel that
// would read them as sizes, indices or pointers calls tv_team_outcome first.
#pragma once

#include <pthread.h>
#include <stdint.h>

#include "base/affinity.h"
#include "base/status.h"

typedef struct tv_pool tv_pool;

// `threads` counts the caller. `cores` may be NULL; otherwise the team runs only on those. Workers start on
// first need, and again after a fork. If the process is later confined to fewer cores, so are the workers,
// and a pool that had a core for each thread starts only as many as still have one.
TV_MUST_USE tv_status tv_pool_create(int threads, const int *cores, int core_count, tv_pool **out_pool);
void tv_pool_destroy(tv_pool *pool);

typedef struct tv_team {
  tv_pool *pool;  // NULL when the caller computes alone.
  int size;
  // Optional. Called on the caller's thread every few milliseconds, to look for a deadline or a signal. An
  // error ends the loop early and stays in `interruption`; until tv_team_check hands it over, further loops
  // do nothing.
  tv_status (*poll)(void *context);
  void *poll_context;
  tv_status interruption;
  bool is_sharing;  // A loop is under way on the workers.

  // Private.
  bool has_shared;
  pthread_t caller;
  int64_t polled_tick;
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

// Workers read the caller's stack, so a poll that runs code which may move that stack, as a switch of
// greenlets does, brackets it with these. Pausing returns once every worker stands still.
void tv_team_pause(tv_team *team);
void tv_team_resume(tv_team *team);

// Everywhere below, a NULL team is the caller alone.

// Polls, and hands over the interruption if there is one. Not for use inside a task.
TV_MUST_USE tv_status tv_team_check(tv_team *team);

// The same without polling, for use right after a loop.
TV_MUST_USE static inline tv_status tv_team_outcome(tv_team *team) {
  return team != NULL && team->interruption != TV_OK ? tv_team_check(team) : TV_OK;
}

// Whether the run is interrupted, so that the work in hand may be left unfinished. Any member may ask, inside
// a task too, but with no lock held. The interruption stays with the team, where the engine finds it.
bool tv_team_stops(tv_team *team);

// For a task that runs loops of its own, on its own thread: a team of one, which is interrupted when `whole`
// is. Disband it afterwards.
tv_team tv_team_of_one(tv_team *whole);
void tv_team_disband(tv_team *alone);

// Lets one thread ask tv_team_stops once in so many simple operations, where asking every time would cost too
// much. It starts as `tv_pace pace = {.team = team}`.
typedef struct tv_pace {
  tv_team *team;
  int64_t spent;
} tv_pace;

enum { TV_PACE_COST = 1 << 17 };

// Counts work, and tells whether to stop. Once it has said so, it always does.
static inline bool tv_pace_stops(tv_pace *pace, int64_t cost) {
  pace->spent += cost;
  if (__builtin_expect(pace->spent < TV_PACE_COST, 1)) {
    return false;
  }
  const bool stops = tv_team_stops(pace->team);
  pace->spent = stops ? TV_PACE_COST : 0;
  return stops;
}

// How many of the items that are left to do next, each of that cost: none if it is time to stop.
static inline int64_t tv_pace_take(tv_pace *pace, int64_t left, int64_t cost) {
  const int64_t most = cost < TV_PACE_COST ? TV_PACE_COST / (cost > 1 ? cost : 1) : 1;
  const int64_t taken = left < most ? left : most;
  return taken <= 0 || tv_pace_stops(pace, taken * cost) ? 0 : taken;
}

// A loop over `count` items in pieces, of `length` items from `first` on, for work that is too fine to be
// counted item by item.
// NOLINTBEGIN(bugprone-macro-parentheses): `first` and `length` are being declared.
#define TV_FOR_PIECES(first, length, count, cost, pace)                                             \
  for (int64_t first = 0, length = 0; ((length) = tv_pace_take(pace, (count) - (first), cost)) > 0; \
       (first) += (length))
// NOLINTEND(bugprone-macro-parentheses)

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
