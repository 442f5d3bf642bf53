// Attention on many queries. A task is one panel of a head's queries.
#include "base/memory.h"
#include "cpu/attention/attend_copies.h"
#include "cpu/attention/attend_tasks.h"
#include "cpu/matmul/batched.h"
#include "cpu/micro/attention_integers.h"

enum {
  MAX_FETCHED_BIASES = 512,  // of each query
  LINE_FLOATS = TV_ALIGNMENT / sizeof(float),
};

// The microkernel's part of a thread's scratch.
static size_t microkernel_bytes(const tv_gemm_kernel *kernel, const tv_attention *attention) {
  const int64_t block_keys = TV_ATTENTION_BLOCK_KEYS;
  const int64_t value_depth = tv_size_from_end(attention->output, 1);
  const int64_t rows = block_keys + tv_round_up(tv_size_from_end(attention->query, 1), kernel->lanes) +
                       2 * tv_round_up(value_depth, kernel->lanes);
  const int64_t converted = tv_attention_has_narrow_cache(attention)
                                ? block_keys * tv_max(tv_size_from_end(attention->query, 1), value_depth)
                                : 0;
  return (size_t)tv_round_up(rows * kernel->small_width + converted, LINE_FLOATS) * sizeof(float);
}

// How a thread's scratch is divided, in bytes. The microkernel's part comes first.
typedef struct worker_layout {
  size_t room;
  size_t copy;
  size_t end;
} worker_layout;

static worker_layout lay_out_worker(const tv_attention *attention, const tv_gemm_kernel *kernel,
                                    const tv_attention_integers *integers) {
  worker_layout layout = {.room = microkernel_bytes(kernel, attention)};
  layout.copy = layout.room + tv_attention_room_bytes(attention, kernel->small_width);
  layout.end = layout.copy + tv_head_copy_bytes(attention, kernel, integers);
  return layout;
}

static bool has_whole_pairs(const tv_gemm_kernel *kernel, const tv_tensor *tensor) {
  for (int place = 2; place <= tensor->rank; place++) {
    if (tv_stride_from_end(tensor, place) % 2 != 0) {
      return false;
    }
  }
  return tensor->dtype == TV_BFLOAT16 && tv_stride_from_end(tensor, 1) == 1 &&
         tv_size_from_end(tensor, 1) % kernel->lanes == 0;
}

// For the two products of a panel.
static const tv_gemm_kernel *choose_kernel(const tv_attention *attention) {
  const tv_gemm_kernel *native = attention->may_pair && attention->query->dtype == TV_BFLOAT16
                                     ? tv_gemm_find(TV_BFLOAT16, TV_BFLOAT16, TV_GEMM_PANELS)
                                     : NULL;
  const bool suits = native != NULL && native->multiply_small != NULL &&
                     has_whole_pairs(native, attention->query) && has_whole_pairs(native, attention->key) &&
                     has_whole_pairs(native, attention->value);
  return suits ? native : tv_gemm_find(TV_FLOAT32, TV_FLOAT32, TV_GEMM_PANELS);
}

void tv_attend_panels_resize(tv_resize *resize, const tv_attention *attention) {
  const tv_tensor *output = attention->output;
  const tv_gemm_kernel *kernel = choose_kernel(attention);
  const tv_attention_integers *integers = tv_attention_choose_integers(attention);
  const int64_t parts = tv_divide_up(tv_size_from_end(output, 2), kernel->small_width);
  resize->scratch_bytes +=
      (size_t)(tv_dims_product(output->dims, 0, output->rank - 3) * parts) * sizeof(tv_attention_survey);
  resize->worker_scratch_bytes = lay_out_worker(attention, kernel, integers).end;
  resize->algorithm = integers != NULL           ? integers->name
                      : kernel->a == TV_BFLOAT16 ? "tiled attention, native bfloat16"
                                                 : "tiled attention";
}

typedef struct attend_job {
  const tv_call *call;
  const tv_attention *attention;
  const tv_gemm_kernel *kernel;
  const tv_attention_integers *integers;  // or NULL
  int64_t queries;
  int64_t parts;  // of each head's queries
  int64_t heads;
  int64_t entry_heads;           // in each entry of the batch
  tv_attention_survey *surveys;  // of each part of each entry, or NULL if each panel makes its own
  worker_layout layout;
  bool copies;
} attend_job;

