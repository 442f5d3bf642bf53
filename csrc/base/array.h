// Growable arrays of any type:
//
//   TV_ARRAY(tv_node *) ready = {0};
//   TV_TRY(TV_ARRAY_PUSH(&ready, node));
//   tv_free(ready.items);
#pragma once

#include "base/memory.h"
#include "base/region.h"
#include "base/status.h"

#define TV_ARRAY(type) \
  struct {             \
    type *items;       \
    size_t count;      \
    size_t capacity;   \
  }

// Makes room for one more item, in `region` or, if that is NULL, on the heap. `items` is the address of the
// array's pointer.
TV_MUST_USE bool tv_array_grow(tv_region *region, void *items, size_t count, size_t *capacity, size_t size);

// These evaluate to a status, and evaluate `array` more than once. An array stays in one kind of memory.
#define TV_ARRAY_PUSH_IN(region, array, ...)                                          \
  (tv_array_grow(region, (void *)&(array)->items, (array)->count, &(array)->capacity, \
                 sizeof *(array)->items)                                              \
       ? ((array)->items[(array)->count++] = (__VA_ARGS__), TV_OK)                    \
       : tv_out_of_memory())
#define TV_ARRAY_PUSH(array, ...) TV_ARRAY_PUSH_IN(NULL, array, __VA_ARGS__)
