// Every way to write a quantised product becomes QuantizedConv or QuantizedMatMul (ops/quantized_product.h):
// a float operator behind DequantizeLinear, QLinearConv, or the integer sums that dynamic quantisation
// rescales. The new node starts with a float result, and takes over what follows, one node at a time.
#include <math.h>

#include "ops/quantized_product.h"
#include "passes/fuse/linear.h"
#include "passes/quantized/quantized.h"
#include "passes/rewrite/pattern.h"

typedef struct product {
  tv_draft draft;
  tv_linear channels;  // Only its node, shape, channel_axis and channels.
  int attribute_count;
} product;

// `node` gives its name and attributes. Only the CPU has the integer kernels.
static bool start_product(const tv_node *node, product *out_product) {
  const bool convolves = (node->op->flags & TV_OP_SPATIAL) != 0;
  const tv_shape *shape = tv_value_shape(node->outputs[0]);
  const int axis = convolves ? 1 : shape->rank - 1;
  *out_product = (product){
      .draft = {.op = convolves ? "QuantizedConv" : "QuantizedMatMul", .like = node},
      .channels = {
          .node = node, .shape = shape, .channel_axis = axis, .channels = tv_shape_dim(shape, axis).value}};
  return node->device == NULL && shape->rank >= 1 && tv_dim_is_known(tv_shape_dim(shape, axis));
}

static bool copy_product(const tv_node *node, product *out_product) {
  const bool known = start_product(node, out_product);
  for (int role = 0; role < TV_QUANTIZED_ROLE_COUNT; role++) {
    out_product->draft.inputs[role] = tv_node_input(node, tv_quantized_position(node, role));
  }
  return known;
}

static void set_attribute(product *fused, tv_attribute attribute) {
  fused->draft.attributes[fused->attribute_count++] = attribute;
}

static bool replace_root(tv_edit *edit, const product *fused) {
  tv_edit_replace_root(edit, tv_edit_add(edit, &fused->draft));
  return true;
}

static bool is_single(const tv_value *value) {
  return value == NULL || tv_fact_count(&value->fact) == 1;
}

static bool is_single_or_vector(const tv_value *value, int64_t length) {
  return is_single(value) || (tv_value_shape(value)->rank == 1 && tv_fact_count(&value->fact) == length);
}

static tv_value *unless_zeros(tv_value *zero_point) {
  const tv_tensor *data = tv_value_constant(zero_point) != NULL ? zero_point->fact.data : NULL;
  bool zeros = data != NULL;
  for (int64_t index = 0; zeros && index < tv_tensor_count(data); index++) {
    zeros = tv_tensor_get_int(data, index) == 0;
  }
  return zeros ? NULL : zero_point;
}

// Takes a DequantizeLinear's inputs for the three roles from `first` on. They may vary along `axis`, unless
// that is -1.
static bool take_operand(product *fused, tv_quantized_role first, const tv_node *dequantize, int axis) {
  tv_value **inputs = &fused->draft.inputs[first];
  for (int index = 0; index < 3; index++) {
    inputs[index] = tv_node_input(dequantize, index);
  }
  const int64_t given = tv_node_int(dequantize, "axis");
  const bool along_channels = axis >= 0 && tv_node_int(dequantize, "block_size") == 0 &&
                              (given == axis || given + tv_value_shape(inputs[0])->rank == axis);
  const int64_t length = along_channels ? fused->channels.channels : 1;
  const bool fits = is_single_or_vector(inputs[1], length) && is_single_or_vector(inputs[2], length);
  inputs[2] = unless_zeros(inputs[2]);
  return fits && (tv_value_dtype(inputs[0]) == TV_INT8 || tv_value_dtype(inputs[0]) == TV_UINT8) &&
         tv_value_dtype(inputs[1]) == TV_FLOAT32;
}

