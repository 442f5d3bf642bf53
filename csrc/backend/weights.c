#include "backend/weights.h"

#include <string.h>

#include "backend/weight_store.h"

static void store_release(tv_weight_store *shared) {
  if (atomic_fetch_sub(&shared->references, 1) != 1) {
    return;
  }
  for (tv_weight *each = shared->all; each; each = each->next) {
    for (tv_weight_form *made = each->forms; made; made = made->next) {
      tv_weight_form_drop(made);
    }
  }
  tv_weight_memory_free(&shared->memory);
  tv_blob_release(shared->image);
  tv_map_free(&shared->by_identity);
  tv_region_free(&shared->region);
  tv_free(shared);
}

static tv_status lease_store(tv_weight_store *shared, tv_weights **out_weights) {
  atomic_fetch_add(&shared->references, 1);
  *out_weights = tv_allocate(1, sizeof(tv_weights));
  if (!*out_weights) {
    store_release(shared);
    return tv_out_of_memory();
  }
  atomic_init(&(*out_weights)->references, 1);
  (*out_weights)->store = shared;
  return TV_OK;
}

tv_status tv_weights_create(bool lasting, tv_weights **out_weights) {
  *out_weights = NULL;
  tv_weight_store *shared = tv_allocate(1, sizeof *shared);
  if (!shared) {
    return tv_out_of_memory();
  }
  shared->lasting = lasting;
  return lease_store(shared, out_weights);
}

tv_status tv_weights_lease(const tv_weights *weights, tv_weights **out_weights) {
  return lease_store(weights->store, out_weights);
}

tv_weights *tv_weights_retain(tv_weights *weights) {
  atomic_fetch_add(&weights->references, 1);
  return weights;
}

void tv_weights_release(tv_weights *weights) {
  if (!weights || atomic_fetch_sub(&weights->references, 1) != 1) {
    return;
  }
  for (size_t index = 0; index < weights->forms.count; index++) {
    tv_weight_form *made = weights->forms.items[index];
    tv_lock_acquire(&weights->store->lock);
    if (--made->lease_count == 0 && !made->is_pinned) {
      tv_weight_form_drop(made);
    }
    tv_lock_release(&weights->store->lock);
  }
  store_release(weights->store);
  tv_free((void *)weights->forms.items);
  tv_map_free(&weights->has_form);
  tv_free(weights);
}

static bool lease_has(const tv_weights *weights, const tv_weight_form *made) {
  return tv_map_get(&weights->has_form, (const void *)&made->self, sizeof(tv_weight_form *)) != NULL;
}

static tv_status add_to_lease(tv_weights *weights, tv_weight_form *made) {
  if (lease_has(weights, made)) {
    return TV_OK;
  }
  TV_TRY(TV_ARRAY_PUSH(&weights->forms, made));
  made->lease_count++;
  return tv_map_put(&weights->has_form, (const void *)&made->self, sizeof(tv_weight_form *), made);
}

static tv_status find_weight(tv_weight_store *shared, const tv_constant *constant, tv_weight **out_weight) {
  *out_weight = tv_map_get(&shared->by_identity, &constant->identity, sizeof constant->identity);
  if (*out_weight) {
    return TV_OK;
  }
  tv_weight *added = TV_REGION_NEW(&shared->region, tv_weight, 1);
  if (!added) {
    return tv_out_of_memory();
  }
  added->identity = constant->identity;
  added->next = shared->all;
  shared->all = added;
  *out_weight = added;
  return tv_map_put(&shared->by_identity, &added->identity, sizeof added->identity, added);
}

static bool same_packing(const tv_packing *a, const tv_packing *b) {
  return a->pack == b->pack && a->dtype == b->dtype && a->bytes == b->bytes &&
         a->parameter_bytes == b->parameter_bytes &&
         (a->parameter_bytes == 0 || memcmp(a->parameters, b->parameters, a->parameter_bytes) == 0);
}

static tv_status find_record(tv_weight_store *shared, tv_weight *entry, tv_packing packing,
                             tv_weight_form **out_form) {
  for (*out_form = entry->forms; *out_form; *out_form = (*out_form)->next) {
    if (same_packing(&(*out_form)->packing, &packing)) {
      return TV_OK;
    }
  }
  tv_weight_form *added = TV_REGION_NEW(&shared->region, tv_weight_form, 1);
  if (packing.parameter_bytes) {
    packing.parameters = tv_region_copy(&shared->region, packing.parameters, 1, packing.parameter_bytes);
  }
  if (!added || (packing.parameter_bytes && !packing.parameters)) {
    return tv_out_of_memory();
  }
  *added = (tv_weight_form){.next = entry->forms, .self = added, .packing = packing};
  entry->forms = *out_form = added;
  return TV_OK;
}

