// _core.Profiler: the times of the steps of a generation.
#include "python/generation.h"

static PyObject *profiler_new(PyTypeObject *type, PyObject *arguments, PyObject *keywords) {
  static char *names[] = {NULL};
  tv_py_profiler *self = PyArg_ParseTupleAndKeywords(arguments, keywords, ":Profiler", names)
                             ? (tv_py_profiler *)PyType_GenericAlloc(type, 0)
                             : NULL;
  if (self) {
    self->state = tv_py_state_of(type);
  }
  return (PyObject *)self;
}

static void profiler_dealloc(tv_py_profiler *self) {
  tv_profiler_free(&self->profiler);
  tv_py_free_instance((PyObject *)self);
}

static PyObject *timed_step(tv_py_state *state, const void *steps, size_t index) {
  const tv_timed_step *timed = (const tv_timed_step *)steps + index;
  return tv_py_profiled_step(state, timed->step, &timed->result);
}

static PyObject *series_at(tv_py_state *state, const void *profiler, size_t index) {
  const tv_series *series = &((const tv_profiler *)profiler)->series.items[index];
  PyObject *steps = tv_py_tuple_of(state, timed_step, series->steps.items, series->steps.count);
  return steps ? Py_BuildValue("NNNN", PyBool_FromLong(series->reads_prompt), steps,
                               tv_py_readings(series->times.items, series->times.count),
                               tv_py_readings(series->device_times.items, series->device_times.count))
               : NULL;
}

// Making steps runs Python's code, during which no call may add to the series.
static PyObject *profiler_readings(tv_py_profiler *self, PyObject *Py_UNUSED(unused)) {
  tv_py_call call;
  tv_py_call_init(&call, self->state);
  PyObject *result = NULL;
  if (tv_py_lay_claim(&call, &self->claim, "profiler") == 0) {
    result = tv_py_tuple_of(self->state, series_at, &self->profiler, self->profiler.series.count);
    self->claim.call = NULL;
  }
  tv_py_call_end(&call);
  return result;
}

static PyMethodDef profiler_methods[] = {
    {"readings", TV_PY_METHOD(profiler_readings), METH_NOARGS,
     "readings()\n--\n\n"
     "For each series of steps that ran: whether it read a prompt, and the arguments of a tolva.Profile."},
    {0},
};

PyType_Spec tv_py_profiler_spec = {
    .name = "tolva._core.Profiler",
    .basicsize = sizeof(tv_py_profiler),
    .flags = Py_TPFLAGS_DEFAULT,
    .slots = (PyType_Slot[]){{Py_tp_new, (void *)profiler_new},
                             {Py_tp_dealloc, (void *)profiler_dealloc},
                             {Py_tp_methods, profiler_methods},
                             {0}},
};
