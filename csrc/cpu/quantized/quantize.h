// Saturation, as all quantising kernels do it.
#pragma once

#include "cpu/micro/quantize.h"
#include "tensor/tensor.h"

// All that an integer type of at most 16 bits holds.
static inline tv_byte_range tv_quantized_range(tv_dtype dtype, int32_t zero_point) {
  const int count = 1 << tv_dtype_bits(dtype);
  const int lowest = (tv_dtype_is_signed(dtype) ? -count / 2 : 0) - zero_point;
  return (tv_byte_range){(float)lowest, (float)(lowest + count - 1), zero_point};
}

// Stores numbers of steps, with their zero points, as `dtype`. Overwrites `steps`.
void tv_quantized_store(double *steps, const double *zero_points, int64_t count, bool saturates,
                        tv_dtype dtype, void *target);
