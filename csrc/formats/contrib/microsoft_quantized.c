// ONNX Runtime's quantised operators. Most become a float operator between DequantizeLinear and
// QuantizeLinear, which is how standard files say the same, and what the passes make integer kernels of.
#include "formats/contrib/microsoft.h"
#include "ops/registry.h"

// An operand is three inputs in a row: the numbers, their scale and their zero point.
enum { OPERAND_INPUTS = 3 };

static tv_value *dequantize(tv_expansion *to, int first) {
  return TV_EMIT(to, "DequantizeLinear", tv_expand_input(to, first), tv_expand_input(to, first + 1),
                 tv_expand_input(to, first + 2));
}

// The zero point follows the scale. Without one, the result has the dtype of the first input.
static tv_value *quantize(tv_expansion *to, tv_value *value, int scale) {
  tv_value *zero_point = tv_expand_input(to, scale + 1);
  tv_value *result = TV_EMIT(to, "QuantizeLinear", value, tv_expand_input(to, scale), zero_point);
  if (!zero_point) {
    tv_expand_set_int(to, "output_dtype", tv_expand_input(to, 0)->fact.type.dtype);
  }
  return result;
}

// Here and below, the context names the standard operator.
static tv_status adapt_unary(tv_expansion *to) {
  tv_value *result = TV_EMIT(to, to->context, dequantize(to, 0));
  tv_expand_copy(to, "alpha");
  tv_expand_output(to, 0, quantize(to, result, OPERAND_INPUTS));
  return TV_OK;
}

static tv_status adapt_binary(tv_expansion *to) {
  tv_value *left = dequantize(to, 0);
  tv_value *result = TV_EMIT(to, to->context, left, dequantize(to, OPERAND_INPUTS));
  tv_expand_output(to, 0, quantize(to, result, 2 * OPERAND_INPUTS));
  return TV_OK;
}

static tv_status adapt_where(tv_expansion *to) {
  tv_value *left = dequantize(to, 1);
  tv_value *result = TV_EMIT(to, "Where", tv_expand_input(to, 0), left, dequantize(to, 1 + OPERAND_INPUTS));
  tv_expand_output(to, 0, quantize(to, result, 1 + 2 * OPERAND_INPUTS));
  return TV_OK;
}

static tv_status adapt_concat(tv_expansion *to) {
  enum { FIRST = 2 };
  int count = (to->node->input_count - FIRST) / OPERAND_INPUTS;
  if (FIRST + count * OPERAND_INPUTS != to->node->input_count) {
    return tv_fail(TV_MODEL_ERROR, "each tensor must be followed by its scale and its zero point");
  }
  tv_value **parts = TV_REGION_NEW(&to->node->graph->region, tv_value *, count);
  if (!parts) {
    return tv_out_of_memory();
  }
  for (int index = 0; index < count; index++) {
    parts[index] = dequantize(to, FIRST + index * OPERAND_INPUTS);
  }
  tv_value *result = tv_expand_standard(to, "Concat", parts, count, 1);
  tv_expand_copy(to, "axis");
  tv_expand_output(to, 0, quantize(to, result, 0));
  return TV_OK;
}

static tv_status adapt_softmax(tv_expansion *to) {
  // The last opset in which Softmax takes all the axes from its own on, and the first in which it does not.
  int opset = tv_node_int(to->node, "opset") < 13 ? 12 : 13;
  tv_value *x = dequantize(to, 0);
  tv_value *result = tv_expand_node(to, tv_registry_find(NULL, "Softmax", opset), opset, &x, 1, 1);
  tv_expand_copy(to, "axis");
  tv_expand_output(to, 0, quantize(to, result, OPERAND_INPUTS));
  return TV_OK;
}

static tv_status adapt_reduce_mean(tv_expansion *to) {
  tv_ints axes = tv_node_ints(to->node, "axes");
  tv_value *x = dequantize(to, 0);
  tv_value *result =
      TV_EMIT(to, "ReduceMean", x, axes.count ? tv_expand_ints(to, axes.items, (int)axes.count) : NULL);
  tv_expand_copy(to, "keepdims");
  tv_expand_output(to, 0, quantize(to, result, OPERAND_INPUTS));
  return TV_OK;
}

// Moves the channels to the second axis, or `back` to the last, if the node has them last.
static tv_value *move_channels(tv_expansion *to, tv_value *value, bool back) {
  if (!tv_node_int(to->node, "channels_last")) {
    return value;
  }
  int rank = tv_expand_input(to, 0)->fact.type.shape.rank;
  if (rank < 3) {
    tv_expand_check(
        to, tv_fail(TV_UNSUPPORTED, "with 'channels_last', the input must have a known rank of 3 or more"));
    return NULL;
  }
  tv_order last = tv_order_channels_last(rank);
  tv_order order = last;
  for (int place = 0; !back && place < rank; place++) {
    order.axes[last.axes[place]] = place;
  }
  return tv_expand_transpose(to, value, &order, rank);
}

