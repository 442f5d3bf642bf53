// GridSample and AffineGrid.
#include <math.h>

#include "base/checked.h"
#include "cpu/common/movement.h"
#include "cpu/common/real.h"
#include "cpu/image/sampler.h"
#include "cpu/simd/compiler.h"

// Coordinates are read this many points at a time.
enum { POINTS = 32, POINT_COST = 32, FEW_CHANNELS = 16 };

// Further out than any image reaches, and still a whole number that can be counted from.
#define FAR_AWAY 0x1p50
#define CUBIC_A (-0.75)

typedef struct grid_plan {
  int taps;  // On each axis: 1, 2 or 4.
  enum { ZEROS, BORDER, REFLECTION } padding;
  bool aligns_corners;
  int64_t capacity;
} grid_plan;

static bool is_nearest(const tv_node *node) {
  return tv_node_text_is(node, "mode", "nearest");
}

static tv_status resize_grid_sample(tv_resize *resize) {
  grid_plan *plan = resize->plan;
  const tv_node *node = resize->node;
  const int rank = resize->inputs[0]->rank;
  plan->taps = is_nearest(node) ? 1 : strstr(tv_node_text(node, "mode"), "cubic") != NULL ? 4 : 2;
  plan->padding = tv_node_text_is(node, "padding_mode", "zeros")    ? ZEROS
                  : tv_node_text_is(node, "padding_mode", "border") ? BORDER
                                                                    : REFLECTION;
  plan->aligns_corners = tv_node_int(node, "align_corners") != 0;
  plan->capacity = (int64_t)pow(plan->taps, rank - 2);
  tv_tensor_set_order(resize->inputs[0], tv_order_channels_last(rank));
  tv_tensor_set_order(resize->outputs[0], tv_order_channels_last(rank));
  resize->worker_scratch_bytes = (size_t)plan->capacity * (sizeof(int64_t) + sizeof(double));
  return TV_OK;
}

// The pixel that stands in for `place`, or -1.
static int64_t pad(const grid_plan *plan, int64_t place, int64_t size) {
  if (place >= 0 && place < size) {
    return place;
  }
  if (plan->padding == ZEROS || size == 0) {
    return -1;
  }
  if (plan->padding == BORDER || size == 1) {
    return tv_clamp(place, 0, size - 1);
  }
  const int64_t period = 2 * (size - plan->aligns_corners);
  const int64_t phase = (place % period + period) % period;
  return phase < size ? phase : period - phase - !plan->aligns_corners;
}

static double cubic_weight(double distance) {
  return distance <= 1 ? ((CUBIC_A + 2) * distance - (CUBIC_A + 3)) * distance * distance + 1
                       : CUBIC_A * (((distance - 5) * distance + 8) * distance - 4);
}

static double position_of(const grid_plan *plan, double coordinate, int64_t size) {
  const double length = (double)size;
  return plan->aligns_corners ? (coordinate + 1) / 2 * (length - 1) : ((coordinate + 1) * length - 1) / 2;
}

static tv_sampler_axis taps_at(const grid_plan *plan, double coordinate, bool narrow, int64_t size,
                               int64_t stride) {
  double position = position_of(plan, coordinate, size);
  position = position > FAR_AWAY ? FAR_AWAY : position > -FAR_AWAY ? position : -FAR_AWAY;
  if (plan->taps == 1) {
    position = rint(narrow ? (float)position : position);  // A tie in float32 stays one.
  }
  const int64_t below = (int64_t)position - ((double)(int64_t)position > position);
  const int64_t first = below - (plan->taps == 4);
  tv_sampler_axis axis = {0};
  for (int64_t place = first; place < first + plan->taps; place++) {
    const int64_t pixel = pad(plan, place, size);
    const double distance = fabs((double)place - position);
    axis.offsets[axis.count] = pixel * stride;
    axis.weights[axis.count] = plan->taps == 4 ? cubic_weight(distance) : 1 - distance;
    axis.count += pixel >= 0;
  }
  return axis;
}

// The common case by itself: a few channels of float32, between four pixels that are inside or else zeros.
// False if the point needs other padding.
static bool sample_few_channels(const grid_plan *plan, const tv_tensor *x, int64_t origin,
                                const double *point, float *y) {
  static const float zeros[FEW_CHANNELS];
  const int64_t channels = x->dims[1];
  const int64_t height = x->dims[2];
  const int64_t width = x->dims[3];
  const double column = position_of(plan, point[0], width);
  const double row = position_of(plan, point[1], height);
  const double margin = plan->padding == ZEROS ? 2 : 0;
  if (!(column >= -margin && row >= -margin && column < (double)(width - 1) + margin &&
        row < (double)(height - 1) + margin)) {
    for (int64_t i = 0; i < channels; i++) {
      y[i] = 0;
    }
    return plan->padding == ZEROS;
  }
  const int64_t left = (int64_t)column - ((double)(int64_t)column > column);
  const int64_t top = (int64_t)row - ((double)(int64_t)row > row);
  const float *corners[2][2];
  TV_UNROLL
  for (int64_t down = 0; down < 2; down++) {
    TV_UNROLL
    for (int64_t right = 0; right < 2; right++) {
      const int64_t line = top + down;
      const int64_t pixel = left + right;
      const bool inside = ((uint64_t)line < (uint64_t)height) & ((uint64_t)pixel < (uint64_t)width);
      corners[down][right] =
          inside ? (const float *)x->data + origin + line * x->strides[2] + pixel * channels : zeros;
    }
  }
  const float right = (float)(column - (double)left);
  const float down = (float)(row - (double)top);
  for (int64_t i = 0; i < channels; i++) {
    y[i] = (corners[0][0][i] * (1 - right) + corners[0][1][i] * right) * (1 - down) +
           (corners[1][0][i] * (1 - right) + corners[1][1][i] * right) * down;
  }
  return true;
}

