// A product takes over the padding and the reshapes that exporters put in front of it.
#include "ops/quantized_product.h"
#include "passes/fuse/fuse.h"
#include "passes/fuse/linear.h"
#include "passes/rewrite/pattern.h"

// Far beyond any real padding, and safe to add to another.
#define MAX_MERGED_PAD (1 << 20)

// Among bytes, zero is the convolution's zero point.
static bool pads_with_zeros(const tv_node *pad, const tv_node *conv) {
  const tv_value *filler = tv_node_input(pad, 2);
  const tv_value *zero_point =
      tv_node_is(conv, "Conv") ? NULL : tv_node_input(conv, TV_QUANTIZED_X_ZERO_POINT);
  double zero = 0;
  return tv_node_text_is(pad, "mode", "constant") && tv_node_float(pad, "value") == 0 &&
         (zero_point == NULL || tv_value_number(zero_point, &zero)) &&
         (filler != NULL ? tv_value_is_about(filler, zero) : zero == 0) && tv_node_input(pad, 3) == NULL;
}

static bool fuse_pad(const tv_match *match, tv_edit *edit) {
  enum { LEADING_AXES = 2 };
  const tv_node *conv = edit->root;
  const tv_node *pad = tv_match_node(match, "pad");
  const bool explicit_pads = tv_node_text_is(conv, "auto_pad", "NOTSET");
  const tv_ints own = explicit_pads ? tv_node_ints(conv, "pads") : (tv_ints){0};
  tv_known_ints pads;
  if (!pads_with_zeros(pad, conv) || !tv_node_known_ints(pad, 1, "pads", &pads) ||
      !(explicit_pads || tv_node_text_is(conv, "auto_pad", "VALID"))) {
    return false;
  }
  int64_t merged[TV_MAX_TRACKED];
  int count = 0;
  for (int index = 0; index < pads.count; index++) {
    const bool spatial = index % (pads.count / 2) >= LEADING_AXES;
    const int64_t own_pad = count < own.count ? own.items[count] : 0;
    if (pads.items[index] < 0 || pads.items[index] > (spatial ? MAX_MERGED_PAD : 0) ||
        own_pad > MAX_MERGED_PAD) {
      return false;
    }
    if (spatial) {
      merged[count++] = pads.items[index] + own_pad;
    }
  }
  tv_draft draft = {conv->op->name,
                    {tv_node_input(pad, 0)},
                    {TV_SET_INTS("pads", merged, count), TV_SET_TEXT("auto_pad", "NOTSET")},
                    .like = conv};
  for (int input = 1; input < conv->input_count; input++) {
    draft.inputs[input] = tv_node_input(conv, input);
  }
  tv_edit_replace_root(edit, tv_edit_add(edit, &draft));
  return true;
}

// Gemm takes only matrices, so a linear layer on a stack of them is flattened, multiplied and restored.
static bool fuse_flattening(const tv_match *match, tv_edit *edit) {
  tv_value *x = tv_match_value(match, "x");
  const tv_shape *stack = tv_value_shape(x);
  tv_linear product;
  if (!tv_linear_read(tv_match_node(match, "product"), &product) || product.shape->rank != 2 ||
      stack->rank < 2 || tv_value_shape(product.weights)->rank != 2 ||
      !tv_dim_equal(tv_shape_dim(stack, -1), tv_shape_dim(tv_value_shape(product.data), -1))) {
    return false;
  }
  tv_shape restored = *stack;
  restored.dims[restored.rank - 1] = tv_dim_of(product.channels);
  if (!tv_shape_equal(&restored, tv_value_shape(edit->root->outputs[0]))) {
    return false;
  }
  product.data = x;
  tv_edit_replace_root(edit, tv_linear_add(edit, &product));
  return true;
}

#define FLATTENED "(~Reshape(x) | ~Flatten(x))"

static const tv_fusion FUSIONS[] = {
    {"Conv(pad=~Pad) | QuantizedConv(pad=~Pad)", fuse_pad},
    {"Reshape(product=(Gemm(" FLATTENED ") | MatMul(" FLATTENED ")))", fuse_flattening},
};

tv_status tv_fuse_prologues(tv_graph *graph) {
  return tv_fuse(graph, FUSIONS, TV_COUNT_OF(FUSIONS));
}
