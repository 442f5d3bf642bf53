// An activation that a kernel applies to its results before they leave the cache. A NaN passes through each.
#pragma once

#include <math.h>
#include <stdbool.h>

typedef enum tv_activation_kind {
  TV_ACTIVATION_NONE,
  TV_ACTIVATION_RELU,
  TV_ACTIVATION_CLIP,        // min(max(x, alpha), beta)
  TV_ACTIVATION_LEAKY_RELU,  // x < 0 ? alpha * x : x
  TV_ACTIVATION_SIGMOID,
  TV_ACTIVATION_HARD_SIGMOID,  // min(max(alpha * x + beta, 0), 1)
  TV_ACTIVATION_HARD_SWISH,    // x * hard_sigmoid(x); ONNX's HardSwish has alpha 1/6 and beta 1/2
  TV_ACTIVATION_SWISH,         // x * sigmoid(alpha * x); SiLU has alpha 1
  TV_ACTIVATION_TANH,
  TV_ACTIVATION_GELU_ERF,
  TV_ACTIVATION_GELU_TANH,
  TV_ACTIVATION_COUNT,
} tv_activation_kind;

typedef struct tv_activation {
  tv_activation_kind kind;
  float alpha;
  float beta;
} tv_activation;

// Straight from the definitions, in double precision.
double tv_activation_apply(tv_activation activation, double x);

// What follows a fused operator's sum: activation(x) * scale + shift.
typedef struct tv_epilogue {
  tv_activation activation;
  float scale;
  float shift;
} tv_epilogue;

#define TV_EPILOGUE_NONE ((tv_epilogue){.scale = 1.0F})

static inline bool tv_epilogue_is_none(const tv_epilogue *epilogue) {
  return epilogue->activation.kind == TV_ACTIVATION_NONE && epilogue->scale == 1 && epilogue->shift == 0;
}

// Whether the epilogue is no more than a clamp, which is cheap enough for a kernel to do in its own
// registers. If it is more, the bounds are infinite.
static inline bool tv_epilogue_as_clamp(const tv_epilogue *epilogue, float *out_low, float *out_high) {
  const tv_activation *activation = &epilogue->activation;
  *out_low = -INFINITY;
  *out_high = INFINITY;
  if (epilogue->scale != 1 || epilogue->shift != 0) {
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

static inline double tv_epilogue_apply(const tv_epilogue *epilogue, double x) {
  return tv_activation_apply(epilogue->activation, x) * epilogue->scale + epilogue->shift;
}
