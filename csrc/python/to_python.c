// The engine's values as Python's objects.
#include "backend/transfer.h"
#include "python/numpy_api.h"
#include "python/values.h"
#include "tensor/collection.h"

static const char storage_capsule[] = "tolva.storage";

PyObject *tv_py_dtype(tv_py_state *state, tv_dtype dtype) {
  if (dtype == TV_UNDEFINED) {
    return Py_None;
  }
  if (!state->dtypes[dtype]) {
    PyObject *found = PyObject_CallFunction(state->dtype_named, "s", tv_dtype_name(dtype));
    if (state->dtypes[dtype]) {
      Py_XDECREF(found);  // Another thread got there during the call.
    } else {
      state->dtypes[dtype] = found;
    }
    return found ? state->dtypes[dtype] : NULL;
  }
  return state->dtypes[dtype];
}

// An array of the tensor's shape and dtype over `data` or, if that is NULL, of zeros.
static PyObject *new_array(tv_py_state *state, const tv_tensor *tensor, void *data) {
  PyArray_Descr *dtype = (PyArray_Descr *)Py_XNewRef(tv_py_dtype(state, tensor->dtype));
  if (!dtype) {
    return NULL;
  }
  npy_intp dims[TV_MAX_RANK];
  for (int axis = 0; axis < tensor->rank; axis++) {
    dims[axis] = (npy_intp)tensor->dims[axis];
  }
  return data ? PyArray_NewFromDescr(&PyArray_Type, dtype, tensor->rank, dims, NULL, data, NPY_ARRAY_CARRAY,
                                     NULL)
              : PyArray_Zeros(tensor->rank, dims, dtype, 0);
}

static const tv_string *string_at(const tv_tensor *tensor, int64_t index) {
  int64_t offset = 0;
  for (int axis = tensor->rank - 1; axis >= 0; axis--) {
    offset += index % tensor->dims[axis] * tensor->strides[axis];
    index /= tensor->dims[axis];
  }
  return tensor->data ? ((const tv_string *const *)tensor->data)[offset] : NULL;
}

// Making millions of objects takes long enough for somebody to press Ctrl-C.
static int check_signals_at(int64_t index) {
  enum { OBJECTS_PER_CHECK = 4096 };
  return (index + 1) % OBJECTS_PER_CHECK == 0 ? PyErr_CheckSignals() : 0;
}

static int fill_strings(const tv_tensor *tensor, PyObject **items) {
  int64_t count = tv_tensor_count(tensor);
  for (int64_t i = 0; i < count; i++) {
    const tv_string *string = string_at(tensor, i);
    PyObject *text = string
                         ? PyUnicode_DecodeUTF8(string->bytes, (Py_ssize_t)string->length, "surrogateescape")
                         : PyUnicode_FromString("");
    if (!text) {
      return -1;
    }
    Py_XDECREF(items[i]);
    items[i] = text;
    if (check_signals_at(i) < 0) {
      return -1;
    }
  }
  return 0;
}

static PyObject *copy_tensor(tv_py_state *state, const tv_tensor *tensor) {
  PyObject *array = new_array(state, tensor, NULL);
  if (!array) {
    return NULL;
  }
  tv_tensor target = *tensor;
  target.data = PyArray_DATA((PyArrayObject *)array);
  target.device = NULL;
  tv_tensor_set_order(&target, tv_order_row_major());
  if (tensor->dtype == TV_STRING) {
    if (fill_strings(tensor, (PyObject **)target.data) < 0) {
      Py_CLEAR(array);
    }
  } else if (tensor->data && tv_py_check(state, tv_transfer(NULL, tensor, &target, NULL)) < 0) {
    Py_CLEAR(array);
  }
  return array;
}

static PyObject *copy_sequence(tv_py_state *state, const tv_collection *sequence) {
  PyObject *list = PyList_New((Py_ssize_t)sequence->count);
  for (Py_ssize_t i = 0; list && i < sequence->count; i++) {
    PyObject *item = tv_py_copy_value(state, &sequence->items[i]);
    if (!item || PyList_SetItem(list, i, item) < 0 || check_signals_at(i) < 0) {
      Py_CLEAR(list);
    }
  }
  return list;
}

