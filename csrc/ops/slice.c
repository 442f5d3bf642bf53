// Operators that cut tensors apart, and Concat, which joins them.
#include <inttypes.h>

#include "base/checked.h"
#include "ops/movement.h"
#include "ops/registry.h"

// Exporters write "to the end" as the largest int64 or int32, and its opposite as the smallest, give or take
// a little. A symbolic size is taken to be below this; a shape plan notices if it is not.
#define OPEN_END ((int64_t)INT32_MAX - 1)
// TensorFlow's converter writes a mere billion, which a size is only assumed to stay below.
#define FAR_END 1000000000

typedef struct slice {
  tv_shape shape;
  tv_dim starts[TV_MAX_RANK];
  int64_t steps[TV_MAX_RANK];
} slice;

// Adds `size` to a bound that is negative.
static tv_dim wrap_bound(tv_dims *dims, tv_dim bound, tv_dim size) {
  const tv_dim zero = tv_dim_of(0);
  if (tv_dim_lower_bound(bound) >= 0) {
    return bound;
  }
  if (tv_dim_upper_bound(bound) < 0) {
    return tv_dim_add(dims, bound, size);
  }
  // A difference of sizes, such as `total - length`, is hardly ever meant to count from the end.
  if (tv_dim_upper_bound(bound) > 0 && tv_dim_assume_equal(dims, tv_dim_max(dims, bound, zero), bound)) {
    return bound;
  }
  const tv_dim deficit = tv_dim_max(dims, tv_dim_subtract(dims, zero, bound), zero);
  const tv_dim is_negative = tv_dim_min(dims, deficit, tv_dim_of(1));
  return tv_dim_add(dims, bound, tv_dim_multiply(dims, is_negative, size));
}

// The position that a bound names on an axis of that size, clamped to [low, high].
static tv_dim place_bound(tv_dims *dims, tv_dim bound, tv_dim size, tv_dim low, tv_dim high) {
  if (tv_dim_is_known(bound) && !tv_dim_is_known(size)) {
    if (bound.value >= OPEN_END ||
        (bound.value >= FAR_END && tv_dim_assume_equal(dims, tv_dim_min(dims, size, bound), size))) {
      return high;
    }
    if (bound.value <= -OPEN_END) {
      return tv_dim_min(dims, low, high);
    }
  }
  const bool from_end = tv_dim_upper_bound(bound) < 0;
  const tv_dim position = tv_dim_max(dims, wrap_bound(dims, bound, size), low);
  return from_end && tv_dim_equal(high, size) ? position : tv_dim_min(dims, position, high);
}

static void slice_axis(tv_dims *dims, tv_dim start, tv_dim end, int64_t step, int axis, slice *result) {
  const tv_dim size = result->shape.dims[axis];
  const tv_dim zero = tv_dim_of(0);
  const tv_dim high = step > 0 ? size : tv_dim_subtract(dims, size, tv_dim_of(1));
  const tv_dim first = place_bound(dims, start, size, zero, high);
  const tv_dim stop = place_bound(dims, end, size, tv_dim_of(step > 0 ? 0 : -1), high);
  const tv_dim span = step > 0 ? tv_dim_subtract(dims, stop, first) : tv_dim_subtract(dims, first, stop);
  // Any longer step also takes one element, and this one can be negated.
  const int64_t stride = tv_clamp(step, -TV_MAX_ELEMENTS, TV_MAX_ELEMENTS);
  result->starts[axis] = first;
  result->steps[axis] = stride;
  result->shape.dims[axis] =
      tv_dim_ceil_divide(dims, tv_dim_max(dims, span, zero), tv_dim_of(stride > 0 ? stride : -stride));
}

typedef struct slice_lists {
  tv_int_list starts;
  tv_int_list ends;
  tv_int_list axes;
  tv_int_list steps;
} slice_lists;

