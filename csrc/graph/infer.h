// Type and shape inference.
//
// An operator has one `infer` function. It runs when a graph is built, on symbolic shapes, and again for each
// shape plan, on real ones, with the data of all TV_SHAPING inputs. Kernels rely on that second run and check
// no shape themselves, so it must refuse whatever would take a kernel out of bounds, and must then give every
// output a static shape unless only running can tell. It never allocates, and only reads the node.
//
// Before `infer` runs, the inputs' kinds and dtypes have been checked against the ports. Each output starts
// as a tensor of unknown rank, with the dtype that its port's group, or its only allowed dtype, implies.
//
// `track` is optional, and runs only at build time, for an integer or bool output of static shape with at
// most TV_MAX_TRACKED elements. It fills in what it can of elements that start out unknown. This is how sizes
// flow through Shape, Gather, Concat and Reshape.
#pragma once

#include "graph/graph.h"

typedef struct tv_infer {
  const tv_node *node;  // For its attributes, its opset and which outputs are present; not for its facts.
  tv_dims *dims;        // NULL in a shape plan.
  int input_count;
  const tv_fact *const *inputs;  // NULL where absent. The node's captures follow.
  int output_count;
  tv_fact *outputs;  // Absent ones too, which are ignored.
} tv_infer;

static inline const tv_fact *tv_infer_input(const tv_infer *infer, int index) {
  return index < infer->input_count ? infer->inputs[index] : NULL;
}

static inline const tv_shape *tv_infer_shape(const tv_infer *infer, int index) {
  return &infer->inputs[index]->type.shape;
}

static inline tv_shape *tv_infer_output_shape(const tv_infer *infer, int index) {
  return &infer->outputs[index].type.shape;
}

// A short list of integers that an operator takes as an input or, in older opsets, as an attribute.
typedef struct tv_int_list {
  bool given;  // False if there is neither; the list is then empty and known.
  bool known;  // Whether the count and all items are, so that `values` can be used.
  int count;   // -1 if not known.
  tv_dim items[TV_MAX_TRACKED];
  int64_t values[TV_MAX_TRACKED];
} tv_int_list;

// `attribute` may be NULL. A list longer than TV_MAX_TRACKED is an error.
TV_MUST_USE tv_status tv_infer_int_list(const tv_infer *infer, int input, const char *attribute,
                                        tv_int_list *out_list);
// Refuses an input, if present, whose rank is known and outside [low, high].
TV_MUST_USE tv_status tv_infer_check_rank(const tv_infer *infer, int input, int low, int high);
// Refuses an input, if present, that certainly does not have one element.
TV_MUST_USE tv_status tv_infer_check_scalar(const tv_infer *infer, int input);
// Refuses an input, if present, whose size on `axis` (from the end if negative) certainly is not `expected`.
TV_MUST_USE tv_status tv_infer_check_dim(const tv_infer *infer, int input, int axis, tv_dim expected);

// Ready-made `infer` functions. Every output gets the first input's shape; or all the inputs' broadcast.
TV_MUST_USE tv_status tv_infer_same(tv_infer *infer);
TV_MUST_USE tv_status tv_infer_broadcast(tv_infer *infer);

// Starts the outputs as described above, calls the operator's `infer`, and refuses a negative size. For a
// caller that brings its own facts, such as a shape plan; it does not check dtypes again.
TV_MUST_USE tv_status tv_infer_run(tv_infer *infer);

// Refuses a value, called `name`, whose kind or dtype an input port does not take.
TV_MUST_USE tv_status tv_port_check_type(const tv_port *port, const char *name, const tv_type *type);

// Checks the inputs' types, infers and tracks, and stores the facts in the node's outputs. A size that stays
// unknown becomes an opaque one, so that the nodes after it can still be seen to agree. Errors name the node.
TV_MUST_USE tv_status tv_node_infer(tv_node *node);
// The same for every node, in order. An operator with subgraphs infers them from its own `infer`.
TV_MUST_USE tv_status tv_graph_infer(tv_graph *graph);
