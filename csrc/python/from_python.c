// Python's objects as the engine's values. An array that already fits is borrowed here; anything else first
// goes through tolva._base.arrays, which knows the rules and words the refusals.
#include "base/memory.h"
#include "python/numpy_api.h"
#include "python/values.h"
#include "tensor/bools.h"
#include "tensor/collection.h"

int tv_py_to_dtype(tv_py_state *state, PyObject *object, tv_dtype *out_dtype) {
  for (int known = 0; known < TV_DTYPE_COUNT; known++) {
    if (state->dtypes[known] == object) {
      *out_dtype = (tv_dtype)known;
      return 0;
    }
  }
  PyObject *name = PyObject_CallFunctionObjArgs(state->name_of_dtype, object, NULL);
  const char *text = name ? PyUnicode_AsUTF8AndSize(name, NULL) : NULL;
  *out_dtype = text ? tv_dtype_from_name(text) : TV_UNDEFINED;
  if (text && *out_dtype == TV_UNDEFINED) {
    tv_py_raise(state, tv_fail(TV_INPUT_ERROR, "ONNX has no dtype %s", text));
  }
  Py_XDECREF(name);
  return *out_dtype == TV_UNDEFINED ? -1 : 0;
}

// A view of bytes can be a bool array with other values than 0 and 1.
static bool has_plain_bools(PyArrayObject *array) {
  return tv_bools_are_plain(PyArray_DATA(array), (size_t)PyArray_SIZE(array));
}

// Whether the object is an array that a dense tensor of that dtype can point into.
static bool is_dense_array(tv_py_state *state, PyObject *object, tv_dtype dtype) {
  if (!PyArray_Check(object) || dtype == TV_STRING || dtype == TV_UNDEFINED) {
    return false;
  }
  PyArrayObject *array = (PyArrayObject *)object;
  PyArray_Descr *wanted = (PyArray_Descr *)tv_py_dtype(state, dtype);
  if (!wanted) {
    PyErr_Clear();
    return false;
  }
  return PyArray_ISCARRAY_RO(array) && PyArray_EquivTypes(PyArray_DESCR(array), wanted);
}

int tv_py_view_array(tv_py_state *state, PyObject *array, tv_dtype dtype, tv_tensor *out_tensor) {
  int rank = PyArray_NDIM((PyArrayObject *)array);
  if (rank > TV_MAX_RANK) {
    return tv_py_check(state, tv_fail(TV_INPUT_ERROR, "an array of rank %d is past the limit of %d axes",
                                      rank, TV_MAX_RANK));
  }
  int64_t dims[TV_MAX_RANK];
  for (int axis = 0; axis < rank; axis++) {
    dims[axis] = PyArray_DIM((PyArrayObject *)array, axis);
  }
  if (tv_py_check(state, tv_tensor_init(out_tensor, dtype, rank, dims)) < 0) {
    return -1;
  }
  out_tensor->data = PyArray_DATA((PyArrayObject *)array);
  return 0;
}

// `tensor` views an object array of bytes, and becomes a tensor of strings that owns them.
static tv_status own_strings(tv_tensor *tensor) {
  tv_region region = {0};
  int64_t count = tv_tensor_count(tensor);
  PyObject *const *items = (PyObject *const *)tensor->data;
  const tv_string **strings = TV_REGION_NEW(&region, const tv_string *, count);
  bool complete = strings != NULL;
  for (int64_t i = 0; complete && i < count; i++) {
    strings[i] = tv_string_create(&region, PyBytes_AsString(items[i]), (size_t)PyBytes_Size(items[i]));
    complete = strings[i] != NULL;
  }
  tv_tensor borrowed = *tensor;
  borrowed.data = (void *)strings;
  tv_status status = complete ? tv_tensor_clone(&borrowed, NULL, tensor) : tv_out_of_memory();
  tv_region_free(&region);
  return status;
}

// A dense array of the dtype; or of the one that NumPy sees, which is then stored in `dtype`.
static PyObject *coerce(tv_py_state *state, PyObject *object, tv_dtype *dtype) {
  if (is_dense_array(state, object, *dtype) &&
      (*dtype != TV_BOOL || has_plain_bools((PyArrayObject *)object))) {
    return Py_NewRef(object);
  }
  PyObject *wanted = tv_py_dtype(state, *dtype);
  PyObject *array = wanted ? PyObject_CallFunctionObjArgs(state->coerce, object, wanted, NULL) : NULL;
  if (array && *dtype == TV_UNDEFINED &&
      tv_py_to_dtype(state, (PyObject *)PyArray_DESCR((PyArrayObject *)array), dtype) < 0) {
    Py_CLEAR(array);
  }
  return array;
}

