#include "backend/weights.h"

#include <errno.h>
#include <string.h>

#include "backend/packed_image.h"
#include "backend/transfer.h"
#include "base/array.h"
#include "base/checked.h"
#include "base/lock.h"
#include "base/log.h"
#include "base/map.h"

// Below this, a packed form comes from the heap, so that a tiny model does not occupy a huge page.
#define SMALL_FORM_BYTES ((size_t)64 << 10)
#define HUGE_PAGE_BYTES ((int64_t)2 << 20)
// Chunks double up to this size. Their unused ends are never touched, and so cost only address space.
#define LARGEST_CHUNK_BYTES ((int64_t)64 << 20)

typedef struct form {
  struct form *next;
  tv_packing packing;  // Without a `pack` function for a plain tensor.
  const void *packed;
  tv_tensor tensor;
} form;

typedef struct weight {
  struct weight *next;
  uint64_t identity;
  form *forms;
  tv_tensor held;
  bool is_companion;  // It is part of another weight's form.
} weight;

typedef struct chunk {
  char *memory;
  size_t mapped_bytes;  // 0 for the heap.
} chunk;

struct tv_weights {
  atomic_long references;
  tv_lock lock;  // Held while packing too, so that no form is made twice.
  tv_region region;
  tv_map by_identity;
  weight *all;  // The newest first.
  tv_blob *image;
  TV_ARRAY(chunk) chunks;
  char *next;
  size_t available;
  size_t bytes;
};

tv_status tv_weights_create(tv_weights **out_weights) {
  *out_weights = tv_allocate(1, sizeof(tv_weights));
  if (!*out_weights) {
    return tv_out_of_memory();
  }
  atomic_init(&(*out_weights)->references, 1);
  return TV_OK;
}

tv_weights *tv_weights_retain(tv_weights *weights) {
  atomic_fetch_add(&weights->references, 1);
  return weights;
}

static void chunk_free(chunk freed) {
  if (freed.mapped_bytes) {
    tv_pages_unmap(freed.memory, freed.mapped_bytes);
  } else {
    tv_free(freed.memory);
  }
}

void tv_weights_release(tv_weights *weights) {
  if (!weights || atomic_fetch_sub(&weights->references, 1) != 1) {
    return;
  }
  for (weight *each = weights->all; each; each = each->next) {
    tv_tensor_release(&each->held);
    for (form *made = each->forms; made; made = made->next) {
      tv_tensor_release(&made->tensor);
    }
  }
  for (size_t index = 0; index < weights->chunks.count; index++) {
    chunk_free(weights->chunks.items[index]);
  }
  tv_blob_release(weights->image);
  tv_free(weights->chunks.items);
  tv_map_free(&weights->by_identity);
  tv_region_free(&weights->region);
  tv_free(weights);
}

static tv_status add_chunk(tv_weights *weights, chunk added) {
  if (!added.memory) {
    return tv_out_of_memory();
  }
  tv_status status = TV_ARRAY_PUSH(&weights->chunks, added);
  if (status) {
    chunk_free(added);
  }
  return status;
}

static tv_status allocate_zeroed(tv_weights *weights, size_t bytes, void **out_memory) {
  TV_TRY(tv_allocator_check(NULL, bytes));
  bytes = (size_t)tv_round_up((int64_t)bytes, TV_ALIGNMENT);
  if (bytes < SMALL_FORM_BYTES && bytes >= weights->available) {
    chunk small = {tv_allocate_aligned(bytes), 0};
    TV_TRY(add_chunk(weights, small));
    *out_memory = memset(small.memory, 0, bytes);
    return TV_OK;
  }
  if (bytes > weights->available) {
    int64_t wanted = tv_max((int64_t)bytes, tv_min((int64_t)weights->bytes, LARGEST_CHUNK_BYTES));
    size_t size = (size_t)tv_round_up(wanted, HUGE_PAGE_BYTES);
    chunk large = {tv_pages_map(size), size};
    TV_TRY(add_chunk(weights, large));
    weights->next = large.memory;
    weights->available = size;
  }
  *out_memory = weights->next;
  weights->next += bytes;
  weights->available -= bytes;
  return TV_OK;
}

