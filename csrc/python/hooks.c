// Shows steps to Python: as Step objects, and to hooks with copies of their operands.
#include "python/numpy_api.h"
#include "python/runtime.h"
#include "python/values.h"

#include <string.h>

static PyObject *source_names(const tv_node *node) {
  Py_ssize_t count = 0;
  for (const tv_source *source = node->sources; source; source = source->next) {
    count++;
  }
  PyObject *names = PyTuple_New(count);
  Py_ssize_t index = 0;
  for (const tv_source *source = node->sources; names && source; source = source->next) {
    PyObject *name = tv_py_text(source->name);
    if (!name || PyTuple_SetItem(names, index++, name) < 0) {
      Py_CLEAR(names);
    }
  }
  return names;
}

PyObject *tv_py_step(tv_py_state *state, const tv_step_info *step) {
  PyObject *dtype = tv_py_dtype(state, step->dtype);
  PyObject *nodes = dtype ? source_names(step->node) : NULL;
  if (!nodes) {
    return NULL;
  }
  return PyObject_CallFunction(state->step_class, "iNNNNONNdd", step->index, tv_py_text(step->node->name),
                               tv_py_text(step->node->op->name), nodes, tv_py_text(step->device), dtype,
                               tv_py_text(step->kernel), tv_py_text(step->reason), step->flops, step->bytes);
}

static void make_read_only(PyObject *value) {
  if (PyArray_Check(value)) {
    PyArray_CLEARFLAGS((PyArrayObject *)value, NPY_ARRAY_WRITEABLE);
  }
  for (Py_ssize_t index = 0; PyList_Check(value) && index < PyList_Size(value); index++) {
    make_read_only(PyList_GetItem(value, index));
  }
}

// `constant` provides the contents of a weight that only its kernel has in memory, packed.
static PyObject *copy_operand(tv_py_state *state, const tv_tensor *tensor, const tv_constant *constant) {
  if (!tensor || tensor->rank == TV_UNKNOWN_RANK) {
    return Py_NewRef(Py_None);
  }
  PyObject *copy =
      constant && !tensor->data ? tv_py_copy_constant(state, constant) : tv_py_copy_value(state, tensor);
  if (copy) {
    make_read_only(copy);
  }
  return copy;
}

// None keeps the place of an absent operand, but not in the engine's own operators: no user knows their
// places.
static PyObject *copy_operands(tv_py_state *state, const tv_node *node, const tv_tensor *const *tensors,
                               bool are_inputs) {
  const bool keeps_places = strcmp(tv_op_domain(node->op), TV_DOMAIN) != 0;
  const int count = are_inputs ? node->input_count : node->output_count;
  PyObject *list = PyList_New(0);
  for (int index = 0; list && index < count; index++) {
    const tv_value *value = are_inputs ? node->inputs[index].value : node->outputs[index];
    if (!value && !keeps_places) {
      continue;
    }
    PyObject *copy = copy_operand(state, tensors[index], are_inputs ? tv_value_constant(value) : NULL);
    if (!copy || PyList_Append(list, copy) < 0) {
      Py_CLEAR(list);
    }
    Py_XDECREF(copy);
  }
  return list;
}

static tv_status call_hook(const tv_py_call *call, PyObject *hook, const char *moment, const tv_node *node,
                           const tv_tensor *const *outputs) {
  PyObject *inputs = PySequence_List(call->step_inputs);
  PyObject *results = inputs ? copy_operands(call->state, node, outputs, false) : NULL;
  PyObject *verdict = results ? PyObject_CallFunctionObjArgs(hook, inputs, results, call->step, NULL) : NULL;
  tv_status status = verdict ? TV_OK : tv_py_catch();
  if (verdict == Py_False || (verdict && PyArray_IsScalar(verdict, Bool) && PyObject_Not(verdict))) {
    status =
        tv_fail(TV_STOPPED, "a hook stopped the run %s step '%s' (%s)", moment, node->name, node->op->name);
  }
  Py_XDECREF(verdict);
  Py_XDECREF(results);
  Py_XDECREF(inputs);
  return status;
}

typedef struct sighting {
  tv_py_call *call;
  const tv_step_info *step;
  const tv_tensor *const *inputs;
  const tv_tensor *const *outputs;
} sighting;

// A step may overwrite its inputs, so they are copied here for both hooks.
static tv_status call_before(void *context) {
  const sighting *seen = context;
  tv_py_call *call = seen->call;
  const tv_node *node = seen->step->node;
  Py_CLEAR(call->step);
  Py_CLEAR(call->step_inputs);
  call->step = tv_py_step(call->state, seen->step);
  call->step_inputs = call->step ? copy_operands(call->state, node, seen->inputs, true) : NULL;
  if (!call->step_inputs) {
    return tv_py_catch();
  }
  return call->before ? call_hook(call, call->before, "before", node, seen->outputs) : TV_OK;
}

static tv_status call_after(void *context) {
  const sighting *seen = context;
  return call_hook(seen->call, seen->call->after, "after", seen->step->node, seen->outputs);
}

static tv_status before_step(void *call, const tv_step_info *step, const tv_tensor *const *inputs,
                             const tv_tensor *const *outputs) {
  return tv_py_call_back(call_before, &(sighting){call, step, inputs, outputs});
}

static tv_status after_step(void *call, const tv_step_info *step, const tv_tensor *const *inputs,
                            const tv_tensor *const *outputs) {
  return tv_py_call_back(call_after, &(sighting){call, step, inputs, outputs});
}

void tv_py_call_observe(tv_py_call *call) {
  call->observer =
      (tv_observer){.before = before_step, .after = call->after ? after_step : NULL, .context = call};
  call->session.run.observer = &call->observer;
}