static tv_status adapt_pool(tv_expansion *to) {
  tv_value *x = move_channels(to, tv_expand_input(to, 0), false);
  x = TV_EMIT(to, "DequantizeLinear", x, tv_expand_input(to, 1), tv_expand_input(to, 2));
  tv_value *result = TV_EMIT(to, to->context, x);
  tv_expand_copy(to, TV_WINDOW_ATTRIBUTE_NAMES " ceil_mode count_include_pad");
  tv_expand_output(to, 0, move_channels(to, quantize(to, result, OPERAND_INPUTS), true));
  return TV_OK;
}

static tv_status adapt_max_pool(tv_expansion *to) {
  tv_value *result = TV_EMIT(to, "MaxPool", move_channels(to, tv_expand_input(to, 0), false));
  tv_expand_copy(to, TV_WINDOW_ATTRIBUTE_NAMES " ceil_mode dilations");
  tv_expand_output(to, 0, move_channels(to, result, true));
  return TV_OK;
}

static tv_status adapt_conv(tv_expansion *to) {
  enum { INPUTS = 9 };
  tv_value *inputs[INPUTS] = {move_channels(to, tv_expand_input(to, 0), false)};
  for (int index = 1; index < INPUTS; index++) {
    inputs[index] = tv_expand_input(to, index);
  }
  tv_value *result = tv_expand_standard(to, "QLinearConv", inputs, INPUTS, 1);
  tv_expand_copy(to, TV_CONV_ATTRIBUTE_NAMES);
  tv_expand_output(to, 0, move_channels(to, result, true));
  return TV_OK;
}

static tv_status adapt_linear(tv_expansion *to) {
  tv_value *result =
      TV_EMIT(to, to->node->op->name, tv_expand_input(to, 0), tv_expand_input(to, 1), tv_expand_input(to, 2));
  tv_expand_copy(to, "axis");
  tv_expand_output(to, 0, result);
  return TV_OK;
}

static tv_status adapt_gemm(tv_expansion *to) {
  enum { A_SCALE = 1, B = 3, B_SCALE, C = 6, Y_SCALE };
  tv_value *a = dequantize(to, 0);
  tv_value *b = dequantize(to, B);
  tv_expand_set_int(to, "axis", !tv_node_int(to->node, "transB"));
  tv_value *c = tv_expand_input(to, C);
  if (c) {
    c = TV_EMIT(to, "DequantizeLinear", c,
                TV_EMIT(to, "Mul", tv_expand_input(to, A_SCALE), tv_expand_input(to, B_SCALE)));
    tv_expand_set_int(to, "axis", -1);
  }
  tv_value *result = TV_EMIT(to, "Gemm", a, b, c);
  tv_expand_copy(to, "alpha transA transB");
  tv_expand_set_float(to, "beta", tv_node_float(to->node, "alpha"));
  tv_expand_output(to, 0, tv_expand_input(to, Y_SCALE) ? quantize(to, result, Y_SCALE) : result);
  return TV_OK;
}

typedef struct operand {
  tv_value *numbers;
  tv_value *scale;
  tv_value *zero_point;
} operand;

// In the very form that dynamic quantisation writes.
static tv_value *multiply_integers(tv_expansion *to, operand a, operand b, tv_value *bias) {
  tv_value *sums = tv_expand_cast_like(
      to, TV_EMIT(to, "MatMulInteger", a.numbers, b.numbers, a.zero_point, b.zero_point), b.scale);
  tv_value *result = TV_EMIT(to, "Mul", sums, TV_EMIT(to, "Mul", a.scale, b.scale));
  return bias ? TV_EMIT(to, "Add", result, bias) : result;
}

static tv_status adapt_integer_matmul(tv_expansion *to) {
  operand a = {tv_expand_input(to, 0), tv_expand_input(to, 2), tv_expand_input(to, 4)};
  operand b = {tv_expand_input(to, 1), tv_expand_input(to, 3), tv_expand_input(to, 5)};
  tv_expand_output(to, 0, multiply_integers(to, a, b, tv_expand_input(to, 6)));
  return TV_OK;
}

