// MatMul, Gemm and FusedMatMul on floats up to 32 bits. Sums are always float32.
//
// A constant B is packed once: see matmul_weights.h. Any other is packed chunk by chunk, just before its use;
// or, under so few rows that packing would cost as much as multiplying, it is read where it lies.
#include "cpu/common/staging.h"
#include "cpu/families.h"
#include "cpu/gemm/chunks.h"
#include "cpu/gemm/weights.h"
#include "cpu/matmul/dense.h"
#include "cpu/matmul/matmul_plain.h"
#include "ops/fused.h"

enum {
  IN_PLACE_ROWS = 12,
  BATCHES_PER_THREAD = 4,            // with this many, whole matrices balance well enough
  SLAB_ROWS = 8 * TV_GEMM_ROW_UNIT,  // of A, widened at a time: as many as a product takes at once anyway
  LEAST_SLABS = 8,                   // to share among threads
  MOST_WIDENED = 1 << 18,            // elements of two fed operands; their copies stay in the cache
};

typedef struct matmul_plan {
  tv_matmul_shape product;
  bool packs_chunks;
  // Whether the product's own epilogue can add C. It is then a bias if its rows are alike, and otherwise a
  // residual.
  bool adds_c;
  int64_t
      slab_rows;  // If not 0, A stays in 16 bits, and each task widens so many rows just before their use.
  int64_t team_slabs;  // Likewise if not 0, but the whole team widens and multiplies each of so many slabs.
  bool is_plain;
} matmul_plan;

static tv_status prepare_matmul(tv_prepare *prepare) {
  return tv_matmul_weights_prepare(prepare, prepare->state);
}

static bool splits_pairs(const tv_tensor *a) {
  for (int place = 2; place <= a->rank; place++) {
    if (tv_stride_from_end(a, place) % 2 != 0) {
      return true;
    }
  }
  return false;
}

static void describe_product(tv_resize *resize, bool in_pairs, tv_matmul_shape *product) {
  tv_tensor *a = resize->inputs[TV_FUSED_DATA];
  const bool transposed = tv_node_int(resize->node, "transA") != 0;
  tv_matmul_describe(resize, product);
  if ((product->depth > 1 && product->a.column_stride != 1) || (in_pairs && splits_pairs(a))) {
    tv_order order = tv_order_row_major();
    if (transposed && a->rank > 1) {
      order.axes[a->rank - 2] = a->rank - 1;
      order.axes[a->rank - 1] = a->rank - 2;
    }
    tv_tensor_set_order(a, order);
    tv_matmul_describe(resize, product);
  }
  a->dtype = in_pairs ? TV_BFLOAT16 : TV_FLOAT32;
  product->epilogue.scale *= product->alpha;
}

// Spares a 16-bit node the engine's conversions of its residual and its result.
static void keep_result_narrow(tv_resize *resize) {
  const tv_dtype dtype = resize->node->outputs[0]->fact.type.dtype;
  resize->outputs[0]->dtype = dtype;
  if (tv_node_input(resize->node, TV_FUSED_RESIDUAL) != NULL) {
    resize->inputs[TV_FUSED_RESIDUAL]->dtype = dtype;
  }
}

// A tall A would leave the cache between the engine's conversion and the product. Each slab reads all of B,
// so slabs are thin only where that is the smaller operand.
static void keep_data_narrow(tv_resize *resize, matmul_plan *plan) {
  const tv_dtype dtype = tv_node_input(resize->node, TV_FUSED_DATA)->fact.type.dtype;
  const tv_matmul_shape *product = &plan->product;
  const int64_t slab_rows =
      tv_min(product->rows / LEAST_SLABS / TV_GEMM_ROW_UNIT * TV_GEMM_ROW_UNIT, SLAB_ROWS);
  const bool is_large =
      product->rows > product->columns && tv_tensor_count(resize->inputs[TV_FUSED_DATA]) > MOST_WIDENED;
  if (tv_is_narrow(dtype) && resize->inputs[TV_FUSED_DATA]->dtype == TV_FLOAT32 && product->depth > 0 &&
      (slab_rows == SLAB_ROWS || is_large)) {
    plan->slab_rows = tv_max(slab_rows, TV_GEMM_ROW_UNIT);
    resize->inputs[TV_FUSED_DATA]->dtype = dtype;
    resize->worker_scratch_bytes =
        (size_t)(tv_min(plan->slab_rows, product->rows) * product->depth) * sizeof(float);
  }
}

