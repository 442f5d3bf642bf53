// Finding devices, and opening those that a context lists.
#include "backend/user_kernels.h"
#include "opencl/opencl.h"
#include "ops/custom.h"
#include "plugin/load.h"
#include "python/builder.h"
#include "python/runtime.h"
#include "python/values.h"

#define BACKEND_CAPSULE "tolva.backend"

static tv_status count_devices(void *out_count) {
  return tv_opencl_count(out_count);
}

static PyObject *opencl_devices(PyObject *module, PyObject *Py_UNUSED(unused)) {
  int count = 0;
  tv_status status = tv_py_compute(count_devices, &count);
  PyObject *list = tv_py_check(PyModule_GetState(module), status) < 0 ? NULL : PyList_New(0);
  for (int index = 0; list && index < count; index++) {
    const tv_opencl_info *info = tv_opencl_describe(index);
    tv_py_append(&list,
                 Py_BuildValue("NNNsKN", tv_py_text(info->name.text), tv_py_text(info->platform.text),
                               tv_py_text(info->driver.text), info->kind,
                               (unsigned long long)info->memory_bytes, PyBool_FromLong(info->computes_half)));
  }
  return list;
}

typedef struct opening {
  int index;
  int tune;
  const tv_backend *backend;
} opening;

static tv_status open_device(void *context) {
  opening *job = context;
  return tv_opencl_open(job->index, job->tune, &job->backend);
}

static PyObject *open_opencl(PyObject *module, PyObject *arguments) {
  opening job = {0};
  if (!PyArg_ParseTuple(arguments, "ip", &job.index, &job.tune) ||
      tv_py_check(PyModule_GetState(module), tv_py_compute(open_device, &job)) < 0) {
    return NULL;
  }
  return PyCapsule_New((void *)job.backend, BACKEND_CAPSULE, NULL);
}

static PyObject *has_plugin_delegate(PyObject *Py_UNUSED(module), PyObject *arguments) {
  const char *name = NULL;
  return PyArg_ParseTuple(arguments, "s", &name) ? PyBool_FromLong(tv_plugin_find_delegate(name) != NULL)
                                                 : NULL;
}

static tv_status add_opencl_kernel(const char *name, tv_opencl_source given, tv_dtype dtype,
                                   tv_region *region) {
  tv_kernel kernel = tv_opencl_custom_kernel;
  kernel.dtypes = TV_ONLY(dtype);
  TV_TRY(tv_op_split_name(name, region, &kernel.domain, &kernel.op));
  const tv_opencl_source copy = {tv_region_format(region, "%s", given.text),
                                 tv_region_format(region, "%s", given.entry)};
  tv_opencl_source *source = copy.text && copy.entry ? tv_region_copy(region, &copy, 1, sizeof copy) : NULL;
  return source ? tv_user_kernel_add(&kernel, "opencl", NULL, source) : tv_out_of_memory();
}

static PyObject *register_opencl_kernel(PyObject *module, PyObject *arguments) {
  tv_py_state *state = PyModule_GetState(module);
  const char *name = NULL;
  tv_opencl_source source = {0};
  PyObject *dtype_object = NULL;
  tv_dtype dtype = TV_UNDEFINED;
  tv_region region = {0};  // Registrations last for ever.
  if (!PyArg_ParseTuple(arguments, "sssO", &name, &source.text, &source.entry, &dtype_object) ||
      tv_py_to_dtype(state, dtype_object, &dtype) < 0 ||
      tv_py_check(state, add_opencl_kernel(name, source, dtype, &region)) < 0) {
    tv_region_free(&region);
    return NULL;
  }
  Py_RETURN_NONE;
}

static int read_device(tv_py_state *state, PyObject *entry, tv_device *device) {
  const char *name = NULL;
  PyObject *opened = NULL;
  int fp16 = 0;
  if (!PyArg_ParseTuple(entry, "sOp", &name, &opened, &fp16)) {
    return -1;
  }
  *device = (tv_device){.fp16 = fp16};
  if (PyCapsule_IsValid(opened, BACKEND_CAPSULE)) {
    device->backend = PyCapsule_GetPointer(opened, BACKEND_CAPSULE);
    return 0;
  }
  device->delegate = opened == Py_None ? tv_delegate_retain(tv_plugin_find_delegate(name)) : NULL;
  if (!device->delegate &&
      tv_py_check(state, tv_py_delegate_create(state, name, opened, &device->delegate)) < 0) {
    return -1;
  }
  device->backend = &device->delegate->backend;
  return 0;
}

int tv_py_read_devices(tv_py_state *state, PyObject *entries, tv_devices *devices) {
  if (PyList_Size(entries) > TV_MAX_DEVICES) {
    return tv_py_check(state, tv_fail(TV_CONFIG_ERROR, "a context takes at most %d devices", TV_MAX_DEVICES));
  }
  for (; devices->count < PyList_Size(entries); devices->count++) {
    if (read_device(state, PyList_GetItem(entries, devices->count), &devices->items[devices->count]) < 0) {
      return -1;
    }
  }
  return 0;
}

PyMethodDef tv_py_device_functions[] = {
    {"opencl_devices", opencl_devices, METH_NOARGS,
     "opencl_devices()\n--\n\nEach device's name, platform, driver, kind, memory and whether it computes in "
     "half."},
    {"open_opencl", open_opencl, METH_VARARGS,
     "open_opencl(index, tune, /)\n--\n\nA device's backend, for a context."},
    {"has_plugin_delegate", has_plugin_delegate, METH_VARARGS,
     "has_plugin_delegate(name, /)\n--\n\nWhether a plugin has registered it."},
    {"register_opencl_kernel", register_opencl_kernel, METH_VARARGS,
     "register_opencl_kernel(name, source, entry, dtype, /)\n--\n\nAdds a kernel for OpenCL devices."},
    {0},
};
