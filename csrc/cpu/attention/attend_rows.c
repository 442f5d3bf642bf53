// Attention for a few queries, which is bound by reading the keys and values.
//
// The queries that share those form a bundle, so that they are read once. Where that leaves few tasks, the
// keys are cut into parts as well, whose results are merged afterwards. The cut depends on the shapes alone.
#include "cpu/attention/attend_tasks.h"
#include "cpu/matmul/batched.h"

enum {
  WANTED_TASKS = TV_ATTENTION_MAX_PARTS,
  MIN_PART_KEYS = 64,
  PART_UNIT = 16,
};

typedef struct row_cut {
  int64_t queries;
  int64_t keys;
  int64_t rows;          // in all: one for each query of each head
  int64_t sharing_rows;  // consecutive ones that read the same keys
  int64_t bundles_each;  // into which those are cut
  int64_t bundles;
  int64_t parts;
  int64_t partial_bytes;
  int64_t room_floats;  // for one row. A thread's scratch starts with a bundle's worth.
} row_cut;

static row_cut cut_rows(const tv_attention *attention) {
  const tv_tensor *output = attention->output;
  const int64_t keys = tv_size_from_end(attention->value, 2);
  row_cut cut = {.queries = tv_size_from_end(output, 2),
                 .keys = keys,
                 .rows = tv_dims_product(output->dims, 0, output->rank - 1)};
  cut.sharing_rows =
      tv_max(tv_size_from_end(output, 3) / tv_max(tv_attention_shared_heads(attention), 1) * cut.queries, 1);
  cut.bundles_each = tv_divide_up(cut.sharing_rows, TV_ATTENTION_MAX_ROWS);
  cut.bundles = tv_max(cut.rows / cut.sharing_rows * cut.bundles_each, 1);
  cut.parts = tv_clamp(keys / MIN_PART_KEYS, 1, tv_divide_up(WANTED_TASKS, cut.bundles));
  cut.partial_bytes = (int64_t)sizeof(tv_attention_partial) +
                      2 * tv_round_up(tv_size_from_end(output, 1) * (int64_t)sizeof(float), TV_ALIGNMENT);
  cut.room_floats = (int64_t)(tv_attention_room_bytes(attention, 1) / sizeof(float));
  return cut;
}

void tv_attend_rows_resize(tv_resize *resize, const tv_attention *attention) {
  const row_cut cut = cut_rows(attention);
  // A bundle scores one part of the keys. A row that has to start again scores them all.
  resize->worker_scratch_bytes =
      (size_t)tv_max(tv_min(cut.sharing_rows, TV_ATTENTION_MAX_ROWS) *
                         (cut.room_floats + cut.keys / cut.parts + 3 * (int64_t)PART_UNIT),
                     cut.room_floats + cut.keys + PART_UNIT) *
      sizeof(float);
  resize->scratch_bytes += (size_t)(cut.rows * cut.parts * cut.partial_bytes);
}

typedef struct rows_job {
  const tv_call *call;
  const tv_attention *attention;
  const tv_micro_attention *kernels;
  row_cut cut;
} rows_job;

static tv_attention_partial *partial_of(const rows_job *job, int64_t row, int64_t part) {
  return (tv_attention_partial *)((char *)job->call->scratch + job->attention->scratch_offset +
                                  (row * job->cut.parts + part) * job->cut.partial_bytes);
}

static tv_attention_head describe_row(const rows_job *job, int64_t row) {
  const int64_t query = row % job->cut.queries;
  return tv_attention_describe(job->attention, row / job->cut.queries, query, query + 1);
}

static tv_span rows_of(const row_cut *cut, int64_t bundle) {
  const int64_t first = bundle / cut->bundles_each * cut->sharing_rows;
  const tv_span rows = tv_span_part(cut->sharing_rows, 1, cut->bundles_each, bundle % cut->bundles_each);
  return (tv_span){first + rows.first, first + rows.end};
}

static void attend_parts(void *context, int64_t begin, int64_t end, int worker) {
  const rows_job *job = context;
  const row_cut *cut = &job->cut;
  float *rooms = tv_call_worker_scratch(job->call, worker);
  tv_attention_head whole[TV_ATTENTION_MAX_ROWS];
  for (int64_t task = begin; task < end; task++) {
    const int64_t part = task % cut->parts;
    const tv_span rows = rows_of(cut, task / cut->parts);
    const tv_span keys = tv_span_part(cut->keys, PART_UNIT, cut->parts, part);
    const int count = (int)tv_clamp(rows.end - rows.first, 1, TV_ATTENTION_MAX_ROWS);
    tv_attention_head heads[TV_ATTENTION_MAX_ROWS];
    tv_attention_partial *partials[TV_ATTENTION_MAX_ROWS];
    for (int index = 0; index < count; index++) {
      if (task == begin || part == 0) {
        whole[index] = describe_row(job, rows.first + index);
        tv_attention_stage(job->attention, &whole[index], rooms + index * cut->room_floats);
      }
      heads[index] = whole[index];
      heads[index].key_count = tv_min(heads[index].key_count, keys.end);
      heads[index].first_key = tv_min(tv_max(heads[index].first_key, keys.first), heads[index].key_count);
      partials[index] = partial_of(job, rows.first + index, part);
    }
    heads[0].next_keys = part + 1 < cut->parts ? tv_attention_row(heads[0].keys, keys.end)
                                               : describe_row(job, tv_min(rows.end, cut->rows - 1)).keys.data;
    job->kernels->attend_rows(heads, count, true, rooms + count * cut->room_floats, partials);
  }
}

static void merge_rows(void *context, int64_t begin, int64_t end, int worker) {
  const rows_job *job = context;
  float *room = tv_call_worker_scratch(job->call, worker);
  for (int64_t row = begin; row < end; row++) {
    tv_attention_head head = describe_row(job, row);
    tv_attention_stage(job->attention, &head, room);
    tv_attention_partial *partials[TV_ATTENTION_MAX_PARTS];
    for (int part = 0; part < job->cut.parts; part++) {
      partials[part] = partial_of(job, row, part);
    }
    if (!job->kernels->merge_row(&head, partials, (int)job->cut.parts)) {
      job->kernels->attend_rows(&head, 1, false, room + job->cut.room_floats, partials);
      (void)job->kernels->merge_row(&head, partials, 1);
    }
    tv_attention_deliver(job->attention, &head, row / job->cut.queries, row % job->cut.queries);
  }
}

void tv_attend_rows(const tv_call *call, const tv_attention *attention) {
  rows_job job = {call, attention, tv_micro_get()->attention, cut_rows(attention)};
  const int64_t depth = tv_min(tv_size_from_end(attention->output, 1), INT16_MAX);
  tv_parallel_range(call->team, job.cut.bundles * job.cut.parts,
                    tv_min(job.cut.keys / job.cut.parts, INT32_MAX) * 2 * depth, attend_parts, &job);
  tv_parallel_range(call->team, job.cut.rows, job.cut.parts * depth, merge_rows, &job);
}
