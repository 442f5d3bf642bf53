// PagedAttention (ops/paged_attention.h). Its plan does not depend on how long the sequences are, so one
// serves a whole generation.
#include "cpu/attention/paged.h"

#include <inttypes.h>

#include "cpu/attention/rotary.h"
#include "cpu/common/movement.h"
#include "cpu/common/scratch.h"
#include "cpu/matmul/batched.h"
#include "cpu/micro/micro.h"
#include "graph/precision.h"
#include "ops/paged_attention.h"

// Up to so many new tokens read the pages where they lie.
enum { MOST_BY_ROWS = 8 };

typedef struct paged_plan {
  tv_attention attention;
  int64_t layer;
  int64_t heads[TV_PAGED_VALUE + 1];  // of each operand
  tv_rotation rotation;
  // Places in the scratch memory.
  size_t rotated[TV_PAGED_KEY + 1];
  size_t positions;
  size_t rows;
} paged_plan;

static tv_status resize_paged(tv_resize *resize) {
  const tv_node *node = resize->node;
  paged_plan *plan = resize->plan;
  plan->layer = tv_node_int(node, "keys");
  for (int input = TV_PAGED_QUERY; input <= TV_PAGED_VALUE; input++) {
    tv_resize_ask_dense_rows(resize, input);
    plan->heads[input] = tv_node_int(node, input == TV_PAGED_QUERY ? "heads" : "shared_heads");
  }
  const tv_tensor query = tv_heads_view(resize->inputs[TV_PAGED_QUERY], plan->heads[TV_PAGED_QUERY]);
  const tv_tensor key = tv_heads_view(resize->inputs[TV_PAGED_KEY], plan->heads[TV_PAGED_KEY]);
  tv_attention *attention = &plan->attention;
  attention->options = tv_attention_read_options(node, query.dims[3]);
  attention->options.guard = (tv_attention_guard)tv_node_int(node, "guard");
  attention->may_round = tv_node_is_int8(node);
  attention->mask_count = (int)tv_node_ints(node, "mask_kinds").count;
  for (int index = 0; index < attention->mask_count; index++) {
    attention->masks[index].kind = (tv_mask_kind)tv_node_ints(node, "mask_kinds").items[index];
    attention->masks[index].fill = tv_node_floats(node, "mask_fills").items[index];
    tv_resize_accept_mask(resize, TV_PAGED_MASKS + index, false);
  }
  if (tv_node_input(node, TV_PAGED_COS) != NULL) {
    plan->rotation =
        (tv_rotation){resize->inputs[TV_PAGED_COS]->dims[1], tv_node_int(node, "rotary_interleaved") == 1, 0};
    plan->positions = tv_scratch_reserve(resize, (size_t)(query.dims[0] * query.dims[2]) * sizeof(int64_t));
    plan->rotated[TV_PAGED_QUERY] = tv_scratch_reserve(resize, tv_tensor_bytes(&query));
    plan->rotated[TV_PAGED_KEY] = tv_scratch_reserve(resize, tv_tensor_bytes(&key));
  }
  tv_resize_interleave_heads(resize);
  const tv_tensor output = tv_heads_view(resize->outputs[0], plan->heads[TV_PAGED_QUERY]);
  const bool by_rows = query.dims[2] <= MOST_BY_ROWS;
  plan->rows = tv_scratch_reserve(resize, by_rows ? tv_paged_rows_bytes(&output, key.dims[1]) : 0);
  resize->algorithm = by_rows ? "paged attention by rows" : "paged attention, tiled";
  resize->not_int8 = by_rows && attention->may_round ? tv_attention_queries_obstacle(1) : NULL;
  // The past adds to this, but no plan knows its length.
  resize->flops = 2 * (double)(tv_tensor_count(&query) + tv_tensor_count(&output)) * (double)query.dims[2];
  return TV_OK;
}

