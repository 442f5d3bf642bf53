// The methods of _core.Model that run it.
#include "python/numpy_api.h"
#include "python/runtime.h"
#include "python/shapes.h"
#include "python/values.h"

static tv_status run_model(void *context) {
  const tv_py_call *call = context;
  return tolva_model_run(call->model, call->inputs, call->input_count, call->outputs, call->output_count,
                         &call->options);
}

// Takes a dict, a list or a tuple that has exactly the model's inputs. For any other feed it returns 0 and
// sets no exception, and Python sorts it out. Otherwise 1, or -1.
static int feed_exactly(tv_py_call *call, const tv_py_model *self, const tv_graph *graph, PyObject *feed) {
  Py_ssize_t count = (Py_ssize_t)graph->inputs.count;
  bool named = PyDict_CheckExact(feed);
  bool listed = PyList_CheckExact(feed);
  if (!(named || listed || PyTuple_CheckExact(feed)) || PyObject_Size(feed) != count) {
    return 0;
  }
  if (tv_py_call_take_inputs(call, (size_t)count) < 0) {
    return -1;
  }
  for (Py_ssize_t index = 0; index < count; index++) {
    PyObject *value = NULL;
    if (named) {
      value = PyDict_GetItemWithError(feed, PyTuple_GetItem(self->input_names, index));
    } else {
      value = listed ? PyList_GetItem(feed, index) : PyTuple_GetItem(feed, index);
    }
    if (!value || tv_py_call_feed(call, (size_t)index, graph->inputs.items[index], value) < 0) {
      return PyErr_Occurred() ? -1 : 0;
    }
  }
  return 1;
}

// Fills the slots directly: running an __init__ would cost as much as all the rest of a small call.
static PyObject *make_result(const tv_py_call *call, const tv_py_model *self) {
  PyObject *values = tv_py_call_outputs(call, Py_None);
  PyObject *result = values ? PyType_GenericAlloc((PyTypeObject *)call->state->result_class, 0) : NULL;
  PyObject *fields[] = {values, self->output_names, self->producers};
  for (size_t index = 0; result && index < TV_COUNT_OF(fields); index++) {
    PyObject *slot = PyTuple_GetItem(call->state->result_slots, (Py_ssize_t)index);
    if (!slot ||
        ((descrsetfunc)PyType_GetSlot(Py_TYPE(slot), Py_tp_descr_set))(slot, result, fields[index]) < 0) {
      Py_CLEAR(result);
    }
  }
  Py_XDECREF(values);
  return result;
}

static PyObject *run_plainly(tv_py_call *call, const tv_py_model *self, PyObject *feed) {
  const tv_graph *graph = tv_api_main_variant(call->model)->graph;
  int fed = feed_exactly(call, self, graph, feed);
  if (fed <= 0) {
    return fed == 0 ? Py_NewRef(Py_None) : NULL;
  }
  bool failed = tv_py_call_want(call, graph->outputs.count, Py_None) < 0 ||
                tv_py_call_compute(call, run_model, call) < 0;
  return failed ? NULL : make_result(call, self);
}

PyObject *tv_py_model_run(const tv_py_model *self, PyObject *feed) {
  tv_py_call call;
  PyObject *result = tv_py_call_begin(&call, self) < 0 ? NULL : run_plainly(&call, self, feed);
  tv_py_call_end(&call);
  return result;
}

static int aim_output(const tv_py_call *call, size_t output, PyObject *object) {
  PyArrayObject *array = (PyArrayObject *)object;
  if (!PyArray_Check(object) || !PyArray_ISBEHAVED(array)) {
    const char *const *names = call->options.output_names;
    return tv_py_check(
        call->state,
        tv_fail(TV_INPUT_ERROR, "output '%s' needs a writable, aligned array in the machine's byte order",
                names ? names[output] : tolva_model_output(call->model, output)->name));
  }
  tv_tensor *target = &call->outputs[output]->value;
  tv_dtype dtype = TV_UNDEFINED;
  if (tv_py_to_dtype(call->state, (PyObject *)PyArray_DESCR(array), &dtype) < 0 ||
      tv_py_view_array(call->state, object, dtype, target) < 0) {
    return -1;
  }
  for (int axis = 0; axis < target->rank; axis++) {
    target->strides[axis] = PyArray_STRIDE(array, axis) / (int64_t)tv_dtype_size(dtype);
  }
  return 0;
}

