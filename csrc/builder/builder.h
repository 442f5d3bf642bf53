// Graphs that are built by hand or edited, in place. Python's Node, Tensor and Graph are handles to these.
//
// A builder's node is a tv_node that no graph owns. It is made alone, may be incomplete or wrong between two
// edits, and lives as long as anything refers to it. A builder's graph is a choice of inputs and outputs, and
// its members are the nodes that those lead to, so one node may be a member of several graphs. Models and
// files take a snapshot: an ordinary tv_graph, which later edits do not reach.
//
// An edit costs what it changes, however large the graph is. Start with node.c for the edits. inference.c
// keeps the facts up to date, members.c each graph's members, order.c their order, and names.c their names.
// snapshot.c leads to a tv_graph, and adopt.c from one.
//
// Read fields freely, but change them only through the functions here. One thread at a time may be inside
// these. While it is in a user's inference function, or in the host's `prepare` or `blame`, others may enter.
#pragma once

#include "base/map.h"
#include "builder/ranked_list.h"
#include "graph/infer.h"

typedef struct tv_builder_node tv_builder_node;
typedef struct tv_builder_graph tv_builder_graph;
typedef TV_ARRAY(tv_builder_node *) tv_builder_nodes;

// What owns the nodes. It counts their references, since edges may form cycles that only it can collect.
typedef struct tv_builder_host {
  bool (*retain)(tv_builder_node *node);  // False for a node that is being destroyed.
  void (*release)(tv_builder_node *node);
  // Called before a node with `wants_preparing` is inferred, when its inputs are known. It may edit the node.
  tv_status (*prepare)(tv_builder_node *node);
  // Whether an error of inference is the node's fault, as opposed to an interrupt or a lack of memory.
  bool (*is_mistake)(const tv_builder_node *node, tv_status status);
  // Adds what the host knows of a node to an error that the node caused.
  tv_status (*blame)(tv_builder_node *node, tv_status status);
  // The rest starts as zeros.
  int64_t serials;
  int64_t steps;  // Grows with every node and edge that is visited. Tests measure work by it.
  tv_builder_node *dropped;
} tv_builder_host;

// A type, and the table that holds its sizes. Without a table it stands for no type.
typedef struct tv_builder_type {
  tv_type type;
  tv_dims *dims;
} tv_builder_type;

// An output of a node. It lives as long as the node, even if the node comes to have fewer outputs.
typedef struct tv_builder_value {
  tv_value base;      // Its `constant` is a Const's value, a Data's default, or contents that were inferred.
  tv_dims *dims;      // For the sizes in its fact; NULL if all are known.
  bool known;         // Whether its fact holds.
  bool kept;          // Otherwise the node computes it only if something uses it.
  bool has_own_name;  // Otherwise it is named after its node.
  int64_t visit;
  void *handle;  // The host's.
} tv_builder_value;

typedef enum tv_naming {
  TV_NAME_PROVISIONAL,  // The first graph that it joins names it.
  TV_NAME_AUTOMATIC,    // It gives way to a name that was given.
  TV_NAME_GIVEN,
} tv_naming;

typedef struct tv_builder_declaration {
  bool is_output;
  int index;
  tv_builder_type declared;
} tv_builder_declaration;

typedef struct tv_builder_body {
  const char *attribute;
  tv_builder_graph *graph;
} tv_builder_body;

// A node's place in one graph.
typedef struct tv_builder_member {
  tv_ranked_item item;
  tv_builder_graph *graph;
  tv_builder_node *node;
  // How many of the graph's edges lead to the node. At 0 it has left, but it keeps its place, so that undoing
  // an edit also restores the order.
  int edges;
  struct tv_builder_member *next;  // Of the same node.
} tv_builder_member;

struct tv_builder_node {
  // All its outputs are present. Its captures follow from its bodies, which its attributes only name. Its
  // `graph` has no nodes, and owns the attributes.
  tv_node base;
  tv_builder_host *host;
  int64_t serial;  // Counts up as nodes are made.
  tv_naming naming;
  int value_count;  // The most outputs that it has had.
  TV_ARRAY(tv_builder_declaration) declarations;
  TV_ARRAY(tv_builder_body) bodies;
  tv_builder_member *memberships;
  bool wants_preparing;  // The host may set this.
  // For inference.c.
  bool stale;
  bool blocked;   // It is not stale, but it or a node before it is incomplete or wrong.
  int preparing;  // How many calls are getting it ready for inference.
  int64_t edits;  // Grows when it is invalidated, so that an inference can tell that it came too late.
  const struct tv_builder_wave *wave;  // The one in which it waits, if any.
  // For walks and work lists.
  int64_t visit;
  tv_builder_node *next_work;
  int drops;  // References to it that were dropped, and are yet to be released.
  tv_builder_node *next_dropped;
};

