// The body of pages.h.
//
// Attention takes one tile at a time through its scores, their weights and the sum of its values, and fetches
// the next meanwhile. Each vector of the cache is widened once for up to four queries.
#pragma once

#include "cpu/micro/attention_mask_body.h"
#include "cpu/micro/pages.h"

#define PAGES_FLOAT16_MAX 65504.0F

enum {
  PAGES_QUERIES = 4,
  PAGES_KEY_VECTORS = 2,
  PAGES_VALUE_VECTORS = TV_VEC_REGISTERS / 8,
};

TV_INLINE int64_t pages_size(tv_dtype dtype) {
  return dtype == TV_FLOAT32 ? 4 : dtype == TV_INT8 ? 1 : 2;
}

TV_INLINE tv_vec pages_widen(tv_dtype dtype, const char *source) {
  return dtype == TV_INT8 ? tv_vec_load_int8((const int8_t *)source)
                          : attention_load(dtype, source, 0, TV_VEC_WIDTH);
}

TV_INLINE void pages_narrow(tv_dtype dtype, void *target, tv_vec x) {
  if (dtype == TV_FLOAT32) {
    tv_vec_store(target, x);
  } else if (dtype == TV_INT8) {
    tv_vec_store_bytes(target, x, 0);
  } else {
    narrow_store(dtype, false, target, x, TV_VEC_WIDTH);
  }
}

// Calls an inline function with the dtype as a constant, for its first argument.
#define PAGES_DISPATCH(dtype, function, ...)                     \
  ((dtype) == TV_FLOAT32    ? function(TV_FLOAT32, __VA_ARGS__)  \
   : (dtype) == TV_FLOAT16  ? function(TV_FLOAT16, __VA_ARGS__)  \
   : (dtype) == TV_BFLOAT16 ? function(TV_BFLOAT16, __VA_ARGS__) \
                            : function(TV_INT8, __VA_ARGS__))

// Bytes span a row's whole range. In float16 only a row that would overflow is scaled. A row that is not
// finite gets a scale that is not, and so makes NaN of all that reads it.
TV_INLINE float pages_scale(tv_dtype dtype, const float *row, int64_t depth) {
  if (dtype != TV_INT8 && dtype != TV_FLOAT16) {
    return 1;
  }
  const float largest = attention_largest_scale(row, 0, depth);
  return dtype == TV_INT8 ? fmaxf(largest / INT8_MAX, FLT_MIN) : fmaxf(largest / PAGES_FLOAT16_MAX, 1);
}

TV_INLINE void pages_store_as(tv_dtype dtype, const tv_page_span *span, tv_attention_rows keys,
                              tv_attention_rows values) {
  const tv_page_layer *layer = span->layer;
  const int64_t size = pages_size(dtype);
  const int64_t values_offset = tv_tile_values_offset(layer);
  const int64_t row_bytes = tv_tile_row_bytes(layer);
  for (int64_t key = span->keys.first; key < span->keys.end; key++) {
    char *tile = tv_page_span_tile(span, key);
    float *scales = (float *)tile + key % TV_PAGE_TOKENS;
    const float *row = tv_attention_row(keys, key - span->keys.first);
    scales[0] = pages_scale(dtype, row, layer->depth);
    tv_vec factor = tv_vec_broadcast(1 / scales[0]);
    char *target = tile + TV_TILE_HEADER_BYTES + key % TV_PAGE_TOKENS * size;
    for (int64_t step = 0; step < layer->depth; step += TV_VEC_WIDTH) {
      float elements[TV_VEC_WIDTH];
      pages_narrow(dtype, elements, tv_vec_mul(tv_vec_load_up_to(row + step, layer->depth - step), factor));
      for (int64_t lane = 0; lane < tv_min(layer->depth - step, TV_VEC_WIDTH); lane++) {
        memcpy(target + (step + lane) * TV_PAGE_TOKENS * size, (char *)elements + lane * size, (size_t)size);
      }
    }
    row = tv_attention_row(values, key - span->keys.first);
    scales[TV_PAGE_TOKENS] = pages_scale(dtype, row, layer->value_depth);
    factor = tv_vec_broadcast(1 / scales[TV_PAGE_TOKENS]);
    target = tile + values_offset + key % TV_PAGE_TOKENS * row_bytes;
    for (int64_t step = 0; step < layer->value_depth; step += TV_VEC_WIDTH) {
      pages_narrow(dtype, target + step * size,
                   tv_vec_mul(tv_vec_load_up_to(row + step, layer->value_depth - step), factor));
    }
  }
}

