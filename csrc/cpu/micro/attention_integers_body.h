// The body of attention_integers.h, for the vectors that have been included. It defines INTEGERS_TABLE, with
// INTEGERS_NAME and INTEGERS_FEATURES. INTEGERS_HAS_VNNI says whether those have dot products.
#pragma once

#include "cpu/micro/attention_rounding_body.h"
#include "cpu/micro/attention_softmax_body.h"

enum {
  INTEGERS_TILE_ROWS = TV_VEC_REGISTERS / 4,
  INTEGERS_TILE_VECTORS = 3,
  // A separate product takes a 17th register, so the panel's last vector stays in memory.
  INTEGERS_RELOADS = TV_VEC_REGISTERS == 16 && !INTEGERS_HAS_VNNI,
  INTEGERS_STEP_BYTES = 7 * TV_VEC_WIDTH,  // are fetched in each step of a tile
};

// A block whose weights are all below this counts for nothing.
#define INTEGERS_LIGHTEST 0x1p-110F

// Queries and keys get bytes if the standard deviation of a score's error is certain to stay below this. The
// bound takes every element for as large as the head's largest, and so is about seven times the usual error.
#define INTEGERS_MOST_ERROR 0.25F

// As much as memory can deliver during a tile of so many steps.
TV_INLINE void integers_fetch(tv_attention_fetches *fetches, int64_t steps) {
  for (int64_t left = steps * INTEGERS_STEP_BYTES; left > 0 && fetches->count > 0;) {
    struct tv_attention_run run = fetches->runs[fetches->count - 1];
    for (; left > 0 && run.rows > 0; left -= run.bytes, run.rows--, run.address += (uintptr_t)run.stride) {
      for (int64_t byte = 0; byte < run.bytes; byte += ATTENTION_LINE_FLOATS * sizeof(float)) {
        if (run.is_written) {
          tv_prefetch_to_write(run.address + (uintptr_t)byte);
        } else {
          tv_prefetch(run.address + (uintptr_t)byte);
        }
      }
    }
    fetches->runs[fetches->count - 1] = run;
    fetches->count -= run.rows == 0;
  }
}

typedef tv_words integers_tile[INTEGERS_TILE_ROWS][INTEGERS_TILE_VECTORS];

// Rows of words, each so far from the next and with its steps so far apart, times a panel. Of two operands in
// bytes, the panel is the unsigned one unless `offsets` says so. Then its sums start from its row after the
// last.
TV_INLINE void integers_multiply(integers_tile sums, const uint32_t *a, int64_t row_stride,
                                 int64_t step_stride, const uint32_t *panel, int64_t steps, int vectors,
                                 int fields, bool offsets) {
  const uint32_t *const end = panel + steps * vectors * TV_VEC_WIDTH;
  TV_UNROLL
  for (int i = 0; i < INTEGERS_TILE_ROWS * vectors; i++) {
    sums[i / vectors][i % vectors] =
        offsets ? tv_words_load(end + (int64_t)(i % vectors) * TV_VEC_WIDTH) : (tv_words){0};
  }
  while (panel != end) {
    tv_words columns[INTEGERS_TILE_VECTORS];
    TV_UNROLL
    for (int v = 0; v < vectors; v++, panel += TV_VEC_WIDTH) {
      columns[v] = tv_words_load(panel);
    }
    TV_UNROLL
    for (int row = 0; row < INTEGERS_TILE_ROWS; row++) {
      const tv_words word = (tv_words){0} + a[row * row_stride];
      if (INTEGERS_RELOADS && vectors == INTEGERS_TILE_VECTORS) {
        TV_OPAQUE(panel);
        columns[vectors - 1] = tv_words_load(panel - TV_VEC_WIDTH);
      }
      TV_UNROLL
      for (int v = 0; v < vectors; v++) {
        sums[row][v] =
            integers_add(sums[row][v], offsets ? word : columns[v], offsets ? columns[v] : word, fields);
      }
    }
    a += step_stride;
  }
}

