// Nothing here sorts the vocabulary. Tokens are taken in blocks, most of which their maximum or their sum
// rules out, and top_p is met by drawing again.
#include "generate/sampler.h"

#include <float.h>
#include <math.h>

#include "base/checked.h"
#include "cpu/micro/formula.h"
#include "cpu/micro/normalize.h"
#include "cpu/micro/reduce.h"
#include "cpu/random/random.h"

enum { BLOCK = 64 };
// So many powers can be summed in floats without a loss that shows in a log-probability.
enum { PIECE = 2048 };

tv_status tv_token_sampler_init(tv_token_sampler *sampler, int64_t vocabulary) {
  const int64_t blocks = tv_divide_up(vocabulary, BLOCK);
  *sampler = (tv_token_sampler){.vocabulary = vocabulary,
                                .block_count = blocks,
                                .weights = tv_allocate((size_t)blocks * (BLOCK + 2), sizeof(float))};
  if (!sampler->weights) {
    return tv_out_of_memory();
  }
  sampler->maxima = sampler->weights + blocks * BLOCK;
  sampler->sums = sampler->maxima + blocks;
  return TV_OK;
}

void tv_token_sampler_free(tv_token_sampler *sampler) {
  tv_free(sampler->weights);
  tv_free(sampler->ranking);
}

tv_status tv_refuse_no_token(void) {
  return tv_fail(TV_RUN_ERROR, "no token can be chosen, since every logit is minus infinity");
}

static tv_status refuse_nan(const tv_token_sampler *sampler, const float *logits) {
  return tv_fail(TV_RUN_ERROR, "the logit of token %lld is NaN",
                 (long long)tv_micro_get()->reduce->find(logits, sampler->vocabulary, NAN, false));
}

static float reduce(tv_reduce_kind kind, const float *values, int64_t count) {
  float result = 0;
  tv_micro_get()->reduce->rows(kind, values, 1, count, 1, &result);
  return result;
}

static tv_status find_largest(const tv_token_sampler *sampler, const float *logits, float *out_largest) {
  *out_largest = reduce(TV_REDUCE_MAX, logits, sampler->vocabulary);
  if (isnan(*out_largest)) {
    return refuse_nan(sampler, logits);
  }
  return *out_largest == -INFINITY ? tv_refuse_no_token() : TV_OK;
}

static int64_t block_end(const tv_token_sampler *sampler, int64_t block) {
  return tv_min((block + 1) * BLOCK, sampler->vocabulary);
}

// y = (x - largest) `kind` operand.
static void shift(const float *x, int64_t count, float largest, tv_move_kind kind, float operand, float *y) {
  float uniforms[2][TV_UNIFORM_BYTES / sizeof(float)];
  for (size_t index = 0; index < TV_COUNT_OF(uniforms[0]); index++) {
    uniforms[0][index] = largest;
    uniforms[1][index] = operand;
  }
  const tv_operand values[] = {{x, -1}, {uniforms[0], 0}, {uniforms[1], 0}};
  const tv_move moves[] = {{.kind = TV_MOVE_SUB, .value = 1}, {.kind = kind, .value = 2}};
  tv_micro_get()->formula->run_streak(&(tv_streak){.count = 2, .moves = moves}, values, y, count);
}

// y = exp(x - largest), where the result has that largest and the sum of y.
static tv_power_sum exponentiate(const float *x, int64_t count, float *y) {
  tv_power_sum sum;
  tv_micro_get()->normalize->powers(x, y, (tv_columns){count, 1, 1}, false, &sum);
  return sum;
}

tv_status tv_logits_best(const tv_token_sampler *sampler, const float *logits, int32_t *out_token) {
  float largest = 0;
  TV_TRY(find_largest(sampler, logits, &largest));
  *out_token = (int32_t)tv_micro_get()->reduce->find(logits, sampler->vocabulary, largest, false);
  return TV_OK;
}

tv_status tv_logits_log_softmax(const tv_token_sampler *sampler, const float *logits, float *out_logprobs) {
  float largest = 0;
  TV_TRY(find_largest(sampler, logits, &largest));
  if (isinf(largest)) {
    return tv_fail(TV_RUN_ERROR, "a logit is infinite, so the tokens have no probabilities");
  }
  double total = 0;
  for (int64_t first = 0; first < sampler->vocabulary; first += PIECE) {
    const tv_power_sum sum =
        exponentiate(logits + first, tv_min(PIECE, sampler->vocabulary - first), out_logprobs);
    total += (sum.peaks + sum.rest) * exp(sum.largest - largest);
  }
  shift(logits, sampler->vocabulary, largest, TV_MOVE_SUB, (float)log(total), out_logprobs);
  return TV_OK;
}

