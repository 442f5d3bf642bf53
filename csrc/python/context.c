// _core.Allocator and _core.Context, and what the machine offers them.
#include "base/topology.h"
#include "python/runtime.h"

typedef struct py_allocator {
  PyObject ob_base;
  tv_allocator *allocator;
} py_allocator;

static PyObject *allocator_new(PyTypeObject *type, PyObject *arguments, PyObject *Py_UNUSED(keywords)) {
  Py_ssize_t limit = 0;
  Py_ssize_t max_block = 0;
  if (!PyArg_ParseTuple(arguments, "nn", &limit, &max_block)) {
    return NULL;
  }
  py_allocator *self = (py_allocator *)PyType_GenericAlloc(type, 0);
  if (self && tv_py_check(tv_py_state_of(type),
                          tv_allocator_create((size_t)limit, (size_t)max_block, &self->allocator)) < 0) {
    Py_CLEAR(self);
  }
  return (PyObject *)self;
}

static void allocator_dealloc(PyObject *self) {
  tv_allocator_release(((py_allocator *)self)->allocator);
  tv_py_free_instance(self);
}

static PyObject *allocator_usage(const py_allocator *self, PyObject *Py_UNUSED(unused)) {
  tv_allocator_usage usage = tv_allocator_get_usage(self->allocator);
  return Py_BuildValue("{sNsNsNsNsN}", "in_use", PyLong_FromSize_t(usage.in_use), "peak",
                       PyLong_FromSize_t(usage.peak), "reserved", PyLong_FromSize_t(usage.reserved), "limit",
                       PyLong_FromSize_t(usage.limit), "max_block", PyLong_FromSize_t(usage.max_block));
}

static PyObject *allocator_trim(const py_allocator *self, PyObject *Py_UNUSED(unused)) {
  tv_allocator_trim(self->allocator);
  Py_RETURN_NONE;
}

static PyMethodDef allocator_methods[] = {
    {"usage", TV_PY_METHOD(allocator_usage), METH_NOARGS, "usage()\n--\n\nThe counts and limits, in bytes."},
    {"trim", TV_PY_METHOD(allocator_trim), METH_NOARGS,
     "trim()\n--\n\nFrees the blocks that are not in use."},
    {0},
};

PyType_Spec tv_py_allocator_spec = {
    .name = "tolva._core.Allocator",
    .basicsize = sizeof(py_allocator),
    .flags = Py_TPFLAGS_DEFAULT,
    .slots = (PyType_Slot[]){{Py_tp_new, (void *)allocator_new},
                             {Py_tp_dealloc, (void *)allocator_dealloc},
                             {Py_tp_methods, allocator_methods},
                             {0}},
};

static int read_cores(PyObject *tuple, int *out_cores, int *out_count) {
  *out_count = (int)Py_MIN(PyTuple_Size(tuple), TV_MAX_CORES);
  for (int index = 0; index < *out_count; index++) {
    if (!PyArg_Parse(PyTuple_GetItem(tuple, index), "i", &out_cores[index])) {
      return -1;
    }
  }
  return 0;
}

static PyObject *context_new(PyTypeObject *type, PyObject *arguments, PyObject *keywords) {
  static char *names[] = {"threads", "cores",    "parallel", "allocator", "devices",
                          "absent",  "cpu_fp16", "strict",   "provider",  NULL};
  tv_py_state *state = tv_py_state_of(type);
  int cores[TV_MAX_CORES];
  tv_context_options options = {.cores = cores};
  PyObject *core_tuple = NULL;
  int parallel = 0;
  PyObject *allocator = NULL;
  PyObject *devices = NULL;
  int cpu_fp16 = 0;
  int strict = 0;
  if (!PyArg_ParseTupleAndKeywords(arguments, keywords, "iO!pOO!zppz", names, &options.threads, &PyTuple_Type,
                                   &core_tuple, &parallel, &allocator, &PyList_Type, &devices,
                                   &options.devices.absent, &cpu_fp16, &strict, &options.provider) ||
      read_cores(core_tuple, cores, &options.core_count) < 0) {
    return NULL;
  }
  options.parallel = parallel;
  options.devices.cpu_fp16 = cpu_fp16;
  options.devices.strict = strict;
  if (PyObject_TypeCheck(allocator, state->allocator_type)) {
    options.allocator = ((py_allocator *)allocator)->allocator;
  }
  tv_py_context *self = (tv_py_context *)PyType_GenericAlloc(type, 0);
  if (self && (tv_py_read_devices(state, devices, &options.devices) < 0 ||
               tv_py_check(state, tv_context_create(&options, &self->context)) < 0)) {
    Py_CLEAR(self);
  }
  tv_devices_release(&options.devices);
  return (PyObject *)self;
}

static void context_dealloc(PyObject *self) {
  tv_context_release(((tv_py_context *)self)->context);
  tv_py_free_instance(self);
}

PyType_Spec tv_py_context_spec = {
    .name = "tolva._core.Context",
    .basicsize = sizeof(tv_py_context),
    .flags = Py_TPFLAGS_DEFAULT,
    .slots = (PyType_Slot[]){{Py_tp_new, (void *)context_new}, {Py_tp_dealloc, (void *)context_dealloc}, {0}},
};

static PyObject *list_cores(PyObject *Py_UNUSED(module), PyObject *arguments) {
  int which = TV_CORES_ALL;
  const char *root = "";
  if (!PyArg_ParseTuple(arguments, "i|s", &which, &root)) {
    return NULL;
  }
  int cores[TV_MAX_CORES];
  int count = tv_topology_cores(root, (tv_core_class)which, cores);
  PyObject *tuple = PyTuple_New(count);
  for (int index = 0; tuple && index < count; index++) {
    PyObject *core = PyLong_FromLong(cores[index]);
    if (!core || PyTuple_SetItem(tuple, index, core) < 0) {
      Py_CLEAR(tuple);
    }
  }
  return tuple;
}

static PyObject *cpu_quota(PyObject *Py_UNUSED(module), PyObject *arguments) {
  const char *root = "";
  return PyArg_ParseTuple(arguments, "|s", &root) ? PyLong_FromLong(tv_topology_quota(root)) : NULL;
}

PyMethodDef tv_py_context_functions[] = {
    {"cores", list_cores, METH_VARARGS,
     "cores(which, root='', /)\n--\n\nThe cores that this thread may use: all (0), big (1) or little (2)."},
    {"cpu_quota", cpu_quota, METH_VARARGS,
     "cpu_quota(root='', /)\n--\n\nThe cgroup's quota in whole cores, or 0 if there is none."},
    {0},
};
