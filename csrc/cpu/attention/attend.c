// Cuts attention into tasks for cpu/micro/attention.h: for each head, panels of queries.
#include <string.h>

#include "base/memory.h"
#include "cpu/attention/attend_copies.h"
#include "cpu/attention/attend_tasks.h"
#include "cpu/common/convert.h"
#include "cpu/common/movement.h"
#include "cpu/common/real.h"
#include "cpu/common/staging.h"
#include "cpu/matmul/batched.h"

enum {
  LANES_PER_ROW = 3,         // a single query takes about as long as this many lanes of a panel
  MAX_FETCHED_BIASES = 512,  // of each query
  LINE_FLOATS = TV_ALIGNMENT / sizeof(float),
};

bool tv_attention_has_narrow_cache(const tv_attention *attention) {
  return attention->key->dtype != TV_FLOAT32 || attention->value->dtype != TV_FLOAT32;
}

size_t tv_attention_room_bytes(const tv_attention *attention, int64_t queries) {
  return tv_staging_bytes(attention->query, TV_FLOAT32, queries * tv_size_from_end(attention->query, 1)) +
         tv_staging_bytes(attention->output, TV_FLOAT32, queries * tv_size_from_end(attention->output, 1));
}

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

// A thread keeps the survey of each part of the queries, for the next heads that have the same masks.
typedef struct kept_survey {
  int64_t heads;  // which run of such heads it is for, counted from 1
  tv_attention_survey survey;
} kept_survey;

// How a thread's scratch is divided, in bytes. The microkernel's part comes first.
typedef struct worker_layout {
  size_t room;
  size_t surveys;
  size_t copy;
  size_t end;
} worker_layout;

static worker_layout lay_out_worker(const tv_attention *attention, const tv_gemm_kernel *kernel,
                                    const tv_attention_integers *integers) {
  const int64_t parts = tv_divide_up(tv_size_from_end(attention->output, 2), kernel->small_width);
  worker_layout layout = {.room = microkernel_bytes(kernel, attention)};
  layout.surveys = layout.room + tv_attention_room_bytes(attention, kernel->small_width);
  layout.copy = layout.surveys + (size_t)tv_round_up(parts * (int64_t)sizeof(kept_survey), TV_ALIGNMENT);
  layout.end = layout.copy + tv_head_copy_bytes(attention, kernel, integers);
  return layout;
}

