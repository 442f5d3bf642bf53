// Taking forms from a file's packed image, and writing one.
#include <errno.h>

#include "backend/packed_image.h"
#include "backend/weight_store.h"
#include "base/log.h"

void tv_weights_use_image(tv_weights *weights, tv_blob *image, const char *isa) {
  if (image && tv_packed_image_fits(image, isa)) {
    weights->store->image = tv_blob_retain(image);
  } else if (image) {
    tv_log(TV_LOG_INFO, "the file's packed weights are for another build or processor");
  }
}

bool tv_weights_awaits_image(tv_weights *weights) {
  tv_weight_store *shared = weights->store;
  tv_lock_acquire(&shared->lock);
  const tv_weight *each = shared->image ? shared->all : NULL;
  while (each && !(tv_weight_is_waiting(each) && tv_packed_image_find(shared->image, each->identity, NULL))) {
    each = each->next;
  }
  tv_lock_release(&shared->lock);
  return each != NULL;
}

static bool has_taken(void *context, uint64_t identity, const void *contents) {
  const tv_weight *entry = tv_map_get(&((tv_weight_store *)context)->by_identity, &identity, sizeof identity);
  const tv_weight_form *made = entry ? entry->forms : NULL;
  while (made && !(made->packed && made->packed->data == contents)) {
    made = made->next;
  }
  return made != NULL;
}

void tv_weights_trim_image(tv_weights *weights) {
  tv_weight_store *shared = weights->store;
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
static size_t list_packed(const tv_weight_store *shared, tv_packed_form *forms_end,
                          const void **contents_end) {
  size_t count = 0;
  for (const tv_weight *each = shared->all; each; each = each->next) {
    for (const tv_weight_form *made = each->forms; made; made = made->next) {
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
  tv_weight_store *shared = weights->store;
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