static tv_status read_slice_lists(const tv_infer *infer, slice_lists *lists) {
  TV_TRY(tv_infer_int_list(infer, 1, "starts", &lists->starts));
  TV_TRY(tv_infer_int_list(infer, 2, "ends", &lists->ends));
  TV_TRY(tv_infer_int_list(infer, 3, "axes", &lists->axes));
  TV_TRY(tv_infer_int_list(infer, 4, NULL, &lists->steps));
  const tv_int_list *others[] = {&lists->ends, &lists->axes, &lists->steps};
  static const char *const names[] = {"ends", "axes", "steps"};
  const int count = lists->starts.count;
  for (size_t index = 0; index < TV_COUNT_OF(others); index++) {
    if (others[index]->given && count >= 0 && others[index]->count >= 0 && others[index]->count != count) {
      return tv_fail(TV_SHAPE_ERROR, "starts has %d items, but %s has %d", count, names[index],
                     others[index]->count);
    }
  }
  if (!lists->axes.given) {
    lists->axes.count = count;
    lists->axes.known = count >= 0;
    for (int index = 0; index < count; index++) {
      lists->axes.values[index] = index;
    }
  }
  return TV_OK;
}

static tv_dim list_item(const tv_int_list *list, int index) {
  return index < list->count ? list->items[index] : tv_dim_unknown();
}

static tv_status resolve_slice(const tv_infer *infer, slice *result) {
  slice_lists lists;
  *result = (slice){.shape = *tv_infer_shape(infer, 0)};
  const int rank = result->shape.rank;
  for (int axis = 0; axis < rank; axis++) {
    result->steps[axis] = 1;
  }
  TV_TRY(read_slice_lists(infer, &lists));
  if (rank == TV_UNKNOWN_RANK || !lists.axes.known) {
    return tv_shape_set_unknown(&result->shape, rank);
  }
  uint32_t mask = 0;
  TV_TRY(tv_axes_normalize(lists.axes.values, lists.axes.count, rank, &mask));
  for (int index = 0; index < lists.axes.count; index++) {
    const int axis = (int)(lists.axes.values[index] + rank) % rank;
    const tv_dim step = lists.steps.given ? list_item(&lists.steps, index) : tv_dim_of(1);
    if (tv_dim_is(step, 0)) {
      return tv_fail(TV_SHAPE_ERROR, "the step on axis %d is 0", axis);
    }
    if (tv_dim_is_known(step)) {
      slice_axis(infer->dims, list_item(&lists.starts, index), list_item(&lists.ends, index), step.value,
                 axis, result);
    } else {
      result->shape.dims[axis] = tv_dim_unknown();
    }
  }
  return TV_OK;
}

static tv_status infer_slice(tv_infer *infer) {
  slice result;
  TV_TRY(resolve_slice(infer, &result));
  *tv_infer_output_shape(infer, 0) = result.shape;
  return TV_OK;
}

int64_t tv_slice_view(const tv_infer *infer, const tv_tensor *input, tv_tensor *output) {
  slice result;
  tv_status_free(resolve_slice(infer, &result));  // Inference has accepted it.
  int64_t offset = 0;
  for (int axis = 0; axis < input->rank; axis++) {
    offset += result.starts[axis].value * input->strides[axis];
    output->strides[axis] = input->strides[axis] * (output->dims[axis] > 1 ? result.steps[axis] : 1);
  }
  return tv_tensor_count(output) > 0 ? offset : 0;
}

static void track_slice(const tv_infer *infer, int output, tv_dim *out_elements) {
  (void)output;
  slice result;
  tv_status_free(resolve_slice(infer, &result));
  for (int axis = 0; axis < result.shape.rank; axis++) {
    if (!tv_dim_is_known(result.starts[axis])) {
      return;
    }
  }
  tv_track_view(infer, tv_slice_view, out_elements);
}

// The list of sizes may be longer than a tv_int_list.
tv_dim tv_split_size(const tv_infer *infer, tv_dim size, int output) {
  const tv_fact *listed = tv_infer_input(infer, 1);
  if (listed) {
    return output < tv_fact_count(listed) ? tv_fact_element(listed, output) : tv_dim_unknown();
  }
  const tv_ints attribute = tv_node_ints(infer->node, "split");
  if (attribute.count > 0) {
    return tv_dim_of(attribute.items[output]);
  }
  const tv_dim parts = tv_dim_of(infer->output_count);
  if (!tv_node_attribute(infer->node, "num_outputs")) {
    return tv_dim_floor_divide(infer->dims, size, parts);
  }
  const tv_dim share = tv_dim_ceil_divide(infer->dims, size, parts);
  if (output < infer->output_count - 1) {
    return share;
  }
  return tv_dim_subtract(infer->dims, size, tv_dim_multiply(infer->dims, share, tv_dim_of(output)));
}