static tv_status adapt_dynamic_matmul(tv_expansion *to) {
  TV_EMIT_MANY(to, "DynamicQuantizeLinear", OPERAND_INPUTS, tv_expand_input(to, 0));
  operand a = {tv_expand_result(to, 0), tv_expand_result(to, 1), tv_expand_result(to, 2)};
  operand b = {tv_expand_input(to, 1), tv_expand_input(to, 2), tv_expand_input(to, 3)};
  tv_expand_output(to, 0, multiply_integers(to, a, b, tv_expand_input(to, 4)));
  return TV_OK;
}

// A file gives one for each direction, or for each gate of each.
static tv_value *spread_over_gates(tv_expansion *to, int grid, tv_value *gates) {
  return TV_EMIT(to, "Expand", TV_EMIT(to, "Reshape", tv_expand_input(to, grid), TV_INTS(to, 0, 1, -1)),
                 gates);
}

// From (directions, inputs, gates) to LSTM's own weights, in the form that passes/precision/recurrent_codes.c
// keeps in 8 bits.
static tv_value *restore_recurrent_weights(tv_expansion *to, int weights, int scale) {
  tv_value *gates = tv_expand_sizes(to, tv_expand_input(to, weights), 2, 3);
  tv_value *scales = spread_over_gates(to, scale, gates);
  tv_value *restored = TV_EMIT(to, "DequantizeLinear", tv_expand_input(to, weights), scales,
                               spread_over_gates(to, scale + 1, gates));
  tv_expand_set_int(to, "axis", 1);
  tv_expand_set_int(to, "block_size", INT32_MAX);  // All inputs, however many they are.
  return tv_expand_transpose(to, restored, &(tv_order){{0, 2, 1}}, 3);
}

// The file asks for integer products. Those round each block of a row by itself, where ONNX Runtime has one
// scale for a whole tensor.
static tv_status adapt_lstm(tv_expansion *to) {
  enum { W = 1, R, INPUTS = 8, W_SCALE = 8, R_SCALE = 10, OUTPUTS = 3 };
  tv_value *inputs[INPUTS];
  for (int index = 0; index < INPUTS; index++) {
    inputs[index] = tv_expand_input(to, index);
  }
  inputs[W] = restore_recurrent_weights(to, W, W_SCALE);
  inputs[R] = restore_recurrent_weights(to, R, R_SCALE);
  if (tv_expand_standard(to, "LSTM", inputs, INPUTS, OUTPUTS) != NULL) {
    to->last->precision = TV_INT8;
  }
  tv_expand_copy(to, "activation_alpha activation_beta activations clip direction hidden_size input_forget");
  for (int output = 0; output < OUTPUTS; output++) {
    tv_expand_output(to, output, tv_expand_result(to, output));
  }
  return TV_OK;
}

// The standard operators check the dtypes.
#define IN(name) TV_PORT(name, TV_ANY, 0, 0)
#define MAYBE(name) TV_PORT(name, TV_ANY, 0, TV_OPTIONAL)
#define SCALE(name) IN(name "_scale"), MAYBE(name "_zero_point")
#define OPERAND(name) IN(name), SCALE(name)
#define ONE_OUTPUT .outputs = TV_PORTS(IN("Y"))
#define UNARY .inputs = TV_PORTS(OPERAND("X"), SCALE("Y")), ONE_OUTPUT
#define BINARY .inputs = TV_PORTS(OPERAND("A"), OPERAND("B"), SCALE("C")), ONE_OUTPUT
#define CHANNELS_LAST {TV_INT("channels_last", 0)}
#define AXIS .attributes = TV_ATTRIBUTES({TV_MAYBE("axis", INT)})

