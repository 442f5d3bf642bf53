// DFT, STFT, the windows and MelWeightMatrix. All compute in doubles, and round once.
#include "ops/signal.h"

#include <inttypes.h>
#include <math.h>

#include "base/checked.h"
#include "cpu/common/family.h"
#include "cpu/common/paced.h"
#include "cpu/signal/fft.h"

// Of one item of a transform, in simple operations.
#define COST 32

// A DFT's lines and an STFT's frames alike are numbered (outer, inner). Steps count numbers, not pairs.
typedef struct line_steps {
  int64_t outer;
  int64_t inner;
  int64_t item;
  int64_t parts;  // 1 if real, or 2.
  int64_t count;  // Of the items that are read or written.
} line_steps;

typedef struct transform_plan {
  tv_fft fft;
  int64_t line_count;
  int64_t inner_count;
  line_steps input;
  line_steps output;
  bool inverse;
  bool windowed;
} transform_plan;

static tv_status plan_transform(tv_resize *resize, int64_t length) {
  transform_plan *plan = resize->plan;
  if (tv_tensor_count(resize->outputs[0]) == 0) {
    return TV_OK;
  }
  TV_TRY(tv_fft_create(length, resize->region, &(tv_pace){.team = resize->team}, &plan->fft));
  TV_TRY(tv_team_outcome(resize->team));
  resize->worker_scratch_bytes = 2 * (size_t)plan->fft.padded * sizeof(tv_complex);
  resize->algorithm = plan->fft.chirp ? "bluestein" : "stockham";
  resize->flops = 5 * (double)plan->line_count * (double)length * log2((double)length);
  return TV_OK;
}

static line_steps steps_along(const tv_tensor *tensor, int axis, int64_t count) {
  const int64_t parts = tensor->dims[tensor->rank - 1];
  const int64_t item = tv_dims_product(tensor->dims, axis + 1, tensor->rank);
  return (line_steps){item * tensor->dims[axis], parts, item, parts, count};
}

static tv_status resize_dft(tv_resize *resize) {
  const tv_tensor *input = resize->inputs[0];
  const tv_tensor *output = resize->outputs[0];
  const int axis = (int)(tv_dft_axis(resize->infer).value + input->rank) % input->rank;
  const int64_t length = tv_dft_length(resize->infer, axis).value;
  transform_plan *plan = resize->plan;
  plan->inner_count = tv_dims_product(input->dims, axis + 1, input->rank - 1);
  plan->line_count = tv_dims_product(input->dims, 0, axis) * plan->inner_count;
  plan->output = steps_along(output, axis, output->dims[axis]);
  plan->input =
      steps_along(input, axis, tv_min(input->dims[axis], plan->output.parts == 1 ? length / 2 + 1 : length));
  plan->inverse = tv_node_int(resize->node, "inverse") != 0;
  return plan_transform(resize, length);
}

static tv_status resize_stft(tv_resize *resize) {
  const tv_tensor *signal = resize->inputs[0];
  const tv_tensor *output = resize->outputs[0];
  const int64_t step = tv_fact_element(resize->infer->inputs[1], 0).value;
  const int64_t length = tv_stft_frame_length(resize->infer).value;
  const int64_t parts = signal->rank == 3 ? signal->dims[2] : 1;
  const int64_t bins = output->dims[2];
  transform_plan *plan = resize->plan;
  plan->inner_count = output->dims[1];
  plan->line_count = output->dims[0] * output->dims[1];
  plan->input = (line_steps){signal->dims[1] * parts, step * parts, parts, parts, length};
  plan->output = (line_steps){output->dims[1] * bins * 2, bins * 2, 2, 2, bins};
  plan->windowed = tv_infer_input(resize->infer, 2) != NULL;
  resize->scratch_bytes = plan->windowed ? (size_t)length * sizeof(double) : 0;
  return plan_transform(resize, length);
}

static char *number_at(const tv_tensor *tensor, const transform_plan *plan, const line_steps *steps,
                       int64_t line, int64_t part) {
  const int64_t at = line / plan->inner_count * steps->outer + line % plan->inner_count * steps->inner + part;
  return (char *)tensor->data + (size_t)at * tv_dtype_size(tensor->dtype);
}

static void read_line(const tv_call *call, int64_t line, tv_complex *items, tv_pace *pace) {
  const transform_plan *plan = call->plan;
  const tv_tensor *input = call->inputs[0];
  const int64_t length = plan->fft.length;
  tv_paced_zero(pace, items, (size_t)length * sizeof *items);
  for (int64_t part = 0; part < plan->input.parts && plan->input.count > 0; part++) {
    tv_paced_convert(pace, plan->input.count, input->dtype, number_at(input, plan, &plan->input, line, part),
                     plan->input.item, TV_FLOAT64, (double *)items + part, 2);
  }
  const double *window = call->scratch;
  for (int64_t k = 0; plan->windowed && k < length && !tv_pace_stops(pace, 1); k++) {
    items[k] = (tv_complex){items[k].real * window[k], items[k].imaginary * window[k]};
  }
  // The spectrum of a real signal mirrors its first half.
  for (int64_t k = 1; plan->output.parts == 1 && k < length - k && !tv_pace_stops(pace, 1); k++) {
    items[length - k] = (tv_complex){items[k].real, -items[k].imaginary};
  }
}

static void conjugate_and_divide(tv_complex *items, int64_t count, double divisor, tv_pace *pace) {
  for (int64_t k = 0; k < count && !tv_pace_stops(pace, 1); k++) {
    items[k] = (tv_complex){items[k].real / divisor, (0 - items[k].imaginary) / divisor};
  }
}

