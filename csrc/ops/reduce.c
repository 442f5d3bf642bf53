// Operators that reduce axes to one element.
#include "ops/reduce.h"

#include "ops/movement.h"
#include "ops/registry.h"

// Without the axes, only the rank may be known, and the sizes that are 1 either way.
static tv_status infer_unknown_axes(const tv_shape *input, int axis_count, bool keep_dims, tv_shape *output) {
  if (!tv_shape_has_rank(input) || (!keep_dims && axis_count < 0)) {
    return TV_OK;
  }
  if (axis_count > input->rank) {
    return tv_fail(TV_SHAPE_ERROR, "axes has %d items, but the input has shape %s", axis_count,
                   tv_shape_phrase(input).text);
  }
  TV_TRY(tv_shape_set_unknown(output, keep_dims ? input->rank : input->rank - axis_count));
  for (int axis = 0; keep_dims && axis < input->rank; axis++) {
    if (tv_dim_is(input->dims[axis], 1)) {
      output->dims[axis] = input->dims[axis];
    }
  }
  return TV_OK;
}

static tv_status infer_reduce(tv_infer *infer) {
  const bool keep_dims = tv_node_int(infer->node, "keepdims") != 0;
  tv_int_list axes;
  TV_TRY(tv_infer_int_list(infer, 1, "axes", &axes));
  if (!axes.known) {
    return infer_unknown_axes(tv_infer_shape(infer, 0), axes.count, keep_dims,
                              tv_infer_output_shape(infer, 0));
  }
  const tv_reduction reduction = {.axes = axes.values,
                                  .axis_count = axes.count,
                                  .keep_dims = keep_dims,
                                  .empty_means_none = tv_node_int(infer->node, "noop_with_empty_axes") != 0};
  return tv_shape_reduce(tv_infer_shape(infer, 0), &reduction, tv_infer_output_shape(infer, 0));
}

uint32_t tv_reduced_axes(const tv_infer *infer) {
  const int rank = tv_infer_shape(infer, 0)->rank;
  const uint32_t all = (1U << rank) - 1;
  if (infer->node->op->flags & TV_OP_SPATIAL) {
    return all & ~3U;
  }
  tv_int_list axes = {0};
  tv_status_free(tv_infer_int_list(infer, 1, "axes", &axes));  // Inference has accepted them.
  uint32_t mask = 0;
  for (int index = 0; index < axes.count; index++) {
    mask |= 1U << (axes.values[index] < 0 ? axes.values[index] + rank : axes.values[index]);
  }
  return axes.count > 0 || tv_node_int(infer->node, "noop_with_empty_axes") ? mask : all;
}

// Follows a reduction of all elements, as in the product of a shape.
static void track_all(const tv_infer *infer, tv_dim (*combine)(tv_dims *, tv_dim, tv_dim),
                      tv_dim *out_elements) {
  const int64_t count = tv_fact_count(infer->inputs[0]);
  if (count < 1 || count > TV_MAX_TRACKED || tv_fact_count(&infer->outputs[0]) != 1 ||
      infer->outputs[0].type.dtype != TV_INT64) {
    return;
  }
  out_elements[0] = tv_fact_element(infer->inputs[0], 0);
  for (int64_t index = 1; index < count; index++) {
    out_elements[0] = combine(infer->dims, out_elements[0], tv_fact_element(infer->inputs[0], index));
  }
}

#define DEFINE_TRACK(name, combine)                                           \
  static void name(const tv_infer *infer, int output, tv_dim *out_elements) { \
    (void)output;                                                             \
    track_all(infer, combine, out_elements);                                  \
  }

DEFINE_TRACK(track_sum, tv_dim_add)
DEFINE_TRACK(track_product, tv_dim_multiply)
DEFINE_TRACK(track_max, tv_dim_max)
DEFINE_TRACK(track_min, tv_dim_min)

static tv_status infer_arg(tv_infer *infer) {
  const tv_shape *input = tv_infer_shape(infer, 0);
  const int64_t axis = tv_node_int(infer->node, "axis");
  const tv_reduction reduction = {
      .axes = &axis, .axis_count = 1, .keep_dims = tv_node_int(infer->node, "keepdims") != 0};
  tv_shape *output = tv_infer_output_shape(infer, 0);
  TV_TRY(tv_shape_reduce(input, &reduction, output));
  if (tv_shape_has_rank(input) && tv_dim_is(tv_shape_dim(input, (int)axis), 0) &&
      tv_fact_count(&infer->outputs[0]) > 0) {
    return tv_fail(TV_SHAPE_ERROR, "axis %d of %s is empty, so it has no element to choose", (int)axis,
                   tv_shape_phrase(input).text);
  }
  return TV_OK;
}

