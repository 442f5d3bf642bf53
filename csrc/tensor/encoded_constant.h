// Constants that have been rounded to a narrow encoding, and remember it.
//
// Such a constant loads like any other, as the floats that its `stored` constant stands for. Whoever knows
// the encoding takes `stored` instead: a kernel to rearrange it, a file to copy it. So weights are rounded
// once.
#pragma once

#include "tensor/encoding.h"

// `stored` is as tv_encoding_describe says, and is retained. `description` is of a float up to 32 bits.
TV_MUST_USE tv_status tv_constant_create_encoded(const tv_tensor *description, tv_encoding encoding,
                                                 tv_constant *stored, tv_constant **out_constant);

// Zeroed memory for a tensor in that encoding, and the constant that takes it over once it is filled, also on
// failure. The identity is that of the bytes, or 0 for a new one.
TV_MUST_USE tv_status tv_encoding_allocate(tv_encoding encoding, const tv_tensor *description,
                                           tv_tensor *out_stored);
TV_MUST_USE tv_status tv_constant_hold_encoded(const tv_tensor *description, tv_encoding encoding,
                                               tv_tensor bytes, uint64_t identity,
                                               tv_constant **out_constant);

typedef struct tv_rounder {
  // As tv_tensor_copy, which it may be, but a processor's own conversions are several times as fast.
  void (*copy)(const tv_tensor *source, const tv_tensor *target, tv_team *team);
  tv_team *team;  // May be NULL, and has no `poll`.
} tv_rounder;

// Rounds a constant. The result does not refer to it. Gives NULL if the encoding cannot hold its values.
TV_MUST_USE tv_status tv_constant_encode(const tv_constant *constant, tv_encoding encoding,
                                         tv_rounder rounder, tv_constant **out_constant);

// For float32 weights in integer blocks: the same in the encoding float16, which is worked out whenever it is
// loaded. Gives NULL if they are too large for that, or so small that it would add to their error.
TV_MUST_USE tv_status tv_constant_blocks_as_float16(const tv_constant *constant, tv_constant **out_constant);

// For what is made from a constant of that identity. It is the same in every process, since a .tolva file
// finds its packed weights by it.
uint64_t tv_encoded_identity(const char *what, uint64_t source, tv_encoding encoding);

// Whether kernels keep it in its encoding, so that changing its values would mean rounding them again.
static inline bool tv_constant_stays_narrow(const tv_constant *constant) {
  return constant->stored != NULL &&
         (constant->encoding.block > 0 || tv_tensor_count(&constant->tensor) >= TV_MIN_NARROWED_COUNT);
}

// The float type in which kernels keep it.
static inline tv_dtype tv_constant_float_storage(const tv_constant *constant) {
  return tv_constant_stays_narrow(constant) && constant->encoding.block == 0 ? constant->encoding.dtype
                                                                             : constant->tensor.dtype;
}
