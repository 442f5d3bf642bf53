// Writing a .tolva file. python/tolva/_tools/convert.py decides what goes into it.
#include "formats/container/container.h"

#include <string.h>

#include "ops/registry.h"
#include "passes/storage.h"
#include "python/runtime.h"
#include "python/source.h"
#include "runtime/file_source.h"

static int feed_channels_last(tv_py_state *state, tv_graph *graph, PyObject *names) {
  for (size_t index = 0; index < graph->inputs.count; index++) {
    PyObject *name = tv_py_text(graph->inputs.items[index]->name);
    int listed = name ? PySequence_Contains(names, name) : -1;
    Py_XDECREF(name);
    if (listed < 0 ||
        (listed && tv_py_check(state, tv_feed_channels_last(graph, graph->inputs.items[index])) < 0)) {
      return -1;
    }
  }
  return 0;
}

typedef struct saving {
  tv_py_state *state;
  const tv_graph *source;
  tv_pool *pool;   // Helps to round the weights.
  tv_graph *copy;  // Of the source, with its inputs as they are to be fed.
  const char *path;
  int packs;
  PyObject *compile;
} saving;

typedef struct draft_model {
  const saving *job;
  const char *path;
  PyObject *result;
  const tolva_model *model;  // Borrowed from the result, or NULL.
} draft_model;

static tv_status compile_draft(void *context) {
  draft_model *draft = context;
  draft->result = PyObject_CallFunction(draft->job->compile, "N", PyUnicode_DecodeFSDefault(draft->path));
  if (draft->result && PyObject_TypeCheck(draft->result, draft->job->state->model_type)) {
    draft->model = ((tv_py_model *)draft->result)->model;
  }
  return draft->result ? TV_OK : tv_py_catch();
}

static tv_status pack(void *job, const char *path, FILE *stream) {
  draft_model draft = {.job = job, .path = path};
  TV_TRY(tv_py_call_back(compile_draft, &draft));
  tv_status status = draft.model && draft.job->packs ? tv_api_write_packed(draft.model, stream, path) : TV_OK;
  tv_py_release_object(draft.result);
  return status;
}

static tv_status copy_source(void *context) {
  saving *job = context;
  return tv_graph_clone(job->source, &job->copy);
}

static tv_status save(void *context) {
  saving *job = context;
  // Folding computes, so it gets the floating-point mode that runs have.
  tv_team team = {0};
  tv_thread_settings saved = tv_team_enter(&team, job->pool);
  tv_status status = tv_prepare_for_file(&job->copy, &team);
  tv_team_leave(&team, saved);
  // The hook may want the pool's threads.
  tv_team alone = {0};
  saved = tv_team_enter(&alone, NULL);
  status =
      status ? status : tv_container_save(job->copy, job->path, &(tv_container_hook){pack, job, job->packs});
  tv_team_leave(&alone, saved);
  return status;
}

static PyObject *save_container(PyObject *module, PyObject *arguments) {
  saving job = {.state = PyModule_GetState(module)};
  PyObject *capsule = NULL;
  PyObject *path = NULL;
  PyObject *channels_last = NULL;
  const tv_py_context *context = NULL;
  if (!PyArg_ParseTuple(arguments, "OO!O&OpO", &capsule, job.state->context_type, &context,
                        PyUnicode_FSConverter, &path, &channels_last, &job.packs, &job.compile)) {
    return NULL;
  }
  job.pool = context->runtime->context->pool;
  job.path = PyBytes_AsString(path);
  job.source = PyCapsule_GetPointer(capsule, TV_PY_GRAPH_CAPSULE);
  bool failed = !job.source || tv_py_check(job.state, tv_py_compute(copy_source, &job)) < 0 ||
                feed_channels_last(job.state, job.copy, channels_last) < 0 ||
                tv_py_check(job.state, tv_py_compute(save, &job)) < 0;
  tv_graph_release(job.copy);
  Py_DECREF(path);
  return failed ? NULL : Py_NewRef(Py_None);
}

static int count_nodes(const tv_graph *graph, PyObject *nodes, int64_t *elements, size_t *bytes);

static void count_constant(const tv_constant *constant, int64_t *elements, size_t *bytes) {
  *elements += tv_tensor_count(&constant->tensor);
  *bytes +=
      ((size_t)tv_tensor_count(&constant->tensor) * (size_t)tv_dtype_bits(constant->tensor.dtype) + 7) / 8;
}

static int count_node(const tv_node *node, PyObject *nodes, int64_t *elements, size_t *bytes) {
  for (size_t index = 0; index < node->attributes.count; index++) {
    const tv_attribute *attribute = &node->attributes.items[index];
    if (attribute->type == TV_ATTRIBUTE_TENSOR) {
      count_constant(attribute->tensor, elements, bytes);
    } else if (attribute->type == TV_ATTRIBUTE_GRAPH &&
               count_nodes(attribute->graph, nodes, elements, bytes) < 0) {
      return -1;
    }
  }
  const tv_op *op = node->op;
  PyObject *entry = Py_BuildValue("NNNO", tv_py_text(node->name), tv_py_text(tv_op_domain(op)),
                                  tv_py_text(op->name), tv_registry_is_built_in(op) ? Py_False : Py_True);
  int result = entry ? PyList_Append(nodes, entry) : -1;
  Py_XDECREF(entry);
  return result;
}

static int count_nodes(const tv_graph *graph, PyObject *nodes, int64_t *elements, size_t *bytes) {
  for (size_t index = 0; index < graph->initializers.count; index++) {
    count_constant(graph->initializers.items[index]->constant, elements, bytes);
  }
  TV_FOR_EACH_NODE (node, graph) {
    if (count_node(node, nodes, elements, bytes) < 0) {
      return -1;
    }
  }
  return 0;
}

static PyObject *census(PyObject *module, PyObject *source) {
  tv_graph *graph = NULL;
  if (tv_py_load_source(PyModule_GetState(module), source, &graph) < 0) {
    return NULL;
  }
  int64_t elements = 0;
  size_t bytes = 0;
  PyObject *nodes = PyList_New(0);
  PyObject *result = nodes && count_nodes(graph, nodes, &elements, &bytes) == 0
                         ? Py_BuildValue("OLn", nodes, (long long)elements, (Py_ssize_t)bytes)
                         : NULL;
  Py_XDECREF(nodes);
  tv_graph_release(graph);
  return result;
}

PyMethodDef tv_py_container_functions[] = {
    {"save_container", save_container, METH_VARARGS,
     "save_container(graph, context, path, channels_last, packed, compile, /)\n--\n\n"
     "Cleans a graph and writes it. `compile(draft)` gives a model, whose packed weights may go with it."},
    {"census", census, METH_O,
     "census(source, /)\n--\n\nEach node's name, domain, type and whether it is custom; the constants' "
     "elements and bytes."},
    {0},
};
