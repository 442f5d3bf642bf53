// Winograd's convolution, which trades multiplies for transforms and for larger weights.
//
// The output is cut into small tiles. The input under each tile is transformed into one value for each point
// and channel; for each point, the tiles then go through one matrix product with the transformed weights; and
// the products are transformed back. A thread takes a block of tiles through all three stages within its own
// cache.
//
// Every output of a tile depends on all of the tile's inputs, so a NaN or an infinity spreads over the tile.
#include <string.h>

#include "base/cpu.h"
#include "cpu/kernels/convolver.h"

enum {
  MAX_TAPS = 25,
  LINE_FLOATS = 16,
  TILE_UNIT = 6,         // the rows that the product takes at once
  MIN_BLOCK_TILES = 24,  // each block reads all the weights, which rarely fit in the second-level cache
  MAX_BLOCK_TILES = 96,
  MIN_SHARED_TILES = 18,  // with fewer for each thread, the threads share out the weights instead
};

// The cost model counts cycles of a core that multiplies two vectors in each.
static const double WEIGHT_BYTES_PER_CYCLE = 6;  // from main memory
static const double TRANSFORM_CYCLES = 4;        // for a vector at one point, either way
static const double PRODUCT_START_STEPS = 8;  // starting and storing a tile of the product, in steps of depth
static const double REQUIRED_GAIN = 1.1;  // the direct method is more accurate, and its weights are smaller

static const tv_winograd_form *form_of(const tv_micro *micro, const tv_conv_filter *filter) {
  return &micro->winograd->forms[filter->variant];
}

static int64_t point_count(const tv_winograd_form *form) {
  return (int64_t)form->points[0] * form->points[1];
}

// A form's axes are the last two.
static int64_t tiles_along(const tv_conv *conv, const tv_winograd_form *form, int axis) {
  return tv_divide_up(conv->axes[axis].output,
                      axis < TV_CONV_HEIGHT ? 1 : form->outputs[axis - TV_CONV_HEIGHT]);
}

static int64_t tile_count(const tv_conv *conv, const tv_winograd_form *form) {
  int64_t count = 1;
  for (int axis = 0; axis < TV_CONV_AXES; axis++) {
    count *= tiles_along(conv, form, axis);
  }
  return count;
}

static bool form_fits(const tv_conv *conv, const tv_winograd_form *form) {
  for (int axis = 0; axis < TV_CONV_AXES; axis++) {
    const tv_conv_axis *a = &conv->axes[axis];
    const int own = axis - TV_CONV_HEIGHT;
    const int kernel = own < 0 ? 1 : form->points[own] - form->outputs[own] + 1;
    if (a->kernel != kernel || (kernel > 1 && (a->stride != 1 || a->dilation != 1))) {
      return false;
    }
  }
  return true;
}

// Transformed weights magnify their rounding errors, which is more than bfloat16 can afford.
static tv_gemm_format transformed_format(const tv_conv_filter *filter) {
  return filter->format == TV_GEMM_FLOAT16 ? TV_GEMM_FLOAT16 : TV_GEMM_FLOAT32;
}

static int64_t matrix_floats(const tv_micro *micro, const tv_conv_filter *filter) {
  return tv_gemm_packed_count_as(micro, transformed_format(filter), filter->channels.inputs,
                                 filter->channels.outputs);
}

// Weights stream in behind the multiplies, though never perfectly.
static double product_cycles(const tv_convolver *convolver, tv_gemm_format format, int64_t rows,
                             int64_t matrices, int64_t depth) {
  const int64_t width = convolver->micro->width;
  const double steps = (double)(format == TV_GEMM_BFLOAT16_PAIRS ? depth / 2 : depth);
  const double vectors = (double)matrices * (double)tv_divide_up(convolver->conv.channels.outputs, width);
  const double multiplying = (double)rows * vectors * (steps + PRODUCT_START_STEPS) / 2;
  // Float16 is counted as float32: it is asked for to halve the weights, not to make room for larger ones.
  const double reading = vectors * steps * (double)width * sizeof(float) / WEIGHT_BYTES_PER_CYCLE;
  return fmax(multiplying, reading) + fmin(multiplying, reading) / 4;
}

static double form_cycles(const tv_convolver *convolver, const tv_winograd_form *form) {
  const tv_conv_channels *channels = &convolver->conv.channels;
  const int64_t tiles = tile_count(&convolver->conv, form);
  const int64_t vectors = tv_divide_up(channels->inputs, convolver->micro->width) +
                          tv_divide_up(channels->outputs, convolver->micro->width);
  return product_cycles(convolver, TV_GEMM_FLOAT32, tiles, point_count(form), channels->inputs) +
         (double)tiles * (double)(point_count(form) * vectors) * TRANSFORM_CYCLES;
}

