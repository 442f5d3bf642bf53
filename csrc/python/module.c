// tolva._core, assembled from the lists in this folder.
#define TV_PY_DEFINE_NUMPY_API
#include "base/cpu.h"
#include "python/core.h"
#include "python/numpy_api.h"

static PyModuleDef definition;

tv_py_state *tv_py_state_of(PyTypeObject *type) {
  // This is PyType_GetModuleByDef, which the limited API has only from 3.13.
  for (; type; type = PyType_GetSlot(type, Py_tp_base)) {
    PyObject *module = PyType_GetModule(type);
    if (module && PyModule_GetDef(module) == &definition) {
      return PyModule_GetState(module);
    }
    PyErr_Clear();
  }
  return NULL;
}

void tv_py_free_instance(PyObject *self) {
  PyTypeObject *type = Py_TYPE(self);
  freefunc free_memory = (freefunc)PyType_GetSlot(type, Py_tp_free);
  free_memory(self);
  Py_DECREF(type);
}

static int import_name(const char *module_name, const char *name, PyObject **out_object) {
  PyObject *module = PyImport_ImportModule(module_name);
  if (!module) {
    return -1;
  }
  *out_object = PyObject_GetAttrString(module, name);
  Py_DECREF(module);
  return *out_object ? 0 : -1;
}

static inline int add_type(PyObject *module, PyType_Spec *spec, PyTypeObject **out_type) {
  *out_type = (PyTypeObject *)PyType_FromModuleAndSpec(module, spec, NULL);
  return *out_type ? PyModule_AddType(module, *out_type) : -1;
}

static int check_environment(void) {
  tv_status status = tv_cpu_check_environment();
  if (status) {
    PyErr_Format(PyExc_ImportError, "%s", tv_status_message(status));
    tv_status_free(status);
    return -1;
  }
  return 0;
}

static int execute_module(PyObject *module) {
  tv_py_state *state = PyModule_GetState(module);
  bool failed = PyArray_ImportNumPyAPI() < 0 || check_environment() < 0;
#define TV_PY_IMPORT(field, from, name) failed = failed || import_name(from, name, &state->field) < 0;
#include "python/imports.def"
#undef TV_PY_IMPORT
#define TV_PY_TYPE(name) failed = failed || add_type(module, &tv_py_##name##_spec, &state->name##_type) < 0;
#include "python/types.def"
#undef TV_PY_TYPE
#define TV_PY_FUNCTIONS(name) failed = failed || PyModule_AddFunctions(module, tv_py_##name##_functions) < 0;
#include "python/functions.def"
#undef TV_PY_FUNCTIONS
  tv_py_connect_log();
  return failed ? -1 : 0;
}

// The state holds nothing but references, so it can be walked as an array of them.
enum { REFERENCE_COUNT = sizeof(tv_py_state) / sizeof(void *) };

static int traverse_module(PyObject *module, visitproc visit, void *arg) {
  PyObject **references = (PyObject **)PyModule_GetState(module);
  for (size_t i = 0; i < REFERENCE_COUNT; i++) {
    Py_VISIT(references[i]);
  }
  return 0;
}

static int clear_module(PyObject *module) {
  PyObject **references = (PyObject **)PyModule_GetState(module);
  for (size_t i = 0; i < REFERENCE_COUNT; i++) {
    Py_CLEAR(references[i]);
  }
  return 0;
}

static void free_module(void *module) {
  clear_module(module);
}

static PyModuleDef definition = {
    PyModuleDef_HEAD_INIT,
    .m_name = "tolva._core",
    .m_doc = "The engine. Use it through the tolva package.",
    .m_size = sizeof(tv_py_state),
    .m_slots = (PyModuleDef_Slot[]){{Py_mod_exec, (void *)execute_module}, {0}},
    .m_traverse = traverse_module,
    .m_clear = clear_module,
    .m_free = free_module,
};

PyMODINIT_FUNC PyInit__core(void) {
  return PyModuleDef_Init(&definition);
}
