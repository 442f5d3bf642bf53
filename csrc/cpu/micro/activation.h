// Activations on memory.
#pragma once

#include <math.h>
#include <stdbool.h>
#include <stdint.h>

#include "cpu/micro/micro.h"
#include "tensor/activation.h"

// What follows a fused operator's sum: activation(x) * scale + shift.
typedef struct tv_finish {
  tv_activation activation;
  float scale;
  float shift;
} tv_finish;

#define TV_FINISH_NONE ((tv_finish){.scale = 1.0F})

static inline bool tv_finish_is_none(const tv_finish *finish) {
  return finish->activation.kind == TV_ACTIVATION_NONE && finish->scale == 1 && finish->shift == 0;
}

// Whether finishing is no more than a clamp, which is cheap enough for a kernel to do in its own registers.
// If it is more, the bounds are infinite.
static inline bool tv_finish_as_clamp(const tv_finish *finish, float *out_low, float *out_high) {
  const tv_activation *activation = &finish->activation;
  *out_low = -INFINITY;
  *out_high = INFINITY;
  if (finish->scale != 1 || finish->shift != 0) {
    return false;
  }
  switch (activation->kind) {
    case TV_ACTIVATION_CLIP:
      *out_low = activation->alpha;
      *out_high = activation->beta;
      return true;
    case TV_ACTIVATION_RELU:
      *out_low = 0;
      return true;
    default:
      return activation->kind == TV_ACTIVATION_NONE;
  }
}

typedef struct tv_micro_activation {
  // y[i] = activation(x[i]). `y` may be `x`.
  void (*apply)(const tv_activation *activation, const float *x, float *y, int64_t count);
  // Finishes a block in place. Its rows are `stride` floats apart.
  void (*finish)(const tv_finish *finish, float *block, int64_t rows, int64_t columns, int64_t stride);
} tv_micro_activation;
