// Every way to write a quantised product becomes QuantizedConv or QuantizedMatMul (ops/quantized_product.h):
// a float operator behind DequantizeLinear, QLinearConv, or the integer sums that dynamic quantisation
// rescales. The new node starts with a float result, and epilogues.c gives it what follows.
#include <math.h>

#include "base/checked.h"
#include "passes/quantized/product.h"
#include "passes/quantized/quantized.h"
#include "passes/rewrite/pattern.h"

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
static bool take_operand(tv_product_draft *fused, tv_quantized_role first, const tv_node *dequantize,
                         int axis) {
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

// The most that one channel's weights add up to, above their zero point or below it. The channels lie along
// the first axis, or along the second of two.
static int64_t largest_total(const tv_tensor *w, const tv_tensor *zero_points, int axis) {
  const int64_t channels = w->dims[axis];
  const int64_t depth = tv_tensor_count(w) / channels;
  const int64_t step = axis == 0 ? 1 : channels;
  const uint8_t flip = w->dtype == TV_INT8 ? 0x80 : 0;
  int64_t largest = 0;
  for (int64_t channel = 0; channel < channels; channel++) {
    const uint8_t *bytes = (const uint8_t *)w->data + channel * (axis == 0 ? depth : 1);
    const int64_t zero =
        zero_points != NULL ? tv_tensor_get_int(zero_points, channel % tv_tensor_count(zero_points)) : 0;
    int64_t above = 0;
    int64_t below = 0;
    for (int64_t index = 0; index < depth; index++) {
      const int64_t weight = (bytes[index * step] ^ flip) - flip - zero;
      above += tv_max(weight, 0);
      below += tv_max(-weight, 0);
    }
    largest = tv_max(largest, tv_max(above, below));
  }
  return largest;
}

// Whether no sum can leave 32 bits, whatever the input is. Only a very deep product needs a look at its
// weights.
static bool has_light_weights(tv_edit *edit, const tv_product_draft *fused, int axis) {
  enum { MOST_TOTAL = INT32_MAX / UINT8_MAX };
  const tv_constant *w = tv_value_constant(fused->draft.inputs[TV_QUANTIZED_W]);
  const tv_value *zero_points = fused->draft.inputs[TV_QUANTIZED_W_ZERO_POINT];
  if (tv_tensor_count(&w->tensor) / tv_max(w->tensor.dims[axis], 1) <= MOST_TOTAL / UINT8_MAX) {
    return true;
  }
  const tv_tensor *zeros = tv_value_constant(zero_points) != NULL ? zero_points->fact.data : NULL;
  tv_tensor loaded;
  if ((zero_points != NULL && zeros == NULL) || !tv_edit_check(edit, tv_constant_load(w, &loaded))) {
    return false;
  }
  const bool light = largest_total(&loaded, zeros, axis) <= MOST_TOTAL;
  tv_tensor_release(&loaded);
  return light;
}

static bool fuse_dequantized(const tv_match *match, tv_edit *edit) {
  const tv_node *transpose = tv_match_node(match, "transposed");
  const bool convolves = tv_node_is(edit->root, "Conv");
  tv_linear real;
  tv_known_ints permutation;
  tv_product_draft fused;
  if (!tv_linear_read(edit->root, &real) || tv_value_dtype(real.data) != TV_FLOAT32 ||
      !tv_product_start(edit->root, &fused) || (!convolves && tv_value_shape(real.weights)->rank != 2) ||
      (transpose != NULL && !(tv_node_permutation(transpose, &permutation) && permutation.items[0] == 1))) {
    return false;
  }
  const int axis = transpose != NULL ? 1 - real.weight_axis : real.weight_axis;
  if (!convolves) {
    tv_product_set(&fused, (tv_attribute)TV_SET_INT("transB", axis == 0));
  }
  fused.draft.inputs[TV_QUANTIZED_SHIFT] = real.bias;
  return take_operand(&fused, TV_QUANTIZED_X, tv_match_node(match, "x"), -1) &&
         take_operand(&fused, TV_QUANTIZED_W, tv_match_node(match, "w"), axis) &&
         has_light_weights(edit, &fused, axis) && tv_product_replace_root(edit, &fused);
}

static bool fuse_operator_form(const tv_match *match, tv_edit *edit) {
  (void)match;
  tv_product_draft fused;
  if (!tv_product_copy(edit->root, &fused)) {
    return false;
  }
  fused.draft.inputs[TV_QUANTIZED_W_ZERO_POINT] = unless_zeros(fused.draft.inputs[TV_QUANTIZED_W_ZERO_POINT]);
  return tv_product_replace_root(edit, &fused);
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

static bool fuse_rescaled_sums(const tv_match *match, tv_edit *edit) {
  const tv_node *sums = tv_match_node(match, "sums");
  tv_value *x_scale = tv_match_value(match, "x_scale");
  tv_value *w_scale = tv_match_value(match, "w_scale");
  tv_product_draft fused;
  tv_value **inputs = fused.draft.inputs;
  if (!tv_product_copy(sums, &fused) || tv_value_dtype(w_scale) != TV_FLOAT32 ||
      !tv_linear_fits_channels(&fused.channels, w_scale) || !is_single(x_scale) ||
      (x_scale != NULL && !tv_linear_fits_channels(&fused.channels, x_scale)) ||
      !is_single(inputs[TV_QUANTIZED_X_ZERO_POINT]) ||
      !is_single_or_vector(inputs[TV_QUANTIZED_W_ZERO_POINT], fused.channels.channels) ||
      (!tv_quantized_is_conv(sums) && tv_value_shape(inputs[TV_QUANTIZED_W])->rank != 2)) {
    return false;
  }
  inputs[TV_QUANTIZED_X_SCALE] = x_scale;
  inputs[TV_QUANTIZED_W_SCALE] = tv_product_vector(edit, tv_fact_count(&w_scale->fact), w_scale);
  inputs[TV_QUANTIZED_W_ZERO_POINT] = unless_zeros(inputs[TV_QUANTIZED_W_ZERO_POINT]);
  return tv_product_replace_root(edit, &fused);
}

#define X "x=~DequantizeLinear"
#define W "w=~DequantizeLinear(#weights)"
#define SUMS "Cast(sums=(MatMulInteger | ConvInteger))"

static const tv_fusion FUSIONS[] = {
    {"Conv(" X ", " W ") | MatMul(" X ", " W ") | Gemm(" X ", " W ")", fuse_dequantized},
    {"MatMul(" X ", transposed=~Transpose(" W "))", fuse_dequantized},
    {"QLinearConv", fuse_operator_form},
    {"QLinearMatMul(_, _, _, #w)", fuse_operator_matmul},
    {"Mul(" SUMS ", ~Mul(x_scale, #w_scale)) | Mul(" SUMS ", #w_scale)", fuse_rescaled_sums},
};

tv_status tv_fuse_quantized(tv_graph *graph) {
  TV_TRY(tv_simplify_quantized(graph));
  TV_TRY(tv_fuse(graph, FUSIONS, TV_COUNT_OF(FUSIONS)));
  TV_TRY(tv_convolve_channels(graph));
  TV_TRY(tv_fuse_quantized_epilogues(graph));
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
  tv_product_draft fused;
  tv_product_start(edit->root, &fused);  // Single parameters need no count of the channels.
  return edit->root->device == NULL && tv_value_dtype(edit->root->outputs[0]) == TV_FLOAT32 &&
         take_operand(&fused, TV_QUANTIZED_X, tv_match_node(match, "x"), -1) &&
         take_operand(&fused, TV_QUANTIZED_W, tv_match_node(match, "w"), -1) &&
         tv_value_shape(fused.draft.inputs[TV_QUANTIZED_W])->rank >= 2 &&
         has_small_sums(tv_match_node(match, "x")) && tv_product_replace_root(edit, &fused);
}

static bool fuse_operator_activations(const tv_match *match, tv_edit *edit) {
  (void)match;
  tv_product_draft fused;
  tv_product_copy(edit->root, &fused);
  return edit->root->device == NULL && has_plain_parameters(edit->root, 1) &&
         tv_product_replace_root(edit, &fused);
}

static bool quantize_activations(const tv_match *match, tv_edit *edit) {
  tv_quantization result;
  tv_product_draft fused;
  tv_product_copy(tv_match_node(match, "product"), &fused);
  return tv_quantization_of(edit->root, &result) && tv_product_quantize(edit, &fused, result);
}

tv_status tv_fuse_quantized_activations(tv_graph *graph) {
  static const tv_fusion ON_ACTIVATIONS[] = {
      {"MatMul(" X ", w=~DequantizeLinear)", fuse_activations},
      {"QLinearMatMul", fuse_operator_activations},
      {"QuantizeLinear(product=QuantizedMatMul)", quantize_activations},
  };
  return tv_fuse(graph, ON_ACTIVATIONS, TV_COUNT_OF(ON_ACTIVATIONS));
}
