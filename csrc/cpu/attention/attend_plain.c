// Attention computed in float64, for a few queries at a time. It alone can store the scores.
//
// No key is skipped because a mask hides it, so its weight of zero still meets a value that is not finite.
#include <math.h>
#include <string.h>

#include "base/checked.h"
#include "cpu/attention/attend_tasks.h"
#include "cpu/common/convert.h"
#include "cpu/common/real.h"
#include "cpu/matmul/batched.h"
#include "cpu/micro/sum.h"

enum {
  BLOCK_QUERIES = 48,      // enough to repay packing the keys and values,
  BLOCK_SCORES = 1 << 17,  // unless they would have more scores than this
  CHUNK_KEYS = 256,        // are packed at a time
  POWER_COST = 16,         // in simple operations
};

// How the work is cut, and where each thing starts in a thread's scratch memory, after the packed chunk.
typedef struct plain_cut {
  const tv_gemm_kernel *kernel;
  int64_t keys;
  int64_t depth;
  int64_t value_depth;
  int64_t blocks;  // of each head's queries
  int64_t queries_at;
  int64_t scores_at;
  int64_t sums_at;  // of one chunk
  int64_t totals_at;
  int64_t bytes;
} plain_cut;

static plain_cut cut_work(const tv_attention *attention) {
  plain_cut cut = {.kernel = tv_gemm_find(TV_FLOAT64, TV_FLOAT64, TV_GEMM_PANELS),
                   .keys = tv_size_from_end(attention->value, 2),
                   .depth = tv_size_from_end(attention->query, 1),
                   .value_depth = tv_size_from_end(attention->output, 1)};
  const int64_t queries = tv_size_from_end(attention->output, 2);
  const int64_t most = tv_clamp(BLOCK_SCORES / tv_max(cut.keys, 1), 1, BLOCK_QUERIES);
  const int64_t rows = tv_min(queries, most);
  const int64_t chunk = tv_min(cut.keys, CHUNK_KEYS);
  cut.blocks = tv_divide_up(queries, most);
  cut.queries_at = tv_max(tv_gemm_packed_bytes(cut.kernel, cut.depth, chunk),
                          tv_gemm_packed_bytes(cut.kernel, chunk, cut.value_depth));
  cut.scores_at = cut.queries_at + rows * cut.depth * (int64_t)sizeof(double);
  cut.sums_at = cut.scores_at + rows * cut.keys * (int64_t)sizeof(double);
  cut.totals_at = cut.sums_at + rows * cut.value_depth * (int64_t)sizeof(double);
  cut.bytes = cut.totals_at + rows * cut.value_depth * (int64_t)sizeof(tv_sum);
  return cut;
}

size_t tv_attend_plain_bytes(const tv_attention *attention) {
  return (size_t)cut_work(attention).bytes;
}

typedef struct plain_job {
  const tv_call *call;
  const tv_attention *attention;
  plain_cut cut;
} plain_job;

// Some queries of one head.
typedef struct plain_block {
  const plain_job *job;
  int64_t head;
  tv_span queries;
  char *scratch;
  double *scores;  // a row for each query
  tv_pace *pace;
} plain_block;

typedef struct plain_row {
  const tv_attention *attention;
  int64_t head;
  int64_t query;
  int64_t keys;
  double *scores;
  tv_pace *pace;
} plain_row;

static void store_stage(const plain_row *row, tv_score_stage stage) {
  if (row->attention->scores != NULL && row->attention->score_stage == stage && row->keys > 0) {
    const tv_tensor *scores = row->attention->scores;
    tv_cpu_convert(row->keys, TV_FLOAT64, row->scores, scores->dtype,
                   tv_attention_address(row->attention, scores, row->head, row->query));
  }
}

