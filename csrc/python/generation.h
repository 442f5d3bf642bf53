// The objects behind tolva.Generator.
#pragma once

#include "generate/generator.h"
#include "python/runtime.h"

typedef struct tv_py_generator {
  PyObject ob_base;
  tv_py_state *state;
  tolva_generator *generator;
  tolva_model *models[2];  // The decoder, and the one for first tokens or NULL. They declare the inputs.
} tv_py_generator;

// While a call advances replies, it lays claim to them and to its profiler.
typedef struct tv_py_claim {
  tv_py_call *call;  // NULL if there is none.
  unsigned long thread;
} tv_py_claim;

typedef struct tv_py_reply {
  PyObject ob_base;
  tv_py_state *state;
  tolva_reply *reply;
  PyObject *on_logits;  // These two may be NULL.
  PyObject *should_stop;
  tv_py_claim claim;
} tv_py_reply;

typedef struct tv_py_profiler {
  PyObject ob_base;
  tv_py_state *state;
  tv_profiler profiler;
  tv_py_claim claim;
} tv_py_profiler;

// Fails if another call has the claim. It is given up by clearing its `call`.
int tv_py_lay_claim(tv_py_call *call, tv_py_claim *claim, const char *noun);
// Refuses to read what another thread's call is writing. That call's own hooks may read it.
int tv_py_check_claim(tv_py_state *state, const tv_py_claim *claim, const char *noun);

// The method Generator.start.
PyObject *tv_py_generator_start(const tv_py_generator *self, PyObject *positional, PyObject *keywords);
// A request's callbacks, whose `user` is the tv_py_reply.
bool tv_py_on_logits(void *reply, tolva_tokens tokens, float *logits, size_t vocabulary);
tolva_verdict tv_py_should_stop(void *reply, tolva_tokens tokens);

// None leaves the count as it is. What is no whole number of at least `least` is a ConfigError.
int tv_py_read_count(tv_py_state *state, const char *name, PyObject *object, int64_t least,
                     int64_t *out_count);
