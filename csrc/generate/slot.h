// What a slot holds, and the memory of its pages.
#pragma once

#include "backend/weight_memory.h"
#include "generate/decoder.h"
#include "runtime/state.h"
#include "tensor/kv_pages.h"

// The inputs that stay the same for a sequence, which its forks share. Those that nobody gave have no data.
typedef struct tv_fixed_inputs {
  long references;
  size_t count;
  tv_tensor items[];
} tv_fixed_inputs;

// It starts with the values of `earlier`, unless that is NULL.
TV_MUST_USE tv_status tv_fixed_inputs_create(size_t count, const tv_fixed_inputs *earlier,
                                             tv_fixed_inputs **out_inputs);
tv_fixed_inputs *tv_fixed_inputs_retain(tv_fixed_inputs *inputs);
void tv_fixed_inputs_release(tv_fixed_inputs *inputs);

// How a decoder's pages are laid out, and where new ones come from.
typedef struct tv_page_store {
  tv_page_layer *layers;
  size_t page_bytes;
  tv_weight_memory memory;  // A token streams through the pages as it does through the weights.
} tv_page_store;

struct tv_sequence_slot {
  int64_t length;
  bool rewinds;  // A fork may be shorter.
  tv_fixed_inputs *fixed;
  tv_state *state;  // NULL if the cache lies in pages.
  // There may be more pages than the length needs.
  size_t page_count;
  tv_blob **pages;
  char **addresses;  // Of the same pages, as tv_paged_sequence wants them.
};

// Gives the slot room for so many more tokens, in pages that it shares with no other.
TV_MUST_USE tv_status tv_slot_make_room(tv_sequence_slot *slot, tv_page_store *store, int64_t tokens);
// Stores the first keys and values of one layer, which are (1, heads, length, depth), into that room.
TV_MUST_USE tv_status tv_slot_store(const tv_sequence_slot *slot, const tv_page_layer *layer, int64_t length,
                                    const tv_tensor *keys, const tv_tensor *values);
