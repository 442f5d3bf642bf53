// A delegate that is a Python object; see tolva.delegates.Delegate for the three methods that are called.
#include "backend/delegate.h"

#include "python/builder.h"
#include "python/runtime.h"
#include "python/values.h"

typedef struct python_delegate {
  tv_delegate base;
  tv_py_state *state;
  PyObject *object;
} python_delegate;

typedef struct question {
  const python_delegate *delegate;
  tv_graph *graph;
  void *answer;
} question;

static PyObject *call_with_graph(const question *asked, const char *method) {
  PyObject *argument = tv_py_graph_new(asked->delegate->state, asked->graph);
  return argument ? PyObject_CallMethod(asked->delegate->object, method, "N", argument) : NULL;
}

// Python gets a copy, since it may go on adding to the graph's table of dimensions.
static tv_status ask(const tv_delegate *delegate, tv_work work, const tv_graph *graph, void *answer) {
  question asked = {(const python_delegate *)delegate, NULL, answer};
  TV_TRY(tv_graph_clone(graph, &asked.graph));
  tv_status status = tv_py_call_back(work, &asked);
  tv_graph_release(asked.graph);
  return status;
}

typedef struct choice {
  const tv_graph *graph;
  bool *taken;
} choice;

static tv_status call_choose(void *context) {
  const question *asked = context;
  const choice *made = asked->answer;
  PyObject *names = call_with_graph(asked, "_choose");
  tv_status status = names ? TV_OK : tv_py_catch();
  for (const tv_node *node = made->graph->first; node && !status; node = node->next) {
    PyObject *name = tv_py_text(node->name);
    const int found = name ? PySet_Contains(names, name) : -1;
    made->taken[node->id] = found > 0;
    status = found < 0 ? tv_py_catch() : TV_OK;
    Py_XDECREF(name);
  }
  Py_XDECREF(names);
  return status;
}

static tv_status choose(tv_delegate *delegate, const tv_graph *graph, bool *out_taken) {
  return ask(delegate, call_choose, graph, &(choice){graph, out_taken});
}

static tv_status call_compile(void *context) {
  const question *asked = context;
  void **compiled = (void **)asked->answer;
  *compiled = call_with_graph(asked, "_compile");
  return *compiled ? TV_OK : tv_py_catch();
}

static tv_status compile(tv_delegate *delegate, const tv_node *partition, void **out_compiled) {
  return ask(delegate, call_compile, tv_partition_body(partition), (void *)out_compiled);
}

static PyObject *copy_inputs(tv_py_state *state, const tv_call *call) {
  PyObject *inputs = PyList_New(0);
  for (int input = 0; inputs && input < call->input_count; input++) {
    tv_py_append(&inputs, tv_py_copy_value(state, call->inputs[input]));
  }
  return inputs;
}

static tv_status give_output(tv_py_state *state, const tv_call *call, int output, PyObject *array) {
  tv_tensor value = {0};
  if (!array || tv_py_to_tensor(state, array, call->node->outputs[output]->fact.type.dtype, &value) < 0) {
    return tv_py_catch();
  }
  tv_status status = tv_call_give(call, output, &value);
  tv_tensor_release(&value);
  return status;
}

typedef struct partition_run {
  tv_py_state *state;
  PyObject *compiled;
  const tv_call *call;
} partition_run;

static tv_status call_partition(void *context) {
  const partition_run *job = context;
  tv_py_state *state = job->state;
  const tv_call *call = job->call;
  PyObject *inputs = copy_inputs(state, call);
  PyObject *outputs = inputs ? PyObject_CallFunctionObjArgs(job->compiled, inputs, NULL) : NULL;
  tv_status status = outputs ? TV_OK : tv_py_catch();
  for (int output = 0; !status && output < call->output_count; output++) {
    status = give_output(state, call, output, PyList_GetItem(outputs, output));
  }
  Py_XDECREF(outputs);
  Py_XDECREF(inputs);
  return status;
}

static tv_status run(tv_delegate *delegate, void *compiled, const tv_call *call) {
  return tv_py_call_back(call_partition,
                         &(partition_run){((python_delegate *)delegate)->state, compiled, call});
}

static void release(tv_delegate *Py_UNUSED(delegate), void *compiled) {
  tv_py_release_object(compiled);
}

static void destroy(tv_delegate *delegate) {
  tv_py_release_object(((python_delegate *)delegate)->object);
  tv_free(delegate);
}

tv_status tv_py_delegate_create(tv_py_state *state, const char *name, PyObject *object,
                                tv_delegate **out_delegate) {
  static const tv_delegate_functions FUNCTIONS = {choose, compile, run, release, destroy, .runs_alone = true};
  python_delegate *delegate = tv_allocate(1, sizeof *delegate);
  if (!delegate) {
    return tv_out_of_memory();
  }
  tv_delegate_init(&delegate->base, name, &FUNCTIONS);
  delegate->state = state;
  delegate->object = Py_NewRef(object);
  *out_delegate = &delegate->base;
  return TV_OK;
}
