// MatMulChain (ops/matmul_chain.h). Each stage rounds its results to bytes while they are in its thread's
// cache, so the next reads a quarter as much from elsewhere. With rows enough, a thread takes a band of them
// through all the stages, and otherwise the team shares each stage. Either way, the results are those of the
// separate steps.
#include "ops/matmul_chain.h"

#include "cpu/common/family.h"
#include "cpu/common/scratch.h"
#include "cpu/gemm/rounded.h"
#include "cpu/micro/normalize.h"
#include "cpu/micro/token.h"
#include "ops/fused.h"
#include "tensor/encoding.h"

enum {
  NORMALIZED_FLOATS = 4096,  // are rounded at a time, and are still in the first-level cache
  // A piece of the inner product's results has up to so many rows, and whole blocks of up to so many columns.
  PIECE_ROWS = TV_GEMM_BAND_ROWS,
  PIECE_COLUMNS = TV_MAX_WEIGHT_BLOCK,
  PIECE_FLOATS = PIECE_ROWS * PIECE_COLUMNS,
  PIECES_PER_THREAD = 4,
};

typedef struct chain_state {
  tv_gemm_weights inner;  // Without data if there is no such product.
  tv_gemm_weights outer;
  tv_epilogue inner_epilogue;
  tv_epilogue epilogue;
  tv_layer_norm norm;
  bool is_gated;
  bool adds_normalized;
} chain_state;

// Both products are without their addresses, but for weights.
typedef struct chain_plan {
  tv_gemm inner;
  tv_gemm outer;
  // Where the team's scratch memory has each product's A, the norm's result, and the inner product's.
  size_t inner_a;
  size_t outer_a;
  size_t normalized;
  size_t inner_c;
} chain_plan;

static tv_status prepare_weights(tv_prepare *prepare, int input, const char *attribute,
                                 tv_gemm_weights *out_weights) {
  if (tv_node_input(prepare->node, input) == NULL) {
    return TV_OK;
  }
  const tv_constant *weights = tv_prepare_take(prepare, input);
  const int64_t *dims = weights->tensor.dims;
  const bool transposed = tv_node_int(prepare->node, attribute) != 0;
  TV_TRY(tv_gemm_prepare(prepare->weights, weights, dims[transposed], dims[!transposed], transposed, true,
                         out_weights));
  return out_weights->wants_rounded_a ? TV_OK
                                      : tv_fail(TV_UNSUPPORTED, "its weights are not in integer blocks");
}

static tv_status prepare_chain(tv_prepare *prepare) {
  const tv_node *node = prepare->node;
  chain_state *state = prepare->state;
  const tv_activation activation = {(tv_activation_kind)tv_node_int(node, "inner_activation"),
                                    tv_node_float(node, "inner_alpha"), tv_node_float(node, "inner_beta")};
  *state = (chain_state){
      .inner_epilogue = {activation, 1, 0},
      .epilogue = tv_fused_epilogue(node),
      .norm = {.centered = tv_node_int(node, "centered") != 0, .epsilon = tv_node_float(node, "epsilon")},
      .is_gated = tv_node_int(node, "gated") != 0,
      .adds_normalized = tv_node_int(node, "adds_normalized") != 0};
  TV_TRY(prepare_weights(prepare, TV_CHAINED_WEIGHTS, "transB", &state->outer));
  return prepare_weights(prepare, TV_CHAINED_INNER_WEIGHTS, "inner_transB", &state->inner);
}

// Returns the place of its A.
static size_t plan_product(tv_resize *resize, int input, const tv_gemm_weights *weights, int64_t rows,
                           tv_gemm *gemm) {
  const int64_t depth = weights->b.blocks.depth;
  const int64_t columns = tv_tensor_count(resize->inputs[input]) / depth;
  const tv_rows results = {TV_FLOAT32, NULL, {columns, NULL}};
  *gemm = (tv_gemm){.rows = rows,
                    .columns = columns,
                    .depth = depth,
                    .a = tv_rounded_rows(&weights->b.blocks, NULL),
                    .b = weights->b,
                    .c = results,
                    .residual = results};
  tv_gemm_plan_step(resize, gemm);
  resize->flops += 2 * (double)rows * (double)columns * (double)depth;
  return tv_scratch_reserve(resize, (size_t)(rows * gemm->a.map.stride));
}

