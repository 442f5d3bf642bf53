// The float operators that ONNX Runtime's optimisers write into files, spelled out in standard ones. The
// passes fuse them again as they would any other graph.
#include <string.h>

#include "formats/contrib/microsoft.h"

static tv_value *add_if_given(tv_expansion *to, tv_value *value, tv_value *addend) {
  return addend ? TV_EMIT(to, "Add", value, addend) : value;
}

static tv_value *scale(tv_expansion *to, tv_value *value, float factor) {
  return factor == 1 ? value
                     : TV_EMIT(to, "Mul", value, tv_expand_scalar_like(to, tv_expand_input(to, 0), factor));
}

static tv_value *gelu(tv_expansion *to, tv_value *value, const char *approximation) {
  tv_value *result = TV_EMIT(to, "Gelu", value);
  tv_expand_set_text(to, "approximate", approximation);
  return result;
}

// The context names the approximation.
static tv_status adapt_gelu(tv_expansion *to) {
  tv_expand_output(to, 0,
                   gelu(to, add_if_given(to, tv_expand_input(to, 0), tv_expand_input(to, 1)), to->context));
  return TV_OK;
}

static tv_status adapt_gemm_gelu(tv_expansion *to) {
  tv_value *product = TV_EMIT(to, "MatMul", tv_expand_input(to, 0), tv_expand_input(to, 1));
  tv_expand_output(to, 0, gelu(to, add_if_given(to, product, tv_expand_input(to, 2)), "tanh"));
  return TV_OK;
}

static tv_status adapt_quick_gelu(tv_expansion *to) {
  tv_value *x = tv_expand_input(to, 0);
  tv_value *gate = TV_EMIT(to, "Sigmoid", scale(to, x, tv_node_float(to->node, "alpha")));
  tv_expand_output(to, 0, TV_EMIT(to, "Mul", x, gate));
  return TV_OK;
}

static tv_status adapt_split_gelu(tv_expansion *to) {
  tv_value *biased = TV_EMIT(to, "Add", tv_expand_input(to, 0), tv_expand_input(to, 1));
  tv_value *left = TV_EMIT_MANY(to, "Split", 2, biased);
  tv_expand_set_int(to, "axis", -1);
  tv_expand_set_int(to, "num_outputs", 2);
  tv_expand_output(to, 0, TV_EMIT(to, "Mul", left, gelu(to, tv_expand_result(to, 1), "none")));
  return TV_OK;
}

static tv_status adapt_bias_add(tv_expansion *to) {
  tv_value *biased = TV_EMIT(to, "Add", tv_expand_input(to, 0), tv_expand_input(to, 1));
  tv_expand_output(to, 0, TV_EMIT(to, "Add", biased, tv_expand_input(to, 2)));
  return TV_OK;
}

// The foreign node's outputs 1 and 2 are the mean and the inverse deviation.
static void normalize_layer(tv_expansion *to, tv_value *x, tv_value *gamma, tv_value *beta, bool statistics) {
  int count = statistics && (tv_expand_wants(to, 1) || tv_expand_wants(to, 2)) ? 3 : 1;
  TV_EMIT_MANY(to, "LayerNormalization", count, x, gamma, beta);
  tv_expand_copy(to, "axis epsilon stash_type");
  for (int output = 0; output < count; output++) {
    tv_expand_output(to, output, tv_expand_result(to, output));
  }
}

static tv_status adapt_layer_norm(tv_expansion *to) {
  normalize_layer(to, tv_expand_input(to, 0), tv_expand_input(to, 1), tv_expand_input(to, 2), true);
  return TV_OK;
}

static void normalize_rms(tv_expansion *to, tv_value *x, tv_value *gamma) {
  tv_value *result = TV_EMIT(to, "RMSNormalization", x, gamma);
  tv_expand_copy(to, "axis epsilon stash_type");
  tv_expand_output(to, 0, result);
}

static tv_status adapt_rms_norm(tv_expansion *to) {
  normalize_rms(to, tv_expand_input(to, 0), tv_expand_input(to, 1));
  return TV_OK;
}

// The bias is added first, so that it can join the product that usually comes before.
static tv_value *add_skip(tv_expansion *to, int bias) {
  enum { SUM_OUTPUT = 3 };
  tv_value *biased = add_if_given(to, tv_expand_input(to, 0), tv_expand_input(to, bias));
  return tv_expand_output(to, SUM_OUTPUT, TV_EMIT(to, "Add", biased, tv_expand_input(to, 1)));
}

