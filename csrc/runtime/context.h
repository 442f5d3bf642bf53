// Where models run: devices, a pool of threads and, if they are to share their working memory, an allocator.
#pragma once

#include "base/allocator.h"
#include "base/threads.h"
#include "plan/placement.h"

typedef struct tv_context_options {
  int threads;       // Counting the caller.
  const int *cores;  // Optional: the only cores to run on.
  int core_count;
  bool parallel;            // Also run independent steps side by side.
  tv_allocator *allocator;  // Retained. With NULL, each model has its own.
  tv_devices devices;       // Retained.
  const char *provider;     // Of kernels for the CPU, or NULL.
} tv_context_options;

// Immutable.
typedef struct tv_context {
  atomic_long references;
  tv_pool *pool;
  int threads;
  bool parallel;
  tv_allocator *allocator;
  tv_devices devices;
  tv_phrase absent;    // What `devices.absent` points to.
  tv_phrase provider;  // Empty for none.
} tv_context;

TV_MUST_USE tv_status tv_context_create(const tv_context_options *options, tv_context **out_context);
tv_context *tv_context_retain(tv_context *context);
void tv_context_release(tv_context *context);
