// Python as the builder's host: each node lives inside an object, and has that object's lifetime.
#include <stddef.h>

#include "python/builder.h"

PyObject *tv_py_handle(const tv_builder_node *node) {
  return (PyObject *)((char *)node - offsetof(tv_py_builder_node, node));
}

static bool retain(tv_builder_node *node) {
  bool alive = Py_REFCNT(tv_py_handle(node)) > 0;
  Py_XINCREF(alive ? tv_py_handle(node) : NULL);
  return alive;
}

static void release(tv_builder_node *node) {
  Py_DECREF(tv_py_handle(node));
}

static tv_status prepare(tv_builder_node *node) {
  PyObject *result = PyObject_CallMethod(tv_py_handle(node), "_retype_literals", NULL);
  Py_XDECREF(result);
  return result ? TV_OK : tv_py_catch();
}

static bool is_mistake(const tv_builder_node *node, tv_status status) {
  PyObject *exception = tv_status_payload(status, tv_py_release_object);
  if (tv_status_code(status) != TV_FOREIGN_ERROR) {
    return status != tv_out_of_memory();
  }
  return PyErr_GivenExceptionMatches(exception, tv_py_state_of(Py_TYPE(tv_py_handle(node)))->error_class) &&
         !PyErr_GivenExceptionMatches(exception, PyExc_MemoryError);
}

static tv_status blame(tv_builder_node *node, tv_status status) {
  PyObject *self = Py_NewRef(tv_py_handle(node));
  tv_py_raise(tv_py_state_of(Py_TYPE(self)), status);
  status = tv_py_catch();
  PyObject *exception = tv_status_payload(status, tv_py_release_object);
  Py_XDECREF(exception ? PyObject_CallMethod(self, "_note_site", "O", exception) : NULL);
  PyErr_Clear();  // The error is worth more than its note.
  tv_builder_drop(node);
  return status;
}

tv_builder_host tv_py_host = {
    .retain = retain, .release = release, .prepare = prepare, .is_mistake = is_mistake, .blame = blame};

int tv_py_end_call(PyObject *self, tv_status status) {
  tv_builder_release_dropped(&tv_py_host);
  return status ? tv_py_check(tv_py_state_of(Py_TYPE(self)), status) : 0;
}

PyObject *tv_py_end_edit(PyObject *self, tv_status status) {
  return tv_py_end_call(self, status) < 0 ? NULL : Py_NewRef(Py_None);
}

int tv_py_traverse_node(PyObject *self, visitproc visit, void *arg) {
  const tv_builder_node *node = tv_py_node(self);
  Py_VISIT(Py_TYPE(self));
  for (size_t edge = 0; edge < tv_node_edge_count(&node->base); edge++) {
    const tv_builder_node *earlier = (tv_builder_node *)tv_node_predecessor(&node->base, edge);
    Py_VISIT(earlier ? tv_py_handle(earlier) : NULL);
  }
  for (size_t index = 0; index < node->bodies.count; index++) {
    Py_VISIT(tv_py_handle(&node->bodies.items[index].graph->root));
  }
  return 0;
}

int tv_py_clear_node(PyObject *self) {
  tv_builder_clear(tv_py_node(self));
  tv_builder_release_dropped(&tv_py_host);
  return 0;
}

void tv_py_free_node(PyObject *self) {
  PyObject_GC_UnTrack(self);
  tv_builder_destroy(tv_py_node(self));
  tv_py_free_instance(self);
  tv_builder_release_dropped(&tv_py_host);
}

void **tv_py_unwrap_all(PyObject *items, PyTypeObject *type, size_t *out_count) {
  if (!PyTuple_Check(items)) {
    PyErr_SetString(PyExc_TypeError, "expected a tuple");
    return NULL;
  }
  *out_count = (size_t)PyTuple_Size(items);
  void **array = (void **)tv_allocate(*out_count, sizeof(void *));
  for (size_t index = 0; array && index < *out_count; index++) {
    PyObject *item = PyTuple_GetItem(items, (Py_ssize_t)index);
    if (!PyObject_TypeCheck(item, type)) {
      tv_free((void *)array);
      PyErr_Format(PyExc_TypeError, "expected a %R, not %s", type, tv_py_type_phrase(item).text);
      return NULL;
    }
    bool is_tensor = type == tv_py_state_of(type)->builder_tensor_type;
    array[index] = is_tensor ? (void *)tv_py_value(item) : tv_py_node(item);
  }
  return array ? array : (void **)tv_py_no_memory();
}

// Each edge is (node or graph, index, tensor or None). Only a node's input can be absent.
static int read_edge(const tv_py_state *state, PyObject *item, tv_builder_edge *out_edge) {
  PyObject *user;
  PyObject *tensor;
  if (!PyArg_ParseTuple(item, "OiO", &user, &out_edge->index, &tensor)) {
    return -1;
  }
  bool is_node = PyObject_TypeCheck(user, state->builder_node_type);
  if (!(is_node || PyObject_TypeCheck(user, state->builder_graph_type)) ||
      !(PyObject_TypeCheck(tensor, state->builder_tensor_type) || (is_node && tensor == Py_None))) {
    PyErr_SetString(PyExc_TypeError, "an edge leads from a node or a graph to a tensor");
    return -1;
  }
  out_edge->user = tv_py_node(user);
  out_edge->value = tensor != Py_None ? tv_py_value(tensor) : NULL;
  return 0;
}

static PyObject *connect_edges(PyObject *module, PyObject *arguments) {
  tv_py_state *state = PyModule_GetState(module);
  size_t count = (size_t)PyTuple_Size(arguments);
  tv_builder_edge *edges = tv_allocate(count, sizeof *edges);
  int result = tv_py_check(state, edges ? TV_OK : tv_out_of_memory());
  for (size_t index = 0; result == 0 && index < count; index++) {
    result = read_edge(state, PyTuple_GetItem(arguments, (Py_ssize_t)index), &edges[index]);
  }
  if (result == 0 && count > 0) {
    result = tv_py_end_call(tv_py_handle(edges[0].user), tv_builder_connect(edges, count));
  }
  tv_free(edges);
  return result < 0 ? NULL : Py_NewRef(Py_None);
}

static PyObject *builder_steps(PyObject *Py_UNUSED(module), PyObject *Py_UNUSED(unused)) {
  return PyLong_FromLongLong(tv_py_host.steps);
}

PyMethodDef tv_py_builder_functions[] = {
    {"connect", connect_edges, METH_VARARGS,
     "connect(*edges)\n--\n\nSets nodes' inputs and graphs' outputs, as one edit. Each is (user, index, "
     "tensor)."},
    {"builder_steps", builder_steps, METH_NOARGS,
     "builder_steps()\n--\n\nFor tests: a count that grows with each node and edge that the builder visits."},
    {0},
};
