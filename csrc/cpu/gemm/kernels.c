#include "cpu/gemm/kernels.h"

#include "base/memory.h"

#define TV_GEMM_FAMILY(name) extern const tv_gemm_family tv_gemm_##name;
#include "cpu/gemm/kernels.def"
#undef TV_GEMM_FAMILY

static const tv_gemm_family *const FAMILIES[] = {
#define TV_GEMM_FAMILY(name) &tv_gemm_##name,
#include "cpu/gemm/kernels.def"
#undef TV_GEMM_FAMILY
};

const tv_gemm_kernel *tv_gemm_find(tv_dtype a, tv_dtype b, tv_gemm_layout layout) {
  for (size_t row = 0; row < TV_COUNT_OF(FAMILIES); row++) {
    for (int index = 0; index < FAMILIES[row]->count; index++) {
      const tv_gemm_kernel *kernel = &FAMILIES[row]->kernels[index];
      if (kernel->a == a && kernel->b == b && kernel->layout == layout && tv_cpu_has(kernel->features)) {
        return kernel;
      }
    }
  }
  return NULL;
}

const tv_gemm_kernel *tv_gemm_choose(tv_dtype a, tv_dtype b, int64_t depth, int64_t columns) {
  const tv_dtype wide = tv_gemm_sum_dtype(a);
  const tv_gemm_kernel *const candidates[] = {
      columns == 1 && depth >= TV_GEMM_LEAST_DOT_DEPTH ? tv_gemm_find(wide, b, TV_GEMM_STRIDED) : NULL,
      tv_gemm_find(a, b, TV_GEMM_PANELS),
      tv_gemm_find(wide, b, TV_GEMM_PANELS),
  };
  for (size_t index = 0; index < TV_COUNT_OF(candidates); index++) {
    const tv_gemm_kernel *kernel = candidates[index];
    if (kernel != NULL && kernel->sums == wide && depth % kernel->step == 0) {
      return kernel;
    }
  }
  return tv_gemm_find(wide, wide, TV_GEMM_PANELS);
}

const tv_gemm_kernel *tv_gemm_kernel_at(int64_t index) {
  for (size_t row = 0; row < TV_COUNT_OF(FAMILIES); index -= FAMILIES[row++]->count) {
    if (index < FAMILIES[row]->count) {
      return &FAMILIES[row]->kernels[index];
    }
  }
  return NULL;
}

int64_t tv_gemm_kernel_index(const tv_gemm_kernel *kernel) {
  int64_t index = 0;
  while (tv_gemm_kernel_at(index) != kernel) {
    index++;
  }
  return index;
}
