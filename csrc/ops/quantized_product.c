#include "ops/quantized_product.h"

#include "ops/attention.h"
#include "ops/conv.h"
#include "ops/fused.h"
#include "ops/matmul.h"
#include "ops/registry.h"

int tv_quantized_position(const tv_node *node, tv_quantized_role role) {
  if (node->op->outputs[0].dtypes != TV_ONLY(TV_INT32)) {
    return (int)role;
  }
  switch (role) {
    case TV_QUANTIZED_X:
      return 0;
    case TV_QUANTIZED_W:
      return 1;
    case TV_QUANTIZED_X_ZERO_POINT:
      return 2;
    case TV_QUANTIZED_W_ZERO_POINT:
      return 3;
    default:
      return TV_QUANTIZED_ROLE_COUNT;
  }
}

tv_quantized_sum tv_quantized_sum_of(const tv_node *node) {
  return (tv_quantized_sum){tv_node_float(node, "sum_scale"),
                            tv_node_float(node, "sum_low"),
                            tv_node_float(node, "sum_high"),
                            tv_node_float(node, "residual_scale"),
                            tv_node_float(node, "residual_zero_point"),
                            tv_node_float(node, "product_scale"),
                            tv_node_float(node, "product_low"),
                            tv_node_float(node, "product_high")};
}

bool tv_quantized_is_conv(const tv_node *node) {
  return tv_op_attribute(node->op, "group") != NULL;
}

static const tv_fact *fact_of(const tv_infer *infer, tv_quantized_role role) {
  return tv_infer_input(infer, tv_quantized_position(infer->node, role));
}

// One number, or one for each index of `varying`, which counts from the end of `shape`: as a vector, or if
// `stacked`, in a tensor that broadcasts to that shape.
static tv_status check_parameter(const tv_infer *infer, tv_quantized_role role, const tv_shape *shape,
                                 int varying, bool stacked) {
  const tv_fact *fact = fact_of(infer, role);
  const int input = tv_quantized_position(infer->node, role);
  if (fact == NULL || !tv_shape_has_rank(shape) || tv_fact_count(fact) < 0 || tv_fact_count(fact) == 1) {
    return TV_OK;
  }
  const tv_shape *own = &fact->type.shape;
  if (shape->rank < 2) {
    return tv_infer_check_scalar(infer, input);
  }
  TV_TRY(tv_infer_check_rank(infer, input, 1, stacked ? shape->rank : 1));
  if (own->rank == 1) {
    return tv_infer_check_dim(infer, input, 0, tv_shape_dim(shape, varying));
  }
  for (int axis = -own->rank; axis < 0; axis++) {
    if (!tv_dim_is(tv_shape_dim(own, axis), 1)) {
      TV_TRY(tv_infer_check_dim(infer, input, axis,
                                axis >= -2 && axis != varying ? tv_dim_of(1) : tv_shape_dim(shape, axis)));
    }
  }
  return TV_OK;
}

// A scale is followed by its zero point.
static tv_status check_pair(const tv_infer *infer, tv_quantized_role scale, const tv_shape *shape,
                            int varying, bool stacked) {
  TV_TRY(check_parameter(infer, scale, shape, varying, stacked));
  return check_parameter(infer, scale + 1, shape, varying, stacked);
}

static tv_status check_single_pair(const tv_infer *infer, tv_quantized_role scale) {
  TV_TRY(tv_infer_check_scalar(infer, tv_quantized_position(infer->node, scale)));
  return tv_infer_check_scalar(infer, tv_quantized_position(infer->node, scale + 1));
}

static tv_status check_fused(tv_infer *infer, int channel_axis) {
  const tv_shape *result = tv_infer_output_shape(infer, 0);
  if (infer->outputs[0].type.dtype == TV_UNDEFINED && fact_of(infer, TV_QUANTIZED_Y_ZERO_POINT) == NULL) {
    infer->outputs[0].type.dtype = TV_FLOAT32;
  }
  TV_TRY(check_single_pair(infer, TV_QUANTIZED_X_SCALE));
  TV_TRY(check_single_pair(infer, TV_QUANTIZED_Y_SCALE));
  TV_TRY(tv_infer_check_dim(infer, TV_QUANTIZED_SHIFT, 0, tv_shape_dim(result, channel_axis)));
  TV_TRY(tv_infer_check_shape(infer, TV_QUANTIZED_OFFSETS,
                              &(tv_shape){1, {tv_shape_dim(result, channel_axis)}}));
  TV_TRY(tv_infer_check_shape(infer, TV_QUANTIZED_TABLE, &(tv_shape){1, {tv_dim_of(UINT8_MAX + 1)}}));
  for (int axis = 0; axis < result->rank; axis++) {
    TV_TRY(tv_infer_check_dim(infer, TV_QUANTIZED_RESIDUAL, axis, result->dims[axis]));
  }
  return TV_OK;
}

