// _core.Model: a tolva_model, with what Python shows of it. model_run.c has the methods that run it.
#include "python/options.h"
#include "python/runtime.h"
#include "python/shapes.h"
#include "python/source.h"

// Declares the members' types, and needs Python.h first.
#include <structmember.h>

PyObject *tv_py_tuple_of(tv_py_state *state, tv_py_item_maker make, const void *source, size_t count) {
  PyObject *tuple = PyTuple_New((Py_ssize_t)count);
  for (size_t index = 0; tuple && index < count; index++) {
    PyObject *item = make(state, source, index);
    if (!item || PyTuple_SetItem(tuple, (Py_ssize_t)index, item) < 0) {
      Py_CLEAR(tuple);
    }
  }
  return tuple;
}

static PyObject *input_name(tv_py_state *Py_UNUSED(state), const void *model, size_t index) {
  PyObject *name = tv_py_text(tolva_model_input(model, index)->name);
  if (name) {
    PyUnicode_InternInPlace(&name);  // A feed's literal keys are then found by their addresses.
  }
  return name;
}

static PyObject *output_name(tv_py_state *Py_UNUSED(state), const void *model, size_t index) {
  return tv_py_text(tolva_model_output(model, index)->name);
}

static PyObject *input_info(tv_py_state *state, const void *model, size_t index) {
  const tv_value *input = tv_api_main_variant(model)->graph->inputs.items[index];
  return tv_py_tensor_info(state, input->name, &input->fact.type);
}

static PyObject *output_info(tv_py_state *state, const void *model, size_t index) {
  return tv_py_tensor_info(state, tolva_model_output(model, index)->name,
                           &tv_api_main_variant(model)->output_types[index]);
}

static PyObject *infos(tv_py_state *state, tv_py_item_maker make, const tolva_model *model, size_t count) {
  PyObject *items = tv_py_tuple_of(state, make, model, count);
  return items ? PyObject_CallFunction(state->tensor_infos_class, "(N)", items) : NULL;
}

static PyObject *producer(const tv_value *value) {
  return value->producer ? Py_BuildValue("Ni", tv_py_text(value->producer->name), value->output_index)
                         : Py_NewRef(Py_None);
}

static PyObject *output_producer(tv_py_state *Py_UNUSED(state), const void *model, size_t index) {
  return producer(tv_api_main_variant(model)->graph->outputs.items[index].value);
}

// Takes over the model and the shapes, which may be NULL after an error.
static PyObject *wrap(tv_py_state *state, tolva_model *model, PyObject *shapes) {
  tv_py_model *self = shapes ? (tv_py_model *)PyType_GenericAlloc(state->model_type, 0) : NULL;
  if (!self) {
    tolva_model_release(model);
    Py_XDECREF(shapes);
    return NULL;
  }
  const size_t input_count = tolva_model_input_count(model);
  const size_t output_count = tolva_model_output_count(model);
  self->state = state;
  self->model = model;
  self->shapes = shapes;
  self->inputs = infos(state, input_info, model, input_count);
  self->outputs = self->inputs ? infos(state, output_info, model, output_count) : NULL;
  self->input_names = self->outputs ? tv_py_tuple_of(state, input_name, model, input_count) : NULL;
  self->output_names = self->input_names ? tv_py_tuple_of(state, output_name, model, output_count) : NULL;
  self->producers = self->output_names ? tv_py_tuple_of(state, output_producer, model, output_count) : NULL;
  if (!self->producers) {
    Py_CLEAR(self);
  }
  return (PyObject *)self;
}

// One of `path` and `graph` is set.
typedef struct loading {
  tolva_runtime *runtime;
  const char *path;
  tv_graph *graph;
  const tolva_model_options *options;
  tolva_model *model;
} loading;

static tv_status load(void *context) {
  loading *job = context;
  return job->path ? tolva_model_load(job->runtime, job->path, job->options, &job->model)
                   : tv_api_load_graph(job->runtime, job->graph, job->options, &job->model);
}

