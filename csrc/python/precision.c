// Writes what `precision=` and `config=` ask for into a copy of a model's graph.
#include "passes/precision/rules.h"
#include "python/source.h"

static int read_rule(tv_py_state *state, PyObject *pair, tv_precision_rules *rules) {
  PyObject *key = NULL;
  const char *word = NULL;
  if (!PyArg_ParseTuple(pair, "Os", &key, &word)) {
    return -1;
  }
  PyObject *name = key != Py_None ? tv_py_encode_name(key) : Py_NewRef(Py_None);
  if (!name) {
    return -1;
  }
  tv_precision_rule rule = {.key = name != Py_None ? PyBytes_AsString(name) : NULL};
  tv_status status = tv_precision_parse_dtype(word, &rule.dtype);
  status = status ? status : tv_precision_add_rule(rules, rule);
  Py_DECREF(name);
  return tv_py_check(state, status);
}

static int read_rules(tv_py_state *state, const char *config, Py_ssize_t size, PyObject *pairs,
                      PyObject *warn, tv_precision_rules *rules) {
  int result = tv_py_check(state, tv_precision_parse_config(rules, config, (size_t)size));
  for (size_t index = 0; result == 0 && index < rules->warnings.count; index++) {
    PyObject *answer = PyObject_CallFunction(warn, "N", tv_py_text(rules->warnings.items[index]));
    result = answer ? 0 : -1;
    Py_XDECREF(answer);
  }
  for (Py_ssize_t index = 0; result == 0 && index < PyTuple_Size(pairs); index++) {
    result = read_rule(state, PyTuple_GetItem(pairs, index), rules);
  }
  return result;
}

static void release_graph(PyObject *capsule) {
  tv_graph_release(PyCapsule_GetPointer(capsule, TV_PY_GRAPH_CAPSULE));
}

typedef struct application {
  const tv_precision_rules *rules;
  tv_graph *source;
  tv_graph **out_copy;
} application;

static tv_status copy_and_apply(void *context) {
  const application *job = context;
  TV_TRY(tv_graph_clone(job->source, job->out_copy));
  (*job->out_copy)->packed_weights = atomic_exchange(&job->source->packed_weights, NULL);
  return tv_precision_apply(job->rules, *job->out_copy);
}

static PyObject *apply_to_copy(tv_py_state *state, const tv_precision_rules *rules, tv_graph *source) {
  tv_graph *copy = NULL;
  tv_status status = tv_on_large_stack(copy_and_apply, &(application){rules, source, &copy});
  PyObject *capsule =
      status ? tv_py_raise(state, status) : PyCapsule_New(copy, TV_PY_GRAPH_CAPSULE, release_graph);
  if (!capsule) {
    tv_graph_release(copy);
  }
  return capsule;
}

static PyObject *with_precision(PyObject *module, PyObject *arguments) {
  tv_py_state *state = PyModule_GetState(module);
  PyObject *source = NULL;
  PyObject *config = NULL;
  PyObject *pairs = NULL;
  PyObject *warn = NULL;
  if (!PyArg_ParseTuple(arguments, "OSO!O", &source, &config, &PyTuple_Type, &pairs, &warn)) {
    return NULL;
  }
  tv_precision_rules rules = {0};
  tv_graph *graph = NULL;
  PyObject *capsule = NULL;
  if (read_rules(state, PyBytes_AsString(config), PyBytes_Size(config), pairs, warn, &rules) == 0 &&
      tv_py_load_source(state, source, &graph) == 0) {
    capsule = apply_to_copy(state, &rules, graph);
    tv_graph_release(graph);
  }
  tv_region_free(&rules.region);
  return capsule;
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

PyMethodDef tv_py_precision_functions[] = {
    {"precision_name", TV_PY_METHOD(precision_name), METH_VARARGS,
     "precision_name(word, /)\n--\n\nNumPy's name for the float that a word such as 'fp16' means."},
    {"with_precision", TV_PY_METHOD(with_precision), METH_VARARGS,
     "with_precision(source, config, rules, warn, /)\n--\n\n"
     "The capsule of a graph whose nodes know their precision, from a config's bytes and (key, dtype) "
     "pairs."},
    {0},
};
