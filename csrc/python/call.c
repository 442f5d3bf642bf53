// One call from Python: its operands, the time without the GIL, and what may cut that short.
#include <pthread.h>
#include <unistd.h>

#ifdef __linux__
#include <sys/syscall.h>
#endif

#include "base/clock.h"
#include "python/runtime.h"
#include "python/values.h"

// Prompt for a person who pressed Ctrl-C, and rare enough that waiting for the GIL costs a run little.
#define SECONDS_BETWEEN_SIGNAL_CHECKS 0.04
// A check in the middle of a parallel loop holds up the workers, so it waits this long for the loop's end.
#define SECONDS_OF_GRACE 0.01

PyObject *tv_py_raise_closed(tv_py_state *state) {
  return tv_py_raise(state, tv_fail(TV_MODEL_ERROR, "the model is closed"));
}

int tv_py_call_begin(tv_py_call *call, const tv_py_variant *variant) {
  call->state = variant->state;
  call->variant = NULL;
  call->before = call->after = call->step = call->step_inputs = NULL;
  call->timeout = -1;
  call->stop = NULL;
  call->region = tv_region_over(call->buffer, sizeof call->buffer);
  if (!variant->variant) {
    tv_py_raise_closed(call->state);
    return -1;
  }
  const tv_graph *graph = variant->variant->graph;
  call->inputs = TV_REGION_NEW(&call->region, tv_tensor, graph->inputs.count + graph->outputs.count);
  call->owners = TV_REGION_NEW(&call->region, PyObject *, graph->inputs.count);
  if (!call->inputs || !call->owners) {
    return tv_py_check(call->state, tv_out_of_memory());
  }
  call->outputs = call->inputs + graph->inputs.count;
  call->variant = tv_variant_retain(variant->variant);
  return 0;
}

int tv_py_call_feed(tv_py_call *call, size_t input, PyObject *object) {
  const tv_value *declared = call->variant->graph->inputs.items[input];
  Py_INCREF(object);  // Converting it may run code that empties the feed.
  int result =
      tv_py_to_value(call->state, object, &declared->fact.type, &call->inputs[input], &call->owners[input]);
  Py_DECREF(object);
  if (result < 0) {
    tv_py_error_context(call->state, "input '%s'", declared->name);
    return -1;
  }
  return tv_py_check(call->state, tv_input_check(declared, &call->inputs[input]));
}

void tv_py_call_watch(tv_py_call *call, PyObject *before, PyObject *after, double timeout) {
  call->before = before == Py_None ? NULL : before;
  call->after = after == Py_None ? NULL : after;
  call->timeout = timeout;
}

// Python runs signal handlers on no other thread.
static bool is_main_thread(void) {
#if defined(__linux__)
  return syscall(SYS_gettid) == getpid();
#elif defined(__APPLE__)
  return pthread_main_np();
#else
  return true;
#endif
}

static tv_status run_handlers(void *Py_UNUSED(context)) {
  return PyErr_CheckSignals() < 0 ? tv_py_catch() : TV_OK;
}

// A handler is any Python code: it may switch greenlets, which lends this stack to another.
static tv_status check_signals(tv_py_call *call) {
  tv_team_pause(&call->session.team);
  tv_status status = tv_py_call_back(run_handlers, NULL);
  tv_team_resume(&call->session.team);
  return status;
}

static tv_status poll_call(void *context) {
  tv_py_call *call = context;
  if (call->stop && __atomic_load_n(call->stop, __ATOMIC_RELAXED)) {
    return tv_fail(TV_STOPPED, "the run was told to terminate");
  }
  double now = tv_clock_now();
  if (call->timeout >= 0 && now >= call->deadline) {
    return tv_fail(TV_STOPPED, "the run took longer than its timeout of %g seconds", call->timeout);
  }
  // The first poll only starts the clock, which a short run then never reads.
  if (call->next_signal_check == 0) {
    call->next_signal_check = now + SECONDS_BETWEEN_SIGNAL_CHECKS;
  }
  if (now < call->next_signal_check + (call->session.team.is_sharing ? SECONDS_OF_GRACE : 0)) {
    return TV_OK;
  }
  tv_status status = is_main_thread() ? check_signals(call) : TV_OK;
  call->next_signal_check = tv_clock_now() + SECONDS_BETWEEN_SIGNAL_CHECKS;
  return status;
}