// Bytes go by way of a graph, which holds on to them: a delegate may keep a part of it even if the build
// fails.
static PyObject *model_new(PyTypeObject *type, PyObject *arguments, PyObject *keywords) {
  tv_py_state *state = tv_py_state_of(type);
  PyObject *source = NULL;
  tv_py_context *context = NULL;
  if (!PyArg_ParseTuple(arguments, "OO!", &source, state->context_type, &context)) {
    return NULL;
  }
  tv_py_options options;
  PyObject *path = NULL;
  loading job = {.runtime = context->runtime, .options = &options.model};
  const bool is_ready = tv_py_options_read(state, keywords, &options) == 0 &&
                        (tv_py_is_path(source) ? PyUnicode_FSConverter(source, (void *)&path) != 0
                                               : tv_py_load_source(state, source, &job.graph) == 0);
  job.path = path ? PyBytes_AsString(path) : NULL;
  tv_status status = tv_py_options_end(&options, is_ready ? tv_py_without_gil(load, &job) : tv_py_catch());
  Py_XDECREF(path);
  tv_graph_release(job.graph);
  if (status) {
    tolva_model_release(job.model);
    return tv_py_raise(state, status);
  }
  return wrap(state, job.model, options.shapes ? PyDict_Copy(options.shapes) : PyDict_New());
}

static PyObject *model_close(tv_py_model *self, PyObject *Py_UNUSED(unused)) {
  tolva_model *model = self->model;
  self->model = NULL;
  tolva_model_release(model);
  Py_RETURN_NONE;
}

static void model_dealloc(tv_py_model *self) {
  tolva_model_release(self->model);
  Py_XDECREF(self->shapes);
  Py_XDECREF(self->inputs);
  Py_XDECREF(self->outputs);
  Py_XDECREF(self->input_names);
  Py_XDECREF(self->output_names);
  Py_XDECREF(self->producers);
  Py_XDECREF(self->all_producers);
  tv_py_free_instance((PyObject *)self);
}

tolva_model *tv_py_model_retain(const tv_py_model *self) {
  if (!self->model) {
    tv_py_raise(self->state, tv_fail(TV_MODEL_ERROR, "the model is closed"));
  }
  return tolva_model_retain(self->model);
}

static PyObject *model_closed(const tv_py_model *self, void *Py_UNUSED(closure)) {
  return PyBool_FromLong(!self->model);
}

static PyObject *model_snapshot(const tv_py_model *self, PyObject *Py_UNUSED(unused)) {
  tolva_model *model = tv_py_model_retain(self);
  PyObject *capsule = model ? tv_py_graph_capsule(tv_api_main_variant(model)->model->source) : NULL;
  tolva_model_release(model);
  return capsule;
}

typedef struct resizing {
  tolva_model *model;
  const tolva_input_shape *shapes;
  size_t shape_count;
  tolva_model *resized;
} resizing;

static tv_status resize(void *context) {
  resizing *job = context;
  return tolva_model_resize(job->model, job->shapes, job->shape_count, &job->resized);
}

static PyObject *model_resize(const tv_py_model *self, PyObject *shapes) {
  tv_py_state *state = self->state;
  tv_region region = {0};
  resizing job = {.model = tv_py_model_retain(self)};
  const bool failed = !job.model ||
                      tv_py_read_shapes(state, shapes, &region, &job.shapes, &job.shape_count) < 0 ||
                      tv_py_check(state, tv_py_without_gil(resize, &job)) < 0;
  tv_region_free(&region);
  tolva_model_release(job.model);
  return failed ? NULL : wrap(state, job.resized, PyNumber_Or(self->shapes, shapes));
}

static PyObject *planned_step(tv_py_state *state, const void *plan, size_t index) {
  return tv_py_step(state, ((const tolva_plan *)plan)->steps[index]);
}

static PyObject *model_plan(const tv_py_model *self, PyObject *Py_UNUSED(unused)) {
  tolva_model *model = tv_py_model_retain(self);
  tolva_plan *plan = NULL;
  const bool failed = !model || tv_py_check(self->state, tolva_model_plan(model, &plan)) < 0;
  tolva_model_release(model);
  PyObject *steps = failed ? NULL : tv_py_tuple_of(self->state, planned_step, plan, plan->step_count);
  PyObject *fields =
      steps ? Py_BuildValue("Nnnnn", steps, (Py_ssize_t)plan->arena_bytes, (Py_ssize_t)plan->live_bytes,
                            (Py_ssize_t)plan->weight_bytes, (Py_ssize_t)plan->original_bytes)
            : NULL;
  tolva_plan_release(plan);
  return fields;
}

