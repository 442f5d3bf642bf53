// _core.BuilderNode: the base of tolva.Node. A subclass names its operator in `_op`, as (handle, opset).
#include "python/builder.h"
// It needs Python.h first.
#include <structmember.h>

static PyObject *node_new(PyTypeObject *type, PyObject *Py_UNUSED(arguments), PyObject *Py_UNUSED(keywords)) {
  PyObject *pair = PyObject_GetAttrString((PyObject *)type, "_op");
  PyObject *handle;
  int opset;
  const tv_op *op = pair && PyArg_ParseTuple(pair, "Oi", &handle, &opset) ? tv_py_as_op(handle) : NULL;
  Py_XDECREF(pair);
  PyObject *self = op ? PyType_GenericAlloc(type, 0) : NULL;
  if (self && tv_py_end_call(self, tv_builder_init_node(tv_py_node(self), &tv_py_host, op, opset)) < 0) {
    Py_CLEAR(self);
  }
  return self;
}

static tv_py_state *state_of(PyObject *self) {
  return tv_py_state_of(Py_TYPE(self));
}

// Names.

PyObject *tv_py_node_label(PyObject *self, void *Py_UNUSED(closure)) {
  return tv_py_text(tv_py_node(self)->base.name);
}

PyObject *tv_py_node_rename(PyObject *self, PyObject *name) {
  PyObject *encoded = tv_py_encode_name(name);
  if (!encoded) {
    return NULL;
  }
  tv_status status = tv_builder_rename(tv_py_node(self), PyBytes_AsString(encoded), TV_NAME_GIVEN);
  Py_DECREF(encoded);
  return tv_py_end_edit(self, status);
}

static PyObject *node_keep_name(PyObject *self, PyObject *Py_UNUSED(unused)) {
  tv_builder_node *node = tv_py_node(self);
  bool is_kept = node->naming != TV_NAME_PROVISIONAL;
  return tv_py_end_edit(self, is_kept ? TV_OK : tv_builder_rename(node, node->base.name, TV_NAME_AUTOMATIC));
}

// Edges.

static PyObject *node_inputs(PyObject *self, void *Py_UNUSED(closure)) {
  return tv_py_tensors(tv_py_node(self), false);
}

PyObject *tv_py_node_captures(PyObject *self, void *Py_UNUSED(closure)) {
  return tv_py_tensors(tv_py_node(self), true);
}

static PyObject *node_outputs(PyObject *self, void *Py_UNUSED(closure)) {
  PyObject *list = PyList_New(0);
  for (int index = 0; list && index < tv_py_node(self)->base.output_count; index++) {
    tv_py_append(&list, tv_py_tensor(tv_builder_output(tv_py_node(self), index)));
  }
  return list;
}

static PyObject *node_main_output(PyObject *self, void *Py_UNUSED(closure)) {
  const tv_builder_node *node = tv_py_node(self);
  return tv_py_tensor(tv_builder_stands_for_first(node) ? tv_builder_output(node, 0) : NULL);
}

static PyObject *node_controls(PyObject *self, void *Py_UNUSED(closure)) {
  const tv_node *node = &tv_py_node(self)->base;
  PyObject *list = PyList_New(0);
  for (size_t index = 0; list && index < node->control_inputs.count; index++) {
    tv_py_append(&list, Py_NewRef(tv_py_handle((tv_builder_node *)node->control_inputs.items[index])));
  }
  return list;
}

static PyObject *node_set_controls(PyObject *self, PyObject *arguments) {
  size_t count = 0;
  void **earlier = tv_py_unwrap_all(arguments, state_of(self)->builder_node_type, &count);
  if (!earlier) {
    return NULL;
  }
  tv_status status = tv_builder_set_controls(tv_py_node(self), (tv_builder_node **)earlier, count);
  tv_free((void *)earlier);
  return tv_py_end_edit(self, status);
}

static PyObject *node_resize(PyObject *self, PyObject *arguments) {
  int outputs;
  int count;
  if (!PyArg_ParseTuple(arguments, "pi", &outputs, &count)) {
    return NULL;
  }
  return tv_py_end_edit(
      self, (outputs ? tv_builder_resize_outputs : tv_builder_resize_inputs)(tv_py_node(self), count));
}

