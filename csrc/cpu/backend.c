#include "cpu/backend.h"

#include "cpu/attention/families.h"
#include "cpu/common/convert.h"
#include "cpu/conv/families.h"
#include "cpu/elementwise/families.h"
#include "cpu/image/families.h"
#include "cpu/matmul/families.h"
#include "cpu/ml/families.h"
#include "cpu/movement/families.h"
#include "cpu/quantized/families.h"
#include "cpu/random/families.h"
#include "cpu/recurrent/families.h"
#include "cpu/reduce/families.h"
#include "cpu/signal/families.h"
#include "cpu/text/families.h"

// clang-format off
#define FAMILIES(X) \
  TV_CONV_FAMILIES(X) \
  TV_MATMUL_FAMILIES(X) \
  TV_ELEMENTWISE_FAMILIES(X) \
  TV_MOVEMENT_FAMILIES(X) \
  TV_REDUCE_FAMILIES(X) \
  TV_ATTENTION_FAMILIES(X) \
  TV_QUANTIZED_FAMILIES(X) \
  TV_IMAGE_FAMILIES(X) \
  TV_RECURRENT_FAMILIES(X) \
  TV_RANDOM_FAMILIES(X) \
  TV_SIGNAL_FAMILIES(X) \
  TV_TEXT_FAMILIES(X) \
  TV_ML_FAMILIES(X)
// clang-format on

#define DECLARE(name) extern const tv_kernel_family tv_##name##_kernels;
#define ADDRESS(name) &tv_##name##_kernels,

FAMILIES(DECLARE)
static const tv_kernel_family *const families[] = {FAMILIES(ADDRESS) NULL};

static const tv_kernel *find_kernel(const tv_backend *backend, const tv_node *node) {
  (void)backend;
  const tv_kernel *kernel = NULL;
  for (const tv_kernel_family *const *family = families; *family && !kernel; family++) {
    kernel = tv_kernel_family_find(*family, node);
  }
  return kernel;
}

const tv_backend tv_cpu_backend = {.name = "cpu", .find_kernel = find_kernel, .copy = tv_cpu_copy};
