// Operators that rescale elements by statistics of their neighbours along some axes.
#include <inttypes.h>

#include "ops/movement.h"
#include "ops/registry.h"

static tv_status infer_along_axis(tv_infer *infer) {
  const tv_shape *input = tv_infer_shape(infer, 0);
  int axis = 0;
  if (tv_shape_has_rank(input)) {
    TV_TRY(tv_infer_axis(infer, input->rank, &axis));
  }
  return tv_infer_same(infer);
}

// Refuses an input, if present, that certainly does not broadcast to the first one's shape.
static tv_status check_broadcasts_to_first(const tv_infer *infer, int input) {
  const tv_shape *first = tv_infer_shape(infer, 0);
  if (tv_infer_input(infer, input) == NULL || !tv_shape_has_rank(first)) {
    return TV_OK;
  }
  const tv_shape *shape = tv_infer_shape(infer, input);
  bool fits = shape->rank <= first->rank;
  for (int place = 1; fits && place <= shape->rank; place++) {
    const tv_dim size = tv_shape_dim(shape, -place);
    fits = tv_dim_is(size, 1) || !tv_dim_is_known(size) || !tv_dim_differ(size, tv_shape_dim(first, -place));
  }
  if (!fits) {
    return tv_fail(TV_SHAPE_ERROR, "input '%s' has shape %s, which does not broadcast to X's shape %s",
                   tv_op_input(infer->node->op, input)->name, tv_shape_phrase(shape).text,
                   tv_shape_phrase(first).text);
  }
  return TV_OK;
}

static tv_status infer_layer_norm(tv_infer *infer) {
  TV_TRY(infer_along_axis(infer));
  TV_TRY(check_broadcasts_to_first(infer, 1));
  TV_TRY(check_broadcasts_to_first(infer, 2));
  for (int output = 1; output < infer->output_count; output++) {
    tv_type *statistic = &infer->outputs[output].type;
    statistic->dtype = tv_node_int(infer->node, "stash_type") == TV_BFLOAT16 ? TV_BFLOAT16 : TV_FLOAT32;
    for (int axis = 0; axis < statistic->shape.rank; axis++) {
      if (axis >= tv_node_axis(infer->node, statistic->shape.rank)) {
        statistic->shape.dims[axis] = tv_dim_of(1);
      }
    }
  }
  return TV_OK;
}

static tv_status check_vectors(const tv_infer *infer, tv_dim length) {
  for (int input = 1; input < infer->input_count; input++) {
    TV_TRY(tv_infer_check_rank(infer, input, 1, 1));
    TV_TRY(tv_infer_check_dim(infer, input, 0, length));
  }
  return TV_OK;
}

// With spatial = 0, each element of a sample has its own parameters.
static tv_status check_per_element(const tv_infer *infer) {
  const tv_shape *x = tv_infer_shape(infer, 0);
  for (int input = 1; input < infer->input_count && x->rank > 1; input++) {
    TV_TRY(tv_infer_check_rank(infer, input, x->rank - 1, x->rank - 1));
    for (int axis = 1; axis < x->rank; axis++) {
      TV_TRY(tv_infer_check_dim(infer, input, axis - 1, x->dims[axis]));
    }
  }
  return TV_OK;
}

static tv_status infer_batch_norm(tv_infer *infer) {
  const tv_shape *x = tv_infer_shape(infer, 0);
  const tv_attribute *spatial = tv_node_attribute(infer->node, "spatial");
  const tv_attribute *training = tv_node_attribute(infer->node, "training_mode");
  TV_TRY(tv_infer_check_rank(infer, 0, 1, TV_MAX_RANK));
  if (spatial != NULL && spatial->integer == 0 && x->rank != 1) {
    TV_TRY(check_per_element(infer));
  } else {
    TV_TRY(check_vectors(infer, x->rank == 1 ? tv_dim_of(1) : tv_shape_dim(x, 1)));
  }
  *tv_infer_output_shape(infer, 0) = *x;
  for (int output = 1; output < infer->output_count; output++) {
    if (training != NULL && training->integer == 0 && infer->node->outputs[output] != NULL) {
      return tv_fail(TV_MODEL_ERROR, "the running mean and variance are outputs only with training_mode=1");
    }
    *tv_infer_output_shape(infer, output) = *tv_infer_shape(infer, 3);
  }
  return TV_OK;
}

static tv_status infer_instance_norm(tv_infer *infer) {
  TV_TRY(tv_infer_check_rank(infer, 0, 2, TV_MAX_RANK));
  TV_TRY(check_vectors(infer, tv_shape_dim(tv_infer_shape(infer, 0), 1)));
  return tv_infer_same(infer);
}

