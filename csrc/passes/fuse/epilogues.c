// A product takes over what follows it, one node at a time, for as long as the result has the form
//
//   activation(product + bias + residual) * post_scale + post_shift
//
// Factors that vary by channel, a batch norm's among them, go into the weights. A transpose or a reshape in
// between is no obstacle: it moves behind the fused node. Constants are combined only where magnitudes.h
// allows it.
#include "passes/fuse/fuse.h"
#include "passes/fuse/linear_weights.h"
#include "passes/rewrite/pattern.h"
#include "passes/rewrite/view.h"

// Gives the product's shape and channel axis as the root sees them.
static bool read_product(const tv_match *match, tv_linear *out_product) {
  const tv_node *view = tv_match_node(match, "view");
  if (!tv_linear_read(tv_match_node(match, "product"), out_product) ||
      (view != NULL && !tv_view_is_known(view))) {
    return false;
  }
  if (view != NULL) {
    out_product->shape = tv_value_shape(view->outputs[0]);
    out_product->channel_axis = tv_view_axis(view, out_product->channel_axis);
  }
  return true;
}

// Whether the constant varies by channel at most, also where a reshape has split the channels into heads.
static bool fits_channels(const tv_match *match, const tv_linear *product, const tv_value *constant) {
  if (tv_linear_fits_channels(product, constant)) {
    return true;
  }
  const tv_shape *shape = tv_value_shape(constant);
  bool fits = tv_node_is(tv_match_node(match, "view"), "Reshape") &&
              !(product->node->op->flags & TV_OP_SPATIAL) && shape->rank <= product->shape->rank &&
              tv_fact_count(&constant->fact) == product->channels;
  for (int64_t axis = -1, covered = 1; fits && covered < product->channels; axis--) {
    const tv_dim size = tv_shape_dim(shape, (int)axis);
    fits = tv_dim_equal(size, tv_shape_dim(product->shape, (int)axis));
    covered *= size.value;
  }
  return fits && product->channels > 0;
}

static bool is_unfinished(const tv_linear *product) {
  return tv_epilogue_is_none(&product->epilogue);
}

static bool replace_root(const tv_match *match, tv_edit *edit, const tv_linear *product) {
  const tv_node *view = tv_match_node(match, "view");
  tv_value *result = tv_linear_add(edit, product);
  tv_edit_replace_root(edit, view != NULL ? tv_view_apply(edit, view, result) : result);
  return true;
}

static bool can_scale_weights(tv_edit *edit, const tv_linear *product, tv_magnitudes factors) {
  return is_unfinished(product) && product->residual == NULL && tv_linear_can_scale(edit, product, factors);
}

static bool fuse_factor(const tv_match *match, tv_edit *edit) {
  tv_value *factor = tv_match_value(match, "c");
  const bool divides = tv_node_is(edit->root, "Div");
  tv_linear product;
  if (!read_product(match, &product) || !fits_channels(match, &product, factor) ||
      !tv_is_safe_factor(factor, divides)) {
    return false;
  }
  const tv_magnitudes factors = tv_factor_magnitudes(edit, factor, divides);
  if (can_scale_weights(edit, &product, factors)) {
    tv_linear_scale(edit, &product, edit->root->op->name, tv_linear_vector(edit, &product, factor));
    return replace_root(match, edit, &product);
  }
  double number = 0;
  // Times its reciprocal, a multiple of the divisor need not give a whole number.
  if (!tv_value_number(factor, &number) || (divides && !tv_is_power_of_two(factors))) {
    return false;
  }
  const bool is_first = product.epilogue.scale == 1 && product.epilogue.shift == 0;
  if (!is_first && !(tv_can_merge_factors(tv_magnitudes_of(product.epilogue.scale), factors, TV_FLOAT32) &&
                     tv_can_move_offset(tv_magnitudes_of(product.epilogue.shift)))) {
    return false;
  }
  number = divides ? 1 / number : number;
  product.epilogue.scale = (float)(product.epilogue.scale * number);
  product.epilogue.shift = (float)(product.epilogue.shift * number);
  return isnormal(product.epilogue.scale) && replace_root(match, edit, &product);
}

