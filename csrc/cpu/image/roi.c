// RoiAlign and MaxRoiPool, channels-last: a task is one cell of one region, over all channels.
#include <math.h>

#include "base/checked.h"
#include "cpu/common/family.h"
#include "cpu/common/real.h"
#include "cpu/image/sampler.h"

enum { REGIONS_INPUT = 1, SAMPLES_INPUT = 2 };
enum { HEIGHT = 2, WIDTH = 3 };
// In simple operations.
enum { CELL_COST = 256, SAMPLE_COST = 16, CHANNEL_COST = 4 };

// More samples than this along one axis of one cell can only be a mistake, and would take hours.
#define MAX_SAMPLES 65536
// The corners of MaxRoiPool's regions are kept within this, so that they can be counted in integers.
#define FAR_AWAY 0x1p40

typedef struct roi_plan {
  bool aligns;
  bool takes_max;
  bool half_pixel;
  double scale;
  int64_t samples;    // Along each axis of a cell; 0 for one a pixel.
  int64_t most_taps;  // Of a mean.
} roi_plan;

// The pixels along one axis of a cell, and their weights: `count` of them, from `first` on.
typedef struct strip {
  int64_t first;
  int64_t count;
  double *weights;
  double *least_weights;  // For the maximum, which a negative pixel reaches with its smallest weight.
  bool has_outside;
} strip;

static tv_status resize_roi(tv_resize *resize) {
  const tv_node *node = resize->node;
  const tv_tensor *x = resize->inputs[0];
  const bool aligns = tv_op_is(node->op, NULL, "RoiAlign");
  roi_plan *plan = resize->plan;
  *plan = (roi_plan){aligns,
                     !tv_node_text_is(node, "mode", "avg"),
                     tv_node_text_is(node, "coordinate_transformation_mode", "half_pixel"),
                     tv_node_float(node, "spatial_scale"),
                     tv_max(tv_node_int(node, "sampling_ratio"), 0),
                     0};
  const int64_t reach = plan->samples > 0 ? 2 * tv_min(plan->samples, MAX_SAMPLES) : TV_MAX_ELEMENTS;
  plan->most_taps = plan->takes_max ? 0 : tv_min(x->dims[HEIGHT], reach) * tv_min(x->dims[WIDTH], reach) + 1;
  tv_tensor_set_order(resize->inputs[0], tv_order_channels_last(4));
  tv_tensor_set_order(resize->outputs[0], tv_order_channels_last(4));
  resize->worker_scratch_bytes =
      2 * (size_t)(x->dims[HEIGHT] + x->dims[WIDTH] + plan->most_taps) * sizeof(double);
  return TV_OK;
}

// Arithmetic on corners rounds as the node's own type would, so that a whole number of pixels stays whole.
static double rounded(const tv_call *call, double value) {
  return call->inputs[0]->dtype != TV_FLOAT64 ? (float)value : value;
}

// A region lists x before y, and MaxRoiPool's start with the sample.
static double corner_of(const tv_call *call, int64_t region, int axis, int end) {
  const tv_tensor *regions = call->inputs[REGIONS_INPUT];
  const int64_t index = (region + 1) * regions->dims[1] - 4 + 2 * end + (axis == HEIGHT);
  return rounded(call,
                 tv_real_load(regions->data, regions->dtype, index) * ((const roi_plan *)call->plan)->scale);
}

static double sample_of(const tv_call *call, int64_t region) {
  const tv_tensor *regions = call->inputs[REGIONS_INPUT];
  return ((const roi_plan *)call->plan)->aligns
             ? (double)((const int64_t *)call->inputs[SAMPLES_INPUT]->data)[region]
             : tv_real_load(regions->data, regions->dtype, region * regions->dims[1]);
}

static double cell_size(const tv_call *call, int64_t region, int axis) {
  const double size = rounded(call, corner_of(call, region, axis, 1) - corner_of(call, region, axis, 0));
  const bool widens = size < 1 && !((const roi_plan *)call->plan)->half_pixel;
  return rounded(call, (widens ? 1 : size) / (double)call->outputs[0]->dims[axis]);
}

static double samples_in(const tv_call *call, double cell) {
  const int64_t stated = ((const roi_plan *)call->plan)->samples;
  return stated > 0 ? (double)stated : ceil(cell);
}

