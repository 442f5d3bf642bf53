// Operators that read or write an image at places that another input gives.
#include "ops/sampling.h"

#include <inttypes.h>

#include "base/checked.h"
#include "ops/conv.h"
#include "ops/movement.h"
#include "ops/registry.h"

static tv_status infer_grid_sample(tv_infer *infer) {
  const tv_shape *x = tv_infer_shape(infer, 0);
  const tv_shape *grid = tv_infer_shape(infer, 1);
  const tv_dtype dtype = infer->inputs[0]->type.dtype;
  const int rank = tv_shape_has_rank(x) ? x->rank : grid->rank;
  tv_shape *output = tv_infer_output_shape(infer, 0);
  if (dtype != TV_UNDEFINED && !tv_dtypes_have(TV_NUMBERS, dtype) &&
      !tv_node_text_is(infer->node, "mode", "nearest")) {
    return tv_fail(TV_UNSUPPORTED, "elements of type %s cannot be interpolated: use mode 'nearest'",
                   tv_dtype_name(dtype));
  }
  TV_TRY(tv_infer_check_rank(infer, 0, 3, TV_MAX_RANK));
  TV_TRY(tv_infer_check_rank(infer, 1, x->rank > 0 ? rank : 3, x->rank > 0 ? rank : TV_MAX_RANK));
  TV_TRY(tv_infer_check_dim(infer, 1, -1, tv_dim_of(rank - 2)));
  TV_TRY(tv_infer_check_dim(infer, 1, 0, tv_shape_dim(x, 0)));
  output->rank = rank;
  for (int axis = 0; axis < rank; axis++) {
    output->dims[axis] = axis < 2 ? tv_shape_dim(x, axis) : tv_shape_dim(grid, axis - 1);
  }
  return TV_OK;
}

static tv_status infer_affine_grid(tv_infer *infer) {
  tv_shape size;
  TV_TRY(tv_infer_spelled_shape(infer, 1, &size));
  TV_TRY(tv_infer_check_rank(infer, 0, 3, 3));
  if (!tv_shape_has_rank(&size)) {
    return TV_OK;
  }
  if (size.rank != 4 && size.rank != 5) {
    return tv_fail(TV_SHAPE_ERROR, "size has %d items, but needs 4 or 5", size.rank);
  }
  TV_TRY(tv_infer_check_dim(infer, 0, 0, size.dims[0]));
  TV_TRY(tv_infer_check_dim(infer, 0, 1, tv_dim_of(size.rank - 2)));
  TV_TRY(tv_infer_check_dim(infer, 0, 2, tv_dim_of(size.rank - 1)));
  tv_shape *output = tv_infer_output_shape(infer, 0);
  *output = size;
  for (int axis = 1; axis < size.rank; axis++) {
    output->dims[axis] = axis + 1 < size.rank ? size.dims[axis + 1] : tv_dim_of(size.rank - 2);
  }
  return TV_OK;
}

static tv_status infer_regions(tv_infer *infer, int columns, int64_t height, int64_t width) {
  const tv_dim regions = tv_shape_dim(tv_infer_shape(infer, 1), 0);
  if (height < 1 || width < 1) {
    return tv_fail(TV_MODEL_ERROR, "each region would become %" PRId64 " by %" PRId64 " elements", height,
                   width);
  }
  TV_TRY(tv_infer_check_rank(infer, 0, 4, 4));
  TV_TRY(tv_infer_check_rank(infer, 1, 2, 2));
  TV_TRY(tv_infer_check_dim(infer, 1, 1, tv_dim_of(columns)));
  TV_TRY(tv_infer_check_rank(infer, 2, 1, 1));
  TV_TRY(tv_infer_check_dim(infer, 2, 0, regions));
  *tv_infer_output_shape(infer, 0) = (tv_shape){
      4, {regions, tv_shape_dim(tv_infer_shape(infer, 0), 1), tv_dim_of(height), tv_dim_of(width)}};
  return TV_OK;
}

static tv_status infer_roi_align(tv_infer *infer) {
  return infer_regions(infer, 4, tv_node_int(infer->node, "output_height"),
                       tv_node_int(infer->node, "output_width"));
}

