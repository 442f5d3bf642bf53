// How kernels that sum in float32 read and write tensors of float16 and bfloat16. A processor that multiplies
// bfloat16 natively takes subnormal numbers for zero, and there `deliver` rounds them to zero too.
#pragma once

#include <stdint.h>

#include "cpu/micro/activation.h"
#include "cpu/micro/row_map.h"
#include "tensor/dtype.h"

// y = round(epilogue(sums + residual)).
typedef struct tv_narrow_block {
  tv_dtype dtype;  // of y and the residual
  float *sums;     // starts at `first_row`; overwritten
  int64_t sum_stride;
  int64_t first_row;
  int64_t end_row;
  int64_t columns;
  uint16_t *y;
  tv_row_map y_rows;
  const uint16_t *residual;  // or NULL
  tv_row_map residual_rows;
  const tv_epilogue *epilogue;  // or NULL
} tv_narrow_block;

typedef struct tv_micro_narrow {
  void (*widen)(tv_dtype dtype, const void *source, float *target, int64_t count);
  void (*narrow)(tv_dtype dtype, const float *source, void *target, int64_t count);
  void (*deliver)(const tv_narrow_block *block);
} tv_micro_narrow;
