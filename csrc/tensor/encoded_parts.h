// Weights in integer blocks as three tensors, which are the inputs of a DequantizeLinear with a block size.
#pragma once

#include "tensor/encoded_constant.h"

// The levels and the zero points are uint8 or uint4, and the scales float32.
enum { TV_LEVELS, TV_SCALES, TV_ZEROS, TV_PART_COUNT };

// `dims` is the shape of the levels, in which the blocks run along `axis`. The part refers to the weights.
TV_MUST_USE tv_status tv_constant_take_part(const tv_constant *weights, int part, int rank,
                                            const int64_t *dims, int axis, tv_constant **out_part);

// Copies the parts into float32 weights. Gives NULL if their types or shapes do not fit.
TV_MUST_USE tv_status tv_constant_from_parts(tv_constant *const parts[TV_PART_COUNT], int64_t axis,
                                             int64_t block, tv_constant **out_weights);