// The floats from one point's matrix to the next. An odd number of lines spreads a tile's points over the
// cache's sets.
static int64_t point_stride(int64_t tiles, int64_t channels) {
  return (tv_divide_up(tiles * channels, LINE_FLOATS) | 1) * LINE_FLOATS;
}

bool tv_conv_winograd_init(tv_convolver *convolver) {
  const tv_micro *micro = convolver->micro;
  const tv_conv *conv = &convolver->conv;
  const tv_conv_channels *channels = &conv->channels;
  if (channels->groups > 1 || channels->phases > 1 || conv->x_channel_stride != 1 ||
      tv_min(channels->inputs, channels->outputs) < micro->width ||
      !tv_conv_taps_are_dense(&convolver->filter)) {
    return false;
  }
  double best = product_cycles(convolver, (tv_gemm_format)convolver->filter.format, tv_conv_pixels(conv), 1,
                               tv_conv_taps(&convolver->filter) * channels->inputs) /
                REQUIRED_GAIN;
  const tv_winograd_form *form = NULL;
  for (int index = 0; index < micro->winograd->form_count; index++) {
    const tv_winograd_form *candidate = &micro->winograd->forms[index];
    if (form_fits(conv, candidate) && form_cycles(convolver, candidate) < best) {
      form = candidate;
      best = form_cycles(convolver, form);
    }
  }
  if (form == NULL) {
    return false;
  }
  const int64_t inputs = tv_round_up(channels->inputs, micro->width);
  const int64_t outputs = tv_round_up(channels->outputs, micro->width);
  const int64_t tile_bytes = point_count(form) * (inputs + outputs) * (int64_t)sizeof(float);
  const int64_t fitting = (int64_t)tv_cpu_get()->l2_bytes / 2 / tile_bytes / TILE_UNIT * TILE_UNIT;
  convolver->filter.method = TV_CONV_WINOGRAD;
  convolver->filter.variant = form - micro->winograd->forms;
  convolver->name = form->name;
  convolver->packed_count = point_count(form) * matrix_floats(micro, &convolver->filter);
  // A few tiles over go into the blocks that there are, and not into one more.
  convolver->block =
      tv_min(tv_clamp(fitting, MIN_BLOCK_TILES, MAX_BLOCK_TILES) + TILE_UNIT, tile_count(conv, form));
  const int64_t floats =
      point_count(form) * (point_stride(convolver->block, inputs) + point_stride(convolver->block, outputs)) +
      2 * tv_max(inputs, outputs);
  convolver->scratch_bytes = floats * (int64_t)sizeof(float);
  return true;
}

static double point_value(int points, int index) {
  return index == 0 ? 0 : (index % 2 == 1 ? 1.0 : -1.0) * tv_winograd_point(points, (index - 1) / 2);
}

// What a tap contributes at a point: the point to that power, over the Lagrange denominator that the
// transforms of the input and output leave out. At infinity only the last tap counts.
static double tap_factor(const tv_winograd_form *form, int axis, int index, int tap) {
  const int points = form->points[axis];
  if (index == points - 1) {
    return tap == points - form->outputs[axis];
  }
  double factor = pow(point_value(points, index), tap);
  for (int other = 0; other < points - 1; other++) {
    factor /= other != index ? point_value(points, index) - point_value(points, other) : 1;
  }
  return factor;
}

// Transforming the weights is itself a product: (points x taps) times (taps x output channels), for each
// input.
void tv_conv_winograd_pack(const tv_micro *micro, const tv_conv_filter *filter, const float *weights,
                           float *packed) {
  const tv_winograd_form *form = form_of(micro, filter);
  const tv_conv_channels *channels = &filter->channels;
  const int taps = (int)tv_conv_taps(filter);
  const int line = (int)filter->kernel[TV_CONV_WIDTH];
  float factors[TV_WINOGRAD_MAX_TILE * MAX_TAPS];
  for (int i = 0; i < point_count(form) * taps; i++) {
    const int point = i / taps;
    const int tap = i % taps;
    factors[i] = (float)(tap_factor(form, 0, point / form->points[1], tap / line) *
                         tap_factor(form, 1, point % form->points[1], tap % line));
  }
  float window[MAX_TAPS * TV_GEMM_MAX_COLUMNS];
  tv_gemm gemm = {.rows = point_count(form),
                  .depth = taps,
                  .a = factors,
                  .a_rows = {taps, NULL},
                  .b = window,
                  .c_dtype = transformed_format(filter) == TV_GEMM_FLOAT16 ? TV_FLOAT16 : TV_FLOAT32,
                  .c_rows = {tv_gemm_packed_count(micro, channels->inputs, channels->outputs), NULL}};
  gemm.c = packed;
  for (int64_t panel = 0; panel < tv_gemm_panel_count(micro, channels->outputs); panel++) {
    const tv_span columns = tv_gemm_panel_columns(micro, channels->outputs, panel);
    const float *source = weights + channels->w_offset + columns.first * channels->w_output_stride;
    gemm.columns = tv_round_up(columns.end - columns.first, micro->width);
    for (int64_t input = 0; input < channels->inputs; input++) {
      micro->gemm->pack(source + input * channels->w_input_stride, 1, channels->w_output_stride, taps,
                        columns.end - columns.first, window, gemm.columns);
      tv_gemm_run(micro, &gemm);
      gemm.c = tv_conv_advance(gemm.c, gemm.columns, gemm.c_dtype);
    }
  }
}

