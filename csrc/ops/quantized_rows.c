#include "ops/quantized_rows.h"

#include "base/checked.h"
#include "ops/attention.h"
#include "ops/formula.h"
#include "ops/matmul.h"
#include "ops/movement.h"
#include "ops/registry.h"

static tv_status check_vector(const tv_infer *infer, int input, tv_dim length) {
  return tv_infer_check_shape(infer, input, &(tv_shape){1, {length}});
}

static tv_status check_operands(const tv_infer *infer, int first) {
  for (int input = first; input < infer->input_count; input++) {
    if (tv_infer_input(infer, input) == NULL) {
      return tv_fail(TV_MODEL_ERROR, "an operand of a formula is absent");
    }
  }
  return TV_OK;
}

static bool is_zero_point(int64_t number) {
  return number >= INT8_MIN && number <= UINT8_MAX;
}

static tv_status check_parts(const tv_infer *infer) {
  const tv_ints zero_points = tv_node_ints(infer->node, "zero_points");
  const float *scales = tv_node_floats(infer->node, "scales").items;
  bool valid = zero_points.count == TV_ATTENTION_PARTS &&
               tv_node_floats(infer->node, "scales").count == TV_ATTENTION_PARTS;
  for (int part = 0; valid && part < TV_ATTENTION_PARTS; part++) {
    const bool may_be_float =
        part == TV_PART_RESULT
            ? infer->outputs[0].type.dtype == TV_FLOAT32
            : part == TV_PART_SCORES && !tv_infer_input(infer, TV_QUANTIZED_ATTENTION_SCORE_TABLE);
    valid =
        is_zero_point(zero_points.items[part]) && (scales[part] > 0 || (may_be_float && scales[part] == 0));
  }
  return valid ? TV_OK : tv_fail(TV_MODEL_ERROR, "'scales' and 'zero_points' do not describe its tensors");
}

static tv_status infer_attention(tv_infer *infer) {
  const int masks = (int)tv_max(infer->input_count - TV_QUANTIZED_ATTENTION_MASKS, 0);
  tv_formula formula;
  tv_shape scores;
  TV_TRY(tv_infer_dtype_attribute(infer, "to", TV_FLOAT32));
  TV_TRY(check_parts(infer));
  TV_TRY(check_operands(infer, TV_QUANTIZED_ATTENTION_MASKS));
  TV_TRY(tv_formula_read(infer->node, "terms", "parameters", 1 + masks, &formula));
  for (int input = TV_QUANTIZED_ATTENTION_QUERY; input <= TV_QUANTIZED_ATTENTION_VALUE; input++) {
    TV_TRY(tv_infer_check_rank(infer, input, 2, TV_MAX_RANK));
  }
  TV_TRY(check_vector(infer, TV_QUANTIZED_ATTENTION_SCORE_TABLE, tv_dim_of(UINT8_MAX + 1)));
  TV_TRY(check_vector(infer, TV_QUANTIZED_ATTENTION_WEIGHT_TABLE, tv_dim_of(UINT8_MAX + 1)));
  TV_TRY(tv_shape_of_matmul(infer->dims, tv_infer_shape(infer, TV_QUANTIZED_ATTENTION_QUERY),
                            tv_infer_shape(infer, TV_QUANTIZED_ATTENTION_KEY), &scores));
  for (int mask = 0; tv_shape_has_rank(&scores) && mask < masks; mask++) {
    TV_TRY(tv_infer_check_rank(infer, TV_QUANTIZED_ATTENTION_MASKS + mask, 0, scores.rank));
    TV_TRY(tv_infer_check_broadcast(infer, TV_QUANTIZED_ATTENTION_MASKS + mask, &scores, 0));
  }
  return tv_shape_of_matmul(infer->dims, &scores, tv_infer_shape(infer, TV_QUANTIZED_ATTENTION_VALUE),
                            tv_infer_output_shape(infer, 0));
}

static tv_status check_formulas(const tv_infer *infer) {
  const tv_node *node = infer->node;
  const int operands = infer->input_count - TV_QUANTIZED_NORM_OPERANDS;
  const int64_t before = tv_node_int(node, "before_count");
  const bool has_before = tv_node_ints(node, "terms").count > 0;
  const bool has_after = tv_node_ints(node, "after_terms").count > 0;
  tv_formula formula;
  if (before < 1 || before > operands || (!has_before && before > 1) ||
      (!has_after && (operands > before || infer->outputs[0].type.dtype != TV_FLOAT32)) ||
      (!has_before && infer->inputs[TV_QUANTIZED_NORM_OPERANDS]->type.dtype != TV_FLOAT32)) {
    return tv_fail(TV_MODEL_ERROR, "its formulas do not agree with its operands");
  }
  TV_TRY(has_before ? tv_formula_read(node, "terms", "parameters", (int)before, &formula) : TV_OK);
  return has_after
             ? tv_formula_read(node, "after_terms", "after_parameters", 1 + operands - (int)before, &formula)
             : TV_OK;
}

