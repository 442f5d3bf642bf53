// Attention for single queries, as in decoding, where reading the cache takes longer than the arithmetic.
//
// The lanes run along the depth. The keys stream by once, a few at a time, and every query that shares them
// takes its turn while they are in the first-level cache. Then the values do the same.
#pragma once

#include "cpu/micro/attention_mask_body.h"
#include "cpu/micro/sum.h"

enum {
  ATTENTION_TURN_KEYS = 16,
  ATTENTION_AHEAD_KEYS = 32,  // enough lines in flight to cover the latency of memory
  ATTENTION_ROW_VECTORS = 4,  // of one query's result, summed at once
};

// The products of the query with `count` keys, or a vector's worth, one in each lane.
TV_INLINE tv_vec attention_score_keys(const tv_attention_head *head, tv_dtype dtype, int64_t first,
                                      int64_t count) {
  const int64_t stride = head->keys.stride;
  tv_vec square[TV_VEC_WIDTH] = {0};
  for (int64_t step = 0; step < head->depth; step += TV_VEC_WIDTH) {
    const int64_t lanes = head->depth - step;
    const tv_vec query = attention_load(TV_FLOAT32, head->queries.data, step, lanes);
    const char *keys = (const char *)tv_attention_row(head->keys, first) + attention_bytes(dtype, step);
    if (TV_LIKELY(count >= TV_VEC_WIDTH && lanes >= TV_VEC_WIDTH)) {
      int64_t offset = 0;
      TV_UNROLL
      for (int i = 0; i < TV_VEC_WIDTH; i++) {
        square[i] = tv_vec_fma(query, attention_load(dtype, keys + offset, 0, TV_VEC_WIDTH), square[i]);
        offset += stride;
        TV_OPAQUE(offset);
      }
      continue;
    }
    TV_UNROLL
    for (int i = 0; i < TV_VEC_WIDTH; i++) {
      square[i] = i < count ? tv_vec_fma(query, attention_load(dtype, keys + i * stride, 0, lanes), square[i])
                            : square[i];
    }
  }
  return tv_vec_sum_each(square);
}

TV_NOINLINE tv_vec attention_score_narrow_keys(const tv_attention_head *head, int64_t first, int64_t count) {
  return head->keys.dtype == TV_FLOAT16 ? attention_score_keys(head, TV_FLOAT16, first, count)
                                        : attention_score_keys(head, TV_BFLOAT16, first, count);
}

// Writes whole vectors, from the score of key `first` on.
TV_NOINLINE void attention_score_turn(const tv_attention_head *head, int64_t first, int64_t end,
                                      float *scores) {
  for (int64_t key = first; key < end; key += TV_VEC_WIDTH) {
    tv_vec x = TV_LIKELY(head->keys.dtype == TV_FLOAT32)
                   ? attention_score_keys(head, TV_FLOAT32, key, end - key)
                   : attention_score_narrow_keys(head, key, end - key);
    x = tv_vec_mul(x, tv_vec_broadcast(head->scale));
    x = head->softcap != 0 ? attention_cap(x, head->softcap) : x;
    x = attention_apply_masks(head, 0, key, end - key, x);
    if (first < head->band_first || end > head->band_end) {
      x = attention_apply_band(head, head->band_first - key, head->band_end - key, x);
    }
    tv_vec_store(scores + key - first, x);
  }
}

static void attention_weigh_row(float *scores, int64_t count, tv_attention_partial *partial) {
  tv_vec_store(scores + count, tv_vec_broadcast(-INFINITY));
  tv_vec highest = tv_vec_broadcast(-FLT_MAX);
  for (int64_t i = 0; i < count; i += TV_VEC_WIDTH) {
    highest = tv_vec_max(tv_vec_load(scores + i), highest);
  }
  partial->highest = tv_vec_max_lane(highest);
  tv_vec total = tv_vec_zero();
  tv_vec block = tv_vec_zero();
  for (int64_t i = 0; i < count; block = tv_vec_carry(&total, block)) {
    for (const int64_t end = tv_min(i + TV_SUM_BLOCK, count); i < end; i += TV_VEC_WIDTH) {
      const tv_vec weights =
          tv_vec_exp_flushed(tv_vec_sub(tv_vec_load(scores + i), tv_vec_broadcast(partial->highest)));
      tv_vec_store(scores + i, weights);
      block = tv_vec_add(block, weights);
    }
  }
  partial->total = tv_vec_sum(total);
}

