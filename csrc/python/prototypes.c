// Prototypes, as Python sees them: see tolva._graph.prototype.
#include "ops/registry.h"
#include "python/builder.h"

static const char op_capsule[] = "tolva.op";

PyObject *tv_py_op_new(const tv_op *op) {
  return PyCapsule_New((void *)op, op_capsule, NULL);
}

const tv_op *tv_py_as_op(PyObject *object) {
  return PyCapsule_GetPointer(object, op_capsule);
}

static PyObject *dtype_names(tv_dtypes dtypes) {
  PyObject *names = PyList_New(0);
  for (int dtype = TV_UNDEFINED + 1; names && dtype < TV_DTYPE_COUNT; dtype++) {
    if (tv_dtypes_have(dtypes, (tv_dtype)dtype)) {
      tv_py_append(&names, PyUnicode_FromString(tv_dtype_name((tv_dtype)dtype)));
    }
  }
  return names;
}

static PyObject *describe_ports(const tv_port *ports) {
  PyObject *list = PyList_New(0);
  for (int index = 0; list && index < tv_port_count(ports); index++) {
    const tv_port *port = &ports[index];
    tv_py_append(&list, Py_BuildValue("NNiI", tv_py_text(port->name), dtype_names(port->dtypes), port->group,
                                      port->flags));
  }
  return list;
}

static PyObject *describe_attributes(tv_py_state *state, const tv_attribute_spec *spec) {
  PyObject *list = PyList_New(0);
  for (; list && spec && spec->value.name; spec++) {
    PyObject *fallback = spec->has_default ? tv_py_attribute(state, &spec->value, NULL) : Py_NewRef(Py_None);
    tv_py_append(&list, Py_BuildValue("NiNOiz", tv_py_text(spec->value.name), spec->value.type, fallback,
                                      spec->required ? Py_True : Py_False, spec->since, spec->choices));
  }
  return list;
}

static PyObject *describe_op(PyObject *module, PyObject *handle) {
  const tv_op *op = tv_py_as_op(handle);
  if (!op) {
    return NULL;
  }
  return Py_BuildValue("NNiiNNNN", tv_py_text(op->name), tv_py_text(tv_op_domain(op)), op->since, op->until,
                       tv_py_text(op->summary ? op->summary : ""), describe_ports(op->inputs),
                       describe_ports(op->outputs),
                       describe_attributes(PyModule_GetState(module), op->attributes));
}

static PyObject *op_address(PyObject *Py_UNUSED(module), PyObject *handle) {
  const tv_op *op = tv_py_as_op(handle);
  return op ? PyLong_FromVoidPtr((void *)op) : NULL;
}

static PyObject *list_ops(PyObject *Py_UNUSED(module), PyObject *Py_UNUSED(unused)) {
  PyObject *list = PyList_New(0);
  for (size_t index = 0; list && index < tv_registry_count(); index++) {
    tv_py_append(&list, tv_py_op_new(tv_registry_get(index)));
  }
  return list;
}

static PyObject *source_ops(PyObject *Py_UNUSED(module), PyObject *Py_UNUSED(unused)) {
  return Py_BuildValue("NN", tv_py_op_new(&tv_builder_data), tv_py_op_new(&tv_builder_const));
}

static PyObject *find_op(PyObject *Py_UNUSED(module), PyObject *arguments) {
  const char *domain;
  const char *name;
  int opset;
  if (!PyArg_ParseTuple(arguments, "ssi", &domain, &name, &opset)) {
    return NULL;
  }
  const tv_op *op = tv_registry_find(domain, name, opset);
  return op ? tv_py_op_new(op) : Py_NewRef(Py_None);
}

static PyObject *check_input(PyObject *module, PyObject *arguments) {
  tv_py_state *state = PyModule_GetState(module);
  PyObject *handle;
  PyObject *name;
  int index;
  tv_py_fact *fact;
  if (!PyArg_ParseTuple(arguments, "OiOO!", &handle, &index, &name, state->fact_type, &fact)) {
    return NULL;
  }
  const tv_op *op = tv_py_as_op(handle);
  PyObject *encoded = op ? tv_py_encode_name(name) : NULL;
  if (!encoded) {
    return NULL;
  }
  const tv_port *port = tv_op_input(op, index);
  tv_status status = port ? tv_port_check_type(port, PyBytes_AsString(encoded), &fact->type)
                          : tv_fail(TV_MODEL_ERROR, "the operator has no input %d", index);
  Py_DECREF(encoded);
  return status ? tv_py_raise(state, status) : Py_NewRef(Py_None);
}

PyMethodDef tv_py_prototype_functions[] = {
    {"list_ops", list_ops, METH_NOARGS,
     "list_ops()\n--\n\nThe built-in prototypes, by domain, name and opset."},
    {"source_ops", source_ops, METH_NOARGS, "source_ops()\n--\n\nThe prototypes of Data and Const."},
    {"find_op", find_op, METH_VARARGS,
     "find_op(domain, name, opset, /)\n--\n\nThe prototype in force, or None."},
    {"op_address", op_address, METH_O, "op_address(op, /)\n--\n\nA number that tells prototypes apart."},
    {"describe_op", describe_op, METH_O, "describe_op(op, /)\n--\n\nThe prototype's fields."},
    {"check_input", check_input, METH_VARARGS,
     "check_input(op, index, name, fact, /)\n--\n\nRefuses a value that the input does not take."},
    {0},
};
