#include "base/array.h"

#include <string.h>

enum { FIRST_CAPACITY = 4 };

bool tv_array_grow(tv_region *region, void *items, size_t count, size_t *capacity, size_t size) {
  if (count < *capacity) {
    return true;
  }
  // The pointer has some other type, so it is read and written as bytes.
  void *old = NULL;
  memcpy((void *)&old, items, sizeof old);
  size_t wanted = count < FIRST_CAPACITY ? FIRST_CAPACITY : 2 * count;
  void *grown = region != NULL ? tv_region_allocate(region, wanted, size) : tv_reallocate(old, wanted, size);
  if (grown == NULL) {
    return false;
  }
  if (region != NULL && count > 0) {
    memcpy(grown, old, count * size);
  }
  memcpy(items, (const void *)&grown, sizeof grown);
  *capacity = wanted;
  return true;
}
