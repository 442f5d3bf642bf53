// Operators that make a tensor out of attributes, sizes or a few scalars.
#include "ops/generator.h"

#include <inttypes.h>
#include <math.h>

#include "base/checked.h"
#include "ops/movement.h"
#include "ops/registry.h"

static tv_tensor describe_items(tv_dtype dtype, int rank, int64_t count, const void *data) {
  return (tv_tensor){.dtype = dtype, .rank = rank, .data = (void *)data, .dims = {count}, .strides = {1}};
}

void tv_attribute_describe(const tv_attribute *value, tv_tensor *out_tensor) {
  switch (value->type) {
    case TV_ATTRIBUTE_INT:
      *out_tensor = describe_items(TV_INT64, 0, 1, &value->integer);
      break;
    case TV_ATTRIBUTE_INTS:
      *out_tensor = describe_items(TV_INT64, 1, value->count, value->integers);
      break;
    case TV_ATTRIBUTE_FLOAT:
      *out_tensor = describe_items(TV_FLOAT32, 0, 1, &value->number);
      break;
    case TV_ATTRIBUTE_FLOATS:
      *out_tensor = describe_items(TV_FLOAT32, 1, value->count, value->numbers);
      break;
    case TV_ATTRIBUTE_STRING:
      *out_tensor = describe_items(TV_STRING, 0, 1, NULL);
      break;
    case TV_ATTRIBUTE_STRINGS:
      *out_tensor = describe_items(TV_STRING, 1, value->count, (const void *)value->strings);
      break;
    default:
      *out_tensor = value->tensor->tensor;
  }
}

// Describes what a Constant node, which inference has accepted, holds. For `value` and `sparse_value` this
// has data only if the constant is resident, and for `value_string` it has none.
static const tv_attribute *describe_constant(const tv_node *node, tv_tensor *out_tensor) {
  tv_attribute_describe(&node->attributes.items[0], out_tensor);
  return &node->attributes.items[0];
}

static tv_status infer_constant(tv_infer *infer) {
  if (infer->node->attributes.count != 1) {
    return tv_fail(TV_MODEL_ERROR, "exactly one attribute must give the value, but there are %zu",
                   infer->node->attributes.count);
  }
  tv_tensor tensor;
  const tv_attribute *value = describe_constant(infer->node, &tensor);
  infer->outputs[0].type.dtype = tensor.dtype;
  tv_shape_set_known(tv_infer_output_shape(infer, 0), tensor.rank, tensor.dims);
  if (value->type == TV_ATTRIBUTE_TENSOR && tensor.data) {
    infer->outputs[0].data = &value->tensor->tensor;
  }
  return TV_OK;
}

static void track_constant(const tv_infer *infer, int output, tv_dim *out_elements) {
  (void)output;
  tv_tensor tensor;
  describe_constant(infer->node, &tensor);
  tv_fact fact;
  tv_fact_from_tensor(&fact, &tensor);
  for (int64_t index = 0; index < tv_tensor_count(&tensor); index++) {
    out_elements[index] = tv_fact_element(&fact, index);
  }
}

static tv_status infer_constant_of_shape(tv_infer *infer) {
  const tv_attribute *value = tv_node_attribute(infer->node, "value");
  const tv_tensor *filler = value ? &value->tensor->tensor : NULL;
  if (filler && (tv_tensor_count(filler) != 1 || filler->dtype == TV_STRING)) {
    return tv_fail(TV_MODEL_ERROR, "attribute 'value' must hold one number, but is %s",
                   tv_tensor_phrase(filler).text);
  }
  infer->outputs[0].type.dtype = filler ? filler->dtype : TV_FLOAT32;
  return tv_infer_spelled_shape(infer, 0, tv_infer_output_shape(infer, 0));
}

static void track_constant_of_shape(const tv_infer *infer, int output, tv_dim *out_elements) {
  tv_fact filler;
  tv_fact_from_tensor(&filler, &tv_node_attribute(infer->node, "value")->tensor->tensor);
  for (int64_t index = 0; index < tv_fact_count(&infer->outputs[output]); index++) {
    out_elements[index] = tv_fact_element(&filler, 0);
  }
}

