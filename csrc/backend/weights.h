// A model's weights, in the forms that its kernels read. Each form of each constant is made once, and shared
// by all the model's schedules and plans. Thread-safe.
//
// A tv_weights is one user's lease on them. A form lives until all leases that asked for it are released, or
// for as long as the model if it is its constant's keeper (see tensor/constant.h).
#pragma once

#include <stdio.h>

#include "tensor/constant.h"

typedef struct tv_weights tv_weights;

enum { TV_MAX_COMPANIONS = 2 };

typedef struct tv_packing {
  // With the parameters' bytes, which must have no padding, it tells this form from all others.
  void (*pack)(const tv_tensor *source, const void *parameters, void *target);
  const void *parameters;
  size_t parameter_bytes;
  tv_dtype dtype;  // `source` is dense, row-major and converted to this; TV_UNDEFINED leaves it as it is.
  size_t bytes;    // Of `target`, which is zeroed and aligned to TV_ALIGNMENT.

  // A form that can be turned back into its source spares the model a second copy. Set one of these, if
  // either holds. The first says that `target` has every element of a float32 or float64 source, converted to
  // this float type, and otherwise only zeros.
  tv_dtype moves_as;
  void (*unpack)(const void *packed, const void *parameters, const tv_tensor *source);
} tv_packing;

// Forms become keepers only if the weights are `lasting`, as a model's are.
TV_MUST_USE tv_status tv_weights_create(bool lasting, tv_weights **out_weights);
// Another lease on the same weights, with no forms yet. It may outlive the first.
TV_MUST_USE tv_status tv_weights_lease(const tv_weights *weights, tv_weights **out_weights);
tv_weights *tv_weights_retain(tv_weights *weights);
void tv_weights_release(tv_weights *weights);  // Accepts NULL.

TV_MUST_USE tv_status tv_weights_pack(tv_weights *weights, const tv_constant *constant,
                                      const tv_packing *packing, const void **out_packed);
// The same for a weight that comes in parts, such as codes and their scales. `pack` finds the companions in
// source[1] and on, in their own dtypes, and without data where they are NULL. The parameters must hold their
// identities.
TV_MUST_USE tv_status tv_weights_pack_with(tv_weights *weights, const tv_constant *constant,
                                           const tv_constant *const companions[TV_MAX_COMPANIONS],
                                           const tv_packing *packing, const void **out_packed);
// The constant as an ordinary tensor of that dtype, borrowed from `weights`.
TV_MUST_USE tv_status tv_weights_get(tv_weights *weights, const tv_constant *constant, tv_dtype dtype,
                                     const tv_tensor **out_tensor);
// Likewise, in its own dtype, but in that order in a device's memory.
TV_MUST_USE tv_status tv_weights_upload(tv_weights *weights, const tv_constant *constant,
                                        const struct tv_backend *device, tv_order order,
                                        const tv_tensor **out_tensor);
// Notes that a kernel has taken the constant, and may pack it only once shapes are known.
TV_MUST_USE tv_status tv_weights_expect(tv_weights *weights, const tv_constant *constant);

// Of all leases' forms, and of the constants that are still waiting for their first.
size_t tv_weights_bytes(tv_weights *weights);
// The size of the form that was packed last from this constant, or 0.
size_t tv_weights_packed_bytes(tv_weights *weights, const tv_constant *constant);
// The size of the forms that `older` has and `newer` lacks, but for those that are worth keeping: keepers,
// and forms that were dropped once and then needed again. Nobody may be adding to either lease. It takes no
// lock.
size_t tv_weights_spare_bytes(const tv_weights *older, const tv_weights *newer);

// See packed_image.h. Before anything is packed: retains the image, if it fits, and takes forms from it.
void tv_weights_use_image(tv_weights *weights, tv_blob *image, const char *isa);
// Whether the image has a form of a constant that is still waiting for its first.
bool tv_weights_awaits_image(tv_weights *weights);
// Takes no more forms from the image, and gives back the memory of those that were not taken.
void tv_weights_trim_image(tv_weights *weights);
// Writes every packed form that there is so far. An error names `path`.
TV_MUST_USE tv_status tv_weights_write_image(tv_weights *weights, const char *isa, FILE *stream,
                                             const char *path);
