#include "tensor/collection.h"

#include "base/memory.h"

typedef struct owned_collection {
  tv_collection collection;
  tv_tensor items[];
} owned_collection;

static void destroy_collection(void *owner) {
  owned_collection *owned = owner;
  for (int64_t i = 0; i < owned->collection.count; i++) {
    tv_tensor_release(&owned->items[i]);
  }
  tv_free(owned);
}

tv_status tv_collection_create(tv_kind kind, tv_dtype dtype, const tv_tensor *items, int64_t count,
                               tv_allocator *allocator, tv_tensor *out_value) {
  // The items exist already, so their size cannot overflow.
  size_t size = sizeof(owned_collection) + (size_t)count * sizeof(tv_tensor);
  owned_collection *owned = tv_allocate(1, size);
  if (owned == NULL) {
    return tv_out_of_memory();
  }
  owned->collection.items = owned->items;
  for (int64_t i = 0; i < count; i++) {
    tv_status status = tv_tensor_keep(&items[i], allocator, &owned->items[i]);
    if (status != TV_OK) {
      destroy_collection(owned);
      return status;
    }
    owned->collection.count++;
  }
  tv_blob *storage = NULL;
  TV_TRY(tv_blob_wrap(&owned->collection, size, destroy_collection, owned, &storage));
  *out_value = (tv_tensor){.kind = kind, .dtype = dtype, .data = storage->data, .storage = storage};
  return TV_OK;
}
