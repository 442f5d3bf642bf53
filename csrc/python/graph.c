// _core.Graph: reading and writing a finished graph.
#include "formats/container/container.h"
#include "formats/io/atomic_file.h"
#include "formats/onnx/save.h"
#include "graph/detach.h"
#include "python/builder.h"
#include "python/shapes.h"
#include "python/source.h"

PyObject *tv_py_graph_new(tv_py_state *state, tv_graph *graph) {
  tv_py_graph *self = (tv_py_graph *)PyType_GenericAlloc(state->graph_type, 0);
  if (self) {
    self->graph = tv_graph_retain(graph);
  }
  return (PyObject *)self;
}

static tv_graph *graph_of(PyObject *self) {
  return ((tv_py_graph *)self)->graph;
}

tv_graph *tv_py_as_graph(tv_py_state *state, PyObject *object) {
  if (!PyObject_TypeCheck(object, state->graph_type)) {
    PyErr_Format(PyExc_TypeError, "expected a Graph, not %s", tv_py_type_phrase(object).text);
    return NULL;
  }
  return graph_of(object);
}

static void graph_free(PyObject *self) {
  tv_graph_release(graph_of(self));
  tv_py_free_instance(self);
}

static PyObject *graph_capsule(PyObject *self, PyObject *Py_UNUSED(unused)) {
  return tv_py_graph_capsule(graph_of(self));
}

static PyObject *graph_to_onnx(PyObject *self, PyObject *Py_UNUSED(unused)) {
  return tv_py_serialize(tv_py_state_of(Py_TYPE(self)), graph_of(self), false);
}

static PyObject *graph_to_container(PyObject *self, PyObject *Py_UNUSED(unused)) {
  return tv_py_serialize(tv_py_state_of(Py_TYPE(self)), graph_of(self), true);
}

typedef struct saving {
  const tv_graph *graph;
  const char *path;
  bool as_container;
  size_t max_bytes;
} saving;

static tv_status save(void *context) {
  const saving *job = context;
  return job->as_container ? tv_container_save(job->graph, job->path, NULL)
                           : tv_save_file(job->graph, job->path, job->max_bytes);
}

static PyObject *graph_save(PyObject *self, PyObject *arguments) {
  PyObject *encoded = NULL;
  int as_container;
  Py_ssize_t max_bytes = TV_MAX_PROTOBUF_BYTES;
  if (!PyArg_ParseTuple(arguments, "O&p|n", PyUnicode_FSConverter, &encoded, &as_container, &max_bytes)) {
    return NULL;
  }
  tv_status status = tv_py_compute(
      save, &(saving){graph_of(self), PyBytes_AsString(encoded), as_container, (size_t)max_bytes});
  Py_DECREF(encoded);
  return status ? tv_py_raise(tv_py_state_of(Py_TYPE(self)), status) : Py_NewRef(Py_None);
}

static void append_infos(tv_py_state *state, PyObject **list, tv_value *const *values, size_t count) {
  for (size_t index = 0; *list && index < count; index++) {
    if (values[index]) {
      tv_py_append(list, tv_py_tensor_info(state, values[index]->name, &values[index]->fact.type));
    }
  }
}

static PyObject *graph_infos(PyObject *self, PyObject *Py_UNUSED(unused)) {
  tv_py_state *state = tv_py_state_of(Py_TYPE(self));
  const tv_graph *graph = graph_of(self);
  PyObject *list = PyList_New(0);
  append_infos(state, &list, graph->inputs.items, graph->inputs.count);
  append_infos(state, &list, graph->initializers.items, graph->initializers.count);
  TV_FOR_EACH_NODE (node, graph) {
    append_infos(state, &list, node->outputs, (size_t)node->output_count);
  }
  for (size_t index = 0; list && index < graph->outputs.count; index++) {
    const tv_graph_output *output = &graph->outputs.items[index];
    tv_py_append(&list, tv_py_tensor_info(state, output->name, &output->value->fact.type));
  }
  return list;
}

static PyMethodDef graph_methods[] = {
    {"_snapshot", graph_capsule, METH_NOARGS, "_snapshot($self, /)\n--\n\nThe graph, as a model's source."},
    {"to_onnx", graph_to_onnx, METH_NOARGS, "to_onnx($self, /)\n--\n\nThe graph as a serialised ONNX model."},
    {"to_container", graph_to_container, METH_NOARGS,
     "to_container($self, /)\n--\n\nThe bytes of a .tolva file."},
    {"save", graph_save, METH_VARARGS,
     "save($self, path, as_container, max_bytes=2147483647, /)\n--\n\n"
     "Writes .onnx or .tolva. Past `max_bytes`, the weights of an .onnx go into a second file."},
    {"infos", graph_infos, METH_NOARGS,
     "infos($self, /)\n--\n\nA TensorInfo for each value, then each output."},
    {0},
};

PyType_Spec tv_py_graph_spec = {
    .name = "tolva._core.Graph",
    .basicsize = sizeof(tv_py_graph),
    .flags = Py_TPFLAGS_DEFAULT | Py_TPFLAGS_DISALLOW_INSTANTIATION,
    .slots = (PyType_Slot[]){{Py_tp_dealloc, (void *)graph_free},
                             {Py_tp_methods, graph_methods},
                             {Py_tp_doc, "A sorted, verified graph that never changes."},
                             {0}},
};

static tv_status detach(void *graph) {
  return tv_graph_detach(graph);
}

static PyObject *load_graph(PyObject *module, PyObject *arguments) {
  tv_py_state *state = PyModule_GetState(module);
  PyObject *source = NULL;
  int mapped = 0;
  tv_graph *graph = NULL;
  if (!PyArg_ParseTuple(arguments, "O|p", &source, &mapped) ||
      (mapped ? tv_py_load_path(state, source, true, &graph) : tv_py_load_source(state, source, &graph)) <
          0) {
    return NULL;
  }
  tv_status status = tv_py_compute(detach, graph);
  PyObject *result = status ? tv_py_raise(state, status) : tv_py_graph_new(state, graph);
  tv_graph_release(graph);
  return result;
}

typedef struct writing {
  const char *path;
  const Py_buffer *content;
} writing;

static tv_status write_content(void *context) {
  const writing *job = context;
  return tv_write_file(job->path, job->content->buf, (size_t)job->content->len);
}

static PyObject *write_file(PyObject *module, PyObject *arguments) {
  PyObject *path = NULL;
  Py_buffer content;
  if (!PyArg_ParseTuple(arguments, "O&y*", PyUnicode_FSConverter, &path, &content)) {
    return NULL;
  }
  tv_status status = tv_py_compute(write_content, &(writing){PyBytes_AsString(path), &content});
  PyBuffer_Release(&content);
  Py_DECREF(path);
  return status ? tv_py_raise(PyModule_GetState(module), status) : Py_NewRef(Py_None);
}

PyMethodDef tv_py_graph_functions[] = {
    {"load_graph", load_graph, METH_VARARGS,
     "load_graph(source, mapped=False, /)\n--\n\nReads any source that a Model takes, whole; or maps a "
     "path."},
    {"write_file", write_file, METH_VARARGS,
     "write_file(path, content, /)\n--\n\nReplaces a file in one step, and through any links."},
    {0},
};
