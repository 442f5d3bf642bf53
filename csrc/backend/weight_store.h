// The insides of weights.h: a store that lists every weight with its forms, and the leases on it. weights.c
// keeps it, and weights_image.c connects it with a file's packed image.
#pragma once

#include "backend/weight_form.h"
#include "base/array.h"
#include "base/lock.h"
#include "base/map.h"

typedef struct tv_weight {
  struct tv_weight *next;
  uint64_t identity;
  tv_weight_form *forms;
  size_t expected_bytes;  // Until it has a form, or is part of another weight's.
  bool is_companion;
} tv_weight;

typedef struct tv_weight_store {
  atomic_long references;
  tv_lock lock;  // Held while packing too, so that no form is made twice. It also guards the leases.
  bool lasting;
  tv_region region;
  tv_map by_identity;
  tv_weight *all;  // The newest first.
  tv_blob *image;
  tv_weight_memory memory;
} tv_weight_store;

struct tv_weights {
  atomic_long references;
  tv_weight_store *store;
  TV_ARRAY(tv_weight_form *) forms;
  tv_map has_form;
};

// Whether a kernel has taken it, and has yet to ask for a form.
static inline bool tv_weight_is_waiting(const tv_weight *entry) {
  return entry->expected_bytes > 0 && !entry->forms && !entry->is_companion;
}
