// Sequences and maps. They travel as a tv_tensor of rank 0 whose `data` is an immutable tv_collection and
// whose `storage` keeps that alive, so the executor handles every kind of value alike.
#pragma once

#include "tensor/tensor.h"

typedef struct tv_collection {
  int64_t count;
  // A sequence's values. A map has two: a vector of keys and a vector of values.
  const tv_tensor *items;
} tv_collection;

// Keeps each item, as tv_tensor_keep does. An interruption of the team, which may be NULL, is an error.
TV_MUST_USE tv_status tv_collection_create(tv_kind kind, tv_dtype dtype, const tv_tensor *items,
                                           int64_t count, tv_allocator *allocator, tv_team *team,
                                           tv_tensor *out_value);

// The sequence with one more item, in constant time on average.
TV_MUST_USE tv_status tv_sequence_append(const tv_tensor *sequence, const tv_tensor *item,
                                         tv_allocator *allocator, tv_team *team, tv_tensor *out_value);

static inline const tv_collection *tv_collection_of(const tv_tensor *value) {
  return value->data;
}