typedef struct winograd_job {
  const tv_convolver *convolver;
  const tv_conv_operands *operands;
  const tv_winograd_form *form;
  int64_t tiles_along[TV_CONV_AXES];
  int64_t tile_count;
  int64_t blocks;
  int64_t panel_parts;
} winograd_job;

// A thread's scratch memory, and the output channels that it computes.
typedef struct winograd_block {
  tv_span tiles;
  tv_span panels;
  tv_span columns;
  float *inputs;  // [point][tile][channel]
  int64_t input_width;
  int64_t input_stride;
  float *products;  // likewise
  int64_t product_width;
  int64_t product_stride;
  float *zeros;      // stands for a pixel of padding
  float *discarded;  // stands for a pixel beyond the output
} winograd_block;

// The first output of a tile, on each axis.
static void locate_tile(const winograd_job *job, int64_t tile, int64_t out_position[TV_CONV_AXES]) {
  for (int axis = TV_CONV_AXES - 1; axis >= 0; axis--) {
    const int64_t rest = tile >= job->tiles_along[axis] ? tile / job->tiles_along[axis] : 0;
    out_position[axis] = (tile - rest * job->tiles_along[axis]) *
                         (axis < TV_CONV_HEIGHT ? 1 : job->form->outputs[axis - TV_CONV_HEIGHT]);
    tile = rest;
  }
}

static void transform_input(const winograd_job *job, const winograd_block *block, int64_t tile) {
  const tv_conv_axis *axes = job->convolver->conv.axes;
  int64_t at[TV_CONV_AXES];
  locate_tile(job, tile, at);
  int64_t offset = 0;
  bool inside = true;
  for (int axis = 0; axis < TV_CONV_AXES; axis++) {
    at[axis] = at[axis] * axes[axis].stride - axes[axis].pad;
    offset += at[axis] * axes[axis].x_stride;
    inside &= axis >= TV_CONV_HEIGHT || (uint64_t)at[axis] < (uint64_t)axes[axis].input;
  }
  const tv_conv_axis down = axes[TV_CONV_HEIGHT];
  const tv_conv_axis along = axes[TV_CONV_WIDTH];
  const float *pixels[TV_WINOGRAD_MAX_TILE];
  const float **pixel = pixels;
  for (int y = 0; y < job->form->points[0]; y++) {
    const uint64_t width =
        inside && (uint64_t)(at[TV_CONV_HEIGHT] + y) < (uint64_t)down.input ? (uint64_t)along.input : 0;
    for (int x = 0; x < job->form->points[1]; x++) {
      *pixel++ = (uint64_t)(at[TV_CONV_WIDTH] + x) < width
                     ? (const float *)job->operands->x + (offset + y * down.x_stride + x * along.x_stride)
                     : block->zeros;
    }
  }
  job->form->transform_input(pixels, job->convolver->conv.channels.inputs,
                             block->inputs + (tile - block->tiles.first) * block->input_width,
                             block->input_stride);
}

static void transform_output(const winograd_job *job, const winograd_block *block, int64_t tile) {
  const tv_conv_axis *axes = job->convolver->conv.axes;
  const tv_conv_operands *operands = job->operands;
  int64_t at[TV_CONV_AXES];
  locate_tile(job, tile, at);
  int64_t offset = block->columns.first;
  for (int axis = 0; axis < TV_CONV_AXES; axis++) {
    offset += at[axis] * axes[axis].y_stride;
  }
  float *pixels[TV_WINOGRAD_MAX_TILE];
  const float *residuals[TV_WINOGRAD_MAX_TILE];
  for (int y = 0, i = 0; y < job->form->outputs[0]; y++) {
    for (int x = 0; x < job->form->outputs[1]; x++, i++) {
      const bool inside = at[TV_CONV_HEIGHT] + y < axes[TV_CONV_HEIGHT].output &&
                          at[TV_CONV_WIDTH] + x < axes[TV_CONV_WIDTH].output;
      const int64_t place = offset + y * axes[TV_CONV_HEIGHT].y_stride + x * axes[TV_CONV_WIDTH].y_stride;
      pixels[i] = inside ? (float *)operands->y + place : block->discarded;
      residuals[i] =
          inside && operands->residual != NULL ? (const float *)operands->residual + place : block->zeros;
    }
  }
  job->form->transform_output(&(tv_winograd_output){
      .products = block->products + (tile - block->tiles.first) * block->product_width + block->columns.first,
      .point_stride = block->product_stride,
      .channels = block->columns.end - block->columns.first,
      .bias = operands->bias != NULL ? operands->bias + block->columns.first : NULL,
      .pixels = pixels,
      .residuals = operands->residual != NULL ? residuals : NULL,
      .finish = operands->finish,
  });
}