// What a graph says of one of its outputs.
typedef struct tv_builder_label {
  const char *name;          // NULL for the value's own.
  tv_builder_type declared;  // As in tv_graph_output.
} tv_builder_label;

struct tv_builder_graph {
  // A node without an operator, which holds all the rest and has the graph's name. Its inputs are the graph's
  // outputs, and its captures are the outer values that the graph was told of. Its control inputs are the
  // graph's inputs, and then those nodes of a file that lead to no output.
  tv_builder_node root;
  tv_builder_member root_member;
  int input_count;
  TV_ARRAY(tv_builder_label) labels;
  tv_builder_nodes holders;  // The nodes whose body it is.
  // What follows from the edges; see members.c, order.c and names.c.
  tv_ranked_list nodes;    // Of the members that run.
  tv_ranked_list sources;  // Of the Data and Const members.
  tv_map node_names;
  tv_map value_names;
  tv_map output_names;
  bool needs_rebuild;
  bool strays_changed;
};

// The nodes that tensors start from: an input, and a constant. Neither runs.
extern const tv_op tv_builder_data;
extern const tv_op tv_builder_const;

static inline bool tv_builder_is_source(const tv_builder_node *node) {
  return node->base.op == &tv_builder_data || node->base.op == &tv_builder_const;
}

static inline tv_builder_node *tv_builder_producer(const tv_builder_value *value) {
  return (tv_builder_node *)value->base.producer;
}

// An input or, past those, a capture. NULL if it is absent.
static inline tv_builder_value *tv_builder_input(const tv_builder_node *node, int index) {
  return (tv_builder_value *)node->base.inputs[index].value;
}

static inline tv_builder_value *tv_builder_output(const tv_builder_node *node, int index) {
  return (tv_builder_value *)node->base.outputs[index];
}

// Lifetime. The host provides zeroed memory, and destroys a node even if initialising it failed. A graph is
// cleared and destroyed through its root.

TV_MUST_USE tv_status tv_builder_init_node(tv_builder_node *node, tv_builder_host *host, const tv_op *op,
                                           int opset);
TV_MUST_USE tv_status tv_builder_init_graph(tv_builder_graph *graph, tv_builder_host *host);
// Drops the references that a node holds: one for each edge that leads to a node, and one for each body.
void tv_builder_clear(tv_builder_node *node);
void tv_builder_destroy(tv_builder_node *node);
// Releasing may run any code, so a reference is only dropped at first. The host releases them all after each
// call of a function that can fail.
void tv_builder_drop(tv_builder_node *node);
void tv_builder_release_dropped(tv_builder_host *host);

// Edits. Each copies or retains what it is given. An edit that makes a node wrong succeeds, and the checks
// below report it. After an interrupt or a failed allocation, the edit may or may not have been made.

typedef struct tv_builder_edge {
  tv_builder_node *user;  // A graph's root, for one of its outputs.
  int index;
  tv_builder_value *value;  // NULL leaves the input absent.
} tv_builder_edge;

TV_MUST_USE tv_status tv_builder_connect(const tv_builder_edge *edges, size_t count);
TV_MUST_USE tv_status tv_builder_resize_inputs(tv_builder_node *node, int count);
TV_MUST_USE tv_status tv_builder_resize_outputs(tv_builder_node *node, int count);
TV_MUST_USE tv_status tv_builder_set_controls(tv_builder_node *node, tv_builder_node *const *earlier,
                                              size_t count);
// An `attribute` of NULL removes the one of that name. `body` goes with an attribute that is a graph.
TV_MUST_USE tv_status tv_builder_set_attribute(tv_builder_node *node, const char *name,
                                               const tv_attribute *attribute, tv_builder_graph *body);
// What a Data declares of its output is its type.
TV_MUST_USE tv_status tv_builder_declare(tv_builder_node *node, const tv_builder_declaration *declaration);
TV_MUST_USE tv_status tv_builder_set_constant(tv_builder_node *source, tv_constant *constant,
                                              tv_axis_labels format);
