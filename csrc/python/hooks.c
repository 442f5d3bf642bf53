// Shows steps to Python: as Step objects, and to hooks with copies of their operands.
#include "python/numpy_api.h"
#include "python/runtime.h"
#include "python/values.h"

static PyObject *node_name(tv_py_state *Py_UNUSED(state), const void *step, size_t index) {
  return tv_py_text(((const tolva_step *)step)->nodes[index]);
}

PyObject *tv_py_step(tv_py_state *state, const tolva_step *step) {
  PyObject *dtype = tv_py_dtype(state, step->dtype);
  PyObject *nodes = dtype ? tv_py_tuple_of(state, node_name, step, step->node_count) : NULL;
  if (!nodes) {
    return NULL;
  }
  return PyObject_CallFunction(state->step_class, "nNNNNONNdd", (Py_ssize_t)step->index,
                               tv_py_text(step->name), tv_py_text(step->type), nodes,
                               tv_py_text(step->device), dtype, tv_py_text(step->kernel),
                               tv_py_text(step->reason), step->flops, step->bytes);
}

static void make_read_only(PyObject *value) {
  if (PyArray_Check(value)) {
    PyArray_CLEARFLAGS((PyArrayObject *)value, NPY_ARRAY_WRITEABLE);
  }
  for (Py_ssize_t index = 0; PyList_Check(value) && index < PyList_Size(value); index++) {
    make_read_only(PyList_GetItem(value, index));
  }
}

// Takes over the array.
static PyObject *show_operand(tv_py_state *state, tolva_array *array) {
  PyObject *value = tv_py_take_value(state, &array->value);
  tolva_array_release(array);
  if (value) {
    make_read_only(value);
  }
  return value;
}

static PyObject *step_input(tv_py_state *state, const void *step, size_t index) {
  tolva_array *array = NULL;
  return tv_py_check(state, tolva_step_input(step, index, &array)) < 0 ? NULL : show_operand(state, array);
}

static const char WEIGHTS_CAPSULE[] = "tolva.weights";

static void release_weights(PyObject *capsule) {
  tv_constant_release(PyCapsule_GetPointer(capsule, WEIGHTS_CAPSULE));
}

static PyObject *load_weights(PyObject *capsule, PyObject *Py_UNUSED(unused)) {
  tv_py_state *state = PyCapsule_GetContext(capsule);
  tolva_array *array = NULL;
  tv_status status = tv_api_copy_packed(PyCapsule_GetPointer(capsule, WEIGHTS_CAPSULE), &array);
  return tv_py_check(state, status) < 0 ? NULL : show_operand(state, array);
}

// In place of a packed weight, a function that gives it.
static PyObject *deferred_input(tv_py_state *state, const void *step, size_t index) {
  static PyMethodDef loader = {"load_weights", load_weights, METH_NOARGS, NULL};
  tv_constant *weights = tv_api_packed_input(step, index);
  if (!weights) {
    return step_input(state, step, index);
  }
  PyObject *capsule = PyCapsule_New(weights, WEIGHTS_CAPSULE, release_weights);
  if (!capsule) {
    return NULL;
  }
  tv_constant_retain(weights);
  PyObject *function = PyCapsule_SetContext(capsule, state) == 0 ? PyCFunction_New(&loader, capsule) : NULL;
  Py_DECREF(capsule);
  return function;
}

static PyObject *step_output(tv_py_state *state, const void *step, size_t index) {
  tolva_array *array = NULL;
  return tv_py_check(state, tolva_step_output(step, index, &array)) < 0 ? NULL : show_operand(state, array);
}

typedef struct sighting {
  tv_py_call *call;
  const tolva_step *step;
  bool goes_on;
} sighting;

static tv_status call_hook(sighting *seen, PyObject *hook) {
  const tv_py_call *call = seen->call;
  PyObject *copies = tv_py_tuple_of(call->state, step_output, seen->step, seen->step->output_count);
  PyObject *outputs = copies ? PySequence_List(copies) : NULL;
  PyObject *inputs_class = call->defers_weights ? call->state->lazy_inputs_class : (PyObject *)&PyList_Type;
  PyObject *inputs = outputs ? PyObject_CallFunctionObjArgs(inputs_class, call->step_inputs, NULL) : NULL;
  PyObject *verdict = inputs ? PyObject_CallFunctionObjArgs(hook, inputs, outputs, call->step, NULL) : NULL;
  tv_status status = verdict ? TV_OK : tv_py_catch();
  seen->goes_on =
      verdict && verdict != Py_False && !(PyArray_IsScalar(verdict, Bool) && PyObject_Not(verdict));
  Py_XDECREF(verdict);
  Py_XDECREF(inputs);
  Py_XDECREF(outputs);
  Py_XDECREF(copies);
  return status;
}

static tv_status call_before(void *context) {
  sighting *seen = context;
  tv_py_call *call = seen->call;
  Py_CLEAR(call->step);
  Py_CLEAR(call->step_inputs);
  call->step = tv_py_step(call->state, seen->step);
  call->step_inputs = call->step
                          ? tv_py_tuple_of(call->state, call->defers_weights ? deferred_input : step_input,
                                           seen->step, seen->step->input_count)
                          : NULL;
  if (!call->step_inputs) {
    return tv_py_catch();
  }
  return call->before ? call_hook(seen, call->before) : TV_OK;
}

static tv_status call_after(void *context) {
  sighting *seen = context;
  return call_hook(seen, seen->call->after);
}

static bool show_step(tv_work work, tv_py_call *call, const tolva_step *step) {
  sighting seen = {call, step, .goes_on = true};
  call->raised = call->raised ? call->raised : tv_py_call_back(work, &seen);
  return seen.goes_on && !call->raised;
}

bool tv_py_before_step(void *call, const tolva_step *step) {
  return show_step(call_before, call, step);
}

bool tv_py_after_step(void *call, const tolva_step *step) {
  return show_step(call_after, call, step);
}
