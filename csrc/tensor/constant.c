#include "tensor/constant.h"

#include <string.h>

#include "base/map.h"
#include "base/memory.h"
#include "tensor/numbers.h"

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
    atomic_init(&constant->largest, -1);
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
    tv_constant_release(constant->keeper);
    tv_constant_release(constant->stored);
    tv_free(constant);
  }
}

// Who holds the lock may change where the contents come from, though the constant is immutable to all others.
static tv_constant *lock(const tv_constant *constant) {
  tv_constant *locked = (tv_constant *)constant;
  tv_lock_acquire(&locked->lock);
  return locked;
}

tv_status tv_constant_load(const tv_constant *constant, tv_tensor *out_tensor) {
  if (constant->recipe.load == NULL) {
    *out_tensor = constant->tensor;
    tv_blob_retain(out_tensor->storage);
    return TV_OK;
  }
  tv_constant *locked = lock(constant);
  tv_status status = locked->keeper != NULL
                         ? tv_constant_load(locked->keeper, out_tensor)
                         : locked->recipe.load(locked->recipe.context, &locked->tensor, out_tensor);
  tv_lock_release(&locked->lock);
  return status;
}

static tv_status find_largest_magnitude(const tv_constant *constant, float *out_largest) {
  if (constant->stored != NULL && constant->encoding.block == 0) {
    return tv_constant_largest_magnitude(constant->stored, out_largest);
  }
  const tv_recipe *recipe = &constant->recipe;
  if (recipe->part_count > 0 && tv_constant_fits(recipe->parts[0].operand, constant->tensor.dtype)) {
    *out_largest = 0;
    for (int index = 0; index < recipe->part_count; index++) {
      float largest = 0;
      TV_TRY(tv_constant_largest_magnitude(recipe->parts[index].operand, &largest));
      *out_largest = largest > *out_largest ? largest : *out_largest;
    }
    return TV_OK;
  }
  tv_tensor tensor = {0};
  TV_TRY(tv_constant_load(constant, &tensor));
  *out_largest = tv_largest_magnitude(&tensor);
  tv_tensor_release(&tensor);
  return TV_OK;
}

tv_status tv_constant_largest_magnitude(const tv_constant *constant, float *out_largest) {
  *out_largest = atomic_load(&constant->largest);
  if (*out_largest < 0) {
    TV_TRY(find_largest_magnitude(constant, out_largest));
    atomic_store(&((tv_constant *)constant)->largest, *out_largest);
  }
  return TV_OK;
}

bool tv_constant_fits(const tv_constant *constant, tv_dtype dtype) {
  const tv_dtype own = constant->tensor.dtype;
  return own == dtype || (tv_dtypes_have(TV_FLOATS, own) && tv_dtypes_have(TV_FLOATS, dtype) &&
                          tv_dtype_size(own) < tv_dtype_size(dtype));
}

static bool needs_part(const tv_constant *whole, const tv_recipe_part *part) {
  return tv_constant_fits(part->operand, whole->tensor.dtype) && tv_constant_needs_keeper(part->operand);
}

bool tv_constant_needs_keeper(const tv_constant *constant) {
  tv_constant *locked = lock(constant);
  const bool is_kept = locked->keeper != NULL;
  tv_lock_release(&locked->lock);
  bool needed = constant->recipe.detach != NULL || constant->recipe.entrust != NULL;
  for (int index = 0; !is_kept && !needed && index < constant->recipe.part_count; index++) {
    needed = needs_part(constant, &constant->recipe.parts[index]);
  }
  return needed && !is_kept;
}

// Its `operand` is the whole that the part lies in.
static tv_status load_part(void *context, const tv_tensor *description, tv_tensor *out_tensor) {
  const tv_recipe_part *part = context;
  tv_tensor view = {0};
  TV_TRY(tv_constant_load(part->operand, &view));
  view.data = (char *)view.data + (size_t)part->offset * tv_dtype_size(view.dtype);
  view.rank = description->rank;
  memcpy(view.dims, description->dims, sizeof view.dims);
  memcpy(view.strides, part->strides, sizeof view.strides);
  if (view.dtype == description->dtype && tv_tensor_is_dense(&view) &&
      tv_tensor_count(&view) == tv_tensor_count(&part->operand->tensor)) {
    *out_tensor = view;
    return TV_OK;
  }
  *out_tensor = *description;
  tv_status status = tv_tensor_allocate(out_tensor, NULL);
  if (status == TV_OK) {
    tv_tensor_copy(&view, out_tensor, NULL);
  }
  tv_tensor_release(&view);
  return status;
}

static void release_part(void *context) {
  tv_constant_release(((tv_recipe_part *)context)->operand);
  tv_free(context);
}

static tv_status entrust_part(const tv_recipe_part *part, tv_constant *whole) {
  if (!needs_part(whole, part)) {
    return TV_OK;
  }
  tv_recipe_part *place = tv_allocate(1, sizeof *place);
  if (place == NULL) {
    return tv_out_of_memory();
  }
  *place = *part;
  place->operand = tv_constant_retain(whole);
  const tv_recipe recipe = {.load = load_part, .release = release_part, .context = place};
  tv_constant *keeper = NULL;
  TV_TRY(tv_constant_create_lazy(&part->operand->tensor, recipe, 0, &keeper));
  tv_status status = tv_constant_entrust(part->operand, keeper);
  tv_constant_release(keeper);
  return status;
}

tv_status tv_constant_entrust(const tv_constant *constant, tv_constant *keeper) {
  if (keeper->tensor.dtype != constant->tensor.dtype) {
    tv_recipe_part all = {.operand = (tv_constant *)constant};
    memcpy(all.strides, constant->tensor.strides, sizeof all.strides);
    return entrust_part(&all, keeper);
  }
  for (int index = 0; index < constant->recipe.part_count; index++) {
    TV_TRY(entrust_part(&constant->recipe.parts[index], keeper));
  }
  TV_TRY(constant->recipe.entrust != NULL ? constant->recipe.entrust(constant->recipe.context, keeper)
                                          : TV_OK);
  tv_recipe replaced = {0};
  tv_constant *locked = lock(constant);
  if (locked->keeper == NULL) {
    locked->keeper = tv_constant_retain(keeper);
    if (locked->recipe.detach != NULL) {
      replaced = locked->recipe;
      locked->recipe.release = NULL;
    }
  }
  tv_lock_release(&locked->lock);
  drop_recipe(&replaced);
  return TV_OK;
}

tv_status tv_constant_detach(const tv_constant *constant) {
  if (constant->recipe.detach == NULL) {
    return constant->stored != NULL ? tv_constant_detach(constant->stored) : TV_OK;
  }
  tv_constant *locked = lock(constant);
  tv_status status = locked->keeper == NULL ? locked->recipe.detach(locked->recipe.context) : TV_OK;
  tv_lock_release(&locked->lock);
  return status;
}

size_t tv_constant_detached_bytes(const tv_constant *constant) {
  if (constant->recipe.detach == NULL) {
    return constant->stored != NULL ? tv_constant_detached_bytes(constant->stored) : 0;
  }
  tv_constant *locked = lock(constant);
  const size_t bytes = locked->keeper == NULL ? locked->recipe.detached_bytes : 0;
  tv_lock_release(&locked->lock);
  return bytes;
}
