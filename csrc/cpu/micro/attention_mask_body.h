// What both of attention's microkernels need: reading masks, and finding the keys that can be skipped.
#pragma once

#include <float.h>
#include <string.h>

#include "base/checked.h"
#include "cpu/micro/attention_load_body.h"
#include "cpu/simd/vec_math.h"

// No element of a float key or value that is skipped reaches this.
#define ATTENTION_HUGE 0x1p40F
// A mask this low is meant to hide its key. Exporters use -10000, the lowest float, and -inf.
#define ATTENTION_HIDING (-1000.0F)
// Below this a mask swallows the score of any key that may be skipped, unless the query is huge.
#define ATTENTION_SWALLOWING (-1e30F)
// A score this far below its row's highest has a weight of exactly zero.
#define ATTENTION_UNDERFLOW 88.0F

enum { ATTENTION_AHEAD_MASKS = 3 };  // rows that are prefetched

// Keeps the first `count` lanes, and fills the others with -inf.
TV_INLINE tv_vec attention_hide_from(tv_vec x, int64_t count) {
  const tv_mask kept = tv_vec_less(tv_vec_lanes(), tv_vec_broadcast((float)count));
  return tv_vec_select(kept, x, tv_vec_broadcast(-INFINITY));
}

TV_NOINLINE tv_vec attention_load_other_mask(const tv_attention_mask *mask, int64_t index, int64_t count) {
  if (tv_is_narrow(mask->dtype)) {
    return attention_load(mask->dtype, mask->data, index, count);
  }
  float floats[TV_VEC_WIDTH] = {0};
  tv_dtype_convert(tv_min(count, TV_VEC_WIDTH), mask->dtype,
                   (const char *)mask->data + index * (int64_t)tv_dtype_size(mask->dtype), 1, TV_FLOAT32,
                   floats, 1);
  return tv_vec_load(floats);
}

TV_INLINE float attention_mask_at(const tv_attention_mask *mask, int64_t index) {
  if (mask->dtype == TV_FLOAT32) {
    return ((const float *)mask->data)[index];
  }
  return mask->dtype == TV_BOOL ? (float)((const int8_t *)mask->data)[index]
                                : tv_vec_first(attention_load_other_mask(mask, index, 1));
}

TV_NOINLINE tv_vec attention_load_mask_edge(const tv_attention_mask *mask, int64_t index, int64_t count) {
  if (mask->key_stride == 0) {
    return tv_vec_broadcast(attention_mask_at(mask, index));
  }
  if (mask->dtype != TV_BOOL) {
    return attention_load_other_mask(mask, index, count);
  }
  int8_t bools[TV_VEC_WIDTH] = {0};
  memcpy(bools, (const int8_t *)mask->data + index, (size_t)count);
  return tv_vec_load_int8(bools);
}

// The mask of one query for `count` keys, or a vector's worth. A bool becomes 0 or 1.
TV_INLINE tv_vec attention_load_mask(const tv_attention_mask *mask, int64_t query, int64_t key,
                                     int64_t count) {
  const int64_t index = query * mask->query_stride + key * mask->key_stride;
  if (mask->key_stride != 0 && mask->dtype == TV_FLOAT32) {
    return tv_vec_load_up_to((const float *)mask->data + index, count);
  }
  if (mask->key_stride != 0 && mask->dtype == TV_BOOL && count >= TV_VEC_WIDTH) {
    return tv_vec_load_int8((const int8_t *)mask->data + index);
  }
  if (mask->key_stride != 0 && tv_is_narrow(mask->dtype) && count >= TV_VEC_WIDTH) {
    return narrow_load(mask->dtype, (const uint16_t *)mask->data + index, TV_VEC_WIDTH);
  }
  return attention_load_mask_edge(mask, index, count);
}

// The element that leaves a score as it is.
TV_INLINE float attention_neutral(const tv_attention_mask *mask) {
  return mask->kind == TV_MASK_KEEP ? 1.0F : 0.0F;
}

TV_INLINE tv_vec attention_apply_mask(const tv_attention_mask *mask, tv_vec elements, tv_vec scores) {
  if (mask->kind == TV_MASK_ADD) {
    return tv_vec_add(scores, elements);
  }
  const tv_vec keeping = tv_vec_broadcast(attention_neutral(mask));
  const tv_vec fill = tv_vec_broadcast(mask->fill);
  return tv_vec_select(tv_vec_equal(elements, keeping), scores,
                       mask->adds_fill ? tv_vec_add(scores, fill) : fill);
}

