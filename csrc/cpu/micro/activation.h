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
static inline bool tv_finish_as_clamp(const tv_finish *finish, float *out_low, float *out_high) {
  const tv_activation *activation = &finish->activation;
  const bool clips = activation->kind == TV_ACTIVATION_CLIP;
  const bool rectifies = activation->kind == TV_ACTIVATION_RELU;
  *out_low = rectifies ? 0 : -INFINITY;
  *out_high = INFINITY;
  if (clips) {
    *out_low = activation->alpha;
    *out_high = activation->beta;
  }
  return (clips || rectifies || activation->kind == TV_ACTIVATION_NONE) && finish->scale == 1 &&
         finish->shift == 0;
}

typedef struct tv_micro_activation {
  // y[i] = activation(x[i]). `y` may be `x`.
  void (*apply)(const tv_activation *activation, const float *x, float *y, int64_t count);
  // Finishes a block in place. Its rows are `stride` floats apart.
  void (*finish)(const tv_finish *finish, float *block, int64_t rows, int64_t columns, int64_t stride);
} tv_micro_activation;
