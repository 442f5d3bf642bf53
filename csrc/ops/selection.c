// Operators that choose some of a tensor's elements by their values.
#include "ops/selection.h"

#include "ops/movement.h"
#include "ops/registry.h"

static tv_status infer_top_k(tv_infer *infer) {
  TV_TRY(tv_infer_check_scalar(infer, 1));
  tv_shape shape = *tv_infer_shape(infer, 0);
  if (!tv_shape_has_rank(&shape)) {
    return TV_OK;
  }
  int axis = 0;
  TV_TRY(tv_infer_axis(infer, shape.rank, &axis));
  const tv_fact *given = tv_infer_input(infer, 1);
  const tv_dim count = given ? tv_fact_element(given, 0) : tv_dim_of(tv_node_int(infer->node, "k"));
  if (tv_dim_upper_bound(count) < 0 || tv_dim_lower_bound(count) > tv_dim_upper_bound(shape.dims[axis])) {
    return tv_fail(TV_SHAPE_ERROR, "cannot take %s elements along axis %d of %s", tv_dim_phrase(count).text,
                   axis, tv_shape_phrase(&shape).text);
  }
  shape.dims[axis] = count;
  for (int output = 0; output < infer->output_count; output++) {
    *tv_infer_output_shape(infer, output) = shape;
  }
  return TV_OK;
}

// The first output is a vector or, with an axis, the input with another size there.
static tv_status infer_chosen_slices(tv_infer *infer) {
  tv_shape *output = tv_infer_output_shape(infer, 0);
  if (!tv_node_attribute(infer->node, "axis")) {
    return tv_shape_set_unknown(output, 1);
  }
  *output = *tv_infer_shape(infer, 0);
  if (tv_shape_has_rank(output)) {
    int axis = 0;
    TV_TRY(tv_infer_axis(infer, output->rank, &axis));
    output->dims[axis] = tv_dim_unknown();
  }
  return TV_OK;
}

static tv_status infer_unique(tv_infer *infer) {
  TV_TRY(infer_chosen_slices(infer));
  for (int output = 1; output < infer->output_count; output++) {
    TV_TRY(tv_shape_set_unknown(tv_infer_output_shape(infer, output), 1));
  }
  const tv_shape *input = tv_infer_shape(infer, 0);
  if (infer->output_count > TV_UNIQUE_INVERSE && tv_shape_has_rank(input)) {
    tv_infer_output_shape(infer, TV_UNIQUE_INVERSE)->dims[0] =
        tv_node_attribute(infer->node, "axis") ? input->dims[tv_node_axis(infer->node, input->rank)]
                                               : tv_shape_product(infer->dims, input, 0, input->rank);
  }
  return TV_OK;
}

static tv_status infer_compress(tv_infer *infer) {
  TV_TRY(tv_infer_check_rank(infer, 1, 1, 1));
  return infer_chosen_slices(infer);
}

static tv_status infer_non_zero(tv_infer *infer) {
  tv_shape *output = tv_infer_output_shape(infer, 0);
  TV_TRY(tv_shape_set_unknown(output, 2));
  if (tv_shape_has_rank(tv_infer_shape(infer, 0))) {
    output->dims[0] = tv_dim_of(tv_infer_shape(infer, 0)->rank);
  }
  return TV_OK;
}

static tv_status infer_suppression(tv_infer *infer) {
  TV_TRY(tv_infer_check_rank(infer, 0, 3, 3));
  TV_TRY(tv_infer_check_rank(infer, 1, 3, 3));
  TV_TRY(tv_infer_check_dim(infer, 0, 2, tv_dim_of(4)));
  TV_TRY(tv_infer_check_dim(infer, 1, 0, tv_shape_dim(tv_infer_shape(infer, 0), 0)));
  TV_TRY(tv_infer_check_dim(infer, 1, 2, tv_shape_dim(tv_infer_shape(infer, 0), 1)));
  for (int input = 2; input < infer->input_count; input++) {
    // Some exporters write an absent limit as an empty tensor.
    if (infer->inputs[input] && tv_fact_count(infer->inputs[input]) != 0) {
      TV_TRY(tv_infer_check_scalar(infer, input));
    }
  }
  *tv_infer_output_shape(infer, 0) = (tv_shape){2, {tv_dim_unknown(), tv_dim_of(3)}};
  return TV_OK;
}

