// The programs of product.cl: which tiling a device gets, and how one is launched.
#pragma once

#include "opencl/kernels/common.h"

typedef struct tv_cl_product_kernel {
  const tv_cl_kernel *kernel;
  tv_cl_tiling tiling;
} tv_cl_product_kernel;

// The tiling for large products that suits devices of this kind.
tv_cl_tiling tv_cl_default_tiling(const tv_cl_device *device);
// The tiling for products with too few rows to fill that one.
tv_cl_tiling tv_cl_thin_tiling(const tv_cl_device *device);
// Times the tilings that the device can run, unless the cache remembers the fastest.
TV_MUST_USE tv_status tv_cl_tune_tiling(tv_cl_device *device, tv_cl_tiling *out_tiling);

// Shrinks the group if the built kernel needs too many registers for it.
TV_MUST_USE tv_status tv_cl_product_build(tv_cl_device *device, tv_cl_tiling tiling, tv_dtype dtype,
                                          const char *definitions, tv_cl_product_kernel *out_kernel);
// `operands` are Y, A, B, the bias and the residual.
TV_MUST_USE tv_status tv_cl_product_enqueue(const tv_cl_product_kernel *kernel,
                                            const tv_cl_product_arguments *product,
                                            const tv_tensor *const *operands);
