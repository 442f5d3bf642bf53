// _core.State: a tolva_state.
#include "python/runtime.h"
#include "python/values.h"

typedef struct py_state {
  PyObject ob_base;
  tv_py_state *module;
  tolva_state *state;
} py_state;

// Takes over the state that a call has made, or raises that call's error.
static PyObject *wrap(tv_py_state *module, tolva_error *error, tolva_state *state) {
  py_state *self =
      tv_py_check(module, error) < 0 ? NULL : (py_state *)PyType_GenericAlloc(module->state_type, 0);
  if (!self) {
    tolva_state_release(state);
    return NULL;
  }
  self->module = module;
  self->state = state;
  return (PyObject *)self;
}

static int read_carries(tv_py_state *module, PyObject *pairs, tv_region *region,
                        tolva_state_options *options) {
  const Py_ssize_t count = PyTuple_Size(pairs);
  tolva_carry *carries = count < 0 ? NULL : TV_REGION_NEW(region, tolva_carry, count);
  if (!carries) {
    return count < 0 ? -1 : tv_py_check(module, tv_out_of_memory());
  }
  for (Py_ssize_t index = 0; index < count; index++) {
    PyObject *output = NULL;
    PyObject *input = NULL;
    if (!PyArg_ParseTuple(PyTuple_GetItem(pairs, index), "OO", &output, &input) ||
        tv_py_read_name(module, output, region, &carries[index].output) < 0 ||
        tv_py_read_name(module, input, region, &carries[index].input) < 0) {
      return -1;
    }
  }
  options->carries = carries;
  options->carry_count = (size_t)count;
  return 0;
}

static PyObject *state_new(PyTypeObject *type, PyObject *arguments, PyObject *Py_UNUSED(keywords)) {
  tv_py_state *module = tv_py_state_of(type);
  const tv_py_model *owner = NULL;
  PyObject *pairs = NULL;
  tolva_model *model = PyArg_ParseTuple(arguments, "O!O", module->model_type, &owner, &pairs)
                           ? tv_py_model_retain(owner)
                           : NULL;
  tv_region region = {0};
  tolva_state_options options = {.size = sizeof options};
  PyObject *self = NULL;
  if (model && (pairs == Py_None || read_carries(module, pairs, &region, &options) == 0)) {
    tolva_state *state = NULL;
    tolva_error *error = tolva_state_create(model, &options, &state);
    self = wrap(module, error, state);
  }
  tv_region_free(&region);
  tolva_model_release(model);
  return self;
}

static void state_dealloc(py_state *self) {
  tolva_state_release(self->state);
  tv_py_free_instance((PyObject *)self);
}

typedef struct stateful_call {
  tv_py_call call;
  tolva_state *state;
  bool has_run;
} stateful_call;

static tv_status run_state(void *context) {
  stateful_call *job = context;
  const tv_py_call *call = &job->call;
  TV_TRY(tolva_state_run(job->state, call->model, call->inputs, call->input_count, call->outputs,
                         call->output_count, &call->options));
  job->has_run = true;
  return TV_OK;
}

// If the state advances, the first item of `former` becomes the state as it was. Storing it cannot fail.
static int advance(const py_state *self, stateful_call *job, PyObject *former) {
  tolva_state *state = NULL;
  tolva_error *error = tv_api_state_snapshot(self->state, &state);
  PyObject *snapshot = wrap(self->module, error, state);
  job->state = self->state;
  job->has_run = false;
  const int result = snapshot ? tv_py_call_compute(&job->call, run_state, job) : -1;
  if (job->has_run) {
    return PyList_SetItem(former, 0, snapshot) < 0 ? -1 : result;
  }
  Py_XDECREF(snapshot);
  return result;
}

