#include "ops/resize.h"

#include <inttypes.h>
#include <math.h>

#include "ops/registry.h"

enum { ROI_INPUT = 1, SIZES_INPUT = 3 };

// A scale that is a whole number of these is followed through symbolic sizes.
#define SCALE_UNITS 64
#define LARGEST_FOLLOWED_SCALE 1024

// What the node asks for, item by item of its list of axes.
typedef struct request {
  int count;
  int axes[TV_MAX_RANK];
  enum { UNDECIDED, BY_SCALES, BY_SIZES } kind;
  bool scales_known;
  float scales[TV_MAX_RANK];
  tv_int_list sizes;
} request;

static tv_status check_length(const char *name, int64_t length, int wanted) {
  if (length >= 0 && length != wanted) {
    return tv_fail(TV_SHAPE_ERROR, "%s has %" PRId64 " items, but needs %d", name, length, wanted);
  }
  return TV_OK;
}

static tv_status read_axes(const tv_infer *infer, request *asked) {
  const int rank = tv_infer_shape(infer, 0)->rank;
  tv_int_list axes;
  uint32_t mask = 0;
  TV_TRY(tv_infer_int_list(infer, -1, "axes", &axes));
  TV_TRY(tv_axes_normalize(axes.values, axes.count, rank, &mask));
  asked->count = axes.count > 0 ? axes.count : rank;
  for (int index = 0; index < asked->count; index++) {
    asked->axes[index] = axes.count > 0 ? (int)(axes.values[index] + rank) % rank : index;
  }
  return TV_OK;
}

static tv_status read_scales(const tv_infer *infer, const tv_fact *fact, int64_t length, request *asked) {
  const float *listed = tv_node_floats(infer->node, "scales").items;
  TV_TRY(check_length("scales", length, asked->count));
  asked->kind = BY_SCALES;
  asked->scales_known = fact == NULL || fact->data != NULL;
  for (int index = 0; asked->scales_known && index < asked->count; index++) {
    const float scale = fact != NULL ? (float)tv_tensor_get_float(fact->data, index) : listed[index];
    if (!(scale > 0) || isinf(scale)) {
      return tv_fail(TV_SHAPE_ERROR, "scales has the value %g, but each must be finite and above 0", scale);
    }
    asked->scales[index] = scale;
  }
  return TV_OK;
}

static tv_status read_request(const tv_infer *infer, request *asked) {
  *asked = (request){0};
  TV_TRY(read_axes(infer, asked));
  const tv_fact *scales = tv_infer_input(infer, infer->node->op->since >= 11 ? 2 : 1);
  const int64_t scale_count =
      scales != NULL ? tv_fact_count(scales) : tv_node_floats(infer->node, "scales").count;
  TV_TRY(tv_infer_int_list(infer, SIZES_INPUT, NULL, &asked->sizes));
  if (scale_count > 0 && asked->sizes.count > 0) {
    return tv_fail(TV_SHAPE_ERROR, "both scales and sizes are given, but one must be absent or empty");
  }
  if (scale_count == 0 && asked->sizes.count == 0 && asked->count > 0) {
    return tv_fail(TV_SHAPE_ERROR, "neither scales nor sizes is given");
  }
  if (scale_count > 0) {
    return read_scales(infer, scales, scale_count, asked);
  }
  asked->kind = asked->sizes.count > 0 ? BY_SIZES : UNDECIDED;
  return asked->kind == BY_SIZES ? check_length("sizes", asked->sizes.count, asked->count) : TV_OK;
}

static bool keeps_aspect_ratio(const tv_node *node) {
  return tv_node_text_is(node, "keep_aspect_ratio_policy", "not_larger") ||
         tv_node_text_is(node, "keep_aspect_ratio_policy", "not_smaller");
}

// The one scale of all axes, as a size over a size. False if some size is not known.
static bool common_scale(const tv_infer *infer, const request *asked, double *out_scaled,
                         double *out_unscaled) {
  const bool least = tv_node_text_is(infer->node, "keep_aspect_ratio_policy", "not_larger");
  bool found = false;
  *out_scaled = 1;
  *out_unscaled = 1;
  for (int index = 0; index < asked->count; index++) {
    const tv_dim size = tv_infer_shape(infer, 0)->dims[asked->axes[index]];
    if (!tv_dim_is_known(size) || !asked->sizes.known) {
      return false;
    }
    const double wanted = (double)asked->sizes.values[index];
    if (size.value > 0 && (!found || (wanted / (double)size.value < *out_scaled / *out_unscaled) == least)) {
      *out_scaled = wanted;
      *out_unscaled = (double)size.value;
      found = true;
    }
  }
  return true;
}

