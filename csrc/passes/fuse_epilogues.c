// A product takes over what follows it, one node at a time, for as long as the result has the form
//
//   activation(product + bias + residual) * post_scale + post_shift
//
// Factors that vary by channel, a batch norm's among them, go into the weights. A transpose or a reshape in
// between is no obstacle: it moves behind the fused node.
#include "passes/passes.h"
#include "passes/pattern.h"
#include "passes/product.h"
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

// Scaled weights would be rounded again, which only float32 can afford.
static bool can_scale_weights(const tv_product *product) {
  return is_unfinished(product) && product->residual == NULL && product->weight_axis >= 0 &&
         tv_value_constant(product->weights) != NULL && tv_value_dtype(product->weights) == TV_FLOAT32 &&
         (product->bias == NULL || tv_value_constant(product->bias) != NULL);
}

// Multiplying a sum by zero or infinity is not the same as multiplying its terms, once those overflow.
static bool is_safe_factor(const tv_value *factor, bool divides) {
  const tv_tensor *data = factor != NULL ? factor->fact.data : NULL;
  for (int64_t index = 0; data != NULL && index < tv_tensor_count(data); index++) {
    const double number = tv_tensor_get_float(data, index);
    if (!isfinite(number) || (divides && number == 0)) {
      return false;
    }
  }
  return data != NULL;
}

static tv_value *as_vector(tv_edit *edit, const tv_product *product, tv_value *value) {
  const tv_shape flat = {.rank = 1, .dims = {tv_dim_of(tv_fact_count(&value->fact))}};
  tv_value *vector = tv_edit_reshape(edit, value, &flat);
  if (tv_dim_is(flat.dims[0], product->channels)) {
    return vector;
  }
  return TV_ADD(edit, "Expand", {vector, tv_edit_ints(edit, &product->channels, 1)});
}

// `op` is Mul or Div.
static void scale_channels(tv_edit *edit, tv_product *product, const char *op, tv_value *vector) {
  tv_shape along_weights = {.rank = tv_value_shape(product->weights)->rank};
  for (int axis = 0; axis < along_weights.rank; axis++) {
    along_weights.dims[axis] = tv_dim_of(axis == product->weight_axis ? product->channels : 1);
  }
  product->weights = TV_ADD(edit, op, {product->weights, tv_edit_reshape(edit, vector, &along_weights)});
  product->bias = product->bias != NULL ? TV_ADD(edit, op, {product->bias, vector}) : NULL;
}

static void shift_channels(tv_edit *edit, tv_product *product, tv_value *vector) {
  product->bias = product->bias != NULL ? TV_ADD(edit, "Add", {product->bias, vector}) : vector;
}

static bool fuse_factor(const tv_match *match, tv_edit *edit) {
  tv_value *factor = tv_match_value(match, "c");
  const bool divides = tv_node_is(edit->root, "Div");
  tv_product product;
  if (!read_product(match, &product) || !tv_product_fits_channels(&product, factor) ||
      !is_safe_factor(factor, divides)) {
    return false;
  }
  if (can_scale_weights(&product)) {
    scale_channels(edit, &product, edit->root->op->name, as_vector(edit, &product, factor));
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
    shift_channels(edit, &product, subtracts ? TV_ADD(edit, "Neg", {vector}) : vector);
    return replace_root(match, edit, &product);
  }
  double number = 0;
  if (!tv_value_number(offset, &number)) {
    return false;
  }
  product.finish.shift += (float)(subtracts ? -number : number);
  return replace_root(match, edit, &product);
}

static bool has_usable_statistics(const tv_node *norm, const tv_product *product) {
  enum { VARIANCE = 4 };
  for (int input = 1; input <= VARIANCE; input++) {
    const tv_value *vector = tv_node_input(norm, input);
    if (tv_value_dtype(vector) != TV_FLOAT32 || tv_value_shape(vector)->rank != 1 ||
        tv_fact_count(&vector->fact) != product->channels || !is_safe_factor(vector, false)) {
      return false;
    }
  }
  const tv_tensor *variance = tv_node_input(norm, VARIANCE)->fact.data;
  for (int64_t channel = 0; channel < product->channels; channel++) {
    if (!(tv_tensor_get_float(variance, channel) + tv_node_float(norm, "epsilon") > 0)) {
      return false;
    }
  }
  return norm->output_count == 1 && tv_node_int(norm, "training_mode") == 0;
}

static bool fuse_batch_norm(const tv_match *match, tv_edit *edit) {
  tv_product product;
  if (!read_product(match, &product) || product.channel_axis != 1 || !can_scale_weights(&product) ||
      !has_usable_statistics(edit->root, &product)) {
    return false;
  }
  tv_value *epsilon = tv_edit_scalar(edit, TV_FLOAT32, tv_node_float(edit->root, "epsilon"));
  tv_value *deviation =
      TV_ADD(edit, "Sqrt", {TV_ADD(edit, "Add", {tv_match_value(match, "variance"), epsilon})});
  shift_channels(edit, &product, TV_ADD(edit, "Neg", {tv_match_value(match, "mean")}));
  scale_channels(edit, &product, "Mul", TV_ADD(edit, "Div", {tv_match_value(match, "scale"), deviation}));
  shift_channels(edit, &product, tv_match_value(match, "offset"));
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
    {"BatchNormalization(" PRODUCT ", #scale, #offset, #mean, #variance)", fuse_batch_norm},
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