static int borrow_tensor(tv_py_state *state, PyObject *object, tv_dtype dtype, tv_tensor *out_tensor,
                         PyObject **out_owner) {
  PyObject *array = coerce(state, object, &dtype);
  if (!array || tv_py_view_array(state, array, dtype, out_tensor) < 0 ||
      (dtype == TV_STRING && tv_py_check(state, own_strings(out_tensor)) < 0)) {
    Py_XDECREF(array);
    return -1;
  }
  *out_owner = array;
  return 0;
}

int tv_py_to_tensor(tv_py_state *state, PyObject *object, tv_dtype dtype, tv_tensor *out_tensor) {
  tv_tensor borrowed;
  PyObject *owner;
  if (borrow_tensor(state, object, dtype, &borrowed, &owner) < 0) {
    return -1;
  }
  tv_status status = tv_tensor_keep(&borrowed, NULL, out_tensor);
  tv_tensor_release(&borrowed);
  Py_DECREF(owner);
  return tv_py_check(state, status);
}

// Takes over `list`, which may be NULL after an error.
static int to_vector(tv_py_state *state, PyObject *list, tv_dtype dtype, const char *role, tv_tensor *out) {
  int result = list ? tv_py_to_tensor(state, list, dtype, out) : -1;
  Py_XDECREF(list);
  if (result == 0 && out->rank != 1) {
    result = tv_py_check(state, tv_fail(TV_INPUT_ERROR, "expected scalars, but got arrays"));
  }
  if (result < 0) {
    tv_py_error_context(state, "the map's %s", role);
  }
  return result;
}

static int to_map(tv_py_state *state, PyObject *object, const tv_type *type, tv_tensor *out_value) {
  int is_mapping = PyObject_IsInstance(object, state->mapping_class);
  if (is_mapping == 0) {
    tv_py_raise(state,
                tv_fail(TV_INPUT_ERROR, "expected a dict, but got %s", tv_py_type_phrase(object).text));
  }
  tv_tensor vectors[2] = {0};
  bool failed = is_mapping <= 0 ||
                to_vector(state, PyMapping_Keys(object), type->key_dtype, "keys", &vectors[0]) < 0 ||
                to_vector(state, PyMapping_Values(object), type->dtype, "values", &vectors[1]) < 0;
  if (!failed) {
    failed =
        tv_py_check(state, vectors[0].dims[0] == vectors[1].dims[0]
                               ? tv_collection_create(TV_MAP, type->dtype, vectors, 2, NULL, NULL, out_value)
                               : tv_fail(TV_INPUT_ERROR, "the map's keys and values differ in number")) < 0;
  }
  tv_tensor_release(&vectors[0]);
  tv_tensor_release(&vectors[1]);
  return failed ? -1 : 0;
}

static int to_items(tv_py_state *state, PyObject *tuple, const tv_type *type, tv_tensor *out_items) {
  for (Py_ssize_t i = 0; i < PyTuple_Size(tuple); i++) {
    PyObject *item = PyTuple_GetItem(tuple, i);
    int result = type->key_dtype == TV_UNDEFINED ? tv_py_to_tensor(state, item, type->dtype, &out_items[i])
                                                 : to_map(state, item, type, &out_items[i]);
    if (result < 0) {
      tv_py_error_context(state, "item %zd", i);
      return -1;
    }
  }
  return 0;
}

static int to_sequence(tv_py_state *state, PyObject *object, const tv_type *type, tv_tensor *out_value) {
  if (!PyList_Check(object) && !PyTuple_Check(object)) {
    return tv_py_check(state, tv_fail(TV_INPUT_ERROR, "expected a list, for a %s, but got %s",
                                      tv_type_phrase(type).text, tv_py_type_phrase(object).text));
  }
  PyObject *tuple = PySequence_Tuple(object);
  if (!tuple) {
    return -1;
  }
  Py_ssize_t count = PyTuple_Size(tuple);
  tv_tensor *items = tv_allocate((size_t)count, sizeof *items);
  int result = items ? to_items(state, tuple, type, items) : tv_py_check(state, tv_out_of_memory());
  if (result == 0) {
    result = tv_py_check(state,
                         tv_collection_create(TV_SEQUENCE, type->dtype, items, count, NULL, NULL, out_value));
  }
  for (Py_ssize_t i = 0; items && i < count; i++) {
    tv_tensor_release(&items[i]);
  }
  tv_free(items);
  Py_DECREF(tuple);
  return result;
}

int tv_py_to_value(tv_py_state *state, PyObject *object, const tv_type *type, tv_tensor *out_value,
                   PyObject **out_owner) {
  *out_owner = NULL;
  if (object == Py_None && type->optional) {
    *out_value = (tv_tensor){.kind = TV_NOTHING, .dtype = type->dtype};
    return 0;
  }
  switch (type->kind) {
    case TV_SEQUENCE:
      return to_sequence(state, object, type, out_value);
    case TV_MAP:
      return to_map(state, object, type, out_value);
    default:
      return borrow_tensor(state, object, type->dtype, out_value, out_owner);
  }
}