static tv_status whole_size(double size, tv_dim *out_size) {
  if (!(fabs(size) <= (double)TV_MAX_ELEMENTS)) {
    return tv_fail(TV_LIMIT_ERROR, "an axis of the output would have %g elements", size);
  }
  *out_size = tv_dim_of((int64_t)floor(size));
  return TV_OK;
}

static tv_status scale_size(tv_dims *dims, tv_dim size, float scale, tv_dim *out_size) {
  const bool simple = scale <= LARGEST_FOLLOWED_SCALE && scale * SCALE_UNITS == floorf(scale * SCALE_UNITS);
  if (tv_dim_is_known(size)) {
    // Rounding the product to float32 makes 10 times 0.7 the 7 that was meant.
    return whole_size(simple ? (double)size.value * scale : (double)((float)size.value * scale), out_size);
  }
  if (simple) {
    const tv_dim units = tv_dim_multiply(dims, size, tv_dim_of((int64_t)(scale * SCALE_UNITS)));
    *out_size = tv_dim_floor_divide(dims, units, tv_dim_of(SCALE_UNITS));
  }
  return TV_OK;
}

static tv_status output_size(const tv_infer *infer, const request *asked, int index, tv_dim *out_size) {
  const tv_dim size = tv_infer_shape(infer, 0)->dims[asked->axes[index]];
  double scaled = 1;
  double unscaled = 1;
  *out_size = tv_dim_unknown();
  if (asked->kind == BY_SCALES && asked->scales_known) {
    return scale_size(infer->dims, size, asked->scales[index], out_size);
  }
  if (asked->kind == BY_SIZES && !keeps_aspect_ratio(infer->node)) {
    *out_size = asked->sizes.items[index];
  } else if (asked->kind == BY_SIZES && common_scale(infer, asked, &scaled, &unscaled)) {
    return whole_size((double)size.value * scaled / unscaled + 0.5, out_size);
  }
  return TV_OK;
}

static bool crops(const tv_node *node) {
  return tv_node_text_is(node, "coordinate_transformation_mode", "tf_crop_and_resize");
}

static tv_status check_options(const tv_infer *infer, const request *asked) {
  const tv_dtype dtype = infer->inputs[0]->type.dtype;
  if (dtype != TV_UNDEFINED && !tv_dtypes_have(TV_NUMBERS, dtype) &&
      !tv_node_text_is(infer->node, "mode", "nearest")) {
    return tv_fail(TV_UNSUPPORTED, "elements of type %s cannot be interpolated: use mode 'nearest'",
                   tv_dtype_name(dtype));
  }
  const tv_fact *roi = crops(infer->node) ? tv_infer_input(infer, ROI_INPUT) : NULL;
  return roi != NULL && tv_fact_count(roi) != 0 ? check_length("roi", tv_fact_count(roi), 2 * asked->count)
                                                : TV_OK;
}

static tv_status infer_resize(tv_infer *infer) {
  const tv_shape *input = tv_infer_shape(infer, 0);
  tv_shape *output = tv_infer_output_shape(infer, 0);
  *output = *input;
  if (!tv_shape_has_rank(input)) {
    return TV_OK;
  }
  request asked;
  TV_TRY(read_request(infer, &asked));
  TV_TRY(check_options(infer, &asked));
  for (int index = 0; index < asked.count; index++) {
    tv_dim *size = &output->dims[asked.axes[index]];
    TV_TRY(output_size(infer, &asked, index, size));
    if (tv_dim_is(input->dims[asked.axes[index]], 0) && tv_dim_lower_bound(*size) > 0) {
      return tv_fail(TV_SHAPE_ERROR, "axis %d of %s is empty, and cannot be resized to %s", asked.axes[index],
                     tv_shape_phrase(input).text, tv_dim_phrase(*size).text);
    }
  }
  return TV_OK;
}

void tv_resize_axes(const tv_infer *infer, tv_resize_axis *out_axes) {
  const tv_shape *input = tv_infer_shape(infer, 0);
  for (int axis = 0; axis < input->rank; axis++) {
    out_axes[axis] = (tv_resize_axis){.input = input->dims[axis].value,
                                      .output = tv_infer_output_shape(infer, 0)->dims[axis].value,
                                      .scaled = 1,
                                      .unscaled = 1,
                                      .end = 1};
  }
  request asked;
  tv_status_free(read_request(infer, &asked));  // Inference has accepted it.
  const tv_fact *roi = crops(infer->node) ? tv_infer_input(infer, ROI_INPUT) : NULL;
  for (int index = 0; index < asked.count; index++) {
    tv_resize_axis *axis = &out_axes[asked.axes[index]];
    axis->from_scale = asked.kind == BY_SCALES;
    axis->scaled = axis->from_scale ? asked.scales[index] : (double)axis->output;
    axis->unscaled = axis->from_scale ? 1 : (double)axis->input;
    if (!axis->from_scale && keeps_aspect_ratio(infer->node)) {
      common_scale(infer, &asked, &axis->scaled, &axis->unscaled);
    }
    if (roi != NULL && tv_fact_count(roi) > 0) {
      axis->start = tv_tensor_get_float(roi->data, index);
      axis->end = tv_tensor_get_float(roi->data, asked.count + index);
    }
  }
}

