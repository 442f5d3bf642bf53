// What a decoder is. decoder.c makes one, and decoder_read.c runs it.
#pragma once

#include "generate/liberties.h"
#include "generate/slot.h"

// One of the store's layers, and the two inputs of the model that it stands for.
typedef struct tv_layer_inputs {
  int64_t layer;
  size_t keys;
  size_t values;
} tv_layer_inputs;

struct tv_decoder {
  tolva_model *model;
  tolva_model *first;  // Or NULL.
  tv_pairing *pairing;
  tv_reader main;
  tv_reader opening;  // For a sequence's first tokens. It has no variant if `main` reads those too.
  tv_page_store store;
  tv_layer_inputs *layer_inputs;
  size_t layer_count;  // 0 if each slot has a state instead of pages.
  int64_t vocabulary;
  size_t fixed_count;

  // What one run of `main` can take.
  int64_t chunk;
  bool batches;  // Several sequences.
  tv_liberties liberties;
  bool needs_trial;  // Of `liberties.splits`, before the first prompt is split.

  // The fixed inputs of the last batch, and whose they are. The next one mostly has the same.
  tv_fixed_inputs *stacked;
  TV_ARRAY(tv_fixed_inputs *) stacked_parts;
  tv_region region;
};

// As tv_decoder_read, but it takes the decoder's `chunk` on trust.
TV_MUST_USE tv_status tv_decoder_read_chunks(tv_decoder *decoder, tv_sequence_slot *const *slots,
                                             size_t count, const int32_t *tokens, int64_t each,
                                             const tolva_run_options *options, float *out_logits);
void tv_decoder_drop_stack(tv_decoder *decoder);