static int aim_outputs(const tv_py_call *call, PyObject *given) {
  for (size_t output = 0; given != Py_None && output < call->output_count; output++) {
    PyObject *array = PyTuple_GetItem(given, (Py_ssize_t)output);
    if (!array || (array != Py_None && aim_output(call, output, array) < 0)) {
      return -1;
    }
  }
  return 0;
}

PyObject *tv_py_model_run_with(const tv_py_model *self, PyObject *arguments) {
  PyObject *feed = NULL;
  PyObject *outputs = NULL;
  PyObject *given = NULL;
  PyObject *before = NULL;
  PyObject *after = NULL;
  double timeout = 0;
  PyObject *stop = NULL;
  if (!PyArg_ParseTuple(arguments, "O!OOOOdO", &PyDict_Type, &feed, &outputs, &given, &before, &after,
                        &timeout, &stop)) {
    return NULL;
  }
  tv_py_call call;
  PyObject *values = NULL;
  if (tv_py_call_begin(&call, self) == 0 && tv_py_call_feed_named(&call, feed) == 0 &&
      tv_py_call_want(&call, tolva_model_output_count(call.model), outputs) == 0 &&
      aim_outputs(&call, given) == 0) {
    tv_py_call_watch(&call, before, after, timeout, stop);
    values = tv_py_call_compute(&call, run_model, &call) < 0 ? NULL : tv_py_call_outputs(&call, given);
  }
  tv_py_call_end(&call);
  return values;
}

typedef struct profiling {
  tv_py_call *call;
  tolva_state *state;
  int runs;
  tv_profile profile;
  tolva_plan *steps;
} profiling;

static tv_status profile_model(void *context) {
  profiling *job = context;
  const tv_py_call *call = job->call;
  if (job->state) {
    return tv_api_state_profile(job->state, call->model, call->inputs, call->input_count, &call->options,
                                job->runs, &job->profile, &job->steps);
  }
  return tv_api_profile(call->model, call->inputs, call->input_count, &call->options, job->runs,
                        &job->profile, &job->steps);
}

PyObject *tv_py_profiled_step(tv_py_state *state, const tolva_step *step, const tv_tensor *result) {
  tv_shape shape = {.rank = TV_UNKNOWN_RANK};
  if (result->rank != TV_UNKNOWN_RANK) {
    tv_shape_set_known(&shape, result->rank, result->dims);
  }
  PyObject *described = tv_py_step(state, step);
  return described ? Py_BuildValue("NN", described, tv_py_shape(&shape)) : NULL;
}

static PyObject *profiled_step(tv_py_state *state, const void *source, size_t index) {
  const profiling *job = source;
  return tv_py_profiled_step(state, job->steps->steps[index], &job->profile.steps.items[index].result);
}

PyObject *tv_py_readings(const double *times, size_t count) {
  return PyBytes_FromStringAndSize((const char *)times, (Py_ssize_t)(count * sizeof(double)));
}

PyObject *tv_py_model_profile(const tv_py_model *self, PyObject *arguments) {
  PyObject *feed = NULL;
  int runs = 0;
  return PyArg_ParseTuple(arguments, "O!i", &PyDict_Type, &feed, &runs)
             ? tv_py_profile(self, NULL, feed, runs)
             : NULL;
}

PyObject *tv_py_profile(const tv_py_model *self, tolva_state *state, PyObject *feed, int runs) {
  tv_py_call call;
  profiling job = {.call = &call, .state = state, .runs = runs};
  bool failed = tv_py_call_begin(&call, self) < 0 || tv_py_call_feed_named(&call, feed) < 0 ||
                tv_py_call_compute(&call, profile_model, &job) < 0;
  const tv_profile *profile = &job.profile;
  PyObject *steps = failed ? NULL : tv_py_tuple_of(call.state, profiled_step, &job, job.steps->step_count);
  PyObject *result =
      steps ? Py_BuildValue("NNN", steps, tv_py_readings(profile->times.items, profile->times.count),
                            tv_py_readings(profile->device_times.items, profile->device_times.count))
            : NULL;
  tolva_plan_release(job.steps);
  tv_profile_free(&job.profile);
  tv_py_call_end(&call);
  return result;
}
