// _core.Variant: a compiled model, to run, profile and describe.
#include "python/numpy_api.h"
#include "python/runtime.h"
#include "python/shapes.h"
#include "python/values.h"
#include "runtime/profile.h"

// Declares the members' types, and needs Python.h first.
#include <structmember.h>

// Makes one item of a tuple from a variant, or from another source that `tuple_of` passes on.
typedef PyObject *(*item_maker)(tv_py_state *state, const void *source, size_t index);

static PyObject *tuple_of(tv_py_state *state, item_maker make, const void *source, size_t count) {
  PyObject *tuple = PyTuple_New((Py_ssize_t)count);
  for (size_t index = 0; tuple && index < count; index++) {
    PyObject *item = make(state, source, index);
    if (!item || PyTuple_SetItem(tuple, (Py_ssize_t)index, item) < 0) {
      Py_CLEAR(tuple);
    }
  }
  return tuple;
}

static PyObject *input_name(tv_py_state *Py_UNUSED(state), const void *graph, size_t index) {
  PyObject *name = tv_py_text(((const tv_graph *)graph)->inputs.items[index]->name);
  if (name) {
    PyUnicode_InternInPlace(&name);  // A feed's literal keys are then found by their addresses.
  }
  return name;
}

static PyObject *output_name(tv_py_state *Py_UNUSED(state), const void *graph, size_t index) {
  return tv_py_text(((const tv_graph *)graph)->outputs.items[index].name);
}

static PyObject *producer(tv_py_state *Py_UNUSED(state), const void *graph, size_t index) {
  const tv_value *value = ((const tv_graph *)graph)->outputs.items[index].value;
  return value->producer ? Py_BuildValue("Ni", tv_py_text(value->producer->name), value->output_index)
                         : Py_NewRef(Py_None);
}

PyObject *tv_py_variant_create(tv_py_state *state, tv_variant *variant) {
  tv_py_variant *self = (tv_py_variant *)PyType_GenericAlloc(state->variant_type, 0);
  if (!self) {
    tv_variant_release(variant);
    return NULL;
  }
  const tv_graph *graph = variant->graph;
  self->state = state;
  self->variant = variant;
  self->input_names = tuple_of(state, input_name, graph, graph->inputs.count);
  self->output_names = self->input_names ? tuple_of(state, output_name, graph, graph->outputs.count) : NULL;
  self->producers = self->output_names ? tuple_of(state, producer, graph, graph->outputs.count) : NULL;
  if (!self->producers) {
    Py_CLEAR(self);
  }
  return (PyObject *)self;
}

static void variant_dealloc(tv_py_variant *self) {
  tv_variant_release(self->variant);
  Py_XDECREF(self->input_names);
  Py_XDECREF(self->output_names);
  Py_XDECREF(self->producers);
  tv_py_free_instance((PyObject *)self);
}

static PyObject *variant_close(tv_py_variant *self, PyObject *Py_UNUSED(unused)) {
  tv_variant *variant = self->variant;
  self->variant = NULL;
  tv_variant_release(variant);
  Py_RETURN_NONE;
}

// Takes a dict, a list or a tuple that has exactly the variant's inputs. For any other feed it returns 0 and
// sets no exception, and Python sorts it out. Otherwise 1, or -1.
static int feed_all(tv_py_call *call, const tv_py_variant *self, PyObject *feed) {
  Py_ssize_t count = (Py_ssize_t)call->variant->graph->inputs.count;
  bool named = PyDict_CheckExact(feed);
  bool listed = PyList_CheckExact(feed);
  if (!(named || listed || PyTuple_CheckExact(feed)) || PyObject_Size(feed) != count) {
    return 0;
  }
  for (Py_ssize_t index = 0; index < count; index++) {
    PyObject *value = NULL;
    if (named) {
      value = PyDict_GetItemWithError(feed, PyTuple_GetItem(self->input_names, index));
    } else {
      value = listed ? PyList_GetItem(feed, index) : PyTuple_GetItem(feed, index);
    }
    if (!value || tv_py_call_feed(call, (size_t)index, value) < 0) {
      return PyErr_Occurred() ? -1 : 0;
    }
  }
  return 1;
}

static int aim_output(tv_py_call *call, size_t output, PyObject *object) {
  tv_tensor *target = &call->outputs[output];
  tv_dtype dtype = call->variant->output_types[output].dtype;
  PyObject *wanted = tv_py_dtype(call->state, dtype);
  if (!wanted) {
    return -1;
  }
  PyArrayObject *array = (PyArrayObject *)object;
  if (!PyArray_Check(object) || !PyArray_ISBEHAVED(array) || dtype == TV_STRING ||
      !PyArray_EquivTypes(PyArray_DESCR(array), (PyArray_Descr *)wanted)) {
    return tv_py_check(call->state,
                       tv_fail(TV_INPUT_ERROR, "output '%s' needs a writable, aligned array of %s",
                               call->variant->graph->outputs.items[output].name, tv_dtype_name(dtype)));
  }
  if (tv_py_view_array(call->state, object, dtype, target) < 0) {
    return -1;
  }
  for (int axis = 0; axis < target->rank; axis++) {
    target->strides[axis] = PyArray_STRIDE(array, axis) / (int64_t)tv_dtype_size(dtype);
  }
  return 0;
}