static void pages_store(const tv_page_span *span, tv_attention_rows keys, tv_attention_rows values) {
  PAGES_DISPATCH(span->layer->dtype, pages_store_as, span, keys, values);
}

TV_INLINE void pages_load_as(tv_dtype dtype, const tv_page_span *span, tv_attention_rows keys,
                             tv_attention_rows values) {
  const tv_page_layer *layer = span->layer;
  const int64_t size = pages_size(dtype);
  const int64_t values_offset = tv_tile_values_offset(layer);
  const int64_t row_bytes = tv_tile_row_bytes(layer);
  for (int64_t key = span->keys.first; key < span->keys.end; key += TV_VEC_WIDTH) {
    const char *tile = tv_page_span_tile(span, key);
    const int64_t token = key % TV_PAGE_TOKENS;
    const float *scales = (const float *)tile + token;
    const int64_t count = tv_min(span->keys.end - key, TV_VEC_WIDTH);
    for (int64_t step = 0; step < layer->depth; step += TV_VEC_WIDTH) {
      tv_vec square[TV_VEC_WIDTH];
      TV_UNROLL
      for (int i = 0; i < TV_VEC_WIDTH; i++) {
        const int64_t element = tv_min(step + i, layer->depth - 1) * TV_PAGE_TOKENS + token;
        square[i] =
            tv_vec_mul(pages_widen(dtype, tile + TV_TILE_HEADER_BYTES + element * size), tv_vec_load(scales));
      }
      tv_vec_transpose(square);
      for (int64_t i = 0; i < count; i++) {
        float *row = (float *)tv_attention_row(keys, key - span->keys.first + i);
        tv_vec_store_up_to(row + step, square[i], layer->depth - step);
      }
    }
    for (int64_t i = 0; i < count; i++) {
      float *row = (float *)tv_attention_row(values, key - span->keys.first + i);
      const char *source = tile + values_offset + (token + i) * row_bytes;
      const tv_vec scale = tv_vec_broadcast(scales[TV_PAGE_TOKENS + i]);
      for (int64_t step = 0; step < layer->value_depth; step += TV_VEC_WIDTH) {
        tv_vec_store_up_to(row + step, tv_vec_mul(pages_widen(dtype, source + step * size), scale),
                           layer->value_depth - step);
      }
    }
  }
}

static void pages_load(const tv_page_span *span, tv_attention_rows keys, tv_attention_rows values) {
  PAGES_DISPATCH(span->layer->dtype, pages_load_as, span, keys, values);
}

typedef float pages_row[TV_PAGE_TOKENS];

// One tile, and the queries that read it together.
typedef struct pages_turn {
  const tv_attention_head *heads;
  tv_attention_partial *const *partials;
  pages_row *weights;  // which are first the scores
  const char *keys;
  const char *values;
  int64_t row_bytes;
  tv_attention_keys tokens;  // those of the tile that count
  uintptr_t ahead;           // from any byte of this tile to the one to fetch
} pages_turn;

TV_INLINE void pages_fetch(const char *source, int64_t bytes, uintptr_t ahead) {
  TV_UNROLL
  for (int64_t line = 0; line < bytes; line += TV_ALIGNMENT) {
    tv_prefetch((uintptr_t)source + ahead + line);
  }
}

