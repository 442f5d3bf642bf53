// QuantizedAttention. A thread packs one head's keys and values as the weights of two quantised products, and
// takes a block of queries at a time through both, so that the scores stay in its cache.
#include "base/memory.h"
#include "cpu/common/family.h"
#include "cpu/elementwise/evaluator.h"
#include "cpu/gemm/gemm.h"
#include "cpu/gemm/int8_panels.h"
#include "cpu/matmul/batched.h"
#include "cpu/micro/normalize.h"
#include "cpu/micro/quantize.h"
#include "ops/formula.h"
#include "ops/quantized_rows.h"

enum {
  QUERY = TV_QUANTIZED_ATTENTION_QUERY,
  KEY = TV_QUANTIZED_ATTENTION_KEY,
  VALUE = TV_QUANTIZED_ATTENTION_VALUE,
  MASKS = TV_QUANTIZED_ATTENTION_MASKS,
};

enum {
  BLOCK_SCORES = 6144,          // With their bytes, they fit the first-level cache.
  MOST_BLOCK_SCORES = 1 << 20,  // Bounds the memory, and the time to notice an interruption.
  SCORE_COST = 8,               // in simple operations, apart from the products
  LEAST_SHARED_QUERIES = 48,    // for which it pays to pack a head once more
};

// A worker's buffers, after the products' own scratch memory.
enum { FOR_KEYS, FOR_VALUES, FOR_REALS, FOR_BYTES, BUFFER_COUNT };

typedef struct attention_state {
  tv_evaluator evaluator;
  float scales[TV_ATTENTION_PARTS];
  int32_t zero_points[TV_ATTENTION_PARTS];
  uint8_t key_zero_point;  // These two as they are stored.
  uint8_t value_zero_point;
  tv_gemm_quantization scoring;
  tv_gemm_quantization weighing;
} attention_state;

typedef struct attention_plan {
  tv_gemm scoring;  // Both without their addresses.
  tv_gemm weighing;
  tv_int8_filter keys;
  tv_int8_filter values;
  int64_t heads;  // over all batch axes
  int64_t queries;
  int64_t block_rows;
  int64_t byte_stride;
  size_t buffers[BUFFER_COUNT];
} attention_plan;

static tv_gemm_quantization quantization_of(const attention_state *state, tv_attention_part a,
                                            tv_attention_part b, tv_attention_part c,
                                            const uint8_t *b_zero_point, const tv_value *b_bytes) {
  return (tv_gemm_quantization){.a_zero_point = state->zero_points[a],
                                .a_scale = state->scales[a],
                                .b_zero_points = b_zero_point,
                                .b_is_unsigned = b_bytes->fact.type.dtype == TV_UINT8,
                                .b_scales = &state->scales[b],
                                .c_zero_point = state->zero_points[c],
                                .c_scale = state->scales[c] > 0 ? state->scales[c] : 1};
}

static tv_status prepare_attention(tv_prepare *prepare) {
  attention_state *state = prepare->state;
  const tv_node *node = prepare->node;
  for (int part = 0; part < TV_ATTENTION_PARTS; part++) {
    state->scales[part] = tv_node_floats(node, "scales").items[part];
    state->zero_points[part] = (int32_t)tv_node_ints(node, "zero_points").items[part];
  }
  state->key_zero_point = (uint8_t)state->zero_points[TV_PART_KEY];
  state->value_zero_point = (uint8_t)state->zero_points[TV_PART_VALUE];
  state->scoring = quantization_of(state, TV_PART_QUERY, TV_PART_KEY, TV_PART_SCORES, &state->key_zero_point,
                                   tv_node_input(node, KEY));
  state->weighing = quantization_of(state, TV_PART_WEIGHTS, TV_PART_VALUE, TV_PART_RESULT,
                                    &state->value_zero_point, tv_node_input(node, VALUE));
  TV_TRY(tv_formula_read(node, "terms", "parameters", 1 + (int)tv_max(node->input_count - MASKS, 0),
                         &state->evaluator.formula));
  tv_evaluator_init(&state->evaluator, TV_FLOAT32);
  return TV_OK;
}

