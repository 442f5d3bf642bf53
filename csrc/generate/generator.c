// The life of a generator, and how threads take turns at it.
#include "generate/generator.h"

enum { DEFAULT_SEQUENCES = 16 };

typedef struct creation {
  tolva_model *model;
  tolva_generator_options options;
  tolva_generator *generator;
} creation;

static tv_status check_count(const char *name, int64_t count) {
  return count >= 0 ? TV_OK
                    : tv_fail(TV_CONFIG_ERROR, "%s is %lld, but cannot be negative", name, (long long)count);
}

static tv_status set_up(void *context) {
  const creation *job = context;
  const tolva_generator_options *options = &job->options;
  tolva_generator *generator = job->generator;
  TV_TRY(check_count("chunk", options->chunk));
  TV_TRY(check_count("context_length", options->context_length));
  TV_TRY(check_count("max_sequences", options->max_sequences));
  generator->model = tolva_model_retain(job->model);
  generator->context_length = options->context_length;
  generator->max_sequences = options->max_sequences ? options->max_sequences : DEFAULT_SEQUENCES;
  const tv_decoder_options decoding = {
      .first = options->first, .cache = options->cache, .chunk = options->chunk};
  TV_TRY(tv_decoder_create(job->model, &decoding, &generator->decoder));
  generator->vocabulary = tv_decoder_vocabulary(generator->decoder);
  TV_TRY(tv_token_sampler_init(&generator->sampler, generator->vocabulary));
  generator->logprobs = tv_allocate_aligned((size_t)generator->vocabulary * sizeof(float));
  generator->adjusted = tv_allocate_aligned((size_t)generator->vocabulary * sizeof(float));
  return generator->logprobs && generator->adjusted ? TV_OK : tv_out_of_memory();
}

tolva_error *tolva_generator_create(tolva_model *model, const tolva_generator_options *options,
                                    tolva_generator **out_generator) {
  TV_REQUIRE_OUT(out_generator);
  TV_REQUIRE(model);
  creation job = {.model = model};
  TV_TRY(tv_api_read_options(options, &job.options, sizeof job.options));
  job.generator = tv_allocate(1, sizeof *job.generator);
  if (!job.generator) {
    return tv_out_of_memory();
  }
  atomic_init(&job.generator->references, 1);
  tv_status status = tv_on_large_stack(set_up, &job);
  if (status) {
    tolva_generator_release(job.generator);
    return status;
  }
  *out_generator = job.generator;
  return TV_OK;
}

void tolva_generator_release(tolva_generator *generator) {
  if (!generator || atomic_fetch_sub(&generator->references, 1) > 1) {
    return;
  }
  tv_prefixes_forget(generator);
  tv_decoder_destroy(generator->decoder);
  tolva_model_release(generator->model);
  tv_token_sampler_free(&generator->sampler);
  tv_free(generator->started.items);
  tv_free(generator->logprobs);
  tv_free(generator->adjusted);
  tv_free(generator->batch_logits);
  tv_free(generator);
}

size_t tolva_generator_vocabulary(const tolva_generator *generator) {
  return generator ? (size_t)generator->vocabulary : 0;
}

tv_status tv_generator_take(tolva_generator *generator) {
  TV_REQUIRE(generator);
  tv_lock_acquire(&generator->lock);
  const bool was_taken = generator->is_taken;
  generator->is_taken = true;
  tv_lock_release(&generator->lock);
  return was_taken ? tv_fail(TV_RUN_ERROR,
                             "the generator is in the middle of another call; give each thread its own, and "
                             "do not use it from its hooks")
                   : TV_OK;
}

// Lets go of the lock, after it has retired the released replies unless the generator is taken.
static void unlock(tolva_generator *generator) {
  tolva_reply *retired = generator->is_taken ? NULL : generator->released;
  if (retired) {
    generator->released = NULL;
  }
  for (tolva_reply *reply = retired; reply; reply = reply->next_released) {
    tv_reply_retire(reply);
  }
  tv_lock_release(&generator->lock);
  while (retired) {
    tolva_reply *next = retired->next_released;
    tv_reply_free(retired);  // The last may take the generator with it.
    retired = next;
  }
}

void tv_generator_give_back(tolva_generator *generator) {
  tv_lock_acquire(&generator->lock);
  generator->is_taken = false;
  unlock(generator);
}

void tolva_reply_release(tolva_reply *reply) {
  if (reply) {
    tolva_generator *generator = reply->generator;
    tv_lock_acquire(&generator->lock);
    reply->next_released = generator->released;
    generator->released = reply;
    unlock(generator);
  }
}

tolva_error *tolva_generator_forget(tolva_generator *generator) {
  TV_TRY(tv_generator_take(generator));
  tv_prefixes_forget(generator);
  tv_generator_give_back(generator);
  return TV_OK;
}
