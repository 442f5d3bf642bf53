#include "cpu/image/resize_taps.h"

#include <math.h>
#include <string.h>

#include "base/checked.h"
#include "base/memory.h"

typedef enum coordinates {
  HALF_PIXEL,
  SYMMETRIC,
  PYTORCH,
  CORNERS,
  ASYMMETRIC,
  CROP,
  HALF_PIXEL_FOR_NEAREST
} coordinates;
typedef enum rounding { PREFER_FLOOR, PREFER_CEIL, FLOOR, CEIL } rounding;

static const char *const coordinate_names[] = {
    "half_pixel", "half_pixel_symmetric", "pytorch_half_pixel",  "align_corners",
    "asymmetric", "tf_crop_and_resize",   "tf_half_pixel_for_nn"};
static const char *const rounding_names[] = {"round_prefer_floor", "round_prefer_ceil", "floor", "ceil"};

static int choice_of(const tv_node *node, const char *attribute, const char *const *names, int count,
                     int fallback) {
  const char *text = tv_node_text(node, attribute);
  for (int index = 0; index < count; index++) {
    if (strcmp(text, names[index]) == 0) {
      return index;
    }
  }
  return fallback;
}

bool tv_resize_axis_is_identity(const tv_resize_axis *axis) {
  return axis->input == axis->output && axis->scaled == axis->unscaled && axis->start == 0 && axis->end == 1;
}

typedef struct mapping {
  const tv_resize_axis *axis;
  coordinates mode;
  // A float32 scale is only near the one that was meant. Rounding quotients likewise makes 3 / 0.6 the 5 that
  // it should be, which matters where the position is rounded down.
  bool rounds;
} mapping;

static double unscale(const mapping *map, double position) {
  const double quotient = position * map->axis->unscaled / map->axis->scaled;
  return map->rounds && quotient < 0x1p22 ? (float)quotient : quotient;
}

static double source_of(const mapping *map, double output) {
  const tv_resize_axis *axis = map->axis;
  const double last_input = (double)(axis->input - 1);
  const double last_output = (double)(axis->output - 1);
  const double whole_output = (double)axis->input * axis->scaled / axis->unscaled;
  switch (map->mode) {
    case SYMMETRIC:
      return (double)axis->input / 2 * (1 - (double)axis->output / whole_output) +
             unscale(map, output + 0.5) - 0.5;
    case PYTORCH:
      return axis->output > 1 ? unscale(map, output + 0.5) - 0.5 : 0;
    case CORNERS:
      return axis->output > 1 ? output * last_input / last_output : 0;
    case ASYMMETRIC:
      return unscale(map, output);
    case CROP:
      return axis->output > 1
                 ? axis->start * last_input + output * (axis->end - axis->start) * last_input / last_output
                 : (axis->start + axis->end) / 2 * last_input;
    case HALF_PIXEL_FOR_NEAREST:
      return unscale(map, output + 0.5);
    default:
      return unscale(map, output + 0.5) - 0.5;
  }
}

static double nearest_to(double position, rounding mode) {
  switch (mode) {
    case PREFER_FLOOR:
      return ceil(position - 0.5);
    case PREFER_CEIL:
      return floor(position + 0.5);
    default:
      return mode == FLOOR ? floor(position) : ceil(position);
  }
}

typedef struct filter {
  bool cubic;
  double a;
  double squeeze;  // Below 1 where antialiasing widens the filter.
  bool excludes_outside;
} filter;

static double weight_at(const filter *shape, double distance) {
  const double x = fabs(distance * shape->squeeze);
  if (!shape->cubic) {
    return x < 1 ? 1 - x : 0;
  }
  if (x < 1) {
    return ((shape->a + 2) * x - (shape->a + 3)) * x * x + 1;
  }
  return x > 1 && x < 2 ? shape->a * (((x - 5) * x + 8) * x - 4) : 0;
}

