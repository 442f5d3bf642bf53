// A loop is handed over by writing one cache line per thread, its share: the task, a range of indices, and
// the loop's number, on which that thread spins. Owners claim indices from the front of a share and thieves
// from the back, each with one compare-and-swap.
//
// The loop ends when its tasks are counted as finished, not when the workers have reported, so a worker that
// is asleep, descheduled, never started or lost in a fork delays nobody: its share is stolen. A thread reads
// the task only after it has claimed an index. The loop cannot end before that index is finished, so what it
// reads is current, however long ago it began to look.
//
// Only the caller polls. What it finds reaches the workers as an order, which they read between tasks and
// whenever a long task asks whether to stop.
#include "base/threads.h"

#include <sched.h>
#include <signal.h>
#include <string.h>

#include "base/checked.h"
#include "base/clock.h"
#include "base/float_mode.h"
#include "base/lock.h"
#include "base/memory.h"
#include "base/wait.h"

// Bridges the serial steps of a run and the gap between two runs in a loop; an idle model soon uses no CPU.
static const double SPIN_SECONDS = 0.8e-3;
// Reading the affinity takes a system call, which a short run would feel.
static const double SECONDS_BETWEEN_AFFINITY_READS = 0.5e-3;

enum {
  // Some microseconds. Then the core is offered to whoever else wants it: perhaps the thread waited for.
  SPINS_PER_YIELD = 256,
  MOST_TASKS_PER_POLL = 8,
  // In simple operations. The least pays for a hand-over; the most keeps polls some milliseconds apart.
  LEAST_PIECE_COST = 1 << 14,
  MOST_PIECE_COST = 1 << 21,
  // Lets the others make up for a thread that starts late.
  PIECES_PER_THREAD = 4,
  // Pieces of many items start at a multiple of this, so that threads share no vector or cache line.
  PIECE_GRAIN = 64,
};

typedef enum alarm_state { ALL_AWAKE, SOME_ASLEEP, CLOSING } alarm_state;
typedef enum order { GO_ON, PAUSE, STOP } order;

typedef struct loop {
  tv_task task;
  void *context;
  int64_t first;  // Added to the 32-bit indices of the shares.
} loop;

typedef struct share {
  _Alignas(2 * TV_ALIGNMENT) _Atomic uint64_t range;  // Processors fetch cache lines in pairs.
  atomic_uint number;
  loop loop;
  _Alignas(TV_ALIGNMENT) atomic_bool is_busy;  // The owner may be reading the caller's stack.
} share;

typedef struct worker {
  tv_pool *pool;
  int index;
  pthread_t thread;
} worker;