static tv_status infer_conv(tv_infer *infer) {
  const tv_shape *w = &fact_of(infer, TV_QUANTIZED_W)->type.shape;
  TV_TRY(tv_conv_infer(infer, tv_quantized_position(infer->node, TV_QUANTIZED_W), TV_QUANTIZED_BIAS, false));
  TV_TRY(check_pair(infer, TV_QUANTIZED_W_SCALE, w, 0, false));
  return check_fused(infer, 1);
}

static tv_status infer_matmul(tv_infer *infer) {
  const tv_shape *x = tv_infer_shape(infer, 0);
  const tv_shape *w = &fact_of(infer, TV_QUANTIZED_W)->type.shape;
  tv_shape *y = tv_infer_output_shape(infer, 0);
  TV_TRY(tv_shape_of_matmul(infer->dims, x, w, y));
  TV_TRY(check_pair(infer, TV_QUANTIZED_X_SCALE, x, -2, true));
  TV_TRY(check_pair(infer, TV_QUANTIZED_W_SCALE, w, -1, true));
  return check_pair(infer, TV_QUANTIZED_Y_SCALE, x, -2, true);
}

static tv_status check_parts(const tv_node *node, tv_dim columns) {
  const tv_floats parts = tv_node_floats(node, "parts");
  bool valid =
      parts.count % TV_ROUNDING_NUMBERS == 0 && parts.count / TV_ROUNDING_NUMBERS < TV_QUANTIZED_MAX_PARTS;
  float earlier = 0;
  for (int64_t index = 0; valid && index < parts.count; index += TV_ROUNDING_NUMBERS) {
    const float unit = parts.items[index + TV_ROUNDING_FIRST_UNIT];
    const float zero_point = parts.items[index + TV_ROUNDING_Y_ZERO_POINT];
    valid = unit >= earlier + 1 && tv_dim_is_known(columns) &&
            unit * TV_QUANTIZED_PART_UNIT < (float)columns.value && zero_point >= INT8_MIN &&
            zero_point <= UINT8_MAX;
    earlier = unit;
  }
  return valid ? TV_OK : tv_fail(TV_MODEL_ERROR, "'parts' does not describe ranges of its columns");
}

static tv_status infer_fused_matmul(tv_infer *infer) {
  tv_shape w = *tv_infer_shape(infer, TV_QUANTIZED_W);
  const bool transposed = tv_node_int(infer->node, "transB") != 0;
  TV_TRY(tv_infer_check_rank(infer, TV_QUANTIZED_W, 2, transposed ? 2 : TV_MAX_RANK));
  if (w.rank == 2 && transposed) {
    w = (tv_shape){2, {w.dims[1], w.dims[0]}};
  }
  TV_TRY(tv_shape_of_matmul(infer->dims, tv_infer_shape(infer, 0), &w, tv_infer_output_shape(infer, 0)));
  TV_TRY(check_pair(infer, TV_QUANTIZED_W_SCALE, &w, -1, false));
  TV_TRY(check_parts(infer->node, tv_shape_dim(&w, -1)));
  return check_fused(infer, -1);
}

#define BYTES (TV_ONLY(TV_INT8) | TV_ONLY(TV_UINT8))
#define FLOAT TV_ONLY(TV_FLOAT32)
#define SUMS(name) TV_PORTS(TV_PORT(name, TV_ONLY(TV_INT32), 0, 0))

// clang-format off
#define UNSCALED(x, w, x_zero_point, w_zero_point)             \
  TV_PORTS(TV_PORT(x, BYTES, 'X', 0), TV_PORT(w, BYTES, 'W', 0), \
           TV_PORT(x_zero_point, BYTES, 'X', TV_OPTIONAL), TV_PORT(w_zero_point, BYTES, 'W', TV_OPTIONAL))
