// _core.State: the values that a stateful model carries from run to run.
#include "runtime/state.h"

#include "python/runtime.h"
#include "python/values.h"

typedef struct py_state {
  PyObject ob_base;
  tv_py_state *module;
  tv_state *state;
  bool running;  // Read and written with the GIL.
} py_state;

// Takes over `state`.
static PyObject *wrap(PyTypeObject *type, tv_state *state) {
  py_state *self = (py_state *)PyType_GenericAlloc(type, 0);
  if (!self) {
    tv_state_destroy(state);
    return NULL;
  }
  self->module = tv_py_state_of(type);
  self->state = state;
  return (PyObject *)self;
}

static PyObject *state_new(PyTypeObject *type, PyObject *arguments, PyObject *Py_UNUSED(keywords)) {
  tv_py_state *module = tv_py_state_of(type);
  const tv_py_variant *variant = NULL;
  PyObject *links = NULL;
  PyObject *axes = NULL;
  if (!PyArg_ParseTuple(arguments, "O!SS", module->variant_type, &variant, &links, &axes)) {
    return NULL;
  }
  if (!variant->variant) {
    return tv_py_raise_closed(module);
  }
  tv_state *state = NULL;
  tv_status status = tv_state_create(variant->variant, (size_t)PyBytes_Size(axes) / sizeof(int),
                                     (const tv_state_link *)PyBytes_AsString(links),
                                     (const int *)PyBytes_AsString(axes), &state);
  return status ? tv_py_raise(module, status) : wrap(type, state);
}

static void state_dealloc(PyObject *self) {
  tv_state_destroy(((py_state *)self)->state);
  tv_py_free_instance(self);
}

static int check_idle(const py_state *self) {
  return tv_py_check(
      self->module,
      self->running
          ? tv_fail(TV_RUN_ERROR, "the state is in the middle of a run; give each thread its own, by copy()")
          : TV_OK);
}

// Ellipsis stands for an input that the state provides.
static int feed_given(tv_py_call *call, PyObject *values) {
  for (size_t input = 0; input < call->variant->graph->inputs.count; input++) {
    PyObject *value = PyList_GetItem(values, (Py_ssize_t)input);
    if (!value || (value != Py_Ellipsis && tv_py_call_feed(call, input, value) < 0)) {
      return -1;
    }
  }
  return 0;
}

// Outputs that went into the state are copied from there.
static PyObject *shown_outputs(const py_state *self, const tv_py_call *call, const tv_state_link *links,
                               PyObject *shown) {
  PyObject *values = PyTuple_New(PyTuple_Size(shown));
  for (Py_ssize_t place = 0; values && place < PyTuple_Size(shown); place++) {
    Py_ssize_t output = PyLong_AsSsize_t(PyTuple_GetItem(shown, place));
    size_t item = 0;
    while (item < self->state->count && links[item].output != output) {
      item++;
    }
    PyObject *value = item < self->state->count
                          ? tv_py_copy_value(self->module, &self->state->items[item].value)
                          : tv_py_take_value(self->module, &call->outputs[output]);
    if (!value || PyTuple_SetItem(values, place, value) < 0) {
      Py_CLEAR(values);
    }
  }
  return values;
}

// The two objects trade their states, so that the caller can still go back.
static int advance(py_state *self, py_state *next, PyObject *replaced) {
  if (PyList_Append(replaced, (PyObject *)next) < 0) {
    return -1;
  }
  tv_state *old = self->state;
  self->state = next->state;
  next->state = old;
  return 0;
}

typedef struct stateful_call {
  tv_py_call *call;
  const tv_state *state;
  const tv_state_link *links;
  tv_state *next;
} stateful_call;

static tv_status run_state(void *context) {
  stateful_call *job = context;
  tv_py_call *call = job->call;
  return tv_state_run(job->state, call->variant, job->links, &call->session.run, call->inputs, call->outputs,
                      &job->next);
}

static PyObject *run_call(py_state *self, tv_py_call *call, const tv_state_link *links, PyObject *shown,
                          PyObject *replaced) {
  self->running = true;
  stateful_call job = {call, self->state, links, NULL};
  py_state *next = tv_py_call_compute(call, run_state, &job) < 0
                       ? NULL
                       : (py_state *)wrap(self->module->state_type, job.next);
  PyObject *values = next ? shown_outputs(next, call, links, shown) : NULL;
  if (values && advance(self, next, replaced) < 0) {
    Py_CLEAR(values);
  }
  Py_XDECREF((PyObject *)next);
  self->running = false;
  return values;
}