// Ranking, by a heap whose root is the worst of the best so far.

static bool is_worse(tolva_logprob a, tolva_logprob b) {
  return a.logprob < b.logprob || (a.logprob == b.logprob && a.token > b.token);
}

static void sift_down(tolva_logprob *heap, int64_t count, int64_t place, tolva_logprob entry) {
  for (int64_t child = 2 * place + 1; child < count; place = child, child = 2 * place + 1) {
    child += child + 1 < count && is_worse(heap[child + 1], heap[child]);
    if (!is_worse(heap[child], entry)) {
      break;
    }
    heap[place] = heap[child];
  }
  heap[place] = entry;
}

static tv_status find_maxima(const tv_token_sampler *sampler, const float *logits) {
  const int64_t last = sampler->block_count - 1;
  tv_micro_get()->reduce->rows(TV_REDUCE_MAX, logits, last, BLOCK, 1, sampler->maxima);
  sampler->maxima[last] = reduce(TV_REDUCE_MAX, logits + last * BLOCK, sampler->vocabulary - last * BLOCK);
  return isnan(reduce(TV_REDUCE_MAX, sampler->maxima, last + 1)) ? refuse_nan(sampler, logits) : TV_OK;
}

// Leaves the `count` greatest in `ranking` as a heap, and sets `maxima`.
static tv_status select_greatest(tv_token_sampler *sampler, const float *logits, int64_t count) {
  TV_TRY(find_maxima(sampler, logits));
  if (count > sampler->ranking_capacity) {
    tolva_logprob *larger = tv_reallocate(sampler->ranking, (size_t)count, sizeof *larger);
    if (!larger) {
      return tv_out_of_memory();
    }
    sampler->ranking = larger;
    sampler->ranking_capacity = count;
  }
  tolva_logprob *heap = sampler->ranking;
  for (int64_t token = count - 1; token >= 0; token--) {
    sift_down(heap, count, token, (tolva_logprob){(int32_t)token, logits[token]});
  }
  for (int64_t block = count / BLOCK; block < sampler->block_count; block++) {
    if (sampler->maxima[block] <= heap[0].logprob) {
      continue;
    }
    for (int64_t token = tv_max(block * BLOCK, count), end = block_end(sampler, block); token < end;
         token++) {
      if (logits[token] > heap[0].logprob) {
        sift_down(heap, count, 0, (tolva_logprob){(int32_t)token, logits[token]});
      }
    }
  }
  return TV_OK;
}

tv_status tv_logits_rank(tv_token_sampler *sampler, const float *logits, int64_t count,
                         const tolva_logprob **out_ranking) {
  TV_TRY(select_greatest(sampler, logits, count));
  tolva_logprob *heap = sampler->ranking;
  for (int64_t last = count - 1; last > 0; last--) {
    const tolva_logprob worst = heap[0];
    sift_down(heap, last, 0, heap[last]);
    heap[last] = worst;
  }
  *out_ranking = heap;
  return TV_OK;
}

// Drawing. A token's weight is its probability as a share of the likeliest one's. The weights of a block
// whose sum is zero mean nothing.

static void weigh_all(const tv_token_sampler *sampler, const float *logits, float largest, float coldness) {
  shift(logits, sampler->vocabulary, largest, TV_MOVE_MUL, coldness, sampler->weights);
  exponentiate(sampler->weights, sampler->vocabulary, sampler->weights);
  tv_micro_get()->reduce->rows(TV_REDUCE_SUM, sampler->weights, sampler->block_count, BLOCK, 1,
                               sampler->sums);
}

static tv_status weigh_top(tv_token_sampler *sampler, const float *logits, float largest, float coldness,
                           int64_t count) {
  TV_TRY(select_greatest(sampler, logits, count));
  const float least = fmaxf(sampler->ranking[0].logprob, -FLT_MAX);
  for (int64_t block = 0; block < sampler->block_count; block++) {
    sampler->sums[block] = 0;
    if (sampler->maxima[block] < least) {
      continue;
    }
    for (int64_t token = block * BLOCK, end = block_end(sampler, block); token < end; token++) {
      sampler->weights[token] = logits[token] < least ? 0 : expf((logits[token] - largest) * coldness);
    }
    sampler->sums[block] = reduce(TV_REDUCE_SUM, sampler->weights + block * BLOCK, BLOCK);
  }
  return TV_OK;
}