#define SCALING(name, group, dtypes, scales, flags) \
  TV_PORT(name "_scale", scales, 'S', flags), TV_PORT(name "_zero_point", dtypes, group, flags)
#define SCALED(x, w, dtypes, scales, flags)                                  \
  TV_PORT(x, dtypes, 'X', 0), SCALING(x, 'X', dtypes, scales, flags),        \
  TV_PORT(w, dtypes, 'W', 0), SCALING(w, 'W', dtypes, scales, flags), SCALING("y", 'Y', dtypes, scales, flags)
#define BIAS TV_PORT("B", TV_ONLY(TV_INT32), 0, TV_OPTIONAL)
#define FUSED                                                                                          \
  .domain = TV_DOMAIN, .since = 1, .outputs = TV_PORTS(TV_PORT("y", BYTES | FLOAT, 'Y', 0)),           \
  .inputs = TV_PORTS(SCALED("x", "w", BYTES, FLOAT, TV_OPTIONAL), BIAS, TV_PORT("shift", FLOAT, 0, TV_OPTIONAL), \
                     TV_PORT("residual", FLOAT | TV_ONLY(TV_UINT8), 0, TV_OPTIONAL),                    \
                     TV_PORT("offsets", FLOAT, 0, TV_OPTIONAL), TV_PORT("table", BYTES, 'Y', TV_OPTIONAL))
#define FUSED_ATTRIBUTES                                                                               \
  TV_FUSED_ATTRIBUTES, {TV_FLOAT("sum_scale", 1.0F)}, {TV_FLOAT("sum_low", 0.0F)}, {TV_FLOAT("sum_high", 0.0F)}, \
  {TV_FLOAT("residual_scale", 1.0F)}, {TV_FLOAT("residual_zero_point", 0.0F)},                   \
  {TV_FLOAT("product_scale", 1.0F)}, {TV_FLOAT("product_low", 0.0F)}, {TV_FLOAT("product_high", 0.0F)}
// clang-format on

static const tv_op ops[] = {
    {.name = "MatMulInteger",
     .since = 10,
     .summary = "Multiplies matrices of bytes, less their zero points, exactly.",
     .inputs = UNSCALED("A", "B", "a_zero_point", "b_zero_point"),
     .outputs = SUMS("Y"),
     .infer = infer_matmul},
    {.name = "ConvInteger",
     .since = 10,
     .summary = "Convolves bytes, less their zero points, exactly.",
     .flags = TV_OP_SPATIAL,
     .inputs = UNSCALED("x", "w", "x_zero_point", "w_zero_point"),
     .outputs = SUMS("y"),
     .attributes = TV_ATTRIBUTES(TV_CONV_ATTRIBUTES),
     .infer = infer_conv},
    {.name = "QLinearMatMul",
     .since = 10,
     .summary = "Multiplies quantised matrices, and quantises the product.",
     .inputs = TV_PORTS(SCALED("a", "b", BYTES | TV_FLOAT8S, TV_FLOATS_TO_32, 0)),
     .outputs = TV_PORTS(TV_PORT("y", BYTES | TV_FLOAT8S, 'Y', 0)),
     .infer = infer_matmul},
    {.name = "QLinearConv",
     .since = 10,
     .summary = "Convolves a quantised input with quantised filters, and quantises the result.",
     .flags = TV_OP_SPATIAL,
     .inputs = TV_PORTS(SCALED("x", "w", BYTES, FLOAT, 0), BIAS),
     .outputs = TV_PORTS(TV_PORT("y", BYTES, 'Y', 0)),
     .attributes = TV_ATTRIBUTES(TV_CONV_ATTRIBUTES),
     .infer = infer_conv},
    {.name = "QuantizedConv",
     FUSED,
     .summary = "A convolution of bytes, with its rescaling, residual, activation and quantisation.",
     .flags = TV_OP_SPATIAL,
     .attributes = TV_ATTRIBUTES(TV_CONV_ATTRIBUTES, FUSED_ATTRIBUTES),
     .infer = infer_conv},
    {.name = "QuantizedMatMul",
     FUSED,
     .summary = "A matrix product of bytes, with its rescaling, residual, activation and quantisation.",
     .attributes = TV_ATTRIBUTES({TV_INT("transB", 0)}, {TV_MAYBE("parts", FLOATS)}, FUSED_ATTRIBUTES),
     .infer = infer_fused_matmul},
};

TV_DEFINE_OPS(quantized_product, ops);