static bool fuse_dequantized(const tv_match *match, tv_edit *edit) {
  const tv_node *transpose = tv_match_node(match, "transposed");
  const bool convolves = tv_node_is(edit->root, "Conv");
  tv_linear real;
  tv_known_ints permutation;
  product fused;
  if (!tv_linear_read(edit->root, &real) || tv_value_dtype(real.data) != TV_FLOAT32 ||
      !start_product(edit->root, &fused) || (!convolves && tv_value_shape(real.weights)->rank != 2) ||
      (transpose != NULL && !(tv_node_permutation(transpose, &permutation) && permutation.items[0] == 1))) {
    return false;
  }
  const int axis = transpose != NULL ? 1 - real.weight_axis : real.weight_axis;
  if (!convolves) {
    set_attribute(&fused, (tv_attribute)TV_SET_INT("transB", axis == 0));
  }
  fused.draft.inputs[TV_QUANTIZED_SHIFT] = real.bias;
  return take_operand(&fused, TV_QUANTIZED_X, tv_match_node(match, "x"), -1) &&
         take_operand(&fused, TV_QUANTIZED_W, tv_match_node(match, "w"), axis) && replace_root(edit, &fused);
}

static bool fuse_operator_form(const tv_match *match, tv_edit *edit) {
  (void)match;
  product fused;
  if (!copy_product(edit->root, &fused)) {
    return false;
  }
  fused.draft.inputs[TV_QUANTIZED_W_ZERO_POINT] = unless_zeros(fused.draft.inputs[TV_QUANTIZED_W_ZERO_POINT]);
  return replace_root(edit, &fused);
}

// Whether a QLinearMatMul is of bytes, with parameters that a QuantizedMatMul can have.
static bool has_plain_parameters(const tv_node *node, int64_t columns) {
  tv_quantization bytes;
  const tv_value *w = tv_node_input(node, TV_QUANTIZED_W);
  return tv_quantization_read(node, TV_QUANTIZED_X_SCALE, tv_node_input(node, TV_QUANTIZED_X), &bytes) &&
         tv_quantization_read(node, TV_QUANTIZED_Y_SCALE, node->outputs[0], &bytes) &&
         tv_value_shape(w)->rank >= 2 && (tv_value_dtype(w) == TV_INT8 || tv_value_dtype(w) == TV_UINT8) &&
         is_single_or_vector(tv_node_input(node, TV_QUANTIZED_W_SCALE), columns) &&
         is_single_or_vector(tv_node_input(node, TV_QUANTIZED_W_ZERO_POINT), columns) &&
         tv_value_shape(tv_node_input(node, TV_QUANTIZED_W_SCALE))->rank <= 1;
}

static bool fuse_operator_matmul(const tv_match *match, tv_edit *edit) {
  const tv_shape *w = tv_value_shape(tv_match_value(match, "w"));
  return w->rank == 2 && has_plain_parameters(edit->root, w->dims[1].value) &&
         fuse_operator_form(match, edit);
}

static tv_value *flatten(tv_edit *edit, tv_value *value) {
  return tv_edit_reshape(edit, value, &(tv_shape){1, {tv_dim_of(tv_fact_count(&value->fact))}});
}

static bool fuse_rescaled_sums(const tv_match *match, tv_edit *edit) {
  const tv_node *sums = tv_match_node(match, "sums");
  tv_value *x_scale = tv_match_value(match, "x_scale");
  tv_value *w_scale = tv_match_value(match, "w_scale");
  product fused;
  tv_value **inputs = fused.draft.inputs;
  if (!copy_product(sums, &fused) || tv_value_dtype(w_scale) != TV_FLOAT32 ||
      !tv_linear_fits_channels(&fused.channels, w_scale) || !is_single(x_scale) ||
      (x_scale != NULL && !tv_linear_fits_channels(&fused.channels, x_scale)) ||
      !is_single(inputs[TV_QUANTIZED_X_ZERO_POINT]) ||
      !is_single_or_vector(inputs[TV_QUANTIZED_W_ZERO_POINT], fused.channels.channels) ||
      (!tv_quantized_is_conv(sums) && tv_value_shape(inputs[TV_QUANTIZED_W])->rank != 2)) {
    return false;
  }
  inputs[TV_QUANTIZED_X_SCALE] = x_scale;
  inputs[TV_QUANTIZED_W_SCALE] = flatten(edit, w_scale);
  inputs[TV_QUANTIZED_W_ZERO_POINT] = unless_zeros(inputs[TV_QUANTIZED_W_ZERO_POINT]);
  return replace_root(edit, &fused);
}

