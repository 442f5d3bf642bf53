// _core.Fact.
#include <string.h>

#include "formats/load.h"
#include "python/builder.h"
#include "python/shapes.h"
#include "python/values.h"

PyObject *tv_py_fact_new(tv_py_state *state, const tv_type *type, tv_dims *dims, tv_constant *constant) {
  tv_py_fact *self = (tv_py_fact *)PyType_GenericAlloc(state->fact_type, 0);
  if (self) {
    self->type = *type;
    self->dims = tv_dims_retain(dims);
    self->constant = tv_constant_retain(constant);
  }
  return (PyObject *)self;
}

tv_py_fact *tv_py_as_fact(tv_py_state *state, PyObject *object) {
  if (!PyObject_TypeCheck(object, state->fact_type)) {
    PyErr_Format(PyExc_TypeError, "expected a Fact, not %s", tv_py_type_phrase(object).text);
    return NULL;
  }
  return (tv_py_fact *)object;
}

// "NCHW" and so on. Anything else is a ShapeError that lists them.
static int to_format(tv_py_state *state, const char *name, tv_axis_labels *out_format) {
  if (tv_axis_labels_from_name(name, out_format)) {
    return 0;
  }
  tv_phrase known = tv_phrase_format("%s", tv_axis_labels_name(TV_AXES_ND));
  for (int format = TV_AXES_ND + 1; format < TV_AXES_COUNT; format++) {
    known = tv_phrase_format("%s, %s", known.text, tv_axis_labels_name((tv_axis_labels)format));
  }
  tv_py_raise(state, tv_fail(TV_SHAPE_ERROR, "unknown format '%s'; the formats are %s", name, known.text));
  return -1;
}

static void fact_free(PyObject *object) {
  tv_py_fact *self = (tv_py_fact *)object;
  tv_dims_release(self->dims);
  tv_constant_release(self->constant);
  tv_py_free_instance(object);
}

static PyObject *fact_info(PyObject *self, PyObject *name) {
  PyObject *encoded = tv_py_encode_name(name);
  PyObject *info = encoded ? tv_py_tensor_info(tv_py_state_of(Py_TYPE(self)), PyBytes_AsString(encoded),
                                               &((tv_py_fact *)self)->type)
                           : NULL;
  Py_XDECREF(encoded);
  return info;
}

static PyObject *fact_value(PyObject *self, PyObject *Py_UNUSED(unused)) {
  tv_py_state *state = tv_py_state_of(Py_TYPE(self));
  const tv_constant *constant = ((tv_py_fact *)self)->constant;
  return constant ? tv_py_copy_constant(state, constant) : Py_NewRef(Py_None);
}

static PyObject *fact_is_constant(PyObject *self, void *Py_UNUSED(closure)) {
  return PyBool_FromLong(((tv_py_fact *)self)->constant != NULL);
}

static PyMethodDef fact_methods[] = {
    {"info", fact_info, METH_O, "info($self, name, /)\n--\n\nThe fact as a TensorInfo of that name."},
    {"value", fact_value, METH_NOARGS, "value($self, /)\n--\n\nA copy of the constant, or None."},
    {0},
};

static PyGetSetDef fact_fields[] = {{"is_constant", fact_is_constant, NULL, NULL, NULL}, {0}};

PyType_Spec tv_py_fact_spec = {
    .name = "tolva._core.Fact",
    .basicsize = sizeof(tv_py_fact),
    .flags = Py_TPFLAGS_DEFAULT | Py_TPFLAGS_DISALLOW_INSTANTIATION,
    .slots = (PyType_Slot[]){{Py_tp_dealloc, (void *)fact_free},
                             {Py_tp_methods, fact_methods},
                             {Py_tp_getset, fact_fields},
                             {Py_tp_doc, "A type, and the contents too if it is that of a constant."},
                             {0}},
};

static int to_optional_dtype(tv_py_state *state, PyObject *object, tv_dtype *out_dtype) {
  *out_dtype = TV_UNDEFINED;
  return object == Py_None ? 0 : tv_py_to_dtype(state, object, out_dtype);
}

static PyObject *declare(PyObject *module, PyObject *arguments) {
  tv_py_state *state = PyModule_GetState(module);
  PyObject *dtype;
  PyObject *shape;
  PyObject *key_dtype = Py_None;
  const char *format;
  const char *kind = "tensor";
  int optional = 0;
  tv_dims *dims = NULL;
  if (!PyArg_ParseTuple(arguments, "OOs|spO", &dtype, &shape, &format, &kind, &optional, &key_dtype) ||
      tv_py_check(state, tv_dims_create(&dims)) < 0) {
    return NULL;
  }
  tv_fact fact = {
      .type = {.kind = strcmp(kind, "sequence") == 0 ? TV_SEQUENCE : TV_TENSOR, .optional = optional}};
  tv_type *type = &fact.type;
  type->kind = strcmp(kind, "map") == 0 ? TV_MAP : type->kind;
  bool failed = to_optional_dtype(state, dtype, &type->dtype) < 0 ||
                to_optional_dtype(state, key_dtype, &type->key_dtype) < 0 ||
                to_format(state, format, &type->format) < 0 ||
                tv_py_to_shape(state, shape, dims, &type->shape) < 0 ||
                tv_py_check(state, tv_shape_expand_to_format(&type->shape, type->format, &type->shape)) < 0;
  PyObject *result = failed ? NULL : tv_py_fact_new(state, &fact.type, dims, NULL);
  tv_dims_release(dims);
  return result;
}