static tv_status infer_group_norm(tv_infer *infer) {
  const int64_t groups = tv_node_int(infer->node, "num_groups");
  const tv_dim channels = tv_shape_dim(tv_infer_shape(infer, 0), 1);
  TV_TRY(tv_infer_check_rank(infer, 0, 2, TV_MAX_RANK));
  if (groups < 1 || (tv_dim_is_known(channels) && channels.value % groups != 0)) {
    return tv_fail(TV_SHAPE_ERROR, "%s channels cannot be split into %" PRId64 " groups",
                   tv_dim_phrase(channels).text, groups);
  }
  TV_TRY(check_vectors(infer, infer->node->op->since < 21 ? tv_dim_of(groups) : channels));
  return tv_infer_same(infer);
}

static tv_status infer_local_response(tv_infer *infer) {
  const int64_t size = tv_node_int(infer->node, "size");
  if (size < 1) {
    return tv_fail(TV_MODEL_ERROR, "size is %" PRId64 ", but must be 1 or more", size);
  }
  TV_TRY(tv_infer_check_rank(infer, 0, 2, TV_MAX_RANK));
  return tv_infer_same(infer);
}

static tv_status infer_mean_variance(tv_infer *infer) {
  const tv_shape *input = tv_infer_shape(infer, 0);
  tv_int_list axes;
  uint32_t mask = 0;
  TV_TRY(tv_infer_int_list(infer, -1, "axes", &axes));
  if (tv_shape_has_rank(input)) {
    TV_TRY(tv_axes_normalize(axes.values, axes.count, input->rank, &mask));
  }
  return tv_infer_same(infer);
}

#define IEEE(name, flags) TV_PORT(name, TV_IEEE_FLOATS, 'T', flags)
#define REAL(name, group) TV_PORT(name, TV_FLOATS, group, 0)
#define STATISTIC(name) TV_PORT(name, TV_ONLY(TV_FLOAT32) | TV_ONLY(TV_BFLOAT16), 'U', TV_OPTIONAL)

// clang-format off
#define EPSILON {TV_FLOAT("epsilon", 1e-5F)}
#define MOMENTUM {TV_FLOAT("momentum", 0.9F)}
// Before opset 13 these treat `axis` and all later axes as one.
#define SOFTMAX(op, op_flags, text)                                                          \
  {.name = (op), .since = 1, .summary = (text), .flags = (op_flags),                         \
   .inputs = TV_PORTS(IEEE("input", 0)), .outputs = TV_PORTS(IEEE("output", 0)),             \
   .attributes = TV_ATTRIBUTES({TV_INT("axis", 1)}), .infer = infer_along_axis},             \
  {.name = (op), .since = 13, .summary = (text), .flags = (op_flags),                        \
   .inputs = TV_PORTS(REAL("input", 'T')), .outputs = TV_PORTS(REAL("output", 'T')),         \
   .attributes = TV_ATTRIBUTES({TV_INT("axis", -1)}), .infer = infer_along_axis}
#define BATCH_NORM(opset)                                                                    \
  .name = "BatchNormalization", .since = (opset), .flags = TV_OP_SPATIAL, .infer = infer_batch_norm, \
  .summary = "Normalises each channel by a stored mean and variance, then scales and shifts it."
#define OLD_BATCH_NORM_PORTS                                                                 \
  .inputs = TV_PORTS(IEEE("X", 0), IEEE("scale", 0), IEEE("B", 0), IEEE("mean", 0), IEEE("var", 0)), \
  .outputs = TV_PORTS(IEEE("Y", 0), IEEE("mean", TV_OPTIONAL), IEEE("var", TV_OPTIONAL),     \
                      IEEE("saved_mean", TV_OPTIONAL), IEEE("saved_var", TV_OPTIONAL))
#define GROUP_NORM(opset)                                                                    \
  .name = "GroupNormalization", .since = (opset), .flags = TV_OP_SPATIAL | TV_OP_SENSITIVE,  \
  .summary = "Normalises each sample's groups of channels, then scales and shifts them.",    \
  .inputs = TV_PORTS(REAL("X", 'T'), REAL("scale", 'T'), REAL("bias", 'T')),                 \
  .outputs = TV_PORTS(REAL("Y", 'T')), .infer = infer_group_norm
// clang-format on

static const int64_t all_but_channels[] = {0, 2, 3};