static tv_status infer_roi_pool(tv_infer *infer) {
  const tv_ints shape = tv_node_ints(infer->node, "pooled_shape");
  if (shape.count != 2) {
    return tv_fail(TV_MODEL_ERROR, "pooled_shape has %" PRId64 " items, but needs 2", shape.count);
  }
  return infer_regions(infer, 5, shape.items[0], shape.items[1]);
}

static tv_status infer_unpool(tv_infer *infer) {
  const tv_shape *x = tv_infer_shape(infer, 0);
  tv_shape *output = tv_infer_output_shape(infer, 0);
  for (int axis = 0; axis < x->rank; axis++) {
    TV_TRY(tv_infer_check_rank(infer, 1, x->rank, x->rank));
    TV_TRY(tv_infer_check_dim(infer, 1, axis, x->dims[axis]));
  }
  if (tv_infer_input(infer, 2) != NULL) {
    return tv_infer_spelled_shape(infer, 2, output);
  }
  return tv_window_infer(infer, NULL, true, tv_shape_dim(x, 1), output);
}

static tv_status infer_deform_conv(tv_infer *infer) {
  enum { WEIGHTS = 1, OFFSET, BIAS, MASK };
  TV_TRY(tv_conv_infer(infer, WEIGHTS, BIAS, false));
  const tv_shape *w = tv_infer_shape(infer, WEIGHTS);
  const tv_shape *output = tv_infer_output_shape(infer, 0);
  const tv_dim channels = tv_shape_dim(tv_infer_shape(infer, 0), 1);
  const int64_t groups = tv_node_int(infer->node, "offset_group");
  if (groups < 1 || groups > INT16_MAX || (tv_dim_is_known(channels) && channels.value % groups != 0)) {
    return tv_fail(TV_SHAPE_ERROR, "%s channels cannot be split into %" PRId64 " offset groups",
                   tv_dim_phrase(channels).text, groups);
  }
  const tv_dim taps = tv_shape_has_rank(w) ? tv_shape_product(infer->dims, w, 2, w->rank) : tv_dim_unknown();
  for (int input = OFFSET; input <= MASK && tv_shape_has_rank(output); input += MASK - OFFSET) {
    const tv_dim planes =
        tv_dim_multiply(infer->dims, taps, tv_dim_of(groups * (input == OFFSET ? output->rank - 2 : 1)));
    if (tv_dim_is_known(taps) && !tv_dim_is_known(planes)) {
      return tv_fail(TV_LIMIT_ERROR, "the weights %s need too many offsets", tv_shape_phrase(w).text);
    }
    TV_TRY(tv_infer_check_rank(infer, input, output->rank, output->rank));
    for (int axis = 0; axis < output->rank; axis++) {
      TV_TRY(tv_infer_check_dim(infer, input, axis, axis == 1 ? planes : output->dims[axis]));
    }
  }
  return TV_OK;
}

// Reads item `index` of a list of `count` items, or `lowest` if there is no list.
static tv_status read_item(const char *name, tv_ints list, int count, int index, int64_t lowest,
                           int64_t *out_item) {
  if (list.count != 0 && list.count != count) {
    return tv_fail(TV_SHAPE_ERROR, "%s has %" PRId64 " items, but needs %d", name, list.count, count);
  }
  *out_item = list.count != 0 ? list.items[index] : lowest;
  if (*out_item < lowest || *out_item > INT32_MAX) {
    return tv_fail(TV_SHAPE_ERROR, "%s has the value %" PRId64 ", which is outside [%" PRId64 ", %d]", name,
                   *out_item, lowest, INT32_MAX);
  }
  return TV_OK;
}

static tv_status read_columns_window(const tv_node *node, const tv_int_list *image, const tv_int_list *block,
                                     tv_window *window) {
  const int rank = window->rank = image->count;
  for (int index = 0; index < rank; index++) {
    tv_window_axis *axis = &window->axes[index];
    TV_TRY(read_item("image_shape", (tv_ints){image->values, rank}, rank, index, 0, &axis->input));
    TV_TRY(read_item("block_shape", (tv_ints){block->values, block->count}, rank, index, 1, &axis->kernel));
    TV_TRY(read_item("strides", tv_node_ints(node, "strides"), rank, index, 1, &axis->stride));
    TV_TRY(read_item("dilations", tv_node_ints(node, "dilations"), rank, index, 1, &axis->dilation));
    TV_TRY(read_item("pads", tv_node_ints(node, "pads"), 2 * rank, index, 0, &axis->pad_begin));
    TV_TRY(read_item("pads", tv_node_ints(node, "pads"), 2 * rank, rank + index, 0, &axis->pad_end));
    const int64_t room =
        axis->input + axis->pad_begin + axis->pad_end - (axis->kernel - 1) * axis->dilation - 1;
    axis->output = room < 0 ? 0 : room / axis->stride + 1;
  }
  return TV_OK;
}