static PyObject *state_run(py_state *self, PyObject *arguments) {
  const tv_py_variant *variant = NULL;
  PyObject *links = NULL;
  PyObject *values = NULL;
  PyObject *shown = NULL;
  PyObject *before = NULL;
  PyObject *after = NULL;
  double timeout = 0;
  PyObject *replaced = NULL;
  if (!PyArg_ParseTuple(arguments, "O!SO!O!OOdO!", self->module->variant_type, &variant, &links, &PyList_Type,
                        &values, &PyTuple_Type, &shown, &before, &after, &timeout, &PyList_Type, &replaced)) {
    return NULL;
  }
  tv_py_call call;
  PyObject *result = NULL;
  if (tv_py_call_begin(&call, variant) == 0 && feed_given(&call, values) == 0 && check_idle(self) == 0) {
    tv_py_call_watch(&call, before, after, timeout);
    result = run_call(self, &call, (const tv_state_link *)PyBytes_AsString(links), shown, replaced);
  }
  tv_py_call_end(&call);
  return result;
}

static PyObject *state_get(const py_state *self, PyObject *argument) {
  size_t index = PyLong_AsSize_t(argument);
  if (PyErr_Occurred() || check_idle(self) < 0) {
    return NULL;
  }
  if (index >= self->state->count || !self->state->items[index].value.data) {
    Py_RETURN_NONE;
  }
  // Making an array may let another thread run the state.
  tv_tensor value = self->state->items[index].value;
  tv_blob_retain(value.storage);
  PyObject *copy = tv_py_copy_value(self->module, &value);
  tv_tensor_release(&value);
  return copy;
}

static PyObject *state_copy(const py_state *self, PyObject *Py_UNUSED(unused)) {
  tv_state *copy = NULL;
  if (check_idle(self) < 0 || tv_py_check(self->module, tv_state_copy(self->state, &copy)) < 0) {
    return NULL;
  }
  return wrap(self->module->state_type, copy);
}

static PyObject *state_axis(const py_state *self, PyObject *argument) {
  size_t index = PyLong_AsSize_t(argument);
  return PyErr_Occurred()
             ? NULL
             : PyLong_FromLong(index < self->state->count ? self->state->items[index].axis : TV_NO_AXIS);
}

static PyObject *state_truncate(const py_state *self, PyObject *arguments) {
  long long length = 0;
  PyObject *names = NULL;
  if (!PyArg_ParseTuple(arguments, "LO!", &length, &PyList_Type, &names) || check_idle(self) < 0) {
    return NULL;
  }
  int culprit = -1;
  tv_status status = tv_state_truncate(self->state, length, &culprit);
  PyObject *name = culprit >= 0 ? tv_py_encode_name(PyList_GetItem(names, culprit)) : NULL;
  if (name) {
    status = tv_status_context(status, "carried value '%s'", PyBytes_AsString(name));
    Py_DECREF(name);
  }
  return status ? tv_py_raise(self->module, status) : Py_NewRef(Py_None);
}

static PyMethodDef state_methods[] = {
    {"run", TV_PY_METHOD(state_run), METH_VARARGS,
     "run(variant, links, values, shown, before, after, timeout, replaced, /)\n--\n\n"
     "The outputs at the places `shown`. `links` has two C ints for each carried value: its input and "
     "output. On success, the list `replaced` gets the state as it was."},
    {"axis", TV_PY_METHOD(state_axis), METH_O, "axis(index, /)\n--\n\nWhere a value may grow, or -1."},
    {"get", TV_PY_METHOD(state_get), METH_O,
     "get(index, /)\n--\n\nA copy of a value, or None before any run."},
    {"copy", TV_PY_METHOD(state_copy), METH_NOARGS, "copy()\n--\n\nAn independent state."},
    {"truncate", TV_PY_METHOD(state_truncate), METH_VARARGS,
     "truncate(length, names, /)\n--\n\nShortens the caches, or names the value that is in the way."},
    {0},
};

PyType_Spec tv_py_state_spec = {
    .name = "tolva._core.State",
    .basicsize = sizeof(py_state),
    .flags = Py_TPFLAGS_DEFAULT,
    .slots = (PyType_Slot[]){{Py_tp_new, (void *)state_new},
                             {Py_tp_dealloc, (void *)state_dealloc},
                             {Py_tp_methods, state_methods},
                             {0}},
};
