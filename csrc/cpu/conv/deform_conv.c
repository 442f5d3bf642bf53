// DeformConv: the moved windows of a few pixels are sampled into rows, which are multiplied by the weights.
#include "base/checked.h"
#include "cpu/common/real.h"
#include "cpu/families.h"
#include "cpu/image/sampler.h"
#include "cpu/matmul/dense.h"
#include "ops/window.h"

enum { WEIGHTS_INPUT = 1, OFFSET_INPUT, BIAS_INPUT, MASK_INPUT };
enum { TASK_PIXELS = 24, TAP_COST = 64, MAX_CORNERS = 1 << TV_MAX_SPATIAL_RANK };

typedef struct deform_plan {
  tv_window window;
  tv_dense matrix;  // Of one group, over (taps, channels).
  int64_t groups;
  int64_t offset_groups;
  int64_t taps;
  int64_t pixels;  // Of one sample's output.
} deform_plan;

static tv_status resize_deform(tv_resize *resize) {
  deform_plan *plan = resize->plan;
  tv_tensor *w = resize->inputs[WEIGHTS_INPUT];
  tv_tensor *y = resize->outputs[0];
  TV_TRY(tv_window_resolve(resize->node, resize->inputs[0], w, false, &plan->window));
  plan->groups = tv_node_int(resize->node, "group");
  plan->offset_groups = tv_node_int(resize->node, "offset_group");
  plan->taps = tv_dims_product(w->dims, 2, w->rank);
  plan->pixels = tv_dims_product(y->dims, 2, y->rank);
  plan->matrix = (tv_dense){y->dtype, plan->taps * w->dims[1], w->dims[0] / plan->groups};
  tv_tensor_set_order(resize->inputs[0], tv_order_channels_last(y->rank));
  if (tv_node_input(resize->node, BIAS_INPUT) != NULL) {
    resize->inputs[BIAS_INPUT]->dtype = tv_real_dtype(y->dtype);
  }
  tv_tensor_set_order(w, tv_order_channels_last(y->rank));
  tv_tensor_set_order(y, tv_order_channels_last(y->rank));
  resize->scratch_bytes =
      plan->matrix.columns > 0 ? (size_t)plan->groups * tv_dense_packed_bytes(&plan->matrix) : 0;
  resize->worker_scratch_bytes =
      (size_t)(TASK_PIXELS * plan->matrix.depth) * tv_dtype_size(tv_real_dtype(y->dtype));
  resize->flops = 2 * (double)tv_tensor_count(y) * (double)plan->matrix.depth;
  return TV_OK;
}

// Finds the pixels under one tap, for the channels from `channel` on that share an offset.
static void place_tap(const tv_call *call, int64_t pixel, int64_t tap, int64_t channel, tv_sampler *sampler) {
  const deform_plan *plan = call->plan;
  const tv_tensor *x = call->inputs[0];
  const tv_tensor *mask = tv_call_input(call, MASK_INPUT);
  const int rank = plan->window.rank;
  const int64_t sample = pixel / plan->pixels;
  const int64_t place = pixel % plan->pixels;
  const int64_t plane =
      (sample * plan->offset_groups + channel / (x->dims[1] / plan->offset_groups)) * plan->taps + tap;
  tv_sampler_start(sampler, sample * x->strides[0] + channel,
                   mask != NULL ? tv_real_load(mask->data, x->dtype, plane * plan->pixels + place) : 1);
  for (int index = rank - 1; index >= 0; index--) {
    const tv_window_axis *axis = &plan->window.axes[index];
    const int64_t unmoved =
        pixel % axis->output * axis->stride + tap % axis->kernel * axis->dilation - axis->pad_begin;
    const double offset = tv_real_load(call->inputs[OFFSET_INPUT]->data, x->dtype,
                                       (plane * rank + index) * plan->pixels + place);
    const tv_sampler_axis taps =
        tv_sampler_linear((double)unmoved + offset, axis->input, x->strides[index + 2]);
    tv_sampler_extend(sampler, &taps);
    pixel /= axis->output;
    tap /= axis->kernel;
  }
}

static void sample_row(const tv_call *call, int64_t pixel, int64_t group, void *row) {
  const deform_plan *plan = call->plan;
  const tv_tensor *x = call->inputs[0];
  const int64_t channels = x->dims[1] / plan->groups;
  const int64_t sharing = x->dims[1] / plan->offset_groups;
  const tv_dtype wide = tv_real_dtype(x->dtype);
  int64_t offsets[MAX_CORNERS];
  double weights[MAX_CORNERS];
  tv_sampler sampler = {0, offsets, weights};
  for (int64_t tap = 0; tap < plan->taps; tap++) {
    for (int64_t done = 0, count = 0; done < channels; done += count) {
      const int64_t channel = group * channels + done;
      count = tv_min(channels - done, sharing - channel % sharing);
      place_tap(call, pixel, tap, channel, &sampler);
      tv_sampler_read(&sampler, (tv_blend_types){x->dtype, wide, wide, false}, x->data, count,
                      tv_real_address(row, wide, tap * channels + done));
    }
  }
}

static void convolve_pixels(void *context, int64_t task, int worker) {
  const tv_call *call = context;
  const deform_plan *plan = call->plan;
  const tv_tensor *y = call->outputs[0];
  const tv_tensor *bias = tv_call_input(call, BIAS_INPUT);
  const int64_t first = task * TASK_PIXELS;
  const int64_t count = tv_min(TASK_PIXELS, y->dims[0] * plan->pixels - first);
  void *rows = tv_call_worker_scratch(call, worker);
  tv_team alone = tv_team_of_one(call->team);
  tv_pace pace = {.team = &alone};
  for (int64_t group = 0; group < plan->groups; group++) {
    const int64_t output = group * plan->matrix.columns;
    for (int64_t row = 0; row < count && !tv_pace_stops(&pace, TAP_COST * plan->taps + plan->matrix.depth);
         row++) {
      sample_row(call, first + row, group,
                 tv_real_address(rows, tv_real_dtype(y->dtype), row * plan->matrix.depth));
    }
    const tv_dense_operands operands = {
        count,
        rows,
        plan->matrix.depth,
        (const char *)call->scratch + (size_t)group * tv_dense_packed_bytes(&plan->matrix),
        bias != NULL ? tv_real_address(bias->data, bias->dtype, output) : NULL,
        tv_real_address(y->data, y->dtype, first * y->dims[1] + output),
        y->dims[1],
        .rounds = true};
    tv_dense_apply(&plan->matrix, &operands, &alone);
  }
  tv_team_disband(&alone);
}

static tv_status run_deform(const tv_call *call) {
  const deform_plan *plan = call->plan;
  const tv_dense *matrix = &plan->matrix;
  for (int64_t group = 0; group < plan->groups; group++) {
    tv_dense_pack(matrix,
                  tv_real_address(call->inputs[WEIGHTS_INPUT]->data, matrix->dtype,
                                  group * matrix->depth * matrix->columns),
                  (char *)call->scratch + (size_t)group * tv_dense_packed_bytes(matrix));
  }
  tv_parallel_for(call->team, tv_divide_up(call->outputs[0]->dims[0] * plan->pixels, TASK_PIXELS),
                  convolve_pixels, (void *)call);
  return TV_OK;
}

static const tv_kernel kernels[] = {{.op = "DeformConv",
                                     .strided_inputs = 1U | 1U << WEIGHTS_INPUT,
                                     .plan_size = sizeof(deform_plan),
                                     .resize = resize_deform,
                                     .run = run_deform}};

TV_DEFINE_KERNELS(deform_conv, kernels);