// For any other large A against stored weights, which the threads would rather share than each read whole.
static void share_slabs(tv_resize *resize, matmul_plan *plan) {
  const tv_matmul_shape *product = &plan->product;
  const tv_tensor *a = resize->inputs[TV_FUSED_DATA];
  if (a->dtype != TV_FLOAT32 || tv_tensor_count(a) <= MOST_WIDENED) {
    return;
  }
  tv_staging_keep_input(resize, TV_FUSED_DATA);
  if (a->dtype != TV_FLOAT32) {
    plan->team_slabs = tv_staging_slab_count(product->rows, product->depth);
    resize->scratch_bytes =
        tv_staging_bytes(a, TV_FLOAT32, tv_divide_up(product->rows, plan->team_slabs) * product->depth);
  }
}

static bool has_large_narrow_operands(const tv_resize *resize) {
  const tv_matmul_weights *weights = resize->state;
  return weights->packed == NULL && weights->blocks.strips == NULL &&
         tv_is_narrow(tv_node_input(resize->node, TV_FUSED_DATA)->fact.type.dtype) &&
         tv_tensor_count(resize->inputs[TV_FUSED_DATA]) + tv_tensor_count(resize->inputs[TV_FUSED_WEIGHTS]) >
             MOST_WIDENED;
}

static void keep_all_narrow(tv_resize *resize) {
  for (int input = 0; input < resize->input_count; input++) {
    if (resize->inputs[input] != NULL) {
      resize->inputs[input]->dtype = tv_node_input(resize->node, input)->fact.type.dtype;
    }
  }
  resize->outputs[0]->dtype = resize->node->outputs[0]->fact.type.dtype;
}

static tv_status resize_matmul(tv_resize *resize) {
  static const char *const ALGORITHMS[] = {"packed weights", "float16 weights", "bfloat16 weights",
                                           "native bfloat16"};
  const tv_matmul_weights *weights = resize->state;
  matmul_plan *plan = resize->plan;
  const tv_matmul_shape *product = &plan->product;
  plan->is_plain = has_large_narrow_operands(resize);
  if (plan->is_plain) {
    keep_all_narrow(resize);
    tv_matmul_plain_resize(resize, &plan->product);
    return TV_OK;
  }
  describe_product(resize, weights->format == TV_GEMM_BFLOAT16_PAIRS, &plan->product);
  plan->adds_c =
      product->alpha == 1 && product->beta == 1 && (product->c.column_stride == 1 || product->columns == 1);
  if (weights->blocks.strips != NULL) {
    tv_block_product_resize(resize, &weights->blocks, product->rows);
    share_slabs(resize, plan);
  } else if (weights->packed != NULL) {
    resize->algorithm = ALGORITHMS[weights->format];
    if (product->beta == 0 || (plan->adds_c && product->c.row_stride == 0)) {
      keep_result_narrow(resize);
      keep_data_narrow(resize, plan);
    }
    share_slabs(resize, plan);
  } else if (product->depth > 0) {
    plan->packs_chunks = product->rows > IN_PLACE_ROWS || product->b.column_stride != 1 ||
                         product->b.row_stride == 0 || product->columns % tv_micro_get()->width != 0;
    resize->worker_scratch_bytes =
        plan->packs_chunks ? tv_chunk_bytes(tv_min(product->depth, TV_GEMM_SLICE), product->columns) : 0;
  }
  return TV_OK;
}

static float *element_at(const tv_tensor *tensor, int64_t offset) {
  return (float *)((char *)tensor->data + offset * (int64_t)tv_dtype_size(tensor->dtype));
}

// One matrix of the batch, without its B.
static tv_gemm describe_matrix(const tv_call *call, int64_t batch) {
  const matmul_plan *plan = call->plan;
  const tv_matmul_shape *product = &plan->product;
  const tv_gemm_format format = ((const tv_matmul_weights *)call->state)->format;
  const int64_t per_float = format == TV_GEMM_BFLOAT16_PAIRS ? 2 : 1;
  const int64_t offset = batch * product->rows * product->columns;
  const tv_tensor *residual = tv_call_input(call, TV_FUSED_RESIDUAL);
  tv_gemm gemm = {
      .rows = product->rows,
      .columns = product->columns,
      .depth = product->depth / per_float,
      .format = format,
      .a = call->inputs[TV_FUSED_DATA]->data,
      .c = element_at(call->outputs[0], offset),
      .c_dtype = call->outputs[0]->dtype,
      .c_rows = {product->columns, NULL},
      .residual = residual != NULL ? element_at(residual, offset) : NULL,
      .residual_rows = {product->columns, NULL},
      .epilogue = &product->epilogue,
      .team = call->team,
  };
  if (product->depth > 0) {
    gemm.a = element_at(call->inputs[TV_FUSED_DATA], tv_matmul_offset(product, &product->a, batch));
    gemm.a_rows.stride = product->a.row_stride / per_float;
  }
  if (plan->adds_c) {
    const float *c =
        (const float *)call->inputs[TV_FUSED_BIAS]->data + tv_matmul_offset(product, &product->c, batch);
    gemm.bias = product->c.row_stride == 0 ? c : NULL;
    gemm.residual = product->c.row_stride == 0 ? gemm.residual : c;
  }
  return gemm;
}