// Hides the lanes before `first`, and those from `end` on.
TV_INLINE tv_vec attention_apply_band(const tv_attention_head *head, int64_t first, int64_t end,
                                      tv_vec scores) {
  const tv_vec lowest = tv_vec_broadcast(-INFINITY);
  const tv_vec hidden = head->band_adds ? tv_vec_add(scores, lowest) : lowest;
  scores = tv_vec_select(tv_vec_less(tv_vec_lanes(), tv_vec_broadcast((float)end)), scores, hidden);
  return tv_vec_select(tv_vec_less(tv_vec_lanes(), tv_vec_broadcast((float)first)), hidden, scores);
}

// All the masks on the scores of one query.
TV_INLINE tv_vec attention_apply_masks(const tv_attention_head *head, int64_t query, int64_t key,
                                       int64_t count, tv_vec scores) {
  for (const tv_attention_mask *mask = head->masks; mask < head->masks + head->mask_count; mask++) {
    scores = attention_apply_mask(mask, attention_load_mask(mask, query, key, count), scores);
  }
  return scores;
}

TV_INLINE tv_vec attention_cap(tv_vec scores, float softcap) {
  const tv_vec cap = tv_vec_broadcast(softcap);
  return tv_vec_mul(cap, tv_vec_tanh(tv_vec_div(scores, cap)));
}

// The keys that a call multiplies.
typedef struct attention_range {
  int64_t first;
  int64_t end;
  float ceiling;  // no key that was skipped has a higher score
} attention_range;

static attention_range attention_all_keys(const tv_attention_head *head) {
  return (attention_range){head->first_key, head->key_count, -INFINITY};
}

static attention_range attention_band(const tv_attention_head *head) {
  const int64_t first = tv_clamp(head->band_first, head->first_key, head->key_count);
  return (attention_range){first, tv_clamp(head->band_end + head->query_count - 1, first, head->key_count),
                           -INFINITY};
}

// A survey would otherwise wait for memory in every row.
TV_INLINE void attention_fetch_mask(const tv_attention_mask *mask, int64_t query, int64_t key) {
  const int64_t size = mask->dtype == TV_FLOAT32 ? sizeof(float) : tv_is_narrow(mask->dtype) ? 2 : 1;
  tv_prefetch((uintptr_t)mask->data + (uintptr_t)((query * mask->query_stride + key) * size));
}

// Whether the masks hide up to a vector of keys from a query. If so, raises the ceilings to their masks.
TV_INLINE bool attention_hides(const tv_attention_head *head, int64_t query, int64_t key, int64_t count,
                               tv_vec *ceilings) {
  const tv_vec masks =
      attention_hide_from(attention_apply_masks(head, query, key, count, tv_vec_zero()), count);
  const tv_mask hidden = tv_vec_less_equal(masks, tv_vec_broadcast(ATTENTION_HIDING));
  if (tv_vec_any(tv_vec_equal(tv_vec_select(hidden, masks, tv_vec_zero()), tv_vec_zero()))) {
    return false;
  }
  *ceilings = tv_vec_max(*ceilings, masks);
  return true;
}

// How many of the queries have masks of their own.
static int64_t attention_mask_rows(const tv_attention_head *head) {
  for (int index = 0; index < head->mask_count; index++) {
    if (head->masks[index].query_stride != 0) {
      return head->query_count;
    }
  }
  return head->mask_count > 0;
}

static bool attention_are_tame(tv_attention_rows rows, int64_t depth, tv_attention_keys keys) {
  return attention_magnitude(rows, keys.first, keys.end, depth) < ATTENTION_HUGE;
}

// Whether the keys outside the range, and their values, are tame. The answer does not depend on what has been
// checked before.
static bool attention_can_skip(const tv_attention_head *head, attention_range range,
                               tv_attention_keys *unchecked) {
  const tv_attention_keys ends[] = {{unchecked->first, tv_min(range.first, unchecked->end)},
                                    {tv_max(range.end, unchecked->first), unchecked->end}};
  const bool scores_count = head->mask_count > 0 || head->band_adds;
  for (int end = 0; end < 2; end++) {
    if (ends[end].first < ends[end].end &&
        (!attention_are_tame(head->values, head->value_depth, ends[end]) ||
         (scores_count && !attention_are_tame(head->keys, head->depth, ends[end])))) {
      return false;
    }
  }
  *unchecked = (tv_attention_keys){tv_max(unchecked->first, range.first), tv_min(unchecked->end, range.end)};
  return true;
}

