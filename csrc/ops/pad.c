// Operators that lengthen or shorten axes around their input.
#include <inttypes.h>

#include "base/checked.h"
#include "ops/movement.h"
#include "ops/registry.h"

typedef struct pads {
  tv_dim before[TV_MAX_RANK];
  tv_dim after[TV_MAX_RANK];
} pads;

// Reads a list of axes that defaults to all of them, and counts each from 0.
static tv_status read_axes(const tv_infer *infer, int input, const char *attribute, tv_int_list *axes) {
  const int rank = tv_infer_shape(infer, 0)->rank;
  TV_TRY(tv_infer_int_list(infer, input, attribute, axes));
  if (!axes->known) {
    return TV_OK;
  }
  uint32_t mask = 0;
  TV_TRY(tv_axes_normalize(axes->values, axes->count, rank, &mask));
  axes->count = axes->given ? axes->count : rank;
  for (int index = 0; index < axes->count; index++) {
    axes->values[index] = axes->given ? (axes->values[index] + rank) % rank : index;
  }
  return TV_OK;
}

static tv_status read_pads(const tv_infer *infer, pads *result) {
  tv_int_list amounts;
  tv_int_list axes;
  TV_TRY(tv_infer_int_list(infer, 1, "pads", &amounts));
  TV_TRY(read_axes(infer, 3, NULL, &axes));
  if (axes.count >= 0 && amounts.count >= 0 && amounts.count != 2 * axes.count) {
    return tv_fail(TV_SHAPE_ERROR, "pads has %d items, but %d axes need %d", amounts.count, axes.count,
                   2 * axes.count);
  }
  for (int axis = 0; axis < TV_MAX_RANK; axis++) {
    result->before[axis] = axes.known ? tv_dim_of(0) : tv_dim_unknown();
    result->after[axis] = result->before[axis];
  }
  for (int index = 0; axes.known && index < axes.count; index++) {
    result->before[axes.values[index]] = amounts.count < 0 ? tv_dim_unknown() : amounts.items[index];
    result->after[axes.values[index]] =
        amounts.count < 0 ? tv_dim_unknown() : amounts.items[axes.count + index];
  }
  return TV_OK;
}

static tv_status check_pads(const tv_infer *infer, int axis, int64_t size, int64_t before, int64_t after) {
  const char *fault = NULL;
  if (tv_min(before, after) < -TV_MAX_ELEMENTS || tv_max(before, after) > TV_MAX_ELEMENTS) {
    fault = "no tensor is that large";
  } else if (size + before + after < 0) {
    fault = "that cuts off more than there is";
  } else if (size + before + after > 0 && size + tv_min(before, 0) + tv_min(after, 0) <= 0 &&
             !tv_node_text_is(infer->node, "mode", "constant")) {
    fault = "no element is left to repeat";
  }
  if (fault) {
    return tv_fail(TV_SHAPE_ERROR, "cannot pad axis %d of %s by %" PRId64 " and %" PRId64 ": %s", axis,
                   tv_shape_phrase(tv_infer_shape(infer, 0)).text, before, after, fault);
  }
  return TV_OK;
}

static tv_status infer_pad(tv_infer *infer) {
  const tv_shape *input = tv_infer_shape(infer, 0);
  tv_shape *output = tv_infer_output_shape(infer, 0);
  TV_TRY(tv_infer_check_scalar(infer, 2));
  if (!tv_shape_has_rank(input)) {
    return TV_OK;
  }
  pads amounts;
  TV_TRY(read_pads(infer, &amounts));
  output->rank = input->rank;
  for (int axis = 0; axis < input->rank; axis++) {
    const tv_dim size = input->dims[axis];
    const tv_dim before = amounts.before[axis];
    const tv_dim after = amounts.after[axis];
    if (tv_dim_is_known(size) && size.value <= TV_MAX_ELEMENTS && tv_dim_is_known(before) &&
        tv_dim_is_known(after)) {
      TV_TRY(check_pads(infer, axis, size.value, before.value, after.value));
    }
    output->dims[axis] = tv_dim_add(infer->dims, size, tv_dim_add(infer->dims, before, after));
  }
  return TV_OK;
}

static tv_status infer_center_crop_pad(tv_infer *infer) {
  tv_shape *output = tv_infer_output_shape(infer, 0);
  *output = *tv_infer_shape(infer, 0);
  if (!tv_shape_has_rank(output)) {
    return TV_OK;
  }
  tv_shape sizes;
  tv_int_list axes;
  TV_TRY(tv_infer_spelled_shape(infer, 1, &sizes));
  TV_TRY(read_axes(infer, infer->input_count, "axes", &axes));
  if (tv_shape_has_rank(&sizes) && sizes.rank != axes.count) {
    return tv_fail(TV_SHAPE_ERROR, "shape has %d items, but there are %d axes", sizes.rank, axes.count);
  }
  for (int index = 0; index < axes.count; index++) {
    output->dims[axes.values[index]] = tv_shape_dim(&sizes, index);
  }
  return TV_OK;
}