// Attributes.

static PyObject *node_attribute_names(PyObject *self, void *Py_UNUSED(closure)) {
  const tv_node *node = &tv_py_node(self)->base;
  PyObject *list = PyList_New(0);
  for (size_t index = 0; list && index < node->attributes.count; index++) {
    tv_py_append(&list, tv_py_text(node->attributes.items[index].name));
  }
  return list;
}

static PyObject *node_bodies(PyObject *self, void *Py_UNUSED(closure)) {
  const tv_builder_node *node = tv_py_node(self);
  PyObject *list = PyList_New(0);
  for (size_t index = 0; list && index < node->bodies.count; index++) {
    tv_py_append(&list, Py_NewRef(tv_py_handle(&node->bodies.items[index].graph->root)));
  }
  return list;
}

static PyObject *node_attribute(PyObject *self, PyObject *arguments) {
  const tv_builder_node *node = tv_py_node(self);
  const char *name;
  if (!PyArg_ParseTuple(arguments, "s", &name)) {
    return NULL;
  }
  const tv_attribute *attribute = tv_node_attribute(&node->base, name);
  if (!attribute || attribute->type == TV_ATTRIBUTE_GRAPH) {
    const tv_builder_graph *body = tv_builder_find_body(node, name);
    return Py_NewRef(body ? tv_py_handle(&body->root) : Py_None);
  }
  tv_graph *owner = tv_graph_retain(node->base.graph);  // Making a list may let another thread in.
  PyObject *value = tv_py_attribute(state_of(self), attribute, owner ? owner->dims : NULL);
  tv_graph_release(owner);
  return value;
}

static PyObject *node_set_attribute(PyObject *self, PyObject *arguments) {
  tv_py_state *state = state_of(self);
  tv_builder_node *node = tv_py_node(self);
  PyObject *name;
  PyObject *value;
  if (!PyArg_ParseTuple(arguments, "OO", &name, &value)) {
    return NULL;
  }
  tv_region region = {0};
  tv_attribute attribute = {.name = tv_py_name_in(&region, name), .type = TV_ATTRIBUTE_GRAPH};
  bool is_body = PyObject_TypeCheck(value, state->builder_graph_type);
  int result = attribute.name ? 0 : -1;
  if (result == 0 && is_body) {
    result = tv_py_check(state, tv_op_check_attribute(node->base.op, node->base.opset, &attribute));
  } else if (result == 0 && value != Py_None) {
    result = tv_py_read_attribute(state, &node->base, name, value, &region, &attribute);
  }
  if (result == 0) {
    result = tv_py_end_call(
        self, tv_builder_set_attribute(node, attribute.name, value != Py_None ? &attribute : NULL,
                                       is_body ? tv_py_builder_graph_of(value) : NULL));
  }
  tv_region_free(&region);
  return result < 0 ? NULL : Py_NewRef(Py_None);
}

// Declarations and constants.

static PyObject *node_declared(PyObject *self, PyObject *arguments) {
  int is_output;
  int index;
  if (!PyArg_ParseTuple(arguments, "pi", &is_output, &index)) {
    return NULL;
  }
  const tv_builder_type *type = tv_builder_declared(tv_py_node(self), is_output, index);
  return type ? tv_py_fact_new(state_of(self), &type->type, type->dims, NULL) : Py_NewRef(Py_None);
}

static PyObject *node_declare(PyObject *self, PyObject *arguments) {
  int is_output;
  int index;
  const tv_py_fact *fact;
  if (!PyArg_ParseTuple(arguments, "piO!", &is_output, &index, state_of(self)->fact_type, &fact)) {
    return NULL;
  }
  tv_builder_declaration declaration = {is_output, index, {fact->type, fact->dims}};
  return tv_py_end_edit(self, tv_builder_declare(tv_py_node(self), &declaration));
}

