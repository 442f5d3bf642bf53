// What this build of the engine can use on this processor.
#include "base/cpu.h"
#include "cpu/micro/micro.h"
#include "include/tolva/tolva.h"
#include "python/core.h"

static PyObject *list_names(const char *(*name_at)(int index)) {
  PyObject *names = PyList_New(0);
  for (int index = 0; names && name_at(index); index++) {
    PyObject *name = PyUnicode_FromString(name_at(index));
    if (!name || PyList_Append(names, name) < 0) {
      Py_CLEAR(names);
    }
    Py_XDECREF(name);
  }
  return names;
}

static PyObject *isa(PyObject *Py_UNUSED(module), PyObject *Py_UNUSED(unused)) {
  return PyUnicode_FromString(tv_micro_get()->name);
}

static PyObject *isas(PyObject *Py_UNUSED(module), PyObject *Py_UNUSED(unused)) {
  return list_names(tv_cpu_isa_name);
}

static PyObject *cpu_features(PyObject *Py_UNUSED(module), PyObject *Py_UNUSED(unused)) {
  return list_names(tv_cpu_feature_name);
}

static PyObject *version(PyObject *Py_UNUSED(module), PyObject *Py_UNUSED(unused)) {
  return PyUnicode_FromString(tolva_version());
}

PyMethodDef tv_py_build_functions[] = {
    {"version", version, METH_NOARGS, "version()\n--\n\nAs tolva.h has it."},
    {"isa", isa, METH_NOARGS, "isa()\n--\n\nThe kernel table in use."},
    {"isas", isas, METH_NOARGS, "isas()\n--\n\nThe kernel tables that this processor runs, fastest first."},
    {"cpu_features", cpu_features, METH_NOARGS,
     "cpu_features()\n--\n\nThe processor's features that are in use."},
    {0},
};
