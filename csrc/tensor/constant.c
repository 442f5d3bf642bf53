#include "tensor/constant.h"

#include "base/map.h"
#include "base/memory.h"

// Hashed, so that it is no likelier to meet an identity that a caller chose than any other hash is.
static uint64_t unique_identity(void) {
  static _Atomic uint64_t issued;
  uint64_t serial = atomic_fetch_add(&issued, 1);
  return tv_hash((uintptr_t)&issued, &serial, sizeof serial);
}

static tv_constant *new_constant(uint64_t identity) {
  tv_constant *constant = tv_allocate(1, sizeof *constant);
  if (constant != NULL) {
    atomic_init(&constant->references, 1);
    constant->identity = identity != 0 ? identity : unique_identity();
  }
  return constant;
}

static tv_status finish(tv_constant *constant, tv_status status, tv_constant **out_constant) {
  if (status != TV_OK) {
    tv_constant_release(constant);
    return status;
  }
  *out_constant = constant;
  return TV_OK;
}

static void drop_recipe(tv_recipe *recipe) {
  if (recipe->release != NULL) {
    recipe->release(recipe->context);
  }
  *recipe = (tv_recipe){0};
}

tv_status tv_constant_create(const tv_tensor *tensor, uint64_t identity, tv_constant **out_constant) {
  *out_constant = NULL;
  tv_constant *constant = new_constant(identity);
  if (constant == NULL) {
    return tv_out_of_memory();
  }
  return finish(constant, tv_tensor_keep(tensor, NULL, &constant->tensor), out_constant);
}

static tv_status adopt_description(tv_constant *constant, const tv_tensor *description) {
  TV_TRY(tv_tensor_init(&constant->tensor, description->dtype, description->rank, description->dims));
  if (tv_tensor_bytes(&constant->tensor) <= TV_SMALL_CONSTANT_BYTES) {
    tv_tensor loaded = {0};
    TV_TRY(tv_constant_load(constant, &loaded));
    constant->tensor = loaded;
    drop_recipe(&constant->recipe);
  }
  return TV_OK;
}

tv_status tv_constant_create_lazy(const tv_tensor *description, tv_recipe recipe, uint64_t identity,
                                  tv_constant **out_constant) {
  *out_constant = NULL;
  tv_constant *constant = new_constant(identity);
  if (constant == NULL) {
    drop_recipe(&recipe);
    return tv_out_of_memory();
  }
  constant->recipe = recipe;
  return finish(constant, adopt_description(constant, description), out_constant);
}

tv_constant *tv_constant_retain(tv_constant *constant) {
  if (constant != NULL) {
    atomic_fetch_add_explicit(&constant->references, 1, memory_order_relaxed);
  }
  return constant;
}

void tv_constant_release(tv_constant *constant) {
  if (constant != NULL && atomic_fetch_sub_explicit(&constant->references, 1, memory_order_acq_rel) == 1) {
    tv_tensor_release(&constant->tensor);
    drop_recipe(&constant->recipe);
    tv_free(constant);
  }
}

tv_status tv_constant_load(const tv_constant *constant, tv_tensor *out_tensor) {
  if (constant->recipe.load != NULL) {
    return constant->recipe.load(constant->recipe.context, &constant->tensor, out_tensor);
  }
  *out_tensor = constant->tensor;
  tv_blob_retain(out_tensor->storage);
  return TV_OK;
}
