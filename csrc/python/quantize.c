// What tolva.quantize needs of the passes.
#include "passes/fuse/batch_norms.h"
#include "python/builder.h"
#include "python/source.h"

static int seal_nodes(tv_graph *graph, PyObject *names) {
  TV_FOR_EACH_NODE (node, graph) {
    PyObject *name = tv_py_text(node->name);
    const int listed = name ? PySet_Contains(names, name) : -1;
    Py_XDECREF(name);
    if (listed < 0) {
      return -1;
    }
    node->sealed = listed;
  }
  return 0;
}

typedef struct copying {
  const tv_graph *source;
  tv_graph **out_copy;
} copying;

static tv_status copy(void *context) {
  const copying *job = context;
  return tv_graph_clone(job->source, job->out_copy);
}

static tv_status fold_and_unseal(void *context) {
  tv_graph *graph = context;
  TV_TRY(tv_fold_batch_norms(graph));
  TV_FOR_EACH_NODE (node, graph) {
    node->sealed = false;
  }
  return TV_OK;
}

// The second copy holds none of the constants that folding has replaced.
static PyObject *fold_batch_norms(PyObject *module, PyObject *arguments) {
  tv_py_state *state = PyModule_GetState(module);
  PyObject *object = NULL;
  PyObject *spared = NULL;
  tv_graph *source = NULL;
  if (!PyArg_ParseTuple(arguments, "OO!", &object, &PySet_Type, &spared) ||
      tv_py_load_source(state, object, &source) < 0) {
    return NULL;
  }
  tv_graph *edited = NULL;
  tv_graph *folded = NULL;
  const bool done = tv_py_check(state, tv_py_compute(copy, &(copying){source, &edited})) == 0 &&
                    seal_nodes(edited, spared) == 0 &&
                    tv_py_check(state, tv_py_compute(fold_and_unseal, edited)) == 0 &&
                    tv_py_check(state, tv_py_compute(copy, &(copying){edited, &folded})) == 0;
  PyObject *result = done ? tv_py_graph_new(state, folded) : NULL;
  tv_graph_release(folded);
  tv_graph_release(edited);
  tv_graph_release(source);
  return result;
}

PyMethodDef tv_py_quantize_functions[] = {
    {"fold_batch_norms", fold_batch_norms, METH_VARARGS,
     "fold_batch_norms(source, spared, /)\n--\n\n"
     "A copy of the graph with each batch norm in its convolution, unless the set names either node."},
    {0},
};
