// _core.Model: a loaded source graph and its weights, from which variants are compiled.
#include "graph/detach.h"
#include "python/runtime.h"
#include "python/shapes.h"
#include "python/source.h"
#include "tensor/encoding.h"

typedef struct py_model {
  PyObject ob_base;
  tv_py_state *state;
  tv_model *model;  // NULL once closed.
} py_model;

typedef struct creation {
  tv_graph *graph;
  tv_context *context;
  const tv_compile_options *options;
  tv_model **out_model;
} creation;

static tv_status create(void *context) {
  const creation *job = context;
  return tv_model_create(job->graph, job->context, job->options, job->out_model);
}

static PyObject *model_new(PyTypeObject *type, PyObject *arguments, PyObject *keywords) {
  static char *names[] = {"source", "context", "optimize", "winograd", "weights", NULL};
  tv_py_state *state = tv_py_state_of(type);
  PyObject *source = NULL;
  tv_py_context *context = NULL;
  int optimize = 0;
  int winograd = 0;
  const char *weights = NULL;
  tv_encoding narrow;
  tv_graph *graph = NULL;
  if (!PyArg_ParseTupleAndKeywords(arguments, keywords, "OO!pp|z", names, &source, state->context_type,
                                   &context, &optimize, &winograd, &weights) ||
      tv_py_check(state, tv_encoding_parse_option(weights, &narrow)) < 0 ||
      (tv_py_is_path(source) ? tv_py_load_path(state, source, false, context->context->pool, &graph)
                             : tv_py_load_source(state, source, &graph)) < 0) {
    return NULL;
  }
  tv_compile_options options = {.optimize = optimize, .narrow = narrow, .kernels = {.winograd = winograd}};
  py_model *self = (py_model *)PyType_GenericAlloc(type, 0);
  if (self) {
    self->state = state;
    tv_status status = tv_py_compute(create, &(creation){graph, context->context, &options, &self->model});
    if (tv_py_check(state, status) < 0) {
      Py_CLEAR(self);
    }
  }
  tv_graph_release(graph);
  return (PyObject *)self;
}

static PyObject *model_close(py_model *self, PyObject *Py_UNUSED(unused)) {
  tv_model *model = self->model;
  self->model = NULL;
  tv_model_release(model);
  Py_RETURN_NONE;
}

static void model_dealloc(PyObject *self) {
  tv_model_release(((py_model *)self)->model);
  tv_py_free_instance(self);
}

