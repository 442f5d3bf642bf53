// Generating text: the last section of tolva.h. Start with this file, and then advance.c, which has the loop.
//
// The loop has the decoder (decoder.h) read the tokens that are new, and then gives each reply its next one:
// by choice.c, or with several beams by beam_search.c. Both stand on the arithmetic of sampler.h. prefixes.c
// finds what a new reply need not read.
//
// A reply is always between two tokens. Each of its beams either has unread tokens, or has the logits that
// follow its last. A step that fails changes neither, which is why any call can be taken up again.
#pragma once

#include "base/lock.h"
#include "generate/beam.h"
#include "generate/profiler.h"
#include "generate/sampler.h"

// What is left of a reply for later prompts to start from.
typedef struct tv_prefix {
  tv_beam beam;
  int64_t prompt_length;
  float *prompt_logits;  // Those that followed the prompt, or NULL.
} tv_prefix;

enum { TV_MOST_PREFIXES = 8 };

struct tolva_generator {
  atomic_long references;  // The caller's, and one for each reply.
  tolva_model *model;
  tv_decoder *decoder;
  int64_t vocabulary;
  int64_t context_length;  // 0 for none.
  int64_t max_sequences;
  atomic_uint_fast64_t unseeded;  // Counts the replies without a seed.

  tv_lock lock;  // Guards these two.
  bool is_taken;
  tolva_reply *released;  // While it was taken. They are freed when it is given back.

  // The rest belongs to whoever has taken the generator, or holds the lock while nobody has.
  TV_ARRAY(tolva_reply *) started;       // The replies that have slots.
  tv_prefix prefixes[TV_MOST_PREFIXES];  // The oldest first.
  size_t prefix_count;
  tv_token_sampler sampler;
  float *logprobs;  // Two rows of scratch memory.
  float *adjusted;
  float *batch_logits;
  size_t batch_rows;
};

struct tolva_reply {
  tolva_generator *generator;
  // A copy with the defaults filled in, whose `max_tokens` allows for the context. The reply owns what it
  // points to, but for the prompt, which only the beams have.
  tolva_request request;
  uint64_t stream;  // Of random numbers.
  tv_region region;

  tv_beam *beams;  // There is room for those of the request. The best comes first.
  size_t beam_count;
  int64_t length;  // How many new tokens each beam has.
  float *logits;   // A row for each beam, from the reply's start to its finish.
  float *prompt_logits;
  int64_t reused;

  // Of a search: the scores of its best finished beams in descending order, and how the first of them ended.
  float *finished_scores;
  size_t finished_count;
  tolva_finish result_finish;

  tv_beam result;  // A search's best finished beam so far; and in the end, any reply's tokens.
  tolva_finish finish;
  bool is_listed;  // In the call that is under way.
  tolva_reply *next_released;
};

// As tolva_generator_advance, for a binding. The profiler may be NULL.
TV_MUST_USE tv_status tv_generator_advance(tolva_generator *generator, tolva_reply *const *replies,
                                           size_t reply_count, int64_t tokens,
                                           const tolva_run_options *options, tv_profiler *profiler);

// A generator serves one call at a time.
TV_MUST_USE tv_status tv_generator_take(tolva_generator *generator);
void tv_generator_give_back(tolva_generator *generator);

// Gives the reply a slot, unless it has one.
TV_MUST_USE tv_status tv_reply_start(tolva_reply *reply);
// Frees all that only a reply under way needs, or leaves it to later prompts.
void tv_reply_retire(tolva_reply *reply);
// For a reply that has retired, or never started.
void tv_reply_free(tolva_reply *reply);

// Gives a new reply the longest start of its prompt that has been read before, with its logits if that is all
// of it. The reply has no slot afterwards if there is none.
TV_MUST_USE tv_status tv_prefix_reuse(tolva_reply *reply);
// Takes the slot of the reply's first beam, if that can serve other prompts.
void tv_prefix_keep(tolva_reply *reply);
void tv_prefixes_forget(tolva_generator *generator);

// Each gives the reply one more token, and may set its `finish`. All beams have their logits.
TV_MUST_USE tv_status tv_choose_token(tolva_reply *reply);
TV_MUST_USE tv_status tv_search_step(tolva_reply *reply);

// What those two share.

// Applies the penalty, the suppressed tokens and the hook. The result is `logits`, or the generator's
// `adjusted`.
TV_MUST_USE tv_status tv_adjust_logits(const tolva_reply *reply, const tv_beam *beam, const float *logits,
                                       const float **out_logits);
// Appends a token to a beam, with the log-probabilities that the request wants, and tells whether that ends
// it. After a failure the beam is as it was.
TV_MUST_USE tv_status tv_extend_beam(const tolva_reply *reply, tv_beam *beam, tolva_logprob chosen,
                                     const tolva_logprob *alternatives, tolva_finish *out_finish);