TV_INLINE void integers_score_panel(const tv_attention_block *block, tv_attention_codes queries, int vectors,
                                    int fields) {
  const tv_attention_head *head = block->head;
  const tv_attention_codes keys = head->key_codes;
  const int64_t stride = integers_key_stride(head->depth, fields);
  const int64_t steps = tv_divide_up(head->depth, fields);
  const int64_t first = block->first - head->first_key;
  const int64_t end = first + block->count;
  float *scores = block->scores;
  for (int64_t key = first; key < end; key += INTEGERS_TILE_ROWS) {
    integers_fetch(head->fetches, steps);
    integers_tile sums;
    integers_multiply(sums, keys.words + key * stride, stride, 1, queries.words, steps, vectors, fields,
                      fields == 4);
    TV_UNROLL
    for (int row = 0; row < INTEGERS_TILE_ROWS; row++) {
      const tv_vec scale = tv_vec_broadcast(keys.scales[key + row]);
      TV_UNROLL
      for (int64_t v = 0; v < vectors; v++, scores += TV_VEC_WIDTH) {
        // The scales come first, since a huge key's score may be finite.
        const tv_vec both = tv_vec_mul(scale, tv_vec_load(queries.scales + v * TV_VEC_WIDTH));
        tv_vec_store(scores, tv_vec_mul(integers_to_floats(sums[row][v]), both));
      }
    }
  }
}

TV_INLINE void integers_score(const tv_attention_block *block, tv_attention_codes queries, int fields) {
  TV_UNROLL
  for (int vectors = 1; vectors <= INTEGERS_TILE_VECTORS; vectors++) {
    if (block->lanes == (int64_t)vectors * TV_VEC_WIDTH) {
      integers_score_panel(block, queries, vectors, fields);
    }
  }
}

static void integers_score_pairs(const tv_attention_block *block, tv_attention_codes queries) {
  integers_score(block, queries, 2);
}

static void integers_score_bytes(const tv_attention_block *block, tv_attention_codes queries) {
  integers_score(block, queries, 4);
}

// Turns the scores of a vector of queries into weights times the scales of their values. Returns the largest.
TV_INLINE tv_vec integers_weigh(const tv_attention_block *block, int64_t lanes, int64_t lane) {
  const float *value_scales = block->head->value_codes.scales + (block->first - block->head->first_key);
  const tv_vec highest = attention_find_highest(block, lanes, lane);
  const float *const end = block->scores + block->count * lanes;
  tv_vec total = tv_vec_zero();
  tv_vec heaviest = tv_vec_broadcast(INTEGERS_LIGHTEST);
  for (float *scores = block->scores + lane; scores < end; scores += ATTENTION_INTERLEAVED * lanes) {
    tv_vec x[ATTENTION_INTERLEAVED];
    tv_vec scaled[ATTENTION_INTERLEAVED];
    TV_UNROLL
    for (int64_t i = 0; i < ATTENTION_INTERLEAVED; i++) {
      x[i] = tv_vec_sub(tv_vec_load(scores + i * lanes), highest);
    }
    attention_exponentials(x, true);
    TV_UNROLL
    for (int64_t i = 0; i < ATTENTION_INTERLEAVED; i++) {
      scaled[i] = tv_vec_mul(x[i], tv_vec_broadcast(*value_scales++));
      tv_vec_store(scores + i * lanes, scaled[i]);
    }
    TV_UNROLL
    for (int i = ATTENTION_INTERLEAVED - 1; i > 0; i--) {
      x[i & (i - 1)] = tv_vec_add(x[i & (i - 1)], x[i]);
      scaled[i & (i - 1)] = tv_vec_max(scaled[i & (i - 1)], scaled[i]);
    }
    total = tv_vec_add(total, x[0]);
    heaviest = tv_vec_max(heaviest, scaled[0]);
  }
  attention_count_block(block->softmax, lane, highest, total);
  return heaviest;
}

// Rewrites the scores as a panel of rounded weights, in so many steps, and gives each lane's scale.
TV_INLINE void integers_round_weights(const tv_attention_block *block, int64_t steps, int vectors,
                                      float *scales) {
  const int64_t lanes = (int64_t)vectors * TV_VEC_WIDTH;
  float factors[INTEGERS_TILE_VECTORS * TV_VEC_WIDTH];
  for (int64_t lane = 0; lane < lanes; lane += TV_VEC_WIDTH) {
    const tv_vec heaviest = integers_weigh(block, lanes, lane);
    tv_vec_store(factors + lane, tv_vec_div(tv_vec_broadcast(INTEGERS_WEIGHT_LIMIT), heaviest));
    tv_vec_store(scales + lane, tv_vec_mul(heaviest, tv_vec_broadcast(1.0F / INTEGERS_WEIGHT_LIMIT)));
  }
  float *const weights = block->scores;
  for (int64_t step = 0; step < steps; step++) {
    TV_UNROLL
    for (int64_t lane = 0; lane < lanes; lane += TV_VEC_WIDTH) {
      tv_vec x[INTEGERS_KEYS_IN_WORD];
      tv_vec same[INTEGERS_KEYS_IN_WORD];
      TV_UNROLL
      for (int i = 0; i < INTEGERS_KEYS_IN_WORD; i++) {
        x[i] = tv_vec_load(weights + (step * INTEGERS_KEYS_IN_WORD + i) * lanes + lane);
        same[i] = tv_vec_load(factors + lane);
      }
      tv_words_store(weights + step * lanes + lane, integers_round(x, same, INTEGERS_KEYS_IN_WORD, false));
    }
  }
}

