// Attributes, to and from Python.
#include "python/builder.h"

static PyObject *string_object(const char *bytes, size_t length) {
  return PyUnicode_DecodeUTF8(bytes, (Py_ssize_t)length, "surrogateescape");
}

void tv_py_append(PyObject **list, PyObject *item) {
  if (*list && (!item || PyList_Append(*list, item) < 0)) {
    Py_CLEAR(*list);
  }
  Py_XDECREF(item);
}

const char *tv_py_name_in(tv_region *region, PyObject *name) {
  PyObject *bytes = tv_py_encode_name(name);
  if (!bytes) {
    return NULL;
  }
  const char *copy = tv_region_text(region, PyBytes_AsString(bytes), (size_t)PyBytes_Size(bytes));
  Py_DECREF(bytes);
  if (!copy) {
    tv_py_no_memory();
  }
  return copy;
}

static PyObject *item_object(const tv_attribute *attribute, int64_t index) {
  if (attribute->type == TV_ATTRIBUTE_INTS) {
    return PyLong_FromLongLong(attribute->integers[index]);
  }
  if (attribute->type == TV_ATTRIBUTE_FLOATS) {
    return PyFloat_FromDouble(attribute->numbers[index]);
  }
  return string_object(attribute->strings[index]->bytes, attribute->strings[index]->length);
}

PyObject *tv_py_attribute(tv_py_state *state, const tv_attribute *attribute, tv_dims *dims) {
  tv_fact fact = {0};
  switch (attribute->type) {
    case TV_ATTRIBUTE_INT:
      return PyLong_FromLongLong(attribute->integer);
    case TV_ATTRIBUTE_FLOAT:
      return PyFloat_FromDouble(attribute->number);
    case TV_ATTRIBUTE_STRING:
      return string_object(attribute->text, (size_t)attribute->count);
    case TV_ATTRIBUTE_TENSOR:
      tv_fact_from_tensor(&fact, &attribute->tensor->tensor);
      return tv_py_fact_new(state, &fact.type, NULL, attribute->tensor);
    case TV_ATTRIBUTE_TYPE:
      return tv_py_fact_new(state, attribute->value_type, dims, NULL);
    case TV_ATTRIBUTE_GRAPH:
      return tv_py_graph_new(state, attribute->graph);
    default:
      break;
  }
  PyObject *list = PyList_New(0);
  for (int64_t index = 0; list && index < attribute->count; index++) {
    tv_py_append(&list, item_object(attribute, index));
  }
  return list;
}

PyObject *tv_py_node_attributes(tv_py_state *state, const tv_node *node) {
  PyObject *dict = PyDict_New();
  for (size_t index = 0; dict && index < node->attributes.count; index++) {
    const tv_attribute *attribute = &node->attributes.items[index];
    PyObject *name = tv_py_text(attribute->name);
    PyObject *value = name ? tv_py_attribute(state, attribute, node->graph->dims) : NULL;
    if (!value || PyDict_SetItem(dict, name, value) < 0) {
      Py_CLEAR(dict);
    }
    Py_XDECREF(name);
    Py_XDECREF(value);
  }
  return dict;
}

// The readers below return false for a value that does not fit, with or without an exception set.
static bool read_integer(PyObject *object, int64_t *out_value) {
  *out_value = PyLong_AsLongLong(object);
  return !PyErr_Occurred();
}

static bool read_number(PyObject *object, float *out_value) {
  *out_value = (float)PyFloat_AsDouble(object);
  return !PyErr_Occurred();
}

static bool read_string(PyObject *object, tv_region *region, const tv_string **out_string) {
  PyObject *bytes = PyUnicode_Check(object) ? PyUnicode_AsEncodedString(object, "utf-8", "surrogateescape")
                                            : Py_NewRef(object);
  *out_string = NULL;
  if (bytes && PyBytes_Check(bytes)) {
    *out_string = tv_string_create(region, PyBytes_AsString(bytes), (size_t)PyBytes_Size(bytes));
  }
  Py_XDECREF(bytes);
  return *out_string != NULL;
}