TV_INLINE void pages_score_as(tv_dtype dtype, int queries, const pages_turn *turn) {
  const int64_t vector_bytes = TV_VEC_WIDTH * pages_size(dtype);
  const int64_t depth = turn->heads->depth;
  const float *rows[PAGES_QUERIES];
  TV_UNROLL
  for (int q = 0; q < queries; q++) {
    rows[q] = turn->heads[q].queries.data;
  }
  for (int64_t token = 0; token < turn->tokens.end; token += (int64_t)PAGES_KEY_VECTORS * TV_VEC_WIDTH) {
    tv_vec sums[PAGES_QUERIES][PAGES_KEY_VECTORS] = {0};
    const char *source = turn->keys + token * pages_size(dtype);
    for (int64_t step = 0; step < depth; step++, source += TV_PAGE_TOKENS * pages_size(dtype)) {
      pages_fetch(source, PAGES_KEY_VECTORS * vector_bytes, turn->ahead);
      TV_UNROLL
      for (int v = 0; v < PAGES_KEY_VECTORS; v++) {
        const tv_vec keys = pages_widen(dtype, source + v * vector_bytes);
        TV_UNROLL
        for (int q = 0; q < queries; q++) {
          sums[q][v] = tv_vec_fma(tv_vec_broadcast(rows[q][step]), keys, sums[q][v]);
        }
      }
    }
    TV_UNROLL
    for (int index = 0; index < queries * PAGES_KEY_VECTORS; index++) {
      const int q = index / PAGES_KEY_VECTORS;
      const int v = index % PAGES_KEY_VECTORS;
      tv_vec_store(turn->weights[q] + token + v * TV_VEC_WIDTH, sums[q][v]);
    }
  }
}

TV_INLINE void pages_sum_vectors(tv_dtype dtype, int queries, int vectors, const pages_turn *turn,
                                 int64_t step) {
  const int64_t vector_bytes = TV_VEC_WIDTH * pages_size(dtype);
  tv_vec sums[PAGES_QUERIES][PAGES_VALUE_VECTORS] = {0};
  const char *source = turn->values + turn->tokens.first * turn->row_bytes + step * pages_size(dtype);
  for (int64_t token = turn->tokens.first; token < turn->tokens.end; token++, source += turn->row_bytes) {
    pages_fetch(source, vectors * vector_bytes, turn->ahead);
    TV_UNROLL
    for (int v = 0; v < vectors; v++) {
      const tv_vec values = pages_widen(dtype, source + v * vector_bytes);
      TV_UNROLL
      for (int q = 0; q < queries; q++) {
        sums[q][v] = tv_vec_fma(tv_vec_broadcast(turn->weights[q][token]), values, sums[q][v]);
      }
    }
  }
  TV_UNROLL
  for (int index = 0; index < queries * vectors; index++) {
    float *total = turn->partials[index / vectors]->sums + step + index % vectors * TV_VEC_WIDTH;
    tv_vec_store(total, tv_vec_add(tv_vec_load(total), sums[index / vectors][index % vectors]));
  }
}

TV_INLINE void pages_sum_as(tv_dtype dtype, int queries, const pages_turn *turn) {
  const int64_t wide = (int64_t)PAGES_VALUE_VECTORS * TV_VEC_WIDTH;
  int64_t step = 0;
  for (; step + wide <= turn->heads->value_depth; step += wide) {
    pages_sum_vectors(dtype, queries, PAGES_VALUE_VECTORS, turn, step);
  }
  for (; step < turn->heads->value_depth; step += TV_VEC_WIDTH) {
    pages_sum_vectors(dtype, queries, 1, turn, step);
  }
}

// Makes a query's sums so far relative to a higher score.
TV_NOINLINE void pages_raise(tv_attention_partial *partial, int64_t depth, float highest, tv_vec *total) {
  const tv_vec factor = tv_vec_exp_flushed(tv_vec_broadcast(partial->highest - highest));
  for (int64_t step = 0; step < depth; step += TV_VEC_WIDTH) {
    tv_vec_store(partial->sums + step, tv_vec_mul(tv_vec_load(partial->sums + step), factor));
  }
  *total = tv_vec_mul(*total, factor);
  partial->highest = highest;
}

// Turns one query's scores into weights, which take the values' scales with them. `key` is the tile's first.
static void pages_weigh(const tv_attention_head *head, const float *scales, int64_t key, int64_t count,
                        float *weights, tv_attention_partial *partial, tv_vec *total) {
  const bool is_plain = head->softcap == 0 && head->mask_count == 0 && count == TV_PAGE_TOKENS &&
                        key >= head->band_first && key + count <= head->band_end;
  tv_vec highest = tv_vec_broadcast(-FLT_MAX);
  for (int64_t i = 0; i < count; i += TV_VEC_WIDTH) {
    tv_vec x = tv_vec_mul(tv_vec_mul(tv_vec_load(weights + i), tv_vec_load(scales + i)),
                          tv_vec_broadcast(head->scale));
    if (!is_plain) {
      x = head->softcap != 0 ? attention_cap(x, head->softcap) : x;
      x = attention_apply_masks(head, 0, key + i, count - i, x);
      x = attention_apply_band(head, head->band_first - key - i, head->band_end - key - i, x);
      x = attention_hide_from(x, count - i);
    }
    tv_vec_store(weights + i, x);
    highest = tv_vec_max(x, highest);
  }
  if (tv_vec_any(tv_vec_less(tv_vec_broadcast(partial->highest), highest))) {
    pages_raise(partial, head->value_depth, tv_vec_max_lane(highest), total);
  }
  for (int64_t i = 0; i < count; i += TV_VEC_WIDTH) {
    const tv_vec x =
        tv_vec_exp_flushed(tv_vec_sub(tv_vec_load(weights + i), tv_vec_broadcast(partial->highest)));
    *total = tv_vec_add(*total, x);
    tv_vec_store(weights + i, tv_vec_mul(x, tv_vec_load(scales + TV_PAGE_TOKENS + i)));
  }
}