// So few rows make too few pieces to share, and their results fit the cache anyway.
static bool is_one_piece(const tv_gemm *inner) {
  return inner->rows <= tv_gemm_row_unit(inner->kernel);
}

static tv_status resize_chain(tv_resize *resize) {
  const chain_state *state = resize->state;
  chain_plan *plan = resize->plan;
  const tv_tensor *x = resize->inputs[TV_CHAINED_DATA];
  const int64_t length = x->dims[x->rank - 1];
  const int64_t rows = tv_tensor_count(x) / length;
  resize->flops = 0;
  resize->worker_scratch_bytes = (size_t)tv_max(length, NORMALIZED_FLOATS) * sizeof(float);
  plan->outer_a = plan_product(resize, TV_CHAINED_WEIGHTS, &state->outer, rows, &plan->outer);
  plan->normalized = tv_scratch_reserve(resize, state->adds_normalized ? tv_tensor_bytes(x) : 0);
  if (state->inner.b.data == NULL) {
    return TV_OK;
  }
  plan->inner_a = plan_product(resize, TV_CHAINED_INNER_WEIGHTS, &state->inner, rows, &plan->inner);
  if (is_one_piece(&plan->inner)) {
    plan->inner_c = tv_scratch_reserve(resize, (size_t)(rows * plan->inner.columns) * sizeof(float));
  } else {
    resize->worker_scratch_bytes += (1 + state->is_gated) * sizeof(float) * PIECE_FLOATS;
  }
  return TV_OK;
}

// All rows, or one band of them.
typedef struct chain_job {
  const tv_call *call;
  const chain_state *state;
  const float *x;
  tv_gemm inner;
  tv_gemm outer;
  float *normalized;  // NULL unless it has another reader.
  int64_t bands;
  // The inner product's pieces are so many high, and so many wide.
  int64_t tiers;
  int64_t chunks;
  int64_t chunk_columns;
} chain_job;

static bool has_inner(const chain_job *job) {
  return job->inner.b.data != NULL;
}

static const tv_gemm *first_product(const chain_job *job) {
  return has_inner(job) ? &job->inner : &job->outer;
}

static const void *data_of(const tv_call *call, int input) {
  return tv_call_input(call, input) != NULL ? tv_call_input(call, input)->data : NULL;
}

// Makes part of a product's A. Its factors and offsets, if it has any, leave their result in `room`, which
// has the stride of `x` and may be `x`.
static void round_for(const chain_job *job, const tv_gemm *gemm, tv_span rows, tv_span columns,
                      const float *x, float *room, int64_t stride) {
  const int input = gemm == &job->inner ? TV_CHAINED_INNER_FACTORS : TV_CHAINED_FACTORS;
  const void *factors = tv_gemm_advance(data_of(job->call, input), columns.first, TV_FLOAT32);
  const void *offsets = tv_gemm_advance(data_of(job->call, input + 1), columns.first, TV_FLOAT32);
  for (int64_t row = 0; factors != NULL && row < tv_span_length(rows); row++) {
    tv_micro_get()->normalize->layer_norm(&(tv_layer_norm){.x = x + row * stride,
                                                           .y = room + row * stride,
                                                           .rows = 1,
                                                           .length = tv_span_length(columns),
                                                           .scale = factors,
                                                           .bias = offsets,
                                                           .means = &(float){0},
                                                           .inverse_deviations = &(float){1},
                                                           .measured = true});
  }
  gemm->kernel->round_a(&(tv_rounding){&gemm->b.blocks, tv_span_length(rows), columns.first, columns.end,
                                       factors != NULL ? room : x, stride,
                                       (int8_t *)gemm->a.data + rows.first * gemm->a.map.stride});
}

// Makes the first product's A.
static void take_rows(void *context, int64_t begin, int64_t end, int worker) {
  const chain_job *job = context;
  const tv_gemm *first = first_product(job);
  float *room = tv_call_worker_scratch(job->call, worker);
  tv_layer_norm norm = job->state->norm;
  norm.length = first->depth;
  norm.scale = data_of(job->call, TV_CHAINED_SCALE);
  norm.bias = data_of(job->call, TV_CHAINED_SHIFT);
  for (int64_t row = begin; row < end; row += norm.rows) {
    norm.rows = tv_clamp(NORMALIZED_FLOATS / norm.length, 1, end - row);
    norm.x = job->x + row * norm.length;
    norm.y = job->normalized != NULL ? job->normalized + row * norm.length : room;
    if (norm.scale != NULL) {
      tv_micro_get()->normalize->layer_norm(&norm);
    }
    round_for(job, first, (tv_span){row, row + norm.rows}, (tv_span){0, norm.length},
              norm.scale != NULL ? norm.y : norm.x, room, norm.length);
  }
}

