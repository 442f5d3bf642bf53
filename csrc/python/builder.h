// The builder's side of the extension: handles to the nodes, values and graphs of builder/builder.h, and the
// facts, prototypes and attributes that go in and out of them.
#pragma once

#include "builder/builder.h"
#include "python/core.h"

// _core.BuilderNode and _core.BuilderGraph. A graph starts with its root, so either has a node.
typedef struct tv_py_builder_node {
  PyObject_HEAD tv_builder_node node;
} tv_py_builder_node;

typedef struct tv_py_builder_graph {
  PyObject_HEAD tv_builder_graph graph;
} tv_py_builder_graph;

typedef struct tv_py_builder_tensor {
  PyObject_HEAD tv_builder_value *value;
} tv_py_builder_tensor;

// The GIL guards it.
extern tv_builder_host tv_py_host;

// These three do not check the object's type.
static inline tv_builder_node *tv_py_node(PyObject *object) {
  return &((tv_py_builder_node *)object)->node;
}

static inline tv_builder_graph *tv_py_builder_graph_of(PyObject *object) {
  return &((tv_py_builder_graph *)object)->graph;
}

static inline tv_builder_value *tv_py_value(PyObject *object) {
  return ((tv_py_builder_tensor *)object)->value;
}

// The nodes or the values in a tuple of handles of that type, as an array for tv_free.
void **tv_py_unwrap_all(PyObject *items, PyTypeObject *type, size_t *out_count);
// The object that a node or a graph's root lives in. Borrowed.
PyObject *tv_py_handle(const tv_builder_node *node);
// None for NULL.
PyObject *tv_py_tensor(tv_builder_value *value);
// A list of a node's inputs, or of its captures.
PyObject *tv_py_tensors(const tv_builder_node *node, bool captures);

// Every call into the builder that can fail ends with one of these. `self` is any handle.
int tv_py_end_call(PyObject *self, tv_status status);
PyObject *tv_py_end_edit(PyObject *self, tv_status status);  // Returns None.

// The slots, methods and fields that nodes and graphs share.
int tv_py_traverse_node(PyObject *self, visitproc visit, void *arg);
int tv_py_clear_node(PyObject *self);
void tv_py_free_node(PyObject *self);
PyObject *tv_py_node_rename(PyObject *self, PyObject *name);
PyObject *tv_py_node_label(PyObject *self, void *closure);
PyObject *tv_py_node_captures(PyObject *self, void *closure);

// _core.Fact: a type, and the contents too if it is that of a constant. Immutable.
typedef struct tv_py_fact {
  PyObject_HEAD tv_type type;
  tv_dims *dims;  // Owns the type's expressions. Only added to with the GIL held.
  tv_constant *constant;
} tv_py_fact;

// `dims` and `constant` may be NULL.
PyObject *tv_py_fact_new(tv_py_state *state, const tv_type *type, tv_dims *dims, tv_constant *constant);
// NULL, with a TypeError, for anything else.
tv_py_fact *tv_py_as_fact(tv_py_state *state, PyObject *object);

// _core.Graph: a sorted, verified graph.
typedef struct tv_py_graph {
  PyObject_HEAD tv_graph *graph;
} tv_py_graph;

// Retains the graph.
PyObject *tv_py_graph_new(tv_py_state *state, tv_graph *graph);
// Borrowed. NULL, with a TypeError, for anything else.
tv_graph *tv_py_as_graph(tv_py_state *state, PyObject *object);

// Prototypes are never freed, so Python holds them as plain capsules.
PyObject *tv_py_op_new(const tv_op *op);
const tv_op *tv_py_as_op(PyObject *object);

// A number, a str or a list of them; a Fact for a tensor or a type; or a Graph.
PyObject *tv_py_attribute(tv_py_state *state, const tv_attribute *attribute, tv_dims *dims);
// The reverse, except for a Graph, for an attribute whose name and type are set. It borrows from `object` and
// `region`.
int tv_py_to_attribute(tv_py_state *state, PyObject *object, tv_region *region, tv_attribute *attribute);
// The same for an attribute of a node, which is checked against its prototype and cannot be a graph.
int tv_py_read_attribute(tv_py_state *state, const tv_node *node, PyObject *name, PyObject *value,
                         tv_region *region, tv_attribute *out_attribute);
// The attributes that the node was given, as a dict.
PyObject *tv_py_node_attributes(tv_py_state *state, const tv_node *node);

// A name in the region. NULL with an exception set.
const char *tv_py_name_in(tv_region *region, PyObject *name);
// Appends `item`, a new reference or NULL, and gives it up. On failure it clears `*list`.
void tv_py_append(PyObject **list, PyObject *item);
