// A product takes over what follows it, one node at a time, for as long as the result has the form
//
//   activation(product + bias + residual) * post_scale + post_shift
//
// Factors that vary by channel, a batch norm's among them, go into the weights. A transpose or a reshape in
// between is no obstacle: it moves behind the fused node.
#include "passes/passes.h"
#include "passes/pattern.h"
#include "passes/product_weights.h"
#include "passes/view.h"

// Gives the product's shape and channel axis as the root sees them.
static bool read_product(const tv_match *match, tv_product *out_product) {
  const tv_node *view = tv_match_node(match, "view");
  if (!tv_product_read(tv_match_node(match, "product"), out_product) ||
      (view != NULL && !tv_view_is_known(view))) {
    return false;
  }
  if (view != NULL) {
    out_product->shape = tv_value_shape(view->outputs[0]);
    out_product->channel_axis = tv_view_axis(view, out_product->channel_axis);
  }
  return true;
}

static bool is_unfinished(const tv_product *product) {
  return tv_finish_is_none(&product->finish);
}

static bool replace_root(const tv_match *match, tv_edit *edit, const tv_product *product) {
  const tv_node *view = tv_match_node(match, "view");
  tv_value *result = tv_product_add(edit, product);
  tv_edit_replace_root(edit, view != NULL ? tv_view_apply(edit, view, result) : result);
  return true;
}

static bool can_scale_weights(const tv_product *product) {
  return is_unfinished(product) && product->residual == NULL && tv_product_can_change_weights(product);
}

static tv_value *as_vector(tv_edit *edit, const tv_product *product, tv_value *value) {
  const tv_shape flat = {.rank = 1, .dims = {tv_dim_of(tv_fact_count(&value->fact))}};
  tv_value *vector = tv_edit_reshape(edit, value, &flat);
  if (tv_dim_is(flat.dims[0], product->channels)) {
    return vector;
  }
  return TV_ADD(edit, "Expand", {vector, tv_edit_ints(edit, &product->channels, 1)});
}

static bool fuse_factor(const tv_match *match, tv_edit *edit) {
  tv_value *factor = tv_match_value(match, "c");
  const bool divides = tv_node_is(edit->root, "Div");
  tv_product product;
  if (!read_product(match, &product) || !tv_product_fits_channels(&product, factor) ||
      !tv_is_safe_factor(factor, divides)) {
    return false;
  }
  if (can_scale_weights(&product)) {
    tv_product_scale(edit, &product, edit->root->op->name, as_vector(edit, &product, factor));
    return replace_root(match, edit, &product);
  }
  double number = 0;
  if (!tv_value_number(factor, &number)) {
    return false;
  }
  number = divides ? 1 / number : number;
  product.finish.scale = (float)(product.finish.scale * number);
  product.finish.shift = (float)(product.finish.shift * number);
  return isnormal(product.finish.scale) && replace_root(match, edit, &product);
}

static bool fuse_offset(const tv_match *match, tv_edit *edit) {
  tv_value *offset = tv_match_value(match, "c");
  const bool subtracts = tv_node_is(edit->root, "Sub");
  tv_product product;
  if (!read_product(match, &product) || !tv_product_fits_channels(&product, offset)) {
    return false;
  }
  if (is_unfinished(&product) && (product.bias == NULL || tv_value_constant(product.bias) != NULL)) {
    tv_value *vector = as_vector(edit, &product, offset);
    tv_product_shift(edit, &product, subtracts ? TV_ADD(edit, "Neg", {vector}) : vector);
    return replace_root(match, edit, &product);
  }
  double number = 0;
  if (!tv_value_number(offset, &number)) {
    return false;
  }
  product.finish.shift += (float)(subtracts ? -number : number);
  return replace_root(match, edit, &product);
}

static bool fuse_batch_norm(const tv_match *match, tv_edit *edit) {
  tv_product product;
  if (!read_product(match, &product) || !can_scale_weights(&product) ||
      !tv_product_fits_norm(&product, edit->root)) {
    return false;
  }
  tv_product_fold_norm(edit, &product, edit->root);
  return replace_root(match, edit, &product);
}

static bool fuse_residual(const tv_match *match, tv_edit *edit) {
  tv_value *residual = tv_match_value(match, "residual");
  const tv_node *view = tv_match_node(match, "view");
  tv_product product;
  if (!read_product(match, &product) || !is_unfinished(&product) || product.residual != NULL ||
      tv_node_input(edit->root, 0) == tv_node_input(edit->root, 1) ||
      !tv_product_assume_shape(&product, residual)) {
    return false;
  }
  product.residual = view != NULL ? tv_view_undo(edit, view, residual) : residual;
  return replace_root(match, edit, &product);
}

static bool fuse_activation(const tv_match *match, tv_edit *edit) {
  tv_product product;
  return read_product(match, &product) && is_unfinished(&product) &&
         tv_node_activation(edit->root, &product.finish.activation) && replace_root(match, edit, &product);
}

// With a slope other than HardSwish's, this has no operator of its own.
static bool fuse_hard_gate(const tv_match *match, tv_edit *edit) {
  tv_product product;
  if (!read_product(match, &product) || !is_unfinished(&product) ||
      !tv_node_activation(tv_match_node(match, "gate"), &product.finish.activation)) {
    return false;
  }
  product.finish.activation.kind = TV_ACTIVATION_HARD_SWISH;
  return replace_root(match, edit, &product);
}

#define PRODUCT TV_MAYBE_VIEWED("product=" TV_ANY_PRODUCT)

static const tv_fusion FUSIONS[] = {
    {"BatchNormalization(" PRODUCT ")", fuse_batch_norm},
    {"Mul(" PRODUCT ", #c) | Div(" PRODUCT ", #c)", fuse_factor},
    {"Add(" PRODUCT ", #c) | Sub(" PRODUCT ", #c)", fuse_offset},
    {"Add(" PRODUCT ", residual)", fuse_residual},
    {"Relu(" PRODUCT ") | Clip(" PRODUCT ") | LeakyRelu(" PRODUCT ") | PRelu(" PRODUCT ")", fuse_activation},
    {"Sigmoid(" PRODUCT ") | HardSigmoid(" PRODUCT ") | Tanh(" PRODUCT ")", fuse_activation},
    {"Gelu(" PRODUCT ") | Swish(" PRODUCT ") | HardSwish(" PRODUCT ")", fuse_activation},
    {"Mul(x=" PRODUCT ", gate=HardSigmoid(x))", fuse_hard_gate},
};

tv_status tv_fuse_epilogues(tv_graph *graph) {
  return tv_fuse(graph, FUSIONS, TV_COUNT_OF(FUSIONS));
}
