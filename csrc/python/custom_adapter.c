// Adapters. Python answers with (prototype, opset, attributes) to rename the node, or with a Graph over the
// inputs that are present, to expand it.
#include "formats/contrib/adapter.h"
#include "python/custom.h"
#include "runtime/custom.h"

typedef struct python_adapter {
  tv_adapter_target target;
  tv_py_callback adapt;
  tv_region region;
} python_adapter;

static PyObject *input_facts(tv_py_state *state, const tv_node *node) {
  // The file's table of dimensions is in use without the GIL, so Python gets one of its own.
  tv_dims *dims = NULL;
  PyObject *list = tv_py_check(state, tv_dims_create(&dims)) < 0 ? NULL : PyList_New(0);
  for (int index = 0; list && index < node->input_count; index++) {
    const tv_value *value = node->inputs[index].value;
    tv_fact fact = {.type = value ? value->fact.type : (tv_type){0}};
    tv_shape_import(dims, &fact.type.shape);
    tv_py_append(&list, value ? tv_py_fact_new(state, &fact.type, dims, NULL) : Py_NewRef(Py_None));
  }
  tv_dims_release(dims);
  return list;
}

static int rename_node(tv_py_state *state, tv_expansion *to, PyObject *answer) {
  PyObject *handle;
  PyObject *attributes;
  int opset;
  const tv_op *op = PyArg_ParseTuple(answer, "OiO!", &handle, &opset, &PyDict_Type, &attributes)
                        ? tv_py_as_op(handle)
                        : NULL;
  if (!op) {
    return -1;
  }
  tv_expand_rename(to, op, opset);
  to->node->attributes.count = 0;
  PyObject *name;
  PyObject *value;
  for (Py_ssize_t cursor = 0; PyDict_Next(attributes, &cursor, &name, &value);) {
    tv_attribute attribute;
    if (tv_py_read_attribute(state, to->node, name, value, &to->node->graph->region, &attribute) < 0 ||
        tv_py_check(state, tv_node_set_attribute(to->node, &attribute)) < 0) {
      tv_py_error_context(state, "node '%s' (%s)", to->node->name, op->name);
      return -1;
    }
  }
  return 0;
}

typedef struct inlining {
  tv_expansion *to;
  const tv_graph *graph;
  tv_value **inputs;
} inlining;

static tv_status inline_graph(void *context) {
  const inlining *job = context;
  tv_expand_graph(job->to, job->graph, job->inputs);
  return TV_OK;
}

static int expand_node(tv_py_state *state, tv_expansion *to, PyObject *answer) {
  const tv_graph *graph = tv_py_as_graph(state, answer);
  tv_value **inputs =
      graph ? TV_REGION_NEW(&to->node->graph->region, tv_value *, to->node->input_count) : NULL;
  if (!inputs) {
    return graph ? tv_py_check(state, tv_out_of_memory()) : -1;
  }
  size_t count = 0;
  for (int index = 0; index < to->node->input_count; index++) {
    if (tv_expand_input(to, index)) {
      inputs[count++] = tv_expand_input(to, index);
    }
  }
  if (count != graph->inputs.count) {
    return tv_py_check(state, tv_fail(TV_MODEL_ERROR, "an expansion cannot have inputs of its own"));
  }
  return tv_py_check(state, tv_on_large_stack(inline_graph, &(inlining){to, graph, inputs}));
}

static tv_status call_adapter(void *context) {
  tv_expansion *to = context;
  const tv_py_callback *callback = &((const python_adapter *)to->context)->adapt;
  tv_py_state *state = callback->state;
  PyObject *inputs = input_facts(state, to->node);
  PyObject *answer = inputs ? PyObject_CallFunction(callback->function, "NNN", tv_py_text(to->node->name),
                                                    inputs, tv_py_node_attributes(state, to->node))
                            : NULL;
  bool failed = !answer || (PyTuple_Check(answer) ? rename_node : expand_node)(state, to, answer) < 0;
  tv_status status = failed ? tv_py_catch() : TV_OK;
  Py_XDECREF(answer);
  return status;
}

static tv_status adapt(tv_expansion *to) {
  return tv_py_call_back(call_adapter, to);
}

static void release(void *context) {
  python_adapter *self = context;
  tv_py_release_object(self->adapt.function);
  tv_region_free(&self->region);
  tv_free(self);
}

static PyObject *register_adapter(PyObject *module, PyObject *arguments) {
  tv_py_state *state = PyModule_GetState(module);
  PyObject *origin;
  PyObject *target;
  PyObject *function;
  tv_adapter adapter = {.adapt = adapt};
  if (!PyArg_ParseTuple(arguments, "OiiOO", &origin, &adapter.origin.since, &adapter.origin.until, &target,
                        &function)) {
    return NULL;
  }
  python_adapter *self = adapter.context = tv_allocate(1, sizeof *self);
  if (!self) {
    return tv_py_no_memory();
  }
  self->adapt = (tv_py_callback){state, Py_NewRef(function)};
  if (tv_py_split_name(state, origin, &self->region, &adapter.origin.domain, &adapter.origin.name) < 0 ||
      (target != Py_None &&
       tv_py_split_name(state, target, &self->region, &self->target.domain, &self->target.name) < 0)) {
    release(self);
    return NULL;
  }
  return tv_py_check(state, tv_adapter_register(&adapter, release)) < 0 ? NULL : Py_NewRef(Py_None);
}

PyMethodDef tv_py_custom_adapter_functions[] = {
    {"register_adapter", register_adapter, METH_VARARGS,
     "register_adapter(origin, first_opset, last_opset, target, adapt, /)\n--\n\nA last opset of 0 is all "
     "later ones."},
    {0},
};
