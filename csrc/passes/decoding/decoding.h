// This folder fits a decoder, however it was exported, to generation. Start with this file. Its passes come
// after all others, so the result shares its packed weights with the model's other variants.
#pragma once

#include "graph/graph.h"

// Two inputs that attention appends its new keys and values to.
typedef struct tv_paged_inputs {
  const char *key;
  const char *value;
} tv_paged_inputs;

typedef struct tv_decoding {
  // The input by which a merged export chooses between its two decoders, or NULL; and the choice.
  const char *branch;
  bool has_past;
  const char *logits;  // An output. Of its positions, only the last is wanted.
  // If there are any, all these caches are to lie in pages, each as the layer of its index. Their inputs then
  // only tell their shapes, and the graph must have no outputs for them.
  const tv_paged_inputs *layers;
  size_t layer_count;
} tv_decoding;

// Before the other passes, which then keep only that branch.
TV_MUST_USE tv_status tv_choose_decoding_branch(tv_graph *graph, const tv_decoding *decoding);
// After them. It is TV_UNSUPPORTED if a cache that is to lie in pages is read by anything but attention.
TV_MUST_USE tv_status tv_adapt_to_decoding(tv_graph *graph, const tv_decoding *decoding);

// Its two parts.
TV_MUST_USE tv_status tv_page_caches(tv_graph *graph, const tv_decoding *decoding);
TV_MUST_USE tv_status tv_keep_last_position(tv_graph *graph, tv_value *logits);
// NULL if there is none.
tv_value *tv_find_input(const tv_graph *graph, const char *name);
