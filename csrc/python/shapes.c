#include "python/shapes.h"

#include "python/values.h"

// How Python spells these.
enum { UNKNOWN_SIZE = -1, UNKNOWN_RANK = -2 };

static PyObject *dim_object(tv_dim dim) {
  if (tv_dim_is_known(dim) || !tv_dim_is_determined(dim)) {
    return PyLong_FromLongLong(tv_dim_is_known(dim) ? dim.value : UNKNOWN_SIZE);
  }
  tv_text text = {0};
  tv_dim_print(dim, &text);
  PyObject *object = text.failed ? tv_py_no_memory() : tv_py_text(tv_text_get(&text));
  tv_text_free(&text);
  return object;
}

PyObject *tv_py_shape(const tv_shape *shape) {
  if (!tv_shape_has_rank(shape)) {
    return Py_NewRef(Py_None);
  }
  PyObject *tuple = PyTuple_New(shape->rank);
  for (int axis = 0; tuple && axis < shape->rank; axis++) {
    PyObject *size = dim_object(shape->dims[axis]);
    if (!size || PyTuple_SetItem(tuple, axis, size) < 0) {
      Py_CLEAR(tuple);
    }
  }
  return tuple;
}

static int refuse(tv_py_state *state, const char *expected, PyObject *object) {
  PyErr_Clear();
  PyObject *shown = PyObject_Repr(object);
  const char *text = shown ? PyUnicode_AsUTF8AndSize(shown, NULL) : NULL;
  if (text) {
    tv_py_raise(state, tv_fail(TV_SHAPE_ERROR, "%s, not %s", expected, tv_phrase_format("%s", text).text));
  }
  Py_XDECREF(shown);
  return -1;
}

static int to_symbol(tv_py_state *state, PyObject *object, tv_dims *dims, tv_dim *out_dim) {
  PyObject *name = tv_py_encode_name(object);
  if (!name) {
    return -1;
  }
  *out_dim = tv_dim_symbol(dims, PyBytes_AsString(name));
  Py_DECREF(name);
  return tv_py_check(state, tv_dims_status(dims));
}

// Sizes from `lowest` up pass, so that the caller can let UNKNOWN_RANK through.
static int to_dim(tv_py_state *state, PyObject *object, tv_dims *dims, int lowest, tv_dim *out_dim) {
  if (PyUnicode_Check(object) && PyUnicode_GetLength(object) > 0) {
    return to_symbol(state, object, dims, out_dim);
  }
  long long size = object == Py_None ? UNKNOWN_SIZE : PyLong_AsLongLong(object);
  if (PyErr_Occurred() || PyBool_Check(object) || size < lowest) {
    return refuse(state, "a size is an integer from 0 up, -1 or None if unknown, or a symbol's name", object);
  }
  *out_dim = size == UNKNOWN_SIZE ? tv_dim_unknown() : tv_dim_of(size);
  return 0;
}

int tv_py_to_shape(tv_py_state *state, PyObject *object, tv_dims *dims, tv_shape *out_shape) {
  out_shape->rank = TV_UNKNOWN_RANK;
  if (object == Py_None) {
    return 0;
  }
  bool is_sequence = PySequence_Check(object) && !PyUnicode_Check(object) && !PyBytes_Check(object);
  PyObject *sizes = is_sequence ? PySequence_Tuple(object) : NULL;
  if (!sizes) {
    return refuse(state, "a shape is a tuple of sizes, or None if its rank is unknown", object);
  }
  Py_ssize_t rank = PyTuple_Size(sizes);
  int result = tv_py_check(state, tv_shape_set_unknown(out_shape, rank));
  for (Py_ssize_t axis = 0; result == 0 && axis < rank; axis++) {
    result = to_dim(state, PyTuple_GetItem(sizes, axis), dims, rank == 1 ? UNKNOWN_RANK : UNKNOWN_SIZE,
                    &out_shape->dims[axis]);
  }
  if (result == 0 && rank == 1 && tv_dim_is(out_shape->dims[0], UNKNOWN_RANK)) {
    out_shape->rank = TV_UNKNOWN_RANK;
  }
  Py_DECREF(sizes);
  return result;
}

PyObject *tv_py_tensor_info(tv_py_state *state, const char *name, const tv_type *type) {
  static const char *const kinds[] = {[TV_TENSOR] = "tensor", [TV_SEQUENCE] = "sequence", [TV_MAP] = "map"};
  PyObject *dtype = tv_py_dtype(state, type->dtype);
  PyObject *key_dtype = dtype ? tv_py_dtype(state, type->key_dtype) : NULL;
  PyObject *shape = key_dtype ? tv_py_shape(&type->shape) : NULL;
  if (!shape) {
    return NULL;
  }
  return PyObject_CallFunction(state->tensor_info_class, "NONssOO", tv_py_text(name), dtype, shape,
                               tv_axis_labels_name(type->format), kinds[type->kind],
                               type->optional ? Py_True : Py_False, key_dtype);
}
