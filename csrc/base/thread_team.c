// A run's hold on the pool, and how the run is paused and interrupted.
#include <sched.h>

#include "base/float_mode.h"
#include "base/thread_pool.h"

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
    atomic_store(&team->pool->order, TV_POOL_PAUSE);
    while (!workers_stand_still(team->pool)) {
      (void)sched_yield();
    }
  }
}

void tv_team_resume(tv_team *team) {
  if (team->is_sharing) {
    atomic_store(&team->pool->order, TV_POOL_GO_ON);
    tv_wake_all(&team->pool->order);
  }
}

bool tv_team_stops(tv_team *team) {
  if (team != NULL && team->pool != NULL && !pthread_equal(pthread_self(), team->caller)) {
    return !tv_pool_obey(team->pool);
  }
  tv_team_poll_if_due(team);
  return tv_team_is_interrupted(team);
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
  tv_team_poll(team);
  tv_status interruption = team->interruption;
  team->interruption = TV_OK;
  return interruption;
}