#define INT64S(name, flags) TV_PORT(name, TV_ONLY(TV_INT64), 0, flags)
#define FLOAT32S(name, flags) TV_PORT(name, TV_ONLY(TV_FLOAT32), 0, flags)

static const char top_k_summary[] = "Finds the largest or smallest elements along an axis.";

static const tv_op ops[] = {
    {.name = "TopK",
     .since = 1,
     .summary = top_k_summary,
     .inputs = TV_PORTS(TV_PORT("X", TV_IEEE_FLOATS, 'T', 0)),
     .outputs = TV_PORTS(TV_PORT("Values", TV_IEEE_FLOATS, 'T', 0), INT64S("Indices", 0)),
     .attributes = TV_ATTRIBUTES({TV_INT("axis", -1)}, {TV_REQUIRED("k", INT)}),
     .infer = infer_top_k},
    {.name = "TopK",
     .since = 10,
     .summary = top_k_summary,
     .inputs = TV_PORTS(TV_PORT("X", TV_NUMBERS, 'T', 0), INT64S("K", TV_SHAPING)),
     .outputs = TV_PORTS(TV_PORT("Values", TV_NUMBERS, 'T', 0), INT64S("Indices", 0)),
     .attributes = TV_ATTRIBUTES({TV_INT("axis", -1)}, {TV_INT("largest", 1), .choices = "0|1", .since = 11},
                                 {TV_INT("sorted", 1), .choices = "0|1", .since = 11}),
     .infer = infer_top_k},
    {.name = "Unique",
     .since = 11,
     .summary = "Finds the distinct elements, or the distinct slices along an axis.",
     .inputs = TV_PORTS(TV_PORT("X", TV_CLASSIC, 'T', 0)),
     .outputs = TV_PORTS(TV_PORT("Y", TV_CLASSIC, 'T', 0), INT64S("indices", TV_OPTIONAL),
                         INT64S("inverse_indices", TV_OPTIONAL), INT64S("counts", TV_OPTIONAL)),
     .attributes = TV_ATTRIBUTES({TV_MAYBE("axis", INT)}, {TV_INT("sorted", 1), .choices = "0|1"}),
     .infer = infer_unique},
    {.name = "Compress",
     .since = 9,
     .summary = "Keeps the elements, or the slices along an axis, for which `condition` is true.",
     .inputs = TV_PORTS(TV_PORT("input", TV_CLASSIC, 'T', 0), TV_PORT("condition", TV_ONLY(TV_BOOL), 0, 0)),
     .outputs = TV_PORTS(TV_PORT("output", TV_CLASSIC, 'T', 0)),
     .attributes = TV_ATTRIBUTES({TV_MAYBE("axis", INT)}),
     .infer = infer_compress},
    {.name = "NonZero",
     .since = 9,
     .summary = "Lists the coordinates of the elements that are not zero.",
     .inputs = TV_PORTS(TV_PORT("X", TV_CLASSIC, 'T', 0)),
     .outputs = TV_PORTS(INT64S("Y", 0)),
     .infer = infer_non_zero},
    {.name = "NonMaxSuppression",
     .since = 10,
     .summary = "Picks boxes by falling score, skipping those that overlap a picked one too much.",
     .inputs = TV_PORTS(FLOAT32S("boxes", 0), FLOAT32S("scores", 0),
                        INT64S("max_output_boxes_per_class", TV_OPTIONAL),
                        FLOAT32S("iou_threshold", TV_OPTIONAL), FLOAT32S("score_threshold", TV_OPTIONAL)),
     .outputs = TV_PORTS(INT64S("selected_indices", 0)),
     .attributes = TV_ATTRIBUTES({TV_INT("center_point_box", 0), .choices = "0|1"}),
     .flags = TV_OP_SENSITIVE,
     .infer = infer_suppression},
};

TV_DEFINE_OPS(selection, ops);
