// What this build of the engine can use on this processor.
#include "cpu/micro/micro.h"
#include "python/core.h"

static PyObject *isa(PyObject *Py_UNUSED(module), PyObject *Py_UNUSED(unused)) {
  return PyUnicode_FromString(tv_micro_get()->name);
}

static PyObject *isas(PyObject *Py_UNUSED(module), PyObject *Py_UNUSED(unused)) {
  const tv_micro *tables[TV_MICRO_MAX_TABLES];
  int count = tv_micro_list(tables);
  PyObject *names = PyList_New(count);
  for (int i = 0; names && i < count; i++) {
    PyObject *name = PyUnicode_FromString(tables[i]->name);
    if (!name || PyList_SetItem(names, i, name) < 0) {
      Py_CLEAR(names);
    }
  }
  return names;
}

PyMethodDef tv_py_build_functions[] = {
    {"isa", isa, METH_NOARGS, "isa()\n--\n\nThe kernel table in use."},
    {"isas", isas, METH_NOARGS, "isas()\n--\n\nThe kernel tables that this processor runs, fastest first."},
    {0},
};
