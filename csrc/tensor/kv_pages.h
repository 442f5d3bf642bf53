// A cache of keys and values in pages, which sequences share wherever they begin alike.
//
// A page holds some consecutive tokens of one sequence, with a tile for each head of each layer. A tile is
//
//   a float32 scale for each token's key, and then for each token's value
//   the keys, transposed: for each step of the depth, an element of every token
//   the values: for each token, a row that is filled up with zeros to whole vectors
//
// So one query scores a vector of keys at a time with no sum across lanes, and reads the tile in its order.
#pragma once

#include "base/checked.h"
#include "base/memory.h"
#include "tensor/dtype.h"

enum {
  TV_PAGE_TOKENS = 32,
  TV_TILE_ROW_UNIT = 16,  // The widest vector.
  TV_TILE_HEADER_BYTES = sizeof(float) * 2 * TV_PAGE_TOKENS,
};

// The tiles of one layer.
typedef struct tv_page_layer {
  tv_dtype dtype;  // float32, float16, bfloat16 or int8
  int64_t heads;
  int64_t depth;
  int64_t value_depth;
  int64_t offset;  // Of the first in a page. The other heads' follow it.
} tv_page_layer;

static inline int64_t tv_tile_values_offset(const tv_page_layer *layer) {
  const int64_t keys = layer->depth * TV_PAGE_TOKENS * (int64_t)tv_dtype_size(layer->dtype);
  return TV_TILE_HEADER_BYTES + tv_round_up(keys, TV_ALIGNMENT);
}

static inline int64_t tv_tile_row_bytes(const tv_page_layer *layer) {
  return tv_round_up(layer->value_depth, TV_TILE_ROW_UNIT) * (int64_t)tv_dtype_size(layer->dtype);
}

static inline int64_t tv_tile_bytes(const tv_page_layer *layer) {
  return tv_tile_values_offset(layer) + TV_PAGE_TOKENS * tv_tile_row_bytes(layer);
}

typedef struct tv_paged_sequence {
  int64_t past;        // How many tokens the pages hold.
  char *const *pages;  // They have room for the run's new tokens, in pages that no other sequence has.
} tv_paged_sequence;

// What a run's PagedAttention nodes read and append to.
typedef struct tv_paged_batch {
  const tv_page_layer *layers;
  const tv_paged_sequence *sequences;  // One for each entry of the batch.
  int64_t count;
  int64_t fresh;  // How many new tokens each has.
  // The graph is told that all have this past. Its masks then treat the shorter ones as padded at their
  // start.
  int64_t longest;
} tv_paged_batch;