static tv_status check_split_count(const tv_infer *infer) {
  const tv_fact *listed = tv_infer_input(infer, 1);
  const tv_attribute *sizes = tv_node_attribute(infer->node, "split");
  const tv_attribute *parts = tv_node_attribute(infer->node, "num_outputs");
  if (infer->node->opset >= 18 && (listed != NULL) == (parts != NULL)) {
    return tv_fail(TV_MODEL_ERROR, "exactly one of input 'split' and attribute 'num_outputs' must be given");
  }
  int64_t count = infer->output_count;
  if (listed && tv_fact_count(listed) >= 0) {
    count = tv_fact_count(listed);
  } else if (sizes && sizes->count > 0) {
    count = sizes->count;
  } else if (parts) {
    count = parts->integer;
  }
  if (count != infer->output_count) {
    return tv_fail(TV_SHAPE_ERROR, "%" PRId64 " parts are asked for, but the node has %d outputs", count,
                   infer->output_count);
  }
  return TV_OK;
}

static tv_status infer_split(tv_infer *infer) {
  const tv_shape *input = tv_infer_shape(infer, 0);
  TV_TRY(check_split_count(infer));
  if (!tv_shape_has_rank(input)) {
    return TV_OK;
  }
  int axis = 0;
  TV_TRY(tv_infer_axis(infer, input->rank, &axis));
  tv_dim total = tv_dim_of(0);
  for (int output = 0; output < infer->output_count; output++) {
    const tv_dim size = tv_split_size(infer, input->dims[axis], output);
    if (tv_dim_upper_bound(size) < 0 || tv_dim_lower_bound(size) > TV_MAX_ELEMENTS) {
      return tv_fail(TV_SHAPE_ERROR, "part %d of axis %d of %s would have size %s", output, axis,
                     tv_shape_phrase(input).text, tv_dim_phrase(size).text);
    }
    *tv_infer_output_shape(infer, output) = *input;
    tv_infer_output_shape(infer, output)->dims[axis] = size;
    total = tv_dim_add(infer->dims, total, size);
  }
  if (tv_dim_differ(total, input->dims[axis]) || (!infer->dims && !tv_dim_is_known(total))) {
    return tv_fail(TV_SHAPE_ERROR, "cannot split axis %d of %s into %d parts that add up to %s", axis,
                   tv_shape_phrase(input).text, infer->output_count, tv_dim_phrase(total).text);
  }
  return TV_OK;
}

static void track_split(const tv_infer *infer, int output, tv_dim *out_elements) {
  tv_tensor view;
  if (!tv_fact_describe(infer->inputs[0], &view) || infer->output_count > TV_MAX_TRACKED) {
    return;
  }
  const int axis = tv_node_axis(infer->node, view.rank);
  const int64_t size = view.dims[axis];
  int64_t end = 0;
  for (int part = 0; part <= output; part++) {
    const tv_dim length = tv_split_size(infer, tv_dim_of(size), part);
    if (!tv_dim_is_known(length) || length.value > size - end) {
      return;
    }
    view.dims[axis] = length.value;
    end += length.value;
  }
  tv_track_strided(infer, &view, (end - view.dims[axis]) * view.strides[axis], out_elements);
}

// Merges the other axes' sizes, and adds those of `axis`.
static bool join_shape(tv_dims *dims, const tv_shape *part, int axis, tv_shape *whole) {
  if (tv_shape_has_rank(part) && part->rank != whole->rank) {
    return false;
  }
  for (int other = 0; other < part->rank; other++) {
    if (other != axis && !tv_dim_merge(whole->dims[other], part->dims[other], &whole->dims[other])) {
      return false;
    }
  }
  whole->dims[axis] = tv_dim_add(dims, whole->dims[axis], tv_shape_dim(part, axis));
  return true;
}

static tv_status infer_concat(tv_infer *infer) {
  int first = 0;
  while (first < infer->input_count && !tv_shape_has_rank(tv_infer_shape(infer, first))) {
    first++;
  }
  if (first == infer->input_count) {
    return TV_OK;
  }
  tv_shape *output = tv_infer_output_shape(infer, 0);
  *output = *tv_infer_shape(infer, first);
  int axis = 0;
  TV_TRY(tv_infer_axis(infer, output->rank, &axis));
  output->dims[axis] = tv_dim_of(0);
  for (int input = 0; input < infer->input_count; input++) {
    if (!join_shape(infer->dims, tv_infer_shape(infer, input), axis, output)) {
      return tv_fail(TV_SHAPE_ERROR, "input %d has shape %s and input %d has %s, but only axis %d may differ",
                     first, tv_shape_phrase(tv_infer_shape(infer, first)).text, input,
                     tv_shape_phrase(tv_infer_shape(infer, input)).text, axis);
    }
  }
  return tv_infer_check_overflow(infer);
}

