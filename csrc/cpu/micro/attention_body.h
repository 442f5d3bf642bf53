// The body of attention.h.
//
// A panel holds one query in each lane, so it works on transposes: the scores are K Q^T, and the sums V^T P.
// Both are small products of the product layer (gemm.h), whose A is K or V, read where it lies. The softmax
// never reduces across lanes. Keys come in blocks whose scores fit the first-level cache. Each block raises
// the rows' highest scores, and scales down what the blocks before it have summed. Unless the kernel reads
// pairs of bfloat16, a block of 16-bit keys or values is widened just before its product. Where the head has
// `integers`, those compute the two products and the weights.
#pragma once

#include "cpu/micro/attention_integers.h"
#include "cpu/micro/attention_row_body.h"
#include "cpu/micro/attention_softmax_body.h"

enum {
  ATTENTION_KEYS = TV_ATTENTION_BLOCK_KEYS,
  ATTENTION_STRETCH_BLOCKS = 64,  // after which the sums are set aside, and start from zero again
};

typedef struct attention_panel {
  tv_attention_softmax softmax;
  float earlier_highest[TV_GEMM_MAX_COLUMNS];  // these two and `earlier_sums` are what has been set aside
  float earlier_total[TV_GEMM_MAX_COLUMNS];
  float query_scales[TV_GEMM_MAX_COLUMNS];  // only for integers
  tv_attention_keys clear;
  const tv_attention_head *head;
  int64_t lanes;  // the queries, rounded up to whole vectors by repeating the last
  void *queries;  // these four are transposed, and each of their rows has `lanes` lanes
  float *scores;
  float *sums;
  float *earlier_sums;
  void *converted;  // a widened block; or in pairs, the values of two keys in each row
} attention_panel;

TV_INLINE bool attention_in_pairs(const tv_attention_head *head) {
  return TV_VEC_BFLOAT16_PAIRS && head->kernel->step == 2;
}

// Rows past the last repeat it. The stride is in bytes.
TV_INLINE void attention_load_square(tv_vec square[TV_VEC_WIDTH], const float *row, int64_t stride,
                                     int64_t rows, int64_t columns) {
  TV_UNROLL
  for (int i = 0; i < TV_VEC_WIDTH; i++) {
    square[i] = tv_vec_load_up_to(row, columns);
    row = (const float *)((const char *)row + (i + 1 < rows ? stride : 0));
  }
}

// Packs the queries as the kernel's panel. One step of the depth fills a lane, whatever its type. Scaling
// pairs would round them again, so their scores are scaled.
static void attention_transpose_queries(const attention_panel *panel) {
  const tv_attention_head *head = panel->head;
  const bool in_pairs = attention_in_pairs(head);
  const int64_t steps = in_pairs ? head->depth / 2 : head->depth;
  const int64_t lanes = panel->lanes;
  const tv_vec scale = tv_vec_broadcast(head->scale);
  for (int64_t lane = 0; lane < lanes; lane += TV_VEC_WIDTH) {
    for (int64_t step = 0; step < steps; step += TV_VEC_WIDTH) {
      tv_vec square[TV_VEC_WIDTH];
      const int64_t rows = head->query_count - lane;
      const float *corner = (const float *)tv_attention_row(head->queries, lane) + step;
      if (rows >= TV_VEC_WIDTH && steps - step >= TV_VEC_WIDTH) {
        attention_load_square(square, corner, head->queries.stride, TV_VEC_WIDTH, TV_VEC_WIDTH);
      } else {
        attention_load_square(square, corner, head->queries.stride, rows, steps - step);
      }
      tv_vec_transpose(square);
      float *target = (float *)panel->queries + step * lanes + lane;
      TV_UNROLL
      for (int i = 0; i < TV_VEC_WIDTH; i++, target += lanes) {
        tv_vec_store(target, in_pairs ? square[i] : tv_vec_mul(square[i], scale));
      }
    }
  }
}

// Masks a vector of queries for a vector of keys. Scores past the block's last key are never used.
static void attention_mask_square(const attention_panel *panel, const tv_attention_mask *shared, int64_t lane,
                                  int64_t key, int64_t count, float *scores) {
  const tv_attention_mask mask = *shared;
  tv_vec square[TV_VEC_WIDTH];
  TV_UNROLL
  for (int i = 0; i < TV_VEC_WIDTH; i++) {
    square[i] = attention_load_mask(&mask, tv_min(lane + i, panel->head->query_count - 1), key, count);
  }
  tv_vec_transpose(square);
  const int64_t lanes = panel->lanes;
  TV_UNROLL
  for (int64_t i = 0; i < TV_VEC_WIDTH; i++) {
    float *target = scores + i * lanes;
    tv_vec_store(target, attention_apply_mask(&mask, square[i], tv_vec_load(target)));
  }
}

