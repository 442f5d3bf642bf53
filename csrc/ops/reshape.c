// Operators that show the same elements under other axes.
#include <inttypes.h>

#include "ops/movement.h"
#include "ops/registry.h"

static void track_same(const tv_infer *infer, int output, tv_dim *out_elements) {
  const int64_t count = tv_fact_count(&infer->outputs[output]);
  if (tv_fact_count(infer->inputs[0]) != count) {
    return;
  }
  for (int64_t index = 0; index < count; index++) {
    out_elements[index] = tv_fact_element(infer->inputs[0], index);
  }
}

static tv_status infer_identity(tv_infer *infer) {
  infer->outputs[0].type = infer->inputs[0]->type;
  return TV_OK;
}

// A 0 in Reshape's target copies the input's size. A symbolic size is taken at its value all the same, since
// otherwise no size would survive a transformer; a shape plan infers again, and notices if that was wrong.
// It cannot notice for a size that data decides.
static tv_dim reshape_size(const tv_infer *infer, tv_dim target, int axis) {
  if (tv_node_int(infer->node, "allowzero")) {
    return tv_dim_is_determined(target) || tv_dim_lower_bound(target) >= 0 ? target : tv_dim_unknown();
  }
  const tv_dim own = tv_shape_dim(tv_infer_shape(infer, 0), axis);
  if (tv_dim_is(target, 0) || tv_dim_equal(target, own)) {
    return own;
  }
  return tv_dim_is_determined(target) || tv_dim_lower_bound(target) > 0 ? target : tv_dim_unknown();
}

static tv_status refuse_reshape(const tv_infer *infer, const tv_int_list *target, const char *reason) {
  tv_shape wanted = {.rank = target->count};
  for (int axis = 0; axis < target->count; axis++) {
    wanted.dims[axis] = target->items[axis];
  }
  return tv_fail(TV_SHAPE_ERROR, "cannot reshape %s to %s: %s",
                 tv_shape_phrase(tv_infer_shape(infer, 0)).text, tv_shape_phrase(&wanted).text, reason);
}

// Checks the number of elements, and settles the size of `free_axis` unless that is negative. It holds 1.
static tv_status balance_reshape(tv_infer *infer, const tv_int_list *target, int free_axis) {
  const tv_shape *input = tv_infer_shape(infer, 0);
  tv_shape *output = tv_infer_output_shape(infer, 0);
  const tv_dim count =
      tv_shape_has_rank(input) ? tv_shape_product(infer->dims, input, 0, input->rank) : tv_dim_unknown();
  const tv_dim fixed = tv_shape_product(infer->dims, output, 0, output->rank);
  if (tv_shape_is_static(output) && !tv_dim_is_known(fixed)) {
    return refuse_reshape(infer, target, "the number of elements overflows");
  }
  if (free_axis < 0) {
    return tv_dim_differ(count, fixed) ? refuse_reshape(infer, target, "the numbers of elements differ")
                                       : TV_OK;
  }
  if (tv_dim_is(fixed, 0)) {
    return refuse_reshape(infer, target, "beside a size of 0, -1 could mean any size");
  }
  if (tv_dim_is_known(count) && tv_dim_is_known(fixed) && count.value % fixed.value != 0) {
    return refuse_reshape(infer, target, "the other sizes do not divide the number of elements");
  }
  output->dims[free_axis] = tv_dim_floor_divide(infer->dims, count, fixed);
  return TV_OK;
}

static tv_status infer_reshape(tv_infer *infer) {
  const tv_shape *input = tv_infer_shape(infer, 0);
  tv_shape *output = tv_infer_output_shape(infer, 0);
  tv_int_list target;
  TV_TRY(tv_infer_int_list(infer, 1, NULL, &target));
  TV_TRY(tv_shape_set_unknown(output, target.count));
  int free_axis = -1;
  for (int axis = 0; axis < target.count; axis++) {
    const tv_dim item = target.items[axis];
    if (tv_dim_is(item, -1) && free_axis < 0) {
      free_axis = axis;
      output->dims[axis] = tv_dim_of(1);
    } else if (tv_dim_is_known(item) && item.value < 0) {
      return refuse_reshape(infer, &target, "only one size may be negative, and that must be -1");
    } else if (tv_dim_is(item, 0) && !tv_node_int(infer->node, "allowzero") && tv_shape_has_rank(input) &&
               axis >= input->rank) {
      return refuse_reshape(infer, &target, "a 0 copies an axis that the input does not have");
    } else {
      output->dims[axis] = reshape_size(infer, item, axis);
    }
  }
  return target.count < 0 ? TV_OK : balance_reshape(infer, &target, free_axis);
}

static tv_status infer_flatten(tv_infer *infer) {
  const tv_shape *input = tv_infer_shape(infer, 0);
  tv_shape *output = tv_infer_output_shape(infer, 0);
  TV_TRY(tv_shape_set_unknown(output, 2));
  if (!tv_shape_has_rank(input)) {
    return TV_OK;
  }
  int axis = input->rank;
  if (tv_node_int(infer->node, "axis") != input->rank) {
    TV_TRY(tv_infer_axis(infer, input->rank, &axis));
  }
  output->dims[0] = tv_shape_product(infer->dims, input, 0, axis);
  output->dims[1] = tv_shape_product(infer->dims, input, axis, input->rank);
  return TV_OK;
}