static void track_concat(const tv_infer *infer, int output, tv_dim *out_elements) {
  tv_tensor whole;
  if (!tv_fact_describe(&infer->outputs[output], &whole) || tv_tensor_count(&whole) == 0) {
    return;
  }
  const int axis = tv_node_axis(infer->node, whole.rank);
  const int64_t rows = tv_dims_product(whole.dims, 0, axis);
  const int64_t inner = tv_dims_product(whole.dims, axis + 1, whole.rank);
  int64_t next = 0;
  for (int64_t row = 0; row < rows; row++) {
    for (int input = 0; input < infer->input_count; input++) {
      const tv_dim size = tv_shape_dim(tv_infer_shape(infer, input), axis);
      if (!tv_dim_is_known(size)) {
        return;
      }
      const int64_t length = size.value * inner;
      for (int64_t index = 0; index < length; index++) {
        out_elements[next++] = tv_fact_element(infer->inputs[input], row * length + index);
      }
    }
  }
}

#define BOUNDS(name, flags) TV_PORT(name, TV_INDICES, 'I', TV_SHAPING | (flags))

static const char slice_summary[] = "Takes a range of each of some axes.";
static const char split_summary[] = "Cuts a tensor into parts along an axis.";

static const tv_op ops[] = {
    {.name = "Slice",
     .since = 1,
     .summary = slice_summary,
     .inputs = TV_PORTS(TV_PORT("data", TV_CLASSIC_BEFORE_13, 'T', 0)),
     .outputs = TV_PORTS(TV_PORT("output", TV_CLASSIC_BEFORE_13, 'T', 0)),
     .attributes =
         TV_ATTRIBUTES({TV_REQUIRED("starts", INTS)}, {TV_REQUIRED("ends", INTS)}, {TV_MAYBE("axes", INTS)}),
     .infer = infer_slice,
     .track = track_slice},
    {.name = "Slice",
     .since = 10,
     .summary = slice_summary,
     .inputs = TV_PORTS(TV_PORT("data", TV_CLASSIC, 'T', 0), BOUNDS("starts", 0), BOUNDS("ends", 0),
                        BOUNDS("axes", TV_OPTIONAL), BOUNDS("steps", TV_OPTIONAL)),
     .outputs = TV_PORTS(TV_PORT("output", TV_CLASSIC, 'T', 0)),
     .infer = infer_slice,
     .track = track_slice},
    {.name = "Split",
     .since = 2,
     .summary = split_summary,
     .inputs = TV_PORTS(TV_PORT("input", TV_CLASSIC_BEFORE_13, 'T', 0)),
     .outputs = TV_PORTS(TV_PORT("outputs", TV_CLASSIC_BEFORE_13, 'T', TV_VARIADIC)),
     .attributes = TV_ATTRIBUTES({TV_INT("axis", 0)}, {TV_MAYBE("split", INTS)}),
     .infer = infer_split,
     .track = track_split},
    {.name = "Split",
     .since = 13,
     .summary = split_summary,
     .inputs = TV_PORTS(TV_PORT("input", TV_CLASSIC, 'T', 0),
                        TV_PORT("split", TV_ONLY(TV_INT64), 0, TV_SHAPING | TV_OPTIONAL)),
     .outputs = TV_PORTS(TV_PORT("outputs", TV_CLASSIC, 'T', TV_VARIADIC)),
     .attributes = TV_ATTRIBUTES({TV_INT("axis", 0)}, {TV_MAYBE("num_outputs", INT), .since = 18}),
     .infer = infer_split,
     .track = track_split},
    {.name = "Concat",
     .since = 4,
     .summary = "Joins tensors along an axis.",
     .inputs = TV_PORTS(TV_PORT("inputs", TV_CLASSIC, 'T', TV_VARIADIC)),
     .outputs = TV_PORTS(TV_PORT("concat_result", TV_CLASSIC, 'T', 0)),
     .attributes = TV_ATTRIBUTES({TV_REQUIRED("axis", INT)}),
     .infer = infer_concat,
     .track = track_concat},
};

TV_DEFINE_OPS(slice, ops);
