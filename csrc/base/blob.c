#include "base/blob.h"

#include <string.h>

#include "base/memory.h"
#include "base/poison.h"

typedef struct wrapped_blob {
  tv_blob blob;
  void (*release)(void *owner);
  void *owner;
} wrapped_blob;

static void start_blob(tv_blob *blob, void *data, size_t size, void (*destroy)(tv_blob *blob)) {
  atomic_init(&blob->references, 1);
  blob->data = data;
  blob->size = size;
  blob->destroy = destroy;
}

static void destroy_small(tv_blob *blob) {
  tv_free(blob);
}

static void destroy_mapped(tv_blob *blob) {
  tv_pages_unmap(blob->data, blob->size);
  tv_free(blob);
}

static void destroy_wrapped(tv_blob *blob) {
  wrapped_blob *wrapped = (wrapped_blob *)blob;
  if (wrapped->release != NULL) {
    wrapped->release(wrapped->owner);
  }
  tv_free(wrapped);
}

// The bytes are aligned within a plain block, since the heap takes several times as long for an aligned one.
static tv_blob *allocate_small(size_t size) {
  const size_t total = sizeof(tv_blob) + TV_ALIGNMENT - 1 + size;
  tv_blob *blob = tv_reallocate(NULL, 1, total);
  if (blob != NULL) {
    char *data = (char *)(blob + 1) + -(uintptr_t)(blob + 1) % TV_ALIGNMENT;
    start_blob(blob, data, size, destroy_small);
    tv_poison(data + size, (size_t)((char *)blob + total - (data + size)));
  }
  return blob;
}

static tv_blob *allocate_mapped(size_t size, void *(*map)(size_t bytes)) {
  tv_blob *blob = tv_allocate(1, sizeof *blob);
  void *pages = blob != NULL ? map(size) : NULL;
  if (pages == NULL) {
    tv_free(blob);
    return NULL;
  }
  start_blob(blob, pages, size, destroy_mapped);
  return blob;
}

tv_status tv_blob_allocate(size_t size, tv_blob **out_blob) {
  *out_blob = NULL;
  TV_TRY(tv_memory_check(size));
  *out_blob = size < TV_HUGE_PAGE ? allocate_small(size) : allocate_mapped(size, tv_pages_map);
  return *out_blob != NULL ? TV_OK : tv_fail(TV_LIMIT_ERROR, "out of memory for %zu bytes", size);
}

tv_status tv_blob_allocate_sparse(size_t size, tv_blob **out_blob) {
  enum { LEAST_MAPPED_BYTES = 64 << 10 };
  if (size >= LEAST_MAPPED_BYTES) {
    *out_blob = allocate_mapped(size, tv_pages_map_sparse);
    return *out_blob != NULL ? TV_OK : tv_out_of_memory();
  }
  TV_TRY(tv_blob_allocate(size, out_blob));
  memset((*out_blob)->data, 0, size);
  return TV_OK;
}

tv_status tv_blob_wrap(void *data, size_t size, void (*release)(void *owner), void *owner,
                       tv_blob **out_blob) {
  *out_blob = NULL;
  wrapped_blob *wrapped = tv_allocate(1, sizeof *wrapped);
  if (wrapped == NULL) {
    if (release != NULL) {
      release(owner);
    }
    return tv_out_of_memory();
  }
  start_blob(&wrapped->blob, data, size, destroy_wrapped);
  wrapped->release = release;
  wrapped->owner = owner;
  *out_blob = &wrapped->blob;
  return TV_OK;
}

static void release_whole(void *whole) {
  tv_blob_release(whole);
}

tv_status tv_blob_slice(tv_blob *whole, size_t offset, size_t size, tv_blob **out_blob) {
  return tv_blob_wrap((char *)whole->data + offset, size, release_whole, tv_blob_retain(whole), out_blob);
}

tv_blob *tv_blob_retain(tv_blob *blob) {
  if (blob != NULL) {
    atomic_fetch_add_explicit(&blob->references, 1, memory_order_relaxed);
  }
  return blob;
}

void tv_blob_release(tv_blob *blob) {
  if (blob != NULL && atomic_fetch_sub_explicit(&blob->references, 1, memory_order_acq_rel) == 1) {
    blob->destroy(blob);
  }
}

void tv_blob_release_pages(tv_blob *blob) {
  if (blob != NULL && atomic_load(&blob->references) == 1) {
    tv_pages_discard(blob->data, blob->size);
  }
  tv_blob_release(blob);
}