static PyObject *describe_inputs(tv_py_state *state, const tv_graph *graph) {
  PyObject *list = PyList_New((Py_ssize_t)graph->inputs.count);
  for (size_t index = 0; list && index < graph->inputs.count; index++) {
    const tv_value *input = graph->inputs.items[index];
    PyObject *pair = Py_BuildValue("NO", tv_py_tensor_info(state, input->name, &input->fact.type),
                                   input->constant ? Py_True : Py_False);
    if (!pair || PyList_SetItem(list, (Py_ssize_t)index, pair) < 0) {
      Py_CLEAR(list);
    }
  }
  return list;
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

static PyObject *model_describe(const py_model *self, PyObject *Py_UNUSED(unused)) {
  if (!self->model) {
    return tv_py_raise_closed(self->state);
  }
  tv_graph *graph = tv_graph_retain(self->model->source);
  PyObject *inputs = describe_inputs(self->state, graph);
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

static PyObject *model_to_onnx(const py_model *self, PyObject *Py_UNUSED(unused)) {
  if (!self->model) {
    return tv_py_raise_closed(self->state);
  }
  tv_graph *graph = tv_graph_retain(self->model->source);
  PyObject *bytes = tv_py_serialize(self->state, graph, false);
  tv_graph_release(graph);
  return bytes;
}

static PyObject *model_awaits_image(const py_model *self, PyObject *Py_UNUSED(unused)) {
  return self->model ? PyBool_FromLong(tv_weights_awaits_image(self->model->options.weights))
                     : tv_py_raise_closed(self->state);
}

typedef struct detaching {
  tv_model *model;
  size_t *out_bytes;
} detaching;

static tv_status detach(void *context) {
  const detaching *job = context;
  *job->out_bytes = tv_graph_detached_bytes(job->model->source);
  return tv_model_detach(job->model);
}

static PyObject *model_detach(const py_model *self, PyObject *Py_UNUSED(unused)) {
  if (!self->model) {
    return tv_py_raise_closed(self->state);
  }
  tv_model *model = tv_model_retain(self->model);
  size_t bytes = 0;
  tv_status status = tv_py_compute(detach, &(detaching){model, &bytes});
  tv_model_release(model);
  return status ? tv_py_raise(self->state, status) : PyLong_FromSize_t(bytes);
}

static PyObject *model_snapshot(const py_model *self, PyObject *Py_UNUSED(unused)) {
  return self->model ? tv_py_graph_capsule(self->model->source) : tv_py_raise_closed(self->state);
}

// A variant's specification while it is read from Python's objects.
typedef struct request {
  tv_py_state *state;
  tv_model *model;
  tv_region region;
  tv_dims *dims;
  tv_variant_spec spec;
} request;

static int read_choice(request *asked, const tv_value *input, PyObject *fed, PyObject *shapes,
                       tv_input_choice *out_choice) {
  PyObject *name = tv_py_text(input->name);
  int is_fed = name ? PySequence_Contains(fed, name) : -1;
  PyObject *shape = is_fed >= 0 ? PyDict_GetItemWithError(shapes, name) : NULL;
  Py_XDECREF(name);
  out_choice->fed = is_fed > 0;
  if (!shape) {
    return PyErr_Occurred() ? -1 : 0;
  }
  tv_shape *chosen = TV_REGION_NEW(&asked->region, tv_shape, 1);
  out_choice->shape = chosen;
  if (!chosen) {
    return tv_py_check(asked->state, tv_out_of_memory());
  }
  if (tv_py_to_shape(asked->state, shape, asked->dims, chosen) < 0) {
    tv_py_error_context(asked->state, "the shape of input '%s'", input->name);
    return -1;
  }
  return 0;
}

static int read_inputs(request *asked, PyObject *fed, PyObject *shapes) {
  const tv_graph *graph = asked->model->source;
  tv_input_choice *choices = TV_REGION_NEW(&asked->region, tv_input_choice, graph->inputs.count);
  asked->spec.inputs = choices;
  int result = tv_py_check(asked->state, choices ? tv_dims_create(&asked->dims) : tv_out_of_memory());
  for (size_t index = 0; choices && result == 0 && index < graph->inputs.count; index++) {
    result = read_choice(asked, graph->inputs.items[index], fed, shapes, &choices[index]);
  }
  return result;
}

static int read_outputs(request *asked, PyObject *tuple) {
  Py_ssize_t count = PyTuple_Size(tuple);
  if (count < 0) {
    return -1;
  }
  const char **names = TV_REGION_NEW(&asked->region, const char *, count);
  bool complete = names != NULL;
  for (Py_ssize_t index = 0; complete && index < count; index++) {
    PyObject *name = tv_py_encode_name(PyTuple_GetItem(tuple, index));
    if (!name) {
      return -1;
    }
    names[index] = tv_region_text(&asked->region, PyBytes_AsString(name), (size_t)PyBytes_Size(name));
    complete = names[index] != NULL;
    Py_DECREF(name);
  }
  asked->spec.outputs = names;
  asked->spec.output_count = (size_t)count;
  return tv_py_check(asked->state, complete ? TV_OK : tv_out_of_memory());
}

typedef struct answering {
  const request *asked;
  tv_variant **out_variant;
  tv_graph **out_graph;
} answering;

static tv_status make_variant(void *context) {
  const answering *job = context;
  return tv_variant_create(job->asked->model, &job->asked->spec, job->out_variant);
}

static tv_status make_graph(void *context) {
  const answering *job = context;
  return tv_variant_graph(job->asked->model->source, &job->asked->spec, job->out_graph);
}

static PyObject *compile(const request *asked) {
  tv_variant *variant = NULL;
  tv_status status = tv_py_compute(make_variant, &(answering){asked, .out_variant = &variant});
  return status ? tv_py_raise(asked->state, status) : tv_py_variant_create(asked->state, variant);
}

static PyObject *derive(const request *asked) {
  tv_graph *graph = NULL;
  tv_status status = tv_on_large_stack(make_graph, &(answering){asked, .out_graph = &graph});
  PyObject *capsule = status ? tv_py_raise(asked->state, status) : tv_py_graph_capsule(graph);
  tv_graph_release(graph);
  return capsule;
}

static PyObject *serve(const py_model *self, PyObject *arguments, PyObject *(*answer)(const request *asked)) {
  PyObject *outputs = NULL;
  PyObject *fed = NULL;
  PyObject *shapes = NULL;
  if (!PyArg_ParseTuple(arguments, "OOO!", &outputs, &fed, &PyDict_Type, &shapes)) {
    return NULL;
  }
  if (!self->model) {
    return tv_py_raise_closed(self->state);
  }
  request asked = {.state = self->state, .model = tv_model_retain(self->model)};
  bool failed =
      read_inputs(&asked, fed, shapes) < 0 || (outputs != Py_None && read_outputs(&asked, outputs) < 0);
  PyObject *variant = failed ? NULL : answer(&asked);
  tv_dims_release(asked.dims);
  tv_region_free(&asked.region);
  tv_model_release(asked.model);
  return variant;
}

static PyObject *model_compile(const py_model *self, PyObject *arguments) {
  return serve(self, arguments, compile);
}

static PyObject *model_derive(const py_model *self, PyObject *arguments) {
  return serve(self, arguments, derive);
}

static PyMethodDef model_methods[] = {
    {"describe", TV_PY_METHOD(model_describe), METH_NOARGS,
     "describe()\n--\n\nThe name, each input with whether it has a default, the metadata and the header."},
    {"compile", TV_PY_METHOD(model_compile), METH_VARARGS,
     "compile(outputs, fed, shapes, /)\n--\n\nA variant with these outputs, fed initializers and shapes."},
    {"derive", TV_PY_METHOD(model_derive), METH_VARARGS,
     "derive(outputs, fed, shapes, /)\n--\n\nThe capsule of the graph that such a variant would compile."},
    {"awaits_image", TV_PY_METHOD(model_awaits_image), METH_NOARGS,
     "awaits_image()\n--\n\nWhether its file has packed weights that only a plan for known shapes would "
     "take."},
    {"detach", TV_PY_METHOD(model_detach), METH_NOARGS,
     "detach()\n--\n\nLets go of the file. Gives the bytes of the weights that are kept as the file had "
     "them."},
    {"_snapshot", TV_PY_METHOD(model_snapshot), METH_NOARGS,
     "_snapshot()\n--\n\nThe source graph's capsule."},
    {"to_onnx", TV_PY_METHOD(model_to_onnx), METH_NOARGS, "to_onnx()\n--\n\nThe source graph, serialised."},
    {"close", TV_PY_METHOD(model_close), METH_NOARGS, "close()\n--\n\nLets go of the graph and the weights."},
    {0},
};

PyType_Spec tv_py_model_spec = {
    .name = "tolva._core.Model",
    .basicsize = sizeof(py_model),
    .flags = Py_TPFLAGS_DEFAULT,
    .slots = (PyType_Slot[]){{Py_tp_new, (void *)model_new},
                             {Py_tp_dealloc, (void *)model_dealloc},
                             {Py_tp_methods, model_methods},
                             {0}},
};