// The band, less the ends that the masks hide. Its ceiling is that of the masks alone. The masks are read
// along their rows, and first the row that sees most of that end under a causal mask.
static attention_range attention_visible(const tv_attention_head *head) {
  const attention_range band = attention_band(head);
  const int64_t rows = attention_mask_rows(head);
  if (rows == 0) {
    return band;
  }
  tv_vec ceilings = tv_vec_broadcast(-INFINITY);
  int64_t end = band.first;
  for (int64_t query = rows - 1; query >= 0; query--) {
    for (int64_t hidden = band.end; hidden > end;) {
      const int64_t key = tv_max((hidden - 1) / TV_VEC_WIDTH * TV_VEC_WIDTH, end);
      attention_fetch_mask(head->masks, query - ATTENTION_AHEAD_MASKS, key);
      if (!attention_hides(head, query, key, hidden - key, &ceilings)) {
        end = hidden;
      }
      hidden = key;
    }
  }
  int64_t first = band.first + tv_max(end - band.first - 1, 0) / TV_VEC_WIDTH * TV_VEC_WIDTH;
  for (int64_t query = 0; query < rows; query++) {
    int64_t key = band.first;
    while (key < first && attention_hides(head, query, key, TV_VEC_WIDTH, &ceilings)) {
      key += TV_VEC_WIDTH;
    }
    first = key;
  }
  return first == band.first && end == band.end ? band
                                                : (attention_range){first, end, tv_vec_max_lane(ceilings)};
}

// The longest run among some keys, in vectors, whose scores one row of a mask leaves as they are.
static tv_attention_keys attention_clear_run(const tv_attention_mask *shared, int64_t query,
                                             tv_attention_keys keys) {
  const tv_attention_mask mask = *shared;
  const tv_vec neutral = tv_vec_broadcast(attention_neutral(&mask));
  tv_attention_keys longest = {0, 0};
  int64_t start = keys.first;
  for (int64_t key = keys.first; key < keys.end; key += TV_VEC_WIDTH) {
    const int64_t count = tv_min(TV_VEC_WIDTH, keys.end - key);
    attention_fetch_mask(&mask, query + ATTENTION_AHEAD_MASKS, key);
    const tv_mask is_neutral = tv_vec_equal(attention_load_mask(&mask, query, key, count), neutral);
    const tv_vec changed = tv_vec_select(is_neutral, tv_vec_broadcast(TV_VEC_WIDTH), tv_vec_lanes());
    if (tv_vec_any(tv_vec_less(changed, tv_vec_broadcast((float)count)))) {
      start = key + count;
    } else if (key + count - start > longest.end - longest.first) {
      longest = (tv_attention_keys){start, key + count};
    }
  }
  return longest;
}

static tv_attention_survey attention_survey(const tv_attention_head *head) {
  const attention_range visible = attention_visible(head);
  tv_attention_keys clear = {visible.first, visible.end};
  for (const tv_attention_mask *mask = head->masks; mask < head->masks + head->mask_count; mask++) {
    for (int64_t query = 0; query < (mask->query_stride != 0 ? head->query_count : 1); query++) {
      clear = attention_clear_run(mask, query, clear);
    }
  }
  return (tv_attention_survey){{visible.first, visible.end}, visible.ceiling, clear};
}

// Whether the query sees each of the keys from `first` to `last`.
static bool attention_sees(const tv_attention_head *head, int64_t query, int64_t first, int64_t last) {
  const tv_vec zero = tv_vec_zero();
  for (int64_t key = first; key <= last; key += TV_VEC_WIDTH) {
    const int64_t count = last + 1 - key;
    const tv_vec masks = tv_vec_select(tv_vec_less(tv_vec_lanes(), tv_vec_broadcast((float)count)),
                                       attention_apply_masks(head, query, key, count, zero), zero);
    if (tv_vec_any(tv_vec_less_equal(masks, tv_vec_broadcast(ATTENTION_HIDING)))) {
      return false;
    }
  }
  return first >= head->band_first + query && last < head->band_end + query;
}

