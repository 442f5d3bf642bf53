#pragma once

#include "tensor/tensor.h"

// tv_tensor_copy, but with the processor's own conversions for the common pairs of dtypes.
void tv_cpu_copy(const tv_tensor *source, const tv_tensor *target, tv_team *team);