#define SUMMABLE (TV_FLOATS | TV_INDICES | TV_ONLY(TV_UINT32) | TV_ONLY(TV_UINT64))
#define ORDERED (SUMMABLE | TV_ONLY(TV_INT8) | TV_ONLY(TV_UINT8))

// Each takes its axes as an attribute at first, and from some opset on as an input.
// clang-format off
#define KEEP {TV_INT("keepdims", 1), .choices = "0|1"}
#define REDUCE(op, input_since, dtypes, later_dtypes, op_flags, tracker, text)                         \
  {.name = (op), .since = 1, .summary = (text), .flags = (op_flags),                                   \
   .inputs = TV_PORTS(TV_PORT("data", dtypes, 'T', 0)),                                                \
   .outputs = TV_PORTS(TV_PORT("reduced", dtypes, 'T', 0)),                                            \
   .attributes = TV_ATTRIBUTES({TV_MAYBE("axes", INTS)}, KEEP),                                        \
   .infer = infer_reduce, .track = (tracker)},                                                         \
  {.name = (op), .since = (input_since), .summary = (text), .flags = (op_flags),                       \
   .inputs = TV_PORTS(TV_PORT("data", later_dtypes, 'T', 0),                                           \
                      TV_PORT("axes", TV_ONLY(TV_INT64), 0, TV_OPTIONAL | TV_SHAPING)),                \
   .outputs = TV_PORTS(TV_PORT("reduced", later_dtypes, 'T', 0)),                                      \
   .attributes = TV_ATTRIBUTES(KEEP, {TV_INT("noop_with_empty_axes", 0), .choices = "0|1"}),           \
   .infer = infer_reduce, .track = (tracker)}
#define SUM_OF(op, text) REDUCE(op, 18, SUMMABLE, SUMMABLE, TV_OP_SENSITIVE, NULL, text)
#define ARG(op, text)                                                                                  \
  {.name = (op), .since = 1, .summary = (text),                                                        \
   .inputs = TV_PORTS(TV_PORT("data", TV_NUMBERS, 'T', 0)),                                            \
   .outputs = TV_PORTS(TV_PORT("reduced", TV_ONLY(TV_INT64), 0, 0)),                                   \
   .attributes = TV_ATTRIBUTES({TV_INT("axis", 0)}, KEEP,                                              \
                               {TV_INT("select_last_index", 0), .since = 12}),                         \
   .infer = infer_arg}
// clang-format on

static const tv_op ops[] = {
    REDUCE("ReduceSum", 13, SUMMABLE & ~TV_ONLY(TV_BFLOAT16), SUMMABLE, TV_OP_SENSITIVE, track_sum,
           "Sums along axes."),
    REDUCE("ReduceProd", 18, SUMMABLE, SUMMABLE, TV_OP_SENSITIVE, track_product, "Multiplies along axes."),
    REDUCE("ReduceMax", 18, ORDERED, ORDERED | TV_ONLY(TV_BOOL), 0, track_max,
           "Takes the largest element along axes."),
    REDUCE("ReduceMin", 18, ORDERED, ORDERED | TV_ONLY(TV_BOOL), 0, track_min,
           "Takes the smallest element along axes."),
    SUM_OF("ReduceMean", "Takes the mean along axes."),
    SUM_OF("ReduceL1", "Sums the magnitudes along axes."),
    SUM_OF("ReduceL2", "Takes the Euclidean norm along axes."),
    SUM_OF("ReduceSumSquare", "Sums the squares along axes."),
    SUM_OF("ReduceLogSum", "Takes the logarithm of the sum along axes."),
    SUM_OF("ReduceLogSumExp", "Takes the logarithm of the sum of the exponentials along axes."),
    ARG("ArgMax", "Finds the position of the largest element along an axis."),
    ARG("ArgMin", "Finds the position of the smallest element along an axis."),
};

TV_DEFINE_OPS(reduce, ops);
