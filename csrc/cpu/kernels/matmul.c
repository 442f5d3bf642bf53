// MatMul, Gemm and FusedMatMul in float32, on gemm.h.
//
// A constant B is packed once. Any other is packed by each task, a few panels at a time, just before their
// use; or, under so few rows that packing would cost as much as multiplying, it is read where it lies.
#include "base/cpu.h"
#include "base/memory.h"
#include "cpu/kernels/families.h"
#include "cpu/kernels/gemm.h"
#include "cpu/kernels/product.h"
#include "ops/fused.h"

enum {
  IN_PLACE_ROWS = 12,
  CHUNKS_PER_CACHE = 4,    // the freshly packed panels leave the rest of the second-level cache to A
  CHUNK_UNIT = 64,         // whole panels on every instruction set
  BATCHES_PER_THREAD = 4,  // with this many, whole matrices balance well enough
};

typedef struct matmul_state {
  tv_constant *b;  // or NULL
} matmul_state;

typedef struct matmul_plan {
  tv_product product;
  const float *packed;  // a constant B, matrix after matrix
  bool reads_in_place;
  int64_t chunk_columns;  // packed at a time, otherwise
  // Whether the product's own epilogue can add C. It is then a bias if its rows are alike, and otherwise a
  // residual.
  bool adds_c;
} matmul_plan;

typedef struct packing_parameters {
  int64_t depth;
  int64_t columns;
  int64_t row_stride;
  int64_t column_stride;
} packing_parameters;

static void pack_constant(const tv_tensor *source, const void *parameters, void *target) {
  const packing_parameters *p = parameters;
  const tv_micro *micro = tv_micro_get();
  const int64_t size = p->depth * p->columns;
  for (int64_t matrix = 0; matrix * size < tv_tensor_count(source); matrix++) {
    tv_gemm_pack(
        micro, (tv_matrix){(const float *)source->data + matrix * size, p->row_stride, p->column_stride},
        p->depth, p->columns, (float *)target + matrix * tv_gemm_packed_count(micro, p->depth, p->columns));
  }
}

static tv_status plan_constant(tv_resize *resize, const tv_constant *b, matmul_plan *plan) {
  const tv_product *product = &plan->product;
  const packing_parameters parameters = {product->depth, product->columns, product->b.row_stride,
                                         product->b.column_stride};
  const int64_t matrices = tv_tensor_count(&b->tensor) / (product->depth * product->columns);
  const int64_t count = matrices * tv_gemm_packed_count(tv_micro_get(), product->depth, product->columns);
  const tv_packing packing = {pack_constant, &parameters, sizeof parameters, TV_FLOAT32,
                              (size_t)count * sizeof(float)};
  const void *packed = NULL;
  TV_TRY(tv_weights_pack(resize->weights, b, &packing, &packed));
  plan->packed = packed;
  return TV_OK;
}

static void plan_fed(tv_resize *resize, matmul_plan *plan) {
  const tv_micro *micro = tv_micro_get();
  const tv_product *product = &plan->product;
  plan->reads_in_place = product->rows <= IN_PLACE_ROWS && product->b.column_stride == 1 &&
                         product->b.row_stride != 0 && product->columns % micro->width == 0;
  const int64_t fitting =
      (int64_t)(tv_cpu_get()->l2_bytes / CHUNKS_PER_CACHE / sizeof(float)) / tv_max(product->depth, 1);
  plan->chunk_columns = tv_min(tv_max(fitting / CHUNK_UNIT, 1) * CHUNK_UNIT, product->columns);
  if (!plan->reads_in_place) {
    resize->worker_scratch_bytes =
        (size_t)tv_gemm_packed_count(micro, product->depth, plan->chunk_columns) * sizeof(float);
  }
}

static tv_status prepare_matmul(tv_prepare *prepare) {
  ((matmul_state *)prepare->state)->b = tv_prepare_take(prepare, TV_FUSED_WEIGHTS);
  return TV_OK;
}

static tv_status resize_matmul(tv_resize *resize) {
  const matmul_state *state = resize->state;
  matmul_plan *plan = resize->plan;
  tv_product *product = &plan->product;
  tv_product_describe(resize, product);
  if (product->depth > 1 && product->a.column_stride != 1) {
    tv_tensor_set_order(resize->inputs[0],
                        tv_node_int(resize->node, "transA") != 0 ? (tv_order){{1, 0}} : tv_order_row_major());
    tv_product_describe(resize, product);
  }
  plan->adds_c =
      product->alpha == 1 && product->beta == 1 && (product->c.column_stride == 1 || product->columns == 1);
  product->finish.scale *= product->alpha;
  if (state->b != NULL && product->depth > 0 && product->columns > 0) {
    return plan_constant(resize, state->b, plan);
  }
  plan_fed(resize, plan);
  return TV_OK;
}

typedef struct matmul_job {
  const tv_call *call;
  const tv_micro *micro;
  tv_gemm_split split;
} matmul_job;

