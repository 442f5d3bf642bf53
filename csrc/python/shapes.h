// Shapes and types, to and from Python.
//
// A shape is a tuple, or None if its rank is unknown. A size is an integer, -1 if unknown, or a string: a
// symbol or an expression over symbols. On the way in, None is also an unknown size and [-2] an unknown rank.
#pragma once

#include "graph/fact.h"
#include "python/core.h"

PyObject *tv_py_shape(const tv_shape *shape);
// Symbols go into `dims`. Anything that is no shape is a ShapeError.
int tv_py_to_shape(tv_py_state *state, PyObject *object, tv_dims *dims, tv_shape *out_shape);
// A tolva.TensorInfo.
PyObject *tv_py_tensor_info(tv_py_state *state, const char *name, const tv_type *type);
