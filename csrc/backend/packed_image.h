// Packed weights as a file holds them, so that a model need not pack them again.
//
// An image is a cache. It serves only the build of this library that wrote it, and only under the same kernel
// table, so no packing has to stay the same from one release to the next. Anywhere else it is ignored.
#pragma once

#include <stdio.h>

#include "backend/weights.h"

typedef struct tv_packed_form {
  uint64_t identity;  // The constant's.
  uint64_t packing;   // From tv_packed_key.
  uint64_t offset;    // From the start of the image.
  uint64_t bytes;
} tv_packed_form;

// Tells a packing from all others, and is the same in every process.
uint64_t tv_packed_key(const tv_packing *packing);

// Whether this build, with that kernel table, can use the image.
bool tv_packed_image_fits(const tv_blob *image, const char *isa);
// For an image that fits. NULL if it lacks that form; with a NULL `packing`, if it has no form of the
// constant.
const void *tv_packed_image_find(const tv_blob *image, uint64_t identity, const tv_packing *packing);

// For an image that fits: gives back the pages of the forms that are not in use.
void tv_packed_image_trim(tv_blob *image,
                          bool (*in_use)(void *context, uint64_t identity, const void *contents),
                          void *context);

// Writes the forms in their order, and sets their offsets. `contents` has the memory of each. Returns false,
// with errno set, if the stream fails.
bool tv_packed_image_write(FILE *stream, const char *isa, tv_packed_form *forms, const void *const *contents,
                           size_t count);