// Equal panels, since one of a single vector would wait on its few sums.
static tv_span queries_of(const attend_job *job, int64_t part) {
  return tv_span_part(job->queries, job->kernel->lanes, job->parts, part);
}

// With all its queries. One past the last is the last again.
static tv_attention_head describe_head(const attend_job *job, int64_t index) {
  tv_attention_head head =
      tv_attention_describe(job->attention, tv_min(index, job->heads - 1), 0, job->queries);
  head.kernel = job->kernel;
  return head;
}

static void *worker_memory(const attend_job *job, int worker, size_t offset) {
  return (char *)tv_call_worker_scratch(job->call, worker) + offset;
}

static void fetch_rows(tv_attention_fetches *fetches, tv_attention_rows rows, tv_span span, int64_t depth) {
  const uintptr_t address = (uintptr_t)rows.data + (uintptr_t)(span.first * rows.stride);
  const uintptr_t in_line = address % TV_ALIGNMENT;
  fetches->runs[fetches->count++] = (struct tv_attention_run){
      address - in_line, rows.stride, depth * (int64_t)tv_dtype_size(rows.dtype) + (int64_t)in_line,
      span.end - span.first, false};
}

// A panel fetches its own output, the next one's biases, and its share of the next head.
static void plan_fetches(const attend_job *job, int64_t part, const tv_attention_head *panel,
                         const tv_attention_head *next_panel, const tv_attention_head *next_head) {
  tv_attention_fetches *fetches = panel->fetches;
  fetches->count = 0;
  if (next_head->keys.data != panel->keys.data) {
    const int64_t share = tv_divide_up(next_head->key_count - next_head->first_key, job->parts);
    const int64_t first = next_head->first_key + part * share;
    fetch_rows(fetches, next_head->values, (tv_span){first, first + share}, panel->value_depth);
    fetch_rows(fetches, next_head->keys, (tv_span){first, first + share}, panel->depth);
  }
  const tv_span queries = {0, next_panel->query_count};
  for (int index = 0; job->surveys == NULL && index < next_panel->mask_count; index++) {
    const tv_attention_mask *mask = &next_panel->masks[index];
    const tv_attention_rows rows = {mask->data, mask->query_stride * (int64_t)tv_dtype_size(mask->dtype),
                                    mask->dtype};
    if (mask->query_stride != 0 && mask->key_stride != 0) {
      fetch_rows(fetches, rows, queries, tv_min(next_panel->key_count, MAX_FETCHED_BIASES));
    }
  }
  fetch_rows(fetches, next_head->queries, queries_of(job, part), panel->depth);
  const tv_attention_rows output = {panel->output, panel->output_stride * (int64_t)sizeof(float), TV_FLOAT32};
  fetch_rows(fetches, output, (tv_span){0, panel->query_count}, panel->value_depth);
  fetches->runs[fetches->count - 1].is_written = true;
}

// Some parts of one head.
static void attend_head(const attend_job *job, int worker, int64_t index, tv_span parts,
                        const tv_attention_head *head, const tv_attention_head *next_head) {
  const tv_micro_attention *kernels = tv_micro_get()->attention;
  tv_attention_keys unchecked = {head->first_key, head->key_count};
  tv_attention_head next = *head;
  tv_attention_take_queries(job->attention, &next, queries_of(job, parts.first));
  for (int64_t part = parts.first, query = queries_of(job, part).first; part < parts.end; part++) {
    tv_attention_head panel = next;
    const bool is_last = part + 1 == job->parts;
    next = is_last ? *next_head : *head;
    tv_attention_take_queries(job->attention, &next, queries_of(job, is_last ? 0 : part + 1));
    panel.next_queries = next.queries.data;
    panel.next_query_count = next.query_count;
    const tv_attention_head *upcoming = job->copies && head->integers == NULL ? head : &next;
    panel.next_keys = upcoming->keys.data;
    panel.next_values = upcoming->values.data;
    tv_attention_stage(job->attention, &panel, worker_memory(job, worker, job->layout.room));
    tv_attention_fetches fetches;
    if (panel.integers != NULL) {
      panel.fetches = &fetches;
      plan_fetches(job, part, &panel, &next, next_head);
    }
    const tv_attention_survey survey = job->surveys != NULL
                                           ? job->surveys[index / job->entry_heads * job->parts + part]
                                           : kernels->survey(&panel);
    kernels->attend_panel(&panel, &survey, &unchecked, worker_memory(job, worker, 0));
    tv_attention_deliver(job->attention, &panel, index, query);
    query += panel.query_count;
  }
}

