// This folder reads operators that are not ONNX's own, such as ONNX Runtime's com.microsoft domain. Start
// with this file, and then microsoft.c for examples. foreign_nodes.h says how the importer calls the
// adapters.
//
// Adapters turn a foreign operator in a file into nodes of ours, while the file is read.
//
// An adapter either renames the node, or builds others in front of it and says which values take the place of
// its outputs:
//
//   static tv_status adapt_swish(tv_expansion *to) {
//     tv_value *x = tv_expand_input(to, 0);
//     tv_expand_output(to, 0, TV_EMIT(to, "Mul", x, TV_EMIT(to, "Sigmoid", x)));
//     return TV_OK;
//   }
//
// Building never reports failure: the first error stays in the expansion, and later calls do nothing and give
// NULL. The foreign node's inputs have their inferred types. Rely on dtypes, ranks and the shapes of
// constants, but not on other sizes, which the user may yet change.
#pragma once

#include "graph/graph.h"

#define TV_MICROSOFT "com.microsoft"

typedef struct tv_expansion {
  tv_node *node;  // The foreign node. Read its attributes with tv_node_int and the like.
  void *context;  // The adapter's.
  tv_node *last;  // The node that was emitted last.
  tv_status status;
  int first_node_id;  // Nodes and values from these ids on belong to the expansion.
  int first_value_id;
  bool renamed;
} tv_expansion;

typedef struct tv_adapter {
  // The foreign operator: its name, domain, and opsets from `since` through `until` (0 for all later ones).
  // With `outputs` set, a node is first verified against its ports and attributes, and gets their defaults;
  // otherwise it may have any. `infer` is not used.
  tv_op origin;
  tv_status (*adapt)(tv_expansion *expansion);
  void *context;
} tv_adapter;

// The built-in adapters. Each file that has some defines one family, and adapters.def lists them.
typedef struct tv_adapter_family {
  const tv_adapter *adapters;
  size_t count;
} tv_adapter_family;

#define TV_DEFINE_ADAPTERS(name, list) \
  const tv_adapter_family tv_##name##_adapters = {(list), sizeof(list) / sizeof((list)[0])}

#define TV_FAMILY(name) extern const tv_adapter_family tv_##name##_adapters;
#include "formats/contrib/adapters.def"
#undef TV_FAMILY

// Users' adapters come before built-in operators and adapters, and the newest that covers an opset wins. One
// for the same operator and opsets is replaced. The names are copied; ports and attributes must last until
// `release(context)`, which may be NULL, and runs once, on any thread, also if this fails.
TV_MUST_USE tv_status tv_adapter_register(const tv_adapter *adapter, void (*release)(void *context));
// Removes the users' adapters for which `matches` holds, and counts them. It runs under a lock.
size_t tv_adapter_unregister(bool (*matches)(const tv_adapter *adapter, const void *key), const void *key);

// Keeps the first error. Returns whether all is still well.
bool tv_expand_check(tv_expansion *to, tv_status status);

// Makes the foreign node itself one of `op`, with its inputs, outputs and attributes as they are by then.
void tv_expand_rename(tv_expansion *to, const tv_op *op, int opset);

// NULL if absent.
static inline tv_value *tv_expand_input(const tv_expansion *to, int index) {
  return tv_node_input(to->node, index);
}

// Whether anything reads that output of the foreign node. Every such output must be given.
bool tv_expand_wants(const tv_expansion *to, int index);
// Use the result, and no longer `value`, for further nodes. Does nothing for an absent output.
tv_value *tv_expand_output(tv_expansion *to, int index, tv_value *value);

// Adds a node and returns its first output. NULL inputs are absent.
tv_value *tv_expand_node(tv_expansion *to, const tv_op *op, int opset, tv_value *const *inputs,
                         int input_count, int output_count);
// The same for an operator of the default domain, as of the newest opset.
tv_value *tv_expand_standard(tv_expansion *to, const char *type, tv_value *const *inputs, int input_count,
                             int output_count);
#define TV_EMIT_MANY(to, type, output_count, ...)           \
  tv_expand_standard(to, type, (tv_value *[]){__VA_ARGS__}, \
                     (int)(sizeof((tv_value *[]){__VA_ARGS__}) / sizeof(tv_value *)), output_count)
#define TV_EMIT(to, type, ...) TV_EMIT_MANY(to, type, 1, __VA_ARGS__)
// Adds a whole graph on `inputs`, one for each of its own, and gives its outputs as the foreign node's.
void tv_expand_graph(tv_expansion *to, const tv_graph *graph, tv_value *const *inputs);

// These concern the node that was emitted last.
tv_value *tv_expand_result(const tv_expansion *to, int index);
void tv_expand_set_int(tv_expansion *to, const char *name, int64_t value);
void tv_expand_set_float(tv_expansion *to, const char *name, float value);
void tv_expand_set_text(tv_expansion *to, const char *name, const char *text);
void tv_expand_set_ints(tv_expansion *to, const char *name, const int64_t *values, int count);
// Copies the foreign node's attributes, given or default, whose names are listed as in "axis epsilon".
void tv_expand_copy(tv_expansion *to, const char *names);

// Constants. The tensor is kept, as by tv_tensor_keep.
tv_value *tv_expand_constant(tv_expansion *to, const tv_tensor *tensor);
tv_value *tv_expand_scalar(tv_expansion *to, tv_dtype dtype, double value);
tv_value *tv_expand_ints(tv_expansion *to, const int64_t *values, int count);
#define TV_INTS(to, ...)                             \
  tv_expand_ints(to, (const int64_t[]){__VA_ARGS__}, \
                 (int)(sizeof((int64_t[]){__VA_ARGS__}) / sizeof(int64_t)))
// A number in the dtype that `like`, an input of the foreign node, is computed in. For 16 bits that is
// float32.
tv_value *tv_expand_scalar_like(tv_expansion *to, tv_value *like, float value);
// Likewise converts a constant, or the result of a MatMulInteger.
tv_value *tv_expand_cast_like(tv_expansion *to, tv_value *value, tv_value *like);
// Emits a Cast, unless the value is known to have that dtype.
tv_value *tv_expand_cast(tv_expansion *to, tv_value *value, tv_dtype dtype);