static int clamp_axis(int64_t axis, int rank) {
  return (int)tv_clamp(axis < 0 ? axis + rank : axis, 0, rank);
}

void tv_shape_node_span(const tv_node *node, int rank, int *out_begin, int *out_end) {
  const tv_attribute *end = tv_node_attribute(node, "end");
  *out_begin = clamp_axis(tv_node_int(node, "start"), rank);
  *out_end = (int)tv_max(end ? clamp_axis(end->integer, rank) : rank, *out_begin);
}

static tv_status infer_shape(tv_infer *infer) {
  tv_shape *output = tv_infer_output_shape(infer, 0);
  TV_TRY(tv_shape_set_unknown(output, 1));
  if (tv_shape_has_rank(tv_infer_shape(infer, 0))) {
    int begin = 0;
    int end = 0;
    tv_shape_node_span(infer->node, tv_infer_shape(infer, 0)->rank, &begin, &end);
    output->dims[0] = tv_dim_of(end - begin);
  }
  return TV_OK;
}

static void track_shape(const tv_infer *infer, int output, tv_dim *out_elements) {
  (void)output;
  const tv_shape *input = tv_infer_shape(infer, 0);
  int begin = 0;
  int end = 0;
  tv_shape_node_span(infer->node, input->rank, &begin, &end);
  for (int axis = begin; axis < end; axis++) {
    out_elements[axis - begin] = input->dims[axis];
  }
}

static tv_status infer_size(tv_infer *infer) {
  tv_infer_output_shape(infer, 0)->rank = 0;
  return TV_OK;
}

static void track_size(const tv_infer *infer, int output, tv_dim *out_elements) {
  (void)output;
  const tv_shape *input = tv_infer_shape(infer, 0);
  if (tv_shape_has_rank(input)) {
    out_elements[0] = tv_shape_product(infer->dims, input, 0, input->rank);
  }
}

static tv_status count_float_range(const tv_infer *infer, tv_dim *out_count) {
  double values[3];
  for (int input = 0; input < 3; input++) {
    if (!infer->inputs[input]->data) {
      return TV_OK;
    }
    values[input] = tv_tensor_get_float(infer->inputs[input]->data, 0);
  }
  const double count = ceil((values[1] - values[0]) / values[2]);
  if (values[2] == 0 || !(count <= (double)TV_MAX_ELEMENTS)) {
    return tv_fail(TV_SHAPE_ERROR, "the range from %g to %g by %g has no end within reach", values[0],
                   values[1], values[2]);
  }
  *out_count = tv_dim_of(count > 0 ? (int64_t)count : 0);
  return TV_OK;
}

// The distance between two int64 always fits a uint64.
static tv_dim count_known_range(int64_t start, int64_t limit, int64_t delta) {
  if (delta > 0 ? limit <= start : limit >= start) {
    return tv_dim_of(0);
  }
  const uint64_t span = delta > 0 ? (uint64_t)limit - (uint64_t)start : (uint64_t)start - (uint64_t)limit;
  const uint64_t count = (span - 1) / (delta > 0 ? (uint64_t)delta : 0 - (uint64_t)delta) + 1;
  return count <= INT64_MAX ? tv_dim_of((int64_t)count) : tv_dim_unknown();
}

static tv_status count_integer_range(const tv_infer *infer, tv_dim *out_count) {
  tv_dims *dims = infer->dims;
  const tv_dim zero = tv_dim_of(0);
  const tv_dim start = tv_fact_element(infer->inputs[0], 0);
  const tv_dim limit = tv_fact_element(infer->inputs[1], 0);
  const tv_dim delta = tv_fact_element(infer->inputs[2], 0);
  if (tv_dim_is(delta, 0)) {
    return tv_fail(TV_SHAPE_ERROR, "delta is 0, so the range has no end");
  }
  if (tv_dim_is_known(start) && tv_dim_is_known(limit) && tv_dim_is_known(delta)) {
    *out_count = count_known_range(start.value, limit.value, delta.value);
  } else if (tv_dim_lower_bound(delta) >= 0) {
    *out_count = tv_dim_ceil_divide(dims, tv_dim_max(dims, tv_dim_subtract(dims, limit, start), zero), delta);
  } else if (tv_dim_upper_bound(delta) <= 0) {
    *out_count = tv_dim_ceil_divide(dims, tv_dim_max(dims, tv_dim_subtract(dims, start, limit), zero),
                                    tv_dim_subtract(dims, zero, delta));
  }
  return TV_OK;
}