struct tv_pool {
  int size;
  bool pins;
  tv_core_set cores;
  // These two change only while there are no workers.
  int members;  // At most `size`.
  tv_core_set worker_cores;
  void *memory;     // Of `shares`.
  share *shares;    // The first is the caller's.
  worker *workers;  // The first is unused.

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

static uint64_t make_range(uint64_t begin, uint64_t end) {
  return end << 32 | begin;
}

static bool claim(share *from, bool own, int64_t *out_index) {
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

static bool is_interrupted(const tv_team *team) {
  return team != NULL && team->interruption != TV_OK;
}

static void poll_team(tv_team *team) {
  if (team->poll != NULL && team->interruption == TV_OK) {
    team->interruption = team->poll(team->poll_context);
    if (team->interruption != TV_OK && team->is_sharing) {
      atomic_store(&team->pool->order, STOP);
    }
  }
}

// Tells whether some milliseconds have passed since the last time.
static bool poll_if_due(tv_team *team) {
  if (team == NULL || team->poll == NULL) {
    return false;
  }
  const int64_t tick = tv_clock_tick();
  const bool due = tick != team->polled_tick;
  if (due) {
    team->polled_tick = tick;
    poll_team(team);
  }
  return due;
}

// Reads the clock after every long task, and less often while tasks are short.
typedef struct task_meter {
  int interval;
  int done;
} task_meter;

static void count_task(task_meter *meter, tv_team *team) {
  if (++meter->done >= meter->interval) {
    meter->interval = poll_if_due(team) ? 1 : (int)tv_min(meter->done + 1, MOST_TASKS_PER_POLL);
    meter->done = 0;
  }
}

// For a busy worker: waits out a pause, and tells whether to go on.
static bool obey(tv_pool *pool) {
  unsigned given = atomic_load(&pool->order);
  for (; given == PAUSE; given = atomic_load(&pool->order)) {
    atomic_fetch_add(&pool->paused, 1);
    tv_wait_while(&pool->order, PAUSE);
    atomic_fetch_sub(&pool->paused, 1);
  }
  return given == GO_ON;
}

static void count_finished(tv_pool *pool, int64_t finished) {
  if (finished > 0) {
    atomic_fetch_sub(&pool->unfinished, finished);
  }
}

// Runs tasks until no share has any left, or the run is interrupted. Only the caller has a team.
static void work(tv_pool *pool, int self, tv_team *team) {
  int64_t finished = 0;
  task_meter meter = {0};
  for (int offset = 0; offset < pool->members; offset++) {
    int owner = self + offset;
    share *from = &pool->shares[owner < pool->members ? owner : owner - pool->members];
    int64_t index = 0;
    while ((team != NULL ? !is_interrupted(team) : obey(pool)) && claim(from, offset == 0, &index)) {
      from->loop.task(from->loop.context, index, self);
      finished++;
      count_task(&meter, team);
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
static bool spin_for_loop(const share *own, unsigned seen) {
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

static void sleep_for_loop(tv_pool *pool, const share *own, unsigned seen) {
  while (atomic_load(&own->number) == seen) {
    unsigned state = ALL_AWAKE;
    (void)atomic_compare_exchange_strong(&pool->alarm, &state, SOME_ASLEEP);
    // Either this sees the new number, or the caller that wrote it sees the alarm.
    if (atomic_load(&own->number) == seen) {
      tv_wait_while(&pool->alarm, SOME_ASLEEP);
    }
  }
}

static void *run_worker(void *argument) {
  const worker *self = argument;
  tv_pool *pool = self->pool;
  share *own = &pool->shares[self->index];
  tv_affinity_set(&pool->worker_cores);
  tv_float_mode_set(TV_STANDARD_FLOAT_MODE);
  for (;;) {
    unsigned seen = atomic_load(&own->number);
    if (atomic_load(&pool->alarm) == CLOSING) {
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

// If the system refuses a thread, the others do its share.
static void start_workers(tv_pool *pool, const tv_core_set *cores) {
  const bool had_a_core_each = pool->size <= tv_core_set_count(&pool->cores);
  pool->members = had_a_core_each ? (int)tv_min(pool->size, tv_core_set_count(cores)) : pool->size;
  pool->worker_cores = *cores;
  pool->generation = tv_fork_generation();
  atomic_store(&pool->alarm, ALL_AWAKE);
  atomic_store(&pool->order, GO_ON);
  atomic_store(&pool->paused, 0);
  for (int i = 0; i < pool->size; i++) {
    atomic_store(&pool->shares[i].range, 0);
    atomic_store(&pool->shares[i].is_busy, false);
  }
  // Workers inherit this mask, so that signals go to the program's own threads. Faults must get through.
  sigset_t blocked;
  sigset_t before;
  (void)sigfillset(&blocked);
  static const int faults[] = {SIGSEGV, SIGBUS, SIGILL, SIGFPE};
  for (size_t i = 0; i < TV_COUNT_OF(faults); i++) {
    (void)sigdelset(&blocked, faults[i]);
  }
  (void)pthread_sigmask(SIG_SETMASK, &blocked, &before);
  for (pool->started = 0; pool->started < pool->members - 1; pool->started++) {
    worker *next = &pool->workers[pool->started + 1];
    *next = (worker){.pool = pool, .index = pool->started + 1};
    if (pthread_create(&next->thread, NULL, run_worker, next) != 0) {
      break;
    }
  }
  (void)pthread_sigmask(SIG_SETMASK, &before, NULL);
}

static void stop_workers(tv_pool *pool) {
  atomic_store(&pool->alarm, CLOSING);
  for (int i = 1; i <= pool->started; i++) {
    atomic_fetch_add(&pool->shares[i].number, 1);
  }
  tv_wake_all(&pool->alarm);
  for (int i = 1; i <= pool->started; i++) {
    (void)pthread_join(pool->workers[i].thread, NULL);
  }
}

// Sees to it that the workers are this process's, and on cores that it still has.
static void muster_workers(tv_pool *pool) {
  const bool exist = pool->generation == tv_fork_generation();
  const double now = tv_clock_now();
  if (exist && now < pool->next_affinity_read) {
    return;
  }
  pool->next_affinity_read = now + SECONDS_BETWEEN_AFFINITY_READS;
  const tv_core_set cores = tv_affinity_narrow(&pool->cores);
  if (exist && memcmp(&cores, &pool->worker_cores, sizeof cores) == 0) {
    return;
  }
  if (exist) {
    stop_workers(pool);
  }
  start_workers(pool, &cores);
}

static tv_status choose_cores(const int *cores, int core_count, tv_core_set *out_cores) {
  tv_core_set allowed = tv_affinity_get();
  *out_cores = core_count > 0 ? (tv_core_set){{0}} : allowed;
  for (int i = 0; i < core_count; i++) {
    if (!tv_core_set_has(&allowed, cores[i])) {
      return tv_fail(TV_CONFIG_ERROR, "core %d is not one that this process may use", cores[i]);
    }
    tv_core_set_add(out_cores, cores[i]);
  }
  return TV_OK;
}

tv_status tv_pool_create(int threads, const int *cores, int core_count, tv_pool **out_pool) {
  *out_pool = NULL;
  if (threads < 1 || threads > TV_MAX_CORES) {
    return tv_fail(TV_CONFIG_ERROR, "threads must be from 1 to %d, not %d", TV_MAX_CORES, threads);
  }
  bool pins = cores != NULL && core_count > 0;
  tv_core_set chosen;
  TV_TRY(choose_cores(cores, pins ? core_count : 0, &chosen));
  tv_pool *pool = tv_allocate_aligned(sizeof *pool);
  if (pool == NULL) {
    return tv_out_of_memory();
  }
  *pool = (tv_pool){.size = threads, .pins = pins, .cores = chosen};
  pool->memory = tv_allocate((size_t)threads + 1, sizeof(share));
  pool->workers = tv_allocate((size_t)threads, sizeof(worker));
  if (pool->memory == NULL || pool->workers == NULL) {
    tv_pool_destroy(pool);
    return tv_out_of_memory();
  }
  pool->shares = (share *)((char *)pool->memory + -(uintptr_t)pool->memory % _Alignof(share));
  *out_pool = pool;
  return TV_OK;
}

void tv_pool_destroy(tv_pool *pool) {
  if (pool == NULL) {
    return;
  }
  if (pool->generation == tv_fork_generation()) {
    stop_workers(pool);
  }
  tv_free(pool->memory);
  tv_free(pool->workers);
  tv_free(pool);
}

tv_thread_settings tv_team_enter(tv_team *team, tv_pool *pool) {
  tv_thread_settings saved = {.float_mode = tv_float_mode_get(), .pinned = pool != NULL && pool->pins};
  if (saved.float_mode != TV_STANDARD_FLOAT_MODE) {
    tv_float_mode_set(TV_STANDARD_FLOAT_MODE);
  }
  if (saved.pinned) {
    saved.cores = tv_affinity_pin(&pool->cores);
  }
  bool has_workers = pool != NULL && pool->size > 1 && tv_lock_try_acquire(&pool->owner);
  team->pool = has_workers ? pool : NULL;
  team->size = has_workers ? pool->size : 1;
  team->caller = pthread_self();
  return saved;
}

void tv_team_leave(tv_team *team, tv_thread_settings saved) {
  if (team->pool != NULL) {
    tv_lock_release(&team->pool->owner);
  }
  team->pool = NULL;
  team->size = 1;
  if (saved.pinned) {
    tv_affinity_unpin(&saved.cores);
  }
  if (saved.float_mode != TV_STANDARD_FLOAT_MODE) {
    tv_float_mode_set(saved.float_mode);
  }
}

static bool workers_stand_still(tv_pool *pool) {
  // In this order, those that are counted as paused are also counted as busy.
  int moving = -atomic_load(&pool->paused);
  for (int i = 1; i < pool->members; i++) {
    moving += atomic_load(&pool->shares[i].is_busy);
  }
  return moving == 0;
}

void tv_team_pause(tv_team *team) {
  if (team->is_sharing) {
    atomic_store(&team->pool->order, PAUSE);
    while (!workers_stand_still(team->pool)) {
      (void)sched_yield();
    }
  }
}

void tv_team_resume(tv_team *team) {
  if (team->is_sharing) {
    atomic_store(&team->pool->order, GO_ON);
    tv_wake_all(&team->pool->order);
  }
}

bool tv_team_stops(tv_team *team) {
  if (team != NULL && team->pool != NULL && !pthread_equal(pthread_self(), team->caller)) {
    return !obey(team->pool);
  }
  (void)poll_if_due(team);
  return is_interrupted(team);
}

static tv_status poll_whole(void *whole) {
  return tv_team_stops(whole) ? tv_fail(TV_STOPPED, "the run was interrupted") : TV_OK;
}

tv_team tv_team_of_one(tv_team *whole) {
  return (tv_team){.size = 1, .poll = poll_whole, .poll_context = whole};
}

void tv_team_disband(tv_team *alone) {
  tv_status_free(alone->interruption);
}

tv_status tv_team_check(tv_team *team) {
  if (team == NULL) {
    return TV_OK;
  }
  poll_team(team);
  tv_status interruption = team->interruption;
  team->interruption = TV_OK;
  return interruption;
}

static void hand_over(tv_pool *pool, loop job, int64_t count) {
  atomic_store_explicit(&pool->unfinished, count, memory_order_relaxed);
  pool->loop_number++;
  // Rounding up gives the caller, which starts first, any odd task.
  uint64_t begin = 0;
  for (int i = 0; i < pool->members; i++) {
    uint64_t end = (uint64_t)tv_divide_up(count * (i + 1), pool->members);
    share *to = &pool->shares[i];
    to->loop = job;
    atomic_store_explicit(&to->range, make_range(begin, end), memory_order_release);
    atomic_store_explicit(&to->number, pool->loop_number, memory_order_release);
    begin = end;
  }
  if (atomic_exchange(&pool->alarm, ALL_AWAKE) == SOME_ASLEEP) {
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
      (void)poll_if_due(team);
      (void)sched_yield();
    }
  }
  if (team->interruption == TV_OK) {
    team->interruption = tv_fail(TV_STOPPED, "the process forked in the middle of a step");
  }
}

static void run_together(tv_team *team, loop job, int64_t count) {
  tv_pool *pool = team->pool;
  const unsigned generation = tv_fork_generation();
  if (!team->has_shared || pool->generation != generation) {
    muster_workers(pool);
  }
  team->has_shared = team->is_sharing = true;
  hand_over(pool, job, count);
  work(pool, 0, team);
  if (is_interrupted(team)) {
    drop_unclaimed(pool);
  }
  wait_for_workers(team, generation);
  if (is_interrupted(team)) {
    atomic_store(&pool->order, GO_ON);
  }
  team->is_sharing = false;
}

void tv_parallel_for(tv_team *team, int64_t count, tv_task task, void *context) {
  if (team != NULL && team->pool != NULL && count > 1) {
    for (int64_t first = 0; first < count && !is_interrupted(team); first += INT32_MAX) {
      run_together(team, (loop){task, context, first}, tv_min(count - first, INT32_MAX));
    }
    return;
  }
  task_meter meter = {0};
  for (int64_t index = 0; index < count && !is_interrupted(team); index++) {
    task(context, index, 0);
    count_task(&meter, team);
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
  if (count <= 0 || is_interrupted(team)) {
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