static double total_weight(const tv_token_sampler *sampler) {
  double total = 0;
  for (int64_t block = 0; block < sampler->block_count; block++) {
    total += sampler->sums[block];
  }
  return total;
}

// Zeroes the weights below `least`, and those that equal it from the token `first_tie` on.
static void drop_light(const tv_token_sampler *sampler, float least, int64_t first_tie) {
  const float above = nextafterf(least, INFINITY);
  for (int64_t block = 0; block < sampler->block_count; block++) {
    if (sampler->sums[block] < least || sampler->sums[block] == 0) {
      sampler->sums[block] = 0;
      continue;
    }
    float *weights = sampler->weights + block * BLOCK;
    const int ties_kept = (int)tv_max(0, tv_min(first_tie - block * BLOCK, BLOCK));
    for (int index = 0; index < BLOCK; index++) {
      weights[index] = weights[index] < (index < ties_kept ? least : above) ? 0 : weights[index];
    }
    sampler->sums[block] = reduce(TV_REDUCE_SUM, weights, BLOCK);
  }
}

// Picks an index with a chance in proportion to its weight: each gets a random time that is exponential at
// that rate, and the earliest wins. A search of the cumulative sums would let the rounding of all the weights
// add up, and so would more often give another token in a batch than alone.
static int64_t race(const float *weights, int64_t count, uint64_t stream) {
  int64_t winner = 0;
  double earliest = INFINITY;
  for (int64_t index = 0; index < count; index++) {
    if (weights[index] == 0) {
      continue;
    }
    const double unit = tv_random_unit(stream, index);
    // The time is at least unit / weight, which spares nearly every logarithm.
    const double time = unit < earliest * weights[index] ? -log1p(-unit) / weights[index] : INFINITY;
    if (time < earliest) {
      earliest = time;
      winner = index;
    }
  }
  return winner;
}

static int64_t draw_by_weight(const tv_token_sampler *sampler, uint64_t stream) {
  const int64_t first = BLOCK * race(sampler->sums, sampler->block_count, tv_random_bits(stream, 0));
  return first + race(sampler->weights + first, BLOCK, tv_random_bits(stream, 1));
}

// A token is in the nucleus if those that rank above it weigh less than `mass`. If it is not, then neither is
// any below it, so each failed draw leaves about half of the excess.
static int64_t draw_from_nucleus(const tv_token_sampler *sampler, double mass, uint64_t stream) {
  for (uint64_t attempt = 0;; attempt++) {
    const int64_t token = draw_by_weight(sampler, tv_random_bits(stream, attempt));
    drop_light(sampler, sampler->weights[token], token);
    if (total_weight(sampler) < mass) {
      return token;
    }
  }
}

tv_status tv_logits_draw(tv_token_sampler *sampler, const float *logits, const tv_sampling *sampling,
                         uint64_t stream, int32_t *out_token) {
  float largest = 0;
  TV_TRY(find_largest(sampler, logits, &largest));
  if (isinf(largest)) {
    return tv_logits_best(sampler, logits, out_token);
  }
  const float coldness = (float)fmin(fmax(1 / sampling->temperature, FLT_MIN), FLT_MAX);
  if (sampling->top_k > 0 && sampling->top_k < sampler->vocabulary) {
    TV_TRY(weigh_top(sampler, logits, largest, coldness, sampling->top_k));
  } else {
    weigh_all(sampler, logits, largest, coldness);
  }
  const bool has_nucleus = sampling->top_p > 0 && sampling->top_p < 1;
  const double mass = has_nucleus ? fmax(sampling->top_p * total_weight(sampler), DBL_MIN) : 0;
  if (sampling->min_p > 0) {
    drop_light(sampler, (float)sampling->min_p, sampler->vocabulary);
  }
  *out_token =
      (int32_t)(has_nucleus ? draw_from_nucleus(sampler, mass, stream) : draw_by_weight(sampler, stream));
  return TV_OK;
}