static tv_status find_form_locked(tv_weights *weights, const tv_constant *constant,
                                  const tv_constant *const *companions, tv_packing packing,
                                  const tv_weight_form **out_form) {
  tv_weight_store *shared = weights->store;
  tv_weight *entry = NULL;
  for (int index = 0; companions && index < TV_MAX_COMPANIONS && companions[index]; index++) {
    TV_TRY(find_weight(shared, companions[index], &entry));
    entry->is_companion = true;
  }
  if (packing.dtype == TV_UNDEFINED) {
    packing.dtype = constant->tensor.dtype;
  }
  // Narrow floats need no decoding, and any form of them can be their keeper.
  constant = tv_dtype_is_float(constant->encoding.dtype) ? constant->stored : constant;
  tv_weight_form *found = NULL;
  TV_TRY(find_weight(shared, constant, &entry));
  TV_TRY(find_record(shared, entry, packing, &found));
  TV_TRY(add_to_lease(weights, found));
  *out_form = found;
  if (found->is_made) {
    return TV_OK;
  }
  TV_TRY(packing.pack
             ? tv_weight_form_make_packed(found, constant, companions, shared->image, &shared->memory)
             : tv_weight_form_make_plain(found, constant));
  found->times_made++;
  found->is_made = true;
  return shared->lasting ? tv_weight_form_offer_as_keeper(found, constant) : TV_OK;
}

static tv_status find_form(tv_weights *weights, const tv_constant *constant,
                           const tv_constant *const *companions, tv_packing packing,
                           const tv_weight_form **out_form) {
  tv_lock_acquire(&weights->store->lock);
  tv_status status = find_form_locked(weights, constant, companions, packing, out_form);
  tv_lock_release(&weights->store->lock);
  return status;
}

tv_status tv_weights_pack(tv_weights *weights, const tv_constant *constant, const tv_packing *packing,
                          const void **out_packed) {
  return tv_weights_pack_with(weights, constant, (const tv_constant *[TV_MAX_COMPANIONS]){0}, packing,
                              out_packed);
}

tv_status tv_weights_pack_with(tv_weights *weights, const tv_constant *constant,
                               const tv_constant *const companions[TV_MAX_COMPANIONS],
                               const tv_packing *packing, const void **out_packed) {
  const tv_weight_form *found = NULL;
  TV_TRY(find_form(weights, constant, companions, *packing, &found));
  *out_packed = found->packed->data;
  return TV_OK;
}

tv_status tv_weights_get(tv_weights *weights, const tv_constant *constant, tv_dtype dtype,
                         const tv_tensor **out_tensor) {
  const tv_weight_form *found = NULL;
  TV_TRY(find_form(weights, constant, NULL, (tv_packing){.dtype = dtype}, &found));
  *out_tensor = &found->tensor;
  return TV_OK;
}

tv_status tv_weights_upload(tv_weights *weights, const tv_constant *constant, const tv_backend *device,
                            tv_order order, const tv_tensor **out_tensor) {
  const tv_residence place = {device, order};
  const tv_weight_form *found = NULL;
  TV_TRY(find_form(weights, constant, NULL,
                   (tv_packing){.parameters = &place, .parameter_bytes = sizeof place}, &found));
  *out_tensor = &found->tensor;
  return TV_OK;
}

static const tv_constant *as_stored(const tv_constant *constant) {
  return constant->stored ? constant->stored : constant;
}

tv_status tv_weights_expect(tv_weights *weights, const tv_constant *constant) {
  constant = as_stored(constant);
  tv_lock_acquire(&weights->store->lock);
  tv_weight *entry = NULL;
  tv_status status = find_weight(weights->store, constant, &entry);
  if (!status) {
    entry->expected_bytes = tv_tensor_bytes(&constant->tensor);
  }
  tv_lock_release(&weights->store->lock);
  return status;
}

size_t tv_weights_bytes(tv_weights *weights) {
  tv_lock_acquire(&weights->store->lock);
  size_t bytes = 0;
  for (const tv_weight *each = weights->store->all; each; each = each->next) {
    bytes += tv_weight_is_waiting(each) ? each->expected_bytes : 0;
    for (const tv_weight_form *made = each->forms; made; made = made->next) {
      bytes += made->is_made ? made->bytes : 0;
    }
  }
  tv_lock_release(&weights->store->lock);
  return bytes;
}

size_t tv_weights_packed_bytes(tv_weights *weights, const tv_constant *constant) {
  tv_weight_store *shared = weights->store;
  constant = as_stored(constant);
  tv_lock_acquire(&shared->lock);
  const tv_weight *found = tv_map_get(&shared->by_identity, &constant->identity, sizeof constant->identity);
  size_t bytes = found && found->forms ? found->forms->packing.bytes : 0;
  tv_lock_release(&shared->lock);
  return bytes;
}

// What this reads of a form is written only while it is made, and a leased form is not made again.
size_t tv_weights_spare_bytes(const tv_weights *older, const tv_weights *newer) {
  size_t bytes = 0;
  for (size_t index = 0; index < older->forms.count; index++) {
    const tv_weight_form *made = older->forms.items[index];
    bytes += made->is_pinned || made->times_made > 1 || lease_has(newer, made) ? 0 : made->bytes;
  }
  return bytes;
}
