// What the parts of the ONNX importer share. Everybody else uses load.h.
//
// ONNX finds values by name in nested scopes, and calls functions. Our graphs have neither, so the importer
// keeps two things apart. A `tv_scope` says what a name means: it belongs to a graph or to one call of a
// function. A `tv_import_draft` is a graph under construction: it receives the nodes of its own scope and of
// every call that is inlined into it. A name that is found in the scope of an outer draft is captured by each
// draft in between.
#pragma once

#include "formats/container/container.h"
#include "formats/contrib/foreign_nodes.h"
#include "formats/onnx/external.h"
#include "formats/onnx/onnx.h"
#include "graph/graph.h"

// Of subgraphs and function calls together. Real models stay below ten; this keeps every recursion over
// subgraphs within a small thread's stack.
#define TV_MAX_NESTING 32
// Roughly the memory that inlining may add: enough for several hundred thousand nodes.
#define TV_MAX_EXPANSION_BYTES ((size_t)512 << 20)

typedef struct tv_unknown_op {
  const char *label;
  int64_t count;
} tv_unknown_op;

typedef struct tv_importer {
  tv_file *file;
  tv_bytes bytes;                        // The file's outline.
  const tv_container_header *container;  // NULL for an ONNX file.
  tv_weights_rule usual_weights;         // For the nodes that have none of their own.
  tv_dtype usual_precision;              // Likewise.
  tv_encoding coarsest_weights;          // That any node is asked for.
  bool has_decoders;
  uint64_t constant_count;
  tv_map identities;  // Of the tensors so far, by where they are stored.
  tv_external_files external;
  tv_region scratch;  // Lasts for the import.
  tv_dims *dims;
  int64_t ir_version;
  tv_map opsets;     // Domain to int.
  tv_map functions;  // Domain, name and overload to tv_local_function.
  TV_ARRAY(struct tv_local_function *) function_list;
  tv_adapters adapters;
  tv_map unknown_by_label;
  TV_ARRAY(tv_unknown_op *) unknown;
  int nesting;
  int calls;  // How many are being inlined.
  size_t expansion_bytes;
} tv_importer;

// The outer values that one node's subgraphs use.
typedef struct tv_captures {
  struct tv_import_draft *draft;  // The node's.
  TV_ARRAY(tv_value *) values;
  tv_map positions;
  TV_ARRAY(struct tv_import_draft *) bodies;
} tv_captures;

typedef struct tv_control_edge {
  tv_node *node;
  tv_bytes earlier;
} tv_control_edge;

typedef struct tv_import_draft {
  tv_graph *graph;
  tv_captures *captures;           // NULL for the main graph.
  TV_ARRAY(tv_value *) stand_ins;  // For the captures, by position; NULL for those that it does not use.
  tv_map node_names;
  TV_ARRAY(tv_control_edge) control_edges;
  TV_ARRAY(tv_node *) decoders;  // Those that have TV_DECODER_KEY.
} tv_import_draft;

typedef struct tv_scope {
  tv_importer *importer;
  tv_import_draft *draft;
  const struct tv_scope *outer;  // NULL for the main graph and for a function, which sees nothing outside.
  tv_map values;
  const char *prefix;       // Before the names of inlined nodes and values: "<call's name>/". Otherwise "".
  const tv_map *opsets;     // A function's own, or NULL.
  const tv_map *arguments;  // Within a function: attribute name to tv_argument.
  const tv_map *results;    // For a function: output name to the caller's value.
} tv_scope;

// An AttributeProto, and the scope in which it was written.
typedef struct tv_argument {
  tv_bytes attribute;
  const tv_scope *scope;
} tv_argument;

// import_model.c

// Sets `out_graph` also on failure, if it got that far.
TV_MUST_USE tv_status tv_import_model(tv_importer *importer, tv_graph **out_graph);
void tv_importer_free(tv_importer *importer);
// Reads a repeated OperatorSetIdProto.
TV_MUST_USE tv_status tv_import_opsets(tv_importer *importer, const tv_message *owner, int field,
                                       tv_map *opsets);
// "" for any spelling of the default domain.
tv_bytes tv_import_domain(const tv_message *owner, int field);
// Reads a StringStringEntryProto.
TV_MUST_USE tv_status tv_import_entry(tv_bytes entry, tv_bytes *out_key, tv_bytes *out_value);
// A terminated copy, after `prefix`, that lasts for the import.
TV_MUST_USE tv_status tv_import_name(tv_importer *importer, const char *prefix, tv_bytes name,
                                     const char **out_name);
// Counts memory towards the limit on expansion, if a call is being inlined.
TV_MUST_USE tv_status tv_import_charge(tv_importer *importer, size_t bytes);
// Goes one level deeper. On success the caller lowers `nesting` again.
TV_MUST_USE tv_status tv_import_descend(tv_importer *importer);

// import_scope.c