typedef struct matmul_job {
  const tv_call *call;
  const tv_micro *micro;
  int64_t tasks;        // for each matrix
  tv_gemm_split split;  // of those, where chunks are packed
  tv_span steps;        // of the depth
} matmul_job;

typedef struct fed_matrix {
  tv_matrix b;
  int64_t depth;
} fed_matrix;

static void pack_chunk(const void *context, tv_span columns, float *packed) {
  const fed_matrix *fed = context;
  tv_matrix b = fed->b;
  b.data += columns.first * b.column_stride;
  tv_gemm_pack(tv_micro_get(), b, fed->depth, columns.end - columns.first, packed);
}

// The product of some rows of a 16-bit A, which are widened into `room`.
static tv_gemm widen_slab(const tv_call *call, tv_gemm gemm, tv_span rows, float *room, tv_team *team) {
  gemm.rows = rows.end - rows.first;
  tv_staging_convert(team, gemm.rows, gemm.depth, call->inputs[TV_FUSED_DATA]->dtype,
                     (tv_staged){(uint16_t *)gemm.a + rows.first * gemm.a_rows.stride, gemm.a_rows.stride},
                     TV_FLOAT32, (tv_staged){room, gemm.depth});
  gemm.a = room;
  gemm.a_rows.stride = gemm.depth;
  const int64_t skipped = rows.first * gemm.columns * (int64_t)tv_dtype_size(gemm.c_dtype);
  gemm.c = (float *)((char *)gemm.c + skipped);
  gemm.residual = gemm.residual ? (const float *)((const char *)gemm.residual + skipped) : NULL;
  return gemm;
}

static const float *stored_matrix(const tv_call *call, int64_t batch) {
  const tv_matmul_weights *weights = call->state;
  const tv_matmul_shape *product = &((const matmul_plan *)call->plan)->product;
  return weights->packed + tv_matmul_offset(product, &product->b, batch) /
                               (product->depth * product->columns) * weights->packed_count;
}

// Leaves a product with a fed B only some steps of its depth, which it adds to those before.
static void keep_steps(const tv_matmul_shape *product, tv_span steps, tv_gemm *gemm) {
  gemm->a += steps.first;
  gemm->b += steps.first * product->b.row_stride;
  gemm->depth = steps.end - steps.first;
  gemm->accumulate = steps.first > 0;
  if (steps.end < product->depth) {
    gemm->residual = NULL;
    gemm->epilogue = NULL;
  }
}

static void run_task(const matmul_job *job, int64_t batch, int64_t task, int worker) {
  const tv_matmul_weights *weights = job->call->state;
  const matmul_plan *plan = job->call->plan;
  const tv_matmul_shape *product = &plan->product;
  tv_gemm gemm = describe_matrix(job->call, batch);
  if (product->depth == 0) {
    gemm.b = gemm.c;  // never read
  } else if (weights->packed != NULL) {
    gemm.b = stored_matrix(job->call, batch);
  } else {
    gemm.b = element_at(job->call->inputs[TV_FUSED_WEIGHTS], tv_matmul_offset(product, &product->b, batch));
    gemm.b_stride = plan->packs_chunks ? 0 : product->b.row_stride;
    keep_steps(product, job->steps, &gemm);
  }
  if (plan->packs_chunks) {
    const fed_matrix fed = {{gemm.b, product->b.row_stride, product->b.column_stride}, gemm.depth};
    tv_chunks_multiply(&gemm, tv_gemm_split_part(job->micro, &gemm, job->split, task), pack_chunk, &fed,
                       tv_call_worker_scratch(job->call, worker));
  } else if (plan->slab_rows > 0) {
    gemm = widen_slab(job->call, gemm, tv_span_part(gemm.rows, TV_GEMM_ROW_UNIT, job->tasks, task),
                      tv_call_worker_scratch(job->call, worker), NULL);
    tv_gemm_run(job->micro, &gemm);
  } else {
    tv_gemm_run_share(job->micro, &gemm, job->tasks, task);
  }
}

static void run_part(void *context, int64_t index, int worker) {
  const matmul_job *job = context;
  run_task(job, index / job->tasks, index % job->tasks, worker);
}

static void run_whole_matrices(void *context, int64_t begin, int64_t end, int worker) {
  for (int64_t batch = begin; batch < end; batch++) {
    run_task(context, batch, 0, worker);
  }
}