static PyObject *state_run(const py_state *self, PyObject *arguments) {
  const tv_py_model *model = NULL;
  PyObject *feed = NULL;
  Py_ssize_t count = 0;
  PyObject *outputs = NULL;
  PyObject *before = NULL;
  PyObject *after = NULL;
  double timeout = 0;
  PyObject *former = NULL;
  if (!PyArg_ParseTuple(arguments, "O!O!nOOOdO!", self->module->model_type, &model, &PyDict_Type, &feed,
                        &count, &outputs, &before, &after, &timeout, &PyList_Type, &former)) {
    return NULL;
  }
  stateful_call job;
  tv_py_call *call = &job.call;
  PyObject *values = NULL;
  if (tv_py_call_begin(call, model) == 0 && tv_py_call_feed_named(call, feed) == 0 &&
      tv_py_call_want(call, (size_t)count, outputs) == 0) {
    tv_py_call_watch(call, before, after, timeout, Py_None);
    values = advance(self, &job, former) < 0 ? NULL : tv_py_call_outputs(call, Py_None);
  }
  tv_py_call_end(call);
  return values;
}

static PyObject *state_profile(const py_state *self, PyObject *arguments) {
  const tv_py_model *model = NULL;
  PyObject *feed = NULL;
  int runs = 0;
  return PyArg_ParseTuple(arguments, "O!O!i", self->module->model_type, &model, &PyDict_Type, &feed, &runs)
             ? tv_py_profile(model, self->state, feed, runs)
             : NULL;
}

static PyObject *carry_pair(tv_py_state *Py_UNUSED(module), const void *state, size_t index) {
  const tolva_carry *carry = tolva_state_carry(state, index);
  PyObject *output = tv_py_text(carry->output);
  return output ? Py_BuildValue("NN", output, tv_py_text(carry->input)) : NULL;
}

static PyObject *state_carries(const py_state *self, PyObject *Py_UNUSED(unused)) {
  return tv_py_tuple_of(self->module, carry_pair, self->state, tolva_state_carry_count(self->state));
}

static PyObject *state_get(const py_state *self, PyObject *name) {
  PyObject *bytes = tv_py_encode_name(name);
  tolva_array *array = NULL;
  const bool found =
      bytes && tv_py_check(self->module, tolva_state_get(self->state, PyBytes_AsString(bytes), &array)) == 0;
  PyObject *value = found ? tv_py_take_value(self->module, &array->value) : NULL;
  tolva_array_release(array);
  Py_XDECREF(bytes);
  return value;
}

static tv_status set_value(void *context) {
  const stateful_call *job = context;
  const tv_py_call *call = &job->call;
  return tolva_state_set(job->state, call->model, call->options.input_names[0], call->inputs[0]);
}

static PyObject *state_set(const py_state *self, PyObject *arguments) {
  const tv_py_model *model = NULL;
  PyObject *name = NULL;
  PyObject *value = NULL;
  PyObject *feed = PyArg_ParseTuple(arguments, "O!UO", self->module->model_type, &model, &name, &value)
                       ? Py_BuildValue("{OO}", name, value)
                       : NULL;
  if (!feed) {
    return NULL;
  }
  stateful_call job = {.state = self->state};
  const bool failed = tv_py_call_begin(&job.call, model) < 0 || tv_py_call_feed_named(&job.call, feed) < 0 ||
                      tv_py_call_compute(&job.call, set_value, &job) < 0;
  tv_py_call_end(&job.call);
  Py_DECREF(feed);
  return failed ? NULL : Py_NewRef(Py_None);
}

static PyObject *saved_item(tv_py_state *module, const void *state, size_t index) {
  tv_carried item;
  if (tv_py_check(module, tv_api_state_save(state, index, &item)) < 0) {
    return NULL;
  }
  PyObject *value = item.value.data ? tv_py_take_value(module, &item.value) : Py_NewRef(Py_None);
  return value ? Py_BuildValue("NiiiiL", value, item.axis, (int)item.succession, item.is_cache,
                               item.was_rewritten, (long long)item.changed_at)
               : NULL;
}

