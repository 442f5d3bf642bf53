// The sampler on vocabularies of awkward and of real sizes, against a full sort.
#include <stdlib.h>

#include "check.h"
#include "generate/sampler.h"

static const int64_t SIZES[] = {1, 2, 63, 64, 65, 2049, 151936};

typedef struct row {
  tv_token_sampler sampler;
  float *logits;
  tolva_logprob *sorted;
  double total;  // Of exp(logit).
} row;

static int compare(const void *first, const void *second) {
  const tolva_logprob *a = first;
  const tolva_logprob *b = second;
  return a->logprob != b->logprob ? (a->logprob < b->logprob) - (a->logprob > b->logprob)
                                  : a->token - b->token;
}

// It has many ties, and some tokens that are ruled out.
static row random_row(int64_t size) {
  row made = {.logits = malloc((size_t)size * sizeof(float)),
              .sorted = malloc((size_t)size * sizeof(tolva_logprob))};
  if (!made.logits || !made.sorted || tv_token_sampler_init(&made.sampler, size)) {
    abort();
  }
  for (int32_t token = 0; token < size; token++) {
    const float logit = roundf(40 * (check_random() + check_random() + check_random())) / 8 - 90;
    made.logits[token] = token % 11 == 1 ? -INFINITY : logit;
    made.sorted[token] = (tolva_logprob){token, made.logits[token]};
    made.total += exp((double)made.logits[token]);
  }
  qsort(made.sorted, (size_t)size, sizeof *made.sorted, compare);
  return made;
}

static void for_each_size(void (*test)(row *, int64_t)) {
  for (size_t index = 0; index < sizeof SIZES / sizeof *SIZES; index++) {
    check_context("%lld tokens", (long long)SIZES[index]);
    row made = random_row(SIZES[index]);
    test(&made, SIZES[index]);
    tv_token_sampler_free(&made.sampler);
    free(made.logits);
    free(made.sorted);
  }
}

static void check_ranking(row *given, int64_t size) {
  int32_t best = -1;
  CHECK(!tv_logits_best(&given->sampler, given->logits, &best) && best == given->sorted[0].token);
  for (int64_t count = size; count > 0; count /= 5) {
    const tolva_logprob *ranking = NULL;
    CHECK(!tv_logits_rank(&given->sampler, given->logits, count, &ranking) &&
          memcmp(ranking, given->sorted, (size_t)count * sizeof *ranking) == 0);
  }
}

static void check_logprobs(row *given, int64_t size) {
  float *logprobs = malloc((size_t)size * sizeof(float));
  if (CHECK(logprobs && !tv_logits_log_softmax(&given->sampler, given->logits, logprobs))) {
    for (int64_t token = 0; token < size; token++) {
      CHECK_NEAR(logprobs[token], given->logits[token] - log(given->total), 5e-6);
    }
  }
  free(logprobs);
}

// A draw from the nucleus is uniform over its mass, so the mass that ranks above it is half of that on
// average.
static void check_nucleus(row *given, int64_t size) {
  enum { DRAWS = 200 };
  const tv_sampling sampling = {.temperature = 1, .top_p = 0.6};
  double mass = 0;
  for (int64_t rank = 0; rank < size && mass < sampling.top_p; rank++) {
    mass += exp((double)given->sorted[rank].logprob) / given->total;
  }
  double mean = 0;
  for (uint64_t stream = 0; stream < DRAWS; stream++) {
    int32_t token = -1;
    CHECK(!tv_logits_draw(&given->sampler, given->logits, &sampling, stream, &token));
    double above = 0;
    for (int64_t rank = 0; rank < size && given->sorted[rank].token != token; rank++) {
      above += exp((double)given->sorted[rank].logprob) / given->total;
    }
    CHECK(above < sampling.top_p);
    mean += (above + exp((double)given->logits[token]) / given->total / 2) / mass / DRAWS;
  }
  CHECK_NEAR(mean, 0.5, 0.07);
}

static void test_a_ranking_is_the_start_of_a_stable_sort(void) {
  for_each_size(check_ranking);
}

static void test_logprobs_are_exact_to_a_few_roundings(void) {
  for_each_size(check_logprobs);
}

static void test_draws_fill_the_nucleus_and_stay_inside_it(void) {
  for_each_size(check_nucleus);
}

int main(void) {
  RUN(test_a_ranking_is_the_start_of_a_stable_sort);
  RUN(test_logprobs_are_exact_to_a_few_roundings);
  RUN(test_draws_fill_the_nucleus_and_stay_inside_it);
  return check_report();
}
