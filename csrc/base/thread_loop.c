// A loop is handed over by writing one cache line per thread, its share: the task, a range of indices, and
// the loop's number, on which that thread spins. Owners claim indices from the front of a share and thieves
// from the back, each with one compare-and-swap.
//
// The loop ends when its tasks are counted as finished, not when the workers have reported, so a worker that
// is asleep, descheduled, never started or lost in a fork delays nobody: its share is stolen. A thread reads
// the task only after it has claimed an index. The loop cannot end before that index is finished, so what it
// reads is current, however long ago it began to look.
#include <sched.h>

#include "base/checked.h"
#include "base/float_mode.h"
#include "base/thread_pool.h"

// Bridges the serial steps of a run and the gap between two runs in a loop; an idle model soon uses no CPU.
static const double SPIN_SECONDS = 0.8e-3;

enum {
  // Some microseconds. Then the core is offered to whoever else wants it: perhaps the thread waited for.
  SPINS_PER_YIELD = 256,
  // In simple operations. The least pays for a hand-over; the most keeps polls some milliseconds apart.
  LEAST_PIECE_COST = 1 << 14,
  MOST_PIECE_COST = 1 << 21,
  // Lets the others make up for a thread that starts late.
  PIECES_PER_THREAD = 4,
  // Pieces of many items start at a multiple of this, so that threads share no vector or cache line.
  PIECE_GRAIN = 64,
};

static uint64_t make_range(uint64_t begin, uint64_t end) {
  return end << 32 | begin;
}

static bool claim(tv_pool_share *from, bool own, int64_t *out_index) {
  uint64_t range = atomic_load_explicit(&from->range, memory_order_relaxed);
  for (;;) {
    uint32_t begin = (uint32_t)range;
    uint32_t end = (uint32_t)(range >> 32);
    if (begin == end) {
      return false;
    }
    uint64_t rest = own ? make_range(begin + 1, end) : make_range(begin, end - 1);
    if (atomic_compare_exchange_weak(&from->range, &range, rest)) {
      *out_index = from->loop.first + (own ? begin : end - 1);
      return true;
    }
  }
}

static void count_finished(tv_pool *pool, int64_t finished) {
  if (finished > 0) {
    atomic_fetch_sub(&pool->unfinished, finished);
  }
}

// Runs tasks until no share has any left, or the run is interrupted. Only the caller has a team.
static void work(tv_pool *pool, int self, tv_team *team) {
  int64_t finished = 0;
  for (int offset = 0; offset < pool->members; offset++) {
    int owner = self + offset;
    tv_pool_share *from = &pool->shares[owner < pool->members ? owner : owner - pool->members];
    int64_t index = 0;
    while ((team != NULL ? !tv_team_is_interrupted(team) : tv_pool_obey(pool)) &&
           claim(from, offset == 0, &index)) {
      from->loop.task(from->loop.context, index, self);
      finished++;
      tv_team_poll_if_due(team);
    }
  }
  count_finished(pool, finished);
}

static void drop_unclaimed(tv_pool *pool) {
  for (int i = 0; i < pool->members; i++) {
    uint64_t range = atomic_exchange(&pool->shares[i].range, 0);
    count_finished(pool, (int64_t)(range >> 32) - (uint32_t)range);
  }
}

// Tells whether the share got a new loop before it was time to sleep.
static bool spin_for_loop(const tv_pool_share *own, unsigned seen) {
  double deadline = 0;
  for (;;) {
    for (int spin = 0; spin < SPINS_PER_YIELD; spin++) {
      if (atomic_load_explicit(&own->number, memory_order_relaxed) != seen) {
        return true;
      }
      tv_wait_pause();
    }
    double now = tv_clock_now();
    if (deadline == 0) {
      deadline = now + SPIN_SECONDS;
    } else if (now > deadline) {
      return false;
    }
    (void)sched_yield();
  }
}

static void sleep_for_loop(tv_pool *pool, const tv_pool_share *own, unsigned seen) {
  while (atomic_load(&own->number) == seen) {
    unsigned state = TV_POOL_AWAKE;
    (void)atomic_compare_exchange_strong(&pool->alarm, &state, TV_POOL_SOME_ASLEEP);
    // Either this sees the new number, or the caller that wrote it sees the alarm.
    if (atomic_load(&own->number) == seen) {
      tv_wait_while(&pool->alarm, TV_POOL_SOME_ASLEEP);
    }
  }
}

