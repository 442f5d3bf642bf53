// Depthwise convolution: each channel has its own window, so the work is one microkernel call for each piece
// of an output line.
#include "cpu/kernels/convolver.h"
#include "cpu/micro/depthwise.h"

enum {
  PIECE_PIXELS = 256,  // a long line is cut, so that threads can share it
  CHANNEL_UNIT = 16,   // threads that share pixels do not share cache lines
};

static int64_t window_lines(const tv_conv *conv) {
  return conv->axes[TV_CONV_BATCH].kernel * conv->axes[TV_CONV_DEPTH].kernel *
         conv->axes[TV_CONV_HEIGHT].kernel;
}

bool tv_conv_depthwise_init(tv_convolver *convolver) {
  const tv_conv *conv = &convolver->conv;
  const tv_conv_channels *channels = &conv->channels;
  if (channels->groups == 1 || channels->inputs != 1 || channels->outputs != 1 ||
      conv->x_channel_stride != 1 || tv_conv_taps(&convolver->filter) == 0) {
    return false;
  }
  convolver->filter.method = TV_CONV_DEPTHWISE;
  convolver->name = "depthwise";
  convolver->packed_count = tv_conv_taps(&convolver->filter) * channels->groups;
  convolver->scratch_bytes = window_lines(conv) * (int64_t)sizeof(float *);
  return true;
}

void tv_conv_depthwise_pack(const tv_conv_filter *filter, const float *weights, float *packed) {
  for (int64_t tap = 0; tap < tv_conv_taps(filter); tap++) {
    const float *source = weights + tv_conv_tap_offset(filter, tap);
    for (int64_t channel = 0; channel < filter->channels.groups; channel++) {
      *packed++ = source[channel * filter->channels.w_group_stride];
    }
  }
}

typedef struct depthwise_job {
  const tv_conv *conv;
  const tv_micro *micro;
  const tv_conv_operands *operands;
  int64_t channel_parts;
  int64_t lines;
  int64_t pieces;  // of each line
} depthwise_job;

// Finds the input lines under output line `index`, and returns that line's offset.
static int64_t locate_lines(const tv_conv *conv, int64_t index, const float *x, const float **out_lines) {
  int64_t y_offset = 0;
  int64_t count = 1;
  out_lines[0] = x;
  for (int axis = TV_CONV_HEIGHT; axis >= 0; axis--) {
    const tv_conv_axis *a = &conv->axes[axis];
    const int64_t output = index % a->output;
    index /= a->output;
    y_offset += output * a->y_stride;
    // Backwards, because the first tap's lines replace those that the others are made from.
    for (int64_t tap = a->kernel - 1; tap >= 0; tap--) {
      const int64_t input = output * a->stride + tap * a->dilation - a->pad;
      for (int64_t i = 0; i < count; i++) {
        const bool inside = input >= 0 && input < a->input && out_lines[i] != NULL;
        out_lines[tap * count + i] = inside ? out_lines[i] + input * a->x_stride : NULL;
      }
    }
    count *= a->kernel;
  }
  return y_offset;
}

static void run_pieces(void *context, int64_t begin, int64_t end, int worker) {
  const depthwise_job *job = context;
  const tv_conv_operands *operands = job->operands;
  const tv_conv_axis *along = &job->conv->axes[TV_CONV_WIDTH];
  const int64_t all_channels = job->conv->channels.groups;
  const float **lines = (const float **)(operands->scratch + (size_t)worker * operands->scratch_stride);
  tv_depthwise_line line = {.lines = lines,
                            .line_count = window_lines(job->conv),
                            .input_width = along->input,
                            .x_stride = along->x_stride,
                            .kernel = along->kernel,
                            .stride = along->stride,
                            .dilation = along->dilation,
                            .pad = along->pad,
                            .weight_stride = all_channels,
                            .y_stride = along->y_stride,
                            .finish = operands->finish};
  for (int64_t index = begin; index < end; index++) {
    const tv_span channels =
        tv_span_part(all_channels, CHANNEL_UNIT, job->channel_parts, index / job->pieces / job->lines);
    const int64_t y_offset =
        locate_lines(job->conv, index / job->pieces % job->lines, operands->x + channels.first, lines) +
        channels.first;
    line.weights = operands->packed + channels.first;
    line.channels = channels.end - channels.first;
    line.bias = operands->bias != NULL ? operands->bias + channels.first : NULL;
    line.y = operands->y + y_offset;
    line.residual = operands->residual != NULL ? operands->residual + y_offset : NULL;
    line.first = index % job->pieces * PIECE_PIXELS;
    line.end = tv_min(line.first + PIECE_PIXELS, along->output);
    job->micro->depthwise->convolve(&line);
  }
}

void tv_conv_depthwise_run(const tv_convolver *convolver, const tv_conv_operands *operands) {
  const tv_conv *conv = &convolver->conv;
  const int64_t width = conv->axes[TV_CONV_WIDTH].output;
  const int64_t pixels = tv_conv_pixels(conv);
  const int64_t channels = conv->channels.groups;
  // Cut as the pointwise convolution before this one was, so that each thread reads what it wrote.
  const int64_t channel_parts =
      channels < pixels ? 1 : tv_clamp(channels / CHANNEL_UNIT, 1, tv_team_size(operands->team));
  depthwise_job job = {conv,          convolver->micro, operands,
                       channel_parts, pixels / width,   tv_divide_up(width, PIECE_PIXELS)};
  const int64_t cost = tv_min(width, PIECE_PIXELS) * (channels / channel_parts) *
                       tv_divide_up(tv_conv_taps(&convolver->filter), 4);
  tv_parallel_range(operands->team, channel_parts * job.lines * job.pieces, cost, run_pieces, &job);
}
