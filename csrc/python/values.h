// Dtypes, tensors and the other kinds of value, to and from Python.
#pragma once

#include "graph/fact.h"
#include "python/core.h"
#include "tensor/constant.h"

// NumPy's dtype, borrowed from the state: object for strings, and None for TV_UNDEFINED.
PyObject *tv_py_dtype(tv_py_state *state, tv_dtype dtype);
// From anything that np.dtype takes, a name from ml_dtypes, or "string". Others are an InputError.
int tv_py_to_dtype(tv_py_state *state, PyObject *object, tv_dtype *out_dtype);

// Describes such an array, and borrows its memory.
int tv_py_view_array(tv_py_state *state, PyObject *array, tv_dtype dtype, tv_tensor *out_tensor);

// Makes a dense row-major tensor that owns its memory, by the rules for feeds: see tolva._base.arrays.coerce.
// TV_UNDEFINED keeps the dtype that NumPy sees.
int tv_py_to_tensor(tv_py_state *state, PyObject *object, tv_dtype dtype, tv_tensor *out_tensor);
// The same for a value of any type, whose shape is not checked. The value may instead borrow the memory of
// `*out_owner`, a new reference or NULL. The caller releases both.
int tv_py_to_value(tv_py_state *state, PyObject *object, const tv_type *type, tv_tensor *out_value,
                   PyObject **out_owner);

// A copy of a value with any strides: an array, a list, a dict or None. A tensor without data gives zeros.
PyObject *tv_py_copy_value(tv_py_state *state, const tv_tensor *value);
// A copy of a constant's contents.
PyObject *tv_py_copy_constant(tv_py_state *state, const tv_constant *constant);
// As tv_py_copy_value, but without a copy, for a dense row-major value whose memory nothing else refers to.
// Releases it.
PyObject *tv_py_take_value(tv_py_state *state, tv_tensor *value);
