// This folder compiles models and runs them. Start with this file. model.h holds the source graph that all
// compilations share, compile.h makes a program of it, and executor.h runs a plan. Control flow (control.h),
// states (state.h) and profiles (profile.h) build on those.
//
// A compiled graph, and how to run it.
//
// There are three layers. A program is immutable: the optimised graph with a prepared kernel for each node.
// It caches a bounded number of shape plans, also immutable, and pools the frames that runs work in. Any
// number of threads may run one program at once.
//
// A program is compiled on the assumption that its inputs agree with their symbols, and that symbolic sizes
// which meet in a broadcast are equal. Each plan checks this. Shapes for which it does not hold are served by
// a second, cautious compilation that assumes nothing, so callers never notice.
#pragma once

#include "backend/user_kernels.h"
#include "plan/placement.h"
#include "runtime/kv_cache.h"

typedef struct tv_program tv_program;

typedef struct tv_compile_options {
  bool optimize;
  bool parallel;  // Also run independent steps side by side.
  tv_kernel_options kernels;
  tv_user_kernels user_kernels;
  const tv_devices *devices;  // They must outlive the program.
  tv_weights *weights;        // Retained.
  int threads;                // The largest team that will run it.
  // NULL, or what passes/decoding/ is to do. It must outlive the program.
  const struct tv_decoding *decoding;
} tv_compile_options;

// Retains `source`, which must be sorted and verified and must not change afterwards. All its inputs are fed,
// so freeze those that are to keep their defaults first. Their types may have unknown sizes or rank.
TV_MUST_USE tv_status tv_program_compile(tv_graph *source, const tv_compile_options *options,
                                         tv_program **out_program);
void tv_program_destroy(tv_program *program);

// A step, as plans, hooks and profiles show it. Valid for as long as the program.
typedef struct tv_step_info {
  int index;
  const tv_node *node;  // Its name, operator and sources.
  const char *device;
  tv_dtype dtype;
  const char *kernel;
  const char *reason;  // Why not on an earlier device, or in the asked precision; or "".
  double flops;        // 0 until shapes are known, and so are the bytes read and written.
  double bytes;
  bool dynamic;  // Data decides a size, so the step is fitted and given memory on every run.
} tv_step_info;

// Any function may be NULL. They run on the caller's thread with no lock held, and an error ends the run.
// Tensors have any strides, are NULL where absent, and are valid only during the call. In `before`, outputs
// have no data, and a rank of TV_UNKNOWN_RANK where data decides it. Weights that a kernel has packed have no
// data either: load them from the node's constants.
// A step may overwrite its inputs, so whoever wants them in `after` copies them in `before`.
typedef struct tv_observer {
  tv_status (*start)(void *context);  // The run has its plan and its memory.
  tv_status (*before)(void *context, const tv_step_info *step, const tv_tensor *const *inputs,
                      const tv_tensor *const *outputs);
  tv_status (*after)(void *context, const tv_step_info *step, const tv_tensor *const *inputs,
                     const tv_tensor *const *outputs);
  void *context;
} tv_observer;

// What one call shares with the bodies that it runs.
typedef struct tv_run {
  tv_team *team;  // Already entered.
  tv_allocator *allocator;
  tv_region strings;                   // Empty at first, and freed by the caller afterwards.
  const tv_observer *observer;         // May be NULL.
  const struct tv_paged_batch *paged;  // For a program with PagedAttention.
  int depth;                           // Of the body that is running; 0 in the main graph.
  tv_step_info failed_step;            // Where an error or a stop came. Without a node if not at a step.
} tv_run;

// `inputs` are dense and row-major, and have the kinds, dtypes, ranks and fixed sizes that the graph
// declares. They are only read. A zeroed entry of `outputs` gets a dense row-major value that owns its
// memory, which for a tensor nothing else refers to. An entry that has data is written into, and must have
// the right shape and dtype and not overlap an input. After a failure there is nothing to release.
TV_MUST_USE tv_status tv_program_run(tv_program *program, tv_run *run, const tv_tensor *inputs,
                                     tv_tensor *outputs);

// The same, with an entry of `caches` for each input, or NULL. A cache may have any strides. The step that
// extends it does so in place, past its end, or else in new memory with room to spare. That output is not
// dense.
TV_MUST_USE tv_status tv_program_run_growing(tv_program *program, tv_run *run, const tv_tensor *inputs,
                                             tv_kv_cache *caches, tv_tensor *outputs);

// Describes the outputs that a run on such inputs, which need no data, would give. Those that only running
// can tell, and strings, get a rank of TV_UNKNOWN_RANK. Adds the work to `flops`, unless that is NULL. The
// team, if there is one, may interrupt the planning.
TV_MUST_USE tv_status tv_program_foresee(tv_program *program, tv_team *team, const tv_tensor *inputs,
                                         tv_tensor *out_outputs, double *flops);

typedef struct tv_plan_summary {
  tv_step_info *steps;  // The caller frees it with tv_free.
  int step_count;
  size_t arena_bytes;
  size_t live_bytes;  // The most that is in use at one time: what no arena could go below.
} tv_plan_summary;

// Plans for these inputs, which need no data, and describes the result. With NULL it describes the plan used
// last or, if there is none, the steps alone.
TV_MUST_USE tv_status tv_program_describe(tv_program *program, const tv_tensor *inputs,
                                          tv_plan_summary *out_summary);
// The optimised graph, with its inferred types.
const tv_graph *tv_program_graph(const tv_program *program);
