// The runtime's objects, and one call from Python into it.
#pragma once

#include "python/core.h"
#include "runtime/model.h"

typedef struct tv_py_context {
  PyObject ob_base;
  tv_context *context;
} tv_py_context;

// From a list of (name, what, fp16): an OpenCL backend, a Delegate, or None for a plugin's. Release the
// devices also after a failure.
int tv_py_read_devices(tv_py_state *state, PyObject *entries, tv_devices *devices);
TV_MUST_USE tv_status tv_py_delegate_create(tv_py_state *state, const char *name, PyObject *object,
                                            tv_delegate **out_delegate);

typedef struct tv_py_variant {
  PyObject ob_base;
  tv_py_state *state;
  tv_variant *variant;     // NULL once closed.
  PyObject *input_names;   // A tuple.
  PyObject *output_names;  // A tuple.
  PyObject *producers;     // For each output: its node's name and its place among that node's, or None.
} tv_py_variant;

// Takes over the reference to the variant.
PyObject *tv_py_variant_create(tv_py_state *state, tv_variant *variant);
// Always NULL, with a ModelError set.
PyObject *tv_py_raise_closed(tv_py_state *state);
// A tolva.Step.
PyObject *tv_py_step(tv_py_state *state, const tv_step_info *step);

// Enough for the operands of most models, which then never reach the heap.
#define TV_PY_CALL_BYTES 4096

// A call goes through tv_py_call_begin, tv_py_call_feed for each input, and tv_py_call_end. It computes
// in tv_py_call_compute, without the GIL.
typedef struct tv_py_call {
  tv_py_state *state;
  tv_variant *variant;  // A reference of the call's own, so the model may be closed meanwhile.
  tv_tensor *inputs;
  PyObject **owners;  // Of the inputs' memory.
  tv_tensor *outputs;
  tv_session session;

  PyObject *before;
  PyObject *after;
  double timeout;
  const char *stop;  // Optional: a byte that any thread may set, to end the run.
  tv_observer observer;
  PyObject *step;         // That the hooks are being shown,
  PyObject *step_inputs;  // and its inputs as they were before it ran.
  double deadline;
  double next_signal_check;
  tv_region region;
  _Alignas(16) char buffer[TV_PY_CALL_BYTES];
} tv_py_call;

// End the call even if this fails.
int tv_py_call_begin(tv_py_call *call, const tv_py_variant *variant);
int tv_py_call_feed(tv_py_call *call, size_t input, PyObject *object);
// Optional. The hooks are borrowed, and may be None. The timeout is in seconds, and negative for none.
void tv_py_call_watch(tv_py_call *call, PyObject *before, PyObject *after, double timeout);
// The work has the call's session. Its error is raised.
int tv_py_call_compute(tv_py_call *call, tv_work work, void *context);
void tv_py_call_end(tv_py_call *call);

// Sets the call's observer to one that calls its hooks.
void tv_py_call_observe(tv_py_call *call);
// A tolva.Result of the call's outputs. `given` is NULL, or a tuple with each array that was written into.
PyObject *tv_py_call_result(tv_py_call *call, const tv_py_variant *variant, PyObject *given);
