// Python's keyword arguments as the options of a model.
#pragma once

#include "include/tolva/tolva.h"
#include "python/core.h"

// It borrows from the arguments.
typedef struct tv_py_options {
  tolva_model_options model;
  PyObject *shapes;  // The dict, or NULL.
  PyObject *warn;
  tv_status raised;  // By `warn`.
  tv_region region;
} tv_py_options;

// Takes those that _core.pyi lists as _Options. End the options even if this fails.
int tv_py_options_read(tv_py_state *state, PyObject *keywords, tv_py_options *options);
// Frees them. Gives the exception of `warn` if there was one, and otherwise `status`.
TV_MUST_USE tv_status tv_py_options_end(tv_py_options *options, tv_status status);

// From a dict of shapes by name.
int tv_py_read_shapes(tv_py_state *state, PyObject *dict, tv_region *region,
                      const tolva_input_shape **out_shapes, size_t *out_count);