// One matrix of the batch, without its B.
static tv_gemm describe_matrix(const tv_call *call, int64_t batch) {
  const matmul_plan *plan = call->plan;
  const tv_product *product = &plan->product;
  const int64_t offset = batch * product->rows * product->columns;
  tv_gemm gemm = {
      .rows = product->rows,
      .columns = product->columns,
      .depth = product->depth,
      .a = call->inputs[0]->data,
      .c = (float *)call->outputs[0]->data + offset,
      .c_rows = {product->columns, NULL},
      .finish = &product->finish,
  };
  if (product->depth > 0) {
    gemm.a += tv_product_offset(product, &product->a, batch);
    gemm.a_rows.stride = product->a.row_stride;
  }
  const tv_tensor *residual = tv_call_input(call, TV_FUSED_RESIDUAL);
  if (residual != NULL) {
    gemm.residual = (const float *)residual->data + offset;
  }
  if (plan->adds_c && product->c.row_stride == 0) {
    gemm.bias = call->inputs[TV_FUSED_BIAS]->data;
  } else if (plan->adds_c) {
    gemm.residual = call->inputs[TV_FUSED_BIAS]->data;
  }
  gemm.residual_rows = gemm.c_rows;
  return gemm;
}

static void pack_and_multiply(const matmul_job *job, const tv_gemm *whole, tv_matrix b, int64_t task,
                              float *scratch) {
  const matmul_plan *plan = job->call->plan;
  const tv_gemm_part part = tv_gemm_split_part(job->micro, whole, job->split, task);
  const int64_t end = tv_gemm_panel_columns(job->micro, whole->columns, part.panels.end - 1).end;
  for (int64_t first = tv_gemm_panel_columns(job->micro, whole->columns, part.panels.first).first;
       first < end; first += plan->chunk_columns) {
    tv_gemm gemm = *whole;
    gemm.columns = tv_min(plan->chunk_columns, end - first);
    gemm.b = scratch;
    gemm.c += first;
    gemm.bias = gemm.bias != NULL ? gemm.bias + first : NULL;
    gemm.residual = gemm.residual != NULL ? gemm.residual + first : NULL;
    tv_gemm_pack(job->micro, (tv_matrix){b.data + first * b.column_stride, b.row_stride, b.column_stride},
                 gemm.depth, gemm.columns, scratch);
    tv_gemm_run_part(job->micro, &gemm, part.rows,
                     (tv_span){0, tv_gemm_panel_count(job->micro, gemm.columns)});
  }
}

static void run_task(const matmul_job *job, int64_t batch, int64_t task, int worker) {
  const matmul_plan *plan = job->call->plan;
  const tv_product *product = &plan->product;
  tv_gemm gemm = describe_matrix(job->call, batch);
  const int64_t offset = tv_product_offset(product, &product->b, batch);
  if (product->depth == 0) {
    gemm.b = gemm.c;  // never read
  } else if (plan->packed != NULL) {
    gemm.b = plan->packed + offset / (gemm.depth * gemm.columns) *
                                tv_gemm_packed_count(job->micro, gemm.depth, gemm.columns);
  } else if (plan->reads_in_place) {
    gemm.b = (const float *)job->call->inputs[1]->data + offset;
    gemm.b_stride = product->b.row_stride;
  } else {
    const tv_matrix b = {(const float *)job->call->inputs[1]->data + offset, product->b.row_stride,
                         product->b.column_stride};
    pack_and_multiply(job, &gemm, b, task, tv_call_worker_scratch(job->call, worker));
    return;
  }
  tv_gemm_run_task(job->micro, &gemm, job->split, task);
}

static void run_part(void *context, int64_t index, int worker) {
  const matmul_job *job = context;
  const int64_t tasks = job->split.row_parts * job->split.panel_parts;
  run_task(job, index / tasks, index % tasks, worker);
}

static void run_whole_matrices(void *context, int64_t begin, int64_t end, int worker) {
  for (int64_t batch = begin; batch < end; batch++) {
    run_task(context, batch, 0, worker);
  }
}

static void add_scaled_c(const tv_product *product, const float *c, float *y) {
  for (int64_t row = 0; row < product->rows; row++) {
    for (int64_t column = 0; column < product->columns; column++) {
      *y++ += product->beta * c[row * product->c.row_stride + column * product->c.column_stride];
    }
  }
}

static tv_status run_matmul(const tv_call *call) {
  const matmul_plan *plan = call->plan;
  const tv_product *product = &plan->product;
  const int threads = tv_team_size(call->team);
  matmul_job job = {call, tv_micro_get(), {1, 1}};
  if (product->batch_count >= (int64_t)threads * BATCHES_PER_THREAD) {
    const int64_t cost =
        product->rows * product->columns * tv_clamp(product->depth / job.micro->width, 1, INT16_MAX);
    tv_parallel_range(call->team, product->batch_count, cost, run_whole_matrices, &job);
  } else {
    job.split = tv_gemm_split_choose(job.micro, product->rows, product->columns, product->depth, threads);
    tv_parallel_for(call->team, product->batch_count * job.split.row_parts * job.split.panel_parts, run_part,
                    &job);
  }
  if (product->beta != 0 && !plan->adds_c) {
    add_scaled_c(product, call->inputs[2]->data, call->outputs[0]->data);
  }
  return TV_OK;
}

#define FLOAT_PRODUCT                                                                              \
  .dtypes = TV_FLOATS_TO_32, .floats_as = TV_FLOAT32, .strided_inputs = 1U << 0 | 1U << 1,         \
  .state_size = sizeof(matmul_state), .plan_size = sizeof(matmul_plan), .prepare = prepare_matmul, \
  .resize = resize_matmul, .run = run_matmul

static const tv_kernel kernels[] = {
    {.op = "MatMul", FLOAT_PRODUCT},
    {.op = "Gemm", FLOAT_PRODUCT},
    {.op = "FusedMatMul", .domain = TV_DOMAIN, FLOAT_PRODUCT},
};

TV_DEFINE_KERNELS(matmul, kernels);