static tv_status adapt_skip_layer_norm(tv_expansion *to) {
  normalize_layer(to, add_skip(to, 4), tv_expand_input(to, 2), tv_expand_input(to, 3), true);
  return TV_OK;
}

static tv_status adapt_skip_rms_norm(tv_expansion *to) {
  normalize_rms(to, add_skip(to, 3), tv_expand_input(to, 2));
  return TV_OK;
}

tv_value *tv_expand_sizes(tv_expansion *to, tv_value *value, int first, int end) {
  tv_value *result = TV_EMIT(to, "Shape", value);
  tv_expand_set_int(to, "start", first);
  tv_expand_set_int(to, "end", end);
  return result;
}

static tv_value *count_unmasked(tv_expansion *to, tv_value *ids, tv_value *mask) {
  if (!mask) {
    tv_value *zero = tv_expand_scalar(to, TV_INT32, 0);
    return TV_EMIT(to, "Expand", zero, tv_expand_sizes(to, ids, 0, 1));
  }
  const tv_dtype dtype = mask->fact.type.dtype;
  tv_value *kept = tv_expand_cast(to, TV_EMIT(to, "Equal", mask, tv_expand_scalar(to, dtype, 1)), dtype);
  tv_value *count = TV_EMIT(to, "ReduceSum", kept, TV_INTS(to, 1));
  tv_expand_set_int(to, "keepdims", 0);
  return count;
}

// The inputs of EmbedLayerNormalization. In its quantised form, which has a context, the mask is followed by
// a scale for each of the five weights, and then by a zero point for each.
enum { IDS, SEGMENT_IDS, WORDS, POSITIONS, SEGMENTS, GAMMA, BETA, MASK, POSITION_IDS };

// `part` is taken from that weight.
static tv_value *as_floats(tv_expansion *to, int weight, tv_value *part) {
  const int scale = MASK + 1 + weight - WORDS;
  return to->context ? TV_EMIT(to, "DequantizeLinear", part, tv_expand_input(to, scale),
                               tv_expand_input(to, scale + MASK - WORDS))
                     : part;
}

static tv_value *look_up(tv_expansion *to, int weight, int ids) {
  return as_floats(to, weight, TV_EMIT(to, "Gather", tv_expand_input(to, weight), tv_expand_input(to, ids)));
}

static tv_status adapt_embed_layer_norm(tv_expansion *to) {
  tv_value *ids = tv_expand_input(to, IDS);
  tv_value *positions = tv_expand_input(to, POSITIONS);
  if (!to->context && tv_expand_input(to, POSITION_IDS)) {
    positions = look_up(to, POSITIONS, POSITION_IDS);
  } else {
    tv_value *start = TV_INTS(to, 0);
    positions =
        as_floats(to, POSITIONS, TV_EMIT(to, "Slice", positions, start, tv_expand_sizes(to, ids, 1, 2)));
  }
  tv_value *sum = TV_EMIT(to, "Add", look_up(to, WORDS, IDS), positions);
  if (tv_expand_input(to, SEGMENT_IDS)) {
    sum = TV_EMIT(to, "Add", sum, look_up(to, SEGMENTS, SEGMENT_IDS));
  }
  sum = tv_expand_output(to, 2, sum);
  tv_value *gamma = as_floats(to, GAMMA, tv_expand_input(to, GAMMA));
  normalize_layer(to, sum, gamma, as_floats(to, BETA, tv_expand_input(to, BETA)), false);
  if (tv_expand_wants(to, 1)) {
    tv_expand_output(to, 1, count_unmasked(to, ids, tv_expand_input(to, MASK)));
  }
  return TV_OK;
}

tv_value *tv_expand_transpose(tv_expansion *to, tv_value *value, const tv_order *order, int rank) {
  int64_t axes[TV_MAX_RANK];
  for (int axis = 0; axis < rank; axis++) {
    axes[axis] = order->axes[axis];
  }
  tv_value *result = TV_EMIT(to, "Transpose", value);
  tv_expand_set_ints(to, "perm", axes, rank);
  return result;
}

