// A task takes one tile of results. It subtracts the zero points from its operands, which is exact in
// float64, has the product layer multiply them, and rescales each sum by itself.
#include "base/memory.h"
#include "cpu/gemm/gemm.h"
#include "cpu/quantized/quantize.h"
#include "cpu/quantized/quantized_product.h"

enum {
  TILE = 48,           // Rows and columns.
  STORING_COST = 128,  // Of one result, in simple operations.
};

typedef struct plain_job {
  const tv_call *call;
  int batch_rank;
  int64_t rows;
  int64_t columns;
} plain_job;

// Where a dense tensor that is broadcast to the stack of results has that matrix.
static int64_t batch_offset(const plain_job *job, const tv_tensor *tensor, int64_t batch) {
  int64_t offset = 0;
  for (int place = 1; place <= tensor->rank - 2; place++) {
    const int axis = tensor->rank - 2 - place;
    const int64_t size = job->call->outputs[0]->dims[job->batch_rank - place];
    offset += tensor->dims[axis] > 1 ? batch % size * tensor->strides[axis] : 0;
    batch /= size;
  }
  return offset;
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

static int64_t rows_of(const tv_tensor *x) {
  return x->rank > 1 ? x->dims[x->rank - 2] : 1;
}

static int64_t columns_of(const tv_tensor *w) {
  return w->rank > 1 ? w->dims[w->rank - 1] : 1;
}

// The product of the largest tile, whose B is column-major. A worker's scratch memory has the product's own,
// and then A, B and C.
static tv_gemm plan_tile(const tv_tensor *x, const tv_tensor *w, size_t *out_own_bytes) {
  const int64_t depth = x->dims[x->rank - 1];
  tv_gemm gemm = {.rows = tv_min(rows_of(x), TILE),
                  .columns = tv_min(columns_of(w), TILE),
                  .depth = depth,
                  .a = {TV_FLOAT64, NULL, {depth, NULL}},
                  .b = tv_gemm_strided(TV_FLOAT64, NULL, 1, depth),
                  .c = {TV_FLOAT64, NULL, {TILE, NULL}}};
  *out_own_bytes = (size_t)tv_round_up((int64_t)tv_gemm_plan(&gemm), TV_ALIGNMENT);
  return gemm;
}

size_t tv_quantized_matmul_plain_scratch(const tv_tensor *x, const tv_tensor *w) {
  size_t own_bytes = 0;
  const tv_gemm gemm = plan_tile(x, w, &own_bytes);
  return own_bytes + (size_t)((gemm.rows + gemm.columns) * gemm.depth + gemm.rows * TILE) * sizeof(double);
}

// Some rows of X, or columns of W, as dense lines less their zero points.
static void center(const plain_job *job, tv_quantized_role role, int64_t batch, tv_span lines, int64_t depth,
                   double *target) {
  const tv_tensor *tensor = tv_quantized_input(job->call, role);
  const bool is_x = role == TV_QUANTIZED_X;
  for (int64_t line = lines.first; line < lines.end && depth > 0; line++, target += depth) {
    const char *first =
        (const char *)tensor->data + batch_offset(job, tensor, batch) + line * (is_x ? depth : 1);
    const double zero_point =
        parameter(job, is_x ? TV_QUANTIZED_X_ZERO_POINT : TV_QUANTIZED_W_ZERO_POINT, batch, line);
    tv_dtype_convert(depth, tensor->dtype, first, is_x ? 1 : job->columns, TV_FLOAT64, target, 1);
    for (int64_t i = 0; i < depth; i++) {
      target[i] -= zero_point;
    }
  }
}

static void store_result(const plain_job *job, int64_t batch, int64_t row, int64_t column, double sum) {
  const tv_tensor *y = job->call->outputs[0];
  const int64_t index = (batch * job->rows + row) * job->columns + column;
  if (y->dtype == TV_INT32) {
    ((uint32_t *)y->data)[index] = (uint32_t)(int64_t)sum;
    return;
  }
  const float scale = (float)parameter(job, TV_QUANTIZED_X_SCALE, batch, row) *
                      (float)parameter(job, TV_QUANTIZED_W_SCALE, batch, column) /
                      (float)parameter(job, TV_QUANTIZED_Y_SCALE, batch, row);
  const double zero_point = parameter(job, TV_QUANTIZED_Y_ZERO_POINT, batch, row);
  double steps = (float)sum * scale;
  tv_quantized_store(&steps, &zero_point, 1, true, y->dtype, (char *)y->data + index);
}

static tv_span tile_span(int64_t count, int64_t tile) {
  return (tv_span){tile * TILE, tv_min(tile * TILE + TILE, count)};
}

static void multiply_tiles(void *context, int64_t begin, int64_t end, int worker) {
  const plain_job *job = context;
  const int64_t across = tv_divide_up(job->columns, TILE);
  const int64_t down = tv_divide_up(job->rows, TILE);
  size_t own_bytes = 0;
  tv_gemm gemm = plan_tile(tv_quantized_input(job->call, TV_QUANTIZED_X),
                           tv_quantized_input(job->call, TV_QUANTIZED_W), &own_bytes);
  gemm.scratch = tv_call_worker_scratch(job->call, worker);
  double *a = (double *)(gemm.scratch + own_bytes);
  double *b = a + gemm.rows * gemm.depth;
  double *sums = b + gemm.columns * gemm.depth;
  gemm.a.data = a;
  gemm.b.data = b;
  gemm.c.data = sums;
  for (int64_t tile = begin; tile < end; tile++) {
    const int64_t batch = tile / across / down;
    const tv_span rows = tile_span(job->rows, tile / across % down);
    const tv_span columns = tile_span(job->columns, tile % across);
    center(job, TV_QUANTIZED_X, batch, rows, gemm.depth, a);
    center(job, TV_QUANTIZED_W, batch, columns, gemm.depth, b);
    tv_gemm_run_part(&gemm, (tv_span){0, tv_span_length(rows)}, (tv_span){0, tv_span_length(columns)});
    for (int64_t row = rows.first; row < rows.end; row++) {
      for (int64_t column = columns.first; column < columns.end; column++) {
        store_result(job, batch, row, column, sums[(row - rows.first) * TILE + column - columns.first]);
      }
    }
  }
}

void tv_quantized_matmul_plain(const tv_call *call) {
  const tv_tensor *x = tv_quantized_input(call, TV_QUANTIZED_X);
  const tv_tensor *w = tv_quantized_input(call, TV_QUANTIZED_W);
  const tv_tensor *y = call->outputs[0];
  plain_job job = {call, y->rank - (x->rank > 1) - (w->rank > 1), rows_of(x), columns_of(w)};
  const int64_t tiles = tv_dims_product(y->dims, 0, job.batch_rank) * tv_divide_up(job.rows, TILE) *
                        tv_divide_up(job.columns, TILE);
  const int64_t results = tv_min(job.rows, TILE) * tv_min(job.columns, TILE);
  tv_parallel_range(call->team, tiles, results * (x->dims[x->rank - 1] + STORING_COST), multiply_tiles, &job);
}
