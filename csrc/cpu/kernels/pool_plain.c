// The pools that pool.c leaves: LpPool, MaxPool with indices, and float64. One output at a time, in any
// layout.
#include <math.h>

#include "cpu/kernels/pool.h"
#include "cpu/kernels/real.h"

typedef struct plain_plan {
  tv_pooling pooling;
  double exponent;
  bool column_major;  // How the indices count the spatial axes.
  int64_t cost;
} plain_plan;

// The part of one window that lies inside the input.
typedef struct box {
  tv_window_taps taps[TV_MAX_SPATIAL_RANK];
  int64_t count;
  int64_t plane;  // Counting samples and channels.
  double divisor;
} box;

static tv_status resize_plain(tv_resize *resize) {
  plain_plan *plan = resize->plan;
  TV_TRY(tv_pooling_describe(resize, &plan->pooling));
  plan->exponent = (double)tv_node_int(resize->node, "p");
  plan->column_major = tv_node_int(resize->node, "storage_order") != 0;
  plan->cost =
      (int64_t)fmin(8 * resize->flops / fmax((double)tv_tensor_count(resize->outputs[0]), 1), INT32_MAX);
  return TV_OK;
}

static void find_box(const tv_pooling *pooling, int64_t output, box *out_box) {
  out_box->count = 1;
  out_box->divisor = 1;
  for (int axis = pooling->window.rank - 1; axis >= 0; axis--) {
    const tv_window_axis *along = &pooling->window.axes[axis];
    out_box->taps[axis] = tv_window_taps_at(along, output % along->output);
    out_box->count *= out_box->taps[axis].count;
    if (pooling->kind == TV_POOL_AVERAGE) {
      out_box->divisor *= (double)tv_pooling_divisor(pooling, axis, output % along->output);
    }
    output /= along->output;
  }
  out_box->plane = output;
}

// The offset of the box's `tap`-th element, under these strides of the spatial axes.
static int64_t offset_of(const tv_window *window, const box *inside, int64_t tap, const int64_t *strides) {
  int64_t offset = 0;
  for (int axis = window->rank - 1; axis >= 0; axis--) {
    const tv_window_taps *taps = &inside->taps[axis];
    offset += (taps->position + tap % taps->count * window->axes[axis].dilation) * strides[axis];
    tap /= taps->count;
  }
  return offset;
}

static int64_t index_of(const plain_plan *plan, const box *inside, int64_t tap) {
  const tv_window *window = &plan->pooling.window;
  int64_t strides[TV_MAX_SPATIAL_RANK] = {0};
  int64_t size = 1;
  for (int place = 0; place < window->rank; place++) {
    const int axis = plan->column_major ? place : window->rank - 1 - place;
    strides[axis] = size;
    size *= window->axes[axis].input;
  }
  return inside->count > 0 ? inside->plane * size + offset_of(window, inside, tap, strides) : -1;
}

static void pool_outputs(void *context, int64_t begin, int64_t end, int worker) {
  (void)worker;
  const tv_call *call = context;
  const plain_plan *plan = call->plan;
  const tv_pool_kind kind = plan->pooling.kind;
  const tv_tensor *x = call->inputs[0];
  const tv_tensor *indices = tv_call_output(call, 1);
  for (int64_t output = begin; output < end; output++) {
    box inside;
    find_box(&plan->pooling, output, &inside);
    const int64_t plane =
        inside.plane / x->dims[1] * x->strides[0] + inside.plane % x->dims[1] * x->strides[1];
    double total = kind == TV_POOL_MAX ? -INFINITY : 0;
    int64_t chosen = 0;
    for (int64_t tap = 0; tap < inside.count; tap++) {
      const double value = tv_real_load(
          x->data, x->dtype, plane + offset_of(&plan->pooling.window, &inside, tap, x->strides + 2));
      if (kind == TV_POOL_AVERAGE) {
        total += value;
      } else if (kind == TV_POOL_NORM) {
        total += plan->exponent == 2 ? value * value : pow(fabs(value), plan->exponent);
      } else if (value > total || (isnan(value) && !isnan(total))) {
        total = value;
        chosen = tap;
      }
    }
    tv_real_store(call->outputs[0]->data, x->dtype, output,
                  kind == TV_POOL_NORM ? pow(total, 1 / plan->exponent) : total / inside.divisor);
    if (indices != NULL) {
      const int64_t index = index_of(plan, &inside, chosen);
      tv_dtype_convert(1, TV_INT64, &index, 1, indices->dtype, (int64_t *)indices->data + output, 1);
    }
  }
}

static tv_status run_plain(const tv_call *call) {
  tv_parallel_range(call->team, tv_tensor_count(call->outputs[0]), ((const plain_plan *)call->plan)->cost,
                    pool_outputs, (void *)call);
  return TV_OK;
}

static bool is_plain(const tv_node *node) {
  return !tv_pooling_is_tuned(node);
}

#define PLAIN(name)                                                                                     \
  .op = (name), .supports = is_plain, .strided_inputs = TV_ALL_INPUTS, .plan_size = sizeof(plain_plan), \
  .resize = resize_plain, .run = run_plain

static const tv_kernel kernels[] = {
    TV_REAL_KERNELS(PLAIN("MaxPool")),
    {PLAIN("MaxPool"), .dtypes = TV_INTEGERS,
     .integers_as = TV_FLOAT64},  // The indices too, which it holds exactly.
    TV_REAL_KERNELS(PLAIN("AveragePool")),
    TV_REAL_KERNELS(PLAIN("LpPool")),
};

TV_DEFINE_KERNELS(pool_plain, kernels);
