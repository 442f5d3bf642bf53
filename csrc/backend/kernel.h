// The contract between the engine and the code that computes an operator.
//
// A kernel works in three stages, so that the last has nothing left to decide:
//
//   prepare  once for a program: reads attributes into `state`, and packs weights.
//   resize   once for a set of shapes: picks layouts, algorithm and scratch memory, and fills `plan`.
//   run      on every call, perhaps on several threads at once: only reads `state` and `plan`.
//
// The first two are optional. By default a kernel gets dense row-major inputs and outputs that do not
// overlap, of shapes that the operator's `infer` has accepted. It must write every element of its outputs. It
// is not run if all its outputs are views or empty, but must expect empty inputs. Whatever the sizes, it must
// notice an interruption within some milliseconds: see base/threads.h.
#pragma once

#include "backend/weights.h"
#include "graph/infer.h"

// The choices that a user makes for a model, and that change what kernels do.
typedef struct tv_kernel_options {
  bool winograd;
} tv_kernel_options;

typedef struct tv_prepare {
  const tv_node *node;  // With its inferred facts. It outlives the kernel.
  const struct tv_backend *backend;
  const tv_kernel_options *options;
  tv_weights *weights;
  tv_region *region;                         // For tables that live as long as `state`.
  void *state;                               // `state_size` zeroed bytes.
  uint32_t taken;                            // See tv_prepare_take.
  const struct tv_compile_options *compile;  // For the runtime's own kernels, which compile bodies.
} tv_prepare;

// If the input is a constant, returns it for the kernel to pack, now or in `resize`; or else NULL. The engine
// then never loads it: later stages see its shape and no data. It keeps its own dtype, whatever `floats_as`.
tv_constant *tv_prepare_take(tv_prepare *prepare, int input);

typedef struct tv_output_alias {
  enum { TV_OWN_MEMORY, TV_MAY_OVERWRITE, TV_VIEW, TV_MAY_EXTEND, TV_JOIN, TV_PART } mode;
  uint32_t inputs;  // For TV_MAY_OVERWRITE: a bit for each input that would do.
  int input;        // For TV_VIEW, with the offset in elements; or the one to extend.
  int64_t offset;
  int axis;  // For TV_JOIN.
} tv_output_alias;

// A place for the first output: a range along one axis of the tensor that it will be concatenated into.
typedef struct tv_offer {
  tv_tensor whole;
  bool has_order;  // Whether another part has settled the whole's strides.
  int axis;
  int64_t first;
  int64_t length;
} tv_offer;

typedef struct tv_resize {
  const tv_node *node;
  // What the operator's `infer` was given, with the data of the TV_SHAPING inputs, so that a kernel can share
  // the operator's code for reading them.
  const tv_infer *infer;
  const tv_kernel_options *options;
  tv_weights *weights;
  tv_region *region;  // For tables that live as long as `plan`.
  tv_team *team;  // Of the run that waits for the plan, if one does. A plan that it interrupts is dropped.
  const void *state;
  void *plan;  // `plan_size` zeroed bytes.

  // Descriptions without data; NULL where absent. To get an input in another layout, give it other dense
  // strides, by tv_tensor_set_order, and the engine copies it. Outputs start row-major, and may likewise be
  // given any dense order. An output whose size only running can tell has a rank of TV_UNKNOWN_RANK.
  int input_count;
  tv_tensor *const *inputs;
  int output_count;
  tv_tensor *const *outputs;
  const tv_offer *offer;     // May be NULL. See tv_resize_allow_gaps.
  tv_output_alias *aliases;  // One for each output; set through the functions below.

  size_t scratch_bytes;         // Shared by the team.
  size_t worker_scratch_bytes;  // For each of its members.
  const char *algorithm;        // Shown in the plan instead of the kernel's name. A literal.
  const char *not_int8;         // Why an int8 node multiplies floats at these shapes, if it does. A literal.
  double flops;                 // For profiles. By default, one for each output element.
} tv_resize;

// Makes the output a view of the input, with the strides that the kernel has given the output. Both have
// the same element size.
void tv_resize_view(tv_resize *resize, int output, int input, int64_t offset);
// Says that the output may share the input's memory. The engine does so only if nobody else needs the input
// and the two have the same shape, layout and element size.
void tv_resize_may_overwrite(tv_resize *resize, int output, int input);
// Says that the output is the input with more appended, as a cache is. The kernel then writes through
// whatever row-major strides the output has when it runs, and leaves the input be if both start at one
// address.
void tv_resize_may_extend(tv_resize *resize, int output, int input);
// Says that the output is all the inputs, end to end along the axis. It may extend the first, and any input
// may already lie in its place.
void tv_resize_join(tv_resize *resize, int output, int axis);
// Says that the first output, which has its dense order by now, may have gaps between its rows along the
// innermost axis. The kernel must leave those alone. Returns the distance from one row to the next.
int64_t tv_resize_allow_gaps(tv_resize *resize, int innermost);

