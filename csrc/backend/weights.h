// A model's weights, in the forms that its kernels read. Each form of each constant is made once, shared by
// all the model's programs and plans, and kept until the model is closed. Large ones lie in huge pages in the
// order in which they were asked for, which is the order in which they are read. Thread-safe.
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
} tv_packing;

TV_MUST_USE tv_status tv_weights_create(tv_weights **out_weights);
tv_weights *tv_weights_retain(tv_weights *weights);
void tv_weights_release(tv_weights *weights);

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
// Keeps a constant that has no form yet in memory until it gets one, so that its file may change meanwhile.
TV_MUST_USE tv_status tv_weights_hold(tv_weights *weights, const tv_constant *constant);
size_t tv_weights_bytes(tv_weights *weights);
// The size of the form that was packed last from this constant, or 0.
size_t tv_weights_packed_bytes(tv_weights *weights, const tv_constant *constant);

// See packed_image.h. Before anything is packed: retains the image, if it fits, and takes forms from it.
void tv_weights_use_image(tv_weights *weights, tv_blob *image, const char *isa);
// Writes every packed form that there is so far. An error names `path`.
TV_MUST_USE tv_status tv_weights_write_image(tv_weights *weights, const char *isa, FILE *stream,
                                             const char *path);
