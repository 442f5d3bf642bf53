// Rounds weights to integer blocks. It is plain C, so that every processor finds the same levels.
#pragma once

#include "tensor/encoding.h"

// Fills blocks, whose levels start as zero, with `count` weights. Returns false if blocks cannot hold them: a
// weight is not finite, or outliers would wipe out weights that matter.
bool tv_quantize_blocks(const float *weights, int64_t count, const tv_blocks *blocks, tv_team *team);