static int aim_outputs(tv_py_call *call, PyObject *given) {
  for (size_t output = 0; given && output < call->variant->graph->outputs.count; output++) {
    PyObject *array = PyTuple_GetItem(given, (Py_ssize_t)output);
    if (!array || (array != Py_None && aim_output(call, output, array) < 0)) {
      return -1;
    }
  }
  return 0;
}

static tv_status run_program(void *context) {
  tv_py_call *call = context;
  return tv_program_run(call->variant->program, &call->session.run, call->inputs, call->outputs);
}

static PyObject *run_call(tv_py_call *call, const tv_py_variant *self, PyObject *feed, PyObject *given) {
  int fed = feed_all(call, self, feed);
  if (fed <= 0 || aim_outputs(call, given) < 0) {
    return fed == 0 ? Py_NewRef(Py_None) : NULL;
  }
  return tv_py_call_compute(call, run_program, call) < 0 ? NULL : tv_py_call_result(call, self, given);
}

static PyObject *variant_run(const tv_py_variant *self, PyObject *feed) {
  tv_py_call call;
  PyObject *result = tv_py_call_begin(&call, self) < 0 ? NULL : run_call(&call, self, feed, NULL);
  tv_py_call_end(&call);
  return result;
}

static PyObject *variant_run_with(const tv_py_variant *self, PyObject *arguments) {
  PyObject *feed = NULL;
  PyObject *before = NULL;
  PyObject *after = NULL;
  PyObject *given = NULL;
  double timeout = 0;
  PyObject *stop = Py_None;
  if (!PyArg_ParseTuple(arguments, "OOOOd|O", &feed, &before, &after, &given, &timeout, &stop)) {
    return NULL;
  }
  tv_py_call call;
  PyObject *result = NULL;
  if (tv_py_call_begin(&call, self) == 0) {
    tv_py_call_watch(&call, before, after, timeout);
    call.stop = PyByteArray_Check(stop) ? PyByteArray_AsString(stop) : NULL;
    result = run_call(&call, self, feed, given == Py_None ? NULL : given);
  }
  tv_py_call_end(&call);
  return result;
}

static PyObject *profiled_step(tv_py_state *state, const void *steps, size_t index) {
  const tv_profiled_step *step = (const tv_profiled_step *)steps + index;
  tv_shape shape = {.rank = TV_UNKNOWN_RANK};
  if (step->result.rank != TV_UNKNOWN_RANK) {
    tv_shape_set_known(&shape, step->result.rank, step->result.dims);
  }
  PyObject *described = tv_py_step(state, &step->info);
  return described ? Py_BuildValue("NN", described, tv_py_shape(&shape)) : NULL;
}

typedef struct profiling {
  tv_py_call *call;
  int runs;
  tv_profile *profile;
} profiling;

static tv_status profile_program(void *context) {
  const profiling *job = context;
  tv_py_call *call = job->call;
  return tv_program_profile(call->variant->program, &call->session.run, call->inputs, job->runs,
                            job->profile);
}

static PyObject *profile_call(tv_py_call *call, int runs) {
  tv_profile profile = {.weights = call->variant->model->options.weights};
  PyObject *steps = tv_py_call_compute(call, profile_program, &(profiling){call, runs, &profile}) < 0
                        ? NULL
                        : tuple_of(call->state, profiled_step, profile.steps.items, profile.steps.count);
  PyObject *result = NULL;
  if (steps) {
    Py_ssize_t bytes = (Py_ssize_t)(profile.times.count * sizeof(double));
    Py_ssize_t device_bytes = (Py_ssize_t)(profile.device_times.count * sizeof(double));
    result = Py_BuildValue("NNN", steps, PyBytes_FromStringAndSize((const char *)profile.times.items, bytes),
                           PyBytes_FromStringAndSize((const char *)profile.device_times.items, device_bytes));
  }
  tv_profile_free(&profile);
  return result;
}

static PyObject *variant_profile(const tv_py_variant *self, PyObject *arguments) {
  PyObject *feed = NULL;
  int runs = 0;
  if (!PyArg_ParseTuple(arguments, "Oi", &feed, &runs)) {
    return NULL;
  }
  tv_py_call call;
  int fed = tv_py_call_begin(&call, self) < 0 ? -1 : feed_all(&call, self, feed);
  PyObject *result = fed > 0 ? profile_call(&call, runs) : NULL;
  tv_py_call_end(&call);
  return fed == 0 ? Py_NewRef(Py_None) : result;
}