static tv_status check_batch(const tv_call *call, const tv_tensor *key, const tv_tensor *value) {
  const paged_plan *plan = call->plan;
  const tv_paged_batch *batch = call->paged;
  const tv_page_layer *layer = &batch->layers[plan->layer];
  if (key->dims[0] != batch->count || key->dims[1] != layer->heads || key->dims[3] != layer->depth ||
      value->dims[3] != layer->value_depth || key->dims[2] != batch->fresh) {
    return tv_fail(TV_SHAPE_ERROR, "keys of %s do not fit the cache, or the %" PRId64 " new tokens",
                   tv_tensor_phrase(key).text, batch->fresh);
  }
  for (int index = 0; index < plan->attention.mask_count; index++) {
    const tv_tensor *mask = call->inputs[TV_PAGED_MASKS + index];
    if (tv_size_from_end(mask, 1) != 1 && tv_size_from_end(mask, 1) != batch->longest + batch->fresh) {
      return tv_fail(TV_SHAPE_ERROR, "a mask is %s, but there are %" PRId64 " keys",
                     tv_tensor_phrase(mask).text, batch->longest + batch->fresh);
    }
  }
  return TV_OK;
}

// Points the queries and the keys at rotated copies.
static tv_status rotate(const tv_call *call, tv_tensor *operands) {
  const paged_plan *plan = call->plan;
  const tv_paged_batch *batch = call->paged;
  int64_t *places = (int64_t *)((char *)call->scratch + plan->positions);
  for (int64_t index = 0; index < batch->count * batch->fresh; index++) {
    places[index] = batch->sequences[index / batch->fresh].past + index % batch->fresh;
  }
  const tv_tensor positions = {.dtype = TV_INT64,
                               .rank = 2,
                               .data = places,
                               .dims = {batch->count, batch->fresh},
                               .strides = {batch->fresh, 1}};
  for (int input = TV_PAGED_QUERY; input <= TV_PAGED_KEY; input++) {
    const tv_tensor given = operands[input];
    tv_tensor_set_order(&operands[input], tv_order_row_major());
    operands[input].data = (char *)call->scratch + plan->rotated[input];
    TV_TRY(tv_rotate_at(&plan->rotation, &given, call->inputs[TV_PAGED_COS], call->inputs[TV_PAGED_SIN],
                        &positions, &operands[input], call->team));
  }
  return TV_OK;
}

// Some places of an axis, counted from the end, unless the tensor is broadcast along it.
static void narrow(tv_tensor *tensor, int place, int64_t first, int64_t count) {
  if (tv_size_from_end(tensor, place) > 1) {
    const int axis = tensor->rank - place;
    tensor->data =
        (char *)tensor->data + first * tensor->strides[axis] * (int64_t)tv_dtype_size(tensor->dtype);
    tensor->dims[axis] = count;
  }
}

static void take_heads(const tv_tensor *whole, int64_t sequence, int64_t first, int64_t count,
                       tv_tensor *out_part) {
  *out_part = *whole;
  narrow(out_part, 4, sequence, 1);
  narrow(out_part, 3, first, count);
}

void tv_paged_describe(const tv_paged_attention_job *job, int64_t sequence, int64_t first_head, int64_t heads,
                       tv_sequence_attention *out_part) {
  const tv_attention *whole = &job->attention;
  const tv_paged_batch *batch = job->call->paged;
  const int64_t past = batch->sequences[sequence].past;
  const int64_t sharing = whole->query->dims[1] / job->layer->heads;
  take_heads(whole->query, sequence, first_head * sharing, heads * sharing, &out_part->query);
  take_heads(whole->output, sequence, first_head * sharing, heads * sharing, &out_part->output);
  take_heads(whole->key, sequence, first_head, heads, &out_part->key);
  take_heads(whole->value, sequence, first_head, heads, &out_part->value);
  out_part->key.dims[2] = out_part->value.dims[2] = past + batch->fresh;
  tv_attention *attention = &out_part->attention;
  *attention = *whole;
  attention->query = &out_part->query;
  attention->key = &out_part->key;
  attention->value = &out_part->value;
  attention->output = &out_part->output;
  attention->extent = (tv_key_extent){past, past + batch->fresh};
  attention->sinks = whole->sinks != NULL ? whole->sinks + first_head * sharing : NULL;
  for (int index = 0; index < whole->mask_count; index++) {
    tv_tensor *mask = &out_part->masks[index];
    take_heads(whole->masks[index].tensor, sequence, first_head * sharing, heads * sharing, mask);
    narrow(mask, 1, batch->longest - past, past + batch->fresh);
    attention->masks[index].tensor = mask;
  }
}

