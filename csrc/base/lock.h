// A mutex that survives fork: in the child it is free, whoever held it in the parent.
#pragma once

#include <stdatomic.h>
#include <stdbool.h>

// Zero-initialise it. It needs no clean-up and is not recursive. The child may find the guarded data as
// another thread left it midway, so publish each change with a single final store.
typedef struct tv_lock {
  atomic_uint state;
} tv_lock;

void tv_lock_acquire(tv_lock *lock);
bool tv_lock_try_acquire(tv_lock *lock);
void tv_lock_release(tv_lock *lock);

// Never zero, and different in a forked child from what it was in any ancestor.
unsigned tv_fork_generation(void);
