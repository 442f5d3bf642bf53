// A node with its kernel, taken through the stages of kernel.h. Shape plans use the fit alone and place the
// memory themselves. Constant folding, and steps whose sizes depend on data, also execute it here.
#pragma once

#include "backend/backend.h"

// What the steps of a program share. It must outlive them.
typedef struct tv_step_setting {
  const tv_kernel_options *options;
  tv_weights *weights;
  tv_region *region;
  const struct tv_compile_options *compile;
} tv_step_setting;

typedef struct tv_step_constant {
  // The input as the graph has it. Without data if the kernel took it, or if only `converted` is in memory.
  const tv_tensor *tensor;
  const tv_tensor *converted;  // The constant on the kernel's device; or a large one in the kernel's dtype.
} tv_step_constant;

typedef struct tv_step {
  const tv_node *node;
  const tv_backend *backend;
  const tv_kernel *kernel;
  const tv_step_setting *setting;
  void *state;
  uint32_t taken;
  bool has_subgraphs;
  int input_count;              // With the captures.
  tv_step_constant *constants;  // For each input; zero where it is not constant.
} tv_step;

// Release the step even if this fails.
TV_MUST_USE tv_status tv_step_prepare(tv_step *step, const tv_node *node, const tv_backend *backend,
                                      const tv_kernel *kernel, const tv_step_setting *setting);
void tv_step_release(tv_step *step);

static inline bool tv_step_has_taken(const tv_step *step, int input) {
  return input <= TV_LAST_INPUT_BIT && ((step->taken >> input) & 1);
}

// Whether the input's port has any of these flags.
bool tv_step_input_is(const tv_step *step, int input, unsigned flags);

// Whether the kernel lets the output overwrite that input.
static inline bool tv_output_alias_allows(const tv_output_alias *alias, int input) {
  return input <= TV_LAST_INPUT_BIT && ((alias->inputs >> input) & 1);
}

// A step fitted to the shapes and layouts of some inputs.
typedef struct tv_fit {
  // As the kernel wants them, without data; NULL where absent. An input that differs from the real one in
  // layout or dtype has to be copied, and so does an output whose dtype is not the node's.
  tv_tensor **inputs;
  tv_tensor **outputs;
  tv_output_alias *aliases;
  bool sized;  // Every output is a tensor of known shape.
  bool idle;   // Every output is a view or empty, so the kernel is not run.
  const void *plan;
  size_t scratch_bytes;  // Both are multiples of TV_ALIGNMENT.
  size_t worker_scratch_bytes;
  const char *algorithm;
  const char *not_int8;
  double flops;
} tv_fit;

// `inputs` need data only where they are TV_SHAPING. The kernel's plan goes to `lasting`, the rest to
// `passing`.
TV_MUST_USE tv_status tv_step_fit(const tv_step *step, const tv_tensor *const *inputs, tv_region *lasting,
                                  tv_region *passing, tv_fit *out_fit);

// The same for a plan, which may have its own lease on the weights, a place on offer for the first output,
// and the team of a run that may interrupt it.
TV_MUST_USE tv_status tv_step_fit_in_plan(const tv_step *step, const tv_tensor *const *inputs,
                                          tv_weights *weights, const tv_offer *offer, tv_team *team,
                                          tv_region *lasting, tv_region *passing, tv_fit *out_fit);

// Whether the kernel can read `input` where it is.
bool tv_fit_accepts(const tv_fit *fit, int index, const tv_tensor *input);

// Where a step executes.
typedef struct tv_workplace {
  tv_team *team;
  tv_allocator *allocator;
  tv_region *strings;
  struct tv_run *run;
  const struct tv_paged_batch *paged;
} tv_workplace;

// Runs a fitted step now, in fresh memory, and uses up the fit. `outputs` has a zeroed entry for each of the
// node's outputs; those that are present get values that hold a reference to their memory. After a failure
// they are still empty. The caller may first give an output of the fit its memory, and a reference to that.
TV_MUST_USE tv_status tv_step_execute(const tv_step *step, const tv_fit *fit, const tv_tensor *const *inputs,
                                      const tv_workplace *place, tv_tensor *outputs);
