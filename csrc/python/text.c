// Text between C and Python, and the log.
#include <string.h>

#include "base/log.h"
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
  tv_log_level level;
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

static void forward_log(tv_log_level level, const char *message) {
  tv_status_free(tv_py_call_back(emit, &(log_record){level, message}));
}

void tv_py_connect_log(void) {
  tv_log_set_sink(forward_log);
}