// A product whose result is still float, and has no activation yet.
static bool read_open_product(const tv_match *match, product *out_product) {
  const tv_node *node = tv_match_node(match, "product");
  const tv_epilogue epilogue = tv_fused_epilogue(node);
  return copy_product(node, out_product) && tv_value_dtype(node->outputs[0]) == TV_FLOAT32 &&
         tv_epilogue_is_none(&epilogue);
}

static bool fuse_shift(const tv_match *match, tv_edit *edit) {
  tv_value *shift = tv_match_value(match, "shift");
  product fused;
  if (!read_open_product(match, &fused) || fused.draft.inputs[TV_QUANTIZED_SHIFT] != NULL ||
      !tv_linear_fits_channels(&fused.channels, shift) ||
      tv_fact_count(&shift->fact) != fused.channels.channels) {
    return false;
  }
  fused.draft.inputs[TV_QUANTIZED_SHIFT] = flatten(edit, shift);
  return replace_root(edit, &fused);
}

static bool fuse_residual(const tv_match *match, tv_edit *edit) {
  tv_value *residual = tv_match_value(match, "residual");
  product fused;
  if (!read_open_product(match, &fused) || fused.draft.inputs[TV_QUANTIZED_RESIDUAL] != NULL ||
      residual == tv_match_value(match, "product") || !tv_linear_assume_shape(&fused.channels, residual)) {
    return false;
  }
  fused.draft.inputs[TV_QUANTIZED_RESIDUAL] = residual;
  return replace_root(edit, &fused);
}

static void set_activation(product *fused, tv_activation activation) {
  set_attribute(fused, (tv_attribute)TV_SET_INT("activation", activation.kind));
  set_attribute(fused, (tv_attribute)TV_SET_FLOAT("alpha", activation.alpha));
  set_attribute(fused, (tv_attribute)TV_SET_FLOAT("beta", activation.beta));
}

static bool fuse_activation(const tv_match *match, tv_edit *edit) {
  tv_activation activation;
  product fused;
  if (!read_open_product(match, &fused) || !tv_node_activation(edit->root, &activation)) {
    return false;
  }
  set_activation(&fused, activation);
  return replace_root(edit, &fused);
}

static bool quantize_result(tv_edit *edit, product *fused, tv_quantization result) {
  fused->draft.inputs[TV_QUANTIZED_Y_SCALE] = tv_node_input(edit->root, 1);
  fused->draft.inputs[TV_QUANTIZED_Y_ZERO_POINT] = tv_edit_scalar(edit, result.dtype, result.zero_point);
  return replace_root(edit, fused);
}

static void add_bytes(product *fused, tv_value *bytes, tv_quantization residual, float sum_scale, float low,
                      float high) {
  fused->draft.inputs[TV_QUANTIZED_RESIDUAL] = bytes;
  set_attribute(fused, (tv_attribute)TV_SET_FLOAT("sum_scale", sum_scale));
  set_attribute(fused, (tv_attribute)TV_SET_FLOAT("sum_low", low));
  set_attribute(fused, (tv_attribute)TV_SET_FLOAT("sum_high", high));
  set_attribute(fused, (tv_attribute)TV_SET_FLOAT("residual_scale", residual.scale));
  set_attribute(fused, (tv_attribute)TV_SET_FLOAT("residual_zero_point", residual.zero_point));
}

// A residual that is only dequantised can be read as bytes. The product is then rounded first, but to steps
// as fine as the last place of a float, and to bounds from which no residual leads back into the range.
static void read_residual_as_bytes(product *fused, const tv_node *node, tv_quantization result) {
  const float fineness = 0x1p16F;
  const float reach = 0x1p14F;  // in steps of the result
  const tv_value *real = fused->draft.inputs[TV_QUANTIZED_RESIDUAL];
  const tv_epilogue epilogue = tv_fused_epilogue(node);
  tv_quantization residual;
  float low = 0;
  float high = 0;
  if (real != NULL && tv_node_is(real->producer, "DequantizeLinear") &&
      tv_nodes_can_fuse(real->producer, node) && tv_quantization_of(real->producer, &residual) &&
      residual.dtype == TV_UINT8 && tv_epilogue_as_clamp(&epilogue, &low, &high) &&
      isnormal(result.scale / fineness) && residual.scale / result.scale * UINT8_MAX < reach / 2) {
    add_bytes(fused, tv_node_input(real->producer, 0), residual, result.scale / fineness, -reach * fineness,
              reach * fineness);
  }
}

