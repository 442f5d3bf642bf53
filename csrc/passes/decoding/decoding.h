// This folder fits a decoder, however it was exported, to generation. Start with this file. Its passes come
// after all others, so the result shares its packed weights with the model's other variants.
#pragma once

#include "graph/graph.h"

typedef struct tv_decoding {
  // The input by which a merged export chooses between its two decoders, or NULL; and the choice.
  const char *branch;
  bool has_past;
  const char *logits;  // An output. Of its positions, only the last is wanted.
  // The inputs whose keys or values are to lie in pages. They then only tell their shapes, and the graph must
  // have no outputs for them. Each PagedAttention has two of these indices, as its `keys` and its `values`.
  const char *const *caches;
  size_t cache_count;
} tv_decoding;

// Before the other passes: keeps only that branch.
TV_MUST_USE tv_status tv_choose_decoding_branch(tv_graph *graph, const tv_decoding *decoding);
// After them. It is TV_UNSUPPORTED if a cache that is to lie in pages is read by anything but attention.
TV_MUST_USE tv_status tv_adapt_to_decoding(tv_graph *graph, const tv_decoding *decoding);

// Its two parts.
TV_MUST_USE tv_status tv_page_caches(tv_graph *graph, const tv_decoding *decoding);
TV_MUST_USE tv_status tv_keep_last_position(tv_graph *graph, tv_value *logits);
// NULL if there is none.
tv_value *tv_find_input(const tv_graph *graph, const char *name);
