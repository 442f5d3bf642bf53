#pragma once

#include "tensor/tensor.h"

// tv_tensor_copy, but with the processor's own conversions for the common pairs of dtypes.
void tv_cpu_copy(const tv_tensor *source, const tv_tensor *target, tv_team *team);

// The same for tv_dtype_convert, on dense elements.
void tv_cpu_convert(int64_t count, tv_dtype from, const void *source, tv_dtype to, void *target);
