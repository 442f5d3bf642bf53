// Chooses a form of Winograd's method, if any beats the direct one, and transforms the weights for it.
#include "base/cpu.h"
#include "cpu/conv/clip.h"
#include "cpu/conv/methods.h"
#include "cpu/conv/winograd.h"

enum {
  MAX_TAPS = 25,
  DERIVING_TILES = 4,
  MIN_BLOCK_TILES = 24,  // each block reads all the weights, which rarely fit in the second-level cache
  MAX_BLOCK_TILES = 96,
  MAX_COMPACT_TILES = 30,  // with more, the multiplies hide the reading of whole weights
};

// The cost model counts cycles of a core that multiplies two vectors in each.
static const double WEIGHT_BYTES_PER_CYCLE = 6;  // from main memory
static const double TRANSFORM_CYCLES = 4;        // for a vector at one point, either way
static const double TILE_CYCLES = 40;            // finding its pixels, either way
static const double CONVERT_CYCLES =
    6;  // for a vector of a 16-bit tensor, which the engine widens or narrows
static const double PRODUCT_START_STEPS = 8;  // starting and storing a tile of the product, in steps of depth
static const double REQUIRED_GAIN = 1.1;  // the direct method is more accurate, and its weights are smaller

bool tv_winograd_lay_tiles(const tv_conv *conv, const tv_winograd_form *form,
                           tv_winograd_tiling *out_tiling) {
  tv_winograd_tiling tiling = {
      .form = form, .points = (int64_t)form->points[0] * form->points[1], .outer_taps = 1, .tile_count = 1};
  int own = 1;
  for (int axis = TV_CONV_AXES - 1; axis >= 0; axis--) {
    const tv_conv_axis *a = &conv->axes[axis];
    tiling.outputs[axis] = 1;
    tiling.tiles[axis] = a->output;
    if (a->kernel != 1 && own >= 0 && form->points[own] > 1) {
      if (a->kernel != form->points[own] - form->outputs[own] + 1 || a->stride != 1 ||
          a->dilation > a->output) {
        return false;
      }
      tiling.axes[own] = axis;
      tiling.outputs[axis] = form->outputs[own--];
      tiling.tiles[axis] = a->dilation * tv_divide_up(a->output, a->dilation * tiling.outputs[axis]);
    } else {
      tiling.outer_taps *= a->kernel;
    }
    tiling.tile_count *= tiling.tiles[axis];
  }
  *out_tiling = tiling;
  return tiling.outer_taps > 0 && (own < 0 || form->points[own] == 1);
}

// Weights stream in behind the multiplies, though never perfectly.
static double product_cycles(const tv_convolver *convolver, const tv_gemm_kernel *kernel, int64_t rows,
                             int64_t matrices, int64_t depth) {
  const int64_t width = kernel->lanes;
  const double steps = (double)depth / kernel->step;
  const double vectors = (double)matrices * (double)tv_divide_up(convolver->conv.channels.outputs, width);
  const double multiplying =
      (double)rows * vectors * (steps + PRODUCT_START_STEPS) * (double)(width * kernel->step) / kernel->rate;
  // Float16 is counted as float32: it is asked for to halve the weights, not to make room for larger ones.
  const double reading = vectors * steps * (double)width * sizeof(float) / WEIGHT_BYTES_PER_CYCLE;
  return fmax(multiplying, reading) + fmin(multiplying, reading) / 4;
}

static bool is_compact(const tv_convolver *convolver, const tv_winograd_tiling *tiling) {
  const tv_conv_channels *channels = &convolver->conv.channels;
  const int64_t bytes =
      tiling->points * tiling->outer_taps * channels->inputs * channels->outputs * (int64_t)sizeof(float);
  return tiling->form->points[0] == 4 && tiling->tile_count <= MAX_COMPACT_TILES &&
         bytes > (int64_t)tv_cpu_get()->l2_bytes;
}

