// _core.BuilderTensor: the base of tolva.Tensor. It keeps its node alive, and a value has one at a time.
#include "python/builder.h"

PyObject *tv_py_tensor(tv_builder_value *value) {
  if (!value) {
    return Py_NewRef(Py_None);
  }
  if (value->handle && Py_REFCNT(value->handle) > 0) {
    return Py_NewRef(value->handle);
  }
  PyObject *node = Py_NewRef(tv_py_handle(tv_builder_producer(value)));
  PyObject *type = PyObject_GetAttrString((PyObject *)Py_TYPE(node), "_tensor_class");
  PyObject *self = type ? PyType_GenericAlloc((PyTypeObject *)type, 0) : NULL;
  Py_XDECREF(type);
  if (!self) {
    Py_DECREF(node);
    return NULL;
  }
  ((tv_py_builder_tensor *)self)->value = value;
  if (value->handle && Py_REFCNT(value->handle) > 0) {  // Allocating let another thread make one.
    PyObject *other = Py_NewRef(value->handle);
    Py_DECREF(self);
    return other;
  }
  return value->handle = self;
}

PyObject *tv_py_tensors(const tv_builder_node *node, bool captures) {
  PyObject *list = PyList_New(0);
  for (int index = 0; list && index < (captures ? node->base.capture_count : node->base.input_count);
       index++) {
    tv_py_append(&list,
                 tv_py_tensor(tv_builder_input(node, captures ? node->base.input_count + index : index)));
  }
  return list;
}

static PyObject *node_handle(PyObject *self) {
  return tv_py_value(self) ? tv_py_handle(tv_builder_producer(tv_py_value(self))) : NULL;
}

static int tensor_traverse(PyObject *self, visitproc visit, void *arg) {
  Py_VISIT(Py_TYPE(self));
  Py_VISIT(node_handle(self));
  return 0;
}

static void tensor_free(PyObject *self) {
  PyObject_GC_UnTrack(self);
  tv_builder_value *value = tv_py_value(self);
  PyObject *node = node_handle(self);
  value->handle = value->handle == self ? NULL : value->handle;
  tv_py_free_instance(self);
  Py_DECREF(node);
}

static PyObject *tensor_fact(PyObject *self, PyObject *required) {
  tv_builder_value *value = tv_py_value(self);
  if (tv_py_end_call(self, required == Py_True ? tv_builder_require(value) : tv_builder_settle(value)) < 0) {
    return NULL;
  }
  return value->known ? tv_py_fact_new(tv_py_state_of(Py_TYPE(self)), &value->base.fact.type, value->dims,
                                       value->base.constant)
                      : Py_NewRef(Py_None);
}

static PyObject *tensor_rename(PyObject *self, PyObject *name) {
  PyObject *encoded = tv_py_encode_name(name);
  PyObject *result =
      encoded ? tv_py_end_edit(self, tv_builder_rename_value(tv_py_value(self), PyBytes_AsString(encoded)))
              : NULL;
  Py_XDECREF(encoded);
  return result;
}

static PyObject *tensor_node(PyObject *self, void *Py_UNUSED(closure)) {
  return Py_NewRef(node_handle(self));
}

static PyObject *tensor_label(PyObject *self, void *Py_UNUSED(closure)) {
  return tv_py_text(tv_py_value(self)->base.name);
}

static PyObject *tensor_index(PyObject *self, void *Py_UNUSED(closure)) {
  return PyLong_FromLong(tv_py_value(self)->base.output_index);
}

static PyObject *tensor_kept(PyObject *self, void *Py_UNUSED(closure)) {
  return PyBool_FromLong(tv_py_value(self)->kept);
}

static PyObject *tensor_use_count(PyObject *self, void *Py_UNUSED(closure)) {
  return PyLong_FromLong(tv_py_value(self)->base.use_count);
}

// _core.pyi says what each does.
static PyMethodDef tensor_methods[] = {
    {"__class_getitem__", Py_GenericAlias, METH_O | METH_CLASS, NULL},
    {"_fact", tensor_fact, METH_O, NULL},
    {"_rename", tensor_rename, METH_O, NULL},
    {0},
};

static PyGetSetDef tensor_fields[] = {
    {.name = "node", .get = tensor_node, .doc = "The node that makes it."},
    {.name = "_label", .get = tensor_label},
    {.name = "_index", .get = tensor_index},
    {.name = "_use_count", .get = tensor_use_count},
    {.name = "_kept", .get = tensor_kept},
    {0},
};

PyType_Spec tv_py_builder_tensor_spec = {
    .name = "tolva._core.BuilderTensor",
    .basicsize = sizeof(tv_py_builder_tensor),
    .flags =
        Py_TPFLAGS_DEFAULT | Py_TPFLAGS_BASETYPE | Py_TPFLAGS_HAVE_GC | Py_TPFLAGS_DISALLOW_INSTANTIATION,
    .slots = (PyType_Slot[]){{Py_tp_dealloc, (void *)tensor_free},
                             {Py_tp_traverse, (void *)tensor_traverse},
                             {Py_tp_methods, tensor_methods},
                             {Py_tp_getset, tensor_fields},
                             {0}},
};
