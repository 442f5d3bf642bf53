// Users' Python functions as the engine's prototypes, kernels and adapters. tolva._custom.registry wraps each
// in an object that handles arguments and words errors, so what is called from here needs only its results
// checked.
//
// The engine calls in without the GIL, on any thread.
#pragma once

#include "python/builder.h"

typedef struct tv_py_callback {
  tv_py_state *state;
  PyObject *function;
} tv_py_callback;

// A TensorInfo for each of the node's inputs, or outputs; None where absent.
PyObject *tv_py_node_inputs(tv_py_state *state, const tv_node *node, const tv_fact *const *facts);
PyObject *tv_py_node_outputs(tv_py_state *state, const tv_node *node);
// From a list of dtypes. The empty list is all of them.
int tv_py_to_dtypes(tv_py_state *state, PyObject *list, tv_dtypes *out_dtypes);
// From a str such as "com.acme::Foo".
int tv_py_split_name(tv_py_state *state, PyObject *full_name, tv_region *region, const char **out_domain,
                     const char **out_name);
