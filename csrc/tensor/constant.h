// An immutable, reference-counted tensor that need not be in memory.
//
// A large weight is only a recipe: a range of the model's file, or an operator applied to other constants.
// It is loaded for as long as packing takes, so a built model holds each weight once, in the form that its
// kernel reads.
#pragma once

#include "tensor/tensor.h"

// Constants up to this size are always resident, so inference and fusions can read them.
#define TV_SMALL_CONSTANT_BYTES 16384

typedef struct tv_recipe {
  // Makes a dense row-major tensor that owns its memory. Any thread may call it, any number of times.
  tv_status (*load)(void *context, const tv_tensor *description, tv_tensor *out_tensor);
  void (*release)(void *context);
  void *context;
  int depth;  // How many recipes deep loading goes: 0 for a file.
} tv_recipe;

typedef struct tv_constant {
  atomic_long references;
  // Equal identities mean equal contents. They key the packed weights that a model's variants share.
  uint64_t identity;
  tv_tensor tensor;  // Dense and row-major. `data` is NULL unless the constant is resident.
  tv_recipe recipe;
} tv_constant;

// Keeps `tensor`, as tv_tensor_keep does. An `identity` of 0 asks for a new, unique one.
TV_MUST_USE tv_status tv_constant_create(const tv_tensor *tensor, uint64_t identity,
                                         tv_constant **out_constant);
// Takes over the recipe, also on failure. Loads at once if the constant is small.
TV_MUST_USE tv_status tv_constant_create_lazy(const tv_tensor *description, tv_recipe recipe,
                                              uint64_t identity, tv_constant **out_constant);
// Both accept NULL.
tv_constant *tv_constant_retain(tv_constant *constant);
void tv_constant_release(tv_constant *constant);

// The caller releases the tensor, and does not write to it.
TV_MUST_USE tv_status tv_constant_load(const tv_constant *constant, tv_tensor *out_tensor);
