// Depthwise convolution: each channel has its own window, so the work is one microkernel call for each
// rectangle of output pixels. Groups of a few channels go the same way. In 16 bits, the input under a
// rectangle is widened first.
#include "cpu/common/staging.h"
#include "cpu/conv/methods.h"
#include "cpu/micro/narrow.h"

enum {
  PIECE_ROWS = 8,      // each piece reads its first lines again; more would hide them from the prefetchers
  PIECE_PIXELS = 256,  // a long line is cut, so that threads can share it
  LEAST_PIECE_PIXELS = 8,
  // Under a huge window pieces shrink towards this, since nothing interrupts one.
  MOST_PIECE_MULTIPLIES = 1 << 26,
  WIDENED_FLOATS = 1 << 16,  // likewise, so that they stay in the cache
};

// A product of one group would leave most lanes empty, or have hardly any depth.
static bool has_narrow_groups(const tv_micro *micro, const tv_conv_channels *channels) {
  return channels->inputs > 0 && channels->inputs <= tv_min(channels->outputs, micro->width / 2) &&
         micro->width % channels->outputs == 0 && channels->groups * channels->outputs >= micro->width;
}

// The most outputs of a piece along each axis.
typedef struct piece_size {
  int64_t rows;
  int64_t pixels;
} piece_size;

static int64_t span_of(const tv_conv_axis *axis, int64_t outputs) {
  return (outputs - 1) * axis->stride + (axis->kernel - 1) * axis->dilation + 1;
}

// The inputs under some outputs.
static tv_span inputs_of(const tv_conv_axis *axis, tv_span outputs) {
  const int64_t start = outputs.first * axis->stride - axis->pad;
  return (tv_span){tv_clamp(start, 0, axis->input),
                   tv_clamp(start + span_of(axis, outputs.end - outputs.first), 0, axis->input)};
}

static int64_t widened_floats(const tv_conv *conv, piece_size size) {
  const tv_conv_axis *axes = conv->axes;
  return tv_min(axes[TV_CONV_DEPTH].kernel, axes[TV_CONV_DEPTH].input) *
         tv_min(span_of(&axes[TV_CONV_HEIGHT], size.rows), axes[TV_CONV_HEIGHT].input) *
         tv_min(span_of(&axes[TV_CONV_WIDTH], size.pixels), axes[TV_CONV_WIDTH].input) *
         conv->channels.groups * conv->channels.inputs;
}

static piece_size size_pieces(const tv_convolver *convolver) {
  const tv_conv *conv = &convolver->conv;
  const tv_conv_axis *along = &conv->axes[TV_CONV_WIDTH];
  const int64_t multiplies = tv_conv_taps(&convolver->filter) * conv->channels.inputs;
  const int64_t fitting =
      MOST_PIECE_MULTIPLIES / multiplies / (conv->channels.groups * conv->channels.outputs);
  piece_size size = {tv_clamp(fitting / tv_clamp(along->output, 1, PIECE_PIXELS), 1, PIECE_ROWS),
                     tv_clamp(fitting, LEAST_PIECE_PIXELS, PIECE_PIXELS)};
  // A piece that is narrower than a window would widen each input many times.
  const int64_t least = tv_max(span_of(along, 1) / along->stride, LEAST_PIECE_PIXELS);
  while (tv_is_narrow(conv->dtype) && size.pixels / 2 >= least &&
         widened_floats(conv, size) > WIDENED_FLOATS) {
    size.pixels /= 2;
  }
  return size;
}

bool tv_conv_depthwise_init(tv_convolver *convolver) {
  const tv_conv *conv = &convolver->conv;
  const tv_conv_channels *channels = &conv->channels;
  const bool single = channels->inputs == 1 && channels->outputs == 1;
  if (channels->groups == 1 || !(single || has_narrow_groups(convolver->micro, channels)) ||
      conv->x_channel_stride != 1 || tv_conv_taps(&convolver->filter) == 0) {
    return false;
  }
  convolver->filter.method = TV_CONV_DEPTHWISE;
  convolver->name = single ? "depthwise" : "narrow groups";
  convolver->packed_bytes = (int64_t)sizeof(float) * tv_conv_taps(&convolver->filter) * channels->inputs *
                            tv_round_up(channels->groups * channels->outputs, convolver->micro->width);
  if (tv_is_narrow(conv->dtype)) {
    const piece_size size = size_pieces(convolver);
    const int64_t results = tv_min(size.rows, conv->axes[TV_CONV_HEIGHT].output) *
                            tv_min(size.pixels, conv->axes[TV_CONV_WIDTH].output) * channels->groups *
                            channels->outputs;
    convolver->scratch_bytes = (widened_floats(conv, size) + results) * (int64_t)sizeof(float);
  }
  return true;
}