static tv_status infer_col2im(tv_infer *infer) {
  const tv_shape *columns = tv_infer_shape(infer, 0);
  tv_shape *output = tv_infer_output_shape(infer, 0);
  tv_int_list image;
  tv_int_list block;
  TV_TRY(tv_infer_check_rank(infer, 0, 3, 3));
  TV_TRY(tv_infer_int_list(infer, 1, NULL, &image));
  TV_TRY(tv_infer_int_list(infer, 2, NULL, &block));
  if (image.count < 0) {
    return TV_OK;
  }
  if (image.count == 0 || (block.count >= 0 && block.count != image.count)) {
    return tv_fail(TV_SHAPE_ERROR, "image_shape and block_shape must have one item for each spatial axis");
  }
  TV_TRY(tv_shape_set_unknown(output, image.count + 2));
  output->dims[0] = tv_shape_dim(columns, 0);
  for (int axis = 0; axis < image.count; axis++) {
    output->dims[axis + 2] = image.items[axis];
  }
  tv_window window = {0};
  int64_t taps = 1;
  int64_t places = 1;
  if (image.known && block.known) {
    TV_TRY(read_columns_window(infer->node, &image, &block, &window));
  }
  for (int axis = 0; block.known && axis < block.count; axis++) {
    if (block.values[axis] < 1 || !tv_checked_multiply(taps, block.values[axis], &taps) ||
        !tv_checked_multiply(places, window.axes[axis].output, &places)) {
      return tv_fail(TV_SHAPE_ERROR, "the blocks are empty, too large or too many");
    }
  }
  if (block.known) {
    output->dims[1] = tv_dim_floor_divide(infer->dims, tv_shape_dim(columns, 1), tv_dim_of(taps));
    TV_TRY(tv_infer_check_dim(infer, 0, 1, tv_dim_multiply(infer->dims, output->dims[1], tv_dim_of(taps))));
  }
  return window.rank > 0 ? tv_infer_check_dim(infer, 0, 2, tv_dim_of(places)) : TV_OK;
}

void tv_col2im_window(const tv_infer *infer, tv_window *out_window) {
  tv_int_list image = {0};
  tv_int_list block = {0};
  // Inference has accepted them.
  tv_status_free(tv_infer_int_list(infer, 1, NULL, &image));
  tv_status_free(tv_infer_int_list(infer, 2, NULL, &block));
  tv_status_free(read_columns_window(infer->node, &image, &block, out_window));
}

// clang-format off
#define REAL(name) TV_PORT(name, TV_FLOATS, 'T', 0)
#define MAYBE(name) TV_PORT(name, TV_FLOATS, 'T', TV_OPTIONAL)
#define INTS(name, flags) TV_PORT(name, TV_ONLY(TV_INT64), 0, flags)
#define WINDOW {TV_MAYBE("pads", INTS)}, {TV_MAYBE("strides", INTS)}
#define GRID_SAMPLE(opset, dtypes, mode, modes)                                                              \
  {.name = "GridSample", .since = (opset), .flags = TV_OP_SPATIAL, .infer = infer_grid_sample,               \
   .summary = "Samples an image at the places that a grid gives, from -1 to 1 along each axis.",             \
   .inputs = TV_PORTS(TV_PORT("X", dtypes, 'T', 0), TV_PORT("grid", (dtypes) & TV_FLOATS, 'G', 0)),          \
   .outputs = TV_PORTS(TV_PORT("Y", dtypes, 'T', 0)),                                                        \
   .attributes = TV_ATTRIBUTES({TV_INT("align_corners", 0)}, {TV_TEXT("mode", mode), .choices = (modes)},    \
                               {TV_TEXT("padding_mode", "zeros"), .choices = "zeros|border|reflection"})}
