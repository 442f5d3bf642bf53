// This folder decides ahead of a run what the run will do. placement.h gives each node a device, schedule.h
// prepares a kernel for it, and arena.h gives each tensor its memory. Start with this file, and then
// plan_step.c.
//
// A shape plan: a schedule fitted to the shapes of one set of inputs. It is immutable.
//
// Every value gets a slot, which is a tensor's description and a place in a buffer. Views, and outputs that
// overwrite their inputs, share a buffer. Layout is decided here too, in the same single pass: each kernel
// sees its inputs' strides and picks its outputs', and a copy goes in only where it cannot read an input as
// it lies. Small steps whose inputs are all known, such as arithmetic on shapes, are computed now and not
// again.
//
// A plan may leave some axes of its inputs dynamic, such as the length of a cache, and then serves every size
// on them. Only the steps that such a size reaches are fitted anew in each run.
#pragma once

#include "plan/arena.h"
#include "plan/placement.h"
#include "plan/schedule.h"

#define TV_NO_SLOT (-1)

typedef enum tv_home {
  TV_IN_ARENA,
  TV_ON_DEVICE,  // In a device's arena.
  TV_IN_INPUT,   // The caller's array.
  TV_IN_OUTPUT,  // The array that the caller will get.
  TV_KNOWN,      // A constant, or computed while planning. The slot's tensor has its data.
  TV_DYNAMIC,    // Sized while running. The frame holds a reference to it until its last use.
} tv_home;

typedef struct tv_slot {
  tv_tensor tensor;
  tv_home home;
  int index;       // Of the input, the output or the device's arena.
  int64_t offset;  // In bytes, from the start of the arena, input or output.
} tv_slot;

typedef struct tv_copy {
  int source;
  int target;
  struct tv_copy *next;
} tv_copy;

typedef enum tv_action_kind {
  TV_ACTION_SKIP,  // A view, an empty result, or settled while planning. It may still have copies.
  TV_ACTION_RUN,
  TV_ACTION_DYNAMIC,  // Fitted and given memory on every run, because data decides a size.
} tv_action_kind;

// What one step does under this plan.
typedef struct tv_action {
  tv_action_kind kind;
  // Both point into the plan's `operands`, at the slots of the inputs and then of the outputs: as the graph
  // has them, and as the kernel does.
  int values;
  int arguments;
  tv_copy *copies_before;
  tv_copy *copies_after;
  const void *kernel_plan;
  int scratch;  // A slot. The team's part comes first, and then each worker's.
  size_t scratch_bytes;
  size_t worker_scratch_bytes;
  int side_by_side;  // If above 1, this many actions from here on are best run at once, one thread each.
  const char *algorithm;
  const char *not_int8;
  double flops;
  double bytes;
} tv_action;

// A symbolic value that depends on a dynamic size, so each run evaluates it.
typedef struct tv_dynamic_symbolic {
  const tv_fact *fact;
  int slot;
} tv_dynamic_symbolic;

typedef struct tv_device_arena {
  const tv_backend *device;
  tv_arena_size size;
} tv_device_arena;

typedef struct tv_plan {
  const tv_schedule *schedule;
  tv_weights *weights;  // Its lease on the forms that suit these shapes.
  tv_region region;
  TV_ARRAY(tv_slot) slots;
  TV_ARRAY(int) operands;
  TV_ARRAY(tv_blob *) known;  // The memory of what was computed while planning.
  TV_ARRAY(tv_dynamic_symbolic) dynamic_symbolics;
  tv_action *actions;      // One for each step.
  uint32_t *dynamic_axes;  // For each input, a bit for each axis; or NULL. The inputs are the first slots.
  int *outputs;            // Slots; one that is not TV_IN_OUTPUT at its own index is copied at the end.
  int *last_steps;         // For each slot that is TV_DYNAMIC: the last step that needs it.
  tv_arena_size arena;
  int device_count;
  tv_device_arena device_arenas[TV_MAX_DEVICES];
} tv_plan;

// `inputs` need no data, and `dynamic_axes` may be NULL. Gives NULL and no error if the shapes contradict
// what the graph's symbolic sizes say. With dynamic axes, checking that is left to tv_sizes_evaluate. The
// plan retains `weights`, a lease that gets what its kernels pack. An interruption of the team, which may be
// NULL, is an error.
TV_MUST_USE tv_status tv_plan_create(const tv_schedule *schedule, const tv_tensor *inputs,
                                     const uint32_t *dynamic_axes, tv_weights *weights, tv_team *team,
                                     tv_plan **out_plan);
// Whether it is the plan for these.
bool tv_plan_serves(const tv_plan *plan, const tv_tensor *inputs, const uint32_t *dynamic_axes);
void tv_plan_destroy(tv_plan *plan);
