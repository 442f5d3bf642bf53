// The host's side of include/tolva/plugin.h.
//
// Each callback gets a context on the stack. It translates between the engine's types and the plugin's, owns
// whatever is handed out, and keeps the first error. A plugin is trusted not to corrupt memory, but its
// mistakes in using the interface are errors like any other.
#pragma once

#include "backend/delegate.h"
#include "base/growing_struct.h"
#include "formats/contrib/adapter.h"
#include "include/tolva/plugin.h"
#include "runtime/custom.h"

struct tolva_context {
  tv_status status;
  tv_code code;  // Of the errors that the plugin reports.
  tv_region region;
  const tv_node *node;
  tv_dims *dims;             // Where symbolic sizes live; may be NULL.
  TV_ARRAY(tv_dim) symbols;  // What the sizes below TOLVA_UNKNOWN stand for.
  TV_ARRAY(tv_blob *) held;
  tolva_tensor **inputs;  // NULL where absent.
  tolva_tensor **outputs;

  // At most one of these is set.
  struct tv_plugin_loader *loader;
  tv_infer *infer;
  const tv_call *call;
  const tv_node *partition;  // That a delegate is compiling.
  struct tv_plugin_adaptation *adaptation;
};

extern const tolva_host tv_plugin_host;

// Keeps the first error.
tolva_result tv_plugin_check(tolva_context *context, tv_status status);
// Refuses a host function that is called from the wrong callback.
bool tv_plugin_require(tolva_context *context, bool allowed, const char *function, const char *callback);
// Frees the context, and gives the callback's outcome.
TV_MUST_USE tv_status tv_plugin_finish(tolva_context *context, tolva_result result, const char *callback);

// Describes the node's operands by their facts, or by `infer`'s if that is set. Floats become `floats_as`.
TV_MUST_USE tv_status tv_plugin_show_facts(tolva_context *context, tv_dtype floats_as);
// The same by the tensors of `call`.
TV_MUST_USE tv_status tv_plugin_show_tensors(tolva_context *context);
void tv_plugin_show_tensor(const tv_tensor *tensor, tolva_tensor *out_tensor);
TV_MUST_USE tv_status tv_plugin_show_shape(tolva_context *context, const tv_shape *shape,
                                           tolva_shape *out_shape);
TV_MUST_USE tv_status tv_plugin_read_shape(const tolva_context *context, const tolva_shape *shape,
                                           tv_shape *out_shape);
// The result borrows the plugin's data.
TV_MUST_USE tv_status tv_plugin_read_tensor(const tolva_tensor *given, tv_tensor *out_tensor);

const tolva_attribute *tv_plugin_attribute(tolva_context *context, const char *name);
// Item `index` of a plugin's list, copied into `region`. The caller releases a tensor's constant.
TV_MUST_USE tv_status tv_plugin_read_attribute(const tolva_attribute *list, int index, tv_region *region,
                                               tv_attribute_spec *out_spec);

// Loading.
tolva_result tv_plugin_register_op(tolva_context *context, const tolva_op *op);
tolva_result tv_plugin_register_kernel(tolva_context *context, const tolva_kernel *kernel);
tolva_result tv_plugin_register_adapter(tolva_context *context, const tolva_adapter *adapter);
tolva_result tv_plugin_register_delegate(tolva_context *context, const tolva_delegate *delegate);

// A plugin's prototype, and its `infer`.
typedef struct tv_plugin_op {
  tv_op op;
  tolva_result (*infer)(tolva_context *context);
} tv_plugin_op;
TV_MUST_USE tv_status tv_plugin_infer(tv_infer *infer);

// The functions of a kernel whose context is a tolva_kernel.
extern const tv_kernel tv_plugin_kernel;

// An adapter's context, its `adapt`, and what that may call.
typedef struct tv_plugin_adapter {
  tv_adapter_target target;
  tolva_result (*adapt)(tolva_context *context);
} tv_plugin_adapter;
TV_MUST_USE tv_status tv_plugin_adapt(tv_expansion *to);
tolva_result tv_plugin_set_attribute(tolva_context *context, const tolva_attribute *given);
tolva_value tv_plugin_add_node(tolva_context *context, const char *op, const tolva_value *inputs,
                               int32_t input_count, const tolva_attribute *attributes,
                               int32_t attribute_count, int32_t output_count);
tolva_value tv_plugin_add_constant(tolva_context *context, const tolva_tensor *tensor);
tolva_result tv_plugin_give_output(tolva_context *context, int32_t index, tolva_value number);

// A delegate, and what its `compile` may call.
typedef struct tv_plugin_delegate {
  tv_delegate base;
  tolva_delegate given;
  struct tv_plugin_delegate *next;
} tv_plugin_delegate;
TV_MUST_USE tv_status tv_plugin_delegate_init(tv_plugin_delegate *delegate, const tolva_delegate *given);
void tv_plugin_delegate_publish(tv_plugin_delegate *delegate);
const char *tv_plugin_op_type(tolva_context *context);
int32_t tv_plugin_next_node(tolva_context *context);
tolva_value tv_plugin_input_value(tolva_context *context, int32_t index);
tolva_value tv_plugin_output_value(tolva_context *context, int32_t index);
const void *tv_plugin_partition_onnx(tolva_context *context, size_t *out_bytes);
