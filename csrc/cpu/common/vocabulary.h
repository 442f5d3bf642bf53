// Finds the position of a string or a number in a list that an attribute holds.
#pragma once

#include "backend/kernel.h"
#include "base/map.h"

// Zero-initialise it. Both zeros are one number, and so are all NaNs.
typedef struct tv_vocabulary {
  tv_map positions;
} tv_vocabulary;

// `keys` is dense and outlives the vocabulary. Of equal keys the last counts. Free it even if this fails.
TV_MUST_USE tv_status tv_vocabulary_create(const tv_tensor *keys, tv_region *region,
                                           tv_vocabulary *out_vocabulary);
void tv_vocabulary_free(tv_vocabulary *vocabulary);

// Looks up an element of a dense tensor of the keys' dtype; all signed integers count as one. -1 if it is
// absent.
int64_t tv_vocabulary_find(const tv_vocabulary *vocabulary, const tv_tensor *tensor, int64_t index);
// Counts the work of finding that element, and tells whether to stop instead.
bool tv_vocabulary_stops(tv_pace *pace, const tv_tensor *tensor, int64_t index);

// A list or tensor attribute as a dense tensor in memory; an empty one of no dtype if `attribute` is NULL.
TV_MUST_USE tv_status tv_prepare_list(const tv_prepare *prepare, const tv_attribute *attribute,
                                      tv_tensor *out_list);
