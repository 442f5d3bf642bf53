// Matrix products of doubles and of integers, in plain loops. Integers wrap.
#include <string.h>

#include "base/checked.h"
#include "cpu/kernels/families.h"
#include "cpu/kernels/product.h"
#include "ops/fused.h"

static tv_status resize_plain(tv_resize *resize) {
  tv_product_describe(resize, resize->plan);
  return TV_OK;
}

// Where one row of the product finds its operands, in elements.
typedef struct row_offsets {
  int64_t a;
  int64_t b;
  int64_t c;
  int64_t y;
} row_offsets;

static void multiply_doubles(const tv_call *call, row_offsets at) {
  const tv_product *product = call->plan;
  const double *a = call->inputs[0]->data;
  const double *b = call->inputs[1]->data;
  const tv_tensor *residual = tv_call_input(call, TV_FUSED_RESIDUAL);
  double *y = (double *)call->outputs[0]->data + at.y;
  for (int64_t k = 0; k < product->depth; k++) {
    const double factor = a[at.a + k * product->a.column_stride];
    for (int64_t j = 0; j < product->columns; j++) {
      y[j] += factor * b[at.b + k * product->b.row_stride + j * product->b.column_stride];
    }
  }
  for (int64_t j = 0; j < product->columns; j++) {
    double sum = product->alpha * y[j];
    sum += product->beta != 0
               ? product->beta * ((const double *)call->inputs[2]->data)[at.c + j * product->c.column_stride]
               : 0;
    sum += residual != NULL ? ((const double *)residual->data)[at.y + j] : 0;
    y[j] = tv_finish_apply(&product->finish, sum);
  }
}

static void multiply_integers(const tv_call *call, row_offsets at) {
  const tv_product *product = call->plan;
  const uint64_t *a = call->inputs[0]->data;
  const uint64_t *b = call->inputs[1]->data;
  uint64_t *y = (uint64_t *)call->outputs[0]->data + at.y;
  for (int64_t k = 0; k < product->depth; k++) {
    const uint64_t factor = a[at.a + k * product->a.column_stride];
    for (int64_t j = 0; j < product->columns; j++) {
      y[j] += factor * b[at.b + k * product->b.row_stride + j * product->b.column_stride];
    }
  }
  for (int64_t j = 0; j < product->columns; j++) {
    const uint64_t c = product->beta != 0
                           ? ((const uint64_t *)call->inputs[2]->data)[at.c + j * product->c.column_stride]
                           : 0;
    if (product->alpha == 1 && (product->beta == 1 || product->beta == 0)) {
      y[j] += c;
    } else {
      const double scaled = product->alpha * (double)(int64_t)y[j] + product->beta * (double)(int64_t)c;
      tv_dtype_convert(1, TV_FLOAT64, &scaled, 1, TV_INT64, &y[j], 1);
    }
  }
}

static void run_rows(void *context, int64_t begin, int64_t end, int worker) {
  (void)worker;
  const tv_call *call = context;
  const tv_product *product = call->plan;
  for (int64_t index = begin; index < end; index++) {
    const int64_t batch = index / product->rows;
    const int64_t row = index % product->rows;
    const row_offsets at = {tv_product_offset(product, &product->a, batch) + row * product->a.row_stride,
                            tv_product_offset(product, &product->b, batch),
                            tv_product_offset(product, &product->c, batch) + row * product->c.row_stride,
                            index * product->columns};
    memset((uint64_t *)call->outputs[0]->data + at.y, 0, (size_t)product->columns * sizeof(uint64_t));
    (call->outputs[0]->dtype == TV_FLOAT64 ? multiply_doubles : multiply_integers)(call, at);
  }
}

static tv_status run_plain(const tv_call *call) {
  const tv_product *product = call->plan;
  tv_parallel_range(call->team, product->batch_count * product->rows,
                    product->columns * tv_max(product->depth, 1), run_rows, (void *)call);
  return TV_OK;
}

#define PLAIN_PRODUCT                                                                                    \
  .dtypes = TV_ONLY(TV_FLOAT64) | TV_INTEGERS, .integers_as = TV_INT64, .plan_size = sizeof(tv_product), \
  .resize = resize_plain, .run = run_plain

static const tv_kernel kernels[] = {
    {.op = "MatMul", PLAIN_PRODUCT},
    {.op = "Gemm", PLAIN_PRODUCT},
    {.op = "FusedMatMul", .domain = TV_DOMAIN, PLAIN_PRODUCT},
};

TV_DEFINE_KERNELS(matmul_plain, kernels);
