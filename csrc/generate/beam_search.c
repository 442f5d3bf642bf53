// Beam search, which gives the tokens that Hugging Face's transformers does with early_stopping=False.
//
// A step ranks the continuations of all beams together. One that ends is a finished beam if it is among the
// first `beams`, and the best that do not end are the next beams. The reply changes only once all that can
// fail is done.
#include <float.h>
#include <math.h>
#include <stdlib.h>

#include "base/checked.h"
#include "generate/generator.h"

typedef struct candidate {
  size_t parent;
  tolva_logprob chosen;
  float score;
  tv_beam beam;  // Only those that are looked at have one.
  tolva_finish finish;
} candidate;

typedef struct search_step {
  tolva_reply *reply;
  size_t wanted;  // So many candidates are enough, even if each beam's end tokens are among them.
  candidate *candidates;
  size_t count;
  size_t examined;
  tolva_logprob *alternatives;  // A row for each beam.
  size_t *heirs;                // For each beam, the candidate that takes over its slot.
  tv_region region;
} search_step;

static tv_status propose(search_step *step, size_t parent) {
  const tolva_reply *reply = step->reply;
  tolva_generator *generator = reply->generator;
  const tv_beam *beam = &reply->beams[parent];
  const size_t alternatives = (size_t)reply->request.alternatives;
  const tolva_logprob *ranking = NULL;
  TV_TRY(tv_logits_log_softmax(&generator->sampler, reply->logits + parent * (size_t)generator->vocabulary,
                               generator->logprobs));
  if (alternatives > 0) {
    TV_TRY(tv_logits_rank(&generator->sampler, generator->logprobs, (int64_t)alternatives, &ranking));
    memcpy(step->alternatives + parent * alternatives, ranking, alternatives * sizeof *ranking);
  }
  const float *adjusted = NULL;
  const int64_t count = tv_min((int64_t)step->wanted, generator->vocabulary);
  TV_TRY(tv_adjust_logits(reply, beam, generator->logprobs, &adjusted));
  TV_TRY(tv_logits_rank(&generator->sampler, adjusted, count, &ranking));
  // A hook may force tokens with infinity. They are then certain, since no later step could rank such scores.
  const bool is_forced = ranking[0].logprob == INFINITY;
  for (int64_t index = 0; index < count && ranking[index].logprob > (is_forced ? FLT_MAX : -INFINITY);
       index++) {
    const int32_t token = ranking[index].token;
    step->candidates[step->count++] =
        (candidate){.parent = parent,
                    .chosen = {token, generator->logprobs[token]},
                    .score = beam->score + (is_forced ? 0 : ranking[index].logprob)};
  }
  return TV_OK;
}

static int compare_candidates(const void *first, const void *second) {
  const candidate *a = first;
  const candidate *b = second;
  if (a->score != b->score) {
    return a->score > b->score ? -1 : 1;
  }
  if (a->parent != b->parent) {
    return a->parent < b->parent ? -1 : 1;
  }
  return (a->chosen.token > b->chosen.token) - (a->chosen.token < b->chosen.token);
}

static tv_status rank_candidates(search_step *step) {
  const tolva_reply *reply = step->reply;
  const tolva_request *request = &reply->request;
  step->wanted = (size_t)(tv_max(2, 1 + (int64_t)request->end_tokens.count) * request->beams);
  const size_t each = (size_t)tv_min((int64_t)step->wanted, reply->generator->vocabulary);
  step->candidates = TV_REGION_NEW(&step->region, candidate, reply->beam_count * each);
  step->alternatives =
      TV_REGION_NEW(&step->region, tolva_logprob, reply->beam_count * (size_t)request->alternatives);
  step->heirs = TV_REGION_NEW(&step->region, size_t, reply->beam_count);
  if (!step->candidates || !step->alternatives || !step->heirs) {
    return tv_out_of_memory();
  }
  for (size_t parent = 0; parent < reply->beam_count; parent++) {
    step->heirs[parent] = SIZE_MAX;
    TV_TRY(propose(step, parent));
  }
  qsort(step->candidates, step->count, sizeof *step->candidates, compare_candidates);
  return step->count > 0 || reply->finished_count > 0 ? TV_OK : tv_refuse_no_token();
}

