// A decoder reads tokens into the slots of sequences, and gives the logits of what comes next. It hides how
// the model was exported: its masks and positions, its branches, and where its cache lies.
//
// A decoder and its slots serve one thread at a time. The slots are released before the decoder.
#pragma once

#include "api/api.h"

typedef struct tv_decoder tv_decoder;
// All that the model remembers of one sequence.
typedef struct tv_sequence_slot tv_sequence_slot;

typedef struct tv_decoder_options {
  tolva_model *first;  // Reads a sequence's first tokens, if the export has a model of its own for that.
  const char *cache;   // "float32", "float16", "bfloat16" or "int8". NULL follows the model's weights.
  int64_t chunk;       // The most tokens of one sequence in one run; 0 for the default.
} tv_decoder_options;

// Retains the models. This and tv_decoder_read need a large stack.
TV_MUST_USE tv_status tv_decoder_create(tolva_model *model, const tv_decoder_options *options,
                                        tv_decoder **out_decoder);
void tv_decoder_destroy(tv_decoder *decoder);
// How many logits there are for each sequence.
int64_t tv_decoder_vocabulary(const tv_decoder *decoder);
// False if what it keeps of a token is known to depend on the rest of the prompt.
bool tv_decoder_shares_prefixes(const tv_decoder *decoder);
// Makes that certain, which once may take a few short runs with the inputs of this slot. It needs a large
// stack.
TV_MUST_USE tv_status tv_decoder_settle_splitting(tv_decoder *decoder, const tv_sequence_slot *like);

// An empty slot. The arrays are copied. They are fed to every run that has an input of their name, as an
// encoder's results are, and have a batch of one.
TV_MUST_USE tv_status tv_slot_create(tv_decoder *decoder, const char *const *names,
                                     tolva_array *const *arrays, size_t count, tv_sequence_slot **out_slot);
// A slot that has read the first `length` tokens of another, and goes on independently. It is NULL if the
// model cannot go back that far, which is never so for the whole length.
TV_MUST_USE tv_status tv_slot_fork(tv_sequence_slot *slot, int64_t length, tv_sequence_slot **out_slot);
void tv_slot_release(tv_sequence_slot *slot);
// How many tokens it has read.
int64_t tv_slot_length(const tv_sequence_slot *slot);

// Each slot reads `each` more tokens, and gets a row of `out_logits` for the last of them. `tokens` has a row
// for each slot. The options, which may be NULL, give the hooks and the limits of each run. After a failure
// every slot is as it was.
TV_MUST_USE tv_status tv_decoder_read(tv_decoder *decoder, tv_sequence_slot *const *slots, size_t count,
                                      const int32_t *tokens, int64_t each, const tolva_run_options *options,
                                      float *out_logits);