// Makes a new value, unless the name is one of a function's results. A name may be defined once in a scope.
TV_MUST_USE tv_status tv_scope_define(tv_scope *scope, tv_bytes name, tv_value **out_value);
// Gives a function's input its value, or NULL for an absent one.
TV_MUST_USE tv_status tv_scope_bind(tv_scope *scope, tv_bytes name, tv_value *value);
// Looks in this scope alone.
tv_value *tv_scope_local(const tv_scope *scope, tv_bytes name);
// The value as this scope's draft sees it. NULL for an empty name or a function's absent input.
TV_MUST_USE tv_status tv_scope_find(const tv_scope *scope, tv_bytes name, tv_value **out_value);
// Once all of a node's subgraphs are read: gives the captures to the node and to each of them.
TV_MUST_USE tv_status tv_captures_attach(tv_importer *importer, const tv_captures *captures, tv_node *node);
void tv_captures_free(tv_captures *captures);

// import_graph.c

// Reads a GraphProto that was written in `outer`. A subgraph belongs to `captures`, and the main graph, for
// which that is NULL, to the caller, also on failure.
TV_MUST_USE tv_status tv_import_graph(const tv_scope *outer, tv_captures *captures, tv_bytes bytes,
                                      tv_graph **out_graph);

// import_node.c

// Reads the nodes of a graph or a function, in any order.
TV_MUST_USE tv_status tv_import_nodes(tv_scope *scope, const tv_message *owner, int field);
// A unique name in the draft for a node that the file does not name so.
TV_MUST_USE tv_status tv_import_name_node(const tv_scope *scope, const char *wanted, const char **out_name);
TV_MUST_USE tv_status tv_import_weights_rule(tv_importer *importer, tv_bytes text, bool named,
                                             tv_weights_rule *out_rule);
TV_MUST_USE tv_status tv_import_precision(tv_bytes text, tv_dtype *out_precision);
TV_MUST_USE tv_status tv_import_link_control_edges(const tv_import_draft *draft);

// import_narrow.c

// Once the draft has all its nodes and outputs. The graph still holds the constants that this replaces.
TV_MUST_USE tv_status tv_import_absorb_decoders(const tv_import_draft *draft);

// import_attribute.c

// Follows a reference to a function's attribute. The result's scope is NULL if that was not given.
TV_MUST_USE tv_status tv_import_argument(const tv_scope *scope, tv_bytes attribute, tv_bytes *out_name,
                                         tv_argument *out_argument);
// With a NULL node, this only looks through the subgraphs for unknown operators.
TV_MUST_USE tv_status tv_import_attributes(const tv_scope *scope, const tv_message *message, tv_node *node);

// import_function.c

typedef struct tv_local_function {
  tv_message message;
  tv_map opsets;
  bool active;
  bool called;
} tv_local_function;

TV_MUST_USE tv_status tv_import_functions(tv_importer *importer, const tv_message *model);
// The model's function that a NodeProto calls, or NULL.
TV_MUST_USE tv_status tv_import_callee(tv_importer *importer, const tv_message *node,
                                       tv_local_function **out_function);
TV_MUST_USE tv_status tv_import_call(const tv_scope *caller, const tv_message *node, const char *name,
                                     tv_local_function *function);

// import_tensor.c and import_sparse.c

TV_MUST_USE tv_status tv_import_tensor(tv_importer *importer, const tv_message *tensor,
                                       tv_constant **out_constant);
TV_MUST_USE tv_status tv_import_raw_tensor(tv_file *file, size_t offset, const tv_tensor *description,
                                           tv_constant **out_constant);
TV_MUST_USE tv_status tv_import_sparse_tensor(tv_importer *importer, const tv_message *sparse,
                                              tv_constant **out_constant);
// Copies a repeated field of strings into the region.
TV_MUST_USE tv_status tv_import_strings(const tv_message *owner, int field, tv_region *region,
                                        const tv_string *const **out_strings, int64_t *out_count);
// Checks a dtype and a repeated field of sizes, and describes that tensor.
TV_MUST_USE tv_status tv_import_description(const tv_message *owner, int dims_field, int64_t dtype,
                                            tv_tensor *out_description);

// What a lazy constant of that description keeps in memory.
static inline size_t tv_import_resident_bytes(const tv_tensor *description) {
  size_t bytes = tv_tensor_bytes(description);
  return sizeof(tv_constant) + (bytes <= TV_SMALL_CONSTANT_BYTES ? bytes : 0);
}

// import_type.c

// An empty TypeProto gives a tensor of undefined dtype and unknown rank.
TV_MUST_USE tv_status tv_import_type(tv_importer *importer, tv_bytes bytes, tv_type *out_type);
TV_MUST_USE tv_status tv_import_dtype(int64_t number, tv_dtype *out_dtype);
// Looks for a format in a repeated field of metadata.
TV_MUST_USE tv_status tv_import_format(const tv_message *owner, int field, tv_axis_labels *out_format);
