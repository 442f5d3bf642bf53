// An activation that a kernel applies to its results before they leave the cache. A NaN passes through each.
#pragma once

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
