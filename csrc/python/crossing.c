// The two ways across: from Python into the engine, and from the engine back into Python.
#include "python/core.h"

tv_status tv_py_without_gil(tv_work work, void *context) {
  PyThreadState *thread = PyEval_SaveThread();
  tv_status status = work(context);
  PyEval_RestoreThread(thread);
  return status;
}

typedef struct callback {
  tv_work work;
  void *context;
} callback;

static tv_status call_on_large_stack(void *context) {
  const callback *wanted = context;
  return tv_on_large_stack(wanted->work, wanted->context);
}

tv_status tv_py_compute(tv_work work, void *context) {
  return tv_py_without_gil(call_on_large_stack, &(callback){work, context});
}

static tv_status call_with_gil(void *context) {
  const callback *wanted = context;
  PyGILState_STATE gil = PyGILState_Ensure();
  tv_status status = wanted->work(wanted->context);
  PyGILState_Release(gil);
  return status;
}

tv_status tv_py_call_back(tv_work work, void *context) {
  return tv_on_own_stack(call_with_gil, &(callback){work, context});
}

static tv_status drop_reference(void *object) {
  Py_DECREF((PyObject *)object);
  return TV_OK;
}

void tv_py_release_object(void *object) {
  tv_status_free(tv_py_call_back(drop_reference, object));
}