// Taps beyond the ends read the end. One without weight reads the nearest input, so that an infinity further
// off does not become a NaN here.
static void place_filter(const filter *shape, double position, int64_t size, int64_t count, int64_t *places,
                         double *weights) {
  const int64_t first = (int64_t)floor(position) - count / 2 + 1;
  double sum = 0;
  for (int64_t tap = 0; tap < count; tap++) {
    const int64_t place = first + tap;
    const bool excluded = shape->excludes_outside && (place < 0 || place >= size);
    weights[tap] = excluded ? 0 : weight_at(shape, (double)place - position);
    places[tap] = tv_clamp(weights[tap] == 0 ? (int64_t)floor(position + 0.5) : place, 0, size - 1);
    sum += weights[tap];
  }
  for (int64_t tap = 0; tap < count && sum != 0; tap++) {
    weights[tap] /= sum;
  }
}

static tv_status allocate(tv_region *region, bool weighted, bool crops, tv_resize_taps *taps) {
  int64_t total = 0;
  if (!tv_checked_multiply(taps->outputs, taps->count, &total) || total > TV_MAX_ELEMENTS) {
    return tv_out_of_memory();
  }
  TV_TRY(tv_memory_check((size_t)total * (sizeof(int64_t) + sizeof(double))));
  taps->offsets = TV_REGION_NEW(region, int64_t, total);
  taps->weights = weighted ? TV_REGION_NEW(region, double, total) : NULL;
  taps->outside = crops ? TV_REGION_NEW(region, bool, taps->outputs) : NULL;
  const bool complete =
      taps->offsets != NULL && (taps->weights != NULL) == weighted && (taps->outside != NULL) == crops;
  return complete ? TV_OK : tv_out_of_memory();
}

tv_status tv_resize_taps_make(const tv_node *node, const tv_resize_axis *axis, int64_t stride,
                              tv_region *region, tv_team *team, tv_resize_taps *out_taps) {
  const double scale = axis->scaled / axis->unscaled;
  const bool nearest = tv_node_text_is(node, "mode", "nearest");
  // The fallbacks are what the operators did before they had these attributes.
  const mapping map = {axis,
                       choice_of(node, "coordinate_transformation_mode", coordinate_names,
                                 TV_COUNT_OF(coordinate_names), ASYMMETRIC),
                       nearest && axis->from_scale};
  const rounding round_mode =
      choice_of(node, "nearest_mode", rounding_names, TV_COUNT_OF(rounding_names), scale < 1 ? CEIL : FLOOR);
  const filter shape = {tv_node_text_is(node, "mode", "cubic"), tv_node_float(node, "cubic_coeff_a"),
                        tv_node_int(node, "antialias") != 0 ? fmin(scale, 1) : 1,
                        tv_node_int(node, "exclude_outside") != 0};
  const int64_t count = nearest ? 1 : 2 * (int64_t)ceil((shape.cubic ? 2 : 1) / shape.squeeze);
  *out_taps = (tv_resize_taps){.outputs = axis->output, .count = count};
  TV_TRY(allocate(region, !nearest, map.mode == CROP, out_taps));
  enum { TAP_COST = 8 };
  tv_pace pace = {.team = team};
  for (int64_t output = 0; output < axis->output && !tv_pace_stops(&pace, TAP_COST * count); output++) {
    const double position = source_of(&map, (double)output);
    int64_t *places = out_taps->offsets + output * count;
    if (map.mode == CROP && !(position >= 0 && position <= (double)(axis->input - 1))) {
      out_taps->outside[output] = true;
    } else if (nearest) {
      *places = tv_clamp((int64_t)nearest_to(position, round_mode), 0, axis->input - 1);
    } else {
      place_filter(&shape, position, axis->input, count, places, out_taps->weights + output * count);
    }
    for (int64_t tap = 0; tap < count; tap++) {
      places[tap] *= stride;
    }
  }
  return tv_team_outcome(team);
}
