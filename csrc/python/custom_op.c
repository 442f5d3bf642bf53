// Prototypes and their inference; and removing registrations and loading plugins.
#include <string.h>

#include "ops/custom.h"
#include "plugin/load.h"
#include "python/custom.h"
#include "python/shapes.h"
#include "python/values.h"
#include "runtime/custom.h"

typedef struct python_op {
  tv_op op;
  tv_py_callback infer;
} python_op;

PyObject *tv_py_node_inputs(tv_py_state *state, const tv_node *node, const tv_fact *const *facts) {
  PyObject *list = PyList_New(0);
  for (int index = 0; list && index < node->input_count; index++) {
    const tv_value *value = node->inputs[index].value;
    tv_py_append(
        &list, value ? tv_py_tensor_info(state, value->name, facts ? &facts[index]->type : &value->fact.type)
                     : Py_NewRef(Py_None));
  }
  return list;
}

PyObject *tv_py_node_outputs(tv_py_state *state, const tv_node *node) {
  PyObject *list = PyList_New(0);
  for (int index = 0; list && index < node->output_count; index++) {
    const tv_value *value = node->outputs[index];
    tv_py_append(&list,
                 value ? tv_py_tensor_info(state, value->name, &value->fact.type) : Py_NewRef(Py_None));
  }
  return list;
}

int tv_py_to_dtypes(tv_py_state *state, PyObject *list, tv_dtypes *out_dtypes) {
  *out_dtypes = PyList_Size(list) == 0 ? TV_ANY : 0;
  for (Py_ssize_t index = 0; index < PyList_Size(list); index++) {
    tv_dtype dtype;
    if (tv_py_to_dtype(state, PyList_GetItem(list, index), &dtype) < 0) {
      return -1;
    }
    *out_dtypes |= TV_ONLY(dtype);
  }
  return 0;
}

int tv_py_split_name(tv_py_state *state, PyObject *full_name, tv_region *region, const char **out_domain,
                     const char **out_name) {
  const char *text = tv_py_name_in(region, full_name);
  return text ? tv_py_check(state, tv_op_split_name(text, region, out_domain, out_name)) : -1;
}

// Python sees a symbolic size as text. One that comes back is the input's that reads the same, or else
// unknown.
static tv_dim recognize(const tv_infer *infer, tv_dim dim) {
  const char *text = tv_dim_symbol_name(dim);
  for (int input = 0; text && input < infer->input_count; input++) {
    for (int axis = 0; infer->inputs[input] && axis < tv_infer_shape(infer, input)->rank; axis++) {
      tv_dim candidate = tv_infer_shape(infer, input)->dims[axis];
      if (!tv_dim_is_known(candidate) && tv_dim_is_determined(candidate) &&
          strcmp(tv_dim_phrase(candidate).text, text) == 0) {
        return candidate;
      }
    }
  }
  return text ? tv_dim_unknown() : dim;
}

// `results` is a list with a Fact for each output.
static int store_results(tv_py_state *state, tv_infer *infer, PyObject *results) {
  for (int output = 0; output < infer->output_count; output++) {
    PyObject *item = PyList_GetItem(results, output);
    const tv_py_fact *fact = item ? tv_py_as_fact(state, item) : NULL;
    if (!fact) {
      return -1;
    }
    tv_type *type = &infer->outputs[output].type;
    *type = fact->type;
    for (int axis = 0; axis < type->shape.rank; axis++) {
      type->shape.dims[axis] = recognize(infer, type->shape.dims[axis]);
    }
  }
  return 0;
}

static tv_status call_inference(void *context) {
  tv_infer *infer = context;
  const tv_node *node = infer->node;
  const tv_py_callback *callback = &((const python_op *)node->op)->infer;
  PyObject *inputs = tv_py_node_inputs(callback->state, node, infer->inputs);
  PyObject *results =
      inputs
          ? PyObject_CallFunction(callback->function, "NNNNi", tv_py_op_new(node->op), tv_py_text(node->name),
                                  inputs, tv_py_node_attributes(callback->state, node), node->output_count)
          : NULL;
  tv_status status = TV_OK;
  if (results == Py_None) {
    status = tv_custom_infer_default(infer);
  } else if (!results || store_results(callback->state, infer, results) < 0) {
    status = tv_py_catch();
  }
  Py_XDECREF(results);
  return status;
}

static tv_status infer_in_python(tv_infer *infer) {
  TV_TRY(tv_py_call_back(call_inference, infer));
  return tv_custom_infer_check(infer);
}

