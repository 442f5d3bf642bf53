// _core.Allocator and _core.Context, and what the machine offers them.
#include "base/topology.h"
#include "python/runtime.h"

typedef struct py_allocator {
  PyObject ob_base;
  tolva_allocator *allocator;
} py_allocator;

static PyObject *allocator_new(PyTypeObject *type, PyObject *arguments, PyObject *Py_UNUSED(keywords)) {
  Py_ssize_t limit = 0;
  Py_ssize_t max_block = 0;
  if (!PyArg_ParseTuple(arguments, "nn", &limit, &max_block)) {
    return NULL;
  }
  py_allocator *self = (py_allocator *)PyType_GenericAlloc(type, 0);
  if (self && tv_py_check(tv_py_state_of(type),
                          tolva_allocator_create((size_t)limit, (size_t)max_block, &self->allocator)) < 0) {
    Py_CLEAR(self);
  }
  return (PyObject *)self;
}

static void allocator_dealloc(PyObject *self) {
  tolva_allocator_release(((py_allocator *)self)->allocator);
  tv_py_free_instance(self);
}

static PyObject *allocator_usage(const py_allocator *self, PyObject *Py_UNUSED(unused)) {
#define BYTES(which) PyLong_FromSize_t(tolva_allocator_bytes(self->allocator, TOLVA_BYTES_##which))
  return Py_BuildValue("{sNsNsNsNsN}", "in_use", BYTES(IN_USE), "peak", BYTES(PEAK), "reserved",
                       BYTES(RESERVED), "limit", BYTES(LIMIT), "max_block", BYTES(MAX_BLOCK));
#undef BYTES
}

