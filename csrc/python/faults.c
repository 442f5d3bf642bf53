// Lets tests make an allocation fail, and see that nothing leaks.
#include "base/memory.h"
#include "python/core.h"

static PyObject *fail_allocation(PyObject *Py_UNUSED(module), PyObject *argument) {
  const long long count = PyLong_AsLongLong(argument);
  return PyErr_Occurred() ? NULL : PyLong_FromLongLong(tv_memory_fail_after(count));
}

static PyObject *live_blocks(PyObject *Py_UNUSED(module), PyObject *Py_UNUSED(unused)) {
  return PyLong_FromLongLong(tv_memory_live_blocks());
}

PyMethodDef tv_py_fault_functions[] = {
    {"fail_allocation", fail_allocation, METH_O,
     "fail_allocation(after, /)\n--\n\nFails one allocation after that many, or none if it is negative. "
     "Returns "
     "what was left of the previous count."},
    {"live_blocks", live_blocks, METH_NOARGS,
     "live_blocks()\n--\n\nHow many blocks the engine has on the heap."},
    {0},
};
