// One call of a model, in the stages that plain runs, stateful runs and profiles share. It lives on the
// stack, which has to be a large one. run.c shows the stages in their order.
#pragma once

#include "api/model.h"

// Prompt for a person who pressed Ctrl-C, and rare enough that a slow answer costs a run little.
#define TV_SECONDS_BETWEEN_QUESTIONS 0.04
// Enough for the operands of most models, which then never reach the heap.
#define TV_INVOCATION_BYTES 4096

typedef struct tv_invocation {
  tolva_model *model;
  tolva_run_options options;
  const tolva_array **given;  // For each input of the source graph; NULL where the caller gave none.
  tv_variant *variant;
  tv_tensor *inputs;  // These are in the variant's order, and are released at the end.
  tv_tensor *outputs;
  tv_session session;  // While it computes.

  // Private.
  tolva_array **targets;  // The caller's `outputs`,
  const size_t *places;   // which of the variant's each one is,
  tolva_array **fresh;    // and the new arrays for those that were NULL.
  size_t target_count;
  double deadline;
  double next_question;  // When `keep_going` is due.
  tv_region region;
  _Alignas(16) char buffer[TV_INVOCATION_BYTES];
} tv_invocation;

// End the invocation even if this fails.
TV_MUST_USE tv_status tv_invocation_begin(tv_invocation *call, tolva_model *model,
                                          const tolva_run_options *options);
// Sets `given`: by the options' names, or else by `positions`.
TV_MUST_USE tv_status tv_invocation_match(tv_invocation *call, tv_input_list positions,
                                          tolva_array *const *inputs, size_t input_count);
// Finds or compiles the variant that has these outputs, or with NULL the model's own. Then checks what was
// given, and puts it into `inputs`. `carried` is NULL, or tells for each input of the source graph whether a
// state provides it: the variant has all of those, and their entries stay zeroed unless they were given.
TV_MUST_USE tv_status tv_invocation_choose(tv_invocation *call, const char *const *outputs,
                                           size_t output_count, const bool *carried);
// Takes the caller's entries for the variant's outputs at `places`, or with NULL for its first ones. All
// memory that delivering needs is taken now.
TV_MUST_USE tv_status tv_invocation_aim(tv_invocation *call, tolva_array **outputs, const size_t *places,
                                        size_t output_count);
// Does the work within `session`, with the options' hooks and limits.
TV_MUST_USE tv_status tv_invocation_compute(tv_invocation *call, tv_work work, void *context);
// If `status` is success, this moves the outputs to the caller's entries. Returns `status`.
TV_MUST_USE tv_status tv_invocation_end(tv_invocation *call, tv_status status);

// Checks one array as tv_invocation_choose does. `out_fed` may borrow its memory; release it even if this
// fails.
TV_MUST_USE tv_status tv_api_feed(const tv_value *input, const tolva_array *given, tv_tensor *out_fed);

// The arguments of a run, on their way to a large stack.
typedef struct tv_run_request {
  tolva_model *model;
  tolva_array *const *inputs;
  size_t input_count;
  tolva_array **outputs;
  size_t output_count;
  const tolva_run_options *options;
} tv_run_request;
