// Cuts attention into tasks for cpu/micro/attention.h: for each head, panels of queries.
#include <string.h>

#include "base/memory.h"
#include "cpu/attention/attend_tasks.h"
#include "cpu/common/convert.h"
#include "cpu/common/movement.h"
#include "cpu/common/real.h"
#include "cpu/common/staging.h"
#include "cpu/matmul/batched.h"
#include "cpu/micro/row_map.h"
#include "cpu/simd/compiler.h"

enum {
  LANES_PER_ROW = 3,           // a single query takes about as long as this many lanes of a panel
  MIN_STAGED_PANELS = 6,       // fewer would not repay the copy
  MAX_STAGED_BYTES = 4 << 20,  // for each thread
  STAGING_ROWS_AHEAD = 8,      // are prefetched
  LINE_FLOATS = TV_ALIGNMENT / sizeof(float),
};

// Heads that lie side by side have rows far apart, which fall into few of the caches' sets. Where many panels
// read a head, a thread first copies its keys and values into rows of an odd number of lines.
typedef struct staged_head {
  const void *keys;  // where they came from, or NULL
  const void *values;
  int64_t key_count;
  _Alignas(TV_ALIGNMENT) float rows[];
} staged_head;

// It ends a thread's scratch.
static size_t staged_bytes(const tv_attention *attention) {
  const int64_t strides = tv_spread_stride(tv_size_from_end(attention->query, 1)) +
                          tv_spread_stride(tv_size_from_end(attention->output, 1));
  return sizeof(staged_head) + (size_t)(tv_size_from_end(attention->value, 2) * strides) * sizeof(float);
}

static bool has_gaps(const tv_tensor *tensor) {
  return tv_stride_from_end(tensor, 2) > tv_size_from_end(tensor, 1);
}

static bool has_narrow_cache(const tv_attention *attention) {
  return attention->key->dtype != TV_FLOAT32 || attention->value->dtype != TV_FLOAT32;
}

static bool stages_heads(const tv_gemm_kernel *kernel, const tv_attention *attention) {
  return !has_narrow_cache(attention) && (has_gaps(attention->key) || has_gaps(attention->value)) &&
         tv_size_from_end(attention->output, 2) >= (int64_t)MIN_STAGED_PANELS * kernel->small_width &&
         staged_bytes(attention) <= MAX_STAGED_BYTES;
}

size_t tv_attention_room_bytes(const tv_attention *attention, int64_t queries) {
  return tv_staging_bytes(attention->query, TV_FLOAT32, queries * tv_size_from_end(attention->query, 1)) +
         tv_staging_bytes(attention->output, TV_FLOAT32, queries * tv_size_from_end(attention->output, 1));
}

// The microkernel's part of a thread's scratch.
static size_t microkernel_bytes(const tv_gemm_kernel *kernel, const tv_attention *attention) {
  const int64_t block_keys = tv_micro_get()->attention->block_keys;
  const int64_t value_depth = tv_size_from_end(attention->output, 1);
  const int64_t rows = block_keys + tv_round_up(tv_size_from_end(attention->query, 1), kernel->lanes) +
                       2 * tv_round_up(value_depth, kernel->lanes);
  const int64_t converted = has_narrow_cache(attention)
                                ? block_keys * tv_max(tv_size_from_end(attention->query, 1), value_depth)
                                : 0;
  return (size_t)tv_round_up(rows * kernel->small_width + converted, LINE_FLOATS) * sizeof(float);
}

static size_t panel_bytes(const tv_gemm_kernel *kernel, const tv_attention *attention) {
  return microkernel_bytes(kernel, attention) + tv_attention_room_bytes(attention, kernel->small_width);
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
  if (attention->is_plain) {
    resize->worker_scratch_bytes = tv_attend_plain_bytes(attention);
    resize->algorithm = "plain attention";
  } else if (goes_by_rows(micro, tv_size_from_end(output, 2))) {
    tv_attend_rows_resize(resize, attention);
    resize->algorithm = "attention by rows";
  } else {
    const tv_gemm_kernel *kernel = choose_kernel(attention);
    resize->worker_scratch_bytes =
        panel_bytes(kernel, attention) + (stages_heads(kernel, attention) ? staged_bytes(attention) : 0);
    resize->algorithm = kernel->a == TV_BFLOAT16 ? "tiled attention, native bfloat16" : "tiled attention";
  }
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
  int64_t queries;
  int64_t parts;  // of each head's queries
  int64_t tasks;
  bool stages;
} attend_job;

void *tv_attention_address(const tv_attention *attention, const tv_tensor *tensor, int64_t head,
                           int64_t row) {
  return tv_real_address(tensor->data, tensor->dtype,
                         tv_attention_offset(attention, tensor, head) + row * tv_stride_from_end(tensor, 2));
}

static tv_attention_rows head_rows(const tv_attention *attention, const tv_tensor *tensor, int64_t head,
                                   int64_t row) {
  const int64_t size = tensor->dtype == TV_FLOAT32 ? sizeof(float) : sizeof(uint16_t);
  return (tv_attention_rows){tv_attention_address(attention, tensor, head, row),
                             tv_stride_from_end(tensor, 2) * size, tensor->dtype};
}

