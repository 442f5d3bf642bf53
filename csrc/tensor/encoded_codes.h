// Takes weights that a file has quantised itself into the integer encoding, without rounding them again.
#pragma once

#include "tensor/encoded_constant.h"

// `codes` is int8 or uint8, and the encoding is TV_INT8. `scales` is float32, and `zeros` is like `codes`;
// each has an element for each line of the encoding. The result is float32 of the codes' shape, and refers to
// all three.
TV_MUST_USE tv_status tv_constant_from_codes(tv_constant *codes, tv_constant *scales, tv_constant *zeros,
                                             tv_encoding encoding, tv_constant **out_constant);
