#include "passes/fuse/batch_norms.h"

#include "graph/infer.h"
#include "passes/fuse/linear_weights.h"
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

static tv_status set_operand(tv_node *conv, int index, tv_value *value, const char *role) {
  value->name = tv_region_format(&conv->graph->region, "%s/%s", conv->name, role);
  tv_node_set_input(conv, index, value);
  return value->name != NULL ? TV_OK : tv_out_of_memory();
}

// The Conv is edited and not replaced, so that it keeps its opset.
static tv_status adopt_weights(tv_node *conv, const tv_linear *product) {
  TV_TRY(tv_node_resize_inputs(conv, TV_FUSED_BIAS + 1, 0));
  TV_TRY(set_operand(conv, TV_FUSED_WEIGHTS, product->weights, "weights"));
  return set_operand(conv, TV_FUSED_BIAS, product->bias, "bias");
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
  if (edit->status == TV_OK && tv_edit_check(edit, adopt_weights(conv, &product))) {
    conv->outputs[0]->name = norm->outputs[0]->name;
    tv_edit_replace_root(edit, conv->outputs[0]);
  }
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
