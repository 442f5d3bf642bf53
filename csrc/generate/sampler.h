// The arithmetic on a row of logits: its likeliest tokens, its log-probabilities, and a draw from it.
#pragma once

#include "api/api.h"

// Scratch memory for rows of one length.
typedef struct tv_token_sampler {
  int64_t vocabulary;
  int64_t block_count;
  float *weights;  // One for each token, and zeros to the end of the last block.
  float *maxima;   // These two have one for each block.
  float *sums;
  tolva_logprob *ranking;
  int64_t ranking_capacity;
} tv_token_sampler;

// As in tolva_request, but checked, and with a temperature above 0.
typedef struct tv_sampling {
  double temperature;
  int64_t top_k;
  double top_p;
  double min_p;
} tv_sampling;

// Free the sampler also after a failure.
TV_MUST_USE tv_status tv_token_sampler_init(tv_token_sampler *sampler, int64_t vocabulary);
void tv_token_sampler_free(tv_token_sampler *sampler);

// These refuse a NaN. Equal values go by the lower token.

// The `count` greatest values in descending order, valid until the next call. It may be the whole vocabulary.
TV_MUST_USE tv_status tv_logits_rank(tv_token_sampler *sampler, const float *logits, int64_t count,
                                     const tolva_logprob **out_ranking);
// These also refuse a row that is all minus infinity.
TV_MUST_USE tv_status tv_logits_log_softmax(const tv_token_sampler *sampler, const float *logits,
                                            float *out_logprobs);
TV_MUST_USE tv_status tv_logits_best(const tv_token_sampler *sampler, const float *logits,
                                     int32_t *out_token);
// The token is a function of the logits and the stream.
TV_MUST_USE tv_status tv_logits_draw(tv_token_sampler *sampler, const float *logits,
                                     const tv_sampling *sampling, uint64_t stream, int32_t *out_token);
TV_NEVER_OK tv_status tv_refuse_no_token(void);
