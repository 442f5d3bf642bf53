// The life of a reply, and what can be read from it.
#include "cpu/random/random.h"
#include "generate/generator.h"
#include "generate/request.h"

static tv_status set_up(tolva_reply *reply, const tolva_request *given) {
  tolva_generator *generator = reply->generator;
  tolva_request *request = &reply->request;
  TV_TRY(tv_request_read(given, generator->vocabulary, generator->context_length, &reply->region, request));
  reply->stream = request->has_seed
                      ? tv_random_bits(request->seed, 0)
                      : tv_random_next_stream(&(tv_random_source){.runs = &generator->unseeded});
  reply->beams = TV_REGION_NEW(&reply->region, tv_beam, request->beams);
  reply->finished_scores = TV_REGION_NEW(&reply->region, float, request->beams);
  if (!reply->beams || !reply->finished_scores) {
    return tv_out_of_memory();
  }
  const tv_beam prompt = {
      .tokens = {.items = (int32_t *)request->prompt.ids, .count = request->prompt.count}};
  request->prompt.ids = NULL;
  reply->beam_count = 1;
  return tv_beam_copy(&prompt, &reply->beams[0]);
}

tolva_error *tolva_reply_create(tolva_generator *generator, const tolva_request *request,
                                tolva_reply **out_reply) {
  TV_REQUIRE_OUT(out_reply);
  TV_REQUIRE(generator);
  TV_REQUIRE(request);
  tolva_reply *reply = tv_allocate(1, sizeof *reply);
  if (!reply) {
    return tv_out_of_memory();
  }
  atomic_fetch_add(&generator->references, 1);
  reply->generator = generator;
  tv_status status = set_up(reply, request);
  if (status) {
    tv_reply_free(reply);
    return status;
  }
  *out_reply = reply;
  return TV_OK;
}

tv_status tv_reply_start(tolva_reply *reply) {
  tolva_generator *generator = reply->generator;
  tolva_request *request = &reply->request;
  tv_beam *beam = &reply->beams[0];
  if (beam->slot) {
    return TV_OK;
  }
  if (!reply->logits) {
    reply->logits = tv_allocate_aligned((size_t)(request->beams * generator->vocabulary) * sizeof(float));
  }
  TV_TRY(reply->logits ? TV_ARRAY_PUSH(&generator->started, reply) : tv_out_of_memory());
  tv_status status = request->input_count == 0 ? tv_prefix_reuse(reply) : TV_OK;
  if (!status && !beam->slot) {
    status = tv_slot_create(generator->decoder, request->input_names, request->inputs, request->input_count,
                            &beam->slot);
  }
  if (status) {
    generator->started.count--;
    return status;
  }
  tv_request_release_inputs(request);
  reply->reused = tv_beam_read(beam);
  return TV_OK;
}

static void free_working_memory(tolva_reply *reply) {
  while (reply->beam_count > 0) {
    tv_beam_free(&reply->beams[--reply->beam_count]);
  }
  tv_free(reply->logits);
  tv_free(reply->prompt_logits);
  reply->logits = reply->prompt_logits = NULL;
}

void tv_reply_retire(tolva_reply *reply) {
  tolva_generator *generator = reply->generator;
  if (reply->beam_count == 0 || !reply->beams[0].slot) {
    return;
  }
  size_t place = 0;
  while (generator->started.items[place] != reply) {
    place++;
  }
  generator->started.items[place] = generator->started.items[--generator->started.count];
  tv_prefix_keep(reply);
  free_working_memory(reply);
}

void tv_reply_free(tolva_reply *reply) {
  free_working_memory(reply);
  tv_beam_free(&reply->result);
  tv_request_release_inputs(&reply->request);
  tv_region_free(&reply->region);
  tolva_generator_release(reply->generator);
  tv_free(reply);
}

// NULL while a search is under way.
static const tv_beam *shown_beam(const tolva_reply *reply) {
  if (!reply || (!reply->finish && reply->request.beams > 1)) {
    return NULL;
  }
  return reply->finish ? &reply->result : &reply->beams[0];
}

tolva_finish tolva_reply_finish(const tolva_reply *reply) {
  return reply ? reply->finish : TOLVA_UNFINISHED;
}

tolva_tokens tolva_reply_tokens(const tolva_reply *reply) {
  const tv_beam *beam = shown_beam(reply);
  if (!beam) {
    return (tolva_tokens){0};
  }
  const size_t prompt = reply->request.prompt.count;
  return (tolva_tokens){beam->tokens.items + prompt, beam->tokens.count - prompt};
}

size_t tolva_reply_reused(const tolva_reply *reply) {
  return reply ? (size_t)reply->reused : 0;
}

const tolva_logprob *tolva_reply_logprobs(const tolva_reply *reply, size_t index) {
  if (index >= tolva_reply_tokens(reply).count || !reply->request.logprobs) {
    return NULL;
  }
  return &shown_beam(reply)->logprobs.items[index * (size_t)(1 + reply->request.alternatives)];
}