static void add_weight(strip *pixels, bool takes_max, int64_t place, double weight) {
  for (; pixels->first + pixels->count <= place; pixels->count++) {
    pixels->weights[pixels->count] = 0;
    pixels->least_weights[pixels->count] = INFINITY;
  }
  const int64_t entry = place - pixels->first;
  pixels->weights[entry] = takes_max ? fmax(pixels->weights[entry], weight) : pixels->weights[entry] + weight;
  pixels->least_weights[entry] = fmin(pixels->least_weights[entry], weight);
}

// Bilinear weights are a product of the axes' own, so each axis sums its samples alone.
static void align_strip(const tv_call *call, int64_t region, int axis, int64_t cell, strip *pixels,
                        tv_pace *pace) {
  const roi_plan *plan = call->plan;
  const int64_t size = call->inputs[0]->dims[axis];
  const double width = cell_size(call, region, axis);
  const int64_t samples = (int64_t)fmax(samples_in(call, width), 0);
  const double start = corner_of(call, region, axis, 0) - (plan->half_pixel ? 0.5 : 0) + (double)cell * width;
  const double share = plan->takes_max ? 1 : 1 / (double)tv_max(samples, 1);
  for (int64_t sample = 0; sample < samples && !tv_pace_stops(pace, SAMPLE_COST); sample++) {
    // From the lowest place upwards, also in a region whose corners are swapped.
    const double position =
        start + ((double)(width < 0 ? samples - 1 - sample : sample) + 0.5) * width / (double)samples;
    if (!(position >= -1 && position <= (double)size) || size == 0) {
      pixels->has_outside = true;
      continue;
    }
    const double inside = fmin(fmax(position, 0), (double)(size - 1));
    const int64_t low = (int64_t)inside;
    pixels->first = pixels->count == 0 ? low : pixels->first;
    add_weight(pixels, plan->takes_max, low, (1 - (inside - (double)low)) * share);
    add_weight(pixels, plan->takes_max, tv_min(low + 1, size - 1), (inside - (double)low) * share);
  }
}

static void pool_strip(const tv_call *call, int64_t region, int axis, int64_t cell, strip *pixels,
                       tv_pace *pace) {
  const int64_t size = call->inputs[0]->dims[axis];
  const double start = round(fmax(fmin(corner_of(call, region, axis, 0), FAR_AWAY), -FAR_AWAY));
  const double last = round(fmax(fmin(corner_of(call, region, axis, 1), FAR_AWAY), -FAR_AWAY));
  const double width = rounded(call, fmax(last - start + 1, 1) / (double)call->outputs[0]->dims[axis]);
  pixels->first = tv_clamp((int64_t)(start + floor(rounded(call, (double)cell * width))), 0, size);
  const int64_t end = tv_clamp((int64_t)(start + ceil(rounded(call, (double)(cell + 1) * width))), 0, size);
  for (int64_t place = pixels->first; place < end && !tv_pace_stops(pace, SAMPLE_COST); place++) {
    add_weight(pixels, true, place, 1);
  }
}

static void take_max(const tv_tensor *x, int64_t origin, const strip *rows, const strip *columns, void *y,
                     tv_pace *pace) {
  const bool starts_at_zero = rows->has_outside || columns->has_outside || rows->count * columns->count == 0;
  for (int64_t channel = 0; channel < x->dims[1]; channel++) {
    tv_real_store(y, x->dtype, channel, starts_at_zero ? 0 : -INFINITY);
  }
  for (int64_t row = 0; row < rows->count && !tv_pace_stops(pace, CHANNEL_COST * columns->count * x->dims[1]);
       row++) {
    for (int64_t column = 0; column < columns->count; column++) {
      const double most = rows->weights[row] * columns->weights[column];
      const double least = rows->least_weights[row] * columns->least_weights[column];
      const int64_t pixel = origin + row * x->strides[HEIGHT] + column * x->strides[WIDTH];
      for (int64_t channel = 0; least <= most && channel < x->dims[1]; channel++) {
        const double value = tv_real_load(x->data, x->dtype, pixel + channel);
        const double weighted = value * (value < 0 ? least : most);
        const double best = tv_real_load(y, x->dtype, channel);
        tv_real_store(y, x->dtype, channel, weighted > best || isnan(weighted) ? weighted : best);
      }
    }
  }
}