static const tv_op ops[] = {
    SOFTMAX("Softmax", TV_OP_SENSITIVE, "Takes exponentials, and scales them to sum to 1 along an axis."),
    SOFTMAX("LogSoftmax", TV_OP_SENSITIVE, "Takes the logarithm of Softmax, without losing small results."),
    SOFTMAX("Hardmax", 0, "Gives 1 for the first largest element along an axis, and 0 for the others."),
    {.name = "LayerNormalization",
     .since = 17,
     .summary = "Normalises the last axes to mean 0 and variance 1, then scales and shifts them.",
     .flags = TV_OP_SENSITIVE,
     .inputs = TV_PORTS(REAL("X", 'T'), REAL("Scale", 'T'), TV_PORT("B", TV_FLOATS, 'T', TV_OPTIONAL)),
     .outputs = TV_PORTS(REAL("Y", 'T'), STATISTIC("Mean"), STATISTIC("InvStdDev")),
     .attributes = TV_ATTRIBUTES({TV_INT("axis", -1)}, EPSILON, {TV_INT("stash_type", 1)}),
     .infer = infer_layer_norm},
    {.name = "RMSNormalization",
     .since = 23,
     .summary = "Divides the last axes by their root mean square, then scales them.",
     .flags = TV_OP_SENSITIVE,
     .inputs = TV_PORTS(REAL("X", 'T'), REAL("scale", 'V')),
     .outputs = TV_PORTS(REAL("Y", 'V')),
     .attributes = TV_ATTRIBUTES({TV_INT("axis", -1)}, EPSILON, {TV_INT("stash_type", 1)}),
     .infer = infer_layer_norm},
    {BATCH_NORM(6), OLD_BATCH_NORM_PORTS,
     .attributes = TV_ATTRIBUTES(EPSILON, MOMENTUM, {TV_INT("spatial", 1)}, {TV_INT("is_test", 0)})},
    {BATCH_NORM(7), OLD_BATCH_NORM_PORTS,
     .attributes = TV_ATTRIBUTES(EPSILON, MOMENTUM, {TV_INT("spatial", 1)})},
    {BATCH_NORM(9), OLD_BATCH_NORM_PORTS, .attributes = TV_ATTRIBUTES(EPSILON, MOMENTUM)},
    {BATCH_NORM(14),
     .inputs = TV_PORTS(REAL("X", 'T'), REAL("scale", 'S'), REAL("B", 'S'), REAL("input_mean", 'U'),
                        REAL("input_var", 'U')),
     .outputs = TV_PORTS(REAL("Y", 'T'), TV_PORT("running_mean", TV_FLOATS, 'U', TV_OPTIONAL),
                         TV_PORT("running_var", TV_FLOATS, 'U', TV_OPTIONAL)),
     .attributes = TV_ATTRIBUTES(EPSILON, MOMENTUM, {TV_INT("training_mode", 0), .choices = "0|1"})},
    {.name = "InstanceNormalization",
     .since = 6,
     .summary = "Normalises each channel of each sample, then scales and shifts it.",
     .flags = TV_OP_SPATIAL | TV_OP_SENSITIVE,
     .inputs = TV_PORTS(REAL("input", 'T'), REAL("scale", 'T'), REAL("B", 'T')),
     .outputs = TV_PORTS(REAL("output", 'T')),
     .attributes = TV_ATTRIBUTES(EPSILON),
     .infer = infer_instance_norm},
    {GROUP_NORM(18), .attributes = TV_ATTRIBUTES(EPSILON, {TV_REQUIRED("num_groups", INT)})},
    {GROUP_NORM(21),
     .attributes = TV_ATTRIBUTES(EPSILON, {TV_REQUIRED("num_groups", INT)}, {TV_INT("stash_type", 1)})},
    {.name = "LRN",
     .since = 1,
     .summary = "Divides each element by a power of the energy in the neighbouring channels.",
     .flags = TV_OP_SPATIAL | TV_OP_SENSITIVE,
     .inputs = TV_PORTS(REAL("X", 'T')),
     .outputs = TV_PORTS(REAL("Y", 'T')),
     .attributes = TV_ATTRIBUTES({TV_FLOAT("alpha", 1e-4F)}, {TV_FLOAT("beta", 0.75F)},
                                 {TV_FLOAT("bias", 1.0F)}, {TV_REQUIRED("size", INT)}),
     .infer = infer_local_response},
    {.name = "LpNormalization",
     .since = 1,
     .summary = "Divides by the 1-norm or the 2-norm along an axis.",
     .flags = TV_OP_SENSITIVE,
     .inputs = TV_PORTS(REAL("input", 'T')),
     .outputs = TV_PORTS(REAL("output", 'T')),
     .attributes = TV_ATTRIBUTES({TV_INT("axis", -1)}, {TV_INT("p", 2), .choices = "1|2"}),
     .infer = infer_along_axis},
    {.name = "MeanVarianceNormalization",
     .since = 9,
     .summary = "Normalises some axes to mean 0 and variance 1.",
     .flags = TV_OP_SENSITIVE,
     .inputs = TV_PORTS(REAL("X", 'T')),
     .outputs = TV_PORTS(REAL("Y", 'T')),
     .attributes = TV_ATTRIBUTES(
         {.value = {.name = "axes", .type = TV_ATTRIBUTE_INTS, .count = 3, .integers = all_but_channels},
          .has_default = true},
         {TV_FLOAT("epsilon", 1e-9F), .since = 29}),
     .infer = infer_mean_variance},
};

TV_DEFINE_OPS(normalization, ops);
