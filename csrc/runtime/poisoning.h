// Under AddressSanitizer a run keeps its whole arena poisoned, but for the very bytes of the tensors and the
// scratch of the steps under way. So a kernel that strays into a gap, or into a neighbour, is caught.
#pragma once

#include "base/poison.h"
#include "runtime/executor.h"

// Opens or closes the memory of `count` steps. Worth calling only if TV_POISONS.
void tv_poison_steps(const tv_frame *frame, int first, int count, bool open);