#define OLD_TYPES (TV_CLASSIC & ~TV_ONLY(TV_BFLOAT16))
#define SCALES(flags) TV_PORT("scales", TV_ONLY(TV_FLOAT32), 0, TV_SHAPING | (flags))
#define ROI(flags) TV_PORT("roi", TV_IEEE_FLOATS, 'R', TV_SHAPING | (flags))
#define SIZES TV_PORT("sizes", TV_ONLY(TV_INT64), 0, TV_SHAPING | TV_OPTIONAL)

// clang-format off
#define OLD_MODE {TV_TEXT("mode", "nearest"), .choices = "nearest|linear|bilinear"}
#define SAMPLING(further_coordinates)                                                                  \
  {TV_TEXT("mode", "nearest"), .choices = "nearest|linear|cubic"},                                     \
  {TV_TEXT("coordinate_transformation_mode", "half_pixel"),                                            \
   .choices = "half_pixel|pytorch_half_pixel|align_corners|asymmetric|tf_crop_and_resize|" further_coordinates}, \
  {TV_TEXT("nearest_mode", "round_prefer_floor"), .choices = "round_prefer_floor|round_prefer_ceil|floor|ceil"}, \
  {TV_FLOAT("cubic_coeff_a", -0.75F)}, {TV_INT("exclude_outside", 0)}, {TV_FLOAT("extrapolation_value", 0.0F)}
// clang-format on

static const char resize_summary[] = "Resamples a tensor to other sizes: nearest, linear or cubic.";
static const char upsample_summary[] = "Enlarges a tensor by a scale for each axis.";

static const tv_op ops[] = {
    {.name = "Upsample",
     .since = 7,
     .summary = upsample_summary,
     .inputs = TV_PORTS(TV_PORT("X", OLD_TYPES, 'T', 0)),
     .outputs = TV_PORTS(TV_PORT("Y", OLD_TYPES, 'T', 0)),
     .attributes = TV_ATTRIBUTES(OLD_MODE, {TV_REQUIRED("scales", FLOATS)}),
     .infer = infer_resize},
    {.name = "Upsample",
     .since = 9,
     .until = 9,
     .summary = upsample_summary,
     .inputs = TV_PORTS(TV_PORT("X", OLD_TYPES, 'T', 0), SCALES(0)),
     .outputs = TV_PORTS(TV_PORT("Y", OLD_TYPES, 'T', 0)),
     .attributes = TV_ATTRIBUTES(OLD_MODE),
     .infer = infer_resize},
    {.name = "Resize",
     .since = 10,
     .summary = resize_summary,
     .inputs = TV_PORTS(TV_PORT("X", OLD_TYPES, 'T', 0), SCALES(0)),
     .outputs = TV_PORTS(TV_PORT("Y", OLD_TYPES, 'T', 0)),
     .attributes = TV_ATTRIBUTES(OLD_MODE),
     .infer = infer_resize},
    {.name = "Resize",
     .since = 11,
     .summary = resize_summary,
     .inputs = TV_PORTS(TV_PORT("X", OLD_TYPES, 'T', 0), ROI(0), SCALES(0), SIZES),
     .outputs = TV_PORTS(TV_PORT("Y", OLD_TYPES, 'T', 0)),
     .attributes = TV_ATTRIBUTES(SAMPLING("tf_half_pixel_for_nn")),
     .infer = infer_resize},
    {.name = "Resize",
     .since = 13,
     .summary = resize_summary,
     .inputs = TV_PORTS(TV_PORT("X", TV_CLASSIC, 'T', 0), ROI(TV_OPTIONAL), SCALES(TV_OPTIONAL), SIZES),
     .outputs = TV_PORTS(TV_PORT("Y", TV_CLASSIC, 'T', 0)),
     .attributes = TV_ATTRIBUTES(SAMPLING("tf_half_pixel_for_nn|half_pixel_symmetric"),
                                 {TV_INT("antialias", 0), .since = 18}, {TV_MAYBE("axes", INTS), .since = 18},
                                 {TV_TEXT("keep_aspect_ratio_policy", "stretch"),
                                  .choices = "stretch|not_larger|not_smaller", .since = 18}),
     .infer = infer_resize},
};

TV_DEFINE_OPS(resize, ops);
