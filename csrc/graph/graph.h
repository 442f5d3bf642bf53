// This folder has the graph that files are read into and that passes rewrite, with its inference (infer.h)
// and its verifier. Start with this file, and then op.h, which says what an operator declares.
//
// The graph: nodes in an order in which they can run, joined by values that know their producer and uses.
//
// A graph owns its nodes, values, names and subgraphs, and holds references to its constants. Removed nodes
// stay readable until it is released. Read fields freely, but change edges only through the functions here.
//
// A subgraph never refers to an outer value. What it captures, its node lists after its own inputs, and
// every subgraph of that node receives all the captures, in that order, as its last inputs. So a pass needs
// no notion of scope, and a body compiles like any other graph.
#pragma once

#include "base/array.h"
#include "graph/op.h"

typedef struct tv_graph tv_graph;
typedef struct tv_node tv_node;

typedef struct tv_use {
  tv_node *node;
  struct tv_value *value;  // NULL for an absent optional input.
  struct tv_use *previous;
  struct tv_use *next;
} tv_use;

// A value is a node's output, an input of the graph, a constant, or symbolic: settled by `fact.elements`.
typedef struct tv_value {
  const char *name;
  int id;  // Below the graph's value_count; for side tables.
  tv_fact fact;
  tv_node *producer;
  int output_index;
  // Set for a constant, and for an input that has a default. Ask tv_value_constant for the first meaning.
  tv_constant *constant;
  bool is_input;
  int output_count;  // How often the graph lists it as an output.
  int use_count;
  tv_use *uses;
} tv_value;

typedef struct tv_source {
  const char *name;
  bool forced;     // A name or a type asked for this node's precision.
  bool sensitive;  // None did, and its operator is sensitive.
  struct tv_source *next;
} tv_source;

// What `weights=` asks of a node's weights; see passes/precision/narrow_weights.h.
typedef struct tv_weights_rule {
  tv_dtype dtype;  // As in tv_encoding.
  int block;
  bool named;   // By the node's name or its type, and not by a glob or a blanket.
  bool is_new;  // The weights have yet to be rounded by it.
} tv_weights_rule;

struct tv_node {
  const char *name;
  int id;  // Below the graph's node_count.
  const tv_op *op;
  int opset;  // Of the operator's domain, as the node's file declared it.
  tv_graph *graph;
  int input_count;  // Without the captures, which follow in `inputs`.
  int capture_count;
  tv_use *inputs;
  int output_count;
  tv_value **outputs;                  // NULL for an absent optional output.
  TV_ARRAY(tv_attribute) attributes;   // Those that were given.
  TV_ARRAY(tv_node *) control_inputs;  // These run first.
  int control_use_count;               // How many nodes have this one as a control input.
  // The source graph's nodes that this one stands for. At first, itself.
  tv_source *sources;
  tv_source *last_source;
  tv_dtype precision;    // What the user asks it to compute in, or TV_UNDEFINED for the file's type.
  bool precision_named;  // By its name or its type, and not by a glob or a blanket.
  tv_weights_rule weights;
  const char *reason;  // Why it does not run where or how it was asked to, or NULL.
  // Set while compiling. Nodes fuse only with others of their group: those of one precision.
  int group;
  bool sealed;  // A user's kernel computes it, so no pass may fold it, rewrite it or look through it.
  const struct tv_user_kernels *user_kernels;  // Where a sealed node finds that kernel.
  const struct tv_backend *device;             // NULL for the CPU. Fusions do not cross devices either.
  const char *fallback;                        // Why it is not on an earlier device; or NULL.
  bool removed;
  tv_node *previous;
  tv_node *next;
};

typedef struct tv_graph_output {
  const char *name;  // Stays, whichever value comes to provide it.
  tv_value *value;
  const tv_type *declared;  // What the file says, or NULL. Shown to users, never relied on.
} tv_graph_output;

typedef struct tv_property {
  const char *key;
  const char *value;
} tv_property;

typedef TV_ARRAY(tv_property) tv_properties;

