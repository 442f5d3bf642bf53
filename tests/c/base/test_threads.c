#include <fenv.h>
#include <pthread.h>
#include <stdatomic.h>
#include <stdlib.h>
#include <time.h>

#include "base/clock.h"
#include "base/memory.h"
#include "base/threads.h"
#include "check.h"

enum { THREADS = 4, MAX_TASKS = 1000 };

// Plain integers, so that ThreadSanitizer reports a task that runs twice or a loop that returns early.
typedef struct tally {
  int visits[MAX_TASKS];
  int by_worker[THREADS];
} tally;

static tv_pool *pool;

static void visit(void *context, int64_t index, int worker) {
  tally *counts = context;
  counts->visits[index]++;
  counts->by_worker[worker]++;
}

static void visit_range(void *context, int64_t begin, int64_t end, int worker) {
  for (int64_t index = begin; index < end; index++) {
    visit(context, index, worker);
  }
}

static bool visited_once(const tally *counts, int count) {
  for (int index = 0; index < MAX_TASKS; index++) {
    if (counts->visits[index] != (index < count)) {
      return false;
    }
  }
  return true;
}

static bool runs_each_task_once(tv_team *team, int count, int64_t cost) {
  tally single = {0};
  tally ranged = {0};
  tv_parallel_for(team, count, visit, &single);
  tv_parallel_range(team, count, cost, visit_range, &ranged);
  return visited_once(&single, count) && visited_once(&ranged, count);
}

static void test_every_task_runs_once(void) {
  tv_team team = {0};
  const tv_thread_settings saved = tv_team_enter(&team, pool);
  CHECK_EQUAL(team.size, THREADS);
  for (int count = 0; count <= MAX_TASKS; count += 1 + count / 4) {
    check_context("%d tasks", count);
    CHECK(runs_each_task_once(&team, count, 1));
    CHECK(runs_each_task_once(&team, count, 1000));
    CHECK(runs_each_task_once(&team, count, (int64_t)1 << 48));
    CHECK(runs_each_task_once(NULL, count, 1000));
  }
  tv_team_leave(&team, saved);
}

static void test_a_second_team_computes_alone_until_the_first_leaves(void) {
  tv_team first = {0};
  tv_team second = {0};
  const tv_thread_settings outer = tv_team_enter(&first, pool);
  CHECK(runs_each_task_once(&first, MAX_TASKS, 1000));
  tv_thread_settings inner = tv_team_enter(&second, pool);
  tally counts = {0};
  tv_parallel_for(&second, MAX_TASKS, visit, &counts);
  CHECK_EQUAL(counts.by_worker[0], MAX_TASKS);
  tv_team_leave(&second, inner);
  tv_team_leave(&first, outer);
  inner = tv_team_enter(&second, pool);
  CHECK_EQUAL(second.size, THREADS);
  tv_team_leave(&second, inner);
}

typedef struct meeting {
  atomic_int arrived;
  float sums[THREADS];
} meeting;

// Ends only if all the team's threads are awake at once.
static void meet(void *context, int64_t index, int worker) {
  (void)index;
  meeting *shared = context;
  volatile float tiny = 1e-30F;
  shared->sums[worker] = 1 + tiny;
  atomic_fetch_add(&shared->arrived, 1);
  while (atomic_load(&shared->arrived) < THREADS) {
    (void)nanosleep(&(struct timespec){.tv_nsec = 100000}, NULL);
  }
}

static void test_workers_wake_and_round_to_nearest_whatever_the_caller_does(void) {
  (void)fesetround(FE_UPWARD);
  for (int round = 0; round < 3; round++) {
    tv_team team = {0};
    meeting shared = {0};
    const tv_thread_settings saved = tv_team_enter(&team, pool);
    tv_parallel_for(&team, THREADS, meet, &shared);
    tv_team_leave(&team, saved);
    for (int worker = 0; worker < THREADS; worker++) {
      CHECK(shared.sums[worker] == 1);
    }
    CHECK_EQUAL(fegetround(), FE_UPWARD);
    (void)nanosleep(&(struct timespec){.tv_nsec = 5000000}, NULL);  // They fall asleep.
  }
  (void)fesetround(FE_TONEAREST);
}

static void *call_often(void *out_correct) {
  for (int round = 0; round < 200; round++) {
    tv_team team = {0};
    const tv_thread_settings saved = tv_team_enter(&team, pool);
    *(bool *)out_correct &= runs_each_task_once(&team, 1 + round * 7 % MAX_TASKS, 1000);
    tv_team_leave(&team, saved);
  }
  return NULL;
}

static void test_many_callers_share_one_pool(void) {
  pthread_t callers[6];
  bool correct[6];
  for (size_t index = 0; index < TV_COUNT_OF(callers); index++) {
    correct[index] = true;
    CHECK_EQUAL(pthread_create(&callers[index], NULL, call_often, &correct[index]), 0);
  }
  for (size_t index = 0; index < TV_COUNT_OF(callers); index++) {
    CHECK_EQUAL(pthread_join(callers[index], NULL), 0);
    CHECK(correct[index]);
  }
}