// The same for a mask that all queries share.
static void attention_mask_keys(const attention_panel *panel, const tv_attention_mask *mask, int64_t first,
                                int64_t count, float *scores) {
  for (int64_t key = 0; key < count; key++) {
    const float value = attention_mask_at(mask, (first + key) * mask->key_stride);
    for (int64_t lane = 0; value != attention_neutral(mask) && lane < panel->lanes; lane += TV_VEC_WIDTH) {
      float *target = scores + key * panel->lanes + lane;
      tv_vec_store(target, attention_apply_mask(mask, tv_vec_broadcast(value), tv_vec_load(target)));
    }
  }
}

static void attention_mask_block(const attention_panel *panel, const tv_attention_mask *mask, int64_t first,
                                 int64_t count) {
  for (int64_t key = first; key < first + count; key += TV_VEC_WIDTH) {
    const int64_t length = tv_min(first + count - key, TV_VEC_WIDTH);
    float *scores = panel->scores + (key - first) * panel->lanes;
    if (key >= panel->clear.first && key + length <= panel->clear.end) {
      continue;
    }
    if (mask->query_stride == 0) {
      attention_mask_keys(panel, mask, key, length, scores);
    }
    for (int64_t lane = 0; mask->query_stride != 0 && lane < panel->lanes; lane += TV_VEC_WIDTH) {
      attention_mask_square(panel, mask, lane, key, length, scores + lane);
    }
  }
}

// Hides the corners of the block that lie outside the band.
static void attention_band_block(const attention_panel *panel, int64_t first, int64_t count) {
  const tv_attention_head *head = panel->head;
  // All the queries see these.
  const tv_attention_keys common = {head->band_first + head->query_count - 1, head->band_end};
  if (first >= common.first && first + count <= common.end) {
    return;
  }
  const int64_t lanes = panel->lanes;
  for (int64_t key = 0; key < count; key++) {
    if (first + key >= common.first && first + key < common.end) {
      continue;
    }
    // The queries that see this key.
    const int64_t low = first + key - head->band_end + 1;
    const int64_t end = first + key - head->band_first + 1;
    for (int64_t lane = 0; lane < lanes; lane += TV_VEC_WIDTH) {
      float *target = panel->scores + key * lanes + lane;
      tv_vec_store(target, attention_apply_band(head, low - lane, end - lane, tv_vec_load(target)));
    }
  }
}

// Turns the scores of a vector of queries into weights, relative to the highest so far.
TV_NOINLINE void attention_weigh(const tv_attention_block *block, int64_t lane) {
  const int64_t lanes = block->lanes;
  const tv_vec highest = attention_find_highest(block, lanes, lane);
  const float *const end = block->scores + block->count * lanes;
  tv_vec total = tv_vec_zero();
  for (float *scores = block->scores + lane; scores < end; scores += ATTENTION_INTERLEAVED * lanes) {
    tv_vec x[ATTENTION_INTERLEAVED];
    TV_UNROLL
    for (int64_t i = 0; i < ATTENTION_INTERLEAVED; i++) {
      x[i] = tv_vec_sub(tv_vec_load(scores + i * lanes), highest);
    }
    attention_exponentials(x, false);
    TV_UNROLL
    for (int64_t i = 0; i < ATTENTION_INTERLEAVED; i++) {
      tv_vec_store(scores + i * lanes, x[i]);
      total = tv_vec_add(total, x[i]);
    }
  }
  attention_count_block(block->softmax, lane, highest, total);
}

// A block of keys or values as the kernel reads it.
typedef struct attention_block {
  const void *data;
  int64_t stride;  // in elements
} attention_block;