static const tv_adapter adapters[] = {
    {{TV_FOREIGN("QuantizeLinear"), .inputs = TV_PORTS(IN("x"), SCALE("y")), ONE_OUTPUT, AXIS},
     .adapt = adapt_linear},
    {{TV_FOREIGN("DequantizeLinear"), .inputs = TV_PORTS(OPERAND("x")), ONE_OUTPUT, AXIS},
     .adapt = adapt_linear},
    {{TV_FOREIGN("QLinearSigmoid"), UNARY}, adapt_unary, "Sigmoid"},
    {{TV_FOREIGN("QLinearLeakyRelu"), UNARY, .attributes = TV_ATTRIBUTES({TV_MAYBE("alpha", FLOAT)})},
     adapt_unary,
     "LeakyRelu"},
    {{TV_FOREIGN("QLinearAdd"), BINARY}, adapt_binary, "Add"},
    {{TV_FOREIGN("QLinearMul"), BINARY}, adapt_binary, "Mul"},
    {{TV_FOREIGN("QLinearWhere"),
      .inputs = TV_PORTS(IN("condition"), OPERAND("X"), OPERAND("Y"), IN("z_scale"), IN("z_zero_point")),
      ONE_OUTPUT},
     .adapt = adapt_where},
    {{TV_FOREIGN("QLinearConcat"),
      .inputs = TV_PORTS(IN("Y_scale"), IN("Y_zero_point"), TV_PORT("inputs", TV_ANY, 0, TV_VARIADIC)),
      ONE_OUTPUT, AXIS},
     .adapt = adapt_concat},
    {{TV_FOREIGN("QLinearSoftmax"), UNARY,
      .attributes = TV_ATTRIBUTES({TV_INT("axis", -1)}, {TV_REQUIRED("opset", INT)})},
     .adapt = adapt_softmax},
    {{TV_FOREIGN("QLinearReduceMean"), UNARY,
      .attributes = TV_ATTRIBUTES({TV_MAYBE("axes", INTS)}, {TV_MAYBE("keepdims", INT)})},
     .adapt = adapt_reduce_mean},
    {{TV_FOREIGN("QLinearGlobalAveragePool"), UNARY, .attributes = TV_ATTRIBUTES(CHANNELS_LAST)},
     adapt_pool,
     "GlobalAveragePool"},
    {{TV_FOREIGN("QLinearAveragePool"), UNARY,
      .attributes = TV_ATTRIBUTES(TV_WINDOW_ATTRIBUTE_SPECS, CHANNELS_LAST, {TV_MAYBE("ceil_mode", INT)},
                                  {TV_MAYBE("count_include_pad", INT)})},
     adapt_pool,
     "AveragePool"},
    {{TV_FOREIGN("NhwcMaxPool"), .inputs = TV_PORTS(IN("x")), ONE_OUTPUT,
      .attributes = TV_ATTRIBUTES(TV_WINDOW_ATTRIBUTE_SPECS, {TV_INT("channels_last", 1), .choices = "1"},
                                  {TV_MAYBE("ceil_mode", INT)}, {TV_MAYBE("dilations", INTS)})},
     .adapt = adapt_max_pool},
    {{TV_FOREIGN("QLinearConv"), .inputs = TV_PORTS(OPERAND("x"), OPERAND("w"), SCALE("y"), MAYBE("B")),
      ONE_OUTPUT, .attributes = TV_ATTRIBUTES(TV_CONV_ATTRIBUTE_SPECS, CHANNELS_LAST)},
     .adapt = adapt_conv},
    {{TV_FOREIGN("QGemm"),
      .inputs = TV_PORTS(OPERAND("A"), OPERAND("B"), MAYBE("C"), MAYBE("y_scale"), MAYBE("y_zero_point")),
      ONE_OUTPUT,
      .attributes = TV_ATTRIBUTES({TV_FLOAT("alpha", 1)}, {TV_INT("transA", 0)}, {TV_INT("transB", 0)})},
     .adapt = adapt_gemm},
    {{TV_FOREIGN("MatMulIntegerToFloat"),
      .inputs = TV_PORTS(IN("A"), IN("B"), IN("a_scale"), IN("b_scale"), MAYBE("a_zero_point"),
                         MAYBE("b_zero_point"), MAYBE("bias")),
      ONE_OUTPUT},
     .adapt = adapt_integer_matmul},
    {{TV_FOREIGN("DynamicQuantizeMatMul"), .inputs = TV_PORTS(IN("A"), OPERAND("B"), MAYBE("bias")),
      ONE_OUTPUT},
     .adapt = adapt_dynamic_matmul},
    {{TV_FOREIGN("DynamicQuantizeLSTM"),
      .inputs = TV_PORTS(IN("X"), IN("W"), IN("R"), MAYBE("B"), MAYBE("sequence_lens"), MAYBE("initial_h"),
                         MAYBE("initial_c"), MAYBE("P"), IN("W_scale"), IN("W_zero_point"), IN("R_scale"),
                         IN("R_zero_point")),
      .outputs = TV_PORTS(MAYBE("Y"), MAYBE("Y_h"), MAYBE("Y_c")),
      .attributes = TV_ATTRIBUTES({TV_MAYBE("activation_alpha", FLOATS)},
                                  {TV_MAYBE("activation_beta", FLOATS)}, {TV_MAYBE("activations", STRINGS)},
                                  {TV_MAYBE("clip", FLOAT)}, {TV_MAYBE("direction", STRING)},
                                  {TV_MAYBE("hidden_size", INT)}, {TV_MAYBE("input_forget", INT)})},
     .adapt = adapt_lstm},
};

TV_DEFINE_ADAPTERS(microsoft_quantized, adapters);
