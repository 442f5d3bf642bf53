// TfIdfVectorizer. The known n-grams form a trie, whose edges are the entries of one hash map.
#include <inttypes.h>

#include "base/checked.h"
#include "cpu/common/family.h"
#include "cpu/common/paced.h"
#include "cpu/common/vocabulary.h"

// A hash lookup or two, in simple operations.
#define COST 64

typedef struct trie_edge {
  const struct trie_node *parent;  // NULL at the root.
  int64_t token;
} trie_edge;

typedef struct trie_node {
  trie_edge edge;
  int64_t place;  // In the output; -1 if no n-gram ends here.
  float weight;
} trie_node;

typedef struct ngram_state {
  tv_vocabulary tokens;
  tv_map trie;
  int64_t shortest;
  int64_t longest;
  int64_t most_skips;
  bool counts;
  tv_ints places;
  tv_floats weights;
} ngram_state;

static trie_node *follow(const ngram_state *state, const trie_node *parent, int64_t token) {
  return tv_map_get(&state->trie, &(trie_edge){parent, token}, sizeof(trie_edge));
}

static tv_status add_ngram(tv_prepare *prepare, const tv_tensor *pool, int64_t first, int64_t length,
                           int64_t ngram) {
  ngram_state *state = prepare->state;
  trie_node *node = NULL;
  for (int64_t index = first; index < first + length; index++) {
    const trie_edge edge = {node, tv_vocabulary_find(&state->tokens, pool, index)};
    node = follow(state, edge.parent, edge.token);
    if (!node) {
      node = tv_region_copy(prepare->region, &(trie_node){edge, -1, 0}, 1, sizeof *node);
      TV_TRY(node ? tv_map_put(&state->trie, &node->edge, sizeof edge, node) : tv_out_of_memory());
    }
    if (index + 1 == first + length) {
      node->place = state->places.items[ngram];
      node->weight = state->weights.count > 0 ? state->weights.items[ngram] : 1;
    }
  }
  return TV_OK;
}

static tv_status build_trie(tv_prepare *prepare, const tv_tensor *pool) {
  const tv_ints starts = tv_node_ints(prepare->node, "ngram_counts");
  const tv_ints places = tv_node_ints(prepare->node, "ngram_indexes");
  int64_t ngram = 0;
  for (int64_t length = 1; length <= starts.count; length++) {
    const int64_t begin = starts.items[length - 1];
    const int64_t end = length < starts.count ? starts.items[length] : pool->dims[0];
    if (begin < 0 || end < begin || end > pool->dims[0] || (end - begin) % length != 0 ||
        (end - begin) / length > places.count - ngram) {
      return tv_fail(TV_MODEL_ERROR,
                     "ngram_counts puts the %" PRId64 "-grams from %" PRId64 " to %" PRId64
                     ", which does not fit a pool of %" PRId64 " and %" PRId64 " ngram_indexes",
                     length, begin, end, pool->dims[0], places.count);
    }
    for (int64_t first = begin; first < end; first += length) {
      TV_TRY(add_ngram(prepare, pool, first, length, ngram++));
    }
  }
  return TV_OK;
}