void tv_conv_depthwise_pack(const tv_micro *micro, const tv_conv_filter *filter, const float *weights,
                            void *packed) {
  const tv_conv_channels *group = &filter->channels;
  const int64_t channels = group->groups * group->outputs;
  const int64_t steps = tv_conv_taps(filter) * group->inputs;
  const int shift = __builtin_ctzll((uint64_t)group->outputs);
  for (int64_t step = 0; step < steps; step++) {
    const float *source = weights + tv_conv_tap_offset(filter, step / group->inputs) +
                          step % group->inputs * group->w_input_stride;
    for (int64_t next = 0; next < channels; next += micro->width) {
      const int64_t first = tv_clamp(channels - micro->width, 0, next);
      float *target = (float *)packed + next * steps + step * micro->width;
      for (int64_t channel = first; channel < first + micro->width; channel++) {
        const int64_t offset = (channel >> shift) * group->w_group_stride +
                               (channel & (group->outputs - 1)) * group->w_output_stride;
        *target++ = channel < channels ? source[offset] : 0;
      }
    }
  }
}

typedef struct depthwise_job {
  const tv_convolver *convolver;
  const tv_conv_operands *operands;
  int64_t channel_parts;
  int64_t planes;  // of the output, through all images
  int64_t pieces_down;
  int64_t pieces_along;
  int64_t piece_pixels;
} depthwise_job;

// Points the block at the input planes under one output plane, and returns that plane's offset.
static int64_t select_plane(const tv_convolver *convolver, int64_t plane, tv_depthwise_block *block) {
  const tv_conv *conv = &convolver->conv;
  const tv_conv_axis *batch = &conv->axes[TV_CONV_BATCH];
  const tv_conv_axis *depth = &conv->axes[TV_CONV_DEPTH];
  const int64_t start = plane % depth->output * depth->stride - depth->pad;
  const int64_t first = tv_divide_up(tv_max(-start, 0), depth->dilation);
  const int64_t end = tv_min(depth->kernel, tv_divide_up(tv_max(depth->input - start, 0), depth->dilation));
  if (first < end) {
    block->planes = end - first;
    block->plane_stride = depth->dilation * depth->x_stride;
    block->x = tv_conv_advance(
        block->x,
        plane / depth->output * batch->x_stride + (start + first * depth->dilation) * depth->x_stride,
        conv->dtype);
    block->weights +=
        first * block->down.kernel * block->along.kernel * block->group_inputs * convolver->micro->width;
  }
  return plane / depth->output * batch->y_stride + plane % depth->output * depth->y_stride;
}

// For a block whose x, y and residual hold 16 bits.
static void convolve_narrow(const tv_convolver *convolver, const tv_depthwise_block *given, tv_span rows,
                            tv_span pixels, float *scratch) {
  const tv_micro *micro = convolver->micro;
  const tv_conv *conv = &convolver->conv;
  const tv_span lines = inputs_of(&conv->axes[TV_CONV_HEIGHT], rows);
  const tv_span columns = inputs_of(&conv->axes[TV_CONV_WIDTH], pixels);
  const int64_t inputs = given->channels / given->group_outputs * given->group_inputs;
  tv_depthwise_block block = *given;
  block.down.pad += lines.first;
  block.down.input = lines.end - lines.first;
  block.along.pad += columns.first;
  block.along.input = columns.end - columns.first;
  block.along.x_stride = inputs;
  block.down.x_stride = block.along.input * inputs;
  block.plane_stride = block.down.input * block.down.x_stride;
  block.along.y_stride = block.channels;
  block.down.y_stride = block.along.output * block.channels;
  block.x = scratch;
  block.y = scratch + block.planes * block.plane_stride;
  block.residual = NULL;
  block.epilogue = &TV_EPILOGUE_NONE;
  for (int64_t line = 0; line < block.planes * block.down.input; line++) {
    const int64_t offset = line / block.down.input * given->plane_stride +
                           (lines.first + line % block.down.input) * given->down.x_stride +
                           columns.first * given->along.x_stride;
    tv_staging_convert(block.along.input, inputs, conv->dtype,
                       (tv_staged){tv_conv_advance(given->x, offset, conv->dtype), given->along.x_stride},
                       TV_FLOAT32, (tv_staged){scratch + line * block.down.x_stride, inputs});
  }
  micro->depthwise->convolve(&block);
  for (int64_t row = 0; row < block.down.output; row++) {
    const tv_row_map places = {given->along.y_stride, NULL};
    micro->narrow->deliver(&(tv_narrow_block){
        conv->dtype, block.y + row * block.down.y_stride, block.channels, 0, block.along.output,
        block.channels, tv_conv_advance(given->y, row * given->down.y_stride, conv->dtype), places,
        tv_conv_advance(given->residual, row * given->down.y_stride, conv->dtype), places, given->epilogue});
  }
}

