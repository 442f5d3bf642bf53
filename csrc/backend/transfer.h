// Allocating and copying tensors, in whichever memory they are.
#pragma once

#include "backend/backend.h"

// As tv_tensor_allocate. `allocator` serves only the host.
TV_MUST_USE tv_status tv_transfer_allocate(tv_tensor *tensor, tv_allocator *allocator);
// As tv_tensor_copy. Within the host, it is done by `backend`, if that is given and works there.
TV_MUST_USE tv_status tv_transfer(const tv_backend *backend, const tv_tensor *source, const tv_tensor *target,
                                  tv_team *team);