static void raise_stopped(const tv_py_call *call, tv_status status) {
  PyObject *step = tv_py_step(call->state, &call->session.run.failed_step);
  PyObject *error = step ? PyObject_CallFunction(call->state->make_error, "sN", "Stopped",
                                                 tv_py_text(tv_status_message(status)))
                         : NULL;
  if (error && PyObject_SetAttrString(error, "step", step) == 0) {
    PyErr_SetObject((PyObject *)Py_TYPE(error), error);
  }
  Py_XDECREF(error);
  Py_XDECREF(step);
  tv_status_free(status);
}

typedef struct computation {
  tv_py_call *call;
  tv_work work;
  void *context;
} computation;

static tv_status compute_in_session(void *context) {
  const computation *job = context;
  tv_py_call *call = job->call;
  tv_session_begin(&call->session, call->variant->model);
  call->session.team.poll = poll_call;
  call->session.team.poll_context = call;
  if (call->before || call->after) {
    tv_py_call_observe(call);
  }
  tv_status status = job->work(job->context);
  tv_session_end(&call->session);
  return status;
}

int tv_py_call_compute(tv_py_call *call, tv_work work, void *context) {
  call->deadline = call->timeout >= 0 ? tv_clock_now() + call->timeout : 0;
  call->next_signal_check = 0;
  tv_status status = tv_py_compute(compute_in_session, &(computation){call, work, context});
  if (status && tv_status_code(status) == TV_STOPPED && call->session.run.failed_step.node) {
    raise_stopped(call, status);
    return -1;
  }
  return tv_py_check(call->state, status);
}

static PyObject *take_outputs(const tv_py_call *call, PyObject *given) {
  Py_ssize_t count = (Py_ssize_t)call->variant->graph->outputs.count;
  PyObject *values = PyTuple_New(count);
  for (Py_ssize_t index = 0; values && index < count; index++) {
    PyObject *array = given ? PyTuple_GetItem(given, index) : Py_None;
    PyObject *value =
        array != Py_None ? Py_NewRef(array) : tv_py_take_value(call->state, &call->outputs[index]);
    if (!value || PyTuple_SetItem(values, index, value) < 0) {
      Py_CLEAR(values);
    }
  }
  return values;
}

// Fills the slots directly: running an __init__ would cost as much as all the rest of a small call.
PyObject *tv_py_call_result(tv_py_call *call, const tv_py_variant *variant, PyObject *given) {
  PyObject *values = take_outputs(call, given);
  PyObject *result = values ? PyType_GenericAlloc((PyTypeObject *)call->state->result_class, 0) : NULL;
  PyObject *fields[] = {values, variant->output_names, variant->producers};
  for (size_t index = 0; result && index < TV_COUNT_OF(fields); index++) {
    PyObject *name = PyTuple_GetItem(call->state->result_fields, (Py_ssize_t)index);
    if (!name || PyObject_GenericSetAttr(result, name, fields[index]) < 0) {
      Py_CLEAR(result);
    }
  }
  Py_XDECREF(values);
  return result;
}

void tv_py_call_end(tv_py_call *call) {
  if (call->variant) {
    const tv_graph *graph = call->variant->graph;
    for (size_t index = 0; index < graph->inputs.count; index++) {
      tv_tensor_release(&call->inputs[index]);
      Py_XDECREF(call->owners[index]);
    }
    for (size_t index = 0; index < graph->outputs.count; index++) {
      tv_tensor_release(&call->outputs[index]);
    }
    tv_variant_release(call->variant);
  }
  Py_XDECREF(call->step);
  Py_XDECREF(call->step_inputs);
  tv_region_free(&call->region);
}
