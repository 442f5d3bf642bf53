// LpNormalization and LRN, which divide each element by a norm of the elements around it on one axis.
#include <math.h>

#include "base/checked.h"
#include "cpu/common/family.h"
#include "cpu/common/real.h"
#include "cpu/common/slab.h"
#include "cpu/micro/sum.h"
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

static tv_status resize_lp_norm(tv_resize *resize) {
  const tv_tensor *x = resize->inputs[0];
  TV_TRY(resize_local(resize));
  resize->worker_scratch_bytes =
      tv_staging_bytes(x, tv_real_dtype(x->dtype), tv_slab_block_size(resize->plan));
  return TV_OK;
}

typedef struct lp_work {
  const tv_call *call;
  tv_staging staging;
  bool squares;
  double sums[TV_SLAB_STRIP_WIDTH];  // Of the strip in hand.
} lp_work;

// A column of zeros stays zero.
static void divide_columns(const lp_work *work, const void *x, void *y, tv_columns columns) {
  static const tv_strip_reals zeros;
  tv_strip_reals scales;
  for (int64_t column = 0; column < columns.width; column++) {
    const double norm = work->squares ? sqrt(work->sums[column]) : work->sums[column];
    tv_real_store(&scales, work->staging.dtype, column, norm == 0 ? 0 : 1 / norm);
  }
  tv_normalize_functions(work->staging.dtype)
      ->affine(x, y, columns, &(tv_column_affine){&zeros, &scales, &zeros});
}

static void sum_long_strip(lp_work *work, int64_t strip) {
  const tv_call *call = work->call;
  tv_sum totals[TV_SLAB_STRIP_WIDTH] = {0};
  for (tv_slab_walk walk = tv_slab_begin(call->plan, strip, strip + 1, call->team); tv_slab_next(&walk);) {
    const tv_slab_block *block = &walk.block;
    const tv_staged x = tv_staging_read(work->staging, call->inputs[0], block->offset, block->whole);
    tv_real_magnitudes(work->staging.dtype, x.data, (tv_columns){block->length, block->whole.width, x.stride},
                       work->squares, work->sums);
    for (int64_t column = 0; column < block->whole.width; column++) {
      tv_sum_add(&totals[column], work->sums[column]);
      work->sums[column] = tv_sum_value(totals[column]);
    }
  }
}

static void normalize_strips(void *context, int64_t begin, int64_t end, int worker) {
  const tv_call *call = context;
  const tv_dtype dtype = tv_real_dtype(call->inputs[0]->dtype);
  const bool is_long = tv_slab_piece_count(call->plan) > 1;
  lp_work work = {
      call, {dtype, tv_call_worker_scratch(call, worker)}, tv_node_int(call->node, "p") == 2, {0}};
  for (tv_slab_walk walk = tv_slab_begin(call->plan, begin, end, call->team); tv_slab_next(&walk);) {
    const tv_slab_block *block = &walk.block;
    if (is_long && block->piece == 0) {
      sum_long_strip(&work, walk.strip);
    }
    const tv_staged x = tv_staging_read(work.staging, call->inputs[0], block->offset, block->whole);
    const tv_staged y = tv_staging_room(work.staging, call->outputs[0], block->offset, block->whole);
    const tv_columns columns = {block->length, block->whole.width, x.stride};
    for (int64_t first = 0; first < block->whole.length * x.stride; first += block->length * x.stride) {
      const void *own = tv_real_address(x.data, dtype, first);
      if (!is_long) {
        tv_real_magnitudes(dtype, own, columns, work.squares, work.sums);
      }
      divide_columns(&work, own, tv_real_address(y.data, dtype, first), columns);
    }
    tv_staging_write(work.staging, call->outputs[0], block->offset, block->whole);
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
  tv_pace pace = {.team = call->team};
  for (int64_t index = begin; index < end; index++) {
    const tv_slab_strip strip = tv_slab_strip_at(slab, index);
    const int64_t cost = strip.width * (POWER_COST + tv_min(size, slab->length));
    for (int64_t channel = 0; channel < slab->length && !tv_pace_stops(&pace, cost); channel++) {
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

#define LOCAL(name) .op = (name), .strided_inputs = TV_ALL_INPUTS, .plan_size = sizeof(tv_slab)

static const tv_kernel kernels[] = {
    {LOCAL("LpNormalization"), .resize = resize_lp_norm, .run = run_lp_norm},
    {LOCAL("LRN"), .resize = resize_local, .run = run_local_response},
};

TV_DEFINE_KERNELS(local_norm, kernels);