static tv_int8_filter filter_of(const tv_gemm_kernel *kernel, const tv_tensor *b) {
  const tv_gemm_matrix matrix =
      tv_gemm_strided(b->dtype, NULL, tv_stride_from_end(b, 2), tv_stride_from_end(b, 1));
  return tv_int8_filter_of(kernel, &matrix, tv_size_from_end(b, 2), tv_size_from_end(b, 1));
}

static void choose_layouts(tv_resize *resize) {
  tv_tensor *query = resize->inputs[QUERY];
  tv_tensor *y = resize->outputs[0];
  if (tv_size_from_end(query, 1) > 1 &&
      (tv_stride_from_end(query, 1) != 1 || tv_stride_from_end(query, 2) < 0)) {
    tv_tensor_set_order(query, tv_order_row_major());
  }
  // The heads of each query lie side by side, where the projection that follows wants them.
  if (y->rank >= 4 && resize->node->outputs[0]->output_count == 0) {
    tv_order order = tv_order_row_major();
    order.axes[y->rank - 3] = y->rank - 2;
    order.axes[y->rank - 2] = y->rank - 3;
    tv_tensor_set_order(y, order);
  }
}

static void place_buffers(tv_resize *resize, attention_plan *plan) {
  const int64_t bytes[BUFFER_COUNT] = {
      tv_int8_filter_bytes(&plan->keys), tv_int8_filter_bytes(&plan->values),
      plan->block_rows * plan->keys.columns * (int64_t)sizeof(float) + TV_ALIGNMENT,
      plan->block_rows * plan->byte_stride};
  const size_t scoring = tv_gemm_plan(&plan->scoring);
  int64_t offset = tv_max((int64_t)scoring, (int64_t)tv_gemm_plan(&plan->weighing));
  for (int buffer = 0; buffer < BUFFER_COUNT; buffer++) {
    offset = tv_round_up(offset, TV_ALIGNMENT);
    plan->buffers[buffer] = (size_t)offset;
    offset += bytes[buffer];
  }
  resize->worker_scratch_bytes = (size_t)offset;
}

static tv_status resize_attention(tv_resize *resize) {
  const attention_state *state = resize->state;
  attention_plan *plan = resize->plan;
  const tv_gemm_kernel *kernel = tv_gemm_find_int8();
  const tv_tensor *query = resize->inputs[QUERY];
  const tv_tensor *y = resize->outputs[0];
  choose_layouts(resize);
  if (tv_tensor_count(y) == 0) {
    return TV_OK;
  }
  plan->keys = filter_of(kernel, resize->inputs[KEY]);
  plan->values = filter_of(kernel, resize->inputs[VALUE]);
  plan->heads = tv_dims_product(y->dims, 0, y->rank - 2);
  plan->queries = tv_size_from_end(y, 2);
  const int64_t keys = plan->keys.columns;
  const int64_t fitting = tv_max(BLOCK_SCORES / tv_max(keys, 1) / TV_SUM_ROWS, 1) * TV_SUM_ROWS;
  plan->block_rows = tv_min(tv_min(fitting, plan->queries), tv_max(MOST_BLOCK_SCORES / tv_max(keys, 1), 1));
  plan->byte_stride = tv_round_up(keys, TV_ALIGNMENT / sizeof(float));
  const bool rounds_scores = state->scales[TV_PART_SCORES] > 0;
  plan->scoring = (tv_gemm){.kernel = kernel,
                            .rows = plan->block_rows,
                            .columns = keys,
                            .depth = plan->keys.inputs,
                            .a = {query->dtype, NULL, {tv_stride_from_end(query, 2), NULL}},
                            .c = {rounds_scores ? TV_UINT8 : TV_FLOAT32, NULL, {keys, NULL}},
                            .quantization = &state->scoring};
  // The weights are padded to whole steps with their zero point, which spares the product a copy of them.
  plan->weighing = (tv_gemm){.kernel = kernel,
                             .rows = plan->block_rows,
                             .columns = plan->values.columns,
                             .depth = tv_round_up(keys, kernel->step),
                             .a = {TV_UINT8, NULL, {plan->byte_stride, NULL}},
                             .c = {y->dtype, NULL, {tv_stride_from_end(y, 2), NULL}},
                             .quantization = &state->weighing};
  place_buffers(resize, plan);
  resize->algorithm = kernel->name;
  resize->flops = 2 * (double)plan->heads * (double)plan->queries * (double)keys *
                  (double)(plan->keys.inputs + plan->values.columns);
  return TV_OK;
}

