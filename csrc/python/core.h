// This folder is the extension tolva._core, and the only one that includes Python.h. Start with module.c, and
// then model.c. This file has what they all share: the module's state, and errors crossing between C and
// Python.
//
// C does what is hot or needs the engine. Argument handling and display are in python/tolva, whose classes
// derive from the types here or are called from here. Three lists say what the module is made of:
// types.def, functions.def and imports.def.
//
// Functions in this folder need the GIL and follow Python's convention, returning NULL or -1 with an
// exception set, unless they return a tv_status.
#pragma once

#include <Python.h>

#include "base/call_stack.h"
#include "base/region.h"
#include "tensor/dtype.h"

// For tables of methods and slots, which take functions of any signature.
#define TV_PY_METHOD(function) ((PyCFunction)(void (*)(void))(function))

typedef struct tv_py_state {
#define TV_PY_TYPE(name) PyTypeObject *name##_type;
#include "python/types.def"
#undef TV_PY_TYPE
#define TV_PY_IMPORT(field, module, name) PyObject *field;
#include "python/imports.def"
#undef TV_PY_IMPORT
  PyObject *dtypes[TV_DTYPE_COUNT];  // Filled on first use, by tv_py_dtype.
} tv_py_state;

#define TV_PY_TYPE(name) extern PyType_Spec tv_py_##name##_spec;
#include "python/types.def"
#undef TV_PY_TYPE
#define TV_PY_FUNCTIONS(name) extern PyMethodDef tv_py_##name##_functions[];
#include "python/functions.def"
#undef TV_PY_FUNCTIONS

// For one of the module's types or a subclass of one. A function gets it by PyModule_GetState(module).
tv_py_state *tv_py_state_of(PyTypeObject *type);
// Ends a tp_dealloc: frees the instance and drops its reference to its type.
void tv_py_free_instance(PyObject *self);

// Sets the exception that the status stands for, frees the status, and returns NULL.
PyObject *tv_py_raise(tv_py_state *state, tv_status status);
// Raises a LimitError and returns NULL, for code that has no state at hand.
PyObject *tv_py_no_memory(void);

// Returns 0 for success; otherwise raises and returns -1.
static inline int tv_py_check(tv_py_state *state, tv_status status) {
  if (status == TV_OK) {
    return 0;
  }
  tv_py_raise(state, status);
  return -1;
}

// Moves the pending exception into a status, from which tv_py_raise brings it back unchanged.
TV_NEVER_OK tv_status tv_py_catch(void);
// If the pending exception is a tolva.Error, puts "<text>: " before its message.
void tv_py_error_context(tv_py_state *state, const char *format, ...) TV_PRINTF(2);

// For the functions of tolva.h, which see to their stack.
TV_MUST_USE tv_status tv_py_without_gil(tv_work work, void *context);
// Lets go of the GIL for the work, and gives it a stack that is large enough. Work that recurses into bodies
// or runs kernels, but needs the GIL, calls tv_on_large_stack itself.
TV_MUST_USE tv_status tv_py_compute(tv_work work, void *context);
// Every call from the engine into Python goes through this, from any thread, with or without the GIL.
TV_MUST_USE tv_status tv_py_call_back(tv_work work, void *context);
// Drops a reference from any thread, with or without the GIL: a `release` for blobs and statuses.
void tv_py_release_object(void *object);

// Names from a model are any bytes. Those that are not UTF-8 cross as lone surrogates, and so come back.
PyObject *tv_py_text(const char *text);
// A bytes object for a str. Anything else is a TypeError, and a NUL inside is a ValueError.
PyObject *tv_py_encode_name(PyObject *name);
// The same, copied into the region. For an input's name, what cannot be one is an InputError.
int tv_py_read_name(tv_py_state *state, PyObject *name, tv_region *region, const char **out_name);
int tv_py_read_input_name(tv_py_state *state, PyObject *name, tv_region *region, const char **out_name);
int tv_py_read_names(tv_py_state *state, PyObject *tuple, tv_region *region, const char *const **out_names,
                     size_t *out_count);
// The name of the object's type, for messages.
tv_phrase tv_py_type_phrase(PyObject *object);

// Sends tv_log's messages to logging.getLogger("tolva").
void tv_py_connect_log(void);
