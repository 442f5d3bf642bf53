// A quantised product takes over what follows it, one node at a time.
#include <math.h>

#include "passes/quantized/product.h"
#include "passes/quantized/quantized.h"
#include "passes/rewrite/pattern.h"

// A product whose result is still float, and has no activation yet.
static bool read_open_product(const tv_match *match, tv_product_draft *out_product) {
  const tv_node *node = tv_match_node(match, "product");
  const tv_epilogue epilogue = tv_fused_epilogue(node);
  return tv_product_copy(node, out_product) && tv_value_dtype(node->outputs[0]) == TV_FLOAT32 &&
         tv_epilogue_is_none(&epilogue);
}

static bool fuse_shift(const tv_match *match, tv_edit *edit) {
  tv_value *shift = tv_match_value(match, "shift");
  tv_product_draft fused;
  if (!read_open_product(match, &fused) || fused.draft.inputs[TV_QUANTIZED_SHIFT] != NULL ||
      fused.draft.inputs[TV_QUANTIZED_OFFSETS] != NULL || !tv_linear_fits_channels(&fused.channels, shift) ||
      tv_fact_count(&shift->fact) != fused.channels.channels) {
    return false;
  }
  fused.draft.inputs[TV_QUANTIZED_SHIFT] = tv_product_vector(edit, fused.channels.channels, shift);
  return tv_product_replace_root(edit, &fused);
}

static bool fuse_residual(const tv_match *match, tv_edit *edit) {
  tv_value *residual = tv_match_value(match, "residual");
  tv_product_draft fused;
  if (!read_open_product(match, &fused) || fused.draft.inputs[TV_QUANTIZED_RESIDUAL] != NULL ||
      residual == tv_match_value(match, "product") || !tv_linear_assume_shape(&fused.channels, residual)) {
    return false;
  }
  fused.draft.inputs[TV_QUANTIZED_RESIDUAL] = residual;
  return tv_product_replace_root(edit, &fused);
}

static void set_activation(tv_product_draft *fused, tv_activation activation) {
  tv_product_set(fused, (tv_attribute)TV_SET_INT("activation", activation.kind));
  tv_product_set(fused, (tv_attribute)TV_SET_FLOAT("alpha", activation.alpha));
  tv_product_set(fused, (tv_attribute)TV_SET_FLOAT("beta", activation.beta));
}

static bool fuse_activation(const tv_match *match, tv_edit *edit) {
  tv_activation activation;
  tv_product_draft fused;
  if (!read_open_product(match, &fused) || !tv_node_activation(edit->root, &activation)) {
    return false;
  }
  set_activation(&fused, activation);
  return tv_product_replace_root(edit, &fused);
}

// To a multiple of `scale`, from `low` to `high` times that.
typedef struct rounding {
  float scale;
  float low;
  float high;
} rounding;

static void add_bytes(tv_product_draft *fused, rounding sum, tv_value *bytes, tv_quantization residual) {
  fused->draft.inputs[TV_QUANTIZED_RESIDUAL] = bytes;
  tv_product_set(fused, (tv_attribute)TV_SET_FLOAT("sum_scale", sum.scale));
  tv_product_set(fused, (tv_attribute)TV_SET_FLOAT("sum_low", sum.low));
  tv_product_set(fused, (tv_attribute)TV_SET_FLOAT("sum_high", sum.high));
  tv_product_set(fused, (tv_attribute)TV_SET_FLOAT("residual_scale", residual.scale));
  tv_product_set(fused, (tv_attribute)TV_SET_FLOAT("residual_zero_point", residual.zero_point));
}

// A residual that is only dequantised can be read as bytes. The product is then rounded first, but to steps
// as fine as the last place of a float, and to bounds from which no residual leads back into the range.
static void read_residual_as_bytes(tv_product_draft *fused, const tv_node *node, tv_quantization result) {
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
    add_bytes(fused, (rounding){result.scale / fineness, -reach * fineness, reach * fineness},
              tv_node_input(real->producer, 0), residual);
  }
}

static bool fuse_quantize(const tv_match *match, tv_edit *edit) {
  const tv_node *node = tv_match_node(match, "product");
  tv_quantization result;
  tv_product_draft fused;
  if (!tv_product_copy(node, &fused) || !tv_quantization_of(edit->root, &result)) {
    return false;
  }
  read_residual_as_bytes(&fused, node, result);
  return tv_product_quantize(edit, &fused, result);
}

// What the bytes of a product without a residual do to its result. False if `dequantize` reads them with
// another scale, or if its activation is more than a clamp.
static bool read_rounding(const tv_node *node, const tv_node *dequantize, rounding *out_rounding) {
  const tv_epilogue epilogue = tv_fused_epilogue(node);
  tv_quantization made;
  tv_quantization read;
  float low = 0;
  float high = 0;
  if (tv_node_input(node, TV_QUANTIZED_RESIDUAL) != NULL ||
      !tv_quantization_read(node, TV_QUANTIZED_Y_SCALE, node->outputs[0], &made) ||
      !tv_quantization_of(dequantize, &read) || made.scale != read.scale ||
      made.zero_point != read.zero_point || !tv_epilogue_as_clamp(&epilogue, &low, &high)) {
    return false;
  }
  const float lowest = (made.dtype == TV_INT8 ? (float)INT8_MIN : 0.0F) - made.zero_point;
  *out_rounding = (rounding){made.scale, fminf(fmaxf(low / made.scale, lowest), lowest + UINT8_MAX),
                             fminf(fmaxf(high / made.scale, lowest), lowest + UINT8_MAX)};
  return true;
}