static PyObject *allocator_trim(const py_allocator *self, PyObject *Py_UNUSED(unused)) {
  tolva_allocator_trim(self->allocator);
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

// A runtime's options while they are read from Python's objects, which they borrow from.
typedef struct creation {
  tolva_runtime_options options;
  tv_api_foreign_device *foreign;  // For each device.
  tv_region region;
  tolva_runtime *runtime;
} creation;

static int read_cores(tv_py_state *state, PyObject *tuple, creation *job) {
  const Py_ssize_t count = PyTuple_Size(tuple);
  int32_t *cores = TV_REGION_NEW(&job->region, int32_t, count);
  job->options.cores = cores;
  job->options.core_count = (size_t)count;
  int result = tv_py_check(state, cores ? TV_OK : tv_out_of_memory());
  for (Py_ssize_t index = 0; cores && result == 0 && index < count; index++) {
    result = PyArg_Parse(PyTuple_GetItem(tuple, index), "i", &cores[index]) ? 0 : -1;
  }
  return result;
}

// From a DeviceEntry.
static int read_device(tv_py_state *state, PyObject *entry, tolva_device *device,
                       tv_api_foreign_device *foreign) {
  int fp16 = 0;
  int tune = 0;
  PyObject *delegate = NULL;
  if (!PyArg_ParseTuple(entry, "sippzOz", &device->name, &device->index, &fp16, &tune, &device->provider,
                        &delegate, &foreign->missing)) {
    return -1;
  }
  device->size = sizeof *device;
  device->fp16 = fp16;
  device->tune = tune;
  return delegate == Py_None
             ? 0
             : tv_py_check(state, tv_py_delegate_create(state, device->name, delegate, &foreign->delegate));
}

static int read_devices(tv_py_state *state, PyObject *tuple, creation *job) {
  const Py_ssize_t count = PyTuple_Size(tuple);
  tolva_device *devices = TV_REGION_NEW(&job->region, tolva_device, count);
  job->foreign = TV_REGION_NEW(&job->region, tv_api_foreign_device, count);
  if (!devices || !job->foreign) {
    return tv_py_check(state, tv_out_of_memory());
  }
  job->options.devices = devices;
  job->options.device_count = (size_t)count;
  int result = 0;
  for (Py_ssize_t index = 0; result == 0 && index < count; index++) {
    result = read_device(state, PyTuple_GetItem(tuple, index), &devices[index], &job->foreign[index]);
  }
  return result;
}

static tv_status create(void *context) {
  creation *job = context;
  return tv_api_create_runtime(&job->options, job->foreign, &job->runtime);
}

static PyObject *context_new(PyTypeObject *type, PyObject *arguments, PyObject *Py_UNUSED(keywords)) {
  tv_py_state *state = tv_py_state_of(type);
  creation job = {.options.size = sizeof job.options};
  PyObject *devices = NULL;
  PyObject *cores = NULL;
  PyObject *allocator = NULL;
  int parallel = 0;
  int strict = 0;
  if (!PyArg_ParseTuple(arguments, "O!iiO!pOp", &PyTuple_Type, &devices, &job.options.threads,
                        &job.options.affinity, &PyTuple_Type, &cores, &parallel, &allocator, &strict)) {
    return NULL;
  }
  job.options.parallel = parallel;
  job.options.strict = strict;
  if (PyObject_TypeCheck(allocator, state->allocator_type)) {
    job.options.allocator = ((py_allocator *)allocator)->allocator;
  }
  const bool failed = read_cores(state, cores, &job) < 0 || read_devices(state, devices, &job) < 0 ||
                      tv_py_check(state, tv_py_without_gil(create, &job)) < 0;
  tv_py_context *self = failed ? NULL : (tv_py_context *)PyType_GenericAlloc(type, 0);
  if (self) {
    self->runtime = job.runtime;
  } else {
    tolva_runtime_release(job.runtime);
  }
  for (size_t index = 0; index < job.options.device_count; index++) {
    tv_delegate_release(job.foreign[index].delegate);
  }
  tv_region_free(&job.region);
  return (PyObject *)self;
}

static void context_dealloc(PyObject *self) {
  tolva_runtime_release(((tv_py_context *)self)->runtime);
  tv_py_free_instance(self);
}

static PyObject *context_threads(const tv_py_context *self, PyObject *Py_UNUSED(unused)) {
  return PyLong_FromLong(tolva_runtime_threads(self->runtime));
}

static PyObject *context_missing(const tv_py_context *self, PyObject *argument) {
  const size_t device = PyLong_AsSize_t(argument);
  if (PyErr_Occurred()) {
    return NULL;
  }
  const char *reason = tolva_runtime_missing(self->runtime, device);
  return reason ? tv_py_text(reason) : Py_NewRef(Py_None);
}

static PyMethodDef context_methods[] = {
    {"threads", TV_PY_METHOD(context_threads), METH_NOARGS, "threads()\n--\n\nCounting the caller."},
    {"missing", TV_PY_METHOD(context_missing), METH_O,
     "missing(device, /)\n--\n\nWhy the device at that place of the list is missing, or None."},
    {0},
};

PyType_Spec tv_py_context_spec = {
    .name = "tolva._core.Context",
    .basicsize = sizeof(tv_py_context),
    .flags = Py_TPFLAGS_DEFAULT,
    .slots = (PyType_Slot[]){{Py_tp_new, (void *)context_new},
                             {Py_tp_dealloc, (void *)context_dealloc},
                             {Py_tp_methods, context_methods},
                             {0}},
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

static PyObject *default_threads(PyObject *Py_UNUSED(module), PyObject *arguments) {
  const char *root = "";
  return PyArg_ParseTuple(arguments, "|s", &root) ? PyLong_FromLong(tv_topology_threads(root, 0)) : NULL;
}

PyMethodDef tv_py_context_functions[] = {
    {"cores", list_cores, METH_VARARGS,
     "cores(which, root='', /)\n--\n\nThe cores that this thread may use: all (0), big (1) or little (2)."},
    {"default_threads", default_threads, METH_VARARGS,
     "default_threads(root='', /)\n--\n\nWhat the affinity mask and the cgroup's quota allow."},
    {0},
};
