// What the convolver does not take: doubles, and more than three spatial axes. Conv goes through im2col.h.
// ConvTranspose is summed from its definition, since a window of it has holes that are not zeros to multiply.
#include "cpu/common/family.h"
#include "cpu/common/real.h"
#include "cpu/conv/conv.h"
#include "cpu/conv/im2col.h"
#include "cpu/micro/sum.h"
#include "ops/conv.h"
#include "ops/fused.h"

// Placing a tap along one axis, in simple operations.
#define AXIS_COST 16

typedef struct plain_plan {
  tv_im2col product;
  tv_window window;
  bool transposed;
} plain_plan;

static bool is_plain(const tv_node *node) {
  return !tv_conv_is_tuned(node);
}

// The input pixel that an output pixel reads through a tap, or -1. All three count in row-major order.
static int64_t find_input(const plain_plan *plan, int64_t pixel, int64_t tap) {
  int64_t input = 0;
  int64_t stride = 1;
  for (int index = plan->window.rank - 1; index >= 0; index--) {
    const tv_window_axis *axis = &plan->window.axes[index];
    const int64_t output = pixel % axis->output;
    const int64_t reach = tap % axis->kernel * axis->dilation - axis->pad_begin;
    const int64_t position =
        plan->transposed ? (output - reach) / axis->stride : output * axis->stride + reach;
    if (position < 0 || position >= axis->input ||
        (plan->transposed && (output - reach) % axis->stride != 0)) {
      return -1;
    }
    input += position * stride;
    stride *= axis->input;
    pixel /= axis->output;
    tap /= axis->kernel;
  }
  return input;
}

static void write_window(const tv_call *call, int64_t pixel, int64_t group, void *row) {
  const plain_plan *plan = call->plan;
  const tv_tensor *x = call->inputs[TV_FUSED_DATA];
  const tv_tensor *w = call->inputs[TV_FUSED_WEIGHTS];
  const tv_tensor *y = call->outputs[0];
  const int64_t inputs = w->dims[1];
  const int64_t plane = tv_dims_product(x->dims, 2, x->rank);
  const int64_t pixels = tv_dims_product(y->dims, 2, y->rank);
  const int64_t taps = inputs > 0 ? tv_dims_product(w->dims, 2, w->rank) : 0;
  const int64_t first = (pixel / pixels * x->dims[1] + group * inputs) * plane;
  for (int64_t tap = 0; tap < taps; tap++) {
    const int64_t position = find_input(plan, pixel % pixels, tap);
    for (int64_t i = 0; i < inputs; i++) {
      const double value = position >= 0 ? tv_real_load(x->data, x->dtype, first + i * plane + position) : 0;
      tv_real_store(row, plan->product.gemm.a.dtype, i * taps + tap, value);
    }
  }
}

static tv_status resize_plain(tv_resize *resize) {
  plain_plan *plan = resize->plan;
  plan->transposed = tv_conv_is_transposed(resize->node);
  plan->product = (tv_im2col){.groups = tv_node_int(resize->node, "group"),
                              .bias_input = TV_FUSED_BIAS,
                              .residual_input = TV_FUSED_RESIDUAL,
                              .epilogue = tv_fused_epilogue(resize->node),
                              .write_window = write_window};
  if (!plan->transposed) {
    tv_im2col_resize(resize, &plan->product);
  }
  return tv_window_resolve(resize->node, resize->inputs[0], resize->inputs[1], plan->transposed,
                           &plan->window);
}

static double sum_window(const tv_call *call, int64_t image, int64_t channel, int64_t pixel, tv_pace *pace) {
  const plain_plan *plan = call->plan;
  const tv_tensor *x = call->inputs[TV_FUSED_DATA];
  const tv_tensor *w = call->inputs[TV_FUSED_WEIGHTS];
  const int64_t inputs = x->dims[1] / plan->product.groups;
  const int64_t outputs = call->outputs[0]->dims[1] / plan->product.groups;
  const int64_t first_input = channel / outputs * inputs;
  const int64_t plane = tv_dims_product(x->dims, 2, x->rank);
  const int64_t taps = inputs > 0 ? tv_dims_product(w->dims, 2, w->rank) : 0;
  tv_sum sum = {0};
  for (int64_t tap = 0; tap < taps && !tv_pace_stops(pace, AXIS_COST * plan->window.rank + inputs); tap++) {
    const int64_t position = find_input(plan, pixel, tap);
    for (int64_t i = 0; i < inputs && position >= 0; i++) {
      const int64_t filter = (first_input + i) * outputs + channel % outputs;
      tv_sum_add(&sum,
                 tv_real_load(x->data, x->dtype, (image * x->dims[1] + first_input + i) * plane + position) *
                     tv_real_load(w->data, w->dtype, filter * taps + tap));
    }
  }
  return tv_sum_value(sum);
}

static void run_outputs(void *context, int64_t begin, int64_t end, int worker) {
  (void)worker;
  const tv_call *call = context;
  const plain_plan *plan = call->plan;
  const tv_tensor *bias = tv_call_input(call, TV_FUSED_BIAS);
  const tv_tensor *residual = tv_call_input(call, TV_FUSED_RESIDUAL);
  const tv_tensor *y = call->outputs[0];
  const int64_t plane = tv_dims_product(y->dims, 2, y->rank);
  tv_pace pace = {.team = call->team};
  for (int64_t index = begin; index < end && !tv_pace_stops(&pace, 1); index++) {
    const int64_t channel = index / plane % y->dims[1];
    double sum = sum_window(call, index / plane / y->dims[1], channel, index % plane, &pace);
    sum += bias != NULL ? tv_real_load(bias->data, bias->dtype, channel) : 0;
    sum += residual != NULL ? tv_real_load(residual->data, residual->dtype, index) : 0;
    tv_real_store(y->data, y->dtype, index, tv_epilogue_apply(&plan->product.epilogue, sum));
  }
}

static tv_status run_transposed(const tv_call *call) {
  const tv_tensor *w = call->inputs[TV_FUSED_WEIGHTS];
  tv_parallel_range(call->team, tv_tensor_count(call->outputs[0]), 1 + tv_dims_product(w->dims, 1, w->rank),
                    run_outputs, (void *)call);
  return TV_OK;
}

#define PLAIN_CONV .supports = is_plain, .plan_size = sizeof(plain_plan), .resize = resize_plain

static const tv_kernel kernels[] = {
    {.op = "Conv", PLAIN_CONV, .run = tv_im2col_run},
    {.op = "ConvTranspose", PLAIN_CONV, .run = run_transposed},
    {.op = "FusedConv", .domain = TV_DOMAIN, PLAIN_CONV, .run = tv_im2col_run},
    {.op = "FusedConvTranspose", .domain = TV_DOMAIN, PLAIN_CONV, .run = run_transposed},
};

TV_DEFINE_KERNELS(conv_plain, kernels);