tv_attention_head tv_attention_describe(const tv_attention *attention, int64_t head, int64_t first,
                                        int64_t end) {
  const tv_key_extent extent = tv_attention_extent(attention, head);
  tv_attention_head result = {
      .query_count = end - first,
      .first_key = tv_attention_first_key(attention, extent),
      .key_count = extent.count,
      .depth = tv_size_from_end(attention->query, 1),
      .value_depth = tv_size_from_end(attention->output, 1),
      .queries = head_rows(attention, attention->query, head, first),
      .keys = head_rows(attention, attention->key, head, 0),
      .values = head_rows(attention, attention->value, head, 0),
      .output = tv_attention_address(attention, attention->output, head, first),
      .output_stride = tv_stride_from_end(attention->output, 2),
      .band_first = extent.position + first - attention->options.left_window,
      .band_end = extent.position + first + attention->options.right_window + 1,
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
    const int64_t offset = tv_attention_offset(attention, mask->tensor, head) + first * stride;
    const char *data = (char *)mask->tensor->data + offset * (int64_t)tv_dtype_size(mask->tensor->dtype);
    result.masks[index] = (tv_attention_mask){
        mask->kind, attention->options.hides_by_adding, mask->fill, mask->tensor->dtype, data,
        stride,     tv_stride_from_end(mask->tensor, 1)};
  }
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
static tv_span queries_of(const attend_job *job, int64_t task) {
  return tv_span_part(job->queries, job->kernel->lanes, job->parts, task % job->parts);
}

static tv_attention_head describe_task(const attend_job *job, int64_t task) {
  const tv_span queries = queries_of(job, task);
  return tv_attention_describe(job->attention, task / job->parts, queries.first, queries.end);
}

static staged_head *staged_by(const attend_job *job, int worker) {
  return (staged_head *)((char *)tv_call_worker_scratch(job->call, worker) +
                         panel_bytes(job->kernel, job->attention));
}

static void stage_rows(tv_attention_rows source, int64_t count, int64_t floats, float *target) {
  for (int64_t row = 0; row < count; row++) {
    for (int64_t line = 0; line < floats; line += LINE_FLOATS) {
      tv_prefetch((uintptr_t)source.data + (uintptr_t)((row + STAGING_ROWS_AHEAD) * source.stride) +
                  (uintptr_t)line * sizeof(float));
    }
    memcpy(target + row * tv_spread_stride(floats), tv_attention_row(source, row),
           (size_t)floats * sizeof(float));
  }
}

static void stage_head(tv_attention_head *head, staged_head *staged) {
  float *values = staged->rows + head->key_count * tv_spread_stride(head->depth);
  if (staged->keys != head->keys.data || staged->values != head->values.data ||
      staged->key_count != head->key_count) {
    stage_rows(head->keys, head->key_count, head->depth, staged->rows);
    stage_rows(head->values, head->key_count, head->value_depth, values);
    *staged = (staged_head){head->keys.data, head->values.data, head->key_count};
  }
  head->keys.data = head->next_keys = staged->rows;
  head->values.data = head->next_values = values;
  head->keys.stride = tv_spread_stride(head->depth) * (int64_t)sizeof(float);
  head->values.stride = tv_spread_stride(head->value_depth) * (int64_t)sizeof(float);
}

static void attend_parts(void *context, int64_t begin, int64_t end, int worker) {
  const attend_job *job = context;
  const tv_micro_attention *kernels = tv_micro_get()->attention;
  void *scratch = tv_call_worker_scratch(job->call, worker);
  float *room = (float *)((char *)scratch + microkernel_bytes(job->kernel, job->attention));
  tv_attention_head next = describe_task(job, begin);
  tv_attention_keys unchecked = {0, 0};
  for (int64_t task = begin; task < end; task++) {
    tv_attention_head head = next;
    if (task == begin || task % job->parts == 0) {
      unchecked = (tv_attention_keys){head.first_key, head.key_count};
    }
    next = describe_task(job, tv_min(task + 1, job->tasks - 1));
    head.next_queries = next.queries.data;
    head.next_query_count = next.query_count;
    head.next_keys = next.keys.data;
    head.next_values = next.values.data;
    if (job->stages) {
      stage_head(&head, staged_by(job, worker));
    }
    head.kernel = job->kernel;
    tv_attention_stage(job->attention, &head, room);
    kernels->attend_panel(&head, &unchecked, scratch);
    tv_attention_deliver(job->attention, &head, task / job->parts, queries_of(job, task).first);
  }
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
  job.tasks = tv_dims_product(output->dims, 0, output->rank - 2) * job.parts;
  // A cache may lie otherwise now than when the scratch was sized.
  job.stages = stages_heads(job.kernel, attention) &&
               call->worker_scratch_stride >= panel_bytes(job.kernel, attention) + staged_bytes(attention);
  for (int worker = 0; job.stages && worker < tv_team_size(call->team); worker++) {
    *staged_by(&job, worker) = (staged_head){0};
  }
  const int64_t depths = tv_size_from_end(attention->query, 1) + tv_size_from_end(output, 1);
  const int64_t cost = tv_min(tv_size_from_end(attention->value, 2), INT32_MAX) * tv_min(depths, INT16_MAX) *
                       tv_divide_up(job.queries / job.parts, job.kernel->lanes / 2);
  tv_parallel_range(call->team, job.tasks, cost, attend_parts, &job);
}