static void multiply_points(const winograd_job *job, const winograd_block *block) {
  const tv_micro *micro = job->convolver->micro;
  const tv_conv_channels *channels = &job->convolver->conv.channels;
  const int64_t packed_count = matrix_floats(micro, &job->convolver->filter);
  tv_gemm gemm = {.rows = block->tiles.end - block->tiles.first,
                  .columns = block->product_width,
                  .depth = channels->inputs,
                  .a_rows = {block->input_width, NULL},
                  .format = transformed_format(&job->convolver->filter),
                  .c_rows = {block->product_width, NULL}};
  for (int64_t point = 0; point < point_count(job->form); point++) {
    const int64_t next = point + 1 < point_count(job->form) ? point + 1 : 0;
    gemm.a = block->inputs + point * block->input_stride;
    gemm.b = job->operands->packed + point * packed_count;
    gemm.next_b = job->operands->packed + next * packed_count +
                  tv_gemm_packed_count_as(micro, gemm.format, gemm.depth, block->columns.first);
    gemm.c = block->products + point * block->product_stride;
    tv_gemm_run_part(micro, &gemm, (tv_span){0, gemm.rows}, block->panels);
  }
}

static void run_task(void *context, int64_t task, int worker) {
  const winograd_job *job = context;
  const tv_micro *micro = job->convolver->micro;
  const tv_conv_channels *channels = &job->convolver->conv.channels;
  winograd_block block = {
      .tiles = tv_span_part(job->tile_count, 1, job->blocks, task % job->blocks),
      .panels = tv_span_part(tv_gemm_panel_count(micro, channels->outputs), 1, job->panel_parts,
                             task / job->blocks),
      .inputs = (float *)(job->operands->scratch + (size_t)worker * job->operands->scratch_stride),
      .input_width = tv_round_up(channels->inputs, micro->width),
      .product_width = tv_round_up(channels->outputs, micro->width),
  };
  block.columns.first = tv_gemm_panel_columns(micro, channels->outputs, block.panels.first).first;
  block.columns.end = tv_gemm_panel_columns(micro, channels->outputs, block.panels.end - 1).end;
  block.input_stride = point_stride(job->convolver->block, block.input_width);
  block.product_stride = point_stride(job->convolver->block, block.product_width);
  block.products = block.inputs + point_count(job->form) * block.input_stride;
  block.zeros = block.products + point_count(job->form) * block.product_stride;
  block.discarded = block.zeros + tv_max(block.input_width, block.product_width);
  memset(block.zeros, 0, (size_t)(block.discarded - block.zeros) * sizeof(float));

  for (int64_t tile = block.tiles.first; tile < block.tiles.end; tile++) {
    transform_input(job, &block, tile);
  }
  multiply_points(job, &block);
  for (int64_t tile = block.tiles.first; tile < block.tiles.end; tile++) {
    transform_output(job, &block, tile);
  }
}

void tv_conv_winograd_run(const tv_convolver *convolver, const tv_conv_operands *operands) {
  const tv_conv *conv = &convolver->conv;
  winograd_job job = {
      .convolver = convolver, .operands = operands, .form = form_of(convolver->micro, &convolver->filter)};
  for (int axis = 0; axis < TV_CONV_AXES; axis++) {
    job.tiles_along[axis] = tiles_along(conv, job.form, axis);
  }
  job.tile_count = tile_count(conv, job.form);
  const int64_t threads = tv_team_size(operands->team);
  const int64_t sharing = tv_clamp(job.tile_count / MIN_SHARED_TILES, 1, threads);
  job.blocks = tv_round_up(tv_divide_up(job.tile_count, convolver->block), sharing);
  job.panel_parts = tv_min(threads / sharing, tv_gemm_panel_count(convolver->micro, conv->channels.outputs));
  tv_parallel_for(operands->team, job.blocks * job.panel_parts, run_task, &job);
}
