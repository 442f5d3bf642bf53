// Statuses as exceptions, and exceptions as statuses.
#include <errno.h>
#include <stdarg.h>
#include <stdio.h>

#include "python/core.h"

static const char *const class_names[] = {
    [TV_MODEL_ERROR] = "ModelError",       [TV_SHAPE_ERROR] = "ShapeError",
    [TV_INPUT_ERROR] = "InputError",       [TV_CONFIG_ERROR] = "ConfigError",
    [TV_UNSUPPORTED] = "UnsupportedError", [TV_DEVICE_ERROR] = "DeviceError",
    [TV_RUN_ERROR] = "RunError",           [TV_STOPPED] = "Stopped",
    [TV_LIMIT_ERROR] = "LimitError",
};

// Takes the pending exception, with its traceback attached.
static PyObject *take_exception(void) {
  PyObject *type;
  PyObject *exception;
  PyObject *traceback;
  PyErr_Fetch(&type, &exception, &traceback);
  PyErr_NormalizeException(&type, &exception, &traceback);
  if (traceback) {
    PyException_SetTraceback(exception, traceback);
  }
  Py_XDECREF(type);
  Py_XDECREF(traceback);
  return exception;
}

// Unlike PyErr_SetObject, this leaves the exception's __context__ as it is.
static void restore_exception(PyObject *exception) {
  PyErr_Restore(Py_NewRef((PyObject *)Py_TYPE(exception)), Py_NewRef(exception),
                PyException_GetTraceback(exception));
}

static void raise_engine_error(tv_py_state *state, tv_status status) {
  PyObject *exception = PyObject_CallFunction(state->make_error, "sN", class_names[tv_status_code(status)],
                                              tv_py_text(tv_status_message(status)));
  if (exception) {
    PyErr_SetObject((PyObject *)Py_TYPE(exception), exception);
    Py_DECREF(exception);
  }
}

static void record_node(tv_py_state *state, const char *name) {
  if (!name || !PyErr_ExceptionMatches(state->error_class)) {
    return;
  }
  PyObject *exception = take_exception();
  PyObject *text = tv_py_text(name);
  if (text) {
    PyObject_SetAttrString(exception, "node", text);
  }
  Py_XDECREF(text);
  restore_exception(exception);
  Py_DECREF(exception);
}

PyObject *tv_py_raise(tv_py_state *state, tv_status status) {
  switch (tv_status_code(status)) {
    case TV_FOREIGN_ERROR:
      restore_exception(tv_status_payload(status, tv_py_release_object));
      break;
    case TV_OS_ERROR:
      errno = tv_status_errno(status);
      PyErr_SetFromErrnoWithFilename(PyExc_OSError, tv_status_path(status));
      break;
    default:
      raise_engine_error(state, status);
  }
  record_node(state, tv_status_node(status));
  tv_status_free(status);
  return NULL;
}

PyObject *tv_py_no_memory(void) {
  PyObject *errors = PyImport_ImportModule("tolva._base.errors");
  PyObject *type = errors ? PyObject_GetAttrString(errors, class_names[TV_LIMIT_ERROR]) : NULL;
  if (type) {
    PyErr_SetString(type, "out of memory");
  }
  Py_XDECREF(type);
  Py_XDECREF(errors);
  return NULL;
}

tv_status tv_py_catch(void) {
  return tv_fail_foreign(take_exception(), tv_py_release_object);
}

void tv_py_error_context(tv_py_state *state, const char *format, ...) {
  if (!PyErr_ExceptionMatches(state->error_class)) {
    return;
  }
  tv_phrase context;
  va_list arguments;
  va_start(arguments, format);
  (void)vsnprintf(context.text, sizeof context.text, format, arguments);
  va_end(arguments);

  PyObject *exception = take_exception();
  Py_XDECREF(PyObject_CallMethod(exception, "_add_context", "N", tv_py_text(context.text)));
  restore_exception(exception);
  Py_DECREF(exception);
}
