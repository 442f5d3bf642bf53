// Turns a packed form back into its weight, so that the form can be the weight's only copy.
#pragma once

#include "backend/weights.h"

bool tv_packing_is_reversible(const tv_packing *packing, const tv_constant *constant);
// For such a packing: a constant with the contents of `constant`, which it loads from `packed`. It retains
// that, and copies the packing.
TV_MUST_USE tv_status tv_unpacked_constant(const tv_constant *constant, const tv_packing *packing,
                                           tv_blob *packed, tv_constant **out_constant);