// The axes of size 1; false if a symbolic size might be one of them.
static bool find_unit_axes(const tv_shape *shape, uint32_t *out_mask) {
  *out_mask = 0;
  for (int axis = 0; axis < shape->rank; axis++) {
    const tv_dim size = shape->dims[axis];
    if (!tv_dim_is_known(size) && tv_dim_lower_bound(size) <= 1) {
      return false;
    }
    *out_mask |= (uint32_t)tv_dim_is(size, 1) << axis;
  }
  return true;
}

static tv_status infer_squeeze(tv_infer *infer) {
  const tv_shape *input = tv_infer_shape(infer, 0);
  tv_shape *output = tv_infer_output_shape(infer, 0);
  tv_int_list axes;
  TV_TRY(tv_infer_int_list(infer, 1, "axes", &axes));
  if (!tv_shape_has_rank(input)) {
    return TV_OK;
  }
  if (!axes.known) {
    return axes.count > 0 && axes.count <= input->rank
               ? tv_shape_set_unknown(output, input->rank - axes.count)
               : TV_OK;
  }
  uint32_t dropped = 0;
  if (axes.given && axes.count > 0) {  // An empty list is as none, as in ONNX Runtime.
    TV_TRY(tv_axes_normalize(axes.values, axes.count, input->rank, &dropped));
  } else if (!find_unit_axes(input, &dropped)) {
    return TV_OK;
  }
  output->rank = 0;
  for (int axis = 0; axis < input->rank; axis++) {
    if (!(dropped >> axis & 1)) {
      output->dims[output->rank++] = input->dims[axis];
    } else if (tv_dim_differ(input->dims[axis], tv_dim_of(1))) {
      return tv_fail(TV_SHAPE_ERROR, "cannot squeeze axis %d of %s: its size is not 1", axis,
                     tv_shape_phrase(input).text);
    }
  }
  return TV_OK;
}

static tv_status infer_unsqueeze(tv_infer *infer) {
  const tv_shape *input = tv_infer_shape(infer, 0);
  tv_shape *output = tv_infer_output_shape(infer, 0);
  tv_int_list axes;
  TV_TRY(tv_infer_int_list(infer, 1, "axes", &axes));
  if (!tv_shape_has_rank(input) || axes.count < 0) {
    return TV_OK;
  }
  TV_TRY(tv_shape_set_unknown(output, input->rank + axes.count));
  if (!axes.known) {
    return TV_OK;
  }
  uint32_t added = 0;
  TV_TRY(tv_axes_normalize(axes.values, axes.count, output->rank, &added));
  int next = 0;
  for (int axis = 0; axis < output->rank; axis++) {
    output->dims[axis] = added >> axis & 1 ? tv_dim_of(1) : input->dims[next++];
  }
  return TV_OK;
}

// The input's axis that becomes `axis` of a Transpose's output.
static int transposed_axis(const tv_node *node, int rank, int axis) {
  const tv_ints perm = tv_node_ints(node, "perm");
  return perm.count > 0 ? (int)perm.items[axis] : rank - 1 - axis;
}

static tv_status infer_transpose(tv_infer *infer) {
  const tv_shape *input = tv_infer_shape(infer, 0);
  tv_shape *output = tv_infer_output_shape(infer, 0);
  const tv_ints perm = tv_node_ints(infer->node, "perm");
  TV_TRY(tv_shape_set_unknown(output, perm.count > 0 ? perm.count : input->rank));
  uint32_t seen = 0;
  for (int64_t index = 0; index < perm.count; index++) {
    const int64_t axis = perm.items[index];
    if (axis < 0 || axis >= perm.count || seen >> axis & 1 ||
        (tv_shape_has_rank(input) && input->rank != perm.count)) {
      return tv_fail(TV_SHAPE_ERROR, "perm %s does not list each axis of %s once",
                     tv_ints_phrase(perm.items, (int)perm.count).text, tv_shape_phrase(input).text);
    }
    seen |= 1U << axis;
  }
  for (int axis = 0; axis < input->rank; axis++) {
    output->dims[axis] = input->dims[transposed_axis(infer->node, input->rank, axis)];
  }
  return TV_OK;
}

int64_t tv_transpose_view(const tv_infer *infer, const tv_tensor *input, tv_tensor *output) {
  for (int axis = 0; axis < input->rank; axis++) {
    output->strides[axis] = input->strides[transposed_axis(infer->node, input->rank, axis)];
  }
  return 0;
}

static void track_transpose(const tv_infer *infer, int output, tv_dim *out_elements) {
  (void)output;
  tv_track_view(infer, tv_transpose_view, out_elements);
}

static tv_status infer_expand(tv_infer *infer) {
  tv_shape target;
  TV_TRY(tv_infer_spelled_shape(infer, 1, &target));
  const tv_shape *shapes[] = {tv_infer_shape(infer, 0), &target};
  return tv_shape_broadcast(infer->dims, shapes, 2, false, tv_infer_output_shape(infer, 0));
}