static tv_status prepare_ngrams(tv_prepare *prepare) {
  const tv_node *node = prepare->node;
  ngram_state *state = prepare->state;
  state->shortest = tv_node_int(node, "min_gram_length");
  state->longest = tv_node_int(node, "max_gram_length");
  state->most_skips = tv_node_int(node, "max_skip_count");
  state->counts = !tv_node_text_is(node, "mode", "IDF");
  state->weights = tv_node_text_is(node, "mode", "TF") ? (tv_floats){0} : tv_node_floats(node, "weights");
  if (state->shortest < 1 || state->longest < state->shortest || state->most_skips < 0) {
    return tv_fail(TV_MODEL_ERROR,
                   "there are no n-grams of length %" PRId64 " to %" PRId64 " with %" PRId64 " skips",
                   state->shortest, state->longest, state->most_skips);
  }
  state->places = tv_node_ints(node, "ngram_indexes");
  if (state->weights.count > 0 && state->weights.count != state->places.count) {
    return tv_fail(TV_MODEL_ERROR, "there are %" PRId64 " weights for %" PRId64 " ngram_indexes",
                   state->weights.count, state->places.count);
  }
  const char *name = tv_node_input(node, 0)->fact.type.dtype == TV_STRING ? "pool_strings" : "pool_int64s";
  if (!tv_node_attribute(node, name)) {
    return tv_fail(TV_MODEL_ERROR, "an input of this dtype needs attribute '%s'", name);
  }
  tv_tensor pool;
  TV_TRY(tv_prepare_list(prepare, tv_node_attribute(node, name), &pool));
  TV_TRY(tv_vocabulary_create(&pool, prepare->region, &state->tokens));
  return build_trie(prepare, &pool);
}

static void release_ngrams(void *state) {
  tv_vocabulary_free(&((ngram_state *)state)->tokens);
  tv_map_free(&((ngram_state *)state)->trie);
}

static int64_t last_size(const tv_tensor *tensor) {
  return tensor->dims[tensor->rank - 1];
}

static tv_status resize_ngrams(tv_resize *resize) {
  resize->worker_scratch_bytes = (size_t)last_size(resize->inputs[0]) * sizeof(int64_t);
  return TV_OK;
}

// Counts the n-grams whose tokens are `step` apart. Single tokens count only once, for a step of 1.
static void count_ngrams(const ngram_state *state, const int64_t *tokens, int64_t count, int64_t step,
                         float *sums, tv_pace *pace) {
  for (int64_t start = 0; start < count; start++) {
    const trie_node *node = NULL;
    for (int64_t length = 1, at = start; length <= state->longest && at < count; length++, at += step) {
      if (tv_pace_stops(pace, COST)) {
        return;
      }
      node = follow(state, node, tokens[at]);
      if (!node) {
        break;
      }
      if (node->place >= 0 && length >= state->shortest && (length > 1 || step == 1)) {
        sums[node->place] = node->weight + (state->counts ? sums[node->place] : 0);
      }
    }
  }
}

static void count_rows(void *context, int64_t begin, int64_t end, int worker) {
  const tv_call *call = context;
  const ngram_state *state = call->state;
  const int64_t count = last_size(call->inputs[0]);
  const int64_t width = last_size(call->outputs[0]);
  int64_t *tokens = tv_call_worker_scratch(call, worker);
  tv_pace pace = {.team = call->team};
  for (int64_t row = begin; row < end; row++) {
    float *sums = (float *)call->outputs[0]->data + row * width;
    tv_paced_zero(&pace, sums, (size_t)width * sizeof *sums);
    for (int64_t index = 0;
         index < count && !tv_vocabulary_stops(&pace, call->inputs[0], row * count + index); index++) {
      tokens[index] = tv_vocabulary_find(&state->tokens, call->inputs[0], row * count + index);
    }
    for (int64_t skips = 0; skips <= state->most_skips && skips < count && !tv_pace_stops(&pace, 0);
         skips++) {
      count_ngrams(state, tokens, count, skips + 1, sums, &pace);
    }
  }
}

static tv_status run_ngrams(const tv_call *call) {
  const int64_t width = last_size(call->outputs[0]);
  tv_parallel_range(call->team, tv_tensor_count(call->outputs[0]) / width,
                    width + COST * last_size(call->inputs[0]), count_rows, (void *)call);
  return TV_OK;
}

static const tv_kernel kernels[] = {
    {.op = "TfIdfVectorizer",
     .state_size = sizeof(ngram_state),
     .prepare = prepare_ngrams,
     .resize = resize_ngrams,
     .run = run_ngrams,
     .release = release_ngrams},
};

TV_DEFINE_KERNELS(ngrams, kernels);
