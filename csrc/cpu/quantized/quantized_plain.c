#include <math.h>

#include "base/checked.h"
#include "cpu/quantized/quantize.h"
#include "cpu/quantized/quantized_product.h"

enum { PIECE = 128, MULTIPLY_COST = 4 };

int64_t tv_quantized_batch_offset(const tv_tensor *tensor, const int64_t *batch_dims, int batch_rank,
                                  int64_t batch) {
  int64_t offset = 0;
  for (int place = 1; place <= tensor->rank - 2; place++) {
    const int axis = tensor->rank - 2 - place;
    const int64_t size = batch_dims[batch_rank - place];
    offset += tensor->dims[axis] > 1 ? batch % size * tensor->strides[axis] : 0;
    batch /= size;
  }
  return offset;
}

typedef struct plain_job {
  const tv_call *call;
  int batch_rank;
  int64_t rows;
  int64_t columns;
  int64_t depth;
} plain_job;

static int64_t batch_offset(const plain_job *job, const tv_tensor *tensor, int64_t batch) {
  return tv_quantized_batch_offset(tensor, job->call->outputs[0]->dims, job->batch_rank, batch);
}

// The parameter of that row or column.
static double parameter(const plain_job *job, tv_quantized_role role, int64_t batch, int64_t index) {
  const tv_tensor *tensor = tv_quantized_input(job->call, role);
  if (tensor == NULL) {
    return 0;
  }
  if (tv_tensor_count(tensor) == 1) {
    return tv_tensor_get_float(tensor, 0);
  }
  const bool varies =
      tv_dims_product(tensor->dims, tensor->rank > 2 ? tensor->rank - 2 : 0, tensor->rank) > 1;
  return tv_tensor_get_float(tensor, batch_offset(job, tensor, batch) + (varies ? index : 0));
}

static double sum_of(const plain_job *job, int64_t batch, int64_t row, int64_t column) {
  const tv_tensor *x = tv_quantized_input(job->call, TV_QUANTIZED_X);
  const tv_tensor *w = tv_quantized_input(job->call, TV_QUANTIZED_W);
  const double x_zero_point = parameter(job, TV_QUANTIZED_X_ZERO_POINT, batch, row);
  const double w_zero_point = parameter(job, TV_QUANTIZED_W_ZERO_POINT, batch, column);
  double sum = 0;
  for (int64_t first = 0; first < job->depth; first += PIECE) {
    const int64_t count = tv_min(PIECE, job->depth - first);
    double left[PIECE];
    double right[PIECE];
    tv_dtype_convert(count, x->dtype,
                     (const char *)x->data + batch_offset(job, x, batch) + row * job->depth + first, 1,
                     TV_FLOAT64, left, 1);
    tv_dtype_convert(count, w->dtype,
                     (const char *)w->data + batch_offset(job, w, batch) + first * job->columns + column,
                     job->columns, TV_FLOAT64, right, 1);
    for (int64_t i = 0; i < count; i++) {
      sum += (left[i] - x_zero_point) * (right[i] - w_zero_point);
    }
  }
  return sum;
}

static void multiply_range(void *context, int64_t begin, int64_t end, int worker) {
  (void)worker;
  const plain_job *job = context;
  const tv_tensor *y = job->call->outputs[0];
  for (int64_t index = begin; index < end; index++) {
    const int64_t column = index % job->columns;
    const int64_t row = index / job->columns % job->rows;
    const int64_t batch = index / job->columns / job->rows;
    const double sum = sum_of(job, batch, row, column);
    if (y->dtype == TV_INT32) {
      ((uint32_t *)y->data)[index] = (uint32_t)(int64_t)sum;
      continue;
    }
    const float scale = (float)parameter(job, TV_QUANTIZED_X_SCALE, batch, row) *
                        (float)parameter(job, TV_QUANTIZED_W_SCALE, batch, column) /
                        (float)parameter(job, TV_QUANTIZED_Y_SCALE, batch, row);
    const double zero_point = parameter(job, TV_QUANTIZED_Y_ZERO_POINT, batch, row);
    double steps = (float)sum * scale;
    tv_quantized_store(&steps, &zero_point, 1, true, y->dtype, (char *)y->data + index);
  }
}

void tv_quantized_matmul_plain(const tv_call *call) {
  const tv_tensor *x = tv_quantized_input(call, TV_QUANTIZED_X);
  const tv_tensor *w = tv_quantized_input(call, TV_QUANTIZED_W);
  plain_job job = {.call = call,
                   .batch_rank = call->outputs[0]->rank - (x->rank > 1) - (w->rank > 1),
                   .rows = x->rank > 1 ? x->dims[x->rank - 2] : 1,
                   .columns = w->rank > 1 ? w->dims[w->rank - 1] : 1,
                   .depth = x->dims[x->rank - 1]};
  tv_parallel_range(call->team, tv_tensor_count(call->outputs[0]), MULTIPLY_COST * (job.depth + PIECE),
                    multiply_range, &job);
}
