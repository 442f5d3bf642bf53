// Text between C and Python, and the log.
#include <string.h>

#include "include/tolva/tolva.h"
#include "python/core.h"

PyObject *tv_py_text(const char *text) {
  return PyUnicode_DecodeUTF8(text, (Py_ssize_t)strlen(text), "surrogateescape");
}

PyObject *tv_py_encode_name(PyObject *name) {
  if (!PyUnicode_Check(name)) {
    return PyErr_Format(PyExc_TypeError, "a name must be a str, not %s", tv_py_type_phrase(name).text);
  }
  PyObject *bytes = PyUnicode_AsEncodedString(name, "utf-8", "surrogateescape");
  char *checked;
  if (bytes && PyBytes_AsStringAndSize(bytes, &checked, NULL) < 0) {
    Py_CLEAR(bytes);
  }
  return bytes;
}

int tv_py_read_name(tv_py_state *state, PyObject *name, tv_region *region, const char **out_name) {
  PyObject *bytes = tv_py_encode_name(name);
  if (!bytes) {
    return -1;
  }
  *out_name = tv_region_text(region, PyBytes_AsString(bytes), (size_t)PyBytes_Size(bytes));
  Py_DECREF(bytes);
  return tv_py_check(state, *out_name ? TV_OK : tv_out_of_memory());
}

int tv_py_read_input_name(tv_py_state *state, PyObject *name, tv_region *region, const char **out_name) {
  if (tv_py_read_name(state, name, region, out_name) == 0) {
    return 0;
  }
  if (PyErr_ExceptionMatches(PyExc_TypeError) || PyErr_ExceptionMatches(PyExc_ValueError)) {
    PyErr_Clear();
    PyObject *shown = PyObject_ASCII(name);
    const char *text = shown ? PyUnicode_AsUTF8AndSize(shown, NULL) : NULL;
    if (text) {
      tv_py_raise(state, tv_fail(TV_INPUT_ERROR, "the model has no input %s, which is no name", text));
    }
    Py_XDECREF(shown);
  }
  return -1;
}

int tv_py_read_names(tv_py_state *state, PyObject *tuple, tv_region *region, const char *const **out_names,
                     size_t *out_count) {
  const Py_ssize_t count = PyTuple_Size(tuple);
  if (count < 0) {
    return -1;
  }
  const char **names = TV_REGION_NEW(region, const char *, count);
  int result = tv_py_check(state, names ? TV_OK : tv_out_of_memory());
  for (Py_ssize_t index = 0; names && result == 0 && index < count; index++) {
    result = tv_py_read_name(state, PyTuple_GetItem(tuple, index), region, &names[index]);
  }
  *out_names = names;
  *out_count = (size_t)count;
  return result;
}

tv_phrase tv_py_type_phrase(PyObject *object) {
  PyObject *name = PyType_GetName(Py_TYPE(object));
  const char *text = name ? PyUnicode_AsUTF8AndSize(name, NULL) : NULL;
  if (!text) {
    PyErr_Clear();
  }
  tv_phrase phrase = tv_phrase_format("%s", text ? text : "object");
  Py_XDECREF(name);
  return phrase;
}

typedef struct log_record {
  int32_t level;
  const char *message;
} log_record;

// The sink belongs to the process and not to one module object, so it looks its target up each time.
static tv_status emit(void *context) {
  const log_record *record = context;
  // Until somebody imports `logging` nobody listens, and importing it takes longer than building a small
  // model.
  if (!PyDict_GetItemString(PyImport_GetModuleDict(), "logging")) {
    return TV_OK;
  }
  PyObject *pending[3];
  PyErr_Fetch(&pending[0], &pending[1], &pending[2]);
  PyObject *module = PyImport_ImportModule("tolva._base.log");
  PyObject *result =
      module ? PyObject_CallMethod(module, "emit", "iN", record->level, tv_py_text(record->message)) : NULL;
  if (!result && PyErr_ExceptionMatches(PyExc_KeyboardInterrupt)) {
    PyErr_SetInterrupt();  // Logging cannot fail, so Ctrl-C is delivered again where something can.
  } else if (!result) {
    PyErr_WriteUnraisable(module);
  }
  Py_XDECREF(result);
  Py_XDECREF(module);
  PyErr_Restore(pending[0], pending[1], pending[2]);
  return TV_OK;
}

static void forward_log(int32_t level, const char *message) {
  tv_status_free(tv_py_call_back(emit, &(log_record){level, message}));
}

void tv_py_connect_log(void) {
  tolva_set_logger(forward_log);
}
