#include "python/source.h"

#include "formats/load.h"
#include "formats/onnx/save.h"

typedef struct loading {
  const char *path;  // Or NULL, for the bytes.
  bool mapped;
  tv_blob *bytes;
  tv_graph **out_graph;
} loading;

static tv_status load(void *context) {
  const loading *job = context;
  return job->path ? tv_load_file(job->path, job->mapped, NULL, job->out_graph)
                   : tv_load_bytes(job->bytes, NULL, job->out_graph);
}

int tv_py_load_path(tv_py_state *state, PyObject *path, bool mapped, tv_graph **out_graph) {
  PyObject *encoded = NULL;
  if (!PyUnicode_FSConverter(path, (void *)&encoded)) {
    return -1;
  }
  tv_status status = tv_py_compute(
      load, &(loading){.path = PyBytes_AsString(encoded), .mapped = mapped, .out_graph = out_graph});
  Py_DECREF(encoded);
  return tv_py_check(state, status);
}

bool tv_py_is_path(PyObject *source) {
  return PyUnicode_Check(source) || PyObject_HasAttrString(source, "__fspath__");
}

// The graph goes on referring to the bytes, so a buffer that could change is copied.
static int load_buffer(tv_py_state *state, PyObject *buffer, tv_graph **out_graph) {
  PyObject *bytes = PyBytes_FromObject(buffer);
  tv_blob *blob;
  if (!bytes || tv_py_check(state, tv_blob_wrap(PyBytes_AsString(bytes), (size_t)PyBytes_Size(bytes),
                                                tv_py_release_object, bytes, &blob)) < 0) {
    return -1;
  }
  tv_status status = tv_py_compute(load, &(loading){.bytes = blob, .out_graph = out_graph});
  tv_blob_release(blob);
  return tv_py_check(state, status);
}

static int load_capsule(tv_py_state *Py_UNUSED(state), PyObject *capsule, tv_graph **out_graph) {
  tv_graph *graph = PyCapsule_GetPointer(capsule, TV_PY_GRAPH_CAPSULE);
  *out_graph = graph ? tv_graph_retain(graph) : NULL;
  return graph ? 0 : -1;
}

// Sources that are known by a method, and how to load what it returns.
static const struct {
  const char *method;
  int (*load)(tv_py_state *state, PyObject *content, tv_graph **out_graph);
} protocols[] = {
    {"_snapshot", load_capsule},
    {"SerializeToString", load_buffer},
    {"read", load_buffer},
};

int tv_py_load_source(tv_py_state *state, PyObject *source, tv_graph **out_graph) {
  if (tv_py_is_path(source)) {
    return tv_py_load_path(state, source, false, out_graph);
  }
  if (PyObject_CheckBuffer(source)) {
    return load_buffer(state, source, out_graph);
  }
  if (PyCapsule_IsValid(source, TV_PY_GRAPH_CAPSULE)) {
    return load_capsule(state, source, out_graph);
  }
  for (size_t i = 0; i < TV_COUNT_OF(protocols); i++) {
    if (PyObject_HasAttrString(source, protocols[i].method)) {
      PyObject *content = PyObject_CallMethod(source, protocols[i].method, NULL);
      int result = content ? protocols[i].load(state, content, out_graph) : -1;
      Py_XDECREF(content);
      return result;
    }
  }
  PyErr_Format(PyExc_TypeError, "a model's source is a path, bytes, an onnx.ModelProto or a Graph, not %s",
               tv_py_type_phrase(source).text);
  return -1;
}

static void release_graph(PyObject *capsule) {
  tv_graph_release(PyCapsule_GetPointer(capsule, TV_PY_GRAPH_CAPSULE));
}

PyObject *tv_py_graph_capsule(tv_graph *graph) {
  PyObject *capsule = PyCapsule_New(tv_graph_retain(graph), TV_PY_GRAPH_CAPSULE, release_graph);
  if (!capsule) {
    tv_graph_release(graph);
  }
  return capsule;
}

typedef struct serializing {
  const tv_graph *graph;
  bool as_container;
  tv_blob **out_bytes;
} serializing;

static tv_status serialize(void *context) {
  const serializing *job = context;
  return tv_save_bytes(job->graph, job->as_container, job->out_bytes);
}

PyObject *tv_py_serialize(tv_py_state *state, const tv_graph *graph, bool as_container) {
  tv_blob *bytes = NULL;
  tv_status status = tv_py_compute(serialize, &(serializing){graph, as_container, &bytes});
  if (status) {
    return tv_py_raise(state, status);
  }
  PyObject *result = PyBytes_FromStringAndSize(bytes->data, (Py_ssize_t)bytes->size);
  tv_blob_release(bytes);
  return result;
}
