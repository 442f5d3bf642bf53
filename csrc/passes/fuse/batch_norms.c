#include "passes/fuse/batch_norms.h"

#include "graph/infer.h"
#include "passes/fuse/linear_weights.h"
#include "passes/precision/int8.h"
#include "passes/precision/precision.h"
#include "passes/precision/rounded_source.h"
#include "passes/rewrite/fold.h"
#include "passes/rewrite/pattern.h"

static void freeze_default(tv_graph *graph, const tv_value *value) {
  for (size_t index = 0; value->is_input && value->constant != NULL; index++) {
    if (graph->inputs.items[index] == value) {
      tv_graph_freeze_input(graph, index);
    }
  }
}

// Makes a weight a constant, if only what exporters put around it is in the way.
static tv_status expose_weight(tv_graph *graph, const tv_value *value) {
  if (value == NULL) {
    return TV_OK;
  }
  freeze_default(graph, value);
  tv_node *node = value->producer;
  const bool moves = tv_node_is(node, "Identity") || tv_node_is(node, "Transpose");
  TV_TRY(moves ? expose_weight(graph, tv_node_input(node, 0)) : TV_OK);
  if (moves ? tv_value_constant(tv_node_input(node, 0)) == NULL : !tv_node_is(node, "Constant")) {
    return TV_OK;
  }
  TV_TRY(tv_node_infer(node));
  return tv_fold(node, &(size_t){TV_FOLD_GROWTH_BYTES});
}

static tv_status expose_weights(const tv_node *node) {
  for (int index = 1; index < node->input_count; index++) {
    TV_TRY(expose_weight(node->graph, tv_node_input(node, index)));
  }
  return TV_OK;
}

static tv_status rename_for(const tv_node *node, tv_value *value, const char *role) {
  value->name = tv_region_format(&node->graph->region, "%s/%s", node->name, role);
  return value->name != NULL ? TV_OK : tv_out_of_memory();
}

static tv_status set_operand(tv_node *node, int index, tv_value *value, const char *role) {
  tv_node_set_input(node, index, value);
  return rename_for(node, value, role);
}

// The product is edited and not replaced, so that it keeps its opset.
static tv_status adopt_weights(tv_node *node, tv_value *weights, tv_value *bias) {
  TV_TRY(set_operand(node, TV_FUSED_WEIGHTS, weights, "weights"));
  TV_TRY(bias != NULL ? tv_node_resize_inputs(node, TV_FUSED_BIAS + 1, 0) : TV_OK);
  return bias != NULL ? set_operand(node, TV_FUSED_BIAS, bias, "bias") : TV_OK;
}

// A MatMul has no input for a bias, and so is followed by an Add.
static void replace_root(tv_edit *edit, tv_node *node, const tv_linear *product) {
  tv_value *addend = tv_node_is(node, "MatMul") ? product->bias : NULL;
  tv_value *result = node->outputs[0];
  if (edit->status != TV_OK ||
      !tv_edit_check(edit, adopt_weights(node, product->weights, addend == NULL ? product->bias : NULL))) {
    return;
  }
  if (addend != NULL) {
    tv_edit_check(edit, rename_for(node, result, "scaled"));
    tv_edit_check(edit, rename_for(node, addend, "bias"));
    result = TV_ADD(edit, "Add", {result, addend});
  }
  if (result != NULL) {
    result->name = edit->root->outputs[0]->name;
    tv_edit_replace_root(edit, result);
  }
}

static bool fold_norm(const tv_match *match, tv_edit *edit) {
  tv_node *conv = tv_match_node(match, "conv");
  const tv_node *norm = edit->root;
  tv_linear product;
  if (!tv_linear_read(conv, &product) || !tv_linear_fits_norm(&product, norm) ||
      !tv_linear_can_change_weights(&product) ||
      !tv_linear_can_scale(edit, &product, tv_norm_factors(norm))) {
    return false;
  }
  tv_linear_fold_norm(edit, &product, norm);
  replace_root(edit, conv, &product);
  return true;
}

