// One form of one weight: packed for a kernel, converted to another dtype, or copied to a device. weights.c
// decides when a form is made and dropped, and holds its lock meanwhile.
#pragma once

#include "backend/backend.h"
#include "backend/weight_memory.h"
#include "backend/weights.h"

// It stays on record after its contents are dropped.
typedef struct tv_weight_form {
  struct tv_weight_form *next;
  struct tv_weight_form *self;  // Its key in leases.
  tv_packing packing;           // Without a `pack` function for a plain tensor.
  tv_blob *packed;              // Either this,
  tv_tensor tensor;             // or this, if it is made.
  size_t bytes;
  bool is_made;
  bool is_pinned;  // It is a keeper, or lies in the image: dropping it would free nothing.
  int lease_count;
  int times_made;
} tv_weight_form;

// The parameters of a plain form that is in a device's memory.
typedef struct tv_residence {
  const tv_backend *device;
  tv_order order;
} tv_residence;

// For a form without a `pack` function.
TV_MUST_USE tv_status tv_weight_form_make_plain(tv_weight_form *made, const tv_constant *constant);
// Takes the contents from `image`, which may be NULL, or else packs them into `memory`.
TV_MUST_USE tv_status tv_weight_form_make_packed(tv_weight_form *made, const tv_constant *constant,
                                                 const tv_constant *const *companions, tv_blob *image,
                                                 tv_weight_memory *memory);
// Makes the form its constant's keeper, and pins it, if the constant needs one and can be got back from it.
TV_MUST_USE tv_status tv_weight_form_offer_as_keeper(tv_weight_form *made, const tv_constant *constant);
void tv_weight_form_drop(tv_weight_form *made);