static tv_status find_weight(tv_weights *weights, const tv_constant *constant, weight **out_weight) {
  *out_weight = tv_map_get(&weights->by_identity, &constant->identity, sizeof constant->identity);
  if (*out_weight) {
    return TV_OK;
  }
  weight *added = TV_REGION_NEW(&weights->region, weight, 1);
  if (!added) {
    return tv_out_of_memory();
  }
  added->identity = constant->identity;
  added->next = weights->all;
  weights->all = added;
  *out_weight = added;
  return tv_map_put(&weights->by_identity, &added->identity, sizeof added->identity, added);
}

static bool same_packing(const tv_packing *a, const tv_packing *b) {
  return a->pack == b->pack && a->dtype == b->dtype && a->bytes == b->bytes &&
         a->parameter_bytes == b->parameter_bytes &&
         (a->parameter_bytes == 0 || memcmp(a->parameters, b->parameters, a->parameter_bytes) == 0);
}

// Takes the contents from memory if they are there, since loading may mean reading a file.
static tv_status load_source(const weight *entry, const tv_constant *constant, tv_tensor *out_tensor) {
  const tv_tensor *resident = entry->held.data ? &entry->held : NULL;
  for (const form *made = entry->forms; made; made = made->next) {
    if (made->tensor.data && !made->tensor.device && made->tensor.dtype == constant->tensor.dtype) {
      resident = &made->tensor;
    }
  }
  return resident ? tv_tensor_keep(resident, NULL, out_tensor) : tv_constant_load(constant, out_tensor);
}

static tv_status load_as(const weight *entry, const tv_constant *constant, tv_dtype dtype,
                         tv_tensor *out_tensor) {
  if (dtype == constant->tensor.dtype) {
    return load_source(entry, constant, out_tensor);
  }
  TV_TRY(tv_tensor_init(out_tensor, dtype, constant->tensor.rank, constant->tensor.dims));
  tv_tensor source = {0};
  TV_TRY(load_source(entry, constant, &source));
  tv_status status = tv_tensor_allocate(out_tensor, NULL);
  if (!status) {
    tv_tensor_copy(&source, out_tensor, NULL);
  }
  tv_tensor_release(&source);
  return status;
}