static const tv_fusion FUSIONS[] = {{"BatchNormalization(conv=Conv)", fold_norm}};

tv_status tv_fold_batch_norms(tv_graph *graph) {
  bool found = false;
  TV_FOR_EACH_NODE (conv, graph) {
    const tv_node *norm = tv_node_is(conv, "Conv") ? tv_value_only_user(conv->outputs[0]) : NULL;
    if (norm != NULL && tv_node_is(norm, "BatchNormalization")) {
      found = true;
      TV_TRY(expose_weights(conv));
      TV_TRY(expose_weights(norm));
    }
  }
  if (!found) {
    return TV_OK;
  }
  TV_TRY(tv_graph_infer(graph));
  TV_TRY(tv_fuse(graph, FUSIONS, TV_COUNT_OF(FUSIONS)));
  // The arithmetic on the weights stands where the norm did, behind the Conv, wherever it was not folded.
  return tv_graph_sort(graph);
}

static bool awaits_rounding(const tv_node *node) {
  const tv_value *value = tv_node_input(node, TV_FUSED_WEIGHTS);
  const tv_constant *weights = tv_value_constant(value);
  return tv_is_narrow(node->precision) && weights != NULL && weights->stored == NULL &&
         tv_tensor_count(&weights->tensor) >= TV_LEAST_ROUNDED_COUNT && tv_value_only_user(value) != NULL;
}

static bool fold_before_rounding(const tv_match *match, tv_edit *edit) {
  tv_node *node = tv_match_node(match, "product");
  tv_value *offset = tv_match_value(match, "b");
  tv_value *factor = tv_match_value(match, "c");
  const bool divides = tv_node_is(edit->root, "Div");
  tv_linear product;
  if (!awaits_rounding(node) || !tv_linear_read(node, &product) ||
      (offset != NULL && (product.bias != NULL || !tv_linear_fits_channels(&product, offset))) ||
      !(factor != NULL ? tv_linear_fits_channels(&product, factor) && tv_is_safe_factor(factor, divides)
                       : tv_linear_fits_norm(&product, edit->root))) {
    return false;
  }
  product.bias = offset != NULL ? offset : product.bias;
  if (!tv_linear_can_scale(
          edit, &product,
          factor != NULL ? tv_factor_magnitudes(edit, factor, divides) : tv_norm_factors(edit->root))) {
    return false;
  }
  product.bias = offset != NULL ? tv_linear_vector(edit, &product, offset) : product.bias;
  if (factor != NULL) {
    tv_linear_scale(edit, &product, edit->root->op->name, tv_linear_vector(edit, &product, factor));
  } else {
    tv_linear_fold_norm(edit, &product, edit->root);
  }
  // Zeros keep it a fused product, which may give its result in float32 where a bare MatMul would round it.
  if (product.bias == NULL && tv_node_is(node, "MatMul")) {
    product.bias = TV_ADD(edit, "ConstantOfShape", {tv_edit_ints(edit, &product.channels, 1)});
  }
  replace_root(edit, node, &product);
  return true;
}

#define SUM "Add?(product=(Conv | ConvTranspose | Gemm | MatMul), #b)"

tv_status tv_fold_factors_for_16_bits(tv_graph *graph, bool *out_has_folded) {
  static const tv_fusion FUSION = {"BatchNormalization(" SUM ") | Mul(" SUM ", #c) | Div(" SUM ", #c)",
                                   fold_before_rounding};
  bool found = false;
  TV_FOR_EACH_NODE (node, graph) {
    found |= tv_node_multiplies(node) && awaits_rounding(node);
  }
  const int value_count = graph->value_count;
  if (found) {
    TV_TRY(tv_graph_infer(graph));
    tv_group_by_precision(graph);
    TV_TRY(tv_fuse(graph, &FUSION, 1));
    TV_TRY(tv_graph_sort(graph));
  }
  *out_has_folded = graph->value_count > value_count;
  return TV_OK;
}
