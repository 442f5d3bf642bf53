// Takes weights that a file has quantised itself into the integer encoding, without rounding them again.
#pragma once

#include "tensor/encoded_constant.h"

typedef struct tv_coded {
  // Bytes in which the levels lie as the encoding has them: uint8, or int8 for levels that are 128 higher.
  tv_constant *codes;
  tv_constant *scales;
  tv_constant *zeros;  // May be NULL. Its tensor then has no data.
  tv_encoding encoding;
  // Sets each block's scale and zero point, since every format has its own way to store them.
  void (*set_grids)(const tv_tensor *scales, const tv_tensor *zeros, const tv_blocks *blocks);
} tv_coded;

// The result is float32 of that shape, and refers to the three constants.
TV_MUST_USE tv_status tv_constant_from_codes(const tv_coded *coded, int rank, const int64_t *dims,
                                             tv_constant **out_constant);
