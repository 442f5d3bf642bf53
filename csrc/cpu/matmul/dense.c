#include "cpu/matmul/dense.h"

#include <string.h>

#include "base/memory.h"

size_t tv_dense_packed_bytes(const tv_dense *dense) {
  const int64_t count = dense->dtype == TV_FLOAT64
                            ? dense->depth * dense->columns
                            : tv_gemm_packed_count(tv_micro_get(), dense->depth, dense->columns);
  return (size_t)tv_round_up(tv_max(count, 1) * (int64_t)tv_dtype_size(dense->dtype), TV_ALIGNMENT);
}

// The panels of a 16-bit format lie as those of float32 do.
static void pack_halves(const tv_dense *dense, const uint16_t *weights, uint16_t *packed) {
  const tv_micro *micro = tv_micro_get();
  for (int64_t panel = 0; panel < tv_gemm_panel_count(micro, dense->columns); panel++) {
    const tv_span span = tv_gemm_panel_columns(micro, dense->columns, panel);
    const int64_t end = span.first + tv_gemm_padded_width(micro, span.end - span.first);
    for (int64_t step = 0; step < dense->depth; step++) {
      for (int64_t column = span.first; column < end; column++) {
        *packed++ = column < span.end ? weights[column * dense->depth + step] : 0;
      }
    }
  }
}

void tv_dense_pack(const tv_dense *dense, const void *weights, void *packed) {
  if (tv_is_narrow(dense->dtype)) {
    pack_halves(dense, weights, packed);
  } else if (dense->dtype == TV_FLOAT32) {
    tv_gemm_pack(tv_micro_get(), (tv_matrix){weights, 1, dense->depth}, dense->depth, dense->columns, packed);
  } else if (dense->depth * dense->columns > 0) {
    memcpy(packed, weights, (size_t)(dense->depth * dense->columns) * sizeof(double));
  }
}

typedef struct dense_job {
  const tv_dense *dense;
  const tv_dense_operands *operands;
} dense_job;

static void multiply_doubles(void *context, int64_t begin, int64_t end, int worker) {
  (void)worker;
  const dense_job *job = context;
  const tv_dense_operands *operands = job->operands;
  for (int64_t index = begin; index < end; index++) {
    const int64_t row = index / job->dense->columns;
    const int64_t column = index % job->dense->columns;
    const double *x = (const double *)operands->x + row * operands->x_stride;
    const double *w = (const double *)operands->packed + column * job->dense->depth;
    double sum = operands->bias != NULL ? ((const double *)operands->bias)[column] : 0;
    for (int64_t i = 0; i < job->dense->depth; i++) {
      sum += x[i] * w[i];
    }
    ((double *)operands->y)[row * operands->y_stride + column] = sum;
  }
}

typedef struct shared_product {
  const tv_gemm *gemm;
  int64_t shares;
} shared_product;

static void multiply_share(void *context, int64_t share, int worker) {
  (void)worker;
  const shared_product *job = context;
  tv_gemm_run_share(tv_micro_get(), job->gemm, job->shares, share);
}

void tv_dense_multiply(const tv_gemm *gemm) {
  shared_product job = {gemm, tv_gemm_share_count(gemm->rows, (double)gemm->depth * (double)gemm->columns,
                                                  tv_team_size(gemm->team))};
  tv_parallel_for(gemm->team, job.shares, multiply_share, &job);
}

void tv_dense_apply(const tv_dense *dense, const tv_dense_operands *operands, tv_team *team) {
  if (dense->dtype == TV_FLOAT64 || operands->rows == 0) {
    tv_parallel_range(team, operands->rows * dense->columns, dense->depth, multiply_doubles,
                      &(dense_job){dense, operands});
    return;
  }
  const tv_gemm gemm = {.rows = operands->rows,
                        .columns = dense->columns,
                        .depth = dense->depth,
                        .a = operands->x,
                        .a_rows = {operands->x_stride, NULL},
                        .format = dense->dtype == TV_FLOAT16    ? TV_GEMM_FLOAT16
                                  : dense->dtype == TV_BFLOAT16 ? TV_GEMM_BFLOAT16
                                                                : TV_GEMM_FLOAT32,
                        .b = operands->packed,
                        .c_dtype = operands->rounds ? dense->dtype : TV_FLOAT32,
                        .c = operands->y,
                        .c_rows = {operands->y_stride, NULL},
                        .bias = operands->bias,
                        .team = team};
  tv_dense_multiply(&gemm);
}
