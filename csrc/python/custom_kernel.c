// Kernels. Python gets copies of the inputs, since it may keep them after the arena has moved on.
#include "backend/user_kernels.h"
#include "python/custom.h"
#include "python/shapes.h"
#include "python/values.h"

static tv_status make_runner(void *context) {
  const tv_prepare *prepare = context;
  tv_user_state *user = prepare->state;
  const tv_py_callback *callback = user->context;
  tv_py_state *state = callback->state;
  const tv_node *node = prepare->node;
  PyObject *floats_as = tv_py_dtype(state, user->floats_as);
  PyObject *inputs = floats_as ? tv_py_node_inputs(state, node, NULL) : NULL;
  PyObject *outputs = inputs ? tv_py_node_outputs(state, node) : NULL;
  PyObject *attributes = outputs ? tv_py_node_attributes(state, node) : NULL;
  if (attributes) {
    user->instance = PyObject_CallFunction(callback->function, "NNOOOO", tv_py_op_new(node->op),
                                           tv_py_text(node->name), inputs, outputs, attributes, floats_as);
  }
  tv_status status = user->instance ? TV_OK : tv_py_catch();
  Py_XDECREF(inputs);
  Py_XDECREF(outputs);
  Py_XDECREF(attributes);
  return status;
}

static tv_status prepare(tv_prepare *prepare) {
  return tv_py_call_back(make_runner, prepare);
}

static PyObject *copy_inputs(tv_py_state *state, const tv_call *call) {
  PyObject *list = PyList_New(0);
  for (int index = 0; list && index < call->input_count; index++) {
    tv_py_append(&list,
                 call->inputs[index] ? tv_py_copy_value(state, call->inputs[index]) : Py_NewRef(Py_None));
  }
  return list;
}

static PyObject *output_shapes(const tv_call *call) {
  PyObject *list = PyList_New(0);
  for (int index = 0; list && index < call->output_count; index++) {
    tv_shape shape = {.rank = TV_UNKNOWN_RANK};
    if (call->outputs[index]) {
      tv_shape_set_known(&shape, call->outputs[index]->rank, call->outputs[index]->dims);
    }
    tv_py_append(&list, tv_py_shape(&shape));
  }
  return list;
}

static tv_status store(const tv_call *call, int index, const tv_tensor *result) {
  tv_tensor *output = call->outputs[index];
  TV_TRY(tv_call_allocate(call, index, result->rank, result->dims));
  if (!tv_tensor_same_shape(result, output)) {
    return tv_fail(TV_RUN_ERROR, "its kernel gives %s for %s", tv_tensor_phrase(result).text,
                   tv_tensor_phrase(output).text);
  }
  tv_tensor_copy(result, output, NULL);
  const tv_string **strings = (const tv_string **)output->data;
  for (int64_t item = 0; output->dtype == TV_STRING && item < tv_tensor_count(output); item++) {
    if (strings[item]) {
      strings[item] = tv_string_create(call->strings, strings[item]->bytes, strings[item]->length);
      TV_TRY(strings[item] ? TV_OK : tv_out_of_memory());
    }
  }
  return TV_OK;
}

static tv_status store_result(tv_py_state *state, const tv_call *call, int index, PyObject *array) {
  tv_tensor result;
  PyObject *owner = NULL;
  if (!array ||
      tv_py_to_value(state, array, &(tv_type){.dtype = call->outputs[index]->dtype}, &result, &owner) < 0) {
    return tv_py_catch();
  }
  tv_status status = store(call, index, &result);
  tv_tensor_release(&result);
  Py_XDECREF(owner);
  return status;
}

static tv_status call_runner(void *context) {
  const tv_call *call = context;
  const tv_user_state *user = call->state;
  tv_py_state *state = ((const tv_py_callback *)user->context)->state;
  PyObject *inputs = copy_inputs(state, call);
  PyObject *results =
      inputs ? PyObject_CallMethod(user->instance, "run", "NN", inputs, output_shapes(call)) : NULL;
  tv_status status = results ? TV_OK : tv_py_catch();
  for (int index = 0; !status && index < call->output_count; index++) {
    status = call->outputs[index] ? store_result(state, call, index, PyList_GetItem(results, index)) : TV_OK;
  }
  Py_XDECREF(results);
  return status;
}

static tv_status run(const tv_call *call) {
  return tv_py_call_back(call_runner, (void *)call);
}

static tv_status close_runner(void *context) {
  PyObject *runner = context;
  PyObject *pending[3];
  PyErr_Fetch(&pending[0], &pending[1], &pending[2]);
  PyObject *result = PyObject_CallMethod(runner, "close", NULL);
  if (!result) {
    PyErr_WriteUnraisable(runner);
  }
  Py_XDECREF(result);
  Py_DECREF(runner);
  PyErr_Restore(pending[0], pending[1], pending[2]);
  return TV_OK;
}

static void release(void *memory) {
  PyObject *runner = ((tv_user_state *)memory)->instance;
  tv_status_free(runner ? tv_py_call_back(close_runner, runner) : TV_OK);
}

static int add_kernel(tv_py_state *state, PyObject *arguments, tv_region *region, tv_py_callback *callback) {
  PyObject *name;
  PyObject *dtypes;
  PyObject *provider_object;
  tv_kernel kernel = {
      .name = "python", .runs_alone = true, .prepare = prepare, .run = run, .release = release};
  callback->state = state;
  if (!PyArg_ParseTuple(arguments, "OO!OO", &name, &PyList_Type, &dtypes, &provider_object,
                        &callback->function) ||
      tv_py_split_name(state, name, region, &kernel.domain, &kernel.op) < 0 ||
      tv_py_to_dtypes(state, dtypes, &kernel.dtypes) < 0) {
    return -1;
  }
  const char *provider = provider_object == Py_None ? NULL : tv_py_name_in(region, provider_object);
  return PyErr_Occurred() ? -1 : tv_py_check(state, tv_user_kernel_add(&kernel, "cpu", provider, callback));
}

static PyObject *register_kernel(PyObject *module, PyObject *arguments) {
  tv_region region = {0};
  tv_py_callback *callback = TV_REGION_NEW(&region, tv_py_callback, 1);
  if (!callback || add_kernel(PyModule_GetState(module), arguments, &region, callback) < 0) {
    tv_region_free(&region);
    return callback ? NULL : tv_py_no_memory();
  }
  // Registrations last for ever.
  Py_INCREF(callback->function);
  Py_INCREF(module);
  Py_RETURN_NONE;
}

PyMethodDef tv_py_custom_kernel_functions[] = {
    {"register_kernel", register_kernel, METH_VARARGS,
     "register_kernel(name, dtypes, provider, make_runner, /)\n--\n\nAdds a kernel for the CPU."},
    {0},
};