static tv_status infer_range(tv_infer *infer) {
  for (int input = 0; input < 3; input++) {
    TV_TRY(tv_infer_check_scalar(infer, input));
  }
  tv_shape *output = tv_infer_output_shape(infer, 0);
  TV_TRY(tv_shape_set_unknown(output, 1));
  TV_TRY(tv_dtype_is_float(infer->inputs[0]->type.dtype) ? count_float_range(infer, &output->dims[0])
                                                         : count_integer_range(infer, &output->dims[0]));
  return tv_infer_check_overflow(infer);
}

static void track_range(const tv_infer *infer, int output, tv_dim *out_elements) {
  tv_dim next = tv_fact_element(infer->inputs[0], 0);
  for (int64_t index = 0; index < tv_fact_count(&infer->outputs[output]); index++) {
    out_elements[index] = next;
    next = tv_dim_add(infer->dims, next, tv_fact_element(infer->inputs[2], 0));
  }
}

static tv_status infer_eye_like(tv_infer *infer) {
  TV_TRY(tv_infer_check_rank(infer, 0, 2, 2));
  TV_TRY(tv_infer_dtype_attribute(infer, "dtype", infer->inputs[0]->type.dtype));
  return tv_infer_same(infer);
}

static tv_status infer_one_hot(tv_infer *infer) {
  TV_TRY(tv_infer_check_scalar(infer, 1));
  TV_TRY(tv_infer_check_rank(infer, 2, 1, 1));
  TV_TRY(tv_infer_check_dim(infer, 2, 0, tv_dim_of(2)));
  const tv_fact *given = infer->inputs[1];
  const tv_dim depth = given->data ? tv_dim_of(tv_tensor_get_int(given->data, 0)) : tv_fact_element(given, 0);
  if (tv_dim_upper_bound(depth) < 0) {
    return tv_fail(TV_SHAPE_ERROR, "depth is %s, but cannot be negative", tv_dim_phrase(depth).text);
  }
  const tv_shape *indices = tv_infer_shape(infer, 0);
  if (!tv_shape_has_rank(indices)) {
    return TV_OK;
  }
  tv_shape *output = tv_infer_output_shape(infer, 0);
  TV_TRY(tv_shape_set_unknown(output, indices->rank + 1));
  int added = 0;
  TV_TRY(tv_infer_axis(infer, output->rank, &added));
  for (int axis = 0; axis < output->rank; axis++) {
    output->dims[axis] = axis == added ? depth : indices->dims[axis - (axis > added)];
  }
  return TV_OK;
}

#define FILLERS (TV_MOVABLE & ~(TV_COMPLEXES | TV_ONLY(TV_STRING)))
#define RANGE_DTYPES (TV_FLOATS | TV_INDICES | TV_ONLY(TV_INT16))
#define PLAIN_NUMBERS (TV_INTEGERS | TV_IEEE_FLOATS)

static const char constant_summary[] = "Gives the tensor that its attribute holds.";