static void multiply_steps(const tv_call *call, tv_span steps) {
  const matmul_plan *plan = call->plan;
  const tv_matmul_shape *product = &plan->product;
  const int threads = tv_team_size(call->team);
  matmul_job job = {call, tv_micro_get(), 1, {1, 1}, steps};
  if (plan->slab_rows == 0 && product->batch_count >= (int64_t)threads * BATCHES_PER_THREAD) {
    const int64_t cost =
        product->rows * product->columns * tv_clamp(product->depth / job.micro->width, 1, INT16_MAX);
    tv_parallel_range(call->team, product->batch_count, cost, run_whole_matrices, &job);
    return;
  }
  if (plan->packs_chunks) {
    job.split = tv_gemm_split_choose(job.micro, product->rows, product->columns, product->depth, threads);
    job.tasks = job.split.row_parts * job.split.panel_parts;
  } else if (plan->slab_rows > 0) {
    job.tasks = tv_round_up(tv_divide_up(product->rows, plan->slab_rows), threads);
  } else {
    job.tasks =
        tv_gemm_share_count(product->rows, (double)product->depth * (double)product->columns, threads);
  }
  tv_parallel_for(call->team, product->batch_count * job.tasks, run_part, &job);
}

static void multiply(const tv_call *call) {
  const matmul_plan *plan = call->plan;
  const int64_t depth = plan->product.depth;
  const int64_t slices = plan->packs_chunks ? tv_divide_up(depth, TV_GEMM_SLICE) : 1;
  for (int64_t slice = 0; slice < slices; slice++) {
    multiply_steps(call, tv_span_part(depth, 1, slices, slice));
  }
}

// One matrix of the batch, or each of its slabs, with the whole team.
static void multiply_together(const tv_call *call, int64_t batch) {
  const tv_block_matrix *blocks = &((const tv_matmul_weights *)call->state)->blocks;
  const int64_t slabs = ((const matmul_plan *)call->plan)->team_slabs;
  const tv_gemm whole = describe_matrix(call, batch);
  for (int64_t slab = 0; slab < tv_max(slabs, 1) && (slabs == 0 || !tv_team_stops(call->team)); slab++) {
    tv_gemm gemm = slabs > 0 ? widen_slab(call, whole, tv_span_part(whole.rows, 1, slabs, slab),
                                          call->scratch, call->team)
                             : whole;
    if (blocks->strips != NULL) {
      tv_block_product_run(call, blocks, &gemm);
    } else {
      gemm.b = stored_matrix(call, batch);
      tv_dense_multiply(&gemm);
    }
  }
}

static void add_scaled_c(const tv_matmul_shape *product, const float *c, float *y, tv_team *team) {
  tv_pace pace = {.team = team};
  for (int64_t row = 0; row < product->batch_count * product->rows && !tv_pace_stops(&pace, product->columns);
       row++) {
    const int64_t first = tv_matmul_offset(product, &product->c, row / product->rows) +
                          row % product->rows * product->c.row_stride;
    for (int64_t column = 0; column < product->columns; column++) {
      *y++ += product->beta * c[first + column * product->c.column_stride];
    }
  }
}

static tv_status run_matmul(const tv_call *call) {
  const tv_block_matrix *blocks = &((const tv_matmul_weights *)call->state)->blocks;
  const matmul_plan *plan = call->plan;
  if (plan->is_plain) {
    tv_matmul_plain_run(call, &plan->product);
    return TV_OK;
  }
  const bool together = blocks->strips != NULL || plan->team_slabs > 0;
  if (!together) {
    multiply(call);
  }
  for (int64_t batch = 0; together && batch < plan->product.batch_count; batch++) {
    multiply_together(call, batch);
  }
  if (plan->product.beta != 0 && !plan->adds_c) {
    add_scaled_c(&plan->product, call->inputs[TV_FUSED_BIAS]->data, call->outputs[0]->data, call->team);
  }
  return TV_OK;
}

#define FLOAT_PRODUCT                                                                                   \
  .dtypes = TV_FLOATS_TO_32, .floats_as = TV_FLOAT32, .strided_inputs = 1U << 0 | 1U << 1,              \
  .state_size = sizeof(tv_matmul_weights), .plan_size = sizeof(matmul_plan), .prepare = prepare_matmul, \
  .resize = resize_matmul, .run = run_matmul

static const tv_kernel kernels[] = {
    {.op = "MatMul", FLOAT_PRODUCT},
    {.op = "Gemm", FLOAT_PRODUCT},
    {.op = "FusedMatMul", .domain = TV_DOMAIN, FLOAT_PRODUCT},
    {.op = "WideningMatMul", .domain = TV_DOMAIN, FLOAT_PRODUCT},
};

TV_DEFINE_KERNELS(matmul, kernels);