static void transform_lines(void *context, int64_t begin, int64_t end, int worker) {
  const tv_call *call = context;
  const transform_plan *plan = call->plan;
  const tv_tensor *output = call->outputs[0];
  const int64_t length = plan->fft.length;
  tv_complex *work = tv_call_worker_scratch(call, worker);
  tv_pace pace = {.team = call->team};
  for (int64_t line = begin; line < end; line++) {
    read_line(call, line, work, &pace);
    conjugate_and_divide(work, plan->inverse ? length : 0, 1, &pace);
    tv_complex *result = tv_fft_run(&plan->fft, work, &pace);
    conjugate_and_divide(result, plan->inverse ? length : 0, (double)length, &pace);
    for (int64_t part = 0; part < plan->output.parts; part++) {
      tv_paced_convert(&pace, plan->output.count, TV_FLOAT64, (double *)result + part, 2, output->dtype,
                       number_at(output, plan, &plan->output, line, part), plan->output.item);
    }
  }
}

static tv_status run_transform(const tv_call *call) {
  const transform_plan *plan = call->plan;
  if (plan->windowed) {
    const tv_tensor *window = call->inputs[2];
    tv_paced_convert(&(tv_pace){.team = call->team}, plan->fft.length, window->dtype, window->data, 1,
                     TV_FLOAT64, call->scratch, 1);
  }
  tv_parallel_range(call->team, plan->line_count, COST * plan->fft.padded, transform_lines, (void *)call);
  return TV_OK;
}

static void store(const tv_tensor *output, int64_t index, double value) {
  tv_dtype_convert(1, TV_FLOAT64, &value, 1, output->dtype,
                   (char *)output->data + (size_t)index * tv_dtype_size(output->dtype), 1);
}

// w = a - b cos(phase) + c cos(2 phase)
typedef struct cosine_sum {
  double a;
  double b;
  double c;
} cosine_sum;

static tv_status run_window(const tv_call *call) {
  cosine_sum terms = *(const cosine_sum *)call->state;
  if (tv_node_attribute(call->node, "alpha")) {
    terms = (cosine_sum){tv_node_float(call->node, "alpha"), tv_node_float(call->node, "beta"), 0};
  }
  const int64_t size = call->outputs[0]->dims[0];
  const double period = (double)(size - (tv_node_int(call->node, "periodic") == 0));
  tv_pace pace = {.team = call->team};
  for (int64_t index = 0; index < size && !tv_pace_stops(&pace, COST); index++) {
    const double phase = 2 * M_PI * (double)index / period;
    store(call->outputs[0], index, terms.a - terms.b * cos(phase) + terms.c * cos(2 * phase));
  }
  return TV_OK;
}

// The mel scale is the logarithm of 1 + hertz / this.
#define MEL_CORNER_HERTZ 700.0

// Each band is a triangle over three neighbouring corners, which are evenly spaced in mels.
static tv_status run_mel_weights(const tv_call *call) {
  const tv_tensor *output = call->outputs[0];
  const int64_t bands = output->dims[1];
  const double length = tv_tensor_get_float(call->inputs[1], 0);
  const double rate = tv_tensor_get_float(call->inputs[2], 0);
  const double lowest = tv_tensor_get_float(call->inputs[3], 0);
  const double highest = tv_tensor_get_float(call->inputs[4], 0);
  if (!(rate > 0 && lowest >= 0 && highest >= lowest &&
        (length + 1) * highest / rate < (double)output->dims[0] + 1)) {
    return tv_fail(TV_RUN_ERROR,
                   "the edges are %g and %g Hz, but must rise from 0 to half the sample rate of %g", lowest,
                   highest, rate);
  }
  const double first = log1p(lowest / MEL_CORNER_HERTZ);
  const double step = (log1p(highest / MEL_CORNER_HERTZ) - first) / (double)(bands + 2);
  tv_pace pace = {.team = call->team};
  tv_paced_zero(&pace, output->data, tv_tensor_bytes(output));
  for (int64_t band = 0; band < bands && !tv_pace_stops(&pace, COST); band++) {
    int64_t corners[3];
    for (int corner = 0; corner < 3; corner++) {
      const double hertz = MEL_CORNER_HERTZ * expm1(first + step * (double)(band + corner));
      corners[corner] = (int64_t)((length + 1) * hertz / rate);
    }
    for (int64_t bin = corners[0];
         bin <= tv_min(corners[2], output->dims[0] - 1) && !tv_pace_stops(&pace, COST); bin++) {
      const int64_t foot = corners[bin < corners[1] ? 0 : 2];
      store(output, bin * bands + band,
            bin == corners[1] ? 1 : fabs((double)(bin - foot) / (double)(corners[1] - foot)));
    }
  }
  return TV_OK;
}

#define WINDOW(a, b, c) \
  .data = &(const cosine_sum){a, b, c}, .state_size = sizeof(cosine_sum), .run = run_window

static const tv_kernel kernels[] = {
    {.op = "DFT", .plan_size = sizeof(transform_plan), .resize = resize_dft, .run = run_transform},
    {.op = "STFT", .plan_size = sizeof(transform_plan), .resize = resize_stft, .run = run_transform},
    {.op = "HannWindow", WINDOW(0.5, 0.5, 0)},
    {.op = "HammingWindow", WINDOW(25.0 / 46, 21.0 / 46, 0)},
    {.op = "BlackmanWindow", WINDOW(0.42, 0.5, 0.08)},
    {.op = "MelWeightMatrix", .run = run_mel_weights},
};

TV_DEFINE_KERNELS(signal, kernels);
