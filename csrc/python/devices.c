// Finding devices, and adding kernels for them.
#include "backend/user_kernels.h"
#include "opencl/opencl.h"
#include "ops/custom.h"
#include "plugin/load.h"
#include "python/builder.h"
#include "python/values.h"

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

PyMethodDef tv_py_device_functions[] = {
    {"opencl_devices", opencl_devices, METH_NOARGS,
     "opencl_devices()\n--\n\nEach device's name, platform, driver, kind, memory and whether it computes in "
     "half."},
    {"has_plugin_delegate", has_plugin_delegate, METH_VARARGS,
     "has_plugin_delegate(name, /)\n--\n\nWhether a plugin has registered it."},
    {"register_opencl_kernel", register_opencl_kernel, METH_VARARGS,
     "register_opencl_kernel(name, source, entry, dtype, /)\n--\n\nAdds a kernel for OpenCL devices."},
    {0},
};
