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
  PyObject *axes = NULL;
  tv_state *state = NULL;
  if (!PyArg_ParseTuple(arguments, "O!", &PyTuple_Type, &axes) ||
      tv_py_check(tv_py_state_of(type), tv_state_create((size_t)PyTuple_Size(axes), &state)) < 0) {
    return NULL;
  }
  for (size_t index = 0; index < state->count; index++) {
    if (!PyArg_Parse(PyTuple_GetItem(axes, (Py_ssize_t)index), "i", &state->items[index].axis)) {
      tv_state_destroy(state);
      return NULL;
    }
  }
  return wrap(type, state);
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
static PyObject *shown_outputs(const py_state *self, const tv_py_call *call, const tv_link *links,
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

static PyObject *run_call(py_state *self, tv_py_call *call, const tv_link *links, PyObject *shown) {
  self->running = true;
  tv_py_call_enter(call);
  tv_status status =
      tv_state_run(self->state, call->variant, links, &call->session.run, call->inputs, call->outputs);
  PyObject *values = tv_py_call_leave(call, status) < 0 ? NULL : shown_outputs(self, call, links, shown);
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
  if (!PyArg_ParseTuple(arguments, "O!SO!O!OOd", self->module->variant_type, &variant, &links, &PyList_Type,
                        &values, &PyTuple_Type, &shown, &before, &after, &timeout)) {
    return NULL;
  }
  tv_py_call call;
  PyObject *result = NULL;
  if (tv_py_call_begin(&call, variant) == 0 && feed_given(&call, values) == 0 && check_idle(self) == 0) {
    tv_py_call_watch(&call, before, after, timeout);
    result = run_call(self, &call, (const tv_link *)PyBytes_AsString(links), shown);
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

static PyObject *state_truncate(const py_state *self, PyObject *argument) {
  long long length = PyLong_AsLongLong(argument);
  if (PyErr_Occurred() || check_idle(self) < 0 ||
      tv_py_check(self->module, tv_state_truncate(self->state, length)) < 0) {
    return NULL;
  }
  Py_RETURN_NONE;
}

static PyMethodDef state_methods[] = {
    {"run", TV_PY_METHOD(state_run), METH_VARARGS,
     "run(variant, links, values, shown, before, after, timeout, /)\n--\n\n"
     "The outputs at the places `shown`. `links` has two C ints for each carried value: its input and "
     "output."},
    {"get", TV_PY_METHOD(state_get), METH_O,
     "get(index, /)\n--\n\nA copy of a value, or None before any run."},
    {"copy", TV_PY_METHOD(state_copy), METH_NOARGS, "copy()\n--\n\nAn independent state."},
    {"truncate", TV_PY_METHOD(state_truncate), METH_O, "truncate(length, /)\n--\n\nShortens what grows."},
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