// A sum starts from its bias, and so is rounded to the bias's last place at every step. Where the next node
// may take the bias away again, it is added after the sum instead.
static bool detach_bias(const tv_match *match, tv_edit *edit) {
  const tv_node *view = tv_match_node(match, "view");
  tv_linear product;
  if (!tv_linear_read(tv_match_node(match, "product"), &product)) {
    return false;
  }
  tv_shape along_channels = {.rank = product.shape->rank - product.channel_axis};
  for (int axis = 0; axis < along_channels.rank; axis++) {
    along_channels.dims[axis] = tv_dim_of(axis == 0 ? product.channels : 1);
  }
  tv_value *bias = tv_edit_reshape(edit, product.bias, &along_channels);
  product.bias = NULL;
  tv_value *sum = TV_ADD(edit, "Add", {tv_linear_add(edit, &product), bias});
  sum = view != NULL ? tv_view_apply(edit, view, sum) : sum;
  tv_edit_replace_root(edit, TV_ADD(edit, edit->root->op->name, {sum, tv_match_value(match, "c")}));
  return true;
}

static bool fuse_offset(const tv_match *match, tv_edit *edit) {
  tv_value *offset = tv_match_value(match, "c");
  const bool subtracts = tv_node_is(edit->root, "Sub");
  tv_linear product;
  if (!read_product(match, &product) || !fits_channels(match, &product, offset)) {
    return false;
  }
  const tv_contents offsets = tv_value_contents(edit, offset);
  if (is_unfinished(&product) && (product.bias == NULL || tv_value_constant(product.bias) != NULL)) {
    const tv_contents bias = tv_value_contents(edit, product.bias);
    if (tv_can_merge_offsets(bias, offsets, subtracts)) {
      tv_value *vector = tv_linear_vector(edit, &product, offset);
      tv_linear_shift(edit, &product, subtracts ? TV_ADD(edit, "Neg", {vector}) : vector);
      return replace_root(match, edit, &product);
    }
    const bool bias_objects = !tv_can_move_offset(bias.magnitudes) || tv_can_move_offset(offsets.magnitudes);
    if (bias_objects && product.residual == NULL) {
      return detach_bias(match, edit);
    }
  }
  double number = 0;
  if (!tv_value_number(offset, &number) ||
      (product.epilogue.shift != 0 &&
       !tv_can_merge_offsets(tv_contents_of(product.epilogue.shift), offsets, subtracts))) {
    return false;
  }
  product.epilogue.shift += (float)(subtracts ? -number : number);
  return replace_root(match, edit, &product);
}

static bool fuse_batch_norm(const tv_match *match, tv_edit *edit) {
  tv_linear product;
  if (!read_product(match, &product) || !tv_linear_fits_norm(&product, edit->root) ||
      !can_scale_weights(edit, &product, tv_norm_factors(edit->root))) {
    return false;
  }
  tv_linear_fold_norm(edit, &product, edit->root);
  return replace_root(match, edit, &product);
}

static bool fuse_residual(const tv_match *match, tv_edit *edit) {
  tv_value *residual = tv_match_value(match, "residual");
  const tv_node *view = tv_match_node(match, "view");
  tv_linear product;
  if (!read_product(match, &product) || !is_unfinished(&product) || product.residual != NULL ||
      tv_node_input(edit->root, 0) == tv_node_input(edit->root, 1) ||
      !tv_linear_assume_shape(&product, residual)) {
    return false;
  }
  product.residual = view != NULL ? tv_view_undo(edit, view, residual) : residual;
  return replace_root(match, edit, &product);
}

static bool fuse_activation(const tv_match *match, tv_edit *edit) {
  tv_linear product;
  return read_product(match, &product) && is_unfinished(&product) &&
         tv_node_activation(edit->root, &product.epilogue.activation) && replace_root(match, edit, &product);
}

// With a slope other than HardSwish's, this has no operator of its own.
static bool fuse_hard_gate(const tv_match *match, tv_edit *edit) {
  tv_linear product;
  if (!read_product(match, &product) || !is_unfinished(&product) ||
      !tv_node_activation(tv_match_node(match, "gate"), &product.epilogue.activation)) {
    return false;
  }
  product.epilogue.activation.kind = TV_ACTIVATION_HARD_SWISH;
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