// `batch` moves the first axis behind the other batch axes, and `matrix` then swaps the last two.
static tv_value *orient(tv_expansion *to, int input, const char *matrix, const char *batch) {
  tv_value *value = tv_expand_input(to, input);
  bool swap = tv_node_int(to->node, matrix);
  bool rotate = tv_node_int(to->node, batch);
  int rank = value->fact.type.shape.rank;
  if ((!swap && !rotate) || rank == 0 || rank == 1) {
    return value;
  }
  if (rank == TV_UNKNOWN_RANK) {
    static const char *const EQUATIONS[] = {"...ij->...ji", "i...j->...ij", "i...j->...ji"};
    value = TV_EMIT(to, "Einsum", value);
    tv_expand_set_text(to, "equation", EQUATIONS[2 * rotate + swap - 1]);
    return value;
  }
  tv_order order = tv_order_row_major();
  for (int axis = 0; rotate && axis < rank - 1; axis++) {
    order.axes[axis] = (axis + 1) % (rank - 1);
  }
  if (swap) {
    order.axes[rank - 1] = order.axes[rank - 2];
    order.axes[rank - 2] = rank - 1;
  }
  return tv_expand_transpose(to, value, &order, rank);
}

static tv_status adapt_fused_matmul(tv_expansion *to) {
  tv_value *a = orient(to, 0, "transA", "transBatchA");
  tv_value *product = TV_EMIT(to, "MatMul", a, orient(to, 1, "transB", "transBatchB"));
  tv_expand_output(to, 0, scale(to, product, tv_node_float(to->node, "alpha")));
  return TV_OK;
}

static tv_status adapt_fused_conv(tv_expansion *to) {
  tv_value *result =
      TV_EMIT(to, "Conv", tv_expand_input(to, 0), tv_expand_input(to, 1), tv_expand_input(to, 2));
  tv_expand_copy(to, TV_CONV_ATTRIBUTE_NAMES);
  result = add_if_given(to, result, tv_expand_input(to, 3));
  const char *activation = tv_node_text(to->node, "activation");
  tv_floats parameters = tv_node_floats(to->node, "activation_params");
  if (strcmp(activation, "Clip") == 0 && parameters.count == 2) {
    tv_value *x = tv_expand_input(to, 0);
    tv_value *low = tv_expand_scalar_like(to, x, parameters.items[0]);
    result = TV_EMIT(to, "Clip", result, low, tv_expand_scalar_like(to, x, parameters.items[1]));
  } else if (*activation) {
    result = TV_EMIT(to, activation, result);
    for (int index = 0; index < parameters.count && index < 2; index++) {
      tv_expand_set_float(to, index == 0 ? "alpha" : "beta", parameters.items[index]);
    }
  }
  tv_expand_output(to, 0, result);
  return TV_OK;
}

static tv_status adapt_fused_gemm(tv_expansion *to) {
  tv_value *result =
      TV_EMIT(to, "Gemm", tv_expand_input(to, 0), tv_expand_input(to, 1), tv_expand_input(to, 2));
  tv_expand_copy(to, "alpha beta transA transB");
  if (tv_node_attribute(to->node, "activation")) {
    result = TV_EMIT(to, tv_node_text(to->node, "activation"), result);
    static const char *const PARAMETERS[] = {"activation_alpha", "activation_beta", "activation_gamma"};
    for (size_t index = 0; index < TV_COUNT_OF(PARAMETERS); index++) {
      if (tv_node_attribute(to->node, PARAMETERS[index])) {
        tv_expand_set_float(to, PARAMETERS[index] + strlen("activation_"),
                            tv_node_float(to->node, PARAMETERS[index]));
      }
    }
  }
  tv_expand_output(to, 0, result);
  return TV_OK;
}

// Between all rows of A and of B, which skl2onnx writes with optim="cdist". As in ONNX Runtime, the square is
// multiplied out, so that the work is one matrix product.
static tv_status adapt_distances(tv_expansion *to) {
  tv_value *a = tv_expand_input(to, 0);
  tv_value *b = tv_expand_input(to, 1);
  tv_value *columns = TV_INTS(to, 1);
  tv_value *of_a = TV_EMIT(to, "ReduceSumSquare", a, columns);
  tv_value *of_b = TV_EMIT(to, "ReduceSumSquare", b, columns);
  tv_expand_set_int(to, "keepdims", 0);
  tv_value *sums = TV_EMIT(to, "Gemm", a, b, of_b);
  tv_expand_set_int(to, "transB", 1);
  tv_expand_set_float(to, "alpha", -2);
  // Rounding may take a distance of 0 below it.
  tv_value *squares = TV_EMIT(to, "Relu", TV_EMIT(to, "Add", sums, of_a));
  const bool takes_root = strcmp(tv_node_text(to->node, "metric"), "euclidean") == 0;
  tv_expand_output(to, 0, takes_root ? TV_EMIT(to, "Sqrt", squares) : squares);
  return TV_OK;
}

