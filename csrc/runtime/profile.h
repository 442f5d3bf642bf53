// Times each step of a program, over several runs.
#pragma once

#include "base/call_stack.h"
#include "runtime/program.h"

typedef struct tv_profiled_step {
  tv_step_info info;
  tv_tensor result;  // The first output's description; of TV_UNKNOWN_RANK if that is absent or no tensor.
} tv_profiled_step;

// For a step that has just run.
tv_profiled_step tv_profile_describe(tv_weights *weights, const tv_step_info *step,
                                     const tv_tensor *const *inputs, const tv_tensor *const *outputs);
// What times the step, if it is on a device with its own memory; or NULL.
const tv_device_memory *tv_profile_timer(const tv_step_info *step);

// Initialise it with the program's weights alone, and free it also after a failure.
typedef struct tv_profile {
  tv_weights *weights;
  TV_ARRAY(tv_profiled_step) steps;
  // Clock readings. For each run: its start, that of its first step, the end of each step, and its own end.
  TV_ARRAY(double) times;
  // For each step of each run, if any step is on a device with its own memory: the time that it reports.
  TV_ARRAY(double) device_times;
  const tv_device_memory *timer;
} tv_profile;

// Runs once to warm up, and then `runs` times.
TV_MUST_USE tv_status tv_program_profile(tv_program *program, tv_run *run, const tv_tensor *inputs, int runs,
                                         tv_profile *profile);
// The same for any work that takes the same steps within `run` each time, and releases its outputs.
TV_MUST_USE tv_status tv_profile_work(tv_run *run, tv_work work, void *context, int runs,
                                      tv_profile *profile);
void tv_profile_free(tv_profile *profile);
