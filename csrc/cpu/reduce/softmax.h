// What softmax.c shares with the loss that is built on it.
#pragma once

#include "backend/kernel.h"
#include "cpu/common/slab.h"

// Asks for the scratch memory of each worker.
void tv_softmax_resize(tv_resize *resize, const tv_slab *slab);

// Of the first input. `y` has that input's dtype and layout, and may be it.
void tv_softmax_run(const tv_call *call, const tv_slab *slab, bool logarithm, const tv_tensor *y);