#define IN(name) TV_PORT(name, TV_FLOATS, 0, 0)
#define MAYBE(name) TV_PORT(name, TV_FLOATS, 0, TV_OPTIONAL)
#define IDS(name, flags) TV_PORT(name, TV_INDICES, 0, flags)
#define BYTES(name, flags) TV_PORT(name, TV_ONLY(TV_INT8) | TV_ONLY(TV_UINT8), 0, flags)
#define ONE_OUTPUT .outputs = TV_PORTS(IN("Y"))
#define SKIP_OUTPUTS \
  .outputs = TV_PORTS(IN("output"), MAYBE("mean"), MAYBE("inv_std_var"), MAYBE("input_skip_bias_sum"))
#define EPSILON {TV_FLOAT("epsilon", 1e-12F)}
#define NORM_ATTRIBUTES \
  .attributes = TV_ATTRIBUTES({TV_INT("axis", -1)}, {TV_FLOAT("epsilon", 1e-5F)}, {TV_INT("stash_type", 1)})
#define PRODUCT_ATTRIBUTES                         \
  {TV_FLOAT("alpha", 1)}, {TV_INT("transA", 0)}, { \
    TV_INT("transB", 0)                            \
  }

static const tv_adapter adapters[] = {
    {{TV_FOREIGN("Gelu"), .inputs = TV_PORTS(IN("X")), ONE_OUTPUT}, adapt_gelu, "none"},
    {{TV_FOREIGN("BiasGelu"), .inputs = TV_PORTS(IN("A"), IN("B")), ONE_OUTPUT}, adapt_gelu, "none"},
    {{TV_FOREIGN("FastGelu"), .inputs = TV_PORTS(IN("X"), MAYBE("bias")), ONE_OUTPUT}, adapt_gelu, "tanh"},
    {{TV_FOREIGN("GemmFastGelu"), .inputs = TV_PORTS(IN("X"), IN("W"), MAYBE("bias")), ONE_OUTPUT},
     .adapt = adapt_gemm_gelu},
    {{TV_FOREIGN("QuickGelu"), .inputs = TV_PORTS(IN("X")), ONE_OUTPUT,
      .attributes = TV_ATTRIBUTES({TV_FLOAT("alpha", 1.702F)})},
     .adapt = adapt_quick_gelu},
    {{TV_FOREIGN("BiasSplitGelu"), .inputs = TV_PORTS(IN("X"), IN("bias")), ONE_OUTPUT},
     .adapt = adapt_split_gelu},
    {{TV_FOREIGN("BiasAdd"), .inputs = TV_PORTS(IN("X"), IN("bias"), IN("skip")), ONE_OUTPUT},
     .adapt = adapt_bias_add},
    // ONNX Runtime writes these two into the default domain, at any opset.
    {{"LayerNormalization", .since = 1, .inputs = TV_PORTS(IN("X"), IN("Scale"), MAYBE("B")),
      .outputs = TV_PORTS(IN("Y"), MAYBE("Mean"), MAYBE("InvStdDev")), NORM_ATTRIBUTES},
     .adapt = adapt_layer_norm},
    {{"SimplifiedLayerNormalization", .since = 1, .inputs = TV_PORTS(IN("X"), IN("scale")),
      .outputs = TV_PORTS(IN("Y"), MAYBE("inv_std_var")), NORM_ATTRIBUTES},
     .adapt = adapt_rms_norm},
    {{TV_FOREIGN("SkipLayerNormalization"),
      .inputs = TV_PORTS(IN("input"), IN("skip"), IN("gamma"), MAYBE("beta"), MAYBE("bias")), SKIP_OUTPUTS,
      .attributes = TV_ATTRIBUTES(EPSILON)},
     .adapt = adapt_skip_layer_norm},
    {{TV_FOREIGN("SkipSimplifiedLayerNormalization"),
      .inputs = TV_PORTS(IN("input"), IN("skip"), IN("gamma"), MAYBE("bias")), SKIP_OUTPUTS,
      .attributes = TV_ATTRIBUTES(EPSILON)},
     .adapt = adapt_skip_rms_norm},
    {{TV_FOREIGN("EmbedLayerNormalization"),
      .inputs = TV_PORTS(IDS("input_ids", 0), IDS("segment_ids", TV_OPTIONAL), IN("word_embedding"),
                         IN("position_embedding"), MAYBE("segment_embedding"), IN("gamma"), IN("beta"),
                         IDS("mask", TV_OPTIONAL), IDS("position_ids", TV_OPTIONAL)),
      .outputs = TV_PORTS(IN("output"), IDS("mask_index", TV_OPTIONAL), MAYBE("embedding_sum")),
      .attributes = TV_ATTRIBUTES(EPSILON, {TV_MAYBE("mask_index_type", INT)})},
     .adapt = adapt_embed_layer_norm},
    {{TV_FOREIGN("QEmbedLayerNormalization"),
      .inputs = TV_PORTS(
          IDS("input_ids", 0), IDS("segment_ids", TV_OPTIONAL), BYTES("word_embedding_quant", 0),
          BYTES("position_embedding_quant", 0), BYTES("segment_embedding", TV_OPTIONAL),
          BYTES("gamma_quant", 0), BYTES("beta_quant", 0), IDS("mask", TV_OPTIONAL),
          IN("word_embedding_scale"), IN("position_embedding_scale"), MAYBE("segment_embedding_scale"),
          IN("gamma_scale"), IN("beta_scale"), BYTES("word_embedding_zero_point", 0),
          BYTES("position_embedding_zero_point", 0), BYTES("segment_embedding_zero_point", TV_OPTIONAL),
          BYTES("gamma_zero_point", 0), BYTES("beta_zero_point", 0)),
      .outputs = TV_PORTS(IN("layernorm_out"), IDS("mask_index_out", TV_OPTIONAL)),
      .attributes = TV_ATTRIBUTES(EPSILON, {TV_MAYBE("mask_index_type", INT)})},
     adapt_embed_layer_norm,
     "quantised"},
    {{TV_FOREIGN("FusedMatMul"), .inputs = TV_PORTS(IN("A"), IN("B")), ONE_OUTPUT,
      .attributes =
          TV_ATTRIBUTES(PRODUCT_ATTRIBUTES, {TV_INT("transBatchA", 0)}, {TV_INT("transBatchB", 0)})},
     .adapt = adapt_fused_matmul},
    {{TV_FOREIGN("TransposeMatMul"), .inputs = TV_PORTS(IN("A"), IN("B")), ONE_OUTPUT,
      .attributes = TV_ATTRIBUTES(PRODUCT_ATTRIBUTES)},
     .adapt = adapt_fused_matmul},
    {{TV_FOREIGN("FusedGemm"), .inputs = TV_PORTS(IN("A"), IN("B"), MAYBE("C")), ONE_OUTPUT,
      .attributes = TV_ATTRIBUTES(
          PRODUCT_ATTRIBUTES, {TV_FLOAT("beta", 1)},
          {TV_MAYBE("activation", STRING),
           .choices = "Elu|HardSigmoid|LeakyRelu|Relu|Selu|Sigmoid|Softplus|Softsign|Tanh|ThresholdedRelu"},
          {TV_MAYBE("activation_alpha", FLOAT)}, {TV_MAYBE("activation_beta", FLOAT)},
          {TV_MAYBE("activation_gamma", FLOAT)})},
     .adapt = adapt_fused_gemm},
    {{TV_FOREIGN("FusedConv"), .inputs = TV_PORTS(IN("X"), IN("W"), MAYBE("B"), MAYBE("Z")), ONE_OUTPUT,
      .attributes = TV_ATTRIBUTES(TV_CONV_ATTRIBUTE_SPECS,
                                  {TV_MAYBE("activation", STRING),
                                   .choices = "Clip|HardSigmoid|HardSwish|LeakyRelu|Relu|Sigmoid|Tanh"},
                                  {TV_MAYBE("activation_params", FLOATS)})},
     .adapt = adapt_fused_conv},
    {{TV_FOREIGN("CDist"), .inputs = TV_PORTS(IN("A"), IN("B")), ONE_OUTPUT,
      .attributes = TV_ATTRIBUTES({TV_TEXT("metric", "sqeuclidean"), .choices = "euclidean|sqeuclidean"})},
     .adapt = adapt_distances},
};

TV_DEFINE_ADAPTERS(microsoft, adapters);