static void scale_and_cap(const plain_row *row) {
  const tv_attention *attention = row->attention;
  for (int64_t key = 0; key < row->keys; key++) {
    row->scores[key] *= attention->options.scale;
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

// C = A B, where A and C are float64 and have a row for each query.
static void multiply(const plain_block *block, tv_gemm gemm) {
  const tv_span columns = {0, gemm.columns};
  gemm.kernel = block->job->cut.kernel;
  gemm.rows = tv_span_length(block->queries);
  gemm.team = block->job->call->team;
  tv_gemm_pack(gemm.kernel, &gemm.b, (tv_span){0, gemm.depth}, columns, block->scratch);
  gemm.b = (tv_gemm_matrix){.layout = TV_GEMM_PANELS, .data = block->scratch};
  tv_gemm_run_part(&gemm, (tv_span){0, gemm.rows}, columns);
}

// scores = Q K^T
static void score(const plain_block *block) {
  const tv_attention *attention = block->job->attention;
  const plain_cut *cut = &block->job->cut;
  double *queries = (double *)(block->scratch + cut->queries_at);
  for (int64_t query = block->queries.first; cut->depth > 0 && query < block->queries.end; query++) {
    tv_cpu_convert(cut->depth, attention->query->dtype,
                   tv_attention_address(attention, attention->query, block->head, query), TV_FLOAT64,
                   queries + (query - block->queries.first) * cut->depth);
  }
  for (int64_t key = 0; key < cut->keys && !tv_pace_stops(block->pace, CHUNK_KEYS * cut->depth);
       key += CHUNK_KEYS) {
    const void *keys = tv_attention_address(attention, attention->key, block->head, key);
    multiply(block, (tv_gemm){.columns = tv_min(cut->keys - key, CHUNK_KEYS),
                              .depth = cut->depth,
                              .a = {TV_FLOAT64, queries, {cut->depth, NULL}},
                              .b = tv_gemm_strided(attention->key->dtype, keys, 1,
                                                   tv_stride_from_end(attention->key, 2)),
                              .c = {TV_FLOAT64, block->scores + key, {cut->keys, NULL}}});
  }
}

// Y = weights V, over the keys that count.
static void sum_values(const plain_block *block) {
  const tv_attention *attention = block->job->attention;
  const plain_cut *cut = &block->job->cut;
  const tv_key_extent extent = tv_attention_extent(attention, block->head);
  const int64_t count = tv_span_length(block->queries) * cut->value_depth;
  double *sums = (double *)(block->scratch + cut->sums_at);
  tv_sum *totals = memset(block->scratch + cut->totals_at, 0, (size_t)count * sizeof(tv_sum));
  for (int64_t key = tv_attention_first_key(attention, extent);
       key < extent.count && !tv_pace_stops(block->pace, CHUNK_KEYS * count); key += CHUNK_KEYS) {
    const void *values = tv_attention_address(attention, attention->value, block->head, key);
    multiply(block, (tv_gemm){.columns = cut->value_depth,
                              .depth = tv_min(extent.count - key, CHUNK_KEYS),
                              .a = {TV_FLOAT64, block->scores + key, {cut->keys, NULL}},
                              .b = tv_gemm_strided(attention->value->dtype, values,
                                                   tv_stride_from_end(attention->value, 2), 1),
                              .c = {TV_FLOAT64, sums, {cut->value_depth, NULL}}});
    for (int64_t i = 0; i < count; i++) {
      tv_sum_add(&totals[i], sums[i]);
    }
  }
  for (int64_t i = 0; i < count; i++) {
    sums[i] = tv_sum_value(totals[i]);
  }
  for (int64_t query = block->queries.first; query < block->queries.end; query++, sums += cut->value_depth) {
    tv_cpu_convert(cut->value_depth, TV_FLOAT64, sums, attention->output->dtype,
                   tv_attention_address(attention, attention->output, block->head, query));
  }
}

static void attend_blocks(void *context, int64_t begin, int64_t end, int worker) {
  const plain_job *job = context;
  const plain_cut *cut = &job->cut;
  const int64_t queries = tv_size_from_end(job->attention->output, 2);
  char *scratch = tv_call_worker_scratch(job->call, worker);
  tv_pace pace = {.team = job->call->team};
  for (int64_t task = begin; task < end && !tv_pace_stops(&pace, 1); task++) {
    const plain_block block = {job,
                               task / cut->blocks,
                               tv_span_part(queries, 1, cut->blocks, task % cut->blocks),
                               scratch,
                               (double *)(scratch + cut->scores_at),
                               &pace};
    score(&block);
    plain_row row = {job->attention, block.head, block.queries.first, cut->keys, block.scores, &pace};
    for (; row.query < block.queries.end; row.query++, row.scores += cut->keys) {
      scale_and_cap(&row);
      apply_masks(&row);
      weigh(&row);
    }
    if (cut->value_depth > 0) {
      sum_values(&block);
    }
  }
}

void tv_attend_plain(const tv_call *call, const tv_attention *attention) {
  const tv_tensor *output = attention->output;
  plain_job job = {call, attention, cut_work(attention)};
  const int64_t scores = tv_min(tv_size_from_end(output, 2), BLOCK_QUERIES) * tv_min(job.cut.keys, INT32_MAX);
  const int64_t cost =
      scores * tv_min(POWER_COST + (job.cut.depth + job.cut.value_depth) / job.cut.kernel->lanes, INT16_MAX);
  tv_parallel_range(call->team, tv_dims_product(output->dims, 0, output->rank - 2) * job.cut.blocks, cost,
                    attend_blocks, &job);
}