static double tiling_cycles(const tv_convolver *convolver, const tv_winograd_tiling *tiling) {
  const tv_conv_channels *channels = &convolver->conv.channels;
  const int64_t vectors = tiling->outer_taps * tv_divide_up(channels->inputs, convolver->micro->width) +
                          tv_divide_up(channels->outputs, convolver->micro->width);
  const double per_tile =
      (double)(tiling->points * vectors) * TRANSFORM_CYCLES + (double)(tiling->outer_taps + 1) * TILE_CYCLES;
  const double converting = tv_is_narrow(convolver->conv.dtype)
                                ? (double)(tv_conv_pixels(&convolver->conv) * vectors) * CONVERT_CYCLES
                                : 0;
  // Deriving a point takes about as long as multiplying a few more tiles by it.
  const bool compact = is_compact(convolver, tiling);
  const int64_t rows = compact ? (tiling->tile_count + DERIVING_TILES) * tiling->points / TV_COMPACT_STORED
                               : tiling->tile_count;
  return converting + (double)tiling->tile_count * per_tile +
         product_cycles(convolver, tv_winograd_point_kernel(&convolver->filter), rows,
                        compact ? TV_COMPACT_STORED : tiling->points, tiling->outer_taps * channels->inputs);
}

static bool choose_tiling(const tv_convolver *convolver, tv_winograd_tiling *out_tiling) {
  const tv_conv *conv = &convolver->conv;
  const tv_micro_winograd *winograd = convolver->micro->winograd;
  unsigned clipped_axes = 0;
  double best = product_cycles(convolver, convolver->gemm_kernel, tv_conv_pixels(conv), 1,
                               tv_conv_taps(&convolver->filter) * conv->channels.inputs) *
                tv_conv_choose_clipping(conv, &clipped_axes) / REQUIRED_GAIN;
  out_tiling->form = NULL;
  for (int index = 0; index < winograd->form_count; index++) {
    tv_winograd_tiling tiling;
    if (tv_winograd_lay_tiles(conv, &winograd->forms[index], &tiling) &&
        tiling_cycles(convolver, &tiling) < best) {
      *out_tiling = tiling;
      best = tiling_cycles(convolver, &tiling);
    }
  }
  return out_tiling->form != NULL;
}

double tv_winograd_cycles(const tv_convolver *convolver) {
  tv_winograd_tiling tiling;
  tv_winograd_lay_tiles(&convolver->conv, &convolver->micro->winograd->forms[convolver->filter.variant],
                        &tiling);
  return tiling_cycles(convolver, &tiling);
}

bool tv_conv_winograd_init(tv_convolver *convolver) {
  const tv_micro *micro = convolver->micro;
  const tv_conv *conv = &convolver->conv;
  const tv_conv_channels *channels = &conv->channels;
  tv_winograd_tiling tiling;
  if (channels->phases > 1 || conv->x_channel_stride != 1 ||
      tv_min(channels->inputs, channels->outputs) < micro->width || tv_conv_taps(&convolver->filter) == 1 ||
      !tv_conv_taps_are_dense(&convolver->filter) || !choose_tiling(convolver, &tiling)) {
    return false;
  }
  // The input is float32, whatever the direct method would have read.
  tv_convolver_use_kernel(convolver, tv_gemm_find(TV_FLOAT32, convolver->gemm_kernel->b, TV_GEMM_PANELS));
  convolver->filter.method = TV_CONV_WINOGRAD;
  convolver->filter.variant = tiling.form - micro->winograd->forms;
  convolver->filter.split_k = 1;
  convolver->filter.halves =
      conv->saves_memory || (conv->dtype == TV_FLOAT16 && convolver->gemm_kernel->b == TV_FLOAT16);
  convolver->filter.compact = is_compact(convolver, &tiling);
  convolver->name = tiling.form->name;
  const tv_gemm_kernel *kernel = convolver->point_kernel = tv_winograd_point_kernel(&convolver->filter);
  const int64_t depth = tiling.outer_taps * channels->inputs;
  convolver->packed_bytes = channels->groups *
                            (convolver->filter.compact ? TV_COMPACT_STORED : tiling.points) *
                            tv_gemm_packed_bytes(kernel, depth, channels->outputs);
  const int64_t inputs = tv_gemm_padded_width(kernel, depth);
  const int64_t outputs = tv_gemm_padded_width(kernel, channels->outputs);
  const int64_t tile_bytes = tiling.points * (inputs + outputs) * (int64_t)sizeof(float);
  const int64_t fitting =
      (int64_t)tv_cpu_get()->l2_bytes / 2 / tile_bytes / kernel->tile_rows * kernel->tile_rows;
  // A few tiles over go into the blocks that there are, and not into one more.
  convolver->block =
      tv_min(tv_clamp(fitting, MIN_BLOCK_TILES, MAX_BLOCK_TILES) + kernel->tile_rows, tiling.tile_count);
  const int64_t floats = tiling.points * (tv_spread_stride(convolver->block * inputs) +
                                          tv_spread_stride(convolver->block * outputs)) +
                         2 * tv_max(inputs, outputs) + (convolver->filter.compact ? TV_COMPACT_SCRATCH : 0);
  convolver->scratch_bytes =
      floats * (int64_t)sizeof(float) +
      (convolver->block + tv_winograd_table_count(&tiling, convolver->block)) * (int64_t)sizeof(int64_t);
  return true;
}

