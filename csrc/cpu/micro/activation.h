// Activations on memory.
#pragma once

#include <stdint.h>

#include "cpu/micro/micro.h"
#include "tensor/activation.h"

typedef struct tv_micro_activation {
  // y[i] = activation(x[i]). `y` may be `x`.
  void (*apply)(const tv_activation *activation, const float *x, float *y, int64_t count);
  // Finishes a block in place. Its rows are `stride` floats apart.
  void (*epilogue)(const tv_epilogue *epilogue, float *block, int64_t rows, int64_t columns, int64_t stride);
} tv_micro_activation;