static void sample_points(void *context, int64_t begin, int64_t end, int worker) {
  const tv_call *call = context;
  const grid_plan *plan = call->plan;
  const tv_tensor *x = call->inputs[0];
  const tv_tensor *grid = call->inputs[1];
  const int axes = x->rank - 2;
  const int64_t points = tv_dims_product(grid->dims, 1, grid->rank - 1);
  const size_t size = tv_dtype_size(x->dtype);
  const size_t pixel_bytes = (size_t)x->dims[1] * size;
  tv_sampler sampler = {.offsets = tv_call_worker_scratch(call, worker)};
  sampler.weights = (double *)(sampler.offsets + plan->capacity);
  const bool is_narrow = tv_dtypes_have(TV_FLOATS_TO_32, x->dtype) && grid->dtype != TV_FLOAT64;
  const tv_blend_types types = {x->dtype, is_narrow ? TV_FLOAT32 : TV_FLOAT64, x->dtype, false};
  const bool is_common =
      plan->taps == 2 && axes == 2 && x->dtype == TV_FLOAT32 && is_narrow && x->dims[1] <= FEW_CHANNELS;
  double coordinates[POINTS * TV_MAX_RANK];
  tv_pace pace = {.team = call->team};
  for (int64_t point = begin; point < end && !tv_pace_stops(&pace, plan->capacity * x->dims[1]); point++) {
    const int64_t slot = (point - begin) % POINTS;
    if (slot == 0) {
      tv_dtype_convert(tv_min(POINTS, end - point) * axes, grid->dtype,
                       (const char *)grid->data + (size_t)(point * axes) * tv_dtype_size(grid->dtype), 1,
                       TV_FLOAT64, coordinates, 1);
    }
    char *y = (char *)call->outputs[0]->data + (size_t)point * pixel_bytes;
    const int64_t origin = point / points * x->strides[0];
    if (is_common && sample_few_channels(plan, x, origin, coordinates + slot * axes, (float *)y)) {
      continue;
    }
    tv_sampler_start(&sampler, origin, 1);
    for (int axis = 2; axis < x->rank; axis++) {
      // The grid lists the last axis first.
      const tv_sampler_axis taps = taps_at(plan, coordinates[slot * axes + x->rank - 1 - axis],
                                           grid->dtype != TV_FLOAT64, x->dims[axis], x->strides[axis]);
      tv_sampler_extend(&sampler, &taps);
    }
    if (plan->taps == 1 && sampler.count == 1) {
      tv_move_block(y, (const char *)x->data + (size_t)sampler.offsets[0] * size, pixel_bytes);
    } else {
      tv_sampler_read(&sampler, types, x->data, x->dims[1], y);
    }
  }
}

static tv_status run_grid_sample(const tv_call *call) {
  const int64_t channels = call->inputs[0]->dims[1];
  tv_parallel_range(call->team, tv_tensor_count(call->outputs[0]) / channels, channels + POINT_COST,
                    sample_points, (void *)call);
  return TV_OK;
}

static void map_points(void *context, int64_t begin, int64_t end, int worker) {
  (void)worker;
  const tv_call *call = context;
  const tv_tensor *theta = call->inputs[0];
  const tv_tensor *grid = call->outputs[0];
  const int axes = grid->rank - 2;
  const bool aligns_corners = tv_node_int(call->node, "align_corners") != 0;
  for (int64_t point = begin; point < end; point++) {
    double place[TV_MAX_RANK] = {0};
    int64_t rest = point;
    for (int index = 0; index < axes; index++) {
      const int64_t size = grid->dims[axes - index];
      const double position = (double)(rest % size);
      place[index] =
          (aligns_corners ? 2 * position / (double)tv_max(size - 1, 1) : (2 * position + 1) / (double)size) -
          1;
      rest /= size;
    }
    place[axes] = 1;
    for (int row = 0; row < axes; row++) {
      double sum = 0;
      for (int column = 0; column <= axes; column++) {
        sum += tv_real_load(theta->data, theta->dtype, (rest * axes + row) * (axes + 1) + column) *
               place[column];
      }
      tv_real_store(grid->data, grid->dtype, point * axes + row, sum);
    }
  }
}

static tv_status run_affine_grid(const tv_call *call) {
  const tv_tensor *grid = call->outputs[0];
  tv_parallel_range(call->team, tv_dims_product(grid->dims, 0, grid->rank - 1), POINT_COST, map_points,
                    (void *)call);
  return TV_OK;
}

#define GRID_SAMPLE                                                                                      \
  .op = "GridSample", .strided_inputs = 1, .plan_size = sizeof(grid_plan), .resize = resize_grid_sample, \
  .run = run_grid_sample

static const tv_kernel kernels[] = {
    {GRID_SAMPLE, .supports = is_nearest},
    {GRID_SAMPLE, .dtypes = TV_NUMBERS},
    {.op = "AffineGrid", .run = run_affine_grid},
};

TV_DEFINE_KERNELS(grid_sample, kernels);
