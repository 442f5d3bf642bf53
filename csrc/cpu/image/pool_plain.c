// The pools that pool.c leaves: LpPool, MaxPool with indices, and float64. One element at a time.
#include <math.h>

#include "base/checked.h"
#include "cpu/common/movement.h"
#include "cpu/common/real.h"
#include "cpu/image/pool.h"
#include "cpu/micro/sum.h"

typedef struct plain_plan {
  tv_pooling pooling;
  double exponent;
  int64_t index_strides[TV_MAX_SPATIAL_RANK];  // How the indices count the spatial axes.
  int64_t most_taps;
} plain_plan;

// A pixel of a window.
typedef struct tap {
  int64_t offset;
  int64_t index;
} tap;

static tv_status resize_plain(tv_resize *resize) {
  plain_plan *plan = resize->plan;
  const tv_window *window = &plan->pooling.window;
  TV_TRY(tv_pooling_describe(resize, &plan->pooling));
  plan->exponent = (double)tv_node_int(resize->node, "p");
  plan->most_taps = 1;
  int64_t size = 1;
  for (int place = 0; place < window->rank; place++) {
    const int axis = tv_node_int(resize->node, "storage_order") != 0 ? place : window->rank - 1 - place;
    plan->index_strides[axis] = size;
    size *= window->axes[axis].input;
    plan->most_taps *= tv_clamp(window->axes[axis].input, 1, window->axes[axis].kernel);
  }
  for (int output = 0; output < resize->output_count; output++) {
    if (resize->outputs[output] != NULL) {
      tv_tensor_set_order(resize->outputs[output], tv_order_channels_last(window->rank + 2));
    }
  }
  tv_tensor_set_order(resize->inputs[0], tv_order_channels_last(window->rank + 2));
  resize->worker_scratch_bytes = (size_t)plan->most_taps * sizeof(tap);
  return TV_OK;
}

// Lists the taps of one output pixel that lie inside the input, in row-major order, and returns their number.
static int64_t find_taps(const plain_plan *plan, const tv_tensor *x, int64_t pixel, tap *taps,
                         double *out_divisor) {
  int64_t count = 1;
  taps[0] = (tap){0, 0};
  *out_divisor = 1;
  for (int axis = plan->pooling.window.rank - 1; axis >= 0; axis--) {
    const tv_window_axis *along = &plan->pooling.window.axes[axis];
    const tv_window_taps inside = tv_window_taps_at(along, pixel % along->output);
    for (int64_t step = inside.count - 1; step >= 0; step--) {
      const int64_t position = inside.position + step * along->dilation;
      for (int64_t i = 0; i < count; i++) {
        taps[step * count + i] = (tap){taps[i].offset + position * x->strides[axis + 2],
                                       taps[i].index + position * plan->index_strides[axis]};
      }
    }
    if (plan->pooling.kind == TV_POOL_AVERAGE) {
      *out_divisor *= (double)tv_pooling_divisor(&plan->pooling, axis, pixel % along->output);
    }
    count *= inside.count;
    pixel /= along->output;
  }
  return count;
}

// The first largest of a channel's taps, or its first NaN.
static int64_t choose_tap(const void *x, tv_dtype dtype, const tap *taps, int64_t count) {
  int64_t chosen = 0;
  double best = -INFINITY;
  for (int64_t i = 0; i < count; i++) {
    const double value = tv_real_load(x, dtype, taps[i].offset);
    if (isnan(value)) {
      return i;
    }
    chosen += (i - chosen) * (value > best);  // No branch, which could not be predicted.
    best = value > best ? value : best;
  }
  return chosen;
}

static double sum_taps(const plain_plan *plan, const void *x, tv_dtype dtype, const tap *taps,
                       int64_t count) {
  const bool is_norm = plan->pooling.kind == TV_POOL_NORM;
  tv_sum sum = {0};
  for (int64_t i = 0; i < count; i++) {
    const double value = tv_real_load(x, dtype, taps[i].offset);
    tv_sum_add(&sum, !is_norm              ? value
                     : plan->exponent == 2 ? value * value
                                           : pow(fabs(value), plan->exponent));
  }
  const double total = tv_sum_value(sum);
  return !is_norm ? total : plan->exponent == 2 ? sqrt(total) : pow(total, 1 / plan->exponent);
}

static void pool_pixels(void *context, int64_t begin, int64_t end, int worker) {
  const tv_call *call = context;
  const plain_plan *plan = call->plan;
  const tv_tensor *x = call->inputs[0];
  const tv_tensor *y = call->outputs[0];
  const tv_tensor *indices = tv_call_output(call, 1);
  const int64_t channels = x->dims[1];
  const int64_t plane = tv_dims_product(x->dims, 2, x->rank);
  const size_t size = tv_dtype_size(x->dtype);
  tap *taps = tv_call_worker_scratch(call, worker);
  tv_pace pace = {.team = call->team};
  for (int64_t pixel = begin; pixel < end && !tv_pace_stops(&pace, 0); pixel++) {
    const int64_t sample = pixel / tv_dims_product(y->dims, 2, y->rank);
    double divisor = 1;
    const int64_t count = find_taps(plan, x, pixel, taps, &divisor);
    for (int64_t channel = 0; channel < channels && !tv_pace_stops(&pace, 4 * count + 1); channel++) {
      const void *first =
          tv_real_address(x->data, x->dtype, count > 0 ? sample * x->strides[0] + channel : 0);
      const int64_t place = pixel * channels + channel;
      if (plan->pooling.kind != TV_POOL_MAX) {
        tv_real_store(y->data, x->dtype, place, sum_taps(plan, first, x->dtype, taps, count) / divisor);
        continue;
      }
      const tap chosen = taps[choose_tap(first, x->dtype, taps, count)];
      if (count > 0) {
        tv_move_block(tv_real_address(y->data, x->dtype, place),
                      tv_real_address(first, x->dtype, chosen.offset), size);
      } else {
        tv_real_store(y->data, x->dtype, place, -INFINITY);
      }
      if (indices != NULL) {
        ((int64_t *)indices->data)[place] =
            count > 0 ? (sample * channels + channel) * plane + chosen.index : -1;
      }
    }
  }
}

static tv_status run_plain(const tv_call *call) {
  const tv_tensor *y = call->outputs[0];
  const int64_t cost = 4 * y->dims[1] * ((const plain_plan *)call->plan)->most_taps;
  tv_parallel_range(call->team, tv_tensor_count(y) / y->dims[1], cost, pool_pixels, (void *)call);
  return TV_OK;
}

static bool is_plain(const tv_node *node) {
  return !tv_pooling_is_tuned(node);
}

#define PLAIN(name)                                                                                     \
  .op = (name), .supports = is_plain, .strided_inputs = TV_ALL_INPUTS, .plan_size = sizeof(plain_plan), \
  .resize = resize_plain, .run = run_plain

static const tv_kernel kernels[] = {
    {PLAIN("MaxPool")},
    {PLAIN("AveragePool")},
    {PLAIN("LpPool")},
};

TV_DEFINE_KERNELS(pool_plain, kernels);