static tv_attention_keys attention_find_tokens(const tv_attention_head *head) {
  int64_t first = head->first_key;
  int64_t last = head->key_count - 1;
  while (first < last && !attention_sees(head, first, first, first)) {
    first++;
  }
  while (first < last && !attention_sees(head, last, last, last)) {
    last--;
  }
  const bool is_mutual =
      first < last && attention_sees(head, first, first, last) && attention_sees(head, last, first, last);
  return is_mutual ? (tv_attention_keys){first, last + 1} : (tv_attention_keys){0, 0};
}

// From the ceiling of the masks alone to that of the masked scores.
static attention_range attention_raise_ceiling(attention_range range, float highest_score) {
  range.ceiling += highest_score;
  range.ceiling = isnan(range.ceiling) ? INFINITY : range.ceiling;
  return range;
}

// What is to be multiplied, given the range that is visible.
static attention_range attention_trim(const tv_attention_head *head, attention_range range,
                                      tv_attention_keys *unchecked) {
  const attention_range band = attention_band(head);
  if (!attention_can_skip(head, range, unchecked)) {
    return attention_all_keys(head);
  }
  if (range.first == band.first && range.end == band.end) {
    return range;
  }
  const float query = attention_magnitude(head->queries, 0, head->query_count, head->depth);
  const float key = range.ceiling <= ATTENTION_SWALLOWING
                        ? ATTENTION_HUGE
                        : fmaxf(attention_magnitude(head->keys, band.first, range.first, head->depth),
                                attention_magnitude(head->keys, range.end, band.end, head->depth));
  return attention_raise_ceiling(range, fabsf(head->scale) * (float)head->depth * query * key);
}

// The same where keys and values have been rounded. Then they are finite, and a key's scale times
// `score_bound` bounds its scores.
static attention_range attention_trim_rounded(const tv_attention_head *head, attention_range range,
                                              float score_bound) {
  const attention_range band = attention_band(head);
  if (range.first == band.first && range.end == band.end) {
    return range;
  }
  const float *scales = head->key_codes.scales;
  const int64_t origin = head->first_key;
  const float key = fmaxf(attention_largest_scale(scales, band.first - origin, range.first - origin),
                          attention_largest_scale(scales, range.end - origin, band.end - origin));
  return attention_raise_ceiling(range, score_bound * key);
}

// Whether the skipped keys count for nothing in a row whose highest score is this.
static bool attention_skipped_safely(attention_range range, float highest) {
  return range.ceiling == -INFINITY || range.ceiling + ATTENTION_UNDERFLOW < highest;
}

// A row's highest score starts at the sink's, but is never -inf: a score of -inf minus that would be NaN.
TV_INLINE float attention_first_highest(const tv_attention_head *head) {
  return head->sink > -FLT_MAX ? head->sink : -FLT_MAX;
}

// `sums` times `inverse`, which is one over the weights' total. Under a guard an empty row keeps its sums,
// which are zeros unless a value is not finite.
TV_INLINE tv_vec attention_normalize(tv_attention_guard guard, tv_vec sums, tv_vec inverse) {
  const tv_vec product = tv_vec_mul(sums, inverse);
  if (guard == TV_GUARD_NONE) {
    return product;
  }
  return tv_vec_select(tv_vec_equal(inverse, tv_vec_broadcast(INFINITY)), sums, product);
}

// Where the guard replaces a query's NaN weights with zeros, writes what those make of the values.
static void attention_guard_output(const tv_attention_head *head, float total, float *output) {
  if (head->guard != TV_GUARD_ALL || !isnan(total)) {
    return;
  }
  for (int64_t step = 0; step < head->value_depth; step += TV_VEC_WIDTH) {
    const int64_t lanes = head->value_depth - step;
    tv_vec sum = tv_vec_zero();
    for (int64_t key = head->first_key; key < head->key_count; key++) {
      sum = tv_vec_fma(tv_vec_zero(),
                       attention_load(head->values.dtype, tv_attention_row(head->values, key), step, lanes),
                       sum);
    }
    tv_vec_store_up_to(output + step, sum, lanes);
  }
}