TV_INLINE void pages_take_turn(tv_dtype dtype, int queries, const pages_turn *turn, int64_t key,
                               tv_vec *totals) {
  pages_score_as(dtype, queries, turn);
  for (int q = 0; q < queries; q++) {
    pages_weigh(&turn->heads[q], (const float *)(turn->keys - TV_TILE_HEADER_BYTES), key, turn->tokens.end,
                turn->weights[q], turn->partials[q], &totals[q]);
  }
  pages_sum_as(dtype, queries, turn);
}

TV_NOINLINE void pages_take_any_turn(tv_dtype dtype, int queries, const pages_turn *turn, int64_t key,
                                     tv_vec *totals) {
  if (queries == 1) {
    PAGES_DISPATCH(dtype, pages_take_turn, 1, turn, key, totals);
  } else if (queries == 2) {
    PAGES_DISPATCH(dtype, pages_take_turn, 2, turn, key, totals);
  } else if (queries == 3) {
    PAGES_DISPATCH(dtype, pages_take_turn, 3, turn, key, totals);
  } else {
    PAGES_DISPATCH(dtype, pages_take_turn, PAGES_QUERIES, turn, key, totals);
  }
}

static void pages_attend(const tv_page_span *span, const tv_attention_head *heads, int count,
                         const char *next, tv_attention_partial *const *partials) {
  tv_vec totals[TV_ATTENTION_MAX_ROWS];
  for (int q = 0; q < count; q++) {
    totals[q] = tv_vec_zero();
    partials[q]->highest = -FLT_MAX;
    partials[q]->ceiling = -INFINITY;
    memset(partials[q]->sums, 0, (size_t)tv_round_up(heads->value_depth, TV_VEC_WIDTH) * sizeof(float));
  }
  _Alignas(TV_ALIGNMENT) pages_row weights[PAGES_QUERIES];
  const int64_t values_offset = tv_tile_values_offset(span->layer);
  pages_turn turn = {.weights = weights, .row_bytes = tv_tile_row_bytes(span->layer)};
  const int together = count > PAGES_QUERIES ? (count + 1) / 2 : count;
  const tv_attention_keys keys = span->keys;
  for (int64_t key = keys.first - keys.first % TV_PAGE_TOKENS; key < keys.end; key += TV_PAGE_TOKENS) {
    const char *tile = tv_page_span_tile(span, key);
    const char *upcoming =
        key + TV_PAGE_TOKENS < keys.end ? tv_page_span_tile(span, key + TV_PAGE_TOKENS) : next;
    turn.keys = tile + TV_TILE_HEADER_BYTES;
    turn.values = tile + values_offset;
    turn.tokens = (tv_attention_keys){tv_max(keys.first - key, 0), tv_min(keys.end - key, TV_PAGE_TOKENS)};
    turn.ahead = (uintptr_t)upcoming - (uintptr_t)tile;
    pages_fetch(tile, TV_TILE_HEADER_BYTES, turn.ahead);
    for (int q = 0; q < count; q += together) {
      turn.heads = heads + q;
      turn.partials = partials + q;
      pages_take_any_turn(span->layer->dtype, (int)tv_min(count - q, together), &turn, key, totals + q);
    }
  }
  for (int q = 0; q < count; q++) {
    partials[q]->total = tv_vec_sum(totals[q]);
  }
}

static const tv_micro_pages pages_table = {.store = pages_store, .load = pages_load, .attend = pages_attend};
