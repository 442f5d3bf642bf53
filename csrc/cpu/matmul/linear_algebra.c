// Det and GroupedMatMul.
#include <inttypes.h>
#include <math.h>

#include "base/checked.h"
#include "cpu/common/movement.h"
#include "cpu/common/ranking.h"
#include "cpu/common/real.h"
#include "cpu/gemm/gemm.h"

// Gaussian elimination with partial pivoting, in place. The product's exponent is kept apart, so that only a
// determinant that is itself out of range overflows.
static double eliminate(double *matrix, int64_t side, tv_pace *pace) {
  double mantissa = 1;
  int64_t exponent = 0;
  for (int64_t step = 0; step < side && !tv_pace_stops(pace, side); step++) {
    double *top = matrix + step * side;
    double *pivot = top;
    for (double *row = top + side; row < matrix + side * side; row += side) {
      pivot = fabs(row[step]) > fabs(pivot[step]) || isnan(row[step]) ? row : pivot;
    }
    for (int64_t column = step; column < side; column++) {
      const double swapped = top[column];
      top[column] = pivot[column];
      pivot[column] = swapped;
    }
    if (top[step] == 0) {
      return 0 * fabs(mantissa);
    }
    int shift = 0;
    mantissa = frexp(mantissa * (pivot == top ? top[step] : -top[step]), &shift);
    exponent += shift;
    for (double *row = top + side; row < matrix + side * side && !tv_pace_stops(pace, side - step);
         row += side) {
      const double factor = row[step] / top[step];
      for (int64_t column = step + 1; column < side; column++) {
        row[column] -= factor * top[column];
      }
    }
  }
  return ldexp(mantissa, (int)tv_clamp(exponent, INT16_MIN, INT16_MAX));
}

static int64_t side_of(const tv_tensor *matrices) {
  return matrices->dims[matrices->rank - 1];
}

static tv_status resize_determinant(tv_resize *resize) {
  const int64_t side = side_of(resize->inputs[0]);
  resize->worker_scratch_bytes = (size_t)(side * side + 1) * sizeof(double);
  return TV_OK;
}

static void find_determinants(void *context, int64_t begin, int64_t end, int worker) {
  const tv_call *call = context;
  const int64_t side = side_of(call->inputs[0]);
  double *matrix = tv_call_worker_scratch(call, worker);
  tv_pace pace = {.team = call->team};
  for (int64_t index = begin; index < end; index++) {
    if (side > 0) {
      const tv_tensor *x = call->inputs[0];
      tv_paced_convert(&pace, side * side, x->dtype, tv_real_address(x->data, x->dtype, index * side * side),
                       1, TV_FLOAT64, matrix, 1);
    }
    tv_real_store(call->outputs[0]->data, call->outputs[0]->dtype, index, eliminate(matrix, side, &pace));
  }
}

static tv_status run_determinant(const tv_call *call) {
  const int64_t side = tv_min(side_of(call->inputs[0]), INT16_MAX);
  tv_parallel_range(call->team, tv_tensor_count(call->outputs[0]), side * side * side + 1, find_determinants,
                    (void *)call);
  return TV_OK;
}

// The selections are sorted by group. Each group's tokens are then the rows of one product, wherever they
// lie. The scratch memory has the selections, as many for the sort, and the offsets of the rows.
enum { GROUPED_BIAS = 3 };

static tv_status resize_grouped(tv_resize *resize) {
  const bool transposed = tv_node_int(resize->node, "transB") != 0;
  const tv_tensor *output = resize->outputs[0];
  const int64_t depth = resize->inputs[0]->dims[1];
  const int64_t columns = output->dims[2];
  tv_gemm *gemm = resize->plan;
  *gemm =
      (tv_gemm){.rows = output->dims[0] * output->dims[1],
                .columns = columns,
                .depth = depth,
                .a.dtype = output->dtype,
                .b = tv_gemm_strided(output->dtype, NULL, transposed ? 1 : columns, transposed ? depth : 1),
                .c.dtype = output->dtype};
  int64_t bytes = 0;
  if (!tv_checked_multiply(gemm->rows, 2 * (sizeof(tv_ranked) + sizeof(int64_t)), &bytes)) {
    return tv_out_of_memory();
  }
  resize->scratch_bytes = (size_t)bytes;
  tv_gemm_plan_step(resize, gemm);
  if (tv_node_input(resize->node, GROUPED_BIAS) != NULL) {
    resize->inputs[GROUPED_BIAS]->dtype = gemm->kernel->sums;
  }
  resize->flops = 2 * (double)tv_tensor_count(output) * (double)depth;
  return TV_OK;
}

static void multiply_group(const tv_call *call, const tv_ranked *members, int64_t count, int64_t *offsets) {
  const int64_t group = (int64_t)members[0].key;
  const tv_tensor *bias = tv_call_input(call, GROUPED_BIAS);
  tv_gemm gemm = *(const tv_gemm *)call->plan;
  for (int64_t row = 0; row < count; row++) {
    offsets[row] = members[row].index / call->outputs[0]->dims[1] * gemm.depth;
    offsets[count + row] = members[row].index * gemm.columns;
  }
  gemm.rows = count;
  gemm.a = (tv_rows){gemm.a.dtype, call->inputs[0]->data, {0, offsets}};
  gemm.b.data = tv_gemm_advance(call->inputs[1]->data, group * gemm.depth * gemm.columns, gemm.b.dtype);
  gemm.c = (tv_rows){gemm.c.dtype, call->outputs[0]->data, {0, offsets + count}};
  gemm.bias = bias != NULL ? tv_gemm_advance(bias->data, group * gemm.columns, bias->dtype) : NULL;
  tv_gemm_lend(&gemm, call);
  tv_gemm_run(&gemm, NULL);
}

static tv_status run_grouped(const tv_call *call) {
  const int64_t count = tv_tensor_count(call->inputs[2]);
  const int64_t groups = call->inputs[1]->dims[0];
  tv_ranked *selections = call->scratch;
  tv_pace pace = {.team = call->team};
  for (int64_t index = 0; index < count && !tv_pace_stops(&pace, 1); index++) {
    const int64_t group = tv_tensor_get_int(call->inputs[2], index);
    if (group < 0 || group >= groups) {
      return tv_fail(TV_RUN_ERROR, "group %" PRId64 " is chosen, but there are %" PRId64, group, groups);
    }
    selections[index] = (tv_ranked){(uint64_t)group, index};
  }
  tv_ranking_sort(selections, selections + count, count, &pace);
  int64_t first = 0;
  for (int64_t end = 1; end <= count && !tv_pace_stops(&pace, 1); end++) {
    if (end == count || selections[end].key != selections[first].key) {
      multiply_group(call, selections + first, end - first, (int64_t *)(selections + 2 * count));
      first = end;
    }
  }
  return TV_OK;
}

static const tv_kernel kernels[] = {
    {.op = "Det", .resize = resize_determinant, .run = run_determinant},
    {.op = "GroupedMatMul", .plan_size = sizeof(tv_gemm), .resize = resize_grouped, .run = run_grouped},
};

TV_DEFINE_KERNELS(linear_algebra, kernels);
