// A decoder's graph, compiled for one way of running it, and fed by what its inputs are called.
#pragma once

#include "api/pairing.h"
#include "passes/decoding/decoding.h"
#include "tensor/kv_pages.h"

typedef enum tv_input_role {
  TV_ROLE_FIXED,  // It stays the same for a sequence, as an encoder's result does.
  TV_ROLE_TOKENS,
  TV_ROLE_MASK,
  TV_ROLE_POSITIONS,         // For each sequence.
  TV_ROLE_SHARED_POSITIONS,  // For the whole batch.
  TV_ROLE_BRANCH,
  TV_ROLE_LOGITS_TO_KEEP,
  TV_ROLE_CARRIED,  // By a state.
  TV_ROLE_PAGED,    // It has a shape, but no data.
} tv_input_role;

typedef struct tv_reader_input {
  tv_input_role role;
  size_t place;  // Among a sequence's fixed inputs.
  size_t pair;   // If it is carried.
} tv_reader_input;

// It must not move, since its variant points into it.
typedef struct tv_reader {
  tolva_model *model;         // Borrowed, as the pairing is.
  const tv_pairing *pairing;  // NULL if the model has no past.
  tv_decoding decoding;
  tv_variant *variant;  // It has all the model's inputs.
  tv_reader_input *inputs;
  size_t logits;  // Among the variant's outputs.
  tv_region region;
} tv_reader;

// Set the first two fields, and the decoding's `has_past` and caches. The model's inputs that `main` has too
// take their places there, and the others follow.
TV_MUST_USE tv_status tv_reader_compile(tv_reader *reader, const tolva_model *main);
void tv_reader_free(tv_reader *reader);
// The first input of that role, or NULL.
const tolva_port *tv_reader_find(const tv_reader *reader, tv_input_role role);
bool tv_model_is_merged(const tolva_model *model);

// What one run reads.
typedef struct tv_reading {
  tv_paged_batch batch;    // Without pages, only its lengths count.
  const int32_t *tokens;   // A row for each sequence.
  const tv_tensor *fixed;  // By their places. Those that nobody gave have no data.
  const tv_state *state;   // Or NULL.
} tv_reading;

// For a reader of pages: whether the graph, as it was compiled, takes a batch of such lengths.
TV_MUST_USE tv_status tv_reader_accepts(const tv_reader *reader, const tv_paged_batch *batch,
                                        bool *out_accepts);
// `outputs` has a zeroed entry for each of the variant's, which the caller releases. With a state, its
// successor takes the carried ones.
TV_MUST_USE tv_status tv_reader_run(const tv_reader *reader, const tv_reading *reading, tv_run *run,
                                    tv_tensor *outputs, tv_state **out_next);