static bool goes_by_rows(const tv_micro *micro, int64_t queries) {
  return queries * LANES_PER_ROW <= micro->width;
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

size_t tv_attend_resize(tv_resize *resize, const tv_attention *attention) {
  const tv_micro *micro = tv_micro_get();
  const tv_tensor *output = attention->output;
  const int64_t keys = tv_size_from_end(attention->value, 2);
  const int64_t depth = tv_size_from_end(attention->query, 1);
  const int64_t value_depth = tv_size_from_end(output, 1);
  const size_t offset = resize->scratch_bytes =
      (size_t)tv_round_up((int64_t)resize->scratch_bytes, TV_ALIGNMENT);
  const char *not_int8 = NULL;
  if (attention->is_plain) {
    resize->worker_scratch_bytes = tv_attend_plain_bytes(attention);
    resize->algorithm = "plain attention";
    not_int8 = "not int8: its scores are an output, or its values are float64";
  } else if (goes_by_rows(micro, tv_size_from_end(output, 2))) {
    tv_attend_rows_resize(resize, attention);
    resize->algorithm = "attention by rows";
    not_int8 = "not int8: so few queries read the floats faster than they could round them";
  } else {
    const tv_gemm_kernel *kernel = choose_kernel(attention);
    const tv_attention_integers *integers = tv_attention_choose_integers(attention);
    resize->worker_scratch_bytes = lay_out_worker(attention, kernel, integers).end;
    resize->algorithm = integers != NULL           ? integers->name
                        : kernel->a == TV_BFLOAT16 ? "tiled attention, native bfloat16"
                                                   : "tiled attention";
    not_int8 = integers == NULL ? tv_attention_integers_obstacle(attention) : NULL;
  }
  resize->not_int8 = attention->may_round ? not_int8 : NULL;
  resize->flops = 2 * (double)tv_dims_product(output->dims, 0, output->rank - 1) * (double)keys *
                  (double)(depth + value_depth);
  return offset;
}

void tv_resize_ask_dense_rows(tv_resize *resize, int input) {
  tv_tensor *tensor = input < resize->input_count ? resize->inputs[input] : NULL;
  if (tensor != NULL && tv_size_from_end(tensor, 1) > 1 && tv_stride_from_end(tensor, 1) != 1) {
    tv_tensor_set_order(tensor, tv_order_row_major());
  }
}

int64_t tv_attention_offset(const tv_attention *attention, const tv_tensor *tensor, int64_t head) {
  int64_t offset = 0;
  for (int place = 3; head > 0; place++) {
    const int64_t size = tv_size_from_end(attention->output, place);
    const int64_t own = tv_size_from_end(tensor, place);
    const int64_t index = head % size;
    offset += (own == size ? index : index / (size / own)) * tv_stride_from_end(tensor, place);
    head /= size;
  }
  return offset;
}

int64_t tv_attention_shared_heads(const tv_attention *attention) {
  const int64_t heads = tv_size_from_end(attention->key, 3);
  return heads == tv_size_from_end(attention->value, 3) ? heads : tv_size_from_end(attention->output, 3);
}

tv_key_extent tv_attention_extent(const tv_attention *attention, int64_t head) {
  tv_key_extent extent = attention->extents != NULL
                             ? attention->extents[head / tv_size_from_end(attention->output, 3)]
                             : attention->extent;
  extent.count = tv_clamp(extent.count, 0, tv_size_from_end(attention->value, 2));
  return extent;
}

int64_t tv_attention_first_key(const tv_attention *attention, tv_key_extent extent) {
  return tv_clamp(extent.position - attention->options.left_window, 0, extent.count);
}

tv_tensor tv_heads_view(const tv_tensor *tensor, int64_t heads) {
  tv_tensor view = *tensor;
  if (tensor->rank == 3) {
    const int64_t depth = tensor->dims[2] / heads;
    view.rank = 4;
    view.dims[1] = heads;
    view.dims[2] = tensor->dims[1];
    view.dims[3] = depth;
    view.strides[1] = depth * tensor->strides[2];
    view.strides[2] = tensor->strides[1];
    view.strides[3] = tensor->strides[2];
  }
  return view;
}

void tv_cache_carry(const tv_tensor *past, const tv_tensor *present, tv_team *team) {
  const tv_tensor start = tv_narrowed(present, 2, 0, past->dims[2]);
  if (start.data != past->data || !tv_tensor_same_layout(past, &start)) {
    tv_tensor_copy(past, &start, team);
  }
}

typedef struct attend_job {
  const tv_call *call;
  const tv_attention *attention;
  const tv_gemm_kernel *kernel;
  const tv_attention_integers *integers;  // or NULL
  int64_t queries;
  int64_t parts;  // of each head's queries
  int64_t heads;
  int64_t sharing_heads;  // consecutive ones that have the same masks
  worker_layout layout;
  bool copies;
} attend_job;

void *tv_attention_address(const tv_attention *attention, const tv_tensor *tensor, int64_t head,
                           int64_t row) {
  return tv_real_address(tensor->data, tensor->dtype,
                         tv_attention_offset(attention, tensor, head) + row * tv_stride_from_end(tensor, 2));
}

static tv_attention_rows head_rows(const tv_attention *attention, const tv_tensor *tensor, int64_t head) {
  const int64_t size = tensor->dtype == TV_FLOAT32 ? sizeof(float) : sizeof(uint16_t);
  return (tv_attention_rows){tv_attention_address(attention, tensor, head, 0),
                             tv_stride_from_end(tensor, 2) * size, tensor->dtype};
}

// Leaves only some of the head's queries.
static void take_queries(const tv_attention *attention, tv_attention_head *head, tv_span queries) {
  head->query_count = queries.end - queries.first;
  head->queries.data = tv_attention_row(head->queries, queries.first);
  head->output = tv_real_address(head->output, attention->output->dtype, queries.first * head->output_stride);
  head->band_first += queries.first;
  head->band_end += queries.first;
  for (tv_attention_mask *mask = head->masks; mask < head->masks + head->mask_count; mask++) {
    mask->data =
        (const char *)mask->data + queries.first * mask->query_stride * (int64_t)tv_dtype_size(mask->dtype);
  }
}

tv_attention_head tv_attention_describe(const tv_attention *attention, int64_t head, int64_t first,
                                        int64_t end) {
  const tv_key_extent extent = tv_attention_extent(attention, head);
  tv_attention_head result = {
      .first_key = tv_attention_first_key(attention, extent),
      .key_count = extent.count,
      .depth = tv_size_from_end(attention->query, 1),
      .value_depth = tv_size_from_end(attention->output, 1),
      .queries = head_rows(attention, attention->query, head),
      .keys = head_rows(attention, attention->key, head),
      .values = head_rows(attention, attention->value, head),
      .output = tv_attention_address(attention, attention->output, head, 0),
      .output_stride = tv_stride_from_end(attention->output, 2),
      .band_first = extent.position - attention->options.left_window,
      .band_end = extent.position + attention->options.right_window + 1,
      .band_adds = attention->options.hides_by_adding,
      .scale = (float)attention->options.scale,
      .softcap = attention->options.softcap,
      .sink = attention->sinks ? attention->sinks[head % tv_size_from_end(attention->output, 3)] : -INFINITY,
      .mask_count = attention->mask_count,
      // A sum over no keys at all is zero.
      .guard = extent.count > 0 ? attention->options.guard : TV_GUARD_ALL,
  };
  for (int index = 0; index < attention->mask_count; index++) {
    const tv_score_mask *mask = &attention->masks[index];
    const int64_t stride = tv_stride_from_end(mask->tensor, 2);
    const int64_t offset = tv_attention_offset(attention, mask->tensor, head);
    const char *data = (char *)mask->tensor->data + offset * (int64_t)tv_dtype_size(mask->tensor->dtype);
    result.masks[index] = (tv_attention_mask){
        mask->kind, attention->options.hides_by_adding, mask->fill, mask->tensor->dtype, data,
        stride,     tv_stride_from_end(mask->tensor, 1)};
  }
  take_queries(attention, &result, (tv_span){first, end});
  return result;
}

void tv_attention_stage(const tv_attention *attention, tv_attention_head *head, float *room) {
  if (attention->output->dtype != TV_FLOAT32) {
    head->output = room;
    head->output_stride = head->value_depth;
    room += head->query_count * head->value_depth;
  }
  if (head->queries.dtype != (head->kernel != NULL ? head->kernel->a : TV_FLOAT32)) {
    for (int64_t query = 0; query < head->query_count; query++) {
      tv_cpu_convert(head->depth, head->queries.dtype, tv_attention_row(head->queries, query), TV_FLOAT32,
                     room + query * head->depth);
    }
    head->queries = (tv_attention_rows){room, head->depth * (int64_t)sizeof(float), TV_FLOAT32};
    head->next_query_count = 0;
  }
}

void tv_attention_deliver(const tv_attention *attention, const tv_attention_head *head, int64_t index,
                          int64_t first) {
  for (int64_t query = 0; attention->output->dtype != TV_FLOAT32 && query < head->query_count; query++) {
    tv_cpu_convert(head->value_depth, TV_FLOAT32, head->output + query * head->output_stride,
                   attention->output->dtype,
                   tv_attention_address(attention, attention->output, index, first + query));
  }
}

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
      span.end - span.first};
}