static const tv_op ops[] = {
    {.name = "Constant",
     .since = 1,
     .summary = constant_summary,
     .outputs = TV_PORTS(TV_PORT("output", TV_CLASSIC_BEFORE_13, 'T', 0)),
     .attributes = TV_ATTRIBUTES({TV_REQUIRED("value", TENSOR)}),
     .infer = infer_constant,
     .track = track_constant},
    {.name = "Constant",
     .since = 11,
     .summary = constant_summary,
     .outputs = TV_PORTS(TV_PORT("output", TV_MOVABLE, 'T', 0)),
     .attributes = TV_ATTRIBUTES(
         {TV_MAYBE("value", TENSOR)}, {TV_MAYBE("sparse_value", TENSOR)},
         {TV_MAYBE("value_int", INT), .since = 12}, {TV_MAYBE("value_ints", INTS), .since = 12},
         {TV_MAYBE("value_float", FLOAT), .since = 12}, {TV_MAYBE("value_floats", FLOATS), .since = 12},
         {TV_MAYBE("value_string", STRING), .since = 12}, {TV_MAYBE("value_strings", STRINGS), .since = 12}),
     .infer = infer_constant,
     .track = track_constant},
    {.name = "ConstantOfShape",
     .since = 9,
     .summary = "Fills a tensor of a given shape with one value.",
     .inputs = TV_PORTS(TV_PORT("input", TV_ONLY(TV_INT64), 0, TV_SHAPING)),
     .outputs = TV_PORTS(TV_PORT("output", FILLERS, 'T', 0)),
     .attributes = TV_ATTRIBUTES({TV_MAYBE("value", TENSOR)}),
     .infer = infer_constant_of_shape,
     .track = track_constant_of_shape},
    {.name = "Shape",
     .since = 1,
     .summary = "Lists a tensor's sizes.",
     .inputs = TV_PORTS(TV_PORT("data", TV_MOVABLE, 'T', TV_SHAPE_ONLY)),
     .outputs = TV_PORTS(TV_PORT("shape", TV_ONLY(TV_INT64), 0, 0)),
     .attributes = TV_ATTRIBUTES({TV_INT("start", 0), .since = 15}, {TV_MAYBE("end", INT), .since = 15}),
     .infer = infer_shape,
     .track = track_shape},
    {.name = "Size",
     .since = 1,
     .summary = "Counts a tensor's elements.",
     .inputs = TV_PORTS(TV_PORT("data", TV_MOVABLE, 'T', TV_SHAPE_ONLY)),
     .outputs = TV_PORTS(TV_PORT("size", TV_ONLY(TV_INT64), 0, 0)),
     .infer = infer_size,
     .track = track_size},
    {.name = "Range",
     .since = 11,
     .summary = "Counts from `start` towards `limit` in steps of `delta`.",
     .inputs = TV_PORTS(TV_PORT("start", RANGE_DTYPES, 'T', TV_SHAPING),
                        TV_PORT("limit", RANGE_DTYPES, 'T', TV_SHAPING),
                        TV_PORT("delta", RANGE_DTYPES, 'T', TV_SHAPING)),
     .outputs = TV_PORTS(TV_PORT("output", RANGE_DTYPES, 'T', 0)),
     .attributes = TV_ATTRIBUTES({TV_INT("stash_type", 1), .since = 27}),
     .flags = TV_OP_SENSITIVE,
     .infer = infer_range,
     .track = track_range},
    {.name = "EyeLike",
     .since = 9,
     .summary = "Makes a matrix with ones on one diagonal and zeros elsewhere.",
     .inputs = TV_PORTS(TV_PORT("input", TV_NUMBERS | TV_ONLY(TV_BOOL), 'T', TV_SHAPE_ONLY)),
     .outputs = TV_PORTS(TV_PORT("output", TV_NUMBERS | TV_ONLY(TV_BOOL), 'U', 0)),
     .attributes = TV_ATTRIBUTES({TV_MAYBE("dtype", INT)}, {TV_INT("k", 0)}),
     .infer = infer_eye_like},
    {.name = "OneHot",
     .since = 9,
     .summary = "Adds an axis that is `values[1]` at each index and `values[0]` elsewhere.",
     .inputs =
         TV_PORTS(TV_PORT("indices", PLAIN_NUMBERS, 'I', 0), TV_PORT("depth", PLAIN_NUMBERS, 'D', TV_SHAPING),
                  TV_PORT("values", TV_CLASSIC, 'T', 0)),
     .outputs = TV_PORTS(TV_PORT("output", TV_CLASSIC, 'T', 0)),
     .attributes = TV_ATTRIBUTES({TV_INT("axis", -1)}),
     .infer = infer_one_hot},
};

TV_DEFINE_OPS(generator, ops);