typedef struct attention_job {
  const tv_call *call;
  int64_t shares;  // of each head's queries
} attention_job;

// Where that row of a head begins, in a tensor that may be broadcast.
static void *row_of(const tv_call *call, const tv_tensor *tensor, int64_t head, int64_t row) {
  const tv_tensor *y = call->outputs[0];
  int64_t offset = row * tv_stride_from_end(tensor, 2);
  for (int place = 3; place <= y->rank; place++) {
    offset += head % tv_size_from_end(y, place) * tv_stride_from_end(tensor, place);
    head /= tv_size_from_end(y, place);
  }
  return (char *)tensor->data + offset * (int64_t)tv_dtype_size(tensor->dtype);
}

static void pack(const tv_int8_filter *filter, const uint8_t *source, void *packed, tv_pace *pace) {
  TV_FOR_PIECES (first, count, tv_int8_filter_panels(filter), filter->inputs * TV_SUM_COLUMNS, pace) {
    tv_int8_filter_pack(filter, source, (tv_span){first, first + count}, packed);
  }
}

static void look_up(const tv_call *call, int input, uint8_t *bytes, int64_t count) {
  if (tv_call_input(call, input) != NULL) {
    tv_micro_get()->look_up(call->inputs[input]->data, bytes, count, bytes);
  }
}

// From the scores of some queries to the input of their softmax.
static void apply_formula(const tv_call *call, int64_t head, tv_span queries, tv_rows scores, float *reals) {
  const int64_t keys = scores.map.stride;
  tv_walk_block block = {tv_span_length(queries), keys, {reals, (void *)scores.data}, {keys, keys}, {1, 1}};
  tv_dtype dtypes[TV_WALK_MAX_OPERANDS] = {TV_FLOAT32, scores.dtype};
  for (int input = MASKS, at = 2; input < call->input_count; input++, at++) {
    const tv_tensor *mask = call->inputs[input];
    block.data[at] = row_of(call, mask, head, queries.first);
    block.row_strides[at] = tv_stride_from_end(mask, 2);
    block.strides[at] = tv_stride_from_end(mask, 1);
    dtypes[at] = mask->dtype;
  }
  tv_evaluator_run_block(&((const attention_state *)call->state)->evaluator, &block, dtypes);
}

// Leaves the weights of some queries in their buffer.
static void find_weights(const tv_call *call, int64_t head, tv_span queries, char *scratch) {
  const attention_state *state = call->state;
  const attention_plan *plan = call->plan;
  const int64_t rows = tv_span_length(queries);
  const int64_t keys = plan->keys.columns;
  float *reals = (float *)(scratch + plan->buffers[FOR_REALS]);
  uint8_t *bytes = (uint8_t *)scratch + plan->buffers[FOR_BYTES];
  tv_gemm gemm = plan->scoring;
  gemm.a.data = row_of(call, call->inputs[QUERY], head, queries.first);
  gemm.b.data = scratch + plan->buffers[FOR_KEYS];
  gemm.c.data = gemm.c.dtype == TV_FLOAT32 ? (void *)reals : bytes;
  gemm.scratch = scratch;
  gemm.team = call->team;
  tv_gemm_run_part(&gemm, (tv_span){0, rows}, (tv_span){0, keys});
  look_up(call, TV_QUANTIZED_ATTENTION_SCORE_TABLE, bytes, rows * keys);
  apply_formula(call, head, queries, gemm.c, reals);
  tv_micro_get()->normalize->softmax_to_bytes(
      &(tv_byte_softmax){reals, rows, keys, state->scales[TV_PART_SOFTMAX],
                         state->zero_points[TV_PART_SOFTMAX], bytes, plan->byte_stride});
  look_up(call, TV_QUANTIZED_ATTENTION_WEIGHT_TABLE, bytes, rows * plan->byte_stride);
  for (int64_t key = keys; key < plan->weighing.depth; key++) {
    for (int64_t row = 0; row < rows; row++) {
      bytes[row * plan->byte_stride + key] = (uint8_t)state->zero_points[TV_PART_WEIGHTS];
    }
  }
}