// Rounds the weights of each two keys into one row, and joins their values likewise. An odd last key is
// paired with the weight of zero that follows it. Meanwhile the next block is fetched.
static attention_block attention_pair_keys(const attention_panel *panel, int64_t first, int64_t count,
                                           const void *next_keys, const void *next_values) {
  const tv_attention_head *head = panel->head;
  const int64_t lanes = panel->lanes;
  for (int64_t key = 0; key < count; key += 2) {
    const float *weights = panel->scores + key * lanes;
    for (int64_t lane = 0; lane < lanes; lane += TV_VEC_WIDTH) {
      tv_vec_store(
          panel->scores + key / 2 * lanes + lane,
          tv_vec_make_bfloat16_pairs(tv_vec_load(weights + lane), tv_vec_load(weights + lanes + lane)));
    }
    const uint16_t *low = tv_attention_row(head->values, first + key);
    const uint16_t *high = tv_attention_row(head->values, first + tv_min(key + 1, count - 1));
    for (int64_t step = 0; step < head->value_depth; step += TV_VEC_WIDTH) {
      tv_vec_store(
          (float *)panel->converted + key / 2 * head->value_depth + step,
          tv_vec_make_bfloat16_pairs(tv_vec_load_bfloat16(low + step), tv_vec_load_bfloat16(high + step)));
    }
    attention_prefetch_rows(next_keys, head->keys, key, 2, head->depth);
    attention_prefetch_rows(next_values, head->values, key, 2, head->value_depth);
  }
  return (attention_block){panel->converted, head->value_depth};
}

TV_INLINE void attention_widen_run(tv_dtype dtype, const uint16_t *source, float *target, int64_t count) {
  int64_t i = 0;
#pragma GCC unroll 4
  for (; i + TV_VEC_WIDTH <= count; i += TV_VEC_WIDTH) {
    tv_vec_store(target + i, narrow_load(dtype, source + i, TV_VEC_WIDTH));
  }
  if (i < count) {
    narrow_widen(dtype, source + i, target + i, count - i);
  }
}

// Rows without gaps are one run, which the processor prefetches by itself.
TV_NOINLINE void attention_widen_block(tv_attention_rows rows, int64_t first, int64_t count, int64_t depth,
                                       float *target) {
  const bool dense = rows.stride == attention_bytes(rows.dtype, depth);
  const int64_t length = dense ? count * depth : depth;
  for (int64_t row = first; row < first + (dense ? 1 : count); row++, target += depth) {
    attention_prefetch_rows(rows.data, rows, row + ATTENTION_AHEAD_KEYS, 1, depth);
    if (rows.dtype == TV_FLOAT16) {
      attention_widen_run(TV_FLOAT16, tv_attention_row(rows, row), target, length);
    } else {
      attention_widen_run(TV_BFLOAT16, tv_attention_row(rows, row), target, length);
    }
  }
}

TV_INLINE attention_block attention_take_block(const attention_panel *panel, tv_attention_rows rows,
                                               int64_t first, int64_t count, int64_t depth) {
  if (rows.dtype == panel->head->kernel->a) {
    return (attention_block){tv_attention_row(rows, first), rows.stride / attention_bytes(rows.dtype, 1)};
  }
  attention_widen_block(rows, first, count, depth, panel->converted);
  return (attention_block){panel->converted, depth};
}

// scores = K Q^T
static void attention_score_block(const attention_panel *panel, int64_t first, int64_t count) {
  const tv_attention_head *head = panel->head;
  const attention_block keys = attention_take_block(panel, head->keys, first, count, head->depth);
  head->kernel->multiply_small(&(tv_gemm_small){.rows = count,
                                                .columns = (int)panel->lanes,
                                                .depth = head->depth,
                                                .a = keys.data,
                                                .a_stride = keys.stride,
                                                .b = panel->queries,
                                                .scale = attention_in_pairs(head) ? head->scale : 1,
                                                .c = panel->scores});
}

// sums = sums * rescale + V^T P. Meanwhile the next block is fetched.
static void attention_sum_block(const attention_panel *panel, attention_range range, int64_t first,
                                int64_t count) {
  const tv_attention_head *head = panel->head;
  const int64_t next = first + count;
  const void *next_keys = next < range.end ? tv_attention_row(head->keys, next) : head->next_keys;
  const void *next_values = next < range.end ? tv_attention_row(head->values, next) : head->next_values;
  const bool in_pairs = attention_in_pairs(head);
  const attention_block values =
      in_pairs ? attention_pair_keys(panel, first, count, next_keys, next_values)
               : attention_take_block(panel, head->values, first, count, head->value_depth);
  // 16-bit rows are fetched as they are converted.
  const int64_t fetched_bytes =
      head->keys.dtype == TV_FLOAT32 && head->values.dtype == TV_FLOAT32 ? sizeof(float) : 0;
  head->kernel->multiply_small(
      &(tv_gemm_small){.rows = head->value_depth,
                       .columns = (int)panel->lanes,
                       .depth = in_pairs ? tv_round_up(count, 2) : count,
                       .a = values.data,
                       .a_stride = values.stride,
                       .a_is_transposed = true,
                       .b = panel->scores,
                       .scale = 1,
                       .c = panel->sums,
                       .c_scales = first == range.first ? NULL : panel->softmax.rescale,
                       .upcoming = {{next_values, head->values.stride, head->value_depth * fetched_bytes},
                                    {next_keys, head->keys.stride, head->depth * fetched_bytes}}});
}