// Without `out_tensors`, only notes that they need not be held.
static tv_status load_companions(tv_weights *weights, const tv_constant *const *companions,
                                 tv_tensor *out_tensors) {
  for (int index = 0; index < TV_MAX_COMPANIONS && companions[index]; index++) {
    weight *entry = NULL;
    TV_TRY(find_weight(weights, companions[index], &entry));
    TV_TRY(out_tensors ? load_source(entry, companions[index], &out_tensors[index]) : TV_OK);
    entry->is_companion = true;
  }
  return TV_OK;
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

static tv_status make_form(tv_weights *weights, const weight *entry, const tv_constant *constant,
                           const tv_constant *const *companions, form *made) {
  const tv_packing *packing = &made->packing;
  made->packed =
      weights->image && packing->pack ? tv_packed_image_find(weights->image, entry->identity, packing) : NULL;
  if (made->packed) {
    weights->bytes += packing->bytes;
    return load_companions(weights, companions, NULL);
  }
  if (!packing->pack) {
    TV_TRY(load_as(entry, constant, packing->dtype, &made->tensor));
    TV_TRY(packing->parameter_bytes ? move_to_device(&made->tensor, packing->parameters) : TV_OK);
    weights->bytes += tv_tensor_bytes(&made->tensor);
    return TV_OK;
  }
  tv_tensor sources[1 + TV_MAX_COMPANIONS] = {0};
  void *target = NULL;
  tv_status status = load_as(entry, constant, packing->dtype, &sources[0]);
  status = status ? status : load_companions(weights, companions, &sources[1]);
  status = status ? status : allocate_zeroed(weights, packing->bytes, &target);
  if (!status) {
    packing->pack(sources, packing->parameters, target);
    made->packed = target;
    weights->bytes += packing->bytes;
  }
  for (size_t index = 0; index < TV_COUNT_OF(sources); index++) {
    tv_tensor_release(&sources[index]);
  }
  return status;
}

static tv_status find_form_locked(tv_weights *weights, const tv_constant *constant,
                                  const tv_constant *const *companions, tv_packing packing,
                                  const form **out_form) {
  weight *entry = NULL;
  TV_TRY(find_weight(weights, constant, &entry));
  if (packing.dtype == TV_UNDEFINED) {
    packing.dtype = constant->tensor.dtype;
  }
  for (*out_form = entry->forms; *out_form; *out_form = (*out_form)->next) {
    if (same_packing(&(*out_form)->packing, &packing)) {
      return TV_OK;
    }
  }
  form *made = TV_REGION_NEW(&weights->region, form, 1);
  if (packing.parameter_bytes) {
    packing.parameters = tv_region_copy(&weights->region, packing.parameters, 1, packing.parameter_bytes);
  }
  if (!made || (packing.parameter_bytes && !packing.parameters)) {
    return tv_out_of_memory();
  }
  made->packing = packing;
  made->next = entry->forms;
  TV_TRY(make_form(weights, entry, constant, companions, made));
  entry->forms = made;
  tv_tensor_release(&entry->held);
  *out_form = made;
  return TV_OK;
}

static tv_status find_form(tv_weights *weights, const tv_constant *constant,
                           const tv_constant *const *companions, tv_packing packing, const form **out_form) {
  tv_lock_acquire(&weights->lock);
  tv_status status = find_form_locked(weights, constant, companions, packing, out_form);
  tv_lock_release(&weights->lock);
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
  *out_packed = found->packed;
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

tv_status tv_weights_hold(tv_weights *weights, const tv_constant *constant) {
  tv_lock_acquire(&weights->lock);
  weight *entry = NULL;
  tv_status status = find_weight(weights, constant, &entry);
  bool in_image = weights->image && tv_packed_image_find(weights->image, constant->identity, NULL);
  if (!status && !entry->forms && !entry->is_companion && !entry->held.data && !in_image) {
    status = tv_constant_load(constant, &entry->held);
  }
  tv_lock_release(&weights->lock);
  return status;
}

size_t tv_weights_packed_bytes(tv_weights *weights, const tv_constant *constant) {
  tv_lock_acquire(&weights->lock);
  const weight *found = tv_map_get(&weights->by_identity, &constant->identity, sizeof constant->identity);
  size_t bytes = found && found->forms ? found->forms->packing.bytes : 0;
  tv_lock_release(&weights->lock);
  return bytes;
}

size_t tv_weights_bytes(tv_weights *weights) {
  tv_lock_acquire(&weights->lock);
  size_t bytes = weights->bytes;
  for (const weight *each = weights->all; each; each = each->next) {
    bytes += each->held.data ? tv_tensor_bytes(&each->held) : 0;
  }
  tv_lock_release(&weights->lock);
  return bytes;
}

void tv_weights_use_image(tv_weights *weights, tv_blob *image, const char *isa) {
  if (image && tv_packed_image_fits(image, isa)) {
    weights->image = tv_blob_retain(image);
  } else if (image) {
    tv_log(TV_LOG_INFO,
           "the file's packed weights are for another build or processor, or not aligned in memory");
  }
}

// Fills the lists from their ends, which puts the forms in the order in which they are read. NULL only
// counts.
static size_t list_packed(const tv_weights *weights, tv_packed_form *forms_end, const void **contents_end) {
  size_t count = 0;
  for (const weight *each = weights->all; each; each = each->next) {
    for (const form *made = each->forms; made; made = made->next) {
      count += made->packed != NULL;
      if (made->packed && forms_end) {
        *--forms_end =
            (tv_packed_form){each->identity, tv_packed_key(&made->packing), 0, made->packing.bytes};
        *--contents_end = made->packed;
      }
    }
  }
  return count;
}

tv_status tv_weights_write_image(tv_weights *weights, const char *isa, FILE *stream, const char *path) {
  tv_lock_acquire(&weights->lock);
  size_t count = list_packed(weights, NULL, NULL);
  tv_packed_form *forms = tv_allocate(count, sizeof *forms);
  const void **contents = (const void **)tv_allocate(count, sizeof *contents);
  tv_status status = forms && contents ? TV_OK : tv_out_of_memory();
  if (!status) {
    list_packed(weights, forms + count, contents + count);
    status = tv_packed_image_write(stream, isa, forms, contents, count) ? TV_OK : tv_fail_os(errno, path);
  }
  tv_lock_release(&weights->lock);
  tv_free(forms);
  tv_free((void *)contents);
  return status;
}
