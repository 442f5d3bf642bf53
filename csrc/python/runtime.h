// The objects that wrap tolva.h's handles, and one call from Python through that API.
#pragma once

#include "api/binding.h"
#include "python/core.h"

typedef struct tv_py_context {
  PyObject ob_base;
  tolva_runtime *runtime;
} tv_py_context;

TV_MUST_USE tv_status tv_py_delegate_create(tv_py_state *state, const char *name, PyObject *object,
                                            tv_delegate **out_delegate);

typedef struct tv_py_model {
  PyObject ob_base;
  tv_py_state *state;
  tolva_model *model;       // NULL once closed.
  PyObject *shapes;         // The dict of those that were declared.
  PyObject *inputs;         // TensorInfos.
  PyObject *outputs;        // TensorInfos.
  PyObject *input_names;    // A tuple.
  PyObject *output_names;   // A tuple.
  PyObject *producers;      // For each output: its node's name and its place among that node's, or None.
  PyObject *all_producers;  // The same for every tensor, by name; NULL until it is needed.
} tv_py_model;

// A reference of the caller's own, so that another thread may close the model meanwhile. NULL, with a
// ModelError set, if it is closed already.
tolva_model *tv_py_model_retain(const tv_py_model *self);

// The methods of _core.Model that run it.
PyObject *tv_py_model_run(const tv_py_model *self, PyObject *feed);
PyObject *tv_py_model_run_with(const tv_py_model *self, PyObject *arguments);
PyObject *tv_py_model_profile(const tv_py_model *self, PyObject *arguments);
// What that returns, for runs with a state unless it is NULL. The feed is a dict.
PyObject *tv_py_profile(const tv_py_model *self, tolva_state *state, PyObject *feed, int runs);

// Makes one item of a tuple from the source that tv_py_tuple_of passes on.
typedef PyObject *(*tv_py_item_maker)(tv_py_state *state, const void *source, size_t index);
PyObject *tv_py_tuple_of(tv_py_state *state, tv_py_item_maker make, const void *source, size_t count);

// A tolva.Step with the shape of its result, as a tolva.Profile takes them.
PyObject *tv_py_profiled_step(tv_py_state *state, const tolva_step *step, const tv_tensor *result);
// Clock readings as bytes, for the same.
PyObject *tv_py_readings(const double *times, size_t count);
// A tolva.Step.
PyObject *tv_py_step(tv_py_state *state, const tolva_step *step);

// Enough for the operands of most models, which then never reach the heap.
#define TV_PY_CALL_BYTES 4096

// Python's objects as the arguments of tolva_model_run or tolva_state_run. A call begins, gets its inputs and
// room for its outputs, perhaps is watched, computes, and ends.
typedef struct tv_py_call {
  tv_py_state *state;
  tolva_model *model;
  tolva_array **inputs;
  size_t input_count;
  tolva_array **outputs;
  size_t output_count;
  tolva_run_options options;
  bool defers_weights;  // Hooks get their inputs as LazyInputs.

  // Private.
  PyObject **owners;       // Of the inputs' memory.
  tv_status *unconverted;  // For each input of a named feed: why it has no value. Otherwise NULL.
  PyObject *before;
  PyObject *after;
  const char *stop;
  PyObject *step;         // That the hooks are being shown,
  PyObject *step_inputs;  // and its inputs as they were before it ran.
  tv_status raised;       // The exception of a hook or a signal handler.
  tv_region region;
  _Alignas(16) char buffer[TV_PY_CALL_BYTES];
} tv_py_call;

// End the call even if this fails.
int tv_py_call_begin(tv_py_call *call, const tv_py_model *model);
// In place of that, for a call that has neither a model nor operands.
void tv_py_call_init(tv_py_call *call, tv_py_state *state);
// Makes room for that many inputs, by position. Each is then converted to the type that `declared` has.
int tv_py_call_take_inputs(tv_py_call *call, size_t count);
int tv_py_call_feed(tv_py_call *call, size_t index, const tv_value *declared, PyObject *object);
// In place of those two: takes a dict by name. A value that cannot be converted is an error only if the run
// turns out to need it.
int tv_py_call_feed_named(tv_py_call *call, PyObject *feed);
// Makes room for that many outputs, by position; or for those in `names`, a tuple, unless that is None.
int tv_py_call_want(tv_py_call *call, size_t count, PyObject *names);
// The objects are borrowed, and may be None. The timeout is in seconds, and negative for none. `stop` is a
// bytearray whose first byte any thread may set, to end the run.
void tv_py_call_watch(tv_py_call *call, PyObject *before, PyObject *after, double timeout, PyObject *stop);
// The work makes the API's call, without the GIL. Its error is raised.
int tv_py_call_compute(tv_py_call *call, tv_work work, void *context);
// A tuple of the outputs. `given` is None, or a tuple with each array that was written into, or None.
PyObject *tv_py_call_outputs(const tv_py_call *call, PyObject *given);
void tv_py_call_end(tv_py_call *call);

// The options' hooks, whose `user` is the call.
bool tv_py_before_step(void *call, const tolva_step *step);
bool tv_py_after_step(void *call, const tolva_step *step);