tv_convolver tv_winograd_direct_packing(const tv_convolver *convolver) {
  tv_convolver direct = *convolver;
  tv_conv_filter *filter = &direct.filter;
  const tv_conv_channels *channels = &filter->channels;
  filter->method = TV_CONV_DIRECT;
  filter->compact = filter->halves = filter->variant = 0;
  direct.packed_bytes =
      channels->groups *
      tv_conv_direct_packed_bytes(filter, tv_conv_taps(filter) * channels->inputs, channels->outputs);
  return direct;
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
// step of depth. Returns the end of what it has packed.
static void *pack_group(const tv_micro *micro, const tv_conv_filter *filter, const float *weights,
                        void *packed) {
  const tv_gemm_kernel *kernel = tv_winograd_point_kernel(filter);
  const tv_winograd_form *form = &micro->winograd->forms[filter->variant];
  const tv_conv_channels *channels = &filter->channels;
  const int points = filter->compact ? TV_COMPACT_STORED : form->points[0] * form->points[1];
  const int line = form->points[1] - form->outputs[1] + 1;
  const int taps = line * (form->points[0] - form->outputs[0] + 1);
  const int64_t depth = tv_conv_taps(filter) / taps * channels->inputs;
  float factors[TV_WINOGRAD_MAX_TILE * MAX_TAPS];
  for (int i = 0; i < points * taps; i++) {
    const int point = filter->compact ? tv_compact_point(i / taps) : i / taps;
    const int tap = i % taps;
    factors[i] = (float)(tap_factor(form, 0, point / form->points[1], tap / line) *
                         tap_factor(form, 1, point % form->points[1], tap % line));
  }
  float window[MAX_TAPS * TV_GEMM_MAX_COLUMNS];
  tv_gemm gemm = {.kernel = tv_gemm_find(TV_FLOAT32, TV_FLOAT32, TV_GEMM_PANELS),
                  .rows = points,
                  .depth = taps,
                  .a = {TV_FLOAT32, factors, {taps, NULL}},
                  .b.data = window,
                  .c = {kernel->b, packed, {depth * tv_gemm_padded_width(kernel, channels->outputs), NULL}}};
  for (int64_t panel = 0; panel < tv_gemm_panel_count(kernel, channels->outputs); panel++) {
    const tv_span columns = tv_gemm_panel_columns(kernel, channels->outputs, panel);
    const float *source = weights + channels->w_offset + columns.first * channels->w_output_stride;
    gemm.columns = tv_gemm_padded_width(kernel, columns.end - columns.first);
    for (int64_t step = 0; step < depth; step++) {
      gemm.kernel->pack_b(&(tv_gemm_piece){
          source + step / channels->inputs * taps + step % channels->inputs * channels->w_input_stride, 1,
          channels->w_output_stride, taps, columns.end - columns.first, window, gemm.columns});
      if (filter->compact) {
        const int64_t chunk = step - step % TV_COMPACT_CHUNK;
        const int64_t start = TV_COMPACT_STORED * (columns.first * depth + chunk * gemm.columns);
        gemm.c.data = tv_conv_advance(packed, start + (step - chunk) * gemm.columns, gemm.c.dtype);
        gemm.c.map.stride = tv_min(depth - chunk, TV_COMPACT_CHUNK) * gemm.columns;
      }
      tv_gemm_run_part(&gemm, (tv_span){0, gemm.rows}, (tv_span){0, gemm.columns});
      gemm.c = tv_rows_from(gemm.c, 0, gemm.columns);
    }
  }
  return (char *)packed + points * tv_gemm_packed_bytes(kernel, depth, channels->outputs);
}

void tv_conv_winograd_pack(const tv_micro *micro, const tv_conv_filter *filter, const float *weights,
                           void *packed) {
  for (int64_t group = 0; group < filter->channels.groups; group++) {
    packed = pack_group(micro, filter, weights + group * filter->channels.w_group_stride, packed);
  }
}
