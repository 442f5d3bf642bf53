// What the tools ask of a source without compiling it.
#include "python/options.h"
#include "python/runtime.h"
#include "python/shapes.h"
#include "python/source.h"
#include "runtime/likely_shapes.h"

typedef struct derivation {
  tv_graph *source;
  const tolva_model_options *options;
  tv_graph *derived;
} derivation;

static tv_status derive_graph(void *context) {
  derivation *job = context;
  return tv_api_derive_graph(job->source, job->options, &job->derived);
}

static PyObject *derive(PyObject *module, PyObject *arguments, PyObject *keywords) {
  tv_py_state *state = PyModule_GetState(module);
  PyObject *source = NULL;
  if (!PyArg_ParseTuple(arguments, "O", &source)) {
    return NULL;
  }
  tv_py_options options;
  derivation job = {.options = &options.model};
  const bool is_ready = tv_py_options_read(state, keywords, &options) == 0 &&
                        tv_py_load_source(state, source, &job.source) == 0;
  tv_status status =
      tv_py_options_end(&options, is_ready ? tv_py_without_gil(derive_graph, &job) : tv_py_catch());
  PyObject *capsule = status ? tv_py_raise(state, status) : tv_py_graph_capsule(job.derived);
  tv_graph_release(job.derived);
  tv_graph_release(job.source);
  return capsule;
}

static PyObject *snapshot(PyObject *module, PyObject *source) {
  tv_graph *graph = NULL;
  if (tv_py_load_source(PyModule_GetState(module), source, &graph) < 0) {
    return NULL;
  }
  PyObject *capsule = tv_py_graph_capsule(graph);
  tv_graph_release(graph);
  return capsule;
}

static PyObject *describe_input(tv_py_state *state, const void *graph, size_t index) {
  const tv_value *input = ((const tv_graph *)graph)->inputs.items[index];
  return Py_BuildValue("NO", tv_py_tensor_info(state, input->name, &input->fact.type),
                       input->constant ? Py_True : Py_False);
}

static PyObject *describe_properties(const tv_properties *properties) {
  PyObject *dict = PyDict_New();
  for (size_t index = 0; dict && index < properties->count; index++) {
    PyObject *key = tv_py_text(properties->items[index].key);
    PyObject *value = key ? tv_py_text(properties->items[index].value) : NULL;
    if (!value || PyDict_SetItem(dict, key, value) < 0) {
      Py_CLEAR(dict);
    }
    Py_XDECREF(key);
    Py_XDECREF(value);
  }
  return dict;
}

static PyObject *describe(PyObject *module, PyObject *source) {
  tv_py_state *state = PyModule_GetState(module);
  tv_graph *graph = NULL;
  if (tv_py_load_source(state, source, &graph) < 0) {
    return NULL;
  }
  PyObject *inputs = tv_py_tuple_of(state, describe_input, graph, graph->inputs.count);
  PyObject *metadata = inputs ? describe_properties(&graph->metadata) : NULL;
  PyObject *header = metadata ? describe_properties(&graph->header) : NULL;
  PyObject *description =
      header ? Py_BuildValue("NOOO", tv_py_text(graph->name), inputs, metadata, header) : NULL;
  Py_XDECREF(inputs);
  Py_XDECREF(metadata);
  Py_XDECREF(header);
  tv_graph_release(graph);
  return description;
}

static PyObject *guess_shape(PyObject *module, PyObject *object) {
  tv_py_state *state = PyModule_GetState(module);
  tv_dims *dims = NULL;
  tv_shape shape;
  PyObject *guess = NULL;
  if (tv_py_check(state, tv_dims_create(&dims)) == 0 && tv_py_to_shape(state, object, dims, &shape) == 0) {
    tv_shape_guess(&shape);
    guess = tv_py_shape(&shape);
  }
  tv_dims_release(dims);
  return guess;
}

PyMethodDef tv_py_derive_functions[] = {
    {"derive", TV_PY_METHOD(derive), METH_VARARGS | METH_KEYWORDS,
     "derive(source, /, **options)\n--\n\nA source that has the options' precision, outputs and shapes."},
    {"snapshot", snapshot, METH_O,
     "snapshot(source, /)\n--\n\nThe source as it is now, to be used many times. No weights are copied."},
    {"describe", describe, METH_O,
     "describe(source, /)\n--\n\n"
     "The name, each input with whether it has a default, the metadata and the header."},
    {"guess_shape", guess_shape, METH_O,
     "guess_shape(shape, /)\n--\n\nThe shape, with a likely value for each size that is not fixed."},
    {0},
};
