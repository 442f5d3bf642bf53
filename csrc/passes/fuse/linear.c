#include "passes/fuse/linear.h"

#include "passes/rewrite/query.h"

static bool read_matrix_product(const tv_node *node, tv_linear *product) {
  const int weight_rank = tv_value_shape(product->weights)->rank;
  product->fused_op = "FusedMatMul";
  product->channel_axis = product->shape->rank - 1;
  product->weight_axis = weight_rank - (tv_node_int(node, "transB") != 0 ? 2 : 1);
  if (!tv_node_is(node, "Gemm")) {
    return weight_rank >= 2;
  }
  const tv_shape *bias = product->bias != NULL ? tv_value_shape(product->bias) : NULL;
  return tv_node_int(node, "transA") == 0 && tv_node_float(node, "alpha") == 1 && weight_rank == 2 &&
         (bias == NULL || (tv_node_float(node, "beta") == 1 && bias->rank == 1 &&
                           tv_dim_equal(bias->dims[0], tv_shape_dim(product->shape, -1))));
}

bool tv_linear_read(const tv_node *node, tv_linear *out_product) {
  if (node->outputs[0] == NULL) {
    return false;
  }
  tv_linear product = {.node = node,
                       .fused_op = "FusedConv",
                       .data = tv_node_input(node, TV_FUSED_DATA),
                       .weights = tv_node_input(node, TV_FUSED_WEIGHTS),
                       .bias = tv_node_input(node, TV_FUSED_BIAS),
                       .residual = tv_node_input(node, TV_FUSED_RESIDUAL),
                       .epilogue = tv_fused_epilogue(node),
                       .shape = tv_value_shape(node->outputs[0]),
                       .channel_axis = 1};
  if (product.shape->rank < 1 || !tv_shape_has_rank(tv_value_shape(product.weights)) ||
      !tv_dtypes_have(TV_FLOATS_TO_32, tv_value_dtype(product.data))) {
    return false;
  }
  if (tv_node_is(node, "ConvTranspose") || tv_node_is(node, "FusedConvTranspose")) {
    product.fused_op = "FusedConvTranspose";
    product.weight_axis = tv_node_int(node, "group") == 1 ? 1 : -1;
  } else if (!(node->op->flags & TV_OP_SPATIAL) && !read_matrix_product(node, &product)) {
    return false;
  }
  const tv_dim channels = tv_shape_dim(product.shape, product.channel_axis);
  product.channels = channels.value;
  *out_product = product;
  return tv_dim_is_known(channels);
}

tv_value *tv_linear_add(tv_edit *edit, const tv_linear *product) {
  const tv_epilogue *epilogue = &product->epilogue;
  return TV_ADD(
      edit, product->fused_op, {product->data, product->weights, product->bias, product->residual},
      {TV_SET_INT("activation", epilogue->activation.kind), TV_SET_FLOAT("alpha", epilogue->activation.alpha),
       TV_SET_FLOAT("beta", epilogue->activation.beta), TV_SET_FLOAT("post_scale", epilogue->scale),
       TV_SET_FLOAT("post_shift", epilogue->shift)},
      .like = product->node);
}

bool tv_linear_fits_channels(const tv_linear *product, const tv_value *value) {
  const tv_shape *shape = tv_value_shape(value);
  const int missing = product->shape->rank - shape->rank;
  if (!tv_shape_has_rank(shape) || missing < 0) {
    return false;
  }
  for (int axis = 0; axis < shape->rank; axis++) {
    const bool along_channels =
        axis + missing == product->channel_axis && tv_dim_is(shape->dims[axis], product->channels);
    if (!along_channels && !tv_dim_is(shape->dims[axis], 1)) {
      return false;
    }
  }
  return true;
}

// A size of 1 beside a symbolic one is a broadcast, and assuming them equal would fail on most inputs.
bool tv_linear_assume_shape(const tv_linear *product, const tv_value *value) {
  const tv_shape *shape = tv_value_shape(value);
  for (int axis = 0; shape->rank == product->shape->rank && axis < shape->rank; axis++) {
    if (tv_dim_is(shape->dims[axis], 1) != tv_dim_is(product->shape->dims[axis], 1)) {
      return false;
    }
  }
  return tv_shape_assume_equal(product->node->graph->dims, product->shape, shape);
}

static bool read_bound(const tv_node *clip, int input, const char *attribute, float *bound) {
  const tv_attribute *given = tv_node_attribute(clip, attribute);
  double number = given != NULL ? given->number : *bound;
  if (tv_node_input(clip, input) != NULL && !tv_value_number(tv_node_input(clip, input), &number)) {
    return false;
  }
  *bound = (float)number;
  return !isnan(number);
}

static bool read_slope(const tv_node *node, float *out_slope) {
  const tv_value *slope = tv_node_input(node, 1);
  double number = 0;
  const bool known = tv_value_number(slope, &number);
  *out_slope = (float)number;
  return known && tv_value_shape(slope)->rank <= tv_value_shape(tv_node_input(node, 0))->rank;
}

bool tv_node_activation(const tv_node *node, tv_activation *out_activation) {
  static const struct {
    const char *op;
    tv_activation_kind kind;
  } DIRECT[] = {{"Relu", TV_ACTIVATION_RELU},       {"LeakyRelu", TV_ACTIVATION_LEAKY_RELU},
                {"Sigmoid", TV_ACTIVATION_SIGMOID}, {"HardSigmoid", TV_ACTIVATION_HARD_SIGMOID},
                {"Swish", TV_ACTIVATION_SWISH},     {"Tanh", TV_ACTIVATION_TANH}};
  for (size_t index = 0; index < TV_COUNT_OF(DIRECT); index++) {
    if (tv_node_is(node, DIRECT[index].op)) {
      *out_activation =
          (tv_activation){DIRECT[index].kind, tv_node_float(node, "alpha"), tv_node_float(node, "beta")};
      return true;
    }
  }
  if (tv_node_is(node, "HardSwish")) {
    *out_activation = (tv_activation){TV_ACTIVATION_HARD_SWISH, 1.0F / 6, 0.5F};
    return true;
  }
  if (tv_node_is(node, "Gelu")) {
    const bool approximate = tv_node_text_is(node, "approximate", "tanh");
    *out_activation = (tv_activation){.kind = approximate ? TV_ACTIVATION_GELU_TANH : TV_ACTIVATION_GELU_ERF};
    return true;
  }
  if (tv_node_is(node, "PRelu")) {
    *out_activation = (tv_activation){.kind = TV_ACTIVATION_LEAKY_RELU};
    return read_slope(node, &out_activation->alpha);
  }
  *out_activation = (tv_activation){TV_ACTIVATION_CLIP, -INFINITY, INFINITY};
  return tv_node_is(node, "Clip") && read_bound(node, 1, "min", &out_activation->alpha) &&
         read_bound(node, 2, "max", &out_activation->beta);
}