static bool fuse_quantize(const tv_match *match, tv_edit *edit) {
  const tv_node *node = tv_match_node(match, "product");
  tv_quantization result;
  product fused;
  if (!copy_product(node, &fused) || !tv_quantization_of(edit->root, &result)) {
    return false;
  }
  read_residual_as_bytes(&fused, node, result);
  return quantize_result(edit, &fused, result);
}

// The bounds of a product's bytes, less their zero point. False if its activation is more than a clamp.
static bool read_steps(const tv_node *node, tv_quantization sum, float *out_low, float *out_high) {
  const tv_epilogue epilogue = tv_fused_epilogue(node);
  const float lowest = (sum.dtype == TV_INT8 ? (float)INT8_MIN : 0.0F) - sum.zero_point;
  const bool clamps = tv_epilogue_as_clamp(&epilogue, out_low, out_high);
  *out_low = fminf(fmaxf(*out_low / sum.scale, lowest), lowest + UINT8_MAX);
  *out_high = fminf(fmaxf(*out_high / sum.scale, lowest), lowest + UINT8_MAX);
  return clamps;
}

static bool fuse_quantized_residual(const tv_match *match, tv_edit *edit) {
  const tv_node *node = tv_match_node(match, "product");
  const tv_node *other = tv_match_node(match, "residual");
  const tv_node *clamp = tv_match_node(match, "clamp");
  tv_value *bytes = tv_node_input(other, 0);
  tv_quantization written;
  tv_quantization read;
  tv_quantization residual;
  tv_quantization result;
  tv_activation activation = {0};
  float low = 0;
  float high = 0;
  product fused;
  if (!copy_product(node, &fused) || fused.draft.inputs[TV_QUANTIZED_RESIDUAL] != NULL ||
      bytes == node->outputs[0] ||
      !tv_quantization_read(node, TV_QUANTIZED_Y_SCALE, node->outputs[0], &written) ||
      !tv_quantization_of(tv_match_node(match, "sum"), &read) || written.scale != read.scale ||
      written.zero_point != read.zero_point || !tv_quantization_of(other, &residual) ||
      residual.dtype != TV_UINT8 || !tv_quantization_of(edit->root, &result) ||
      !read_steps(node, written, &low, &high) || (clamp != NULL && !tv_node_activation(clamp, &activation)) ||
      !tv_linear_assume_shape(&fused.channels, bytes)) {
    return false;
  }
  set_activation(&fused, activation);
  add_bytes(&fused, bytes, residual, written.scale, low, high);
  return quantize_result(edit, &fused, result);
}

#define X "x=~DequantizeLinear"
#define W "w=~DequantizeLinear(#weights)"
#define SUMS "Cast(sums=(MatMulInteger | ConvInteger))"
#define PRODUCT "product=(QuantizedConv | QuantizedMatMul)"
#define ADDED "Add(sum=DequantizeLinear(" PRODUCT "), residual=~DequantizeLinear)"

static const tv_fusion FUSIONS[] = {
    {"Conv(" X ", " W ") | MatMul(" X ", " W ") | Gemm(" X ", " W ")", fuse_dequantized},
    {"MatMul(" X ", transposed=~Transpose(" W "))", fuse_dequantized},
    {"QLinearConv", fuse_operator_form},
    {"QLinearMatMul(_, _, _, #w)", fuse_operator_matmul},
    {"Mul(" SUMS ", ~Mul(x_scale, #w_scale)) | Mul(" SUMS ", #w_scale)", fuse_rescaled_sums},
    {"Add(" PRODUCT ", shift)", fuse_shift},
    {"Add(" PRODUCT ", residual)", fuse_residual},
    {"Relu(" PRODUCT ") | Clip(" PRODUCT ") | LeakyRelu(" PRODUCT ") | Tanh(" PRODUCT ")", fuse_activation},
    {"Sigmoid(" PRODUCT ") | HardSigmoid(" PRODUCT ")", fuse_activation},
    {"Gelu(" PRODUCT ") | Swish(" PRODUCT ") | HardSwish(" PRODUCT ")", fuse_activation},
    {"QuantizeLinear(" PRODUCT ")", fuse_quantize},
    {"QuantizeLinear(" ADDED " | clamp=Relu(" ADDED ") | clamp=Clip(" ADDED "))", fuse_quantized_residual},
};