static tv_status stop(void *context) {
  (void)context;
  return tv_fail(TV_STOPPED, "enough");
}

static void dawdle(void *context, int64_t index, int worker) {
  (void)index;
  (void)worker;
  atomic_fetch_add((atomic_int *)context, 1);
  (void)nanosleep(&(struct timespec){.tv_nsec = 100000}, NULL);
}

static void test_a_poll_ends_a_loop_and_the_team_works_again(void) {
  enum { ENDLESS = 1000000 };
  tv_team team = {0};
  const tv_thread_settings saved = tv_team_enter(&team, pool);
  team.poll = stop;
  atomic_int done = 0;
  tv_parallel_for(&team, ENDLESS, dawdle, &done);
  const int before = atomic_load(&done);
  CHECK(before < ENDLESS);
  tv_parallel_for(&team, ENDLESS, dawdle, &done);
  CHECK_EQUAL(atomic_load(&done), before);
  tv_status status = tv_team_check(&team);
  CHECK(status != TV_OK && tv_status_code(status) == TV_STOPPED);
  tv_status_free(status);
  team.poll = NULL;
  CHECK(runs_each_task_once(&team, MAX_TASKS, 1000));
  tv_team_leave(&team, saved);
}

typedef struct slowdown {
  int64_t first_slow;
  int64_t done;
} slowdown;

static void slow_down(void *context, int64_t index, int worker) {
  (void)worker;
  slowdown *loop = context;
  loop->done++;
  for (const int64_t tick = tv_clock_tick(); index >= loop->first_slow && tv_clock_tick() == tick;) {
    (void)nanosleep(&(struct timespec){.tv_nsec = 100000}, NULL);
  }
}

static tv_status stop_once_slow(void *context) {
  const slowdown *loop = context;
  return loop->done > loop->first_slow ? stop(NULL) : TV_OK;
}

// Tasks turn slow when they reach memory that the system has yet to provide.
static void test_the_first_slow_task_after_quick_ones_is_followed_by_a_poll(void) {
  for (int quick = 100; quick < 108; quick++) {
    slowdown loop = {.first_slow = quick};
    tv_team team = {.size = 1, .poll = stop_once_slow, .poll_context = &loop};
    tv_parallel_for(&team, MAX_TASKS, slow_down, &loop);
    CHECK_EQUAL(loop.done, quick + 1);
    tv_team_disband(&team);
  }
}

typedef struct watch {
  tv_team team;
  atomic_int arrived;
  int64_t steps[THREADS];  // Plain, so that ThreadSanitizer reports a worker that moves during a pause.
  int polls;
  bool stood_still;
} watch;

static void work_until_stopped(void *context, int64_t index, int worker) {
  (void)index;
  watch *shared = context;
  atomic_fetch_add(&shared->arrived, 1);
  for (tv_pace pace = {.team = &shared->team}; !tv_pace_stops(&pace, 1000);) {
    shared->steps[worker]++;
  }
}

static int64_t count_steps(const watch *shared) {
  int64_t total = 0;
  for (int worker = 0; worker < THREADS; worker++) {
    total += shared->steps[worker];
  }
  return total;
}

static tv_status pause_and_look(void *context) {
  watch *shared = context;
  tv_team_pause(&shared->team);
  const int64_t before = count_steps(shared);
  (void)nanosleep(&(struct timespec){.tv_nsec = 1000000}, NULL);
  shared->stood_still &= count_steps(shared) == before;
  tv_team_resume(&shared->team);
  shared->polls += atomic_load(&shared->arrived) == THREADS;
  return shared->polls < 10 ? TV_OK : tv_fail(TV_STOPPED, "enough");
}

static void test_long_tasks_stand_still_in_a_pause_and_end_with_an_interruption(void) {
  watch shared = {.stood_still = true};
  const tv_thread_settings saved = tv_team_enter(&shared.team, pool);
  shared.team.poll = pause_and_look;
  shared.team.poll_context = &shared;
  tv_parallel_for(&shared.team, THREADS, work_until_stopped, &shared);
  CHECK(shared.stood_still);
  tv_status status = tv_team_outcome(&shared.team);
  CHECK_EQUAL(tv_status_code(status), TV_STOPPED);
  tv_status_free(status);
  tv_team_leave(&shared.team, saved);
}

int main(void) {
  if (tv_pool_create(THREADS, NULL, 0, &pool) != TV_OK) {
    return EXIT_FAILURE;
  }
  RUN(test_every_task_runs_once);
  RUN(test_a_second_team_computes_alone_until_the_first_leaves);
  RUN(test_workers_wake_and_round_to_nearest_whatever_the_caller_does);
  RUN(test_many_callers_share_one_pool);
  RUN(test_a_poll_ends_a_loop_and_the_team_works_again);
  RUN(test_the_first_slow_task_after_quick_ones_is_followed_by_a_poll);
  RUN(test_long_tasks_stand_still_in_a_pause_and_end_with_an_interruption);
  tv_pool_destroy(pool);
  return check_report();
}
