#include "base/thread_pool.h"

#include <signal.h>
#include <string.h>

#include "base/checked.h"

// Reading the affinity takes a system call, which a short run would feel.
static const double SECONDS_BETWEEN_AFFINITY_READS = 0.5e-3;

// If the system refuses a thread, the others do its share.
static void start_workers(tv_pool *pool, const tv_core_set *cores, void *(*serve)(void *)) {
  const bool had_a_core_each = pool->size <= tv_core_set_count(&pool->cores);
  pool->members = had_a_core_each ? (int)tv_min(pool->size, tv_core_set_count(cores)) : pool->size;
  pool->worker_cores = *cores;
  pool->generation = tv_fork_generation();
  atomic_store(&pool->alarm, TV_POOL_AWAKE);
  atomic_store(&pool->order, TV_POOL_GO_ON);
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
    tv_pool_worker *next = &pool->workers[pool->started + 1];
    *next = (tv_pool_worker){.pool = pool, .index = pool->started + 1};
    if (pthread_create(&next->thread, NULL, serve, next) != 0) {
      break;
    }
  }
  (void)pthread_sigmask(SIG_SETMASK, &before, NULL);
}

static void stop_workers(tv_pool *pool) {
  atomic_store(&pool->alarm, TV_POOL_CLOSING);
  for (int i = 1; i <= pool->started; i++) {
    atomic_fetch_add(&pool->shares[i].number, 1);
  }
  tv_wake_all(&pool->alarm);
  for (int i = 1; i <= pool->started; i++) {
    (void)pthread_join(pool->workers[i].thread, NULL);
  }
}

void tv_pool_muster(tv_pool *pool, void *(*serve)(void *worker)) {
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
  start_workers(pool, &cores, serve);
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
  pool->memory = tv_allocate((size_t)threads + 1, sizeof(tv_pool_share));
  pool->workers = tv_allocate((size_t)threads, sizeof(tv_pool_worker));
  if (pool->memory == NULL || pool->workers == NULL) {
    tv_pool_destroy(pool);
    return tv_out_of_memory();
  }
  pool->shares = (tv_pool_share *)((char *)pool->memory + -(uintptr_t)pool->memory % _Alignof(tv_pool_share));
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