static void attention_add_block(attention_panel *panel, attention_range range, int64_t first, int64_t count) {
  const tv_attention_head *head = panel->head;
  const tv_attention_block block = {head,          panel->lanes, first,          count, first == range.first,
                                    panel->scores, panel->sums,  &panel->softmax};
  if (head->integers != NULL) {
    head->integers->score(&block, (tv_attention_codes){panel->queries, panel->query_scales});
  } else {
    attention_score_block(panel, first, count);
  }
  for (int64_t at = 0; head->softcap != 0 && at < count * panel->lanes; at += TV_VEC_WIDTH) {
    tv_vec_store(panel->scores + at, attention_cap(tv_vec_load(panel->scores + at), head->softcap));
  }
  for (int index = 0; index < head->mask_count; index++) {
    attention_mask_block(panel, &head->masks[index], first, count);
  }
  attention_band_block(panel, first, count);
  if (head->integers != NULL) {
    head->integers->sum(&block);
    return;
  }
  for (int64_t lane = 0; lane < panel->lanes; lane += TV_VEC_WIDTH) {
    attention_weigh(&block, lane);
  }
  attention_sum_block(panel, range, first, count);
}

TV_INLINE void attention_merge_stretch(float *current, float *earlier, tv_vec rescale, bool first,
                                       bool last) {
  const tv_vec sum =
      first ? tv_vec_load(current) : tv_vec_fma(tv_vec_load(earlier), rescale, tv_vec_load(current));
  tv_vec_store(earlier, sum);
  tv_vec_store(current, last ? sum : tv_vec_zero());
}

// Adds a stretch of blocks to those before it. After the last, the panel holds the sums of all.
TV_NOINLINE void attention_end_stretch(attention_panel *panel, bool first, bool last) {
  for (int64_t lane = 0; lane < panel->lanes; lane += TV_VEC_WIDTH) {
    const tv_vec highest = tv_vec_load(panel->softmax.highest + lane);
    const tv_vec earlier = first ? highest : tv_vec_load(panel->earlier_highest + lane);
    const tv_vec rescale = tv_vec_exp_flushed(tv_vec_sub(earlier, highest));
    tv_vec_store(panel->earlier_highest + lane, highest);
    attention_merge_stretch(panel->softmax.total + lane, panel->earlier_total + lane, rescale, first, last);
    for (int64_t at = lane; at < panel->head->value_depth * panel->lanes; at += panel->lanes) {
      attention_merge_stretch(panel->sums + at, panel->earlier_sums + at, rescale, first, last);
    }
  }
}

// Returns whether the range held all the keys that count.
static bool attention_sum_panel(attention_panel *panel, attention_range range) {
  const tv_attention_head *head = panel->head;
  // Blocks end at the same keys whatever is skipped, so neither the panel's other queries nor the contents of
  // padding change a rounding.
  const int64_t origin = range.first - (range.first - head->first_key) % ATTENTION_KEYS;
  range.first -= (range.first - origin) % TV_ATTENTION_KEY_GROUP;
  for (int64_t lane = 0; lane < panel->lanes; lane += TV_VEC_WIDTH) {
    tv_vec_store(panel->softmax.highest + lane, tv_vec_broadcast(attention_first_highest(head)));
    tv_vec_store(panel->softmax.total + lane, tv_vec_broadcast(head->sink > -INFINITY ? 1.0F : 0.0F));
  }
  const int64_t stretch = (int64_t)ATTENTION_STRETCH_BLOCKS * ATTENTION_KEYS;
  int64_t key = origin;
  do {
    const int64_t first = tv_max(key, range.first);
    key += ATTENTION_KEYS;
    attention_add_block(panel, range, first, tv_min(key, range.end) - first);
    if (range.end - origin > stretch && (key >= range.end || (key - origin) % stretch == 0)) {
      attention_end_stretch(panel, key - origin == stretch, key >= range.end);
    }
  } while (key < range.end);
  for (int64_t query = 0; range.ceiling != -INFINITY && query < head->query_count; query++) {
    if (!attention_skipped_safely(range, panel->softmax.highest[query])) {
      return false;
    }
  }
  return true;
}