static tv_status infer_tile(tv_infer *infer) {
  const tv_shape *input = tv_infer_shape(infer, 0);
  tv_shape *output = tv_infer_output_shape(infer, 0);
  tv_shape repeats;
  TV_TRY(tv_status_context(tv_infer_spelled_shape(infer, 1, &repeats), "repeats"));
  if (tv_shape_has_rank(input) && tv_shape_has_rank(&repeats) && input->rank != repeats.rank) {
    return tv_fail(TV_SHAPE_ERROR, "repeats has %d items, but the input has shape %s", repeats.rank,
                   tv_shape_phrase(input).text);
  }
  output->rank = tv_shape_has_rank(input) ? input->rank : repeats.rank;
  for (int axis = 0; axis < output->rank; axis++) {
    output->dims[axis] =
        tv_dim_multiply(infer->dims, tv_shape_dim(input, axis), tv_shape_dim(&repeats, axis));
  }
  return tv_infer_check_overflow(infer);
}

void tv_leading_pads(const tv_infer *infer, int64_t *out_pads) {
  const tv_shape *input = tv_infer_shape(infer, 0);
  pads amounts = {0};
  if (infer->node->op->infer == infer_pad) {
    tv_status_free(read_pads(infer, &amounts));  // Inference has accepted them.
  }
  const bool centers = infer->node->op->infer == infer_center_crop_pad;
  for (int axis = 0; axis < input->rank; axis++) {
    const int64_t growth = tv_infer_output_shape(infer, 0)->dims[axis].value - input->dims[axis].value;
    out_pads[axis] = centers ? growth / 2 : amounts.before[axis].value;
  }
}

#define PADS TV_PORT("pads", TV_ONLY(TV_INT64), 0, TV_SHAPING)

static const char pad_summary[] = "Adds elements around a tensor, or cuts them off where a pad is negative.";

static const tv_op ops[] = {
    {.name = "Pad",
     .since = 2,
     .summary = pad_summary,
     .inputs = TV_PORTS(TV_PORT("data", TV_IEEE_FLOATS, 'T', 0)),
     .outputs = TV_PORTS(TV_PORT("output", TV_IEEE_FLOATS, 'T', 0)),
     .attributes = TV_ATTRIBUTES({TV_TEXT("mode", "constant"), .choices = "constant|reflect|edge"},
                                 {TV_REQUIRED("pads", INTS)}, {TV_FLOAT("value", 0)}),
     .infer = infer_pad},
    {.name = "Pad",
     .since = 11,
     .summary = pad_summary,
     .inputs = TV_PORTS(TV_PORT("data", TV_CLASSIC, 'T', 0), PADS,
                        TV_PORT("constant_value", TV_CLASSIC, 'T', TV_OPTIONAL)),
     .outputs = TV_PORTS(TV_PORT("output", TV_CLASSIC, 'T', 0)),
     .attributes = TV_ATTRIBUTES({TV_TEXT("mode", "constant"), .choices = "constant|reflect|edge"}),
     .infer = infer_pad},
    {.name = "Pad",
     .since = 18,
     .summary = pad_summary,
     .inputs = TV_PORTS(TV_PORT("data", TV_MOVABLE, 'T', 0), PADS,
                        TV_PORT("constant_value", TV_MOVABLE, 'T', TV_OPTIONAL),
                        TV_PORT("axes", TV_INDICES, 'I', TV_SHAPING | TV_OPTIONAL)),
     .outputs = TV_PORTS(TV_PORT("output", TV_MOVABLE, 'T', 0)),
     .attributes = TV_ATTRIBUTES({TV_TEXT("mode", "constant"), .choices = "constant|reflect|edge|wrap"}),
     .infer = infer_pad},
    {.name = "CenterCropPad",
     .since = 18,
     .summary = "Crops or zero-pads axes to given sizes, about their centres.",
     .inputs =
         TV_PORTS(TV_PORT("input_data", TV_CLASSIC, 'T', 0), TV_PORT("shape", TV_INDICES, 'I', TV_SHAPING)),
     .outputs = TV_PORTS(TV_PORT("output_data", TV_CLASSIC, 'T', 0)),
     .attributes = TV_ATTRIBUTES({TV_MAYBE("axes", INTS)}),
     .infer = infer_center_crop_pad},
    {.name = "Tile",
     .since = 6,
     .summary = "Repeats a tensor along each axis.",
     .inputs =
         TV_PORTS(TV_PORT("input", TV_CLASSIC, 'T', 0), TV_PORT("repeats", TV_ONLY(TV_INT64), 0, TV_SHAPING)),
     .outputs = TV_PORTS(TV_PORT("output", TV_CLASSIC, 'T', 0)),
     .infer = infer_tile},
};

TV_DEFINE_OPS(pad, ops);
