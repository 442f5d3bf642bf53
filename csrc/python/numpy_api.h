// NumPy's C API. Its table of functions is defined by module.c, and shared by all other files.
#pragma once

#include <Python.h>

#define PY_ARRAY_UNIQUE_SYMBOL tv_py_numpy_api
#ifndef TV_PY_DEFINE_NUMPY_API
#define NO_IMPORT_ARRAY
#endif
#include <numpy/arrayobject.h>