// Its arrays, and its nodes', live in its region.
struct tv_graph {
  atomic_long references;
  const char *name;
  tv_region region;
  tv_dims *dims;  // Shared with its subgraphs.
  tv_node *first;
  tv_node *last;
  int node_count;  // Of all that were ever added.
  int value_count;
  TV_ARRAY(tv_value *) inputs;
  TV_ARRAY(tv_graph_output) outputs;
  TV_ARRAY(tv_value *) initializers;  // Every value that was ever given a constant.
  tv_properties metadata;             // The file's own pairs.
  tv_properties header;               // "producer_name", "doc_string" and the file's other fixed fields.
  // The image that its file has, until a model takes it; see backend/packed_image.h. Not cloned.
  _Atomic(tv_blob *) packed_weights;
  // If set, it is shown each node that folding is about to try. Not cloned.
  tv_status (*before_fold)(void *listener, const tv_node *node);
  void *listener;
  TV_ARRAY(tv_constant *) held_constants;
  TV_ARRAY(tv_graph *) held_graphs;
};

// The body may remove `node` or add nodes; a removed node still leads on to the rest.
// NOLINTNEXTLINE(bugprone-macro-parentheses): `node` is being declared.
#define TV_FOR_EACH_NODE(node, graph) for (tv_node *node = (graph)->first; node; node = tv_node_next(node))
tv_node *tv_node_next(const tv_node *node);

// `dims` is the table to share, or NULL for a new one. Here and below, names are copied.
TV_MUST_USE tv_status tv_graph_create(const char *name, tv_dims *dims, tv_graph **out_graph);
tv_graph *tv_graph_retain(tv_graph *graph);
void tv_graph_release(tv_graph *graph);
// A deep copy with a table of dimensions of its own, sharing only constants. It keeps the inputs' types, but
// nothing that was inferred. Only reads `graph`.
TV_MUST_USE tv_status tv_graph_clone(const tv_graph *graph, tv_graph **out_graph);
// Copies the nodes and constants of `body` into `graph`, in front of `before`, with `prefix` before their
// names. `inputs` stand for the body's inputs, and `out_results` gets a value for each of its outputs.
TV_MUST_USE tv_status tv_graph_inline(tv_graph *graph, tv_node *before, const char *prefix,
                                      const tv_graph *body, tv_value *const *inputs, tv_value **out_results);
// A copy of a type in the graph's region and table; NULL without memory.
const tv_type *tv_graph_import_type(tv_graph *graph, const tv_type *type);
// `properties` is the graph's `metadata` or its `header`.
TV_MUST_USE tv_status tv_graph_add_property(tv_graph *graph, tv_properties *properties, const char *key,
                                            const char *value);
// The entry of a header that says what `weights=` asks of the nodes that say nothing else. No node is asked
// for fewer bits.
#define TV_WEIGHTS_KEY "weights"
// NULL for an entry that the header lacks. Setting it to NULL removes it.
const char *tv_graph_header(const tv_graph *graph, const char *key);
TV_MUST_USE tv_status tv_graph_set_header(tv_graph *graph, const char *key, const char *value);

// A value with no role yet, of undefined dtype and unknown rank.
TV_MUST_USE tv_status tv_graph_add_value(tv_graph *graph, const char *name, tv_value **out_value);
TV_MUST_USE tv_status tv_graph_add_input(tv_graph *graph, tv_value *value);
TV_MUST_USE tv_status tv_graph_add_output(tv_graph *graph, const char *name, tv_value *value);
// Retains the constant. The value must have no producer. Sets its fact, unless it is an input.
TV_MUST_USE tv_status tv_graph_set_constant(tv_graph *graph, tv_value *value, tv_constant *constant);
// Makes the input at `index`, which has a default, an ordinary constant.
void tv_graph_freeze_input(tv_graph *graph, size_t index);
// Points every use of `old`, and every graph output that it provides, at `replacement`.
void tv_graph_replace_uses(tv_graph *graph, tv_value *old, tv_value *replacement);
// Searches the whole graph; NULL if there is none.
tv_node *tv_graph_find_node(const tv_graph *graph, const char *name);

