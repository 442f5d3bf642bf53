#include "backend/weights.h"

#include <errno.h>
#include <string.h>

#include "backend/packed_image.h"
#include "backend/transfer.h"
#include "backend/unpack.h"
#include "backend/weight_memory.h"
#include "base/array.h"
#include "base/lock.h"
#include "base/log.h"
#include "base/map.h"

// It stays on record after its contents are dropped.
typedef struct form {
  struct form *next;
  struct form *self;   // Its key in leases.
  tv_packing packing;  // Without a `pack` function for a plain tensor.
  tv_blob *packed;     // Either this,
  tv_tensor tensor;    // or this, if it is made.
  size_t bytes;
  bool is_made;
  bool is_pinned;  // It is a keeper, or lies in the image: dropping it would free nothing.
  int lease_count;
  int times_made;
} form;

typedef struct weight {
  struct weight *next;
  uint64_t identity;
  form *forms;
  size_t expected_bytes;  // Until it has a form, or is part of another weight's.
  bool is_companion;
} weight;

typedef struct store {
  atomic_long references;
  tv_lock lock;  // Held while packing too, so that no form is made twice. It also guards the leases.
  bool lasting;
  tv_region region;
  tv_map by_identity;
  weight *all;  // The newest first.
  tv_blob *image;
  tv_weight_memory memory;
} store;

struct tv_weights {
  atomic_long references;
  store *store;
  TV_ARRAY(form *) forms;
  tv_map has_form;
};

static void drop_contents(form *made) {
  tv_blob_release(made->packed);
  made->packed = NULL;
  tv_tensor_release(&made->tensor);
  made->is_made = false;
}

static void store_release(store *shared) {
  if (atomic_fetch_sub(&shared->references, 1) != 1) {
    return;
  }
  for (weight *each = shared->all; each; each = each->next) {
    for (form *made = each->forms; made; made = made->next) {
      drop_contents(made);
    }
  }
  tv_weight_memory_free(&shared->memory);
  tv_blob_release(shared->image);
  tv_map_free(&shared->by_identity);
  tv_region_free(&shared->region);
  tv_free(shared);
}

static tv_status lease_store(store *shared, tv_weights **out_weights) {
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
  store *shared = tv_allocate(1, sizeof *shared);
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
    form *made = weights->forms.items[index];
    tv_lock_acquire(&weights->store->lock);
    if (--made->lease_count == 0 && !made->is_pinned) {
      drop_contents(made);
    }
    tv_lock_release(&weights->store->lock);
  }
  store_release(weights->store);
  tv_free((void *)weights->forms.items);
  tv_map_free(&weights->has_form);
  tv_free(weights);
}

static bool lease_has(const tv_weights *weights, const form *made) {
  return tv_map_get(&weights->has_form, (const void *)&made->self, sizeof(form *)) != NULL;
}

static tv_status add_to_lease(tv_weights *weights, form *made) {
  if (lease_has(weights, made)) {
    return TV_OK;
  }
  TV_TRY(TV_ARRAY_PUSH(&weights->forms, made));
  made->lease_count++;
  return tv_map_put(&weights->has_form, (const void *)&made->self, sizeof(form *), made);
}

static tv_status find_weight(store *shared, const tv_constant *constant, weight **out_weight) {
  *out_weight = tv_map_get(&shared->by_identity, &constant->identity, sizeof constant->identity);
  if (*out_weight) {
    return TV_OK;
  }
  weight *added = TV_REGION_NEW(&shared->region, weight, 1);
  if (!added) {
    return tv_out_of_memory();
  }
  added->identity = constant->identity;
  added->next = shared->all;
  shared->all = added;
  *out_weight = added;
  return tv_map_put(&shared->by_identity, &added->identity, sizeof added->identity, added);
}

static bool is_waiting(const weight *entry) {
  return entry->expected_bytes > 0 && !entry->forms && !entry->is_companion;
}

static bool same_packing(const tv_packing *a, const tv_packing *b) {
  return a->pack == b->pack && a->dtype == b->dtype && a->bytes == b->bytes &&
         a->parameter_bytes == b->parameter_bytes &&
         (a->parameter_bytes == 0 || memcmp(a->parameters, b->parameters, a->parameter_bytes) == 0);
}

static tv_status find_record(store *shared, weight *entry, tv_packing packing, form **out_form) {
  for (*out_form = entry->forms; *out_form; *out_form = (*out_form)->next) {
    if (same_packing(&(*out_form)->packing, &packing)) {
      return TV_OK;
    }
  }
  form *added = TV_REGION_NEW(&shared->region, form, 1);
  if (packing.parameter_bytes) {
    packing.parameters = tv_region_copy(&shared->region, packing.parameters, 1, packing.parameter_bytes);
  }
  if (!added || (packing.parameter_bytes && !packing.parameters)) {
    return tv_out_of_memory();
  }
  *added = (form){.next = entry->forms, .self = added, .packing = packing};
  entry->forms = *out_form = added;
  return TV_OK;
}

