// Paged attention for a few new tokens, which is bound by reading the pages.
//
// A task takes some pages of one head of keys, stores the new tokens that belong there, and attends with all
// the queries that share the head. The cut depends on the sequence's own length alone, so its result is the
// same in any batch and on any number of threads.
#include "cpu/attention/attend_tasks.h"
#include "cpu/attention/paged.h"
#include "cpu/micro/micro.h"

enum { LEAST_PART_PAGES = 4 };

typedef struct rows_job {
  const tv_paged_attention_job *paged;
  int64_t fresh;
  int64_t rows;   // that share a head of keys: each query of each of its heads
  int64_t parts;  // at most, into which a head's keys are cut
  int64_t partial_bytes;
  char *partials;
} rows_job;

static int64_t most_parts(int64_t shared_heads) {
  return tv_divide_up(TV_ATTENTION_MAX_PARTS, shared_heads);
}

static int64_t partial_bytes(int64_t value_depth) {
  return (int64_t)sizeof(tv_attention_partial) +
         tv_round_up(value_depth * (int64_t)sizeof(float), TV_ALIGNMENT);
}

size_t tv_paged_rows_bytes(const tv_tensor *output, int64_t shared_heads) {
  return (size_t)(tv_dims_product(output->dims, 0, 3) * most_parts(shared_heads) *
                  partial_bytes(output->dims[3]));
}

// The keys that any new token sees, and the pages that have them.
typedef struct key_cut {
  tv_attention_keys keys;
  int64_t first_page;
  int64_t pages;
  int64_t parts;
} key_cut;

static key_cut cut_keys(const rows_job *job, int64_t sequence) {
  const int64_t past = job->paged->call->paged->sequences[sequence].past;
  key_cut cut = {.keys = {tv_max(past - job->paged->attention.options.left_window, 0), past + job->fresh}};
  cut.first_page = cut.keys.first / TV_PAGE_TOKENS;
  cut.pages = tv_divide_up(cut.keys.end, TV_PAGE_TOKENS) - cut.first_page;
  cut.parts = tv_clamp(cut.pages / LEAST_PART_PAGES, 1, job->parts);
  return cut;
}

// A bundle is one head of keys of one sequence.
static tv_page_span span_of(const rows_job *job, int64_t bundle, const key_cut *cut, int64_t part) {
  const int64_t heads = job->paged->layer->heads;
  const int64_t first = (cut->first_page + cut->pages * part / cut->parts) * TV_PAGE_TOKENS;
  const int64_t end = (cut->first_page + cut->pages * (part + 1) / cut->parts) * TV_PAGE_TOKENS;
  return tv_paged_span(job->paged, bundle / heads, bundle % heads,
                       (tv_attention_keys){tv_max(first, cut->keys.first), tv_min(end, cut->keys.end)});
}

static tv_attention_partial *partial_of(const rows_job *job, int64_t bundle, int64_t row, int64_t part) {
  return (tv_attention_partial *)(job->partials +
                                  ((bundle * job->parts + part) * job->rows + row) * job->partial_bytes);
}

static tv_attention_head describe_row(const rows_job *job, const tv_attention *attention, int64_t row) {
  return tv_attention_describe(attention, row / job->fresh, row % job->fresh, row % job->fresh + 1);
}

static void merge_row(const rows_job *job, tv_attention_head *head, int64_t bundle, int64_t row,
                      int64_t parts) {
  tv_attention_partial *partials[TV_ATTENTION_MAX_PARTS];
  for (int part = 0; part < parts; part++) {
    partials[part] = partial_of(job, bundle, row, part);
  }
  head->key_count = 0;  // Its own rows have no data.
  (void)tv_micro_get()->attention->merge_row(head, partials, (int)parts);
}

