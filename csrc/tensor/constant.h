// An immutable, reference-counted tensor that need not be in memory.
//
// A large weight is only a recipe: a range of the model's file, or an operator applied to other constants.
// It is loaded for as long as packing takes, so a built model holds each weight once, in the form that its
// kernel reads.
//
// Yet a built model must not need its file. So a form that can be turned back into the weight becomes the
// weight's *keeper*, from which it is loaded ever after. What has no keeper when the build ends is
// *detached*: its stored bytes are read into memory.
#pragma once

#include "base/lock.h"
#include "tensor/tensor.h"

// Constants up to this size are always resident, so inference and fusions can read them.
#define TV_SMALL_CONSTANT_BYTES 16384

// An operand that lies whole in a recipe's result, as those of Transpose, Concat and Cast do. The
// offset and the strides count the dense result's elements.
typedef struct tv_recipe_part {
  struct tv_constant *operand;
  int64_t offset;
  int64_t strides[TV_MAX_RANK];
} tv_recipe_part;

typedef struct tv_recipe {
  // Makes a dense row-major tensor that owns its memory. Any thread may call it, any number of times.
  tv_status (*load)(void *context, const tv_tensor *description, tv_tensor *out_tensor);
  void (*release)(void *context);
  void *context;
  int depth;  // How many recipes deep loading goes: 0 for a file.
  // Set if loading reads a file. Makes it read memory instead, and may be called again. A keeper takes the
  // place of such a recipe.
  tv_status (*detach)(void *context);
  size_t detached_bytes;        // The size of that memory.
  const tv_recipe_part *parts;  // They belong to the context.
  int part_count;
  // Set if operands lie in the result in a way that parts cannot say. Gives them keepers that read the
  // result's.
  tv_status (*entrust)(void *context, struct tv_constant *keeper);
} tv_recipe;

// How a weight is stored in fewer bits; see encoding.h.
typedef struct tv_encoding {
  tv_dtype dtype;  // TV_FLOAT16, TV_BFLOAT16, TV_INT8 or TV_INT4; TV_UNDEFINED for a weight as it is.
  // These are 0 for floats. Seen as (outer, length, inner), a tensor in integers has one scale and one zero
  // point for each `block` along its length.
  int64_t block;
  int64_t length;
  int64_t inner;
} tv_encoding;

typedef struct tv_constant {
  atomic_long references;
  // Equal identities mean equal contents. They key the packed weights that a model's variants share.
  uint64_t identity;
  tv_tensor tensor;  // Dense and row-major. `data` is NULL unless the constant is resident.
  tv_recipe recipe;
  tv_lock lock;  // For the keeper, and for the context of a recipe that can be detached.
  struct tv_constant *keeper;
  // Both are set if the contents are decoded from a narrower constant; see encoded_constant.h.
  tv_encoding encoding;
  struct tv_constant *stored;
  _Atomic float largest;  // Negative until tv_constant_largest_magnitude has found it.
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

// As tv_largest_magnitude. The constant remembers it, so only the first call may have to load anything.
TV_MUST_USE tv_status tv_constant_largest_magnitude(const tv_constant *constant, float *out_largest);

// Whether converting it to that dtype is known to lose nothing.
bool tv_constant_fits(const tv_constant *constant, tv_dtype dtype);

// The three below change where the contents come from, and never the contents. They are thread-safe.

// Whether a keeper would spare this constant, or one that lies in it, a file or a copy of its own.
bool tv_constant_needs_keeper(const tv_constant *constant);
// Gives those constants their keeper. It has this constant's shape and values, in any dtype that holds them,
// and refers to none of them.
TV_MUST_USE tv_status tv_constant_entrust(const tv_constant *constant, tv_constant *keeper);
// Afterwards loading needs no file.
TV_MUST_USE tv_status tv_constant_detach(const tv_constant *constant);

// The size of the copy that detaching takes, or 0 if there is a keeper.
size_t tv_constant_detached_bytes(const tv_constant *constant);