// Adds `vectors` vectors of each value, from element `step` on, to the sums. They are whole, or there is one
// of `lanes` lanes.
TV_INLINE void attention_add_values(tv_attention_rows values, int64_t step, const float *weights,
                                    int64_t count, float *sums, int vectors, int64_t lanes) {
  tv_vec x[ATTENTION_ROW_VECTORS];
  TV_UNROLL
  for (int64_t v = 0; v < vectors; v++) {
    x[v] = tv_vec_load(sums + v * TV_VEC_WIDTH);
  }
  const char *value = (const char *)values.data + attention_bytes(values.dtype, step);
  for (int64_t key = 0; key < count; key++, value += values.stride) {
    TV_OPAQUE(value);
    TV_UNROLL
    for (int64_t v = 0; v < vectors; v++) {
      x[v] = tv_vec_fma(tv_vec_broadcast(weights[key]),
                        attention_load(values.dtype, value, v * TV_VEC_WIDTH, lanes), x[v]);
    }
  }
  TV_UNROLL
  for (int64_t v = 0; v < vectors; v++) {
    tv_vec_store(sums + v * TV_VEC_WIDTH, x[v]);
  }
}

TV_INLINE void attention_sum_turn_as(const tv_attention_head *head, tv_dtype dtype, int64_t first,
                                     int64_t end, const float *weights, float *sums) {
  const int64_t wide = (int64_t)ATTENTION_ROW_VECTORS * TV_VEC_WIDTH;
  const tv_attention_rows values = {tv_attention_row(head->values, first), head->values.stride, dtype};
  int64_t step = 0;
  for (; step + wide <= head->value_depth; step += wide) {
    attention_add_values(values, step, weights, end - first, sums + step, ATTENTION_ROW_VECTORS,
                         TV_VEC_WIDTH);
  }
  for (; step < head->value_depth; step += TV_VEC_WIDTH) {
    attention_add_values(values, step, weights, end - first, sums + step, 1, head->value_depth - step);
  }
}

TV_NOINLINE void attention_sum_narrow_turn(const tv_attention_head *head, int64_t first, int64_t end,
                                           const float *weights, float *sums) {
  if (head->values.dtype == TV_FLOAT16) {
    attention_sum_turn_as(head, TV_FLOAT16, first, end, weights, sums);
  } else {
    attention_sum_turn_as(head, TV_BFLOAT16, first, end, weights, sums);
  }
}

TV_INLINE void attention_sum_turn(const tv_attention_head *head, int64_t first, int64_t end,
                                  const float *weights, float *sums) {
  if (TV_LIKELY(head->values.dtype == TV_FLOAT32)) {
    attention_sum_turn_as(head, TV_FLOAT32, first, end, weights, sums);
  } else {
    attention_sum_narrow_turn(head, first, end, weights, sums);
  }
}

// Moves a block's sums to the totals that follow them; or, after the last block, the totals back.
static void attention_carry_sums(float *sums, int64_t count, bool first, bool last) {
  for (float *block = sums; block < sums + count; block += TV_VEC_WIDTH) {
    tv_vec total = first ? tv_vec_zero() : tv_vec_load(block + count);
    const tv_vec lost = tv_vec_carry(&total, tv_vec_load(block));
    tv_vec_store(block + count, total);
    tv_vec_store(block, last ? total : lost);
  }
}

// Fetches one turn of the stream that is the range's keys, then its values, and then the next call's keys.
static void attention_fetch_turn(const tv_attention_head *head, attention_range all, int64_t position) {
  const int64_t length = tv_round_up(all.end - all.first, ATTENTION_TURN_KEYS);
  if (position >= length && position < 2 * length) {
    attention_prefetch_rows(head->values.data, head->values, all.first + position - length,
                            ATTENTION_TURN_KEYS, head->value_depth);
  } else if (position < length) {
    attention_prefetch_rows(head->keys.data, head->keys, all.first + position, ATTENTION_TURN_KEYS,
                            head->depth);
  } else {
    attention_prefetch_rows(head->next_keys, head->keys, position - 2 * length, ATTENTION_TURN_KEYS,
                            head->depth);
  }
}