static PyObject *node_value(PyObject *self, void *Py_UNUSED(closure)) {
  const tv_builder_node *node = tv_py_node(self);
  const tv_value *value = tv_builder_is_source(node) ? node->base.outputs[0] : NULL;
  return value && value->constant ? tv_py_fact_new(state_of(self), &value->fact.type, NULL, value->constant)
                                  : Py_NewRef(Py_None);
}

static PyObject *node_set_value(PyObject *self, PyObject *object) {
  const tv_py_fact *fact = tv_py_as_fact(state_of(self), object);
  return fact ? tv_py_end_edit(self,
                               tv_builder_set_constant(tv_py_node(self), fact->constant, fact->type.format))
              : NULL;
}

static PyObject *node_copy(PyObject *self, PyObject *Py_UNUSED(unused)) {
  PyObject *copy = node_new(Py_TYPE(self), NULL, NULL);
  if (copy && tv_py_end_call(self, tv_builder_copy_settings(tv_py_node(copy), tv_py_node(self))) < 0) {
    Py_CLEAR(copy);
  }
  return copy;
}

static PyObject *node_check(PyObject *self, PyObject *Py_UNUSED(unused)) {
  return tv_py_end_edit(self, tv_builder_check_node(tv_py_node(self)));
}

// _core.pyi says what each does.
static PyMethodDef node_methods[] = {
    {"__class_getitem__", Py_GenericAlias, METH_O | METH_CLASS, NULL},
    {"_rename", tv_py_node_rename, METH_O, NULL},
    {"_keep_name", node_keep_name, METH_NOARGS, NULL},
    {"_set_controls", node_set_controls, METH_VARARGS, NULL},
    {"_resize", node_resize, METH_VARARGS, NULL},
    {"_attribute", node_attribute, METH_VARARGS, NULL},
    {"_store_attribute", node_set_attribute, METH_VARARGS, NULL},
    {"_declared", node_declared, METH_VARARGS, NULL},
    {"_store_declaration", node_declare, METH_VARARGS, NULL},
    {"_store_value", node_set_value, METH_O, NULL},
    {"_copy", node_copy, METH_NOARGS, NULL},
    {"_check", node_check, METH_NOARGS, NULL},
    {0},
};

static PyGetSetDef node_fields[] = {
    {.name = "_label", .get = tv_py_node_label},
    {.name = "_inputs", .get = node_inputs},
    {.name = "_captures", .get = tv_py_node_captures},
    {.name = "_outputs", .get = node_outputs},
    {.name = "_main_output", .get = node_main_output},
    {.name = "_controls", .get = node_controls},
    {.name = "_attribute_names", .get = node_attribute_names},
    {.name = "_bodies", .get = node_bodies},
    {.name = "_value", .get = node_value},
    {0},
};

#define MEMBER(name, type, field, flags) {name, type, offsetof(tv_py_builder_node, node.field), flags, NULL}

static PyMemberDef node_members[] = {
    MEMBER("_serial", T_LONGLONG, serial, READONLY),
    MEMBER("_opset", T_INT, base.opset, READONLY),
    MEMBER("_input_count", T_INT, base.input_count, READONLY),
    MEMBER("_output_count", T_INT, base.output_count, READONLY),
    MEMBER("_precision", T_INT, base.precision, 0),
    MEMBER("_has_literals", T_BOOL, wants_preparing, 0),
    {0},
};

PyType_Spec tv_py_builder_node_spec = {
    .name = "tolva._core.BuilderNode",
    .basicsize = sizeof(tv_py_builder_node),
    .flags = Py_TPFLAGS_DEFAULT | Py_TPFLAGS_BASETYPE | Py_TPFLAGS_HAVE_GC,
    .slots = (PyType_Slot[]){{Py_tp_new, (void *)node_new},
                             {Py_tp_dealloc, (void *)tv_py_free_node},
                             {Py_tp_traverse, (void *)tv_py_traverse_node},
                             {Py_tp_clear, (void *)tv_py_clear_node},
                             {Py_tp_methods, node_methods},
                             {Py_tp_getset, node_fields},
                             {Py_tp_members, node_members},
                             {0}},
};