TV_INLINE void integers_sum_panel(const tv_attention_block *block, int vectors) {
  const tv_attention_head *head = block->head;
  const int64_t stride = tv_round_up(head->value_depth, TV_VEC_WIDTH);
  const int64_t depth = head->value_depth;
  const int64_t steps = tv_divide_up(block->count, INTEGERS_KEYS_IN_WORD);
  const uint32_t *values =
      head->value_codes.words + (block->first - head->first_key) / INTEGERS_KEYS_IN_WORD * stride;
  const uint32_t *weights = (const uint32_t *)block->scores;
  const float *rescale = block->starts ? NULL : block->softmax->rescale;
  float *sums = block->sums;
  float scales[INTEGERS_TILE_VECTORS * TV_VEC_WIDTH];
  integers_round_weights(block, steps, vectors, scales);
  for (int64_t first = 0; first < depth; first += INTEGERS_TILE_ROWS) {
    integers_fetch(head->fetches, steps);
    integers_tile tile;
    integers_multiply(tile, values + first, 1, stride, weights, steps, vectors, INTEGERS_KEYS_IN_WORD, false);
    TV_UNROLL
    for (int i = 0; i < INTEGERS_TILE_ROWS * vectors; i++, sums += TV_VEC_WIDTH) {
      const int lane = i % vectors * TV_VEC_WIDTH;
      const tv_vec sum =
          tv_vec_mul(integers_to_floats(tile[i / vectors][i % vectors]), tv_vec_load(scales + lane));
      tv_vec_store(sums,
                   rescale != NULL ? tv_vec_fma(tv_vec_load(sums), tv_vec_load(rescale + lane), sum) : sum);
    }
  }
}

static void integers_sum(const tv_attention_block *block) {
  TV_UNROLL
  for (int vectors = 1; vectors <= INTEGERS_TILE_VECTORS; vectors++) {
    if (block->lanes == (int64_t)vectors * TV_VEC_WIDTH) {
      integers_sum_panel(block, vectors);
    }
  }
}

// Rounds the keys to bytes, and returns whether those will do.
static bool integers_try_bytes(const tv_attention_head *head, tv_attention_keys tokens) {
  if (!integers_round_keys(head, 4)) {
    return false;
  }
  const tv_attention_rows queries = {head->queries.data, head->queries.stride, TV_FLOAT32};
  const float query =
      attention_magnitude(queries, tokens.first, tokens.end, head->depth) * fabsf(head->scale);
  const float key_step = attention_largest_scale(head->key_codes.scales, tokens.first - head->first_key,
                                                 tokens.end - head->first_key);
  // Each of the two roundings adds a variance of (query * key_step)^2 / 12 in each step of the depth.
  return query * key_step * sqrtf((float)head->depth / 6) < INTEGERS_MOST_ERROR;
}

static const tv_attention_products *integers_round_head(const tv_attention_head *head,
                                                        tv_attention_keys tokens) {
  static const tv_attention_products pairs = {integers_round_queries_to_pairs, integers_score_pairs,
                                              integers_sum};
  static const tv_attention_products bytes = {integers_round_queries_to_bytes, integers_score_bytes,
                                              integers_sum};
  if (!integers_round_values(head)) {
    return NULL;
  }
  if (INTEGERS_HAS_VNNI && tokens.first < tokens.end && integers_try_bytes(head, tokens)) {
    return &bytes;
  }
  return integers_round_keys(head, 2) ? &pairs : NULL;
}

const tv_attention_integers INTEGERS_TABLE = {
    .name = INTEGERS_NAME,
    .features = INTEGERS_FEATURES,
    .keys_in_word = INTEGERS_KEYS_IN_WORD,
    .round_head = integers_round_head,
};