static tv_status load_as(const tv_constant *constant, tv_dtype dtype, tv_tensor *out_tensor) {
  if (dtype == constant->tensor.dtype) {
    return tv_constant_load(constant, out_tensor);
  }
  TV_TRY(tv_tensor_init(out_tensor, dtype, constant->tensor.rank, constant->tensor.dims));
  tv_tensor source = {0};
  TV_TRY(tv_constant_load(constant, &source));
  tv_status status = tv_tensor_allocate(out_tensor, NULL);
  if (!status) {
    tv_tensor_copy(&source, out_tensor, NULL);
  }
  tv_tensor_release(&source);
  return status;
}

// The parameters of a plain form that is in a device's memory.
typedef struct residence {
  const tv_backend *device;
  tv_order order;
} residence;

static tv_status move_to_device(tv_tensor *tensor, const residence *place) {
  tv_tensor source = *tensor;
  *tensor = (tv_tensor){0};
  tv_status status = tv_tensor_init(tensor, source.dtype, source.rank, source.dims);
  if (!status) {
    tv_tensor_set_order(tensor, place->order);
    tensor->device = place->device;
    status = tv_transfer_allocate(tensor, NULL);
  }
  status = status ? status : tv_transfer(NULL, &source, tensor, NULL);
  tv_tensor_release(&source);
  if (status) {
    tv_tensor_release(tensor);
  }
  return status;
}

static tv_status make_plain(const tv_constant *constant, form *made) {
  const tv_packing *packing = &made->packing;
  TV_TRY(load_as(constant, packing->dtype, &made->tensor));
  made->bytes = tv_tensor_bytes(&made->tensor);
  return packing->parameter_bytes ? move_to_device(&made->tensor, packing->parameters) : TV_OK;
}

static tv_status make_packed(store *shared, const tv_constant *constant, const tv_constant *const *companions,
                             form *made) {
  const tv_packing *packing = &made->packing;
  made->bytes = packing->bytes;
  const char *in_image =
      shared->image ? tv_packed_image_find(shared->image, constant->identity, packing) : NULL;
  if (in_image) {
    const size_t offset = (size_t)(in_image - (const char *)shared->image->data);
    TV_TRY(tv_blob_slice(shared->image, offset, packing->bytes, &made->packed));
    made->is_pinned = true;
    return TV_OK;
  }
  tv_tensor sources[1 + TV_MAX_COMPANIONS] = {0};
  tv_status status = load_as(constant, packing->dtype, &sources[0]);
  for (int index = 0; !status && index < TV_MAX_COMPANIONS && companions[index]; index++) {
    status = tv_constant_load(companions[index], &sources[1 + index]);
  }
  status = status ? status : tv_weight_memory_allocate(&shared->memory, packing->bytes, &made->packed);
  if (!status) {
    packing->pack(sources, packing->parameters, made->packed->data);
  }
  for (size_t index = 0; index < TV_COUNT_OF(sources); index++) {
    tv_tensor_release(&sources[index]);
  }
  return status;
}

static tv_status offer_as_keeper(const tv_constant *constant, form *made) {
  const bool is_reversible = made->packed
                                 ? tv_packing_is_reversible(&made->packing, constant)
                                 : !made->tensor.device && tv_constant_fits(constant, made->tensor.dtype);
  if (!is_reversible || !tv_constant_needs_keeper(constant)) {
    return TV_OK;
  }
  tv_constant *keeper = NULL;
  TV_TRY(made->packed ? tv_unpacked_constant(constant, &made->packing, made->packed, &keeper)
                      : tv_constant_create(&made->tensor, 0, &keeper));
  made->is_pinned = true;
  tv_status status = tv_constant_entrust(constant, keeper);
  tv_constant_release(keeper);
  return status;
}

static tv_status find_form_locked(tv_weights *weights, const tv_constant *constant,
                                  const tv_constant *const *companions, tv_packing packing,
                                  const form **out_form) {
  store *shared = weights->store;
  weight *entry = NULL;
  for (int index = 0; companions && index < TV_MAX_COMPANIONS && companions[index]; index++) {
    TV_TRY(find_weight(shared, companions[index], &entry));
    entry->is_companion = true;
  }
  if (packing.dtype == TV_UNDEFINED) {
    packing.dtype = constant->tensor.dtype;
  }
  // Narrow floats need no decoding, and any form of them can be their keeper.
  constant = tv_dtype_is_float(constant->encoding.dtype) ? constant->stored : constant;
  form *found = NULL;
  TV_TRY(find_weight(shared, constant, &entry));
  TV_TRY(find_record(shared, entry, packing, &found));
  TV_TRY(add_to_lease(weights, found));
  *out_form = found;
  if (found->is_made) {
    return TV_OK;
  }
  TV_TRY(packing.pack ? make_packed(shared, constant, companions, found) : make_plain(constant, found));
  found->times_made++;
  found->is_made = true;
  return shared->lasting ? offer_as_keeper(constant, found) : TV_OK;
}

