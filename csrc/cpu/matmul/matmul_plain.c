// Matrix products of doubles and of integers, on loose_product.h. Integers wrap.
#include "cpu/matmul/matmul_plain.h"

#include "cpu/common/real.h"
#include "cpu/families.h"
#include "cpu/matmul/loose_product.h"
#include "ops/fused.h"

// One matrix of the batch.
typedef struct plain_job {
  const tv_call *call;
  const tv_matmul_shape *product;
  int64_t batch;
} plain_job;

static void finish_reals(const plain_job *job, int64_t c_offset, int64_t y_offset, int64_t count,
                         void *sums) {
  const tv_matmul_shape *product = job->product;
  const tv_dtype dtype = tv_loose_sum_dtype(job->call->outputs[0]->dtype);
  const tv_tensor *c = tv_call_input(job->call, TV_FUSED_BIAS);
  const tv_tensor *residual = tv_call_input(job->call, TV_FUSED_RESIDUAL);
  for (int64_t i = 0; i < count; i++) {
    double sum = product->alpha * tv_real_load(sums, dtype, i);
    sum += product->beta != 0
               ? product->beta * tv_real_load(c->data, c->dtype, c_offset + i * product->c.column_stride)
               : 0;
    sum += residual != NULL ? tv_real_load(residual->data, residual->dtype, y_offset + i) : 0;
    tv_real_store(sums, dtype, i, tv_epilogue_apply(&product->epilogue, sum));
  }
}

static void finish_integers(const plain_job *job, int64_t c_offset, int64_t count, uint64_t *sums) {
  const tv_matmul_shape *product = job->product;
  const tv_tensor *c = tv_call_input(job->call, TV_FUSED_BIAS);
  for (int64_t i = 0; i < count; i++) {
    int64_t addend = 0;
    if (product->beta != 0) {
      tv_dtype_convert(1, c->dtype,
                       tv_real_address(c->data, c->dtype, c_offset + i * product->c.column_stride), 1,
                       TV_INT64, &addend, 1);
    }
    if (product->alpha == 1 && (product->beta == 1 || product->beta == 0)) {
      sums[i] += (uint64_t)addend;
    } else {
      const double scaled = product->alpha * (double)(int64_t)sums[i] + product->beta * (double)addend;
      tv_dtype_convert(1, TV_FLOAT64, &scaled, 1, TV_INT64, &sums[i], 1);
    }
  }
}

static void finish(const void *context, int64_t row, int64_t column, int64_t count, void *sums) {
  const plain_job *job = context;
  const tv_matmul_shape *product = job->product;
  const int64_t c_offset = tv_matmul_offset(product, &product->c, job->batch) + row * product->c.row_stride +
                           column * product->c.column_stride;
  if (tv_dtype_is_integer(job->call->outputs[0]->dtype)) {
    finish_integers(job, c_offset, count, sums);
  } else {
    finish_reals(job, c_offset, (job->batch * product->rows + row) * product->columns + column, count, sums);
  }
}

// Without the operands' addresses.
static tv_loose_product describe(const tv_node *node, const tv_matmul_shape *product) {
  const bool finishes = product->alpha != 1 || product->beta != 0 ||
                        !tv_epilogue_is_none(&product->epilogue) ||
                        tv_node_input(node, TV_FUSED_RESIDUAL) != NULL;
  return (tv_loose_product){.rows = product->rows,
                            .columns = product->columns,
                            .depth = product->depth,
                            .a = {tv_node_input(node, TV_FUSED_DATA)->fact.type.dtype, NULL,
                                  product->a.row_stride, product->a.column_stride},
                            .b = {tv_node_input(node, TV_FUSED_WEIGHTS)->fact.type.dtype, NULL,
                                  product->b.row_stride, product->b.column_stride},
                            .c = {node->outputs[0]->fact.type.dtype, NULL, product->columns, 1},
                            .finish = finishes ? finish : NULL};
}

void tv_matmul_plain_resize(tv_resize *resize, tv_matmul_shape *out_product) {
  tv_matmul_describe(resize, out_product);
  const tv_loose_product loose = describe(resize->node, out_product);
  resize->worker_scratch_bytes = tv_loose_product_scratch(&loose);
}

static void multiply_parts(void *context, int64_t begin, int64_t end, int worker) {
  plain_job job = *(const plain_job *)context;
  const tv_call *call = job.call;
  const tv_matmul_shape *product = job.product;
  tv_loose_product loose = describe(call->node, product);
  const int64_t parts = tv_loose_product_parts(&loose);
  tv_pace pace = {.team = call->team};
  loose.context = &job;
  for (int64_t task = begin; task < end; task++) {
    job.batch = task / parts;
    if (product->depth > 0) {
      loose.a.data = tv_real_address(call->inputs[TV_FUSED_DATA]->data, loose.a.dtype,
                                     tv_matmul_offset(product, &product->a, job.batch));
      loose.b.data = tv_real_address(call->inputs[TV_FUSED_WEIGHTS]->data, loose.b.dtype,
                                     tv_matmul_offset(product, &product->b, job.batch));
    }
    loose.c.data =
        tv_real_address(call->outputs[0]->data, loose.c.dtype, job.batch * product->rows * product->columns);
    tv_loose_product_run(&loose, task % parts, tv_call_worker_scratch(call, worker), &pace);
  }
}

void tv_matmul_plain_run(const tv_call *call, const tv_matmul_shape *product) {
  const tv_loose_product loose = describe(call->node, product);
  tv_parallel_range(call->team, product->batch_count * tv_loose_product_parts(&loose),
                    tv_loose_product_part_cost(&loose), multiply_parts, &(plain_job){call, product, 0});
}

static tv_status resize_plain(tv_resize *resize) {
  tv_matmul_plain_resize(resize, resize->plan);
  return TV_OK;
}

static tv_status run_plain(const tv_call *call) {
  tv_matmul_plain_run(call, call->plan);
  return TV_OK;
}

#define PLAIN_PRODUCT                                                               \
  .dtypes = TV_ONLY(TV_FLOAT64) | TV_INTEGERS, .strided_inputs = 1U << 0 | 1U << 1, \
  .plan_size = sizeof(tv_matmul_shape), .resize = resize_plain, .run = run_plain

static const tv_kernel kernels[] = {
    {.op = "MatMul", PLAIN_PRODUCT},
    {.op = "Gemm", PLAIN_PRODUCT},
    {.op = "FusedMatMul", .domain = TV_DOMAIN, PLAIN_PRODUCT},
};

TV_DEFINE_KERNELS(matmul_plain, kernels);