// Clears the dict after an error.
static void put_producer(PyObject **dict, const char *name, const tv_value *value) {
  PyObject *key = *dict ? tv_py_text(name) : NULL;
  PyObject *item = key ? producer(value) : NULL;
  if (!item || PyDict_SetItem(*dict, key, item) < 0) {
    Py_CLEAR(*dict);
  }
  Py_XDECREF(key);
  Py_XDECREF(item);
}

static PyObject *index_producers(const tv_graph *graph) {
  PyObject *dict = PyDict_New();
  TV_FOR_EACH_NODE (node, graph) {
    for (int output = 0; output < node->output_count; output++) {
      if (node->outputs[output]) {
        put_producer(&dict, node->outputs[output]->name, node->outputs[output]);
      }
    }
  }
  for (size_t index = 0; index < graph->outputs.count; index++) {
    put_producer(&dict, graph->outputs.items[index].name, graph->outputs.items[index].value);
  }
  return dict;
}

static PyObject *model_is_rounded(tv_py_model *self, void *Py_UNUSED(closure)) {
  tolva_model *model = tv_py_model_retain(self);
  PyObject *answer = model ? PyBool_FromLong(tv_api_main_variant(model)->model->is_rounded) : NULL;
  tolva_model_release(model);
  return answer;
}

static PyObject *model_all_producers(tv_py_model *self, void *Py_UNUSED(closure)) {
  if (self->all_producers) {
    return Py_NewRef(self->all_producers);
  }
  tolva_model *model = tv_py_model_retain(self);
  PyObject *dict = model ? index_producers(tv_api_main_variant(model)->model->source) : NULL;
  tolva_model_release(model);
  if (!self->all_producers) {  // Another thread may have got there meanwhile.
    self->all_producers = Py_XNewRef(dict);
  }
  return dict;
}

static PyMethodDef model_methods[] = {
    {"run", TV_PY_METHOD(tv_py_model_run), METH_O,
     "run(feed, /)\n--\n\nA Result; or None unless the feed is a dict, list or tuple of exactly the inputs."},
    {"run_with", TV_PY_METHOD(tv_py_model_run_with), METH_VARARGS,
     "run_with(feed, outputs, out, before, after, timeout, stop, /)\n--\n\n"
     "A tuple of the outputs. A negative timeout is none, and setting the byte in `stop` ends the run."},
    {"profile", TV_PY_METHOD(tv_py_model_profile), METH_VARARGS,
     "profile(feed, runs, /)\n--\n\nEach step with its result's shape, and the clock's readings as doubles."},
    {"resize", TV_PY_METHOD(model_resize), METH_O,
     "resize(shapes, /)\n--\n\nA second model with these shapes, which shares the weights."},
    {"plan", TV_PY_METHOD(model_plan), METH_NOARGS, "plan()\n--\n\nThe fields of a Plan."},
    {"_snapshot", TV_PY_METHOD(model_snapshot), METH_NOARGS,
     "_snapshot()\n--\n\nThe source graph's capsule."},
    {"close", TV_PY_METHOD(model_close), METH_NOARGS, "close()\n--\n\nLets go of the graph and the weights."},
    {0},
};

#define MEMBER(name) {#name, T_OBJECT, offsetof(tv_py_model, name), READONLY, NULL}
static PyMemberDef model_members[] = {
    MEMBER(shapes),
    MEMBER(inputs),
    MEMBER(outputs),
    MEMBER(input_names),
    MEMBER(output_names),
    MEMBER(producers),
    {0},
};

static PyGetSetDef model_properties[] = {
    {.name = "closed", .get = (getter)model_closed},
    {.name = "is_rounded", .get = (getter)model_is_rounded},
    {.name = "all_producers", .get = (getter)model_all_producers},
    {0},
};

PyType_Spec tv_py_model_spec = {
    .name = "tolva._core.Model",
    .basicsize = sizeof(tv_py_model),
    .flags = Py_TPFLAGS_DEFAULT,
    .slots = (PyType_Slot[]){{Py_tp_new, (void *)model_new},
                             {Py_tp_dealloc, (void *)model_dealloc},
                             {Py_tp_methods, model_methods},
                             {Py_tp_members, model_members},
                             {Py_tp_getset, model_properties},
                             {0}},
};
