// One call from Python: its operands, the time without the GIL, and the signals that may cut that short.
#include <pthread.h>
#include <unistd.h>

#ifdef __linux__
#include <sys/syscall.h>
#endif

#include "python/runtime.h"
#include "python/values.h"

// Python runs signal handlers on no other thread.
static bool ask_if_main_thread(void) {
#if defined(__linux__)
  return syscall(SYS_gettid) == getpid();
#elif defined(__APPLE__)
  return pthread_main_np();
#else
  return true;
#endif
}

// The answer changes only for a thread that forks.
static bool is_main_thread(void) {
  static _Thread_local struct {
    unsigned generation;
    bool is_main;
  } known;
  const unsigned generation = tv_fork_generation();
  if (known.generation != generation) {
    known.generation = generation;
    known.is_main = ask_if_main_thread();
  }
  return known.is_main;
}

static tv_status run_handlers(void *Py_UNUSED(context)) {
  return PyErr_CheckSignals() < 0 ? tv_py_catch() : TV_OK;
}

static bool keep_going(void *context) {
  tv_py_call *call = context;
  if (call->raised || (call->stop && __atomic_load_n(call->stop, __ATOMIC_RELAXED))) {
    return false;
  }
  call->raised = is_main_thread() ? tv_py_call_back(run_handlers, NULL) : TV_OK;
  return !call->raised;
}

void tv_py_call_init(tv_py_call *call, tv_py_state *state) {
  call->state = state;
  call->model = NULL;
  call->input_count = call->output_count = 0;
  call->options = (tolva_run_options){
      .size = sizeof call->options, .keep_going = is_main_thread() ? keep_going : NULL, .user = call};
  call->step = call->step_inputs = NULL;
  call->unconverted = NULL;
  call->stop = NULL;
  call->defers_weights = false;
  call->raised = TV_OK;
  call->region = tv_region_over(call->buffer, sizeof call->buffer);
}

int tv_py_call_begin(tv_py_call *call, const tv_py_model *model) {
  tv_py_call_init(call, model->state);
  call->model = tv_py_model_retain(model);
  return call->model ? 0 : -1;
}

// Pointers to that many zeroed arrays, or NULL.
static tolva_array **blank_arrays(tv_region *region, size_t count) {
  tolva_array *arrays = tv_region_allocate(region, count, sizeof(tolva_array) + sizeof(tolva_array *));
  tolva_array **pointers = arrays ? (tolva_array **)(arrays + count) : NULL;
  for (size_t index = 0; pointers && index < count; index++) {
    pointers[index] = &arrays[index];
  }
  return pointers;
}

int tv_py_call_take_inputs(tv_py_call *call, size_t count) {
  call->inputs = blank_arrays(&call->region, count);
  call->owners = TV_REGION_NEW(&call->region, PyObject *, count);
  if (!call->inputs || !call->owners) {
    return tv_py_check(call->state, tv_out_of_memory());
  }
  call->input_count = count;
  return 0;
}

int tv_py_call_feed(tv_py_call *call, size_t index, const tv_value *declared, PyObject *object) {
  Py_INCREF(object);  // Converting it may run code that empties the feed.
  int result = tv_py_to_value(call->state, object, &declared->fact.type, &call->inputs[index]->value,
                              &call->owners[index]);
  Py_DECREF(object);
  if (result < 0) {
    tv_py_error_context(call->state, "input '%s'", declared->name);
  }
  return result;
}

static int feed_item(tv_py_call *call, size_t index, PyObject *item, const char **out_name) {
  if (tv_py_read_input_name(call->state, PyTuple_GetItem(item, 0), &call->region, out_name) < 0) {
    return -1;
  }
  // The run will refuse a name that the model lacks.
  const tv_value *declared = tv_api_find_input(call->model, *out_name);
  if (!declared || tv_py_call_feed(call, index, declared, PyTuple_GetItem(item, 1)) == 0) {
    return 0;
  }
  if (!PyErr_ExceptionMatches(call->state->error_class)) {
    return -1;
  }
  call->unconverted[index] = tv_py_catch();
  tv_tensor_release(&call->inputs[index]->value);
  call->inputs[index]->value = (tv_tensor){0};
  return 0;
}