static tv_status infer_normalization(tv_infer *infer) {
  const tv_shape *shapes[2 * TV_FORMULA_MAX_INPUTS];
  const int operands = infer->input_count - TV_QUANTIZED_NORM_OPERANDS;
  tv_shape *shape = tv_infer_output_shape(infer, 0);
  TV_TRY(tv_infer_dtype_attribute(infer, "to", TV_FLOAT32));
  TV_TRY(check_operands(infer, TV_QUANTIZED_NORM_OPERANDS));
  TV_TRY(check_formulas(infer));
  for (int index = 0; index < operands; index++) {
    shapes[index] = tv_infer_shape(infer, TV_QUANTIZED_NORM_OPERANDS + index);
  }
  TV_TRY(tv_shape_broadcast(infer->dims, shapes, operands, false, shape));
  TV_TRY(check_vector(infer, TV_QUANTIZED_NORM_FACTORS, tv_dim_of(UINT8_MAX + 1)));
  if (!tv_shape_has_rank(shape)) {
    return TV_OK;
  }
  TV_TRY(check_vector(infer, TV_QUANTIZED_NORM_SCALE, tv_shape_dim(shape, -1)));
  return check_vector(infer, TV_QUANTIZED_NORM_BIAS, tv_shape_dim(shape, -1));
}

static tv_status infer_pool(tv_infer *infer) {
  TV_TRY(tv_infer_check_rank(infer, 0, 3, TV_MAX_RANK));
  if (!is_zero_point(tv_node_int(infer->node, "y_zero_point"))) {
    return tv_fail(TV_MODEL_ERROR, "'y_zero_point' is no byte");
  }
  infer->outputs[0].type.dtype = tv_node_float(infer->node, "y_scale") > 0 ? TV_UINT8 : TV_FLOAT32;
  tv_shape *shape = tv_infer_output_shape(infer, 0);
  *shape = *tv_infer_shape(infer, 0);
  for (int axis = 2; axis < shape->rank; axis++) {
    shape->dims[axis] = tv_dim_of(1);
  }
  return TV_OK;
}

#define UINT8 TV_ONLY(TV_UINT8)
#define BYTES (TV_ONLY(TV_INT8) | UINT8)
#define FLOAT TV_ONLY(TV_FLOAT32)
#define OPERANDS(name) TV_PORT(name, TV_NUMBERS | TV_ONLY(TV_BOOL), 0, TV_OPTIONAL | TV_VARIADIC)

static const tv_op ops[] = {
    {.name = "QuantizedAttention",
     .domain = TV_DOMAIN,
     .since = 1,
     .summary = "Attention on bytes, which rounds its scores and its weights without storing them all.",
     .inputs = TV_PORTS(TV_PORT("Q", BYTES, 0, 0), TV_PORT("K", BYTES, 0, 0), TV_PORT("V", BYTES, 0, 0),
                        TV_PORT("score_table", UINT8, 0, TV_OPTIONAL),
                        TV_PORT("weight_table", UINT8, 0, TV_OPTIONAL), OPERANDS("masks")),
     .outputs = TV_PORTS(TV_PORT("Y", BYTES | FLOAT, 0, 0)),
     .attributes = TV_ATTRIBUTES({TV_REQUIRED("scales", FLOATS)}, {TV_REQUIRED("zero_points", INTS)},
                                 {TV_REQUIRED("terms", INTS)}, {TV_REQUIRED("parameters", FLOATS)},
                                 {TV_MAYBE("to", INT)}),
     .infer = infer_attention},
    {.name = "QuantizedNormalization",
     .domain = TV_DOMAIN,
     .since = 1,
     .summary = "A normalisation or a softmax of rows, with the quantised arithmetic before it and after it.",
     .inputs = TV_PORTS(TV_PORT("scale", FLOAT, 0, TV_OPTIONAL), TV_PORT("bias", FLOAT, 0, TV_OPTIONAL),
                        TV_PORT("factors", FLOAT, 0, TV_OPTIONAL), OPERANDS("operands")),
     .outputs = TV_PORTS(TV_PORT("Y", BYTES | FLOAT, 0, 0)),
     .attributes = TV_ATTRIBUTES(
         {TV_TEXT("kind", "layer"), .choices = "layer|rms|softmax"}, {TV_FLOAT("epsilon", 0.0F)},
         {TV_FLOAT("variance_scale", 1.0F)}, {TV_FLOAT("variance_zero_point", 0.0F)},
         {TV_INT("before_count", 1)}, {TV_MAYBE("terms", INTS)}, {TV_MAYBE("parameters", FLOATS)},
         {TV_MAYBE("after_terms", INTS)}, {TV_MAYBE("after_parameters", FLOATS)}, {TV_MAYBE("to", INT)}),
     .infer = infer_normalization},
    {.name = "QuantizedAveragePool",
     .domain = TV_DOMAIN,
     .since = 1,
     .summary = "Averages each channel of dequantised bytes over all its pixels.",
     .inputs = TV_PORTS(TV_PORT("X", UINT8, 0, 0)),
     .outputs = TV_PORTS(TV_PORT("Y", UINT8 | FLOAT, 0, 0)),
     .attributes = TV_ATTRIBUTES({TV_FLOAT("scale", 1.0F)}, {TV_FLOAT("zero_point", 0.0F)},
                                 {TV_FLOAT("y_scale", 0.0F)}, {TV_INT("y_zero_point", 0)}),
     .infer = infer_pool},
};

TV_DEFINE_OPS(quantized_rows, ops);
