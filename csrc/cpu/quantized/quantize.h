// Rounding and saturation, as all quantising kernels do them.
#pragma once

#include "cpu/micro/quantize.h"
#include "tensor/tensor.h"

// Stores numbers of steps, with their zero points, as `dtype`. Overwrites `steps`.
void tv_quantized_store(double *steps, const double *zero_points, int64_t count, bool saturates,
                        tv_dtype dtype, void *target);
