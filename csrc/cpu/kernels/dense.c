#include "cpu/kernels/dense.h"

#include <string.h>

#include "base/memory.h"
#include "cpu/kernels/gemm.h"

size_t tv_dense_packed_bytes(const tv_dense *dense) {
  const int64_t count = dense->dtype == TV_FLOAT64
                            ? dense->depth * dense->columns
                            : tv_gemm_packed_count(tv_micro_get(), dense->depth, dense->columns);
  return (size_t)tv_round_up(tv_max(count, 1) * (int64_t)tv_dtype_size(dense->dtype), TV_ALIGNMENT);
}

void tv_dense_pack(const tv_dense *dense, const void *weights, void *packed) {
  if (dense->dtype == TV_FLOAT32) {
    tv_gemm_pack(tv_micro_get(), (tv_matrix){weights, 1, dense->depth}, dense->depth, dense->columns, packed);
  } else if (dense->depth * dense->columns > 0) {
    memcpy(packed, weights, (size_t)(dense->depth * dense->columns) * sizeof(double));
  }
}

typedef struct dense_job {
  const tv_dense *dense;
  const tv_dense_operands *operands;
  tv_gemm gemm;
  int64_t shares;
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

static void multiply_share(void *context, int64_t share, int worker) {
  (void)worker;
  const dense_job *job = context;
  tv_gemm_run_share(tv_micro_get(), &job->gemm, job->shares, share);
}

void tv_dense_run(const tv_dense *dense, const tv_dense_operands *operands, tv_team *team) {
  dense_job job = {.dense = dense, .operands = operands};
  if (dense->dtype == TV_FLOAT64 || operands->rows == 0) {
    tv_parallel_range(team, operands->rows * dense->columns, dense->depth, multiply_doubles, &job);
    return;
  }
  job.gemm = (tv_gemm){.rows = operands->rows,
                       .columns = dense->columns,
                       .depth = dense->depth,
                       .a = operands->x,
                       .a_rows = {operands->x_stride, NULL},
                       .b = operands->packed,
                       .c = operands->y,
                       .c_rows = {operands->y_stride, NULL},
                       .bias = operands->bias,
                       .team = team};
  job.shares =
      tv_gemm_share_count(operands->rows, (double)dense->depth * (double)dense->columns, tv_team_size(team));
  tv_parallel_for(team, job.shares, multiply_share, &job);
}