static void attend_part(const rows_job *job, int64_t bundle, const key_cut *cut, int64_t part) {
  const tv_paged_attention_job *paged = job->paged;
  const int64_t sequence = bundle / paged->layer->heads;
  const int64_t head = bundle % paged->layer->heads;
  const tv_page_span span = span_of(job, bundle, cut, part);
  const bool is_last = part + 1 == cut->parts;
  const tv_page_span next =
      span_of(job, bundle + (is_last && head + 1 < paged->layer->heads), cut, is_last ? 0 : part + 1);
  tv_paged_store(paged, sequence, head, span);
  tv_sequence_attention own;
  tv_paged_describe(paged, sequence, head, 1, &own);
  for (int64_t first = 0; first < job->rows; first += TV_ATTENTION_MAX_ROWS) {
    const int count = (int)tv_min(job->rows - first, TV_ATTENTION_MAX_ROWS);
    tv_attention_head heads[TV_ATTENTION_MAX_ROWS];
    tv_attention_partial *partials[TV_ATTENTION_MAX_ROWS];
    for (int index = 0; index < count; index++) {
      heads[index] = describe_row(job, &own.attention, first + index);
      partials[index] = partial_of(job, bundle, first + index, part);
    }
    tv_micro_get()->pages->attend(&span, heads, count, tv_page_span_tile(&next, next.keys.first), partials);
    for (int index = 0; cut->parts == 1 && index < count; index++) {
      merge_row(job, &heads[index], bundle, first + index, 1);
    }
  }
}

// Every bundle has as many tasks as the one with the most parts.
typedef struct part_loop {
  const rows_job *job;
  int64_t tasks_each;
} part_loop;

static void attend_parts(void *context, int64_t begin, int64_t end, int worker) {
  (void)worker;
  const part_loop *loop = context;
  for (int64_t task = begin; task < end; task++) {
    const int64_t bundle = task / loop->tasks_each;
    const key_cut cut = cut_keys(loop->job, bundle / loop->job->paged->layer->heads);
    if (task % loop->tasks_each < cut.parts) {
      attend_part(loop->job, bundle, &cut, task % loop->tasks_each);
    }
  }
}

static void merge_bundles(void *context, int64_t begin, int64_t end, int worker) {
  (void)worker;
  const rows_job *job = context;
  const int64_t heads = job->paged->layer->heads;
  for (int64_t bundle = begin; bundle < end; bundle++) {
    const key_cut cut = cut_keys(job, bundle / heads);
    tv_sequence_attention own;
    tv_paged_describe(job->paged, bundle / heads, bundle % heads, 1, &own);
    for (int64_t row = 0; cut.parts > 1 && row < job->rows; row++) {
      tv_attention_head head = describe_row(job, &own.attention, row);
      merge_row(job, &head, bundle, row, cut.parts);
    }
  }
}

void tv_paged_attend_rows(const tv_paged_attention_job *job, char *scratch) {
  const tv_page_layer *layer = job->layer;
  const tv_paged_batch *batch = job->call->paged;
  rows_job rows = {.paged = job,
                   .fresh = batch->fresh,
                   .rows = job->attention.query->dims[1] / layer->heads * batch->fresh,
                   .parts = most_parts(layer->heads),
                   .partial_bytes = partial_bytes(layer->value_depth),
                   .partials = scratch};
  part_loop loop = {&rows, 1};
  int64_t pages = 0;
  for (int64_t sequence = 0; sequence < batch->count; sequence++) {
    const key_cut cut = cut_keys(&rows, sequence);
    loop.tasks_each = tv_max(loop.tasks_each, cut.parts);
    pages = tv_max(pages, cut.pages);
  }
  const int64_t bundles = batch->count * layer->heads;
  tv_parallel_range(job->call->team, bundles * loop.tasks_each,
                    pages / loop.tasks_each * tv_tile_bytes(layer), attend_parts, &loop);
  if (loop.tasks_each > 1) {
    tv_parallel_range(job->call->team, bundles, rows.rows * loop.tasks_each * layer->value_depth,
                      merge_bundles, &rows);
  }
}