// Takes the inner product's results, whose rows are `stride` apart, to the outer one's A.
static void hand_on(const chain_job *job, tv_span rows, tv_span columns, float *activated,
                    const float *linear, int64_t stride) {
  for (int64_t row = 0; job->state->is_gated && row < tv_span_length(rows); row++) {
    float *gates = activated + row * stride;
    tv_micro_get()->token->multiply(gates, linear + row * stride, gates, tv_span_length(columns));
  }
  round_for(job, &job->outer, rows, columns, activated, activated, stride);
}

// Some columns of the inner product as a product of their own, so that its panels start at the first.
static tv_gemm inner_columns(const chain_job *job, int64_t first, int64_t count, float *results,
                             int64_t stride) {
  tv_gemm part = job->inner;
  part.columns = count;
  part.b.data = (const char *)part.b.data + first * tv_block_strip_bytes(&part.b.blocks, 1);
  part.bias = tv_gemm_advance(part.bias, first, TV_FLOAT32);
  part.c = (tv_rows){TV_FLOAT32, results, {stride, NULL}};
  part.epilogue = first < job->outer.depth ? part.epilogue : NULL;
  return part;
}

// A thread gets pieces that follow each other, and those share their weights.
static void run_piece(void *context, int64_t piece, int worker) {
  const chain_job *job = context;
  const int64_t first = piece / job->tiers * job->chunk_columns;
  const tv_span rows =
      tv_span_part(job->inner.rows, job->inner.kernel->tile_rows, job->tiers, piece % job->tiers);
  const tv_span columns = {first, tv_min(first + job->chunk_columns, job->outer.depth)};
  const int64_t count = tv_span_length(columns);
  const int64_t column_bytes = tv_block_strip_bytes(&job->inner.b.blocks, 1);
  float *results = tv_call_worker_scratch(job->call, worker);
  float *linear = results + PIECE_FLOATS;
  for (int half = 0; half <= job->state->is_gated; half++) {
    tv_gemm part =
        inner_columns(job, half * job->outer.depth + first, count, half == 0 ? results : linear, count);
    const int64_t next = half < job->state->is_gated ? job->outer.depth + first : columns.end;
    part.a = tv_rows_from(part.a, rows.first, 0);
    part.rows = tv_span_length(rows);
    part.next_b = half < job->state->is_gated || next < job->outer.depth
                      ? (const char *)job->inner.b.data + next * column_bytes
                      : job->outer.b.data;
    tv_gemm_run_part(&part, (tv_span){0, part.rows}, (tv_span){0, count});
  }
  hand_on(job, rows, columns, results, linear, count);
}

// Returns how many there are.
static int64_t cut_pieces(chain_job *job, int64_t wanted) {
  const tv_gemm *inner = &job->inner;
  const int64_t block = job->outer.b.blocks.block;
  job->chunk_columns = PIECE_COLUMNS / block * block;
  job->chunks = tv_divide_up(job->outer.depth, job->chunk_columns);
  job->tiers = tv_clamp(tv_divide_up(wanted, job->chunks), tv_divide_up(inner->rows, PIECE_ROWS),
                        tv_divide_up(inner->rows, tv_gemm_row_unit(inner->kernel)));
  return job->tiers * job->chunks;
}

static void run_one_piece(const chain_job *job, float *results) {
  const tv_gemm *inner = &job->inner;
  const int64_t hidden = job->outer.depth;
  tv_gemm whole = inner_columns(job, 0, inner->columns, results, inner->columns);
  whole.epilogue = NULL;
  tv_gemm_run(&whole, NULL);
  tv_micro_get()->activation->epilogue(inner->epilogue, results, inner->rows, hidden, inner->columns);
  hand_on(job, (tv_span){0, inner->rows}, (tv_span){0, hidden}, results, results + hidden, inner->columns);
}

