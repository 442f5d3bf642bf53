// Puts quantised activations into the form that the integer products read fastest.
#include "ops/quantized_product.h"
#include "passes/quantized/quantized.h"
#include "passes/rewrite/pattern.h"

// How many moving operators in a row are followed.
enum { MAX_DEPTH = 8 };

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
    possible = use == &user->inputs[0] &&
               (takes_zero_point(user)
                    ? tv_value_number(tv_node_input(user, TV_QUANTIZED_X_ZERO_POINT), &zero_point)
                    : tv_node_can_move_bytes(user) && user->output_count == 1 && !tv_node_is(user, "Pad") &&
                          can_make_unsigned(user->outputs[0], depth + 1));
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

// A converted vector is an ordinary constant, and so is anything that only elementwise operators read.
static bool fold_parameter(const tv_match *match, tv_edit *edit) {
  const tv_node *root = edit->root;
  const bool may_be_weights = tv_value_shape(tv_match_value(match, "x"))->rank > 1;
  for (const tv_use *use = root->outputs[0]->uses; may_be_weights && use != NULL; use = use->next) {
    if (!(use->node->op->flags & TV_OP_ELEMENTWISE)) {
      return false;
    }
  }
  tv_edit_replace_root(
      edit, tv_edit_add(edit, &(tv_draft){.inputs = {tv_node_input(root, 0), tv_node_input(root, 1),
                                                     tv_node_input(root, 2)},
                                          .like = root}));
  return true;
}

tv_status tv_simplify_quantized(tv_graph *graph) {
  static const tv_fusion FUSIONS[] = {
      {"DequantizeLinear(#x, #scale) | QuantizeLinear(#x, #scale)", fold_parameter},
      {"QuantizeLinear | QLinearConv | QLinearMatMul", prefer_unsigned},
  };
  TV_TRY(tv_fuse(graph, FUSIONS, TV_COUNT_OF(FUSIONS)));
  return tv_move_bytes(graph);
}
