#include "tensor/activation.h"

double tv_activation_apply(tv_activation activation, double x) {
  const double gate = fmin(fmax(activation.alpha * x + activation.beta, 0), 1);
  switch (isnan(x) ? TV_ACTIVATION_NONE : activation.kind) {
    case TV_ACTIVATION_RELU:
      return fmax(x, 0);
    case TV_ACTIVATION_CLIP:
      return fmin(fmax(x, activation.alpha), activation.beta);
    case TV_ACTIVATION_LEAKY_RELU:
      return x < 0 ? activation.alpha * x : x;
    case TV_ACTIVATION_SIGMOID:
      return 1 / (1 + exp(-x));
    case TV_ACTIVATION_HARD_SIGMOID:
      return gate;
    case TV_ACTIVATION_HARD_SWISH:
      return x * gate;
    case TV_ACTIVATION_SWISH:
      return x / (1 + exp(-activation.alpha * x));
    case TV_ACTIVATION_TANH:
      return tanh(x);
    case TV_ACTIVATION_GELU_ERF:
      return x / 2 * (1 + erf(x / sqrt(2)));
    case TV_ACTIVATION_GELU_TANH:
      return x / 2 * (1 + tanh(sqrt(2 / acos(-1)) * (x + 0.044715 * x * x * x)));
    default:
      return x;
  }
}