tv_status tv_fuse_quantized(tv_graph *graph) {
  TV_TRY(tv_simplify_quantized(graph));
  TV_TRY(tv_fuse(graph, FUSIONS, TV_COUNT_OF(FUSIONS)));
  return tv_tabulate_quantized(graph);
}

// By what factor at most a table moves bytes away from their zero point.
static float gain_of(const tv_tensor *table, float zero_before, float zero_after) {
  float gain = 0;
  for (int byte = 0; byte <= UINT8_MAX; byte++) {
    const float after = fabsf((float)tv_tensor_get_int(table, byte) - zero_after);
    gain = fmaxf(gain, after > 0 ? after / fabsf((float)byte - zero_before) : 0);
  }
  return gain;
}

// Whether no sum can leave 32 bits. Either a row is short, or it is a softmax, whose bytes add up to at most
// twice the number of steps that make 1.
static bool has_small_sums(const tv_node *dequantize) {
  const float most_steps = (float)(INT32_MAX / UINT8_MAX);
  const tv_value *x = tv_node_input(dequantize, 0);
  const tv_dim depth = tv_shape_dim(tv_value_shape(x), -1);
  if (tv_dim_is_known(depth)) {
    return (float)depth.value * UINT8_MAX < most_steps;
  }
  tv_value *table = NULL;
  const tv_node *quantize = tv_bytes_origin(dequantize, x, &table);
  tv_quantization made;
  tv_quantization read;
  if (!tv_node_is(quantize, "QuantizeLinear") || !tv_quantization_of(quantize, &made) ||
      !tv_quantization_of(dequantize, &read) ||
      (table != NULL ? table->fact.data == NULL : made.zero_point != read.zero_point)) {
    return false;
  }
  const tv_node *softmax = tv_node_input(quantize, 0)->producer;
  const float gain = table != NULL ? gain_of(table->fact.data, made.zero_point, read.zero_point) : 1;
  return tv_node_is(softmax, "Softmax") && tv_node_works_on_last_axis(softmax) &&
         2 / made.scale * gain < most_steps;
}

static bool fuse_activations(const tv_match *match, tv_edit *edit) {
  product fused;
  start_product(edit->root, &fused);  // Single parameters need no count of the channels.
  return edit->root->device == NULL && tv_value_dtype(edit->root->outputs[0]) == TV_FLOAT32 &&
         take_operand(&fused, TV_QUANTIZED_X, tv_match_node(match, "x"), -1) &&
         take_operand(&fused, TV_QUANTIZED_W, tv_match_node(match, "w"), -1) &&
         tv_value_shape(fused.draft.inputs[TV_QUANTIZED_W])->rank >= 2 &&
         has_small_sums(tv_match_node(match, "x")) && replace_root(edit, &fused);
}

static bool fuse_operator_activations(const tv_match *match, tv_edit *edit) {
  (void)match;
  product fused;
  copy_product(edit->root, &fused);
  return edit->root->device == NULL && has_plain_parameters(edit->root, 1) && replace_root(edit, &fused);
}

static bool quantize_activations(const tv_match *match, tv_edit *edit) {
  tv_quantization result;
  product fused;
  copy_product(tv_match_node(match, "product"), &fused);
  return tv_quantization_of(edit->root, &result) && quantize_result(edit, &fused, result);
}

tv_status tv_fuse_quantized_activations(tv_graph *graph) {
  static const tv_fusion ON_ACTIVATIONS[] = {
      {"MatMul(" X ", w=~DequantizeLinear)", fuse_activations},
      {"QLinearMatMul", fuse_operator_activations},
      {"QuantizeLinear(product=QuantizedMatMul)", quantize_activations},
  };
  return tv_fuse(graph, ON_ACTIVATIONS, TV_COUNT_OF(ON_ACTIVATIONS));
}