static void take_mean(const tv_tensor *x, int64_t origin, const strip *rows, const strip *columns,
                      int64_t most_taps, double *scratch, void *y, tv_pace *pace) {
  if (tv_pace_stops(pace, rows->count * columns->count * (CHANNEL_COST + x->dims[1]))) {
    return;
  }
  tv_sampler sampler = {0, (int64_t *)(scratch + most_taps), scratch};
  for (int64_t row = 0; row < rows->count; row++) {
    for (int64_t column = 0; column < columns->count; column++) {
      sampler.offsets[sampler.count] = origin + row * x->strides[HEIGHT] + column * x->strides[WIDTH];
      sampler.weights[sampler.count] = rows->weights[row] * columns->weights[column];
      sampler.count += sampler.weights[sampler.count] != 0;
    }
  }
  tv_sampler_read(&sampler, (tv_blend_types){x->dtype, tv_real_dtype(x->dtype), x->dtype, false}, x->data,
                  x->dims[1], y);
}

static void pool_cells(void *context, int64_t begin, int64_t end, int worker) {
  const tv_call *call = context;
  const roi_plan *plan = call->plan;
  const tv_tensor *x = call->inputs[0];
  const tv_tensor *y = call->outputs[0];
  double *scratch = tv_call_worker_scratch(call, worker);
  tv_pace pace = {.team = call->team};
  for (int64_t cell = begin; cell < end && !tv_pace_stops(&pace, CELL_COST); cell++) {
    const int64_t region = cell / y->dims[WIDTH] / y->dims[HEIGHT];
    strip rows = {.weights = scratch, .least_weights = scratch + x->dims[HEIGHT]};
    strip columns = {.weights = scratch + 2 * x->dims[HEIGHT],
                     .least_weights = scratch + 2 * x->dims[HEIGHT] + x->dims[WIDTH]};
    (plan->aligns ? align_strip : pool_strip)(call, region, HEIGHT, cell / y->dims[WIDTH] % y->dims[HEIGHT],
                                              &rows, &pace);
    (plan->aligns ? align_strip : pool_strip)(call, region, WIDTH, cell % y->dims[WIDTH], &columns, &pace);
    const int64_t origin = (int64_t)sample_of(call, region) * x->strides[0] +
                           rows.first * x->strides[HEIGHT] + columns.first * x->strides[WIDTH];
    void *target = tv_real_address(y->data, y->dtype, cell * y->dims[1]);
    if (plan->takes_max) {
      take_max(x, origin, &rows, &columns, target, &pace);
    } else {
      take_mean(x, origin, &rows, &columns, plan->most_taps, columns.least_weights + x->dims[WIDTH], target,
                &pace);
    }
  }
}

static tv_status check_region(const tv_call *call, int64_t region) {
  const double sample = sample_of(call, region);
  if (!(sample >= 0 && sample < (double)call->inputs[0]->dims[0])) {
    return tv_fail(TV_RUN_ERROR, "region %lld is in sample %g, but the batch has %lld", (long long)region,
                   sample, (long long)call->inputs[0]->dims[0]);
  }
  for (int axis = HEIGHT; axis <= WIDTH && ((const roi_plan *)call->plan)->aligns; axis++) {
    const double samples = samples_in(call, cell_size(call, region, axis));
    if (!(samples <= MAX_SAMPLES)) {
      return tv_fail(TV_RUN_ERROR, "region %lld needs %g samples across a cell, but at most %d are supported",
                     (long long)region, samples, MAX_SAMPLES);
    }
  }
  return TV_OK;
}

static tv_status run_roi(const tv_call *call) {
  const tv_tensor *y = call->outputs[0];
  tv_pace pace = {.team = call->team};
  for (int64_t region = 0; region < y->dims[0] && !tv_pace_stops(&pace, CELL_COST); region++) {
    TV_TRY(check_region(call, region));
  }
  tv_parallel_range(call->team, tv_tensor_count(y) / y->dims[1], CELL_COST + CHANNEL_COST * y->dims[1],
                    pool_cells, (void *)call);
  return TV_OK;
}

#define ROI(name) \
  {.op = (name), .strided_inputs = 1, .plan_size = sizeof(roi_plan), .resize = resize_roi, .run = run_roi}

static const tv_kernel kernels[] = {ROI("RoiAlign"), ROI("MaxRoiPool")};

TV_DEFINE_KERNELS(roi, kernels);
