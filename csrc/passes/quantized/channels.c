// A batch norm or an average pooling of bytes is a depthwise convolution whose weights are all 1. As a
// QuantizedConv it adds bytes up exactly, and takes over the activation and the quantisation that follow.
#include "passes/fuse/linear_weights.h"
#include "passes/quantized/product.h"
#include "passes/quantized/quantized.h"
#include "passes/rewrite/pattern.h"

// A pooling has running sums for larger windows.
enum { MAX_TAPS = 100 };

// For an image of bytes. The weights are yet to come.
static bool start_sums(const tv_match *match, const tv_edit *edit, tv_product_draft *out_product) {
  const tv_node *dequantize = tv_match_node(match, "x");
  tv_quantization bytes;
  if (!tv_product_start(edit->root, out_product) || out_product->channels.shape->rank < 4 ||
      out_product->channels.channels == 0 || !tv_quantization_of(dequantize, &bytes)) {
    return false;
  }
  for (int role = TV_QUANTIZED_X; role <= TV_QUANTIZED_X_ZERO_POINT; role++) {
    out_product->draft.inputs[role] = tv_node_input(dequantize, role);
  }
  tv_product_set(out_product, (tv_attribute)TV_SET_INT("group", out_product->channels.channels));
  return true;
}

// Without sizes, the window is one pixel.
static bool finish_sums(tv_edit *edit, tv_product_draft *fused, tv_ints window) {
  const int rank = fused->channels.shape->rank;
  int64_t dims[TV_MAX_RANK] = {fused->channels.channels, 1};
  for (int axis = 2; axis < rank; axis++) {
    dims[axis] = window.count > 0 ? window.items[axis - 2] : 1;
  }
  fused->draft.inputs[TV_QUANTIZED_W] =
      TV_ADD(edit, "Expand", {tv_edit_scalar(edit, TV_INT8, 1), tv_edit_ints(edit, dims, rank)});
  return tv_product_replace_root(edit, fused);
}

static bool fuse_norm(const tv_match *match, tv_edit *edit) {
  enum { OFFSET = 2, MEAN };
  const tv_node *norm = edit->root;
  tv_product_draft fused;
  if (!start_sums(match, edit, &fused) || !tv_linear_fits_norm(&fused.channels, norm) ||
      !(tv_norm_factors(norm).largest <= TV_MAX_MOVED_FACTOR)) {
    return false;
  }
  tv_value *factors = tv_norm_add_factors(edit, norm);
  fused.draft.inputs[TV_QUANTIZED_W_SCALE] = factors;
  fused.draft.inputs[TV_QUANTIZED_SHIFT] = TV_ADD(
      edit, "Sub", {tv_node_input(norm, OFFSET), TV_ADD(edit, "Mul", {tv_node_input(norm, MEAN), factors})});
  return finish_sums(edit, &fused, (tv_ints){0});
}

// Whether every window is divided by its whole size.
static bool has_one_divisor(const tv_node *pool) {
  const tv_ints pads = tv_node_ints(pool, "pads");
  bool is_padded = false;
  for (int64_t index = 0; index < pads.count; index++) {
    is_padded |= pads.items[index] != 0;
  }
  return (tv_node_text_is(pool, "auto_pad", "NOTSET") || tv_node_text_is(pool, "auto_pad", "VALID")) &&
         tv_node_int(pool, "ceil_mode") == 0 && (!is_padded || tv_node_int(pool, "count_include_pad") != 0);
}

static bool fuse_pool(const tv_match *match, tv_edit *edit) {
  const tv_ints window = tv_node_ints(edit->root, "kernel_shape");
  double taps = 1;
  for (int64_t axis = 0; axis < window.count; axis++) {
    taps *= (double)window.items[axis];
  }
  tv_product_draft fused;
  if (!start_sums(match, edit, &fused) || window.count != fused.channels.shape->rank - 2 || taps > MAX_TAPS ||
      !has_one_divisor(edit->root)) {
    return false;
  }
  fused.draft.inputs[TV_QUANTIZED_W_SCALE] = tv_edit_scalar(edit, TV_FLOAT32, 1 / taps);
  return finish_sums(edit, &fused, window);
}

tv_status tv_convolve_channels(tv_graph *graph) {
  static const tv_fusion FUSIONS[] = {
      {"BatchNormalization(x=~DequantizeLinear)", fuse_norm},
      {"AveragePool(x=~DequantizeLinear)", fuse_pool},
  };
  return tv_fuse(graph, FUSIONS, TV_COUNT_OF(FUSIONS));
}