typedef struct tv_call {
  const tv_node *node;
  const void *state;
  const void *plan;
  int input_count;                 // The node's captures follow.
  const tv_tensor *const *inputs;  // NULL where absent.
  int output_count;
  tv_tensor *const *outputs;
  tv_team *team;
  void *scratch;  // Aligned to TV_ALIGNMENT, as is each worker's. Not zeroed.
  char *worker_scratch;
  size_t worker_scratch_stride;
  tv_allocator *allocator;             // For memory whose size depends on data.
  tv_region *strings;                  // For new strings; only on the calling thread.
  struct tv_run *run;                  // For the runtime's own kernels, which run bodies.
  const struct tv_paged_batch *paged;  // The sequences that a decoder is reading, or NULL.
} tv_call;

static inline const tv_tensor *tv_call_input(const tv_call *call, int index) {
  return index < call->input_count ? call->inputs[index] : NULL;
}

static inline tv_tensor *tv_call_output(const tv_call *call, int index) {
  return index < call->output_count ? call->outputs[index] : NULL;
}

static inline void *tv_call_worker_scratch(const tv_call *call, int worker) {
  return call->worker_scratch + (size_t)worker * call->worker_scratch_stride;
}

// For an output whose size only running can tell: gives it this shape and dense row-major memory. Does
// nothing if inference found the shape after all. A kernel may instead store any value that owns its memory
// in such an output, and must do so for a sequence, a map or an optional. The engine releases outputs, also
// on failure.
TV_MUST_USE tv_status tv_call_allocate(const tv_call *call, int output, int rank, const int64_t *dims);

// Gives an output, whether it has a size or not, a value of any kind and strides that the kernel got
// elsewhere. Memory is shared where it can be. Strings are copied to `call->strings`, since later steps may
// refer to them after the output is gone.
TV_MUST_USE tv_status tv_call_give(const tv_call *call, int output, const tv_tensor *value);
// Does that for the strings of a dense tensor, in place. Ignores other dtypes.
TV_MUST_USE tv_status tv_call_adopt_strings(const tv_call *call, const tv_tensor *dense);

#define TV_ALL_INPUTS UINT32_MAX
#define TV_LAST_INPUT_BIT 31

typedef struct tv_kernel {
  const char *op;      // NULL leaves the choice of operators to `supports`.
  const char *domain;  // NULL for the default one. A kernel serves all opsets: see node->opset.
  const char *name;    // Shown in the plan; by default the operator's.

  // A node gets the first kernel that is listed for its operator, whose `dtypes` have its first input's dtype
  // (or, without inputs, its first output's; 0 means any), and that `supports` it, if that is set.
  tv_dtypes dtypes;
  bool (*supports)(const tv_node *node);

  // If set, the engine converts all floating, or all integer, inputs and outputs to and from this dtype. So
  // one float32 kernel also serves float16 and bfloat16, and one in float64 every float.
  tv_dtype floats_as;
  tv_dtype integers_as;
  // A bit for each input that may come with any strides; the last bit stands for all later inputs too.
  uint32_t strided_inputs;
  // It runs Python, which may move the caller's stack, so no other step may run beside it.
  bool runs_alone;

  // For a device with memory of its own. Likewise, the inputs that stay on the host, as TV_SHAPING ones do;
  // and optionally the order in which to keep a constant input on the device, if that is not row-major.
  uint32_t host_inputs;
  tv_order (*constant_order)(const tv_node *node, int input);

  size_t state_size;
  size_t plan_size;
  const void
      *data;  // For kernels that share their functions; `state` starts as a copy of `state_size` bytes.
  tv_status (*prepare)(tv_prepare *prepare);
  tv_status (*resize)(tv_resize *resize);
  tv_status (*run)(const tv_call *call);
  // For a kernel that may extend an input, but with some data also writes inside it: whether these inputs,
  // which have any strides, are such. It then gets other memory for the output.
  bool (*rewrites_past)(const tv_tensor *const *inputs);
  void (*release)(void *state);  // Also after a failed `prepare`.
} tv_kernel;

static inline bool tv_kernel_reads_on_host(const tv_kernel *kernel, int input) {
  return (kernel->host_inputs >> (input < TV_LAST_INPUT_BIT ? input : TV_LAST_INPUT_BIT)) & 1;
}

// Whether the node's results are its first input under other strides.
bool tv_node_is_view(const tv_node *node);

typedef struct tv_kernel_family {
  const tv_kernel *kernels;
  size_t count;
} tv_kernel_family;

// The first kernel of the family that takes the node, or NULL.
const tv_kernel *tv_kernel_family_find(const tv_kernel_family *family, const tv_node *node);
