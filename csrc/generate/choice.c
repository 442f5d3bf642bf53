// From a beam's logits to its next token.
#include <float.h>
#include <math.h>

#include "cpu/random/random.h"
#include "generate/generator.h"

typedef struct question {
  const tolva_request *request;
  tolva_tokens tokens;
  float *logits;
  size_t vocabulary;
  tolva_verdict verdict;
} question;

static tv_status show_logits(void *context) {
  const question *asked = context;
  return asked->request->on_logits(asked->request->user, asked->tokens, asked->logits, asked->vocabulary)
             ? TV_OK
             : tv_fail(TV_STOPPED, "on_logits stopped the generation");
}

static tv_status ask_if_it_stops(void *context) {
  question *asked = context;
  asked->verdict = asked->request->should_stop(asked->request->user, asked->tokens);
  return asked->verdict == TOLVA_GO_ON || asked->verdict == TOLVA_STOP
             ? TV_OK
             : tv_fail(TV_STOPPED, "should_stop cancelled the generation");
}

static void suppress(tolva_tokens tokens, float *logits) {
  for (size_t index = 0; index < tokens.count; index++) {
    logits[tokens.ids[index]] = -INFINITY;
  }
}

// Each value comes from `logits`, so a token that has come twice is penalised once.
static void penalise(tolva_tokens tokens, double penalty, const float *logits, float *adjusted) {
  const float factor = (float)fmin(fmax(penalty, FLT_MIN), FLT_MAX);
  for (size_t index = 0; index < tokens.count; index++) {
    const float logit = logits[tokens.ids[index]];
    adjusted[tokens.ids[index]] = logit < 0 ? logit * factor : logit / factor;
  }
}

tv_status tv_adjust_logits(const tolva_reply *reply, const tv_beam *beam, const float *logits,
                           const float **out_logits) {
  const tolva_request *request = &reply->request;
  const tolva_tokens not_now = reply->length == 0 ? request->suppress_first : (tolva_tokens){0};
  *out_logits = logits;
  if (request->repetition_penalty == 1 && request->suppress.count + not_now.count == 0 &&
      !request->on_logits) {
    return TV_OK;
  }
  const size_t vocabulary = (size_t)reply->generator->vocabulary;
  const tolva_tokens tokens = {beam->tokens.items, beam->tokens.count};
  float *adjusted = memcpy(reply->generator->adjusted, logits, vocabulary * sizeof *logits);
  *out_logits = adjusted;
  if (request->repetition_penalty != 1) {
    penalise(tokens, request->repetition_penalty, logits, adjusted);
  }
  suppress(request->suppress, adjusted);
  suppress(not_now, adjusted);
  question asked = {request, tokens, .logits = adjusted, .vocabulary = vocabulary};
  return request->on_logits ? tv_on_own_stack(show_logits, &asked) : TV_OK;
}

static tv_status find_finish(const tolva_request *request, const tv_beam *beam, tolva_finish *out_finish) {
  const tolva_tokens added = {beam->tokens.items + request->prompt.count,
                              beam->tokens.count - request->prompt.count};
  question asked = {request, added, .verdict = TOLVA_GO_ON};
  for (size_t index = 0; index < request->end_tokens.count; index++) {
    if (request->end_tokens.ids[index] == added.ids[added.count - 1]) {
      asked.verdict = TOLVA_STOP;
    }
  }
  if (asked.verdict == TOLVA_GO_ON && request->should_stop) {
    TV_TRY(tv_on_own_stack(ask_if_it_stops, &asked));
  }
  const tolva_finish otherwise =
      (int64_t)added.count == request->max_tokens ? TOLVA_FINISH_LENGTH : TOLVA_UNFINISHED;
  *out_finish = asked.verdict == TOLVA_STOP ? TOLVA_FINISH_STOP : otherwise;
  return TV_OK;
}

static tv_status append(const tolva_request *request, tv_beam *beam, tolva_logprob chosen,
                        const tolva_logprob *alternatives) {
  TV_TRY(TV_ARRAY_PUSH(&beam->tokens, chosen.token));
  TV_TRY(request->logprobs ? TV_ARRAY_PUSH(&beam->logprobs, chosen) : TV_OK);
  for (int64_t index = 0; index < request->alternatives; index++) {
    TV_TRY(TV_ARRAY_PUSH(&beam->logprobs, alternatives[index]));
  }
  return TV_OK;
}

tv_status tv_extend_beam(const tolva_reply *reply, tv_beam *beam, tolva_logprob chosen,
                         const tolva_logprob *alternatives, tolva_finish *out_finish) {
  const size_t tokens = beam->tokens.count;
  const size_t logprobs = beam->logprobs.count;
  tv_status status = append(&reply->request, beam, chosen, alternatives);
  status = status ? status : find_finish(&reply->request, beam, out_finish);
  if (status) {
    beam->tokens.count = tokens;
    beam->logprobs.count = logprobs;
  }
  return status;
}

static tv_status pick(const tolva_reply *reply, int32_t *out_token) {
  const tolva_request *request = &reply->request;
  tv_token_sampler *sampler = &reply->generator->sampler;
  const float *logits = NULL;
  TV_TRY(tv_adjust_logits(reply, &reply->beams[0], reply->logits, &logits));
  if (request->temperature == 0) {
    return tv_logits_best(sampler, logits, out_token);
  }
  const tv_sampling sampling = {request->temperature, request->top_k, request->top_p, request->min_p};
  return tv_logits_draw(sampler, logits, &sampling, tv_random_bits(reply->stream, (uint64_t)reply->length),
                        out_token);
}

tv_status tv_choose_token(tolva_reply *reply) {
  const tolva_request *request = &reply->request;
  tolva_generator *generator = reply->generator;
  tv_beam *beam = &reply->beams[0];
  tolva_logprob chosen = {0};
  const tolva_logprob *alternatives = NULL;
  TV_TRY(pick(reply, &chosen.token));
  if (request->logprobs) {
    TV_TRY(tv_logits_log_softmax(&generator->sampler, reply->logits, generator->logprobs));
    chosen.logprob = generator->logprobs[chosen.token];
  }
  if (request->alternatives > 0) {
    TV_TRY(tv_logits_rank(&generator->sampler, generator->logprobs, request->alternatives, &alternatives));
  }
  tolva_finish finish = TOLVA_UNFINISHED;
  TV_TRY(tv_extend_beam(reply, beam, chosen, alternatives, &finish));
  // The beam itself stays with its slot, for later prompts.
  tv_status status = finish ? tv_beam_copy(beam, &reply->result) : TV_OK;
  if (status) {
    tv_beam_free(&reply->result);
    beam->tokens.count--;
    beam->logprobs.count -= request->logprobs ? (size_t)(1 + request->alternatives) : 0;
    return status;
  }
  reply->length++;
  reply->finish = finish;
  return TV_OK;
}
