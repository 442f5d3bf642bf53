// The builder's side of the extension.
//
// Python's nodes (tolva._graph.node) only remember what they were told. Whenever something is to be known or
// checked, they are assembled into a real graph here, and the engine's own verifier and inference do the
// work.
#pragma once

#include "graph/infer.h"
#include "python/core.h"

// _core.Fact: what is known of a value, and its contents if it is a constant. Immutable.
typedef struct tv_py_fact {
  PyObject_HEAD tv_fact fact;
  tv_dims *dims;  // Owns the fact's expressions. Only added to with the GIL held.
  tv_constant *constant;
  tv_dim *elements;
} tv_py_fact;

// `constant` may be NULL.
PyObject *tv_py_fact_new(tv_py_state *state, const tv_fact *fact, tv_dims *dims, tv_constant *constant);
// NULL, with a TypeError, for anything else.
tv_py_fact *tv_py_as_fact(tv_py_state *state, PyObject *object);
// The fact's type, in the table `dims`.
tv_type tv_py_fact_type(const tv_py_fact *fact, tv_dims *dims);
// "NCHW" and so on. Anything else is a ShapeError that lists them.
int tv_py_to_format(tv_py_state *state, const char *name, tv_axis_labels *out_format);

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
// The reverse, for an attribute whose name and type are set. It borrows from `object` and `region`.
int tv_py_to_attribute(tv_py_state *state, PyObject *object, tv_region *region, tv_attribute *attribute);
// Checks a value against the node's prototype, and stores it.
int tv_py_set_attribute(tv_py_state *state, tv_node *node, PyObject *name, PyObject *value);
// The attributes that the node was given, as a dict.
PyObject *tv_py_node_attributes(tv_py_state *state, const tv_node *node);

// A name in the region. NULL with an exception set.
const char *tv_py_name_in(tv_region *region, PyObject *name);
// Appends `item`, a new reference or NULL, and gives it up. On failure it clears `*list`.
void tv_py_append(PyObject **list, PyObject *item);