// A panel fetches its own output, the next one's queries and biases, and its share of the next head's keys
// and values.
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
  for (int index = 0; job->sharing_heads == 1 && index < next_panel->mask_count; index++) {
    const tv_attention_mask *mask = &next_panel->masks[index];
    const tv_attention_rows rows = {mask->data, mask->query_stride * (int64_t)tv_dtype_size(mask->dtype),
                                    mask->dtype};
    if (mask->query_stride != 0 && mask->key_stride != 0) {
      fetch_rows(fetches, rows, queries, tv_min(next_panel->key_count, MAX_FETCHED_BIASES));
    }
  }
  fetch_rows(fetches, next_panel->queries, queries, panel->depth);
  const tv_attention_rows output = {panel->output, panel->output_stride * (int64_t)sizeof(float), TV_FLOAT32};
  fetch_rows(fetches, output, (tv_span){0, panel->query_count}, panel->value_depth);
}

// Some parts of one head.
static void attend_head(const attend_job *job, int worker, int64_t index, tv_span parts,
                        const tv_attention_head *head, const tv_attention_head *next_head) {
  const tv_micro_attention *kernels = tv_micro_get()->attention;
  kept_survey *surveys = worker_memory(job, worker, job->layout.surveys);
  const int64_t sharing_run = index / job->sharing_heads + 1;
  tv_attention_keys unchecked = {head->first_key, head->key_count};
  tv_attention_head next = *head;
  take_queries(job->attention, &next, queries_of(job, parts.first));
  for (int64_t part = parts.first, query = queries_of(job, part).first; part < parts.end; part++) {
    tv_attention_head panel = next;
    const bool is_last = part + 1 == job->parts;
    next = is_last ? *next_head : *head;
    take_queries(job->attention, &next, queries_of(job, is_last ? 0 : part + 1));
    panel.next_queries = next.queries.data;
    panel.next_query_count = next.query_count;
    panel.next_keys = next.keys.data;
    panel.next_values = next.values.data;
    if (job->copies) {
      tv_head_copy_use(worker_memory(job, worker, job->layout.copy), job->integers, &panel);
    }
    tv_attention_stage(job->attention, &panel, worker_memory(job, worker, job->layout.room));
    tv_attention_fetches fetches;
    if (panel.integers != NULL) {
      panel.fetches = &fetches;
      plan_fetches(job, part, &panel, &next, next_head);
    }
    if (surveys[part].heads != sharing_run) {
      surveys[part] = (kept_survey){sharing_run, kernels->survey(&panel)};
    }
    kernels->attend_panel(&panel, &surveys[part].survey, &unchecked, worker_memory(job, worker, 0));
    tv_attention_deliver(job->attention, &panel, index, query);
    query += panel.query_count;
  }
}