static void attend_share(const tv_call *call, int64_t head, tv_span queries, char *scratch, tv_pace *pace) {
  const attention_plan *plan = call->plan;
  tv_gemm gemm = plan->weighing;
  gemm.a.data = scratch + plan->buffers[FOR_BYTES];
  gemm.b.data = scratch + plan->buffers[FOR_VALUES];
  gemm.scratch = scratch;
  gemm.team = call->team;
  pack(&plan->keys, row_of(call, call->inputs[KEY], head, 0), scratch + plan->buffers[FOR_KEYS], pace);
  pack(&plan->values, row_of(call, call->inputs[VALUE], head, 0), scratch + plan->buffers[FOR_VALUES], pace);
  const int64_t cost = plan->block_rows * (plan->keys.columns * SCORE_COST + plan->values.columns);
  for (int64_t first = queries.first; first < queries.end && !tv_pace_stops(pace, cost);
       first += plan->block_rows) {
    const tv_span block = {first, tv_min(first + plan->block_rows, queries.end)};
    if (plan->keys.columns > 0) {
      find_weights(call, head, block, scratch);
    }
    gemm.c.data = row_of(call, call->outputs[0], head, first);
    tv_gemm_run_part(&gemm, (tv_span){0, tv_span_length(block)}, (tv_span){0, gemm.columns});
  }
}

static void attend_range(void *context, int64_t begin, int64_t end, int worker) {
  const attention_job *job = context;
  const attention_plan *plan = job->call->plan;
  tv_pace pace = {.team = job->call->team};
  for (int64_t index = begin; index < end && !tv_pace_stops(&pace, 1); index++) {
    attend_share(job->call, index / job->shares,
                 tv_span_part(plan->queries, 1, job->shares, index % job->shares),
                 tv_call_worker_scratch(job->call, worker), &pace);
  }
}

static tv_status run_attention(const tv_call *call) {
  const attention_plan *plan = call->plan;
  const int64_t threads = tv_team_size(call->team);
  // Few heads are shared so that every thread has a few tasks.
  const int64_t wanted = plan->heads % threads == 0 ? 1 : tv_divide_up(3 * threads, plan->heads);
  attention_job job = {call, tv_max(tv_min(wanted, plan->queries / LEAST_SHARED_QUERIES), 1)};
  const int64_t cost = (plan->queries / job.shares * SCORE_COST + plan->keys.inputs) * plan->keys.columns;
  tv_parallel_range(call->team, plan->heads * job.shares, cost + plan->values.columns, attend_range, &job);
  return TV_OK;
}

static const tv_kernel kernels[] = {
    {.op = "QuantizedAttention",
     .domain = TV_DOMAIN,
     .strided_inputs =
         ~(1U << TV_QUANTIZED_ATTENTION_SCORE_TABLE | 1U << TV_QUANTIZED_ATTENTION_WEIGHT_TABLE),
     .state_size = sizeof(attention_state),
     .plan_size = sizeof(attention_plan),
     .prepare = prepare_attention,
     .resize = resize_attention,
     .run = run_attention},
};

TV_DEFINE_KERNELS(quantized_attention, kernels);
