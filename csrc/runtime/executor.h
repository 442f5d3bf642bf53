// Runs a shape plan.
#pragma once

#include "plan/plan.h"
#include "runtime/program.h"

// A slot's place, apart from its large description, so that giving a frame its memory reads few cache lines.
typedef struct tv_binding {
  tv_tensor *tensor;
  tv_home home;
  int index;
  int64_t offset;
} tv_binding;

// What one run of a plan writes to: its own copy of every slot's tensor. It serves one run at a time.
typedef struct tv_frame {
  const tv_plan *plan;
  struct tv_frame *next;  // For whoever keeps idle frames.
  tv_tensor *tensors;     // By slot.
  tv_tensor **operands;   // The plan's operands, as pointers to those.
  tv_tensor *results;     // The graph's outputs, until the run has succeeded.
  tv_binding *bindings;   // Of the slots that are not known, those in the arena first.
  size_t binding_count;
  size_t arena_binding_count;
  char *arena;                             // Where those point. The next run mostly gets the same.
  tv_blob *device_arenas[TV_MAX_DEVICES];  // Held during a run.
  const tv_tensor *destinations;           // The run's `outputs`.
  // For a plan with dynamic axes, set before each run.
  const int64_t *sizes;
  tv_kv_cache *caches;
} tv_frame;

TV_MUST_USE tv_status tv_frame_create(const tv_plan *plan, tv_frame **out_frame);
void tv_frame_destroy(tv_frame *frame);

// As tv_program_run.
TV_MUST_USE tv_status tv_frame_run(tv_frame *frame, tv_run *run, const tv_tensor *inputs, tv_tensor *outputs);

// Runs every step, once the frame's tensors have their memory.
TV_MUST_USE tv_status tv_frame_execute(const tv_frame *frame, tv_run *run);

// Runs a dynamic step, which the caller has fitted to its inputs.
TV_MUST_USE tv_status tv_frame_run_dynamic(const tv_frame *frame, int index, const tv_fit *fit, tv_run *run,
                                           tv_region *passing);
// Whether a dynamic tensor is all of its memory, and nothing else refers to that.
bool tv_is_sole_owner(const tv_tensor *tensor);

// `action` is NULL where there is no plan yet.
tv_step_info tv_step_describe(const tv_schedule *schedule, int index, const tv_action *action);
