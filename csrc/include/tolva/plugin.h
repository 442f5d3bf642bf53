// The interface for tolva's plugins: shared libraries that add operators, kernels, ONNX adapters and
// delegates.
//
// A plugin includes only this header, and links to nothing of tolva's or Python's:
//
//   cc -shared -fPIC -I"$(python -c 'import tolva; print(tolva.get_include())')" mine.c -o libmine.so
//
// It names a function with TOLVA_PLUGIN, which tolva.load_plugin calls with the table of the host's
// functions. Every callback gets a context, which is valid until it returns and only on its thread, and so is
// whatever the host hands out through that context. Callbacks may run on any thread, and several at once.
//
// Compatibility: a struct with a `size` field only ever grows at its end. Set the field to the struct's
// sizeof, and leave unused fields zero. The other structs never change. A plugin works with every later
// tolva.
#ifndef TOLVA_PLUGIN_H
#define TOLVA_PLUGIN_H

#include "types.h"

#ifdef __cplusplus
extern "C" {
#endif

// Rises whenever something is added. A host refuses a plugin that was built for a higher one.
#define TOLVA_ABI_VERSION 1

// What callbacks and most host functions return. A host function that fails has already recorded why, so its
// result is simply passed on.
typedef int tolva_result;
enum { TOLVA_OK = 0, TOLVA_FAILED = 1 };

// A set of dtypes is several of these, joined by |. The empty set stands for all.
#define TOLVA_ONLY(dtype) ((uint64_t)1 << (dtype))

// Any negative size in a shape is not known yet. One below TOLVA_UNKNOWN stands for a symbol: copy it, and
// the result has that symbol, but do no arithmetic on it.
typedef struct tolva_tensor {
  size_t size;
  tolva_dtype dtype;
  tolva_shape shape;
  int64_t count;  // Of elements; TOLVA_UNKNOWN unless the whole shape is known.
  // Dense and row-major. Never write to an input. Outside `execute` it is NULL, but for small constant
  // inputs.
  void *data;
} tolva_tensor;

typedef int32_t tolva_attribute_type;
enum {
  TOLVA_INT = 1,
  TOLVA_FLOAT = 2,
  TOLVA_STRING = 3,
  TOLVA_TENSOR = 4,
  TOLVA_INTS = 7,
  TOLVA_FLOATS = 8,
  TOLVA_STRINGS = 9,
};

// An attribute's value, in the field that its type says. In a prototype, that value is the default.
typedef struct tolva_attribute {
  size_t size;
  const char *name;
  tolva_attribute_type type;
  int32_t required;  // In a prototype: there is no default.
  int64_t integer;
  float number;
  const char *text;
  const tolva_tensor *tensor;
  int64_t count;  // Of a list's items.
  const int64_t *integers;
  const float *numbers;
  const char *const *texts;
} tolva_attribute;

typedef struct tolva_context tolva_context;

typedef struct tolva_op {
  size_t size;
  const char *name;  // "Foo", or with a domain, "com.acme::Foo".
  const char *summary;
  // Names between spaces. "mask?" is optional, and "rest*", which must come last, takes any number.
  const char *inputs;
  const char *outputs;
  const uint64_t *input_dtypes;  // Optional: a set for each input.
  const tolva_attribute *attributes;
  int32_t attribute_count;
  // Calls set_output for each output. It runs when a graph is built, where sizes may be unknown, and again
  // for each set of real shapes. What it leaves unknown even then, the kernel sets with allocate_output.
  // Without it, outputs have the first input's dtype and the shape that all inputs broadcast to.
  tolva_result (*infer)(tolva_context *context);
} tolva_op;

// Each node has an instance for every run that is under way at once, so an instance is never used by two
// threads together. Only `execute` is required.
typedef struct tolva_kernel {
  size_t size;
  const char *op;        // A plugin's, one registered in Python, or a built-in one that this replaces.
  uint64_t dtypes;       // Of the first input.
  const char *provider;  // Optional: the kernel then serves only a device that names this provider.
  tolva_result (*init)(tolva_context *context, void **out_instance);
  tolva_result (*prepare)(tolva_context *context, void *instance);  // Once, with what is known before a run.
  tolva_result (*resize)(tolva_context *context, void *instance);   // Before `execute`, when shapes are new.
  tolva_result (*execute)(tolva_context *context, void *instance);
  void (*free)(void *instance);  // Whenever `init` has succeeded.
} tolva_kernel;

// Maps a foreign operator to ours while a file is read. In `adapt`, the context's node is the foreign one.
typedef struct tolva_adapter {
  size_t size;
  const char *origin;
  int32_t first_opset;
  int32_t last_opset;  // 0 for all later ones.
  // With a target, the node becomes one of that operator. It keeps its attributes if there is no `adapt`, and
  // otherwise has those that `adapt` sets. Without a target, `adapt` builds nodes and gives the outputs.
  const char *target;
  tolva_result (*adapt)(tolva_context *context);
} tolva_adapter;

// Another runtime, which takes whole partitions of a graph. A context lists it among its devices by its name.
typedef struct tolva_delegate {
  size_t size;
  const char *name;
  int32_t (*supports)(tolva_context *context);  // Whether to take the context's node.
  // The context's node is the partition: read it with next_node, or as partition_onnx.
  tolva_result (*compile)(tolva_context *context, void **out_compiled);
  // Calls allocate_output for every output. Several threads may execute one partition at once.
  tolva_result (*execute)(tolva_context *context, void *compiled);
  void (*free)(void *compiled);  // Optional.
} tolva_delegate;

// A tensor of a partition, or of the graph that an adapter builds. There, the foreign node's inputs are 0, 1,
// 2 and so on.
typedef int32_t tolva_value;
enum { TOLVA_NO_VALUE = -1 };

typedef void (*tolva_task)(void *argument, int64_t index, int32_t worker);

typedef struct tolva_host {
  size_t size;
  int32_t abi_version;

  // Records an error, as printf formats it, and returns TOLVA_FAILED. The host adds the node's name.
  tolva_result (*fail)(tolva_context *context, const char *format, ...);

  // While loading. These copy what they are given. Nothing takes effect unless the whole plugin loads.
  tolva_result (*register_op)(tolva_context *context, const tolva_op *op);
  tolva_result (*register_kernel)(tolva_context *context, const tolva_kernel *kernel);
  tolva_result (*register_adapter)(tolva_context *context, const tolva_adapter *adapter);

  // The node. An absent input, output or attribute is NULL. An attribute that was not given has its default.
  int32_t (*input_count)(tolva_context *context);
  int32_t (*output_count)(tolva_context *context);
  const tolva_tensor *(*input)(tolva_context *context, int32_t index);
  const tolva_tensor *(*output)(tolva_context *context, int32_t index);
  const tolva_attribute *(*attribute)(tolva_context *context, const char *name);

  // In `infer`. A NULL shape has an unknown rank.
  tolva_result (*set_output)(tolva_context *context, int32_t index, tolva_dtype dtype,
                             const tolva_shape *shape);

  // The shape toolkit, as in tolva.infershape. No axes mean all, unless `empty_means_none`. `assumed_rank`
  // may be TOLVA_UNKNOWN. A format is "NHWC" or the like.
  tolva_result (*broadcast)(tolva_context *context, const tolva_shape *shapes, int32_t count,
                            int32_t conservative, tolva_shape *out_shape);
  tolva_result (*reduce)(tolva_context *context, const tolva_shape *shape, const int64_t *axes,
                         int32_t axis_count, int32_t keep_dims, int32_t empty_means_none,
                         int32_t assumed_rank, tolva_shape *out_shape);
  tolva_result (*expand_to_format)(tolva_context *context, const tolva_shape *shape, const char *format,
                                   tolva_shape *out_shape);

  // In `execute`. Gives an output that inference could not size its shape and memory. NULL on failure.
  const tolva_tensor *(*allocate_output)(tolva_context *context, int32_t index, const tolva_shape *shape);
  // Memory until the callback returns, aligned to 64 bytes and not zeroed. NULL on failure.
  void *(*scratch)(tolva_context *context, size_t bytes);
  // Runs the task for each index below `count` on the model's threads. `worker` is below worker_count. A task
  // must not use the context.
  void (*parallel_for)(tolva_context *context, int64_t count, tolva_task task, void *argument);
  int32_t (*worker_count)(tolva_context *context);

  // In `adapt`. After a failure the others do nothing, so one check at the end is enough.
  // Sets an attribute of the target.
  tolva_result (*set_attribute)(tolva_context *context, const tolva_attribute *attribute);
  // Adds a node, as of ONNX's opset 29, and returns its first output. The others have the following numbers.
  tolva_value (*add_node)(tolva_context *context, const char *op, const tolva_value *inputs,
                          int32_t input_count, const tolva_attribute *attributes, int32_t attribute_count,
                          int32_t output_count);
  tolva_value (*add_constant)(tolva_context *context, const tolva_tensor *tensor);
  tolva_result (*give_output)(tolva_context *context, int32_t index, tolva_value value);

  // For delegates. The first is for while loading, and the second names the node's operator, as "Relu".
  tolva_result (*register_delegate)(tolva_context *context, const tolva_delegate *delegate);
  const char *(*op_type)(tolva_context *context);
  // In `compile`. Moves the context to the partition's next node, whose constant inputs then all have data.
  // After the last it returns 0, and the context is the partition's again.
  int32_t (*next_node)(tolva_context *context);
  // The numbers by which the partition and its nodes are wired together.
  tolva_value (*input_value)(tolva_context *context, int32_t index);
  tolva_value (*output_value)(tolva_context *context, int32_t index);
  const void *(*partition_onnx)(tolva_context *context,
                                size_t *out_bytes);  // A whole model; NULL on failure.
} tolva_host;

typedef struct tolva_plugin {
  size_t size;
  int32_t abi_version;
  // Registers what the plugin has. `host` stays valid for good, so keep it in a static variable.
  tolva_result (*load)(const tolva_host *host, tolva_context *context);
} tolva_plugin;

extern __attribute__((visibility("default"))) const tolva_plugin tolva_plugin_entry;

#define TOLVA_PLUGIN(load) \
  const tolva_plugin tolva_plugin_entry = {sizeof(tolva_plugin), TOLVA_ABI_VERSION, (load)}

#ifdef __cplusplus
}
#endif

#endif