int tv_py_call_feed_named(tv_py_call *call, PyObject *feed) {
  PyObject *items = PyDict_Items(feed);
  if (!items) {
    return -1;
  }
  const size_t count = (size_t)PyList_Size(items);
  const char **names = TV_REGION_NEW(&call->region, const char *, count);
  call->options.input_names = names;
  call->unconverted = TV_REGION_NEW(&call->region, tv_status, count);
  const bool has_room = names && call->unconverted;
  int result = has_room ? tv_py_call_take_inputs(call, count) : tv_py_check(call->state, tv_out_of_memory());
  for (size_t index = 0; has_room && result == 0 && index < count; index++) {
    result = feed_item(call, index, PyList_GetItem(items, (Py_ssize_t)index), &names[index]);
  }
  Py_DECREF(items);
  return result;
}

int tv_py_call_want(tv_py_call *call, size_t count, PyObject *names) {
  if (names != Py_None &&
      tv_py_read_names(call->state, names, &call->region, &call->options.output_names, &count) < 0) {
    return -1;
  }
  call->outputs = blank_arrays(&call->region, count);
  call->output_count = call->outputs ? count : 0;
  return tv_py_check(call->state, call->outputs ? TV_OK : tv_out_of_memory());
}

void tv_py_call_watch(tv_py_call *call, PyObject *before, PyObject *after, double timeout, PyObject *stop) {
  tolva_run_options *options = &call->options;
  call->before = before == Py_None ? NULL : before;
  call->after = after == Py_None ? NULL : after;
  // Both hooks are shown the inputs, which can be read only before the step.
  options->before = call->before || call->after ? tv_py_before_step : NULL;
  options->after = call->after ? tv_py_after_step : NULL;
  options->timeout = timeout < 0 ? 0 : timeout == 0 ? -1 : timeout;
  if (PyByteArray_Check(stop)) {
    call->stop = PyByteArray_AsString(stop);
    options->keep_going = keep_going;
  }
}

static void raise_stopped(tv_py_state *state, tolva_error *stop) {
  PyObject *step = tv_py_step(state, tolva_error_step(stop));
  PyObject *error =
      step ? PyObject_CallFunction(state->make_error, "sN", "Stopped", tv_py_text(tolva_error_message(stop)))
           : NULL;
  if (error && PyObject_SetAttrString(error, "step", step) == 0) {
    PyErr_SetObject((PyObject *)Py_TYPE(error), error);
  }
  Py_XDECREF(error);
  Py_XDECREF(step);
  tolva_error_release(stop);
}

// Where Python's own exception is kept, if the error is only the API's echo of it. Otherwise NULL.
static tv_status *cause_of(tv_py_call *call, const tolva_error *error) {
  const tolva_array *refused = error && call->unconverted ? tv_api_refused_input(error) : NULL;
  for (size_t index = 0; refused && index < call->input_count; index++) {
    if (call->inputs[index] == refused && call->unconverted[index]) {
      return &call->unconverted[index];
    }
  }
  return call->raised ? &call->raised : NULL;
}

int tv_py_call_compute(tv_py_call *call, tv_work work, void *context) {
  tolva_error *error = tv_py_without_gil(work, context);
  tv_status *cause = cause_of(call, error);
  if (cause) {
    tolva_error_release(error);
    error = *cause;
    *cause = TV_OK;
  }
  if (error && tolva_error_code(error) == TOLVA_ERROR_STOPPED && tolva_error_step(error)) {
    raise_stopped(call->state, error);
    return -1;
  }
  return tv_py_check(call->state, error);
}

PyObject *tv_py_call_outputs(const tv_py_call *call, PyObject *given) {
  PyObject *values = PyTuple_New((Py_ssize_t)call->output_count);
  for (Py_ssize_t index = 0; values && index < (Py_ssize_t)call->output_count; index++) {
    PyObject *array = given != Py_None ? PyTuple_GetItem(given, index) : Py_None;
    PyObject *value =
        array != Py_None ? Py_NewRef(array) : tv_py_take_value(call->state, &call->outputs[index]->value);
    if (!value || PyTuple_SetItem(values, index, value) < 0) {
      Py_CLEAR(values);
    }
  }
  return values;
}

void tv_py_call_end(tv_py_call *call) {
  for (size_t index = 0; index < call->input_count; index++) {
    tv_tensor_release(&call->inputs[index]->value);
    Py_XDECREF(call->owners[index]);
    if (call->unconverted) {
      tv_status_free(call->unconverted[index]);
    }
  }
  for (size_t index = 0; index < call->output_count; index++) {
    tv_tensor_release(&call->outputs[index]->value);
  }
  Py_XDECREF(call->step);
  Py_XDECREF(call->step_inputs);
  tolva_model_release(call->model);
  tv_region_free(&call->region);
}