// Writes the results of so many queries from `lane` on, in so many steps of the depth from `step` on.
TV_INLINE void attention_store_square(const attention_panel *panel, int64_t lane, int64_t queries,
                                      int64_t step, int64_t steps, tv_vec inverse) {
  const tv_attention_head *head = panel->head;
  const float *sums = panel->sums + step * panel->lanes + lane;
  tv_vec square[TV_VEC_WIDTH];
  attention_load_square(square, sums, panel->lanes * (int64_t)sizeof(float), steps, TV_VEC_WIDTH);
  TV_UNROLL
  for (int i = 0; i < TV_VEC_WIDTH; i++) {
    square[i] = tv_vec_mul(square[i], inverse);
  }
  tv_vec_transpose(square);
  const int64_t stride = head->output_stride;
  float *const output = head->output + lane * stride + step;
  TV_UNROLL
  for (int i = 0; i < TV_VEC_WIDTH; i++) {
    if (i < queries) {
      tv_vec_store_up_to(output + i * stride, square[i], steps);
    }
  }
}

static void attention_store_panel(const attention_panel *panel) {
  const tv_attention_head *head = panel->head;
  const tv_vec one = tv_vec_broadcast(1.0F);
  for (int64_t lane = 0; lane < panel->lanes; lane += TV_VEC_WIDTH) {
    const tv_vec inverse =
        attention_normalize(head->guard, one, tv_vec_div(one, tv_vec_load(panel->softmax.total + lane)));
    const int64_t queries = head->query_count - lane;
    for (int64_t step = 0; step < head->value_depth; step += TV_VEC_WIDTH) {
      if (queries >= TV_VEC_WIDTH && head->value_depth - step >= TV_VEC_WIDTH) {
        attention_store_square(panel, lane, TV_VEC_WIDTH, step, TV_VEC_WIDTH, inverse);
      } else {
        attention_store_square(panel, lane, queries, step, head->value_depth - step, inverse);
      }
    }
  }
  for (int64_t query = 0; query < head->query_count; query++) {
    if (isnan(panel->softmax.total[query])) {
      attention_guard_output(head, panel->softmax.total[query], head->output + query * head->output_stride);
    }
  }
}

static void attention_attend_panel(const tv_attention_head *head, const tv_attention_survey *survey,
                                   tv_attention_keys *unchecked, float *scratch) {
  attention_panel panel;
  panel.head = head;
  panel.clear = survey->clear;
  panel.lanes = tv_round_up(head->query_count, TV_VEC_WIDTH);
  panel.scores = scratch;
  panel.queries = panel.scores + ATTENTION_KEYS * panel.lanes;
  panel.sums = (float *)panel.queries + tv_round_up(head->depth, TV_VEC_WIDTH) * panel.lanes;
  panel.earlier_sums = panel.sums + tv_round_up(head->value_depth, TV_VEC_WIDTH) * panel.lanes;
  panel.converted = panel.earlier_sums + tv_round_up(head->value_depth, TV_VEC_WIDTH) * panel.lanes;
  attention_range range = {survey->visible.first, survey->visible.end, survey->ceiling};
  attention_transpose_queries(&panel);
  if (head->integers != NULL) {
    const tv_attention_codes queries = {panel.queries, panel.query_scales};
    range = attention_trim_rounded(head, range, head->integers->round_queries(head, panel.lanes, queries));
  } else {
    for (int64_t query = 0; query < head->query_count; query++) {
      for (int64_t step = 0; step < head->value_depth; step += ATTENTION_LINE_FLOATS) {
        tv_prefetch_to_write((uintptr_t)(head->output + query * head->output_stride + step));
      }
    }
    attention_prefetch_rows(head->next_queries, head->queries, 0, head->next_query_count, head->depth);
    range = attention_trim(head, range, unchecked);
  }
  if (!attention_sum_panel(&panel, range)) {
    (void)attention_sum_panel(&panel, attention_band(head));
  }
  attention_store_panel(&panel);
}

static const tv_micro_attention attention_table = {
    .survey = attention_survey,
    .find_tokens = attention_find_tokens,
    .attend_panel = attention_attend_panel,
    .attend_rows = attention_attend_rows,
    .merge_row = attention_merge_row,
};