static void run_pieces(void *context, int64_t begin, int64_t end, int worker) {
  const depthwise_job *job = context;
  const tv_conv_operands *operands = job->operands;
  const tv_micro *micro = job->convolver->micro;
  const tv_conv *conv = &job->convolver->conv;
  const tv_conv_axis *down = &conv->axes[TV_CONV_HEIGHT];
  const tv_conv_axis *along = &conv->axes[TV_CONV_WIDTH];
  const tv_conv_channels *group = &conv->channels;
  const int64_t taps = tv_conv_taps(&job->convolver->filter) * group->inputs;
  for (int64_t index = begin; index < end; index++) {
    const int64_t band = index / job->pieces_along;
    const int64_t plane = band / job->pieces_down;
    const tv_span pixels =
        tv_span_part(along->output, job->piece_pixels, job->pieces_along, index % job->pieces_along);
    const tv_span rows = tv_span_part(down->output, 1, job->pieces_down, band % job->pieces_down);
    const tv_span channels =
        tv_conv_channel_part(micro, group->groups * group->outputs, job->channel_parts, plane / job->planes);
    tv_depthwise_block block = {
        .x = tv_conv_advance(operands->x, channels.first / group->outputs * group->inputs, conv->dtype),
        .channels = channels.end - channels.first,
        .down = tv_conv_axis_part(down, rows, 0),
        .along = tv_conv_axis_part(along, pixels, 0),
        .group_inputs = group->inputs,
        .group_outputs = group->outputs,
        .weights = (const float *)operands->packed + channels.first * taps,
        .taps = taps,
        .bias = operands->bias != NULL ? operands->bias + channels.first : NULL,
        .epilogue = operands->epilogue};
    const int64_t y_offset = select_plane(job->convolver, plane % job->planes, &block) +
                             rows.first * down->y_stride + pixels.first * along->y_stride + channels.first;
    block.y = tv_conv_advance(operands->y, y_offset, conv->dtype);
    block.residual = tv_conv_advance(operands->residual, y_offset, conv->dtype);
    if (tv_is_narrow(conv->dtype)) {
      convolve_narrow(job->convolver, &block, rows, pixels,
                      (float *)(operands->scratch + (size_t)worker * operands->scratch_stride));
    } else {
      micro->depthwise->convolve(&block);
    }
  }
}

void tv_conv_depthwise_run(const tv_convolver *convolver, const tv_conv_operands *operands) {
  const tv_conv *conv = &convolver->conv;
  const int64_t pixels = tv_conv_pixels(conv);
  const int64_t channels = conv->channels.groups * conv->channels.outputs;
  const int64_t height = conv->axes[TV_CONV_HEIGHT].output;
  const int64_t threads = tv_team_size(operands->team);
  depthwise_job job = {.convolver = convolver, .operands = operands};
  // Cut as the pointwise convolution before this one was, so that each thread reads what it wrote.
  job.channel_parts = channels < pixels ? 1 : tv_clamp(channels / convolver->micro->width, 1, threads);
  job.planes = conv->axes[TV_CONV_BATCH].output * conv->axes[TV_CONV_DEPTH].output;
  const int64_t multiplies = tv_conv_taps(&convolver->filter) * conv->channels.inputs;
  const piece_size size = size_pieces(convolver);
  job.piece_pixels = size.pixels;
  job.pieces_down = tv_min(tv_round_up(tv_divide_up(height, size.rows), threads / job.channel_parts), height);
  job.pieces_along = tv_divide_up(conv->axes[TV_CONV_WIDTH].output, job.piece_pixels);
  const int64_t count = job.channel_parts * job.planes * job.pieces_down * job.pieces_along;
  const int64_t cost = pixels * channels / count * tv_divide_up(multiplies, 4);
  tv_parallel_range(operands->team, count, cost, run_pieces, &job);
}