tv_page_span tv_paged_span(const tv_paged_attention_job *job, int64_t sequence, int64_t head,
                           tv_attention_keys keys) {
  return (tv_page_span){job->layer, job->call->paged->sequences[sequence].pages,
                        job->layer->offset + head * tv_tile_bytes(job->layer), keys};
}

static tv_attention_rows fresh_rows(const tv_tensor *fresh, int64_t sequence, int64_t head, int64_t token) {
  const int64_t *strides = fresh->strides;
  return (tv_attention_rows){
      (float *)fresh->data + sequence * strides[0] + head * strides[1] + token * strides[2],
      strides[2] * (int64_t)sizeof(float), TV_FLOAT32};
}

void tv_paged_store(const tv_paged_attention_job *job, int64_t sequence, int64_t head, tv_page_span span) {
  const int64_t past = job->call->paged->sequences[sequence].past;
  span.keys.first = tv_max(span.keys.first, past);
  if (span.keys.first < span.keys.end) {
    const int64_t token = span.keys.first - past;
    tv_micro_get()->pages->store(&span, fresh_rows(job->attention.key, sequence, head, token),
                                 fresh_rows(job->attention.value, sequence, head, token));
  }
}

static tv_status run_paged(const tv_call *call) {
  const paged_plan *plan = call->plan;
  tv_tensor operands[TV_PAGED_VALUE + 1];
  for (int input = TV_PAGED_QUERY; input <= TV_PAGED_VALUE; input++) {
    operands[input] = tv_heads_view(call->inputs[input], plan->heads[input]);
  }
  TV_TRY(check_batch(call, &operands[TV_PAGED_KEY], &operands[TV_PAGED_VALUE]));
  TV_TRY(tv_call_input(call, TV_PAGED_COS) != NULL ? rotate(call, operands) : TV_OK);
  const tv_tensor output = tv_heads_view(call->outputs[0], plan->heads[TV_PAGED_QUERY]);
  const tv_tensor *sinks = tv_call_input(call, TV_PAGED_SINKS);
  tv_paged_attention_job job = {call, &call->paged->layers[plan->layer], plan->attention};
  job.attention.query = &operands[TV_PAGED_QUERY];
  job.attention.key = &operands[TV_PAGED_KEY];
  job.attention.value = &operands[TV_PAGED_VALUE];
  job.attention.output = &output;
  job.attention.sinks = sinks != NULL ? sinks->data : NULL;
  for (int index = 0; index < job.attention.mask_count; index++) {
    job.attention.masks[index].tensor = call->inputs[TV_PAGED_MASKS + index];
  }
  if (output.dims[2] > MOST_BY_ROWS) {
    return tv_paged_attend_panels(&job);
  }
  tv_paged_attend_rows(&job, (char *)call->scratch + plan->rows);
  return TV_OK;
}

static const tv_kernel kernels[] = {
    {.op = "PagedAttention",
     .domain = TV_DOMAIN,
     .strided_inputs = ~(1U << TV_PAGED_COS | 1U << TV_PAGED_SIN | 1U << TV_PAGED_SINKS),
     .plan_size = sizeof(paged_plan),
     .resize = resize_paged,
     .run = run_paged},
};

TV_DEFINE_KERNELS(paged, kernels);
