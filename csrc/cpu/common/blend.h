// Weighted sums of pixels, as cpu/micro/reduce.h describes them, from and to any real type.
#pragma once

#include "base/threads.h"
#include "cpu/micro/reduce.h"
#include "tensor/dtype.h"

typedef struct tv_blend_types {
  tv_dtype from;
  tv_dtype computed;  // float32 or float64
  tv_dtype to;
  bool rounds;  // Integers go to the nearest that their type holds, and not towards zero.
} tv_blend_types;

void tv_blend(tv_blend_types types, const tv_reduce_blend *blend);

// The same in pieces, for blends that can take long.
void tv_paced_blend(tv_pace *pace, tv_blend_types types, const tv_reduce_blend *blend);
