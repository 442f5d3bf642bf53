#include "opencl/driver/api.h"

#include <dlfcn.h>
#include <stdlib.h>
#include <string.h>

#include "base/memory.h"

#ifdef __APPLE__
#define DEFAULT_LIBRARY "/System/Library/Frameworks/OpenCL.framework/OpenCL"
#else
#define DEFAULT_LIBRARY "libOpenCL.so.1"
#endif

tv_cl_api tv_cl;

tv_status tv_cl_load(void) {
  static const struct {
    const char *name;
    size_t offset;
  } FUNCTIONS[] = {
#define TV_CL_CONSTANT(name, value)
#define TV_CL_ERROR(name, value)
#define TV_CL_FUNCTION(result, name, parameters) {"cl" #name, offsetof(tv_cl_api, name)},
#include "opencl/driver/api.def"
  };
  const char *path = getenv("TOLVA_OPENCL_LIBRARY");
  path = path != NULL && path[0] != '\0' ? path : DEFAULT_LIBRARY;
  void *library = dlopen(path, RTLD_NOW | RTLD_LOCAL);
  if (library == NULL) {
    return tv_fail(TV_DEVICE_ERROR, "OpenCL is not installed (%s)", dlerror());
  }
  for (size_t index = 0; index < TV_COUNT_OF(FUNCTIONS); index++) {
    void *function = dlsym(library, FUNCTIONS[index].name);
    if (function == NULL) {
      dlclose(library);
      return tv_fail(TV_DEVICE_ERROR, "%s lacks %s, so it is no OpenCL 1.2", path, FUNCTIONS[index].name);
    }
    memcpy((char *)&tv_cl + FUNCTIONS[index].offset, (const void *)&function, sizeof function);
  }
  return TV_OK;
}

tv_status tv_cl_check(int32_t result, const char *function) {
  switch (result) {
    case TV_CL_SUCCESS:
      return TV_OK;
#define TV_CL_CONSTANT(name, value)
#define TV_CL_ERROR(name, value) \
  case TV_CL_##name:             \
    return tv_fail(TV_DEVICE_ERROR, "cl%s failed with CL_%s", function, #name);
#define TV_CL_FUNCTION(result, name, parameters)
#include "opencl/driver/api.def"
    default:
      return tv_fail(TV_DEVICE_ERROR, "cl%s failed with error %d", function, (int)result);
  }
}