static PyObject *list_numbers(const tv_tensor *vector) {
  PyObject *list = PyList_New((Py_ssize_t)vector->dims[0]);
  for (Py_ssize_t i = 0; list && i < vector->dims[0]; i++) {
    const int64_t at = i * vector->strides[0];
    PyObject *item = vector->dtype == TV_INT64 ? PyLong_FromLongLong(((const int64_t *)vector->data)[at])
                                               : PyFloat_FromDouble(((const float *)vector->data)[at]);
    if (!item || PyList_SetItem(list, i, item) < 0) {
      Py_CLEAR(list);
    }
  }
  return list;
}

static PyObject *copy_as_list(tv_py_state *state, const tv_tensor *vector) {
  // A classifier gives a short map for each row, for which making arrays would take longer than the model.
  if ((vector->dtype == TV_INT64 || vector->dtype == TV_FLOAT32) && vector->rank == 1 && !vector->device) {
    return list_numbers(vector);
  }
  PyObject *array = copy_tensor(state, vector);
  PyObject *list = array ? PyArray_ToList((PyArrayObject *)array) : NULL;
  Py_XDECREF(array);
  return list;
}

static PyObject *copy_map(tv_py_state *state, const tv_collection *map) {
  PyObject *keys = copy_as_list(state, &map->items[0]);
  PyObject *values = keys ? copy_as_list(state, &map->items[1]) : NULL;
  PyObject *dict = values ? PyDict_New() : NULL;
  for (Py_ssize_t i = 0; dict && i < PyList_Size(keys); i++) {
    if (PyDict_SetItem(dict, PyList_GetItem(keys, i), PyList_GetItem(values, i)) < 0) {
      Py_CLEAR(dict);
    }
  }
  Py_XDECREF(keys);
  Py_XDECREF(values);
  return dict;
}

PyObject *tv_py_copy_value(tv_py_state *state, const tv_tensor *value) {
  if (value->kind == TV_TENSOR) {
    return copy_tensor(state, value);
  }
  if (value->kind == TV_NOTHING || !value->data) {
    return Py_NewRef(Py_None);
  }
  const tv_collection *collection = tv_collection_of(value);
  return value->kind == TV_MAP ? copy_map(state, collection) : copy_sequence(state, collection);
}

typedef struct loading {
  const tv_constant *constant;
  tv_tensor tensor;
} loading;

static tv_status load_constant(void *context) {
  loading *job = context;
  return tv_constant_load(job->constant, &job->tensor);
}

PyObject *tv_py_copy_constant(tv_py_state *state, const tv_constant *constant) {
  loading job = {.constant = constant};
  if (tv_py_check(state, tv_on_large_stack(load_constant, &job)) < 0) {
    return NULL;
  }
  PyObject *array = tv_py_copy_value(state, &job.tensor);
  tv_tensor_release(&job.tensor);
  return array;
}

static void release_storage(PyObject *capsule) {
  tv_blob_release(PyCapsule_GetPointer(capsule, storage_capsule));
}

static PyObject *adopt_tensor(tv_py_state *state, tv_tensor *tensor) {
  PyObject *array = new_array(state, tensor, tensor->data);
  PyObject *base = array ? PyCapsule_New(tensor->storage, storage_capsule, release_storage) : NULL;
  if (base) {
    tensor->storage = NULL;
  }
  if (!base || PyArray_SetBaseObject((PyArrayObject *)array, base) < 0) {
    Py_CLEAR(array);
  }
  return array;
}

PyObject *tv_py_take_value(tv_py_state *state, tv_tensor *value) {
  bool adoptable = value->kind == TV_TENSOR && value->dtype != TV_STRING && value->storage;
  PyObject *object = adoptable ? adopt_tensor(state, value) : tv_py_copy_value(state, value);
  tv_tensor_release(value);
  return object;
}