#define ROI_ALIGN(opset, dtypes)                                                                             \
  .name = "RoiAlign", .since = (opset), .flags = TV_OP_SPATIAL, .infer = infer_roi_align,                    \
  .summary = "Pools regions of an image to one size, by bilinear samples.",                                  \
  .inputs = TV_PORTS(TV_PORT("X", dtypes, 'T', 0), TV_PORT("rois", dtypes, 'T', 0), INTS("batch_indices", 0)), \
  .outputs = TV_PORTS(TV_PORT("Y", dtypes, 'T', 0))
#define ROI_ATTRIBUTES                                                                                       \
  {TV_TEXT("mode", "avg"), .choices = "avg|max"}, {TV_INT("output_height", 1)}, {TV_INT("output_width", 1)}, \
  {TV_INT("sampling_ratio", 0)}, {TV_FLOAT("spatial_scale", 1.0F)}
// clang-format on

static const tv_op ops[] = {
    GRID_SAMPLE(16, TV_CLASSIC_BEFORE_13, "bilinear", "bilinear|nearest|bicubic"),
    GRID_SAMPLE(20, TV_CLASSIC, "linear", "linear|nearest|cubic"),
    {.name = "AffineGrid",
     .since = 20,
     .summary = "Makes the grid with which GridSample applies an affine map.",
     .inputs = TV_PORTS(REAL("theta"), INTS("size", TV_SHAPING)),
     .outputs = TV_PORTS(REAL("grid")),
     .attributes = TV_ATTRIBUTES({TV_INT("align_corners", 0)}),
     .infer = infer_affine_grid},
    {ROI_ALIGN(10, TV_IEEE_FLOATS), .attributes = TV_ATTRIBUTES(ROI_ATTRIBUTES)},
    {ROI_ALIGN(16, TV_FLOATS),
     .attributes = TV_ATTRIBUTES(ROI_ATTRIBUTES, {TV_TEXT("coordinate_transformation_mode", "half_pixel"),
                                                  .choices = "half_pixel|output_half_pixel"})},
    {.name = "MaxRoiPool",
     .since = 1,
     .summary = "Pools regions of an image to one size, by the largest element of each cell.",
     .flags = TV_OP_SPATIAL,
     .inputs = TV_PORTS(REAL("X"), REAL("rois")),
     .outputs = TV_PORTS(REAL("Y")),
     .attributes = TV_ATTRIBUTES({TV_REQUIRED("pooled_shape", INTS)}, {TV_FLOAT("spatial_scale", 1.0F)}),
     .infer = infer_roi_pool},
    {.name = "MaxUnpool",
     .since = 9,
     .summary = "Puts MaxPool's results back at their indices, among zeros.",
     .flags = TV_OP_SPATIAL,
     .inputs = TV_PORTS(REAL("X"), INTS("I", 0), INTS("output_shape", TV_OPTIONAL | TV_SHAPING)),
     .outputs = TV_PORTS(REAL("output")),
     .attributes = TV_ATTRIBUTES({TV_REQUIRED("kernel_shape", INTS)}, WINDOW),
     .infer = infer_unpool},
    {.name = "DeformConv",
     .since = 19,
     .summary = "Convolves with taps that are each moved by an offset, and weighted by a mask.",
     .flags = TV_OP_SPATIAL,
     .inputs = TV_PORTS(REAL("X"), REAL("W"), REAL("offset"), MAYBE("B"), MAYBE("mask")),
     .outputs = TV_PORTS(REAL("Y")),
     .attributes = TV_ATTRIBUTES({TV_MAYBE("dilations", INTS)}, {TV_INT("group", 1)},
                                 {TV_MAYBE("kernel_shape", INTS)}, {TV_INT("offset_group", 1)}, WINDOW),
     .infer = infer_deform_conv},
    {.name = "Col2Im",
     .since = 18,
     .summary = "Adds the windows that are a matrix's columns into an image.",
     .inputs = TV_PORTS(TV_PORT("input", TV_CLASSIC, 'T', 0), INTS("image_shape", TV_SHAPING),
                        INTS("block_shape", TV_SHAPING)),
     .outputs = TV_PORTS(TV_PORT("output", TV_CLASSIC, 'T', 0)),
     .attributes = TV_ATTRIBUTES({TV_MAYBE("dilations", INTS)}, WINDOW),
     .infer = infer_col2im},
};

TV_DEFINE_OPS(sampling, ops);