TV_MUST_USE tv_status tv_builder_rename(tv_builder_node *node, const char *name, tv_naming naming);
TV_MUST_USE tv_status tv_builder_rename_value(tv_builder_value *value, const char *name);
// Gives a new node all that another of its operator has, but for its edges and its bodies.
TV_MUST_USE tv_status tv_builder_copy_settings(tv_builder_node *node, const tv_builder_node *source);

TV_MUST_USE tv_status tv_builder_set_inputs(tv_builder_graph *graph, tv_builder_node *const *inputs,
                                            size_t count);
// The outputs start without labels.
TV_MUST_USE tv_status tv_builder_set_outputs(tv_builder_graph *graph, tv_builder_value *const *values,
                                             size_t count);
TV_MUST_USE tv_status tv_builder_label_output(tv_builder_graph *graph, int index, const char *name,
                                              const tv_builder_type *declared);
// This one takes time in the size of the graph.
TV_MUST_USE tv_status tv_builder_set_captures(tv_builder_graph *graph, tv_builder_value *const *values,
                                              size_t count);

// What is known of nodes.

// These two return NULL if there is none.
tv_builder_graph *tv_builder_find_body(const tv_builder_node *node, const char *attribute);
const tv_builder_type *tv_builder_declared(const tv_builder_node *node, bool is_output, int index);
// Whether the node can be used in place of its first output, which then has its name. That is so if any
// others are optional by-products, like MaxPool's indices.
bool tv_builder_stands_for_first(const tv_builder_node *node);
// Brings the value's fact up to date. It stays unknown if a node on the way is incomplete or wrong.
TV_MUST_USE tv_status tv_builder_settle(tv_builder_value *value);
// The same, but that node's error is returned.
TV_MUST_USE tv_status tv_builder_require(tv_builder_value *value);
// Returns the node's own error, unless it is incomplete or an input is unknown.
TV_MUST_USE tv_status tv_builder_check_node(tv_builder_node *node);

// What is known of graphs.

// Brings the members, their names and perhaps their order up to date, for the functions below that cannot
// fail. A graph that still needs a rebuild afterwards has a cycle.
TV_MUST_USE tv_status tv_builder_index(tv_builder_graph *graph, bool sorts);
// The same, and it settles every member.
TV_MUST_USE tv_status tv_builder_settle_graph(tv_builder_graph *graph);
// Returns the first error in the graph's names, nodes and edges.
TV_MUST_USE tv_status tv_builder_check_graph(tv_builder_graph *graph);

// `list` is a graph's `nodes` or `sources`. Like the next three, it returns NULL if there is none.
tv_builder_node *tv_builder_node_at(const tv_ranked_list *list, int position);
tv_builder_node *tv_builder_find_node(const tv_builder_graph *graph, const char *name);
tv_builder_value *tv_builder_find_value(const tv_builder_graph *graph, const char *name);
tv_builder_member *tv_builder_member_of(const tv_builder_graph *graph, const tv_builder_node *node);
// Whether the value's node is a member, and computes it in this graph.
bool tv_builder_has_value(const tv_builder_graph *graph, const tv_builder_value *value);
// Iterates over the strays, which are the Data members that are not among the inputs. `after` is NULL for
// the first. A body captures its strays.
tv_builder_node *tv_builder_next_stray(const tv_builder_graph *graph, const tv_builder_node *after);

typedef TV_ARRAY(tv_builder_edge) tv_builder_edges;

// Appends the value's uses in the graph: as an input, as a node's capture, or as an output. If there is a
// `replacement`, the nodes that compute it are left out.
TV_MUST_USE tv_status tv_builder_find_uses(tv_builder_graph *graph, tv_builder_value *value,
                                           const tv_builder_value *replacement, tv_builder_edges *uses);

// To and from tv_graph.

// A sorted and verified copy. With `input_types`, a map from inputs' names to the tv_type that each is to
// have, the copy is inferred, and an input that is not in the map and has a default becomes a constant.
TV_MUST_USE tv_status tv_builder_snapshot(tv_builder_graph *graph, const tv_map *input_types,
                                          tv_graph **out_graph);

// Makes a new node, or a graph's root if `op` is NULL, and keeps it alive for as long as `context` lives.
typedef tv_status (*tv_builder_make)(void *context, const tv_op *op, tv_builder_node **out_node);

// Gives a new graph the contents of `source`, which it only reads. The two share their constants.
TV_MUST_USE tv_status tv_builder_adopt(tv_builder_graph *graph, const tv_graph *source, tv_builder_make make,
                                       void *context);
