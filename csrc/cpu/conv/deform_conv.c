// DeformConv: the moved windows of a few pixels are sampled into rows, which are multiplied by the weights.
#include "base/checked.h"
#include "cpu/common/family.h"
#include "cpu/common/real.h"
#include "cpu/conv/im2col.h"
#include "cpu/image/sampler.h"
#include "ops/window.h"

enum { WEIGHTS_INPUT = 1, OFFSET_INPUT, BIAS_INPUT, MASK_INPUT };
enum { MAX_CORNERS = 1 << TV_MAX_SPATIAL_RANK };

typedef struct deform_plan {
  tv_im2col product;  // Over (taps, channels).
  tv_window window;
  int64_t offset_groups;
  int64_t taps;
  int64_t pixels;  // Of one sample's output.
} deform_plan;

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
  const int64_t channels = x->dims[1] / plan->product.groups;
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

static tv_status resize_deform(tv_resize *resize) {
  deform_plan *plan = resize->plan;
  tv_tensor *w = resize->inputs[WEIGHTS_INPUT];
  tv_tensor *y = resize->outputs[0];
  TV_TRY(tv_window_resolve(resize->node, resize->inputs[0], w, false, &plan->window));
  plan->offset_groups = tv_node_int(resize->node, "offset_group");
  plan->taps = tv_dims_product(w->dims, 2, w->rank);
  plan->pixels = tv_dims_product(y->dims, 2, y->rank);
  tv_tensor_set_order(resize->inputs[0], tv_order_channels_last(y->rank));
  tv_tensor_set_order(w, tv_order_channels_last(y->rank));
  plan->product = (tv_im2col){.groups = tv_node_int(resize->node, "group"),
                              .bias_input = BIAS_INPUT,
                              .residual_input = -1,
                              .epilogue = TV_EPILOGUE_NONE,
                              .write_window = sample_row};
  tv_im2col_resize(resize, &plan->product);
  return TV_OK;
}

static const tv_kernel kernels[] = {{.op = "DeformConv",
                                     .strided_inputs = 1U | 1U << WEIGHTS_INPUT,
                                     .plan_size = sizeof(deform_plan),
                                     .resize = resize_deform,
                                     .run = tv_im2col_run}};

TV_DEFINE_KERNELS(deform_conv, kernels);