static void share_stages(chain_job *job) {
  const tv_call *call = job->call;
  tv_parallel_range(call->team, job->outer.rows, 2 * first_product(job)->depth, take_rows, job);
  if (has_inner(job) && is_one_piece(&job->inner)) {
    run_one_piece(job, (float *)((char *)call->scratch + ((const chain_plan *)call->plan)->inner_c));
  } else if (has_inner(job)) {
    const int64_t pieces = cut_pieces(job, (int64_t)tv_team_size(call->team) * PIECES_PER_THREAD);
    tv_parallel_for(call->team, pieces, run_piece, job);
  }
  tv_gemm_run(&job->outer, NULL);
}

// A thread with several bands gives them all the same rows of the scratch memory, which so stay in its cache.
static void run_band(void *context, int64_t band, int worker) {
  chain_job job = *(const chain_job *)context;
  const int threads = tv_team_size(job.call->team);
  const tv_span rows = tv_span_part(job.outer.rows, job.outer.kernel->tile_rows, job.bands, band);
  const int64_t scratch_row = job.bands > threads ? job.outer.rows / threads * worker : rows.first;
  const int64_t length = first_product(&job)->depth;
  const bool is_kept = tv_call_output(job.call, TV_CHAINED_NORMALIZED) != NULL;
  job.x += rows.first * length;
  job.normalized =
      job.normalized != NULL ? job.normalized + (is_kept ? rows.first : scratch_row) * length : NULL;
  job.inner.rows = job.outer.rows = tv_span_length(rows);
  job.inner.a = tv_rows_from(job.inner.a, scratch_row, 0);
  job.outer.a = tv_rows_from(job.outer.a, scratch_row, 0);
  job.outer.c = tv_rows_from(job.outer.c, rows.first, 0);
  job.outer.residual.data =
      job.state->adds_normalized ? job.normalized : tv_rows_from(job.outer.residual, rows.first, 0).data;
  take_rows(&job, 0, job.outer.rows, worker);
  const int64_t pieces = has_inner(&job) ? cut_pieces(&job, 1) : 0;
  tv_pace pace = {.team = job.call->team};
  for (int64_t piece = 0; piece < pieces && !tv_pace_stops(&pace, PIECE_ROWS * length); piece++) {
    run_piece(&job, piece, worker);
  }
  tv_gemm_run_part(&job.outer, (tv_span){0, job.outer.rows}, (tv_span){0, job.outer.columns});
}

static tv_status run_chain(const tv_call *call) {
  const chain_state *state = call->state;
  const chain_plan *plan = call->plan;
  const tv_tensor *normalized = tv_call_output(call, TV_CHAINED_NORMALIZED);
  const int threads = tv_team_size(call->team);
  char *scratch = call->scratch;
  chain_job job = {call, state, data_of(call, TV_CHAINED_DATA), plan->inner, plan->outer, .bands = 1};
  job.normalized = normalized != NULL       ? normalized->data
                   : state->adds_normalized ? (float *)(scratch + plan->normalized)
                                            : NULL;
  job.inner.a.data = scratch + plan->inner_a;
  job.inner.bias = data_of(call, TV_CHAINED_INNER_BIAS);
  job.inner.epilogue = &state->inner_epilogue;
  job.outer.a.data = scratch + plan->outer_a;
  job.outer.c.data = call->outputs[0]->data;
  job.outer.bias = data_of(call, TV_CHAINED_BIAS);
  job.outer.residual.data = state->adds_normalized ? job.normalized : data_of(call, TV_CHAINED_RESIDUAL);
  job.outer.epilogue = &state->epilogue;
  tv_gemm_lend(&job.inner, call);
  tv_gemm_lend(&job.outer, call);
  if (tv_gemm_keeps_rows(job.outer.rows, threads)) {
    job.bands = tv_gemm_band_count(job.outer.rows, threads);
    tv_parallel_for(call->team, job.bands, run_band, &job);
  } else {
    share_stages(&job);
  }
  return TV_OK;
}

static const tv_kernel kernels[] = {
    {.op = "MatMulChain",
     .domain = TV_DOMAIN,
     .state_size = sizeof(chain_state),
     .plan_size = sizeof(chain_plan),
     .prepare = prepare_chain,
     .resize = resize_chain,
     .run = run_chain},
};

TV_DEFINE_KERNELS(matmul_chain, kernels);
