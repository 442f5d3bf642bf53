// QuantizedAveragePool. The sums of bytes are exact, so a mean is rounded only once.
#include "base/checked.h"
#include "cpu/common/family.h"
#include "cpu/micro/normalize.h"
#include "cpu/micro/quantize.h"

// A task has a cache line of each pixel, and sums so many pixels at a time that 32 bits hold them.
enum { TASK_CHANNELS = 64, PIECE_PIXELS = 1 << 12 };

typedef struct pool_plan {
  float scale;
  float zero_point;
  float y_scale;
  tv_byte_range y_range;
  int64_t channels;
  int64_t pixels;
  int64_t parts;  // of each sample's channels
} pool_plan;

static tv_status resize_pool(tv_resize *resize) {
  tv_tensor *x = resize->inputs[0];
  tv_tensor_set_order(x, tv_order_channels_last(x->rank));
  *(pool_plan *)resize->plan =
      (pool_plan){tv_node_float(resize->node, "scale"),
                  tv_node_float(resize->node, "zero_point"),
                  tv_node_float(resize->node, "y_scale"),
                  tv_quantized_range(TV_UINT8, (int32_t)tv_node_int(resize->node, "y_zero_point")),
                  x->dims[1],
                  tv_dims_product(x->dims, 2, x->rank),
                  tv_divide_up(x->dims[1], TASK_CHANNELS)};
  resize->flops = (double)tv_tensor_count(x);
  return TV_OK;
}

static void average_channels(const pool_plan *plan, const uint8_t *x, int64_t count, float *y,
                             tv_pace *pace) {
  double totals[TASK_CHANNELS] = {0};
  for (int64_t first = 0; first < plan->pixels; first += PIECE_PIXELS) {
    const int64_t pixels = tv_min(PIECE_PIXELS, plan->pixels - first);
    uint32_t sums[TASK_CHANNELS] = {0};
    if (tv_pace_stops(pace, pixels * count)) {
      return;
    }
    tv_micro_get()->normalize->add_byte_columns(x + first * plan->channels,
                                                (tv_columns){pixels, count, plan->channels}, sums);
    for (int channel = 0; channel < TASK_CHANNELS; channel++) {
      totals[channel] += (int32_t)sums[channel];
    }
  }
  const double offset = (double)plan->zero_point * (double)plan->pixels;
  const double factor = plan->scale / (double)plan->pixels;
  for (int64_t channel = 0; channel < count; channel++) {
    y[channel] = (float)((totals[channel] - offset) * factor);
  }
}

static void average_range(void *context, int64_t begin, int64_t end, int worker) {
  (void)worker;
  const tv_call *call = context;
  const pool_plan *plan = call->plan;
  const tv_tensor *y = call->outputs[0];
  tv_pace pace = {.team = call->team};
  for (int64_t index = begin; index < end; index++) {
    const int64_t sample = index / plan->parts * plan->channels;
    const int64_t first = index % plan->parts * TASK_CHANNELS;
    const int64_t count = tv_min(TASK_CHANNELS, plan->channels - first);
    float means[TASK_CHANNELS] = {0};
    average_channels(plan, (const uint8_t *)call->inputs[0]->data + sample * plan->pixels + first, count,
                     y->dtype == TV_FLOAT32 ? (float *)y->data + sample + first : means, &pace);
    if (y->dtype != TV_FLOAT32) {
      tv_micro_get()->quantize->quantize(means, count, plan->y_scale, &plan->y_range,
                                         (uint8_t *)y->data + sample + first);
    }
  }
}

static tv_status run_pool(const tv_call *call) {
  enum { BYTES_PER_OPERATION = 4 };
  const pool_plan *plan = call->plan;
  tv_parallel_range(call->team, call->inputs[0]->dims[0] * plan->parts,
                    (plan->pixels / BYTES_PER_OPERATION + 1) * TASK_CHANNELS, average_range, (void *)call);
  return TV_OK;
}

static const tv_kernel kernels[] = {
    {.op = "QuantizedAveragePool",
     .domain = TV_DOMAIN,
     .strided_inputs = 1,
     .plan_size = sizeof(pool_plan),
     .resize = resize_pool,
     .run = run_pool},
};

TV_DEFINE_KERNELS(quantized_pool, kernels);
