// Keeps quantised activations as bytes between the integer products, and in the form that those read fastest.
#include <math.h>

#include "ops/quantized_product.h"
#include "passes/quantized/quantized.h"
#include "passes/rewrite/pattern.h"

// How many moving operators in a row are followed.
enum { MAX_DEPTH = 8 };

bool tv_quantization_read(const tv_node *node, int scale, const tv_value *stored,
                          tv_quantization *out_quantization) {
  const tv_value *zero_point = tv_node_input(node, scale + 1);
  double numbers[2] = {0};
  if (stored == NULL || !tv_value_number(tv_node_input(node, scale), &numbers[0]) ||
      (zero_point != NULL && !tv_value_number(zero_point, &numbers[1]))) {
    return false;
  }
  *out_quantization = (tv_quantization){tv_value_dtype(stored), (float)numbers[0], (float)numbers[1]};
  return (out_quantization->dtype == TV_INT8 || out_quantization->dtype == TV_UINT8) &&
         tv_value_dtype(tv_node_input(node, scale)) == TV_FLOAT32 && isnormal(out_quantization->scale) &&
         numbers[0] > 0;
}

bool tv_quantization_of(const tv_node *node, tv_quantization *out_quantization) {
  const bool quantizes = tv_node_is(node, "QuantizeLinear");
  if ((!quantizes && !tv_node_is(node, "DequantizeLinear")) || node->outputs[0] == NULL) {
    return false;
  }
  const tv_value *real = quantizes ? tv_node_input(node, 0) : node->outputs[0];
  const int64_t precision = tv_node_int(node, "precision");
  return tv_value_dtype(real) == TV_FLOAT32 && (precision == 0 || precision == TV_FLOAT32) &&
         tv_quantization_read(node, 1, quantizes ? node->outputs[0] : tv_node_input(node, 0),
                              out_quantization);
}

// Whether each element of its one result is an element of its first input, chosen by place or by order.
static bool only_moves(const tv_node *node) {
  static const char *const movers[] = {"Reshape",      "Flatten",      "Transpose", "Squeeze",
                                       "Unsqueeze",    "Slice",        "Gather",    "Expand",
                                       "DepthToSpace", "SpaceToDepth", "MaxPool"};
  bool moves = tv_node_is(node, "Resize") && tv_node_text_is(node, "mode", "nearest") &&
               !tv_node_text_is(node, "coordinate_transformation_mode", "tf_crop_and_resize");
  for (size_t index = 0; index < TV_COUNT_OF(movers); index++) {
    moves |= tv_node_is(node, movers[index]);
  }
  return moves && node->device == NULL && node->output_count == 1 && node->outputs[0] != NULL &&
         tv_dtypes_have(node->op->inputs[0].dtypes, TV_UINT8);
}

// Whether `value` is dequantised from just what `wanted` would make of it.
static bool restores(const tv_value *value, const tv_quantization *wanted) {
  tv_quantization own;
  return tv_node_is(value->producer, "DequantizeLinear") && tv_quantization_of(value->producer, &own) &&
         own.dtype == wanted->dtype && own.scale == wanted->scale && own.zero_point == wanted->zero_point &&
         isfinite(own.scale * UINT8_MAX);
}

static bool keep_bytes(const tv_match *match, tv_edit *edit) {
  tv_value *real = tv_match_value(match, "x");
  tv_node *mover = real->producer;
  tv_quantization wanted;
  if (mover == NULL || !tv_nodes_can_fuse(mover, edit->root) || mover->device != NULL ||
      !tv_quantization_of(edit->root, &wanted)) {
    return false;
  }
  if (restores(real, &wanted)) {
    tv_edit_replace_root(edit, tv_node_input(mover, 0));
    return true;
  }
  const int count = tv_node_is(mover, "Concat") ? mover->input_count : only_moves(mover);
  bool possible = count > 0 && tv_value_only_user(real) != NULL;
  for (int input = 0; possible && input < count; input++) {
    possible = restores(tv_node_input(mover, input), &wanted);
  }
  if (!possible) {
    return false;
  }
  for (int input = 0; input < count; input++) {
    tv_node *dequantize = tv_node_input(mover, input)->producer;
    tv_node_set_input(mover, input, tv_node_input(dequantize, 0));
    tv_edit_check(edit, TV_ARRAY_PUSH(&edit->released, dequantize));
  }
  real->fact.type.dtype = wanted.dtype;
  tv_edit_replace_root(edit, real);
  return true;
}

static bool takes_zero_point(const tv_node *node) {
  return tv_node_is(node, "DequantizeLinear") || tv_node_is(node, "QLinearConv") ||
         tv_node_is(node, "QLinearMatMul");
}

// Whether all who read these bytes, perhaps after moving them, subtract a constant zero point.
static bool can_make_unsigned(const tv_value *value, int depth) {
  bool possible = value->output_count == 0 && depth < MAX_DEPTH;
  for (const tv_use *use = value->uses; possible && use != NULL; use = use->next) {
    const tv_node *user = use->node;
    double zero_point = 0;
    possible =
        use == &user->inputs[0] &&
        (takes_zero_point(user) ? tv_value_number(tv_node_input(user, TV_QUANTIZED_X_ZERO_POINT), &zero_point)
                                : only_moves(user) && can_make_unsigned(user->outputs[0], depth + 1));
  }
  return possible;
}

static void raise_zero_point(tv_edit *edit, tv_node *node, int input) {
  double zero_point = 0;
  tv_value_number(tv_node_input(node, input), &zero_point);
  tv_value *raised = tv_edit_scalar(edit, TV_UINT8, zero_point - INT8_MIN);
  if (raised != NULL) {
    tv_node_set_input(node, input, raised);
  }
}

static void make_unsigned(tv_edit *edit, tv_value *value) {
  value->fact.type.dtype = TV_UINT8;
  for (const tv_use *use = value->uses; use != NULL; use = use->next) {
    if (takes_zero_point(use->node)) {
      raise_zero_point(edit, use->node, TV_QUANTIZED_X_ZERO_POINT);
    } else {
      make_unsigned(edit, use->node->outputs[0]);
    }
  }
}

// The processors multiply unsigned activations by signed weights. Adding 128 to signed bytes and to their
// zero point changes nothing that they stand for.
static bool prefer_unsigned(const tv_match *match, tv_edit *edit) {
  (void)match;
  tv_node *root = edit->root;
  const int input =
      tv_node_is(root, "QuantizeLinear") ? TV_QUANTIZED_X_ZERO_POINT : TV_QUANTIZED_Y_ZERO_POINT;
  double zero_point = 0;
  if (tv_value_dtype(root->outputs[0]) != TV_INT8 ||
      !tv_value_number(tv_node_input(root, input), &zero_point) || !can_make_unsigned(root->outputs[0], 0)) {
    return false;
  }
  if (tv_node_int(root, "output_dtype") != 0) {
    tv_edit_check(edit, tv_node_set_attribute(root, &(tv_attribute)TV_SET_INT("output_dtype", TV_UINT8)));
  }
  raise_zero_point(edit, root, input);
  make_unsigned(edit, root->outputs[0]);
  return true;
}

tv_status tv_simplify_quantized(tv_graph *graph) {
  static const tv_fusion KEEP = {"QuantizeLinear(x)", keep_bytes};
  static const tv_fusion UNSIGNED = {"QuantizeLinear | QLinearConv | QLinearMatMul", prefer_unsigned};
  TV_TRY(tv_fuse(graph, &UNSIGNED, 1));
  return tv_fuse(graph, &KEEP, 1);
}
