#include "base/growing_struct.h"

#include <string.h>

// No struct will grow this large, so such a size was never set.
enum { MAX_STRUCT_BYTES = 4096 };

static tv_status read_size(const void *given, size_t own_size, size_t *out_size) {
  *out_size = given ? *(const size_t *)given : 0;
  if (*out_size <= sizeof(size_t) || *out_size > MAX_STRUCT_BYTES || *out_size % sizeof(size_t) != 0) {
    return tv_fail(TV_CONFIG_ERROR, "a struct's 'size' is %zu; set it to the struct's sizeof, here %zu",
                   *out_size, own_size);
  }
  return TV_OK;
}

static tv_status copy_fields(const char *given, size_t given_size, char *out_struct, size_t size) {
  for (size_t offset = size; offset < given_size; offset++) {
    if (given[offset] != 0) {
      return tv_fail(TV_UNSUPPORTED,
                     "a struct of %zu bytes sets a field past the %zu that this tolva knows; upgrade tolva",
                     given_size, size);
    }
  }
  const size_t shared = given_size < size ? given_size : size;
  memcpy(out_struct, given, shared);
  memset(out_struct + shared, 0, size - shared);
  return TV_OK;
}

tv_status tv_struct_read(const void *given, void *out_struct, size_t size) {
  return tv_struct_read_item(given, 0, out_struct, size);
}

tv_status tv_struct_read_item(const void *list, size_t index, void *out_struct, size_t size) {
  size_t stride = 0;
  TV_TRY(read_size(list, size, &stride));
  const char *item = (const char *)list + index * stride;
  if (*(const size_t *)item != stride) {
    return tv_fail(TV_CONFIG_ERROR, "the 'size' of item %zu is %zu, but that of the first is %zu", index,
                   *(const size_t *)item, stride);
  }
  return copy_fields(item, stride, out_struct, size);
}
