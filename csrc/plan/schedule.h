// A graph's nodes as prepared steps, in the order in which they run. It does not depend on shapes.
#pragma once

#include "backend/step.h"

typedef struct tv_schedule_options {
  tv_step_setting setting;  // Its region is ignored.
  // Gives the node its kernel and that kernel's device, or NULL.
  const tv_kernel *(*find_kernel)(const tv_node *node, const tv_backend **out_backend);
  bool parallel;  // Put independent steps into the same wave.
  int threads;
} tv_schedule_options;

typedef struct tv_schedule {
  tv_graph *graph;
  tv_region region;
  tv_step_setting setting;
  int threads;
  int step_count;
  tv_step *steps;
  // For each step, never falling. The steps of one wave do not depend on each other, and may run at once.
  int *waves;
  const tv_tensor **constant_outputs;  // For each of the graph's outputs: its contents, if it is a constant.
} tv_schedule;

// Retains the graph, whose types must be inferred. Nodes without a kernel are one error that lists them.
TV_MUST_USE tv_status tv_schedule_create(tv_graph *graph, const tv_schedule_options *options,
                                         tv_schedule **out_schedule);
void tv_schedule_destroy(tv_schedule *schedule);
