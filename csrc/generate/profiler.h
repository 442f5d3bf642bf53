// Times the steps of all the runs of a generation, through their hooks.
//
// Runs differ: a prompt may have another model than the later tokens, or other kernels. So the profiler keeps
// a series for each list of steps that it has seen. A run starts where the one before it ended, and so has
// the choice of its tokens in its overhead. The clock stands still while a hook does its work.
#pragma once

#include "api/api.h"
#include "runtime/profile.h"

typedef struct tv_timed_step {
  tolva_step *step;  // Its flops and bytes are the means over the runs.
  tv_tensor result;  // As in tv_profiled_step, of the first run.
} tv_timed_step;

typedef struct tv_series {
  bool reads_prompt;
  size_t runs;
  TV_ARRAY(tv_timed_step) steps;
  TV_ARRAY(double) times;  // These two are as in tv_profile, but every step has a device time.
  TV_ARRAY(double) device_times;
  tv_region region;
} tv_series;

// Zero-initialise it.
typedef struct tv_profiler {
  TV_ARRAY(tv_series) series;

  // Private.
  tv_series run;  // The one under way.
  double run_start;
  double stopped_at;
  double stopped_for;
  const tv_device_memory *timer;
} tv_profiler;

void tv_profiler_free(tv_profiler *profiler);

// The next run starts now.
void tv_profiler_begin(tv_profiler *profiler);
// The first and the last thing that a hook does.
void tv_profiler_stop_clock(tv_profiler *profiler);
void tv_profiler_start_clock(tv_profiler *profiler);
// The rest need the clock stopped.
TV_MUST_USE tv_status tv_profiler_before(tv_profiler *profiler, const tolva_step *step, bool reads_prompt);
TV_MUST_USE tv_status tv_profiler_after(tv_profiler *profiler, const tolva_step *step, tv_weights *weights);
// Ends the run under way, which does not count if `status` is a failure. Returns that, or one of its own.
TV_MUST_USE tv_status tv_profiler_end_run(tv_profiler *profiler, tv_status status);
