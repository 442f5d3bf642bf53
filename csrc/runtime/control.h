// The kernels of If, Loop, Scan and SequenceMap. Each body is a program of its own: optimised, planned and
// cached like the main graph, and run on the caller's team.
#pragma once

#include "runtime/program.h"

// NULL for any other operator.
const tv_kernel *tv_control_kernel(const tv_node *node);

// The rest is shared by control.c and loop.c.

typedef struct tv_body {
  const char *name;
  tv_program *program;
  int input_count;  // With the captures.
  int output_count;
  const char *misfit;  // For a branch without a program: why it cannot work with the graph's shapes.
} tv_body;

// Enough for the operands of a usual body, which then never reach the heap.
#define TV_BODY_STACK_BYTES 4096

// Fills in the end of a body's feed, and leaves the rest as it is. The tensors are borrowed.
void tv_body_feed_captures(const tv_body *body, const tv_node *node, const tv_tensor *const *inputs,
                           tv_tensor *feed);
// As tv_program_run and tv_program_foresee, with errors that name the body.
TV_MUST_USE tv_status tv_body_run(const tv_body *body, const tv_call *call, const tv_tensor *feed,
                                  tv_tensor *results);
TV_MUST_USE tv_status tv_body_foresee(const tv_body *body, tv_team *team, const tv_tensor *feed,
                                      tv_tensor *out_results, double *flops);
void tv_release_all(tv_tensor *tensors, int count);

// Their state is one tv_body.
TV_MUST_USE tv_status tv_run_loop(const tv_call *call);
TV_MUST_USE tv_status tv_run_scan(const tv_call *call);