static void *run_worker(void *argument) {
  const tv_pool_worker *self = argument;
  tv_pool *pool = self->pool;
  tv_pool_share *own = &pool->shares[self->index];
  tv_affinity_set(&pool->worker_cores);
  tv_float_mode_set(TV_STANDARD_FLOAT_MODE);
  for (;;) {
    unsigned seen = atomic_load(&own->number);
    if (atomic_load(&pool->alarm) == TV_POOL_CLOSING) {
      return NULL;
    }
    // Either the worker sees an order to pause, or the caller that gave it sees the worker busy.
    atomic_store(&own->is_busy, true);
    work(pool, self->index, NULL);
    atomic_store_explicit(&own->is_busy, false, memory_order_release);
    if (!spin_for_loop(own, seen)) {
      sleep_for_loop(pool, own, seen);
    }
  }
}

static void hand_over(tv_pool *pool, tv_pool_loop job, int64_t count) {
  atomic_store_explicit(&pool->unfinished, count, memory_order_relaxed);
  pool->loop_number++;
  // Rounding up gives the caller, which starts first, any odd task.
  uint64_t begin = 0;
  for (int i = 0; i < pool->members; i++) {
    uint64_t end = (uint64_t)tv_divide_up(count * (i + 1), pool->members);
    tv_pool_share *to = &pool->shares[i];
    to->loop = job;
    atomic_store_explicit(&to->range, make_range(begin, end), memory_order_release);
    atomic_store_explicit(&to->number, pool->loop_number, memory_order_release);
    begin = end;
  }
  if (atomic_exchange(&pool->alarm, TV_POOL_AWAKE) == TV_POOL_SOME_ASLEEP) {
    tv_wake_all(&pool->alarm);
  }
}

static void wait_for_workers(tv_team *team, unsigned generation) {
  tv_pool *pool = team->pool;
  // A signal handler that the poll ran may have forked, and in the child the workers' tasks never finish.
  for (uint64_t spin = 1; tv_fork_generation() == generation; spin++) {
    if (atomic_load_explicit(&pool->unfinished, memory_order_acquire) == 0) {
      return;
    }
    tv_wait_pause();
    if (spin % SPINS_PER_YIELD == 0) {
      tv_team_poll_if_due(team);
      (void)sched_yield();
    }
  }
  if (team->interruption == TV_OK) {
    team->interruption = tv_fail(TV_STOPPED, "the process forked in the middle of a step");
  }
}

static void run_together(tv_team *team, tv_pool_loop job, int64_t count) {
  tv_pool *pool = team->pool;
  const unsigned generation = tv_fork_generation();
  if (!team->has_shared || pool->generation != generation) {
    tv_pool_muster(pool, run_worker);
  }
  team->has_shared = team->is_sharing = true;
  hand_over(pool, job, count);
  work(pool, 0, team);
  if (tv_team_is_interrupted(team)) {
    drop_unclaimed(pool);
  }
  wait_for_workers(team, generation);
  if (tv_team_is_interrupted(team)) {
    atomic_store(&pool->order, TV_POOL_GO_ON);
  }
  team->is_sharing = false;
}

void tv_parallel_for(tv_team *team, int64_t count, tv_task task, void *context) {
  if (team != NULL && team->pool != NULL && count > 1) {
    for (int64_t first = 0; first < count && !tv_team_is_interrupted(team); first += INT32_MAX) {
      run_together(team, (tv_pool_loop){task, context, first}, tv_min(count - first, INT32_MAX));
    }
    return;
  }
  for (int64_t index = 0; index < count && !tv_team_is_interrupted(team); index++) {
    task(context, index, 0);
    tv_team_poll_if_due(team);
  }
}

typedef struct pieces {
  tv_range_task task;
  void *context;
  int64_t count;
  int64_t size;
} pieces;

static void run_piece(void *context, int64_t index, int worker) {
  const pieces *all = context;
  int64_t begin = index * all->size;
  all->task(all->context, begin, begin + tv_min(all->size, all->count - begin), worker);
}

void tv_parallel_range(tv_team *team, int64_t count, int64_t cost, tv_range_task task, void *context) {
  if (count <= 0 || tv_team_is_interrupted(team)) {
    return;
  }
  int64_t total = 0;
  if (!tv_checked_multiply(count, tv_max(cost, 1), &total)) {
    total = INT64_MAX;
  }
  if (team == NULL || total / 2 < LEAST_PIECE_COST) {
    task(context, 0, count, 0);
    return;
  }
  int threads = team->pool != NULL ? team->size : 1;
  int64_t wanted = threads > 1 ? tv_min(total / LEAST_PIECE_COST, (int64_t)threads * PIECES_PER_THREAD) : 1;
  wanted = tv_max(wanted, total / MOST_PIECE_COST);
  if (wanted > threads) {
    wanted -= wanted % threads;
  }
  pieces all = {task, context, count, tv_divide_up(count, wanted)};
  if (all.size / PIECE_GRAIN >= PIECE_GRAIN / 4) {
    all.size = tv_round_up(all.size, PIECE_GRAIN);
  }
  tv_parallel_for(team, tv_divide_up(count, all.size), run_piece, &all);
}