static tv_status find_form(tv_weights *weights, const tv_constant *constant,
                           const tv_constant *const *companions, tv_packing packing, const form **out_form) {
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
  const form *found = NULL;
  TV_TRY(find_form(weights, constant, companions, *packing, &found));
  *out_packed = found->packed->data;
  return TV_OK;
}

tv_status tv_weights_get(tv_weights *weights, const tv_constant *constant, tv_dtype dtype,
                         const tv_tensor **out_tensor) {
  const form *found = NULL;
  TV_TRY(find_form(weights, constant, NULL, (tv_packing){.dtype = dtype}, &found));
  *out_tensor = &found->tensor;
  return TV_OK;
}

tv_status tv_weights_upload(tv_weights *weights, const tv_constant *constant, const tv_backend *device,
                            tv_order order, const tv_tensor **out_tensor) {
  const residence place = {device, order};
  const form *found = NULL;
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
  weight *entry = NULL;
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
  for (const weight *each = weights->store->all; each; each = each->next) {
    bytes += is_waiting(each) ? each->expected_bytes : 0;
    for (const form *made = each->forms; made; made = made->next) {
      bytes += made->is_made ? made->bytes : 0;
    }
  }
  tv_lock_release(&weights->store->lock);
  return bytes;
}

size_t tv_weights_packed_bytes(tv_weights *weights, const tv_constant *constant) {
  store *shared = weights->store;
  constant = as_stored(constant);
  tv_lock_acquire(&shared->lock);
  const weight *found = tv_map_get(&shared->by_identity, &constant->identity, sizeof constant->identity);
  size_t bytes = found && found->forms ? found->forms->packing.bytes : 0;
  tv_lock_release(&shared->lock);
  return bytes;
}

// What this reads of a form is written only while it is made, and a leased form is not made again.
size_t tv_weights_spare_bytes(const tv_weights *older, const tv_weights *newer) {
  size_t bytes = 0;
  for (size_t index = 0; index < older->forms.count; index++) {
    const form *made = older->forms.items[index];
    bytes += made->is_pinned || made->times_made > 1 || lease_has(newer, made) ? 0 : made->bytes;
  }
  return bytes;
}

void tv_weights_use_image(tv_weights *weights, tv_blob *image, const char *isa) {
  if (image && tv_packed_image_fits(image, isa)) {
    weights->store->image = tv_blob_retain(image);
  } else if (image) {
    tv_log(TV_LOG_INFO, "the file's packed weights are for another build or processor");
  }
}

bool tv_weights_awaits_image(tv_weights *weights) {
  store *shared = weights->store;
  tv_lock_acquire(&shared->lock);
  const weight *each = shared->image ? shared->all : NULL;
  while (each && !(is_waiting(each) && tv_packed_image_find(shared->image, each->identity, NULL))) {
    each = each->next;
  }
  tv_lock_release(&shared->lock);
  return each != NULL;
}

static bool has_taken(void *context, uint64_t identity, const void *contents) {
  const weight *entry = tv_map_get(&((store *)context)->by_identity, &identity, sizeof identity);
  const form *made = entry ? entry->forms : NULL;
  while (made && !(made->packed && made->packed->data == contents)) {
    made = made->next;
  }
  return made != NULL;
}

void tv_weights_trim_image(tv_weights *weights) {
  store *shared = weights->store;
  tv_lock_acquire(&shared->lock);
  if (shared->image) {
    tv_packed_image_trim(shared->image, has_taken, shared);
  }
  tv_blob_release(shared->image);
  shared->image = NULL;
  tv_lock_release(&shared->lock);
}

// Fills the lists from their ends, which puts the forms in the order in which they are read. NULL only
// counts.
static size_t list_packed(const store *shared, tv_packed_form *forms_end, const void **contents_end) {
  size_t count = 0;
  for (const weight *each = shared->all; each; each = each->next) {
    for (const form *made = each->forms; made; made = made->next) {
      count += made->packed != NULL;
      if (made->packed && forms_end) {
        *--forms_end =
            (tv_packed_form){each->identity, tv_packed_key(&made->packing), 0, made->packing.bytes};
        *--contents_end = made->packed->data;
      }
    }
  }
  return count;
}

tv_status tv_weights_write_image(tv_weights *weights, const char *isa, FILE *stream, const char *path) {
  store *shared = weights->store;
  tv_lock_acquire(&shared->lock);
  size_t count = list_packed(shared, NULL, NULL);
  tv_packed_form *forms = tv_allocate(count, sizeof *forms);
  const void **contents = (const void **)tv_allocate(count, sizeof *contents);
  tv_status status = forms && contents ? TV_OK : tv_out_of_memory();
  if (!status) {
    list_packed(shared, forms + count, contents + count);
    status = tv_packed_image_write(stream, isa, forms, contents, count) ? TV_OK : tv_fail_os(errno, path);
  }
  tv_lock_release(&shared->lock);
  tv_free(forms);
  tv_free((void *)contents);
  return status;
}