typedef struct tv_node_spec {
  const char *name;
  const tv_op *op;
  int opset;
  int input_count;
  int capture_count;
  int output_count;
  tv_node *before;  // NULL appends.
} tv_node_spec;

// All inputs and outputs start absent.
TV_MUST_USE tv_status tv_graph_add_node(tv_graph *graph, const tv_node_spec *spec, tv_node **out_node);
// Drops the node's edges. Its outputs keep their uses and facts, and lose their producer.
void tv_graph_remove_node(tv_graph *graph, tv_node *node);
// Orders the nodes by data and control edges, moving as little as it can. A cycle is an error that names it.
TV_MUST_USE tv_status tv_graph_sort(tv_graph *graph);

void tv_node_set_input(tv_node *node, int index, tv_value *value);
// A value that has a producer is taken from it.
void tv_node_set_output(tv_node *node, int index, tv_value *value);
// Changes the number of inputs and captures, keeping those that both lists have. New ones start absent.
TV_MUST_USE tv_status tv_node_resize_inputs(tv_node *node, int input_count, int capture_count);
// Copies the attribute, in place of any of its name. Tensors and graphs are retained.
TV_MUST_USE tv_status tv_node_set_attribute(tv_node *node, const tv_attribute *attribute);
// Copies all of another node's attributes. Subgraphs are cloned.
TV_MUST_USE tv_status tv_node_copy_attributes(tv_node *node, const tv_node *source);
TV_MUST_USE tv_status tv_node_add_control_input(tv_node *node, tv_node *earlier);
void tv_node_remove_control_input(tv_node *node, tv_node *earlier);
// Moves the sources of `other` to the end of this node's.
void tv_node_take_sources(tv_node *node, tv_node *other);

// NULL if absent, or past the end.
static inline tv_value *tv_node_input(const tv_node *node, int index) {
  return index < node->input_count ? node->inputs[index].value : NULL;
}

static inline tv_value *tv_node_output(const tv_node *node, int index) {
  return index < node->output_count ? node->outputs[index] : NULL;
}

// A node's edges are its inputs, its captures and its control inputs.
static inline size_t tv_node_edge_count(const tv_node *node) {
  return (size_t)node->input_count + (size_t)node->capture_count + node->control_inputs.count;
}

// The node at the other end of an edge, or NULL.
static inline tv_node *tv_node_predecessor(const tv_node *node, size_t edge) {
  size_t data_edges = (size_t)node->input_count + (size_t)node->capture_count;
  if (edge >= data_edges) {
    return node->control_inputs.items[edge - data_edges];
  }
  return node->inputs[edge].value != NULL ? node->inputs[edge].value->producer : NULL;
}

// NULL if `value` is, or if it can change from run to run.
static inline tv_constant *tv_value_constant(const tv_value *value) {
  return value && !value->is_input ? value->constant : NULL;
}

// The attribute as given, or else its default, or else NULL.
const tv_attribute *tv_node_attribute(const tv_node *node, const char *name);
// Likewise, but with 0, "" or an empty list where there is none. On a verified node the type is right.
int64_t tv_node_int(const tv_node *node, const char *name);
float tv_node_float(const tv_node *node, const char *name);
const char *tv_node_text(const tv_node *node, const char *name);
bool tv_node_text_is(const tv_node *node, const char *name, const char *text);
tv_ints tv_node_ints(const tv_node *node, const char *name);
tv_floats tv_node_floats(const tv_node *node, const char *name);
bool tv_node_has_subgraphs(const tv_node *node);

// Puts "node 'conv1' (Conv): " before an error's message. Success passes through.
TV_MUST_USE tv_status tv_node_context(const tv_node *node, tv_status status);

// Checks a node against its prototype: counts, required inputs, and the attributes' names, types and choices.
TV_MUST_USE tv_status tv_node_verify(const tv_node *node);
// Checks every node, subgraphs too, that each value is defined before its uses, and that the edges agree.
TV_MUST_USE tv_status tv_graph_verify(const tv_graph *graph);
