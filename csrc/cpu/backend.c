#include "cpu/backend.h"

#include "cpu/common/convert.h"
#include "cpu/common/family.h"

static const tv_kernel_family *const families[] = {
#define TV_FAMILY(name) &tv_##name##_kernels,
#include "cpu/families.def"
#undef TV_FAMILY
    NULL,
};

static const tv_kernel *find_kernel(const tv_backend *backend, const tv_node *node) {
  (void)backend;
  const tv_kernel *kernel = NULL;
  for (const tv_kernel_family *const *family = families; *family && !kernel; family++) {
    kernel = tv_kernel_family_find(*family, node);
  }
  return kernel;
}

const tv_backend tv_cpu_backend = {.name = "cpu", .find_kernel = find_kernel, .copy = tv_cpu_copy};