static void attend_parts(void *context, int64_t begin, int64_t end, int worker) {
  const attend_job *job = context;
  tv_attention_head next = describe_head(job, begin / job->parts);
  for (int64_t index = begin / job->parts; index * job->parts < end; index++) {
    tv_attention_head head = next;
    next = describe_head(job, index + 1);
    if (job->copies) {
      tv_head_copy_use(worker_memory(job, worker, job->layout.copy), job->attention, job->integers, &head);
    }
    const int64_t first = index * job->parts;
    attend_head(job, worker, index, (tv_span){tv_max(begin - first, 0), tv_min(end - first, job->parts)},
                &head, &next);
  }
}

static void survey_parts(void *context, int64_t begin, int64_t end, int worker) {
  (void)worker;
  const attend_job *job = context;
  for (int64_t index = begin; index < end; index++) {
    const tv_span queries = queries_of(job, index % job->parts);
    const tv_attention_head panel = tv_attention_describe(
        job->attention, index / job->parts * job->entry_heads, queries.first, queries.end);
    job->surveys[index] = tv_micro_get()->attention->survey(&panel);
  }
}

// Masks that have a row for each query, and are the same for all heads, are surveyed once.
static void share_surveys(attend_job *job) {
  const tv_attention *attention = job->attention;
  bool has_rows = false;
  bool is_shared = job->entry_heads > 1;
  for (int index = 0; index < attention->mask_count; index++) {
    has_rows |= tv_stride_from_end(attention->masks[index].tensor, 2) != 0;
    is_shared &= tv_stride_from_end(attention->masks[index].tensor, 3) == 0;
  }
  if (has_rows && is_shared) {
    job->surveys = (tv_attention_survey *)((char *)job->call->scratch + attention->scratch_offset);
    const int64_t cost =
        tv_min(tv_size_from_end(attention->value, 2), INT32_MAX) * (job->queries / job->parts);
    tv_parallel_range(job->call->team, job->heads / job->entry_heads * job->parts, cost, survey_parts, job);
  }
}

void tv_attend_panels(const tv_call *call, const tv_attention *attention) {
  const tv_tensor *output = attention->output;
  attend_job job = {.call = call, .attention = attention, .queries = tv_size_from_end(output, 2)};
  job.kernel = choose_kernel(attention);
  job.parts = tv_divide_up(job.queries, job.kernel->small_width);
  job.heads = tv_dims_product(output->dims, 0, output->rank - 2);
  job.integers = tv_attention_choose_integers(attention);
  job.entry_heads = tv_size_from_end(output, 3);
  job.layout = lay_out_worker(attention, job.kernel, job.integers);
  // A cache may lie otherwise now than when the scratch was sized.
  job.copies = job.layout.copy < job.layout.end && job.layout.end <= call->worker_scratch_stride;
  for (int worker = 0; job.copies && worker < tv_team_size(call->team); worker++) {
    tv_head_copy_clear(worker_memory(&job, worker, job.layout.copy));
  }
  share_surveys(&job);
  const int64_t depths = tv_size_from_end(attention->query, 1) + tv_size_from_end(output, 1);
  const int64_t cost = tv_min(tv_size_from_end(attention->value, 2), INT32_MAX) * tv_min(depths, INT16_MAX) *
                       tv_divide_up(job.queries / job.parts, job.kernel->lanes / 2);
  tv_parallel_range(call->team, job.heads * job.parts, cost, attend_parts, &job);
}