static void attention_attend_rows(const tv_attention_head *heads, int count, bool skips, float *scratch,
                                  tv_attention_partial *const *partials) {
  attention_range ranges[TV_ATTENTION_MAX_ROWS];
  attention_range all = {INT64_MAX, 0, 0};
  tv_attention_keys unchecked = {heads->first_key, heads->key_count};
  for (int row = 0; row < count; row++) {
    ranges[row] = skips ? attention_trim(&heads[row], attention_visible(&heads[row]), &unchecked)
                        : attention_all_keys(&heads[row]);
    all = (attention_range){tv_min(all.first, ranges[row].first), tv_max(all.end, ranges[row].end), 0};
    partials[row]->ceiling = ranges[row].ceiling;
    memset(partials[row]->sums, 0, (size_t)tv_round_up(heads->value_depth, TV_VEC_WIDTH) * sizeof(float));
  }
  const int64_t stride = all.end - all.first + TV_VEC_WIDTH;
  int64_t ahead = ATTENTION_AHEAD_KEYS;
  for (int64_t key = all.first; key < all.end; key += ATTENTION_TURN_KEYS, ahead += ATTENTION_TURN_KEYS) {
    attention_fetch_turn(heads, all, ahead);
    for (int row = 0; row < count; row++) {
      const int64_t first = tv_max(key, ranges[row].first);
      attention_score_turn(&heads[row], first, tv_min(key + ATTENTION_TURN_KEYS, ranges[row].end),
                           scratch + row * stride + first - ranges[row].first);
    }
  }
  for (int row = 0; row < count; row++) {
    attention_weigh_row(scratch + row * stride, ranges[row].end - ranges[row].first, partials[row]);
  }
  for (int64_t key = all.first; key < all.end; key += ATTENTION_TURN_KEYS, ahead += ATTENTION_TURN_KEYS) {
    attention_fetch_turn(heads, all, ahead);
    for (int row = 0; row < count; row++) {
      const int64_t first = tv_max(key, ranges[row].first);
      attention_sum_turn(&heads[row], first, tv_min(key + ATTENTION_TURN_KEYS, ranges[row].end),
                         scratch + row * stride + first - ranges[row].first, partials[row]->sums);
    }
    const int64_t done = key + ATTENTION_TURN_KEYS - all.first;
    const bool last = all.first + done >= all.end;
    for (int row = 0; (last ? done > TV_SUM_BLOCK : done % TV_SUM_BLOCK == 0) && row < count; row++) {
      attention_carry_sums(partials[row]->sums, tv_round_up(heads->value_depth, TV_VEC_WIDTH),
                           done == TV_SUM_BLOCK, last);
    }
  }
}

static bool attention_merge_row(const tv_attention_head *head, tv_attention_partial *const *partials,
                                int count) {
  float highest = attention_first_highest(head);
  attention_range skipped = {0, 0, -INFINITY};
  for (int part = 0; part < count; part++) {
    highest = partials[part]->highest > highest ? partials[part]->highest : highest;
    skipped.ceiling = partials[part]->ceiling > skipped.ceiling ? partials[part]->ceiling : skipped.ceiling;
  }
  tv_vec factors[TV_ATTENTION_MAX_PARTS];
  tv_vec total = tv_vec_exp_flushed(tv_vec_broadcast(head->sink - highest));
  for (int part = 0; part < count; part++) {
    factors[part] = tv_vec_exp_flushed(tv_vec_broadcast(partials[part]->highest - highest));
    total = tv_vec_fma(factors[part], tv_vec_broadcast(partials[part]->total), total);
  }
  const tv_vec inverse = tv_vec_div(tv_vec_broadcast(1.0F), total);
  for (int64_t step = 0; step < head->value_depth; step += TV_VEC_WIDTH) {
    tv_vec sum = tv_vec_zero();
    for (int part = 0; part < count; part++) {
      sum = tv_vec_fma(factors[part], tv_vec_load(partials[part]->sums + step), sum);
    }
    tv_vec_store_up_to(head->output + step, attention_normalize(head->guard, sum, inverse),
                       head->value_depth - step);
  }
  attention_guard_output(head, tv_vec_sum(total), head->output);
  return attention_skipped_safely(skipped, highest);
}