int64_t tv_expand_view(const tv_infer *infer, const tv_tensor *input, tv_tensor *output) {
  (void)infer;
  for (int axis = 0; axis < output->rank; axis++) {
    const int source = axis - (output->rank - input->rank);
    output->strides[axis] = source >= 0 && input->dims[source] != 1 ? input->strides[source] : 0;
  }
  return 0;
}

static void track_expand(const tv_infer *infer, int output, tv_dim *out_elements) {
  (void)output;
  tv_track_view(infer, tv_expand_view, out_elements);
}

#define SIZES(name, flags) TV_PORT(name, TV_ONLY(TV_INT64), 0, TV_SHAPING | (flags))

static const char squeeze_summary[] = "Removes axes of size 1.";
static const char unsqueeze_summary[] = "Inserts axes of size 1.";

static const tv_op ops[] = {
    {.name = "Identity",
     .since = 1,
     .summary = "Passes a value on unchanged.",
     .inputs = TV_PORTS(TV_PORT("input", TV_MOVABLE, 'V', TV_SEQUENCES | TV_OPTIONALS)),
     .outputs = TV_PORTS(TV_PORT("output", TV_MOVABLE, 'V', TV_SEQUENCES | TV_OPTIONALS)),
     .infer = infer_identity,
     .track = track_same},
    {.name = "Reshape",
     .since = 5,
     .summary = "Gives the same elements another shape.",
     .inputs = TV_PORTS(TV_PORT("data", TV_MOVABLE, 'T', 0), SIZES("shape", 0)),
     .outputs = TV_PORTS(TV_PORT("reshaped", TV_MOVABLE, 'T', 0)),
     .attributes = TV_ATTRIBUTES({TV_INT("allowzero", 0), .choices = "0|1", .since = 14}),
     .infer = infer_reshape,
     .track = track_same},
    {.name = "Flatten",
     .since = 1,
     .summary = "Makes a matrix, whose rows are the axes before `axis`.",
     .inputs = TV_PORTS(TV_PORT("input", TV_MOVABLE, 'T', 0)),
     .outputs = TV_PORTS(TV_PORT("output", TV_MOVABLE, 'T', 0)),
     .attributes = TV_ATTRIBUTES({TV_INT("axis", 1)}),
     .infer = infer_flatten,
     .track = track_same},
    {.name = "Squeeze",
     .since = 1,
     .summary = squeeze_summary,
     .inputs = TV_PORTS(TV_PORT("data", TV_CLASSIC_BEFORE_13, 'T', 0)),
     .outputs = TV_PORTS(TV_PORT("squeezed", TV_CLASSIC_BEFORE_13, 'T', 0)),
     .attributes = TV_ATTRIBUTES({TV_MAYBE("axes", INTS)}),
     .infer = infer_squeeze,
     .track = track_same},
    {.name = "Squeeze",
     .since = 13,
     .summary = squeeze_summary,
     .inputs = TV_PORTS(TV_PORT("data", TV_MOVABLE, 'T', 0), SIZES("axes", TV_OPTIONAL)),
     .outputs = TV_PORTS(TV_PORT("squeezed", TV_MOVABLE, 'T', 0)),
     .infer = infer_squeeze,
     .track = track_same},
    {.name = "Unsqueeze",
     .since = 1,
     .summary = unsqueeze_summary,
     .inputs = TV_PORTS(TV_PORT("data", TV_CLASSIC_BEFORE_13, 'T', 0)),
     .outputs = TV_PORTS(TV_PORT("expanded", TV_CLASSIC_BEFORE_13, 'T', 0)),
     .attributes = TV_ATTRIBUTES({TV_REQUIRED("axes", INTS)}),
     .infer = infer_unsqueeze,
     .track = track_same},
    {.name = "Unsqueeze",
     .since = 13,
     .summary = unsqueeze_summary,
     .inputs = TV_PORTS(TV_PORT("data", TV_MOVABLE, 'T', 0), SIZES("axes", 0)),
     .outputs = TV_PORTS(TV_PORT("expanded", TV_MOVABLE, 'T', 0)),
     .infer = infer_unsqueeze,
     .track = track_same},
    {.name = "Transpose",
     .since = 1,
     .summary = "Permutes the axes; by default, reverses them.",
     .inputs = TV_PORTS(TV_PORT("data", TV_MOVABLE, 'T', 0)),
     .outputs = TV_PORTS(TV_PORT("transposed", TV_MOVABLE, 'T', 0)),
     .attributes = TV_ATTRIBUTES({TV_MAYBE("perm", INTS)}),
     .infer = infer_transpose,
     .track = track_transpose},
    {.name = "Expand",
     .since = 8,
     .summary = "Broadcasts a tensor with a shape.",
     .inputs = TV_PORTS(TV_PORT("input", TV_CLASSIC, 'T', 0), SIZES("shape", 0)),
     .outputs = TV_PORTS(TV_PORT("output", TV_CLASSIC, 'T', 0)),
     .infer = infer_expand,
     .track = track_expand},
};

TV_DEFINE_OPS(reshape, ops);