static PyObject *input_info(tv_py_state *state, const void *variant, size_t index) {
  const tv_value *input = ((const tv_variant *)variant)->graph->inputs.items[index];
  return tv_py_tensor_info(state, input->name, &input->fact.type);
}

static PyObject *output_info(tv_py_state *state, const void *source, size_t index) {
  const tv_variant *variant = source;
  return tv_py_tensor_info(state, variant->graph->outputs.items[index].name, &variant->output_types[index]);
}

static PyObject *describe_signature(tv_py_state *state, const tv_variant *variant) {
  PyObject *inputs = tuple_of(state, input_info, variant, variant->graph->inputs.count);
  return inputs ? Py_BuildValue("NN", inputs,
                                tuple_of(state, output_info, variant, variant->graph->outputs.count))
                : NULL;
}

static PyObject *planned_step(tv_py_state *state, const void *steps, size_t index) {
  return tv_py_step(state, (const tv_step_info *)steps + index);
}

typedef struct summarizing {
  tv_program *program;
  tv_plan_summary *summary;
} summarizing;

static tv_status summarize(void *context) {
  const summarizing *job = context;
  return tv_program_describe(job->program, NULL, job->summary);
}

static PyObject *describe_plan(tv_py_state *state, const tv_variant *variant) {
  tv_plan_summary summary;
  if (tv_py_check(state, tv_on_large_stack(summarize, &(summarizing){variant->program, &summary})) < 0) {
    return NULL;
  }
  PyObject *steps = tuple_of(state, planned_step, summary.steps, (size_t)summary.step_count);
  tv_free(summary.steps);
  return steps ? Py_BuildValue("Nnnn", steps, (Py_ssize_t)summary.arena_bytes, (Py_ssize_t)summary.live_bytes,
                               (Py_ssize_t)tv_weights_bytes(variant->model->options.weights))
               : NULL;
}

// Making Python's objects lets other threads run, and one of them may close the model.
static PyObject *describe(const tv_py_variant *self, PyObject *(*make)(tv_py_state *, const tv_variant *)) {
  if (!self->variant) {
    return tv_py_raise_closed(self->state);
  }
  tv_variant *variant = tv_variant_retain(self->variant);
  PyObject *description = make(self->state, variant);
  tv_variant_release(variant);
  return description;
}

static PyObject *variant_signature(const tv_py_variant *self, PyObject *Py_UNUSED(unused)) {
  return describe(self, describe_signature);
}

static PyObject *variant_plan(const tv_py_variant *self, PyObject *Py_UNUSED(unused)) {
  return describe(self, describe_plan);
}

static PyMethodDef variant_methods[] = {
    {"run", TV_PY_METHOD(variant_run), METH_O,
     "run(feed, /)\n--\n\nA Result; or None unless the feed is a dict, list or tuple of exactly the inputs."},
    {"run_with", TV_PY_METHOD(variant_run_with), METH_VARARGS,
     "run_with(feed, before, after, out, timeout, stop=None, /)\n--\n\n"
     "As run. A negative timeout is none, and setting the byte in `stop` ends the run."},
    {"profile", TV_PY_METHOD(variant_profile), METH_VARARGS,
     "profile(feed, runs, /)\n--\n\nEach step with its result's shape, and the clock's readings as doubles."},
    {"signature", TV_PY_METHOD(variant_signature), METH_NOARGS,
     "signature()\n--\n\nThe inputs and the outputs."},
    {"plan", TV_PY_METHOD(variant_plan), METH_NOARGS,
     "plan()\n--\n\nThe steps, and the bytes of the arena, of its live peak and of the weights."},
    {"close", TV_PY_METHOD(variant_close), METH_NOARGS, "close()\n--\n\nLets go of the program."},
    {0},
};

static PyMemberDef variant_members[] = {
    {"input_names", T_OBJECT, offsetof(tv_py_variant, input_names), READONLY, NULL},
    {"output_names", T_OBJECT, offsetof(tv_py_variant, output_names), READONLY, NULL},
    {"producers", T_OBJECT, offsetof(tv_py_variant, producers), READONLY, NULL},
    {0},
};

PyType_Spec tv_py_variant_spec = {
    .name = "tolva._core.Variant",
    .basicsize = sizeof(tv_py_variant),
    .flags = Py_TPFLAGS_DEFAULT | Py_TPFLAGS_DISALLOW_INSTANTIATION,
    .slots = (PyType_Slot[]){{Py_tp_dealloc, (void *)variant_dealloc},
                             {Py_tp_methods, variant_methods},
                             {Py_tp_members, variant_members},
                             {0}},
};
