// Paged attention for many new tokens, as in a prompt. Their arithmetic takes far longer than a copy of the
// past, so that is unpacked for the tiled kernel of attend.h, a few heads at a time.
#include "cpu/attention/paged.h"
#include "cpu/common/movement.h"
#include "cpu/micro/micro.h"

enum { UNPACKED_BYTES = 16 << 20 };  // at a time, unless one head has more

// Some heads of one sequence.
typedef struct heads_job {
  const tv_paged_attention_job *paged;
  int64_t sequence;
  int64_t first_head;
  int64_t first_page;  // Those before it have left the window.
  int64_t pages;
  tv_sequence_attention own;
} heads_job;

static tv_attention_rows unpacked_rows(const tv_tensor *tensor, int64_t head, int64_t key) {
  return (tv_attention_rows){(float *)tensor->data + head * tensor->strides[1] + key * tensor->strides[2],
                             tensor->strides[2] * (int64_t)sizeof(float), TV_FLOAT32};
}

// Stores the new tokens of each page, and reads all its tokens back. So a prompt sees the keys as they are
// rounded, wherever its chunks end.
static void pass_through_pages(void *context, int64_t begin, int64_t end, int worker) {
  (void)worker;
  const heads_job *job = context;
  for (int64_t task = begin; task < end; task++) {
    const int64_t head = task / job->pages;
    const int64_t key = (job->first_page + task % job->pages) * TV_PAGE_TOKENS;
    const tv_attention_keys keys = {key, tv_min(key + TV_PAGE_TOKENS, job->own.key.dims[2])};
    const tv_page_span span = tv_paged_span(job->paged, job->sequence, job->first_head + head, keys);
    tv_paged_store(job->paged, job->sequence, job->first_head + head, span);
    tv_micro_get()->pages->load(&span, unpacked_rows(&job->own.key, head, key),
                                unpacked_rows(&job->own.value, head, key));
  }
}

// The kernel's scratch memory depends on the length, which only a run knows.
static tv_status attend(const tv_call *call, tv_attention *attention) {
  tv_resize needs = {0};
  attention->scratch_offset = tv_attend_resize(&needs, attention);
  const size_t shared = (size_t)tv_round_up((int64_t)needs.scratch_bytes, TV_ALIGNMENT);
  const size_t each = (size_t)tv_round_up((int64_t)needs.worker_scratch_bytes, TV_ALIGNMENT);
  tv_blob *scratch = NULL;
  TV_TRY(tv_allocator_lease(call->allocator, shared + each * (size_t)tv_team_size(call->team), &scratch));
  tv_call inner = *call;
  inner.scratch = scratch->data;
  inner.worker_scratch = (char *)scratch->data + shared;
  inner.worker_scratch_stride = each;
  tv_attend(&inner, attention);
  tv_blob_release(scratch);
  return TV_OK;
}

static tv_status attend_heads(heads_job *job, int64_t heads) {
  const tv_call *call = job->paged->call;
  tv_sequence_attention *own = &job->own;
  tv_paged_describe(job->paged, job->sequence, job->first_head, heads, own);
  job->first_page = tv_attention_first_key(&own->attention, own->attention.extent) / TV_PAGE_TOKENS;
  job->pages = tv_divide_up(own->key.dims[2], TV_PAGE_TOKENS) - job->first_page;
  tv_tensor_set_order(&own->key, tv_order_row_major());
  tv_tensor_set_order(&own->value, tv_order_row_major());
  tv_blob *unpacked = NULL;
  TV_TRY(tv_allocator_lease(call->allocator, tv_tensor_bytes(&own->key) + tv_tensor_bytes(&own->value),
                            &unpacked));
  own->key.data = unpacked->data;
  own->value.data = (char *)unpacked->data + tv_tensor_bytes(&own->key);
  tv_parallel_range(call->team, heads * job->pages, tv_tile_bytes(job->paged->layer), pass_through_pages,
                    job);
  tv_status status = attend(call, &own->attention);
  tv_blob_release(unpacked);
  return status;
}

tv_status tv_paged_attend_panels(const tv_paged_attention_job *job) {
  const tv_page_layer *layer = job->layer;
  const tv_paged_batch *batch = job->call->paged;
  for (int64_t sequence = 0; sequence < batch->count; sequence++) {
    const int64_t length = batch->sequences[sequence].past + batch->fresh;
    const int64_t head_bytes = length * (layer->depth + layer->value_depth) * (int64_t)sizeof(float);
    const int64_t together = tv_max(UNPACKED_BYTES / head_bytes, 1);
    for (int64_t head = 0; head < layer->heads; head += together) {
      heads_job part = {.paged = job, .sequence = sequence, .first_head = head};
      TV_TRY(attend_heads(&part, tv_min(together, layer->heads - head)));
    }
  }
  return TV_OK;
}