// Makes beams of the best candidates, until enough of them go on.
static tv_status examine_candidates(search_step *step) {
  const tolva_reply *reply = step->reply;
  const size_t beams = (size_t)reply->request.beams;
  const size_t most = reply->length + 1 == reply->request.max_tokens ? beams : step->wanted;
  for (size_t going_on = 0; going_on < beams && step->examined < step->count && step->examined < most;) {
    const size_t index = step->examined++;
    candidate *child = &step->candidates[index];
    const tv_beam *parent = &reply->beams[child->parent];
    const tolva_logprob *alternatives =
        step->alternatives + child->parent * (size_t)reply->request.alternatives;
    TV_TRY(tv_beam_copy(parent, &child->beam));
    TV_TRY(tv_extend_beam(reply, &child->beam, child->chosen, alternatives, &child->finish));
    child->beam.score = child->score;
    if (child->finish) {
      continue;
    }
    going_on++;
    if (step->heirs[child->parent] == SIZE_MAX) {
      step->heirs[child->parent] = index;
    } else {
      TV_TRY(tv_slot_fork(parent->slot, tv_beam_read(parent), &child->beam.slot));
    }
  }
  return TV_OK;
}

// For a beam of the reply's present length.
static float penalised(const tolva_reply *reply, float score) {
  return (float)(score / pow((double)reply->length, reply->request.length_penalty));
}

static void note_finished(tolva_reply *reply, candidate *finished) {
  const size_t beams = (size_t)reply->request.beams;
  const float score = penalised(reply, finished->score);
  size_t place = reply->finished_count;
  for (; place > 0 && score > reply->finished_scores[place - 1]; place--) {
    if (place < beams) {
      reply->finished_scores[place] = reply->finished_scores[place - 1];
    }
  }
  if (place < beams) {
    reply->finished_scores[place] = score;
    reply->finished_count += reply->finished_count < beams;
  }
  if (place == 0) {
    tv_beam_free(&reply->result);
    reply->result = finished->beam;
    reply->result_finish = finished->finish;
    finished->beam = (tv_beam){0};
  }
}

// Returns false, and leaves the beams as they are, if no candidate goes on.
static bool replace_beams(const search_step *step) {
  tolva_reply *reply = step->reply;
  bool goes_on = false;
  for (size_t parent = 0; parent < reply->beam_count; parent++) {
    if (step->heirs[parent] != SIZE_MAX) {
      step->candidates[step->heirs[parent]].beam.slot = reply->beams[parent].slot;
      reply->beams[parent].slot = NULL;
      goes_on = true;
    }
  }
  while (goes_on && reply->beam_count > 0) {
    tv_beam_free(&reply->beams[--reply->beam_count]);
  }
  for (size_t index = 0; index < step->examined; index++) {
    candidate *child = &step->candidates[index];
    if (!child->finish) {
      reply->beams[reply->beam_count++] = child->beam;
      child->beam = (tv_beam){0};
    }
  }
  return goes_on;
}

static void commit(const search_step *step) {
  tolva_reply *reply = step->reply;
  const size_t beams = (size_t)reply->request.beams;
  reply->length++;
  for (size_t index = 0; index < step->examined && index < beams; index++) {
    if (step->candidates[index].finish) {
      note_finished(reply, &step->candidates[index]);
    }
  }
  // The search ends when the best beam, if it ended now, would not beat the worst of a full list.
  if (!replace_beams(step) || (reply->finished_count == beams && penalised(reply, reply->beams[0].score) <=
                                                                     reply->finished_scores[beams - 1])) {
    reply->finish = reply->result_finish;
  }
}

tv_status tv_search_step(tolva_reply *reply) {
  search_step step = {.reply = reply};
  tv_status status = rank_candidates(&step);
  status = status ? status : examine_candidates(&step);
  if (!status) {
    commit(&step);
  }
  for (size_t index = 0; index < step.examined; index++) {
    tv_beam_free(&step.candidates[index].beam);
  }
  tv_region_free(&step.region);
  return status;
}