// Each is (name, dtypes, flags).
static const tv_port *read_ports(tv_py_state *state, PyObject *list, tv_region *region) {
  tv_port *ports = TV_REGION_NEW(region, tv_port, PyList_Size(list) + 1);
  if (!ports) {
    tv_py_no_memory();
  }
  for (Py_ssize_t index = 0; ports && index < PyList_Size(list); index++) {
    PyObject *name;
    PyObject *dtypes;
    tv_port *port = &ports[index];
    if (!PyArg_ParseTuple(PyList_GetItem(list, index), "OO!I", &name, &PyList_Type, &dtypes, &port->flags) ||
        tv_py_to_dtypes(state, dtypes, &port->dtypes) < 0) {
      return NULL;
    }
    port->name = tv_py_name_in(region, name);
    ports = port->name ? ports : NULL;
  }
  return ports;
}

// Each is (name, type, default or None, required). A default tensor is borrowed from the list.
static const tv_attribute_spec *read_specs(tv_py_state *state, PyObject *list, tv_region *region) {
  tv_attribute_spec *specs = TV_REGION_NEW(region, tv_attribute_spec, PyList_Size(list) + 1);
  if (!specs) {
    tv_py_no_memory();
  }
  for (Py_ssize_t index = 0; specs && index < PyList_Size(list); index++) {
    PyObject *name;
    PyObject *fallback;
    int type;
    int required;
    if (!PyArg_ParseTuple(PyList_GetItem(list, index), "OiOp", &name, &type, &fallback, &required)) {
      return NULL;
    }
    tv_attribute_spec *spec = &specs[index];
    *spec =
        (tv_attribute_spec){.value = {.name = tv_py_name_in(region, name), .type = (tv_attribute_type)type},
                            .has_default = fallback != Py_None,
                            .required = required};
    if (!spec->value.name ||
        (spec->has_default && tv_py_to_attribute(state, fallback, region, &spec->value) < 0)) {
      return NULL;
    }
  }
  return specs;
}

static int read_op(tv_py_state *state, PyObject *arguments, tv_region *region, python_op *made) {
  PyObject *name;
  PyObject *summary;
  PyObject *lists[3];
  *made = (python_op){.op = {.since = 1, .infer = infer_in_python}, .infer = {.state = state}};
  tv_op *op = &made->op;
  if (!PyArg_ParseTuple(arguments, "OOO!O!O!O", &name, &summary, &PyList_Type, &lists[0], &PyList_Type,
                        &lists[1], &PyList_Type, &lists[2], &made->infer.function) ||
      tv_py_split_name(state, name, region, &op->domain, &op->name) < 0) {
    return -1;
  }
  op->summary = tv_py_name_in(region, summary);
  op->inputs = op->summary ? read_ports(state, lists[0], region) : NULL;
  op->outputs = op->inputs ? read_ports(state, lists[1], region) : NULL;
  op->attributes = op->outputs ? read_specs(state, lists[2], region) : NULL;
  return op->attributes ? tv_py_check(state, tv_custom_op_add(op)) : -1;
}

static PyObject *register_op(PyObject *module, PyObject *arguments) {
  tv_region region = {0};
  python_op *made = TV_REGION_NEW(&region, python_op, 1);
  if (!made || read_op(PyModule_GetState(module), arguments, &region, made) < 0) {
    tv_region_free(&region);
    return made ? NULL : tv_py_no_memory();
  }
  // The prototype lasts for ever, and with it what it borrows.
  Py_INCREF(arguments);
  Py_INCREF(module);
  return tv_py_op_new(&made->op);
}

static PyObject *unregister(PyObject *module, PyObject *name) {
  PyObject *encoded = tv_py_encode_name(name);
  bool found = false;
  bool failed = !encoded ||
                tv_py_check(PyModule_GetState(module), tv_unregister(PyBytes_AsString(encoded), &found)) < 0;
  Py_XDECREF(encoded);
  return failed ? NULL : PyBool_FromLong(found);
}

static PyObject *load_plugin(PyObject *module, PyObject *path) {
  PyObject *encoded = NULL;
  if (!PyUnicode_FSConverter(path, (void *)&encoded)) {
    return NULL;
  }
  tv_text names = {0};
  tv_status status = tv_plugin_load(PyBytes_AsString(encoded), &names);
  PyObject *result =
      status ? tv_py_raise(PyModule_GetState(module), status) : tv_py_text(tv_text_get(&names));
  tv_text_free(&names);
  Py_DECREF(encoded);
  return result;
}

PyMethodDef tv_py_custom_op_functions[] = {
    {"register_op", register_op, METH_VARARGS,
     "register_op(name, summary, inputs, outputs, attributes, infer, /)\n--\n\nAdds a prototype, and returns "
     "it."},
    {"unregister", unregister, METH_O, "unregister(name, /)\n--\n\nWhether anything had that name."},
    {"load_plugin", load_plugin, METH_O,
     "load_plugin(path, /)\n--\n\nThe names that it registers, one a line."},
    {0},
};