static PyObject *state_save(const py_state *self, PyObject *Py_UNUSED(unused)) {
  return tv_py_tuple_of(self->module, saved_item, self->state, tolva_state_carry_count(self->state));
}

static PyObject *state_restore(const py_state *self, PyObject *arguments) {
  Py_ssize_t index = 0;
  PyObject *value = NULL;
  int axis = 0;
  int succession = 0;
  int is_cache = 0;
  int was_rewritten = 0;
  long long changed_at = 0;
  if (!PyArg_ParseTuple(arguments, "n(OiippL)", &index, &value, &axis, &succession, &is_cache, &was_rewritten,
                        &changed_at)) {
    return NULL;
  }
  tv_carried item = {.axis = axis,
                     .succession = (tv_succession)succession,
                     .is_cache = is_cache,
                     .was_rewritten = was_rewritten,
                     .changed_at = changed_at};
  const bool failed =
      (value != Py_None && tv_py_to_tensor(self->module, value, TV_UNDEFINED, &item.value) < 0) ||
      tv_py_check(self->module, tv_api_state_restore(self->state, (size_t)index, &item)) < 0;
  tv_tensor_release(&item.value);
  return failed ? NULL : Py_NewRef(Py_None);
}

static PyObject *state_length(const py_state *self, PyObject *Py_UNUSED(unused)) {
  return PyLong_FromLongLong(tolva_state_length(self->state));
}

static PyObject *state_copy(const py_state *self, PyObject *Py_UNUSED(unused)) {
  tolva_state *copy = NULL;
  tolva_error *error = tolva_state_copy(self->state, &copy);
  return wrap(self->module, error, copy);
}

static PyObject *state_truncate(const py_state *self, PyObject *argument) {
  const long long length = PyLong_AsLongLong(argument);
  return PyErr_Occurred() || tv_py_check(self->module, tolva_state_truncate(self->state, length)) < 0
             ? NULL
             : Py_NewRef(Py_None);
}

static PyObject *state_reset(const py_state *self, PyObject *Py_UNUSED(unused)) {
  return tv_py_check(self->module, tolva_state_reset(self->state)) < 0 ? NULL : Py_NewRef(Py_None);
}

static PyMethodDef state_methods[] = {
    {"run", TV_PY_METHOD(state_run), METH_VARARGS,
     "run(model, feed, count, outputs, before, after, timeout, former, /)\n--\n\n"
     "A tuple of the named outputs, or with None of the `count` that are not carried. Once the state has "
     "advanced, former[0] is the state as it was."},
    {"profile", TV_PY_METHOD(state_profile), METH_VARARGS,
     "profile(model, feed, runs, /)\n--\n\nAs Model.profile, for runs that all start from this state."},
    {"carries", TV_PY_METHOD(state_carries), METH_NOARGS,
     "carries()\n--\n\nEach carried output's name, with that of its input."},
    {"get", TV_PY_METHOD(state_get), METH_O, "get(name, /)\n--\n\nA copy of a carried value."},
    {"set", TV_PY_METHOD(state_set), METH_VARARGS,
     "set(model, name, value, /)\n--\n\nReplaces the value that is carried to the input of that name."},
    {"save", TV_PY_METHOD(state_save), METH_NOARGS,
     "save()\n--\n\nFor each carried value: a copy or None, followed by its record."},
    {"restore", TV_PY_METHOD(state_restore), METH_VARARGS,
     "restore(index, saved, /)\n--\n\nTakes back one item of what `save` gave."},
    {"length", TV_PY_METHOD(state_length), METH_NOARGS, "length()\n--\n\nThat of the longest cache."},
    {"copy", TV_PY_METHOD(state_copy), METH_NOARGS, "copy()\n--\n\nAn independent state."},
    {"truncate", TV_PY_METHOD(state_truncate), METH_O, "truncate(length, /)\n--\n\nShortens the caches."},
    {"reset", TV_PY_METHOD(state_reset), METH_NOARGS, "reset()\n--\n\nForgets all runs."},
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
