// Attention computed in float64, one query at a time. It alone can store the scores.
#include <math.h>

#include "base/checked.h"
#include "cpu/attention/attend.h"
#include "cpu/common/convert.h"
#include "cpu/common/real.h"
#include "cpu/matmul/batched.h"
#include "cpu/micro/sum.h"

// Of a result, summed side by side.
enum { COLUMNS = 64 };
// In simple operations.
enum { POWER_COST = 16 };

typedef struct plain_job {
  const tv_call *call;
  const tv_attention *attention;
} plain_job;

typedef struct plain_row {
  const tv_attention *attention;
  int64_t head;
  int64_t query;
  int64_t keys;
  double *scores;
  tv_pace *pace;
} plain_row;

static void *row_of(const plain_row *row, const tv_tensor *tensor, int64_t index) {
  return tv_real_address(
      tensor->data, tensor->dtype,
      tv_attention_offset(row->attention, tensor, row->head) + index * tv_stride_from_end(tensor, 2));
}

static void store_stage(const plain_row *row, tv_score_stage stage) {
  if (row->attention->scores != NULL && row->attention->score_stage == stage && row->keys > 0) {
    const tv_tensor *scores = row->attention->scores;
    tv_cpu_convert(row->keys, TV_FLOAT64, row->scores, scores->dtype, row_of(row, scores, row->query));
  }
}

static void score(const plain_row *row) {
  const tv_attention *attention = row->attention;
  const void *query = row_of(row, attention->query, row->query);
  const void *keys = row_of(row, attention->key, 0);
  const int64_t stride = tv_stride_from_end(attention->key, 2);
  const int64_t depth = tv_size_from_end(attention->query, 1);
  for (int64_t key = 0; key < row->keys && !tv_pace_stops(row->pace, depth); key++) {
    double sum = 0;
    for (int64_t step = 0; step < depth; step++) {
      sum += tv_real_load(query, attention->query->dtype, step) *
             tv_real_load(keys, attention->key->dtype, key * stride + step);
    }
    row->scores[key] = sum * attention->options.scale;
  }
  store_stage(row, TV_SCORES_RAW);
  const double cap = attention->options.softcap;
  for (int64_t key = 0; cap != 0 && key < row->keys; key++) {
    row->scores[key] = cap * tanh(row->scores[key] / cap);
  }
  store_stage(row, TV_SCORES_CAPPED);
}

static void hide(const plain_row *row, int64_t key, double fill, bool counts) {
  row->scores[key] = counts && row->attention->options.hides_by_adding ? row->scores[key] + fill : fill;
}

static void apply_masks(const plain_row *row) {
  const tv_attention *attention = row->attention;
  const tv_key_extent extent = tv_attention_extent(attention, row->head);
  for (int index = 0; index < attention->mask_count; index++) {
    const tv_score_mask *mask = &attention->masks[index];
    const int64_t start = tv_attention_offset(attention, mask->tensor, row->head) +
                          row->query * tv_stride_from_end(mask->tensor, 2);
    for (int64_t key = 0; key < extent.count; key++) {
      const int64_t at = start + key * tv_stride_from_end(mask->tensor, 1);
      if (mask->kind == TV_MASK_ADD) {
        row->scores[key] += tv_real_load(mask->tensor->data, mask->tensor->dtype, at);
      } else if (((const bool *)mask->tensor->data)[at] == (mask->kind == TV_MASK_DROP)) {
        hide(row, key, mask->fill, true);
      }
    }
  }
  const int64_t first_key = tv_attention_first_key(attention, extent);
  const int64_t position = extent.position + row->query;
  for (int64_t key = 0; key < row->keys; key++) {
    if (key >= extent.count || key < position - attention->options.left_window ||
        key > position + attention->options.right_window) {
      hide(row, key, -INFINITY, key >= first_key && key < extent.count);
    }
  }
  store_stage(row, TV_SCORES_MASKED);
}

static void weigh(const plain_row *row) {
  double highest = -INFINITY;
  bool empty = true;
  for (int64_t key = 0; key < row->keys; key++) {
    highest = fmax(highest, row->scores[key]);
    empty &= row->scores[key] == -INFINITY;
  }
  tv_sum sum = {0};
  for (int64_t key = 0; key < row->keys && !tv_pace_stops(row->pace, POWER_COST); key++) {
    row->scores[key] = exp(row->scores[key] - highest);
    tv_sum_add(&sum, row->scores[key]);
  }
  const double total = tv_sum_value(sum);
  const tv_attention_guard guard = row->attention->options.guard;
  const bool zeroed = guard == TV_GUARD_ALL ? isnan(total) : guard == TV_GUARD_EMPTY_ROWS && empty;
  for (int64_t key = 0; key < row->keys; key++) {
    row->scores[key] = zeroed ? 0 : row->scores[key] / total;
  }
  store_stage(row, TV_SCORES_WEIGHTS);
}

static void sum_values(const plain_row *row) {
  const tv_attention *attention = row->attention;
  void *output = row_of(row, attention->output, row->query);
  const void *values = row_of(row, attention->value, 0);
  const int64_t stride = tv_stride_from_end(attention->value, 2);
  const int64_t depth = tv_size_from_end(attention->output, 1);
  const tv_key_extent extent = tv_attention_extent(attention, row->head);
  for (int64_t first = 0; first < depth; first += COLUMNS) {
    const int64_t count = tv_min(COLUMNS, depth - first);
    tv_sum sums[COLUMNS] = {0};
    for (int64_t key = tv_attention_first_key(attention, extent);
         key < extent.count && !tv_pace_stops(row->pace, count); key++) {
      for (int64_t i = 0; i < count; i++) {
        tv_sum_add(&sums[i], row->scores[key] *
                                 tv_real_load(values, attention->value->dtype, key * stride + first + i));
      }
    }
    for (int64_t i = 0; i < count; i++) {
      tv_real_store(output, attention->output->dtype, first + i, tv_sum_value(sums[i]));
    }
  }
}

static void attend_rows(void *context, int64_t begin, int64_t end, int worker) {
  const plain_job *job = context;
  const int64_t queries = tv_size_from_end(job->attention->output, 2);
  tv_pace pace = {.team = job->call->team};
  for (int64_t index = begin; index < end && !tv_pace_stops(&pace, 1); index++) {
    const plain_row row = {job->attention,
                           index / queries,
                           index % queries,
                           tv_size_from_end(job->attention->value, 2),
                           tv_call_worker_scratch(job->call, worker),
                           &pace};
    score(&row);
    apply_masks(&row);
    weigh(&row);
    sum_values(&row);
  }
}

void tv_attend_plain(const tv_call *call, const tv_attention *attention) {
  const tv_tensor *output = attention->output;
  const int64_t cost = tv_min(tv_size_from_end(attention->value, 2), INT32_MAX) *
                       tv_min(tv_size_from_end(attention->query, 1) + tv_size_from_end(output, 1), INT32_MAX);
  tv_parallel_range(call->team, tv_dims_product(output->dims, 0, output->rank - 1), cost, attend_rows,
                    &(plain_job){call, attention});
}