static bool read_list(PyObject *object, tv_region *region, tv_attribute *attribute) {
  bool is_list = PySequence_Check(object) && !PyUnicode_Check(object) && !PyBytes_Check(object);
  PyObject *items = is_list ? PySequence_Tuple(object) : NULL;
  attribute->count = items ? PyTuple_Size(items) : 0;
  // Wide enough for any kind of item.
  int64_t *storage = items ? TV_REGION_NEW(region, int64_t, attribute->count) : NULL;
  attribute->integers = storage;
  bool fits = storage != NULL;
  for (Py_ssize_t index = 0; fits && index < attribute->count; index++) {
    PyObject *item = PyTuple_GetItem(items, index);
    if (attribute->type == TV_ATTRIBUTE_INTS) {
      fits = read_integer(item, &storage[index]);
    } else if (attribute->type == TV_ATTRIBUTE_FLOATS) {
      fits = read_number(item, (float *)storage + index);
    } else {
      fits = read_string(item, region, (const tv_string **)storage + index);
    }
  }
  Py_XDECREF(items);
  return fits;
}

static bool read_attribute(tv_py_state *state, PyObject *object, tv_region *region, tv_attribute *attribute) {
  const tv_string *string;
  const tv_py_fact *fact;
  switch (attribute->type) {
    case TV_ATTRIBUTE_INT:
      return read_integer(object, &attribute->integer);
    case TV_ATTRIBUTE_FLOAT:
      return read_number(object, &attribute->number);
    case TV_ATTRIBUTE_STRING:
      if (!read_string(object, region, &string)) {
        return false;
      }
      attribute->text = string->bytes;
      attribute->count = (int64_t)string->length;
      return true;
    case TV_ATTRIBUTE_TENSOR:
      fact = tv_py_as_fact(state, object);
      attribute->tensor = fact ? fact->constant : NULL;
      return attribute->tensor != NULL;
    case TV_ATTRIBUTE_TYPE:
      fact = tv_py_as_fact(state, object);
      attribute->value_type = fact ? &fact->type : NULL;
      return fact != NULL;
    case TV_ATTRIBUTE_GRAPH:
      return false;
    default:
      return read_list(object, region, attribute);
  }
}

int tv_py_to_attribute(tv_py_state *state, PyObject *object, tv_region *region, tv_attribute *attribute) {
  if (read_attribute(state, object, region, attribute)) {
    return 0;
  }
  PyErr_Clear();
  PyObject *shown = PyObject_Repr(object);
  const char *text = shown ? PyUnicode_AsUTF8AndSize(shown, NULL) : NULL;
  if (text) {
    tv_py_raise(state, tv_fail(TV_MODEL_ERROR, "attribute '%s' must be %s, not %s", attribute->name,
                               tv_attribute_type_name(attribute->type), tv_phrase_format("%s", text).text));
  }
  Py_XDECREF(shown);
  return -1;
}

int tv_py_read_attribute(tv_py_state *state, const tv_node *node, PyObject *name, PyObject *value,
                         tv_region *region, tv_attribute *out_attribute) {
  const char *text = tv_py_name_in(region, name);
  const tv_attribute_spec *spec = NULL;
  if (!text || tv_py_check(state, tv_op_find_attribute(node->op, node->opset, text, &spec)) < 0) {
    return -1;
  }
  *out_attribute = (tv_attribute){.name = text, .type = spec->value.type};
  if (tv_py_to_attribute(state, value, region, out_attribute) < 0) {
    return -1;
  }
  return tv_py_check(state, tv_op_check_attribute(node->op, node->opset, out_attribute));
}

static PyObject *check_attribute(PyObject *module, PyObject *arguments) {
  tv_py_state *state = PyModule_GetState(module);
  PyObject *node;
  PyObject *name;
  PyObject *value;
  if (!PyArg_ParseTuple(arguments, "O!OO", state->builder_node_type, &node, &name, &value)) {
    return NULL;
  }
  tv_region region = {0};
  tv_attribute attribute;
  PyObject *result = NULL;
  if (tv_py_read_attribute(state, &tv_py_node(node)->base, name, value, &region, &attribute) == 0) {
    result =
        attribute.type == TV_ATTRIBUTE_TYPE ? Py_NewRef(value) : tv_py_attribute(state, &attribute, NULL);
  }
  tv_region_free(&region);
  return result;
}

PyMethodDef tv_py_attribute_functions[] = {
    {"check_attribute", check_attribute, METH_VARARGS,
     "check_attribute(node, name, value, /)\n--\n\nThe value as the node would hold it."},
    {0},
};