static bool fuse_quantized_residual(const tv_match *match, tv_edit *edit) {
  const tv_node *node = tv_match_node(match, "product");
  const tv_node *other = tv_match_node(match, "residual");
  const tv_node *clamp = tv_match_node(match, "clamp");
  tv_value *bytes = tv_node_input(other, 0);
  tv_quantization residual;
  tv_quantization result;
  rounding sum;
  tv_activation activation = {0};
  tv_product_draft fused;
  if (!tv_product_copy(node, &fused) || bytes == node->outputs[0] ||
      !read_rounding(node, tv_match_node(match, "sum"), &sum) || !tv_quantization_of(other, &residual) ||
      residual.dtype != TV_UINT8 || !tv_quantization_of(edit->root, &result) ||
      (clamp != NULL && !tv_node_activation(clamp, &activation)) ||
      !tv_linear_assume_shape(&fused.channels, bytes)) {
    return false;
  }
  set_activation(&fused, activation);
  add_bytes(&fused, sum, bytes, residual);
  return tv_product_quantize(edit, &fused, result);
}

// A sum that only a norm reads, perhaps with a residual, is left to that step, which can then read bytes.
static bool leads_to_norm(const tv_value *sum) {
  const tv_node *user = tv_value_only_user(sum);
  user = tv_node_is(user, "Add") ? tv_value_only_user(user->outputs[0]) : user;
  return tv_node_is(user, "LayerNormalization") || tv_node_is(user, "RMSNormalization");
}

// ONNX Runtime's quantiser rounds the result of a MatMul before its bias is added.
static bool fuse_offsets(const tv_match *match, tv_edit *edit) {
  const tv_node *node = tv_match_node(match, "product");
  tv_value *offsets = tv_match_value(match, "offsets");
  tv_product_draft fused;
  rounding product;
  if (!tv_product_copy(node, &fused) || fused.draft.inputs[TV_QUANTIZED_OFFSETS] != NULL ||
      !tv_linear_fits_channels(&fused.channels, offsets) || leads_to_norm(edit->root->outputs[0]) ||
      tv_fact_count(&offsets->fact) != fused.channels.channels ||
      !read_rounding(node, tv_match_node(match, "sum"), &product)) {
    return false;
  }
  set_activation(&fused, (tv_activation){0});
  tv_product_set(&fused, (tv_attribute)TV_SET_FLOAT("product_scale", product.scale));
  tv_product_set(&fused, (tv_attribute)TV_SET_FLOAT("product_low", product.low));
  tv_product_set(&fused, (tv_attribute)TV_SET_FLOAT("product_high", product.high));
  fused.draft.inputs[TV_QUANTIZED_Y_SCALE] = fused.draft.inputs[TV_QUANTIZED_Y_ZERO_POINT] = NULL;
  fused.draft.inputs[TV_QUANTIZED_OFFSETS] = tv_product_vector(edit, fused.channels.channels, offsets);
  return tv_product_replace_root(edit, &fused);
}

#define PRODUCT "product=(QuantizedConv | QuantizedMatMul)"
#define SUM "sum=DequantizeLinear(" PRODUCT ")"
#define ADDED "Add(" SUM ", residual=~DequantizeLinear)"

static const tv_fusion FUSIONS[] = {
    {"Add(" PRODUCT ", shift)", fuse_shift},
    {"Add(" PRODUCT ", residual)", fuse_residual},
    {"Add(" SUM ", #offsets)", fuse_offsets},
    {"Relu(" PRODUCT ") | Clip(" PRODUCT ") | LeakyRelu(" PRODUCT ") | Tanh(" PRODUCT ")", fuse_activation},
    {"Sigmoid(" PRODUCT ") | HardSigmoid(" PRODUCT ")", fuse_activation},
    {"Gelu(" PRODUCT ") | Swish(" PRODUCT ") | HardSwish(" PRODUCT ")", fuse_activation},
    {"QuantizeLinear(" PRODUCT ")", fuse_quantize},
    {"QuantizeLinear(" ADDED " | clamp=Relu(" ADDED ") | clamp=Clip(" ADDED "))", fuse_quantized_residual},
};

tv_status tv_fuse_quantized_epilogues(tv_graph *graph) {
  return tv_fuse(graph, FUSIONS, TV_COUNT_OF(FUSIONS));
}

static bool fuse_table(const tv_match *match, tv_edit *edit) {
  const tv_node *node = tv_match_node(match, "product");
  tv_product_draft fused;
  if (!tv_product_copy(node, &fused) || fused.draft.inputs[TV_QUANTIZED_TABLE] != NULL ||
      tv_value_dtype(node->outputs[0]) != tv_value_dtype(edit->root->outputs[0])) {
    return false;
  }
  fused.draft.inputs[TV_QUANTIZED_TABLE] = tv_match_value(match, "table");
  return tv_product_replace_root(edit, &fused);
}

tv_status tv_fuse_quantized_tables(tv_graph *graph) {
  return tv_fuse(graph, &(tv_fusion){"ByteLookup(" PRODUCT ", #table)", fuse_table}, 1);
}
