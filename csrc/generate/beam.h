// A beam is one sequence of tokens, with the slot that has read them. A reply has one, unless it searches.
#pragma once

#include "base/array.h"
#include "generate/decoder.h"

// Zero-initialise it.
typedef struct tv_beam {
  tv_sequence_slot *slot;            // May be NULL.
  TV_ARRAY(int32_t) tokens;          // The prompt, and then the new ones.
  TV_ARRAY(tolva_logprob) logprobs;  // If they are wanted: for each new token its own, and its alternatives.
  float score;                       // In a search, the sum of the new tokens' log-probabilities.
} tv_beam;

// A copy without the slot, which has room for one more token. Free it also after a failure.
TV_MUST_USE tv_status tv_beam_copy(const tv_beam *beam, tv_beam *out_copy);
// Leaves it zeroed.
void tv_beam_free(tv_beam *beam);

static inline int64_t tv_beam_read(const tv_beam *beam) {
  return beam->slot ? tv_slot_length(beam->slot) : 0;
}

static inline int64_t tv_beam_unread(const tv_beam *beam) {
  return (int64_t)beam->tokens.count - tv_beam_read(beam);
}
