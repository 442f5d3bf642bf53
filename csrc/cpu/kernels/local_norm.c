// LpNormalization and LRN, which divide each element by a norm of the elements around it on one axis.
#include <math.h>

#include "base/checked.h"
#include "cpu/kernels/families.h"
#include "cpu/kernels/real.h"
#include "cpu/kernels/slab.h"
#include "cpu/micro/reduce.h"
#include "ops/movement.h"

// About what a power costs, in simple operations.
enum { POWER_COST = 16 };

static tv_status resize_local(tv_resize *resize) {
  tv_slab *slab = resize->plan;
  const int axis =
      tv_op_is(resize->node->op, NULL, "LRN") ? 1 : tv_node_axis(resize->node, resize->inputs[0]->rank);
  *slab = tv_slab_around(resize->inputs[0], 1U << axis);
  tv_tensor_set_order(resize->outputs[0], slab->order);
  return TV_OK;
}

// Each column's sum of magnitudes, or of squares.
static void sum_columns(const void *x, tv_dtype dtype, tv_columns columns, bool squares, double *out_sums) {
  if (dtype == TV_FLOAT32 && columns.stride == 1) {
    float sum = 0;
    tv_micro_get()->reduce->rows(squares ? TV_REDUCE_SQUARES : TV_REDUCE_MAGNITUDES, x, 1, columns.length, 1,
                                 &sum);
    *out_sums = sum;
    return;
  }
  for (int64_t column = 0; column < columns.width; column++) {
    out_sums[column] = 0;
  }
  for (int64_t row = 0; row < columns.length; row++) {
    for (int64_t column = 0; column < columns.width; column++) {
      const double value = tv_real_load(x, dtype, row * columns.stride + column);
      out_sums[column] += squares ? value * value : fabs(value);
    }
  }
}

// A column of zeros stays zero.
static void normalize_strips(void *context, int64_t begin, int64_t end, int worker) {
  (void)worker;
  static const double zeros[TV_SLAB_STRIP_WIDTH];
  const tv_call *call = context;
  const tv_slab *slab = call->plan;
  const tv_dtype dtype = call->inputs[0]->dtype;
  const bool squares = tv_node_int(call->node, "p") == 2;
  double sums[TV_SLAB_STRIP_WIDTH] = {0};
  union {
    float narrow[TV_SLAB_STRIP_WIDTH];
    double wide[TV_SLAB_STRIP_WIDTH];
  } scales;
  for (int64_t index = begin; index < end; index++) {
    const tv_slab_strip strip = tv_slab_strip_at(slab, index);
    const tv_columns columns = {slab->length, strip.width, slab->inner};
    const void *x = tv_real_address(call->inputs[0]->data, dtype, strip.offset);
    sum_columns(x, dtype, columns, squares, sums);
    for (int64_t column = 0; column < strip.width; column++) {
      const double norm = squares ? sqrt(sums[column]) : sums[column];
      tv_real_store(&scales, dtype, column, norm == 0 ? 0 : 1 / norm);
    }
    tv_normalize_functions(dtype)->affine(x, tv_real_address(call->outputs[0]->data, dtype, strip.offset),
                                          columns, &(tv_column_affine){zeros, &scales, zeros});
  }
}

static void respond_strips(void *context, int64_t begin, int64_t end, int worker) {
  (void)worker;
  const tv_call *call = context;
  const tv_slab *slab = call->plan;
  const tv_dtype dtype = call->inputs[0]->dtype;
  const void *x = call->inputs[0]->data;
  const int64_t size = tv_node_int(call->node, "size");
  const double alpha = tv_node_float(call->node, "alpha") / (double)size;
  const double beta = tv_node_float(call->node, "beta");
  const double bias = tv_node_float(call->node, "bias");
  for (int64_t index = begin; index < end; index++) {
    const tv_slab_strip strip = tv_slab_strip_at(slab, index);
    for (int64_t channel = 0; channel < slab->length; channel++) {
      const int64_t first = tv_max(channel - (size - 1) / 2, 0);
      const int64_t last = tv_min(channel + size / 2, slab->length - 1);
      for (int64_t start = strip.offset; start < strip.offset + strip.width; start++) {
        double energy = 0;
        for (int64_t other = first; other <= last; other++) {
          const double value = tv_real_load(x, dtype, start + other * slab->inner);
          energy += value * value;
        }
        const double base = bias + alpha * energy;
        // The usual power is two square roots, which are several times faster.
        const double divisor = beta == 0.75 ? sqrt(base * sqrt(base)) : pow(base, beta);
        const int64_t place = start + channel * slab->inner;
        tv_real_store(call->outputs[0]->data, dtype, place, tv_real_load(x, dtype, place) / divisor);
      }
    }
  }
}

static tv_status run_lp_norm(const tv_call *call) {
  tv_parallel_range(call->team, tv_slab_strip_count(call->plan), tv_slab_strip_size(call->plan),
                    normalize_strips, (void *)call);
  return TV_OK;
}

static tv_status run_local_response(const tv_call *call) {
  tv_parallel_range(call->team, tv_slab_strip_count(call->plan), POWER_COST * tv_slab_strip_size(call->plan),
                    respond_strips, (void *)call);
  return TV_OK;
}

#define LOCAL(name, function)                                                                  \
  TV_REAL_KERNELS(.op = (name), .strided_inputs = TV_ALL_INPUTS, .plan_size = sizeof(tv_slab), \
                  .resize = resize_local, .run = (function))

static const tv_kernel kernels[] = {LOCAL("LpNormalization", run_lp_norm), LOCAL("LRN", run_local_response)};

TV_DEFINE_KERNELS(local_norm, kernels);