static void attend_parts(void *context, int64_t begin, int64_t end, int worker) {
  const attend_job *job = context;
  tv_attention_head next = describe_head(job, begin / job->parts);
  for (int64_t index = begin / job->parts; index * job->parts < end; index++) {
    const tv_attention_head head = next;
    next = describe_head(job, index + 1);
    const int64_t first = index * job->parts;
    attend_head(job, worker, index, (tv_span){tv_max(begin - first, 0), tv_min(end - first, job->parts)},
                &head, &next);
  }
}

static int64_t count_sharing_heads(const tv_attention *attention) {
  for (int index = 0; index < attention->mask_count; index++) {
    if (tv_stride_from_end(attention->masks[index].tensor, 3) != 0) {
      return 1;
    }
  }
  return tv_size_from_end(attention->output, 3);
}

void tv_attend(const tv_call *call, const tv_attention *attention) {
  const tv_tensor *output = attention->output;
  if (tv_tensor_count(output) == 0) {
    return;
  }
  attend_job job = {.call = call, .attention = attention, .queries = tv_size_from_end(output, 2)};
  if (goes_by_rows(tv_micro_get(), job.queries)) {
    tv_attend_rows(call, attention);
    return;
  }
  job.kernel = choose_kernel(attention);
  job.parts = tv_divide_up(job.queries, job.kernel->small_width);
  job.heads = tv_dims_product(output->dims, 0, output->rank - 2);
  job.integers = tv_attention_choose_integers(attention);
  job.sharing_heads = count_sharing_heads(attention);
  job.layout = lay_out_worker(attention, job.kernel, job.integers);
  // A cache may lie otherwise now than when the scratch was sized.
  job.copies = job.layout.copy < job.layout.end && job.layout.end <= call->worker_scratch_stride;
  for (int worker = 0; worker < tv_team_size(call->team); worker++) {
    memset(worker_memory(&job, worker, job.layout.surveys), 0, job.layout.copy - job.layout.surveys);
    if (job.copies) {
      tv_head_copy_clear(worker_memory(&job, worker, job.layout.copy));
    }
  }
  const int64_t depths = tv_size_from_end(attention->query, 1) + tv_size_from_end(output, 1);
  const int64_t cost = tv_min(tv_size_from_end(attention->value, 2), INT32_MAX) * tv_min(depths, INT16_MAX) *
                       tv_divide_up(job.queries / job.parts, job.kernel->lanes / 2);
  tv_parallel_range(call->team, job.heads * job.parts, cost, attend_parts, &job);
}
