#include "python/options.h"

#include "passes/precision/rules.h"
#include "python/shapes.h"

static tv_status show_shape(const tv_shape *shape, tv_region *region, tolva_input_shape *out_shape) {
  out_shape->size = sizeof *out_shape;
  out_shape->shape.rank = shape->rank;
  for (int axis = 0; axis < shape->rank; axis++) {
    const char *symbol = tv_dim_symbol_name(shape->dims[axis]);
    out_shape->shape.dims[axis] =
        tv_dim_is_known(shape->dims[axis]) ? shape->dims[axis].value : TOLVA_UNKNOWN;
    out_shape->symbols[axis] = symbol ? tv_region_format(region, "%s", symbol) : NULL;
    TV_TRY(symbol && !out_shape->symbols[axis] ? tv_out_of_memory() : TV_OK);
  }
  return TV_OK;
}

static int read_shape(tv_py_state *state, PyObject *item, tv_dims *dims, tv_region *region,
                      tolva_input_shape *out_shape) {
  tv_shape shape;
  if (tv_py_read_input_name(state, PyTuple_GetItem(item, 0), region, &out_shape->name) < 0) {
    return -1;
  }
  if (tv_py_to_shape(state, PyTuple_GetItem(item, 1), dims, &shape) < 0) {
    tv_py_error_context(state, "the shape of input '%s'", out_shape->name);
    return -1;
  }
  return tv_py_check(state, show_shape(&shape, region, out_shape));
}

int tv_py_read_shapes(tv_py_state *state, PyObject *dict, tv_region *region,
                      const tolva_input_shape **out_shapes, size_t *out_count) {
  PyObject *items = PyDict_Items(dict);
  if (!items) {
    return -1;
  }
  *out_count = (size_t)PyList_Size(items);
  tolva_input_shape *shapes = TV_REGION_NEW(region, tolva_input_shape, *out_count);
  *out_shapes = shapes;
  tv_dims *dims = NULL;
  int result = tv_py_check(state, shapes ? tv_dims_create(&dims) : tv_out_of_memory());
  for (size_t index = 0; shapes && result == 0 && index < *out_count; index++) {
    result = read_shape(state, PyList_GetItem(items, (Py_ssize_t)index), dims, region, &shapes[index]);
  }
  tv_dims_release(dims);
  Py_DECREF(items);
  return result;
}

// From a tuple of (nodes, precision).
static int read_rules(tv_py_state *state, PyObject *pairs, tv_region *region,
                      const tolva_precision_rule **out_rules, size_t *out_count) {
  const size_t count = (size_t)PyTuple_Size(pairs);
  tolva_precision_rule *rules = TV_REGION_NEW(region, tolva_precision_rule, count);
  if (!rules) {
    return tv_py_check(state, tv_out_of_memory());
  }
  for (size_t index = 0; index < count; index++) {
    PyObject *nodes = NULL;
    if (!PyArg_ParseTuple(PyTuple_GetItem(pairs, (Py_ssize_t)index), "Os", &nodes, &rules[index].precision) ||
        tv_py_read_name(state, nodes, region, &rules[index].nodes) < 0) {
      return -1;
    }
  }
  *out_rules = rules;
  *out_count = count;
  return 0;
}

typedef struct warning {
  PyObject *warn;
  const char *message;
} warning;

static tv_status call_warn(void *context) {
  const warning *job = context;
  PyObject *answer = PyObject_CallFunction(job->warn, "N", tv_py_text(job->message));
  Py_XDECREF(answer);
  return answer ? TV_OK : tv_py_catch();
}

static void warn(void *context, const char *message) {
  tv_py_options *options = context;
  if (!options->raised) {
    options->raised = tv_py_call_back(call_warn, &(warning){options->warn, message});
  }
}

int tv_py_options_read(tv_py_state *state, PyObject *keywords, tv_py_options *options) {
  static char *names[] = {"shapes",  "outputs",       "precision", "rules",    "config", "warn",
                          "weights", "weights_rules", "optimize",  "winograd", "mmap",   NULL};
  *options = (tv_py_options){.model = {.size = sizeof options->model, .user = options}};
  tolva_model_options *model = &options->model;
  PyObject *outputs = Py_None;
  PyObject *rules = NULL;
  PyObject *weights_rules = NULL;
  PyObject *config = NULL;
  int optimize = true;
  int winograd = true;
  int mmap = false;
  PyObject *none = PyTuple_New(0);
  const bool parsed =
      none && PyArg_ParseTupleAndKeywords(none, keywords, "|$O!OzO!SOzO!ppp", names, &PyDict_Type,
                                          &options->shapes, &outputs, &model->precision, &PyTuple_Type,
                                          &rules, &config, &options->warn, &model->weights, &PyTuple_Type,
                                          &weights_rules, &optimize, &winograd, &mmap);
  Py_XDECREF(none);
  if (!parsed) {
    return -1;
  }
  model->config_text = config ? PyBytes_AsString(config) : NULL;
  model->config_length = config ? (size_t)PyBytes_Size(config) : 0;
  model->warn = options->warn ? warn : NULL;
  model->unoptimized = !optimize;
  model->no_winograd = !winograd;
  model->mmap = mmap;
  tv_region *region = &options->region;
  const bool failed = (options->shapes && tv_py_read_shapes(state, options->shapes, region, &model->shapes,
                                                            &model->shape_count) < 0) ||
                      (outputs != Py_None &&
                       tv_py_read_names(state, outputs, region, &model->outputs, &model->output_count) < 0) ||
                      (rules && read_rules(state, rules, region, &model->rules, &model->rule_count) < 0) ||
                      (weights_rules && read_rules(state, weights_rules, region, &model->weights_rules,
                                                   &model->weights_rule_count) < 0);
  return failed ? -1 : 0;
}

tv_status tv_py_options_end(tv_py_options *options, tv_status status) {
  tv_region_free(&options->region);
  if (!options->raised) {
    return status;
  }
  tv_status_free(status);
  return options->raised;
}

static PyObject *precision_name(PyObject *module, PyObject *arguments) {
  const char *word = NULL;
  tv_dtype dtype = TV_UNDEFINED;
  if (!PyArg_ParseTuple(arguments, "s", &word) ||
      tv_py_check(PyModule_GetState(module), tv_precision_parse_dtype(word, &dtype)) < 0) {
    return NULL;
  }
  return PyUnicode_FromString(tv_dtype_name(dtype));
}

PyMethodDef tv_py_options_functions[] = {
    {"precision_name", precision_name, METH_VARARGS,
     "precision_name(word, /)\n--\n\nNumPy's name for the precision that a word such as 'fp16' means."},
    {0},
};