static tv_status make_constant(tv_tensor *tensor, tv_axis_labels format, tv_fact *out_fact,
                               tv_constant **out_constant) {
  tv_shape shape;
  tv_shape_set_known(&shape, tensor->rank, tensor->dims);
  TV_TRY(tv_shape_expand_to_format(&shape, format, &shape));
  tensor->rank = shape.rank;
  for (int axis = 0; axis < shape.rank; axis++) {
    tensor->dims[axis] = shape.dims[axis].value;
  }
  tv_tensor_set_order(tensor, tv_order_row_major());
  tv_fact_from_tensor(out_fact, tensor);
  out_fact->type.format = format;
  return tv_constant_create(tensor, 0, out_constant);
}

static PyObject *constant(PyObject *module, PyObject *arguments) {
  tv_py_state *state = PyModule_GetState(module);
  PyObject *value;
  PyObject *dtype_object;
  const char *format_name;
  tv_dtype dtype;
  tv_axis_labels format;
  tv_tensor tensor;
  if (!PyArg_ParseTuple(arguments, "OOs", &value, &dtype_object, &format_name) ||
      to_optional_dtype(state, dtype_object, &dtype) < 0 || to_format(state, format_name, &format) < 0 ||
      tv_py_to_tensor(state, value, dtype, &tensor) < 0) {
    return NULL;
  }
  tv_fact fact;
  tv_constant *made = NULL;
  bool failed = tv_py_check(state, make_constant(&tensor, format, &fact, &made)) < 0;
  PyObject *result = failed ? NULL : tv_py_fact_new(state, &fact.type, NULL, made);
  tv_constant_release(made);
  tv_tensor_release(&tensor);
  return result;
}

static tv_status describe_weights(const tv_type *type, tv_tensor *out_description) {
  if (type->dtype != TV_FLOAT32 || !tv_shape_is_static(&type->shape)) {
    return tv_fail(TV_SHAPE_ERROR, "weights in a file are declared as float32, with known sizes");
  }
  int64_t dims[TV_MAX_RANK];
  for (int axis = 0; axis < type->shape.rank; axis++) {
    dims[axis] = type->shape.dims[axis].value;
  }
  return tv_tensor_init(out_description, TV_FLOAT32, type->shape.rank, dims);
}

static PyObject *weights_in_file(PyObject *module, PyObject *arguments) {
  tv_py_state *state = PyModule_GetState(module);
  tv_py_fact *declared;
  const char *stored_as;
  PyObject *path = NULL;
  Py_ssize_t offset;
  if (!PyArg_ParseTuple(arguments, "O!sO&n", state->fact_type, &declared, &stored_as, PyUnicode_FSConverter,
                        &path, &offset)) {
    return NULL;
  }
  tv_tensor description;
  tv_constant *made = NULL;
  tv_status status = describe_weights(&declared->type, &description);
  status = status ? status
                  : tv_load_weights(PyBytes_AsString(path), (size_t)offset, &description, stored_as, &made);
  Py_DECREF(path);
  PyObject *result = status ? tv_py_raise(state, status) : tv_py_fact_new(state, &declared->type, NULL, made);
  tv_constant_release(made);
  return result;
}

static PyObject *dtype_number(PyObject *module, PyObject *object) {
  tv_dtype dtype;
  return tv_py_to_dtype(PyModule_GetState(module), object, &dtype) < 0 ? NULL : PyLong_FromLong(dtype);
}

PyMethodDef tv_py_fact_functions[] = {
    {"dtype_number", dtype_number, METH_O, "dtype_number(dtype, /)\n--\n\nONNX's number for a dtype."},
    {"declare", declare, METH_VARARGS,
     "declare(dtype, shape, format, kind='tensor', optional=False, key_dtype=None, /)\n--\n\n"
     "The Fact of a type, with the shape expanded to the format."},
    {"constant", constant, METH_VARARGS,
     "constant(value, dtype, format, /)\n--\n\nThe Fact of a copy of the value, expanded to the format."},
    {"weights_in_file", weights_in_file, METH_VARARGS,
     "weights_in_file(declared, stored_as, path, offset, /)\n--\n\n"
     "The Fact of float32 weights that stay in a file until they are needed, and as narrow as they are "
     "there."},
    {0},
};
