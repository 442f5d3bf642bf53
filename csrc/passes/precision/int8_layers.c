#include "passes/precision/int8_layers.h"

#include "cpu/conv/int8_cost.h"
#include "passes/precision/int8.h"
#include "passes/rewrite/query.h"

enum {
  FEW_INPUTS = 8,  // So few channels make no block, and a filter over them is rounded as a whole.
  MAX_FILTER_RANK = 5,
};

bool tv_layer_is_recurrent(const tv_node *node) {
  return tv_node_has_op(node, "GRU") || tv_node_has_op(node, "LSTM") || tv_node_has_op(node, "RNN");
}

static bool is_transposed(const tv_node *node) {
  return tv_node_has_op(node, "ConvTranspose") || tv_node_has_op(node, "FusedConvTranspose");
}

int tv_layer_weight_count(const tv_node *node) {
  if (tv_layer_is_recurrent(node)) {
    return 2;
  }
  return tv_node_has_op(node, "Conv") || tv_node_has_op(node, "FusedConv") || is_transposed(node) ? 1 : 0;
}

uint32_t tv_layer_summed_axes(const tv_node *node, const tv_tensor *weights) {
  if (tv_layer_is_recurrent(node) || is_transposed(node)) {
    return is_transposed(node) ? 1 : 1U << (weights->rank - 1);
  }
  return weights->dims[1] <= FEW_INPUTS ? (1U << weights->rank) - 2 : 2;
}

int64_t tv_layer_depth(const tv_node *node, const tv_tensor *weights) {
  const uint32_t axes = tv_layer_summed_axes(node, weights);
  return tv_dims_product(weights->dims, __builtin_ctz(axes), __builtin_ctz(axes) + __builtin_popcount(axes));
}

static const char *find_missing_kernel(const tv_node *node, const tv_tensor *weights) {
  const int64_t groups = tv_node_int(node, "group");
  if (weights->rank > MAX_FILTER_RANK) {
    return "a convolution over more than three axes has no integer kernel";
  }
  if (is_transposed(node)) {
    return groups > 1 ? "a transposed convolution in groups has no integer kernel" : NULL;
  }
  return groups > 1 && weights->dims[1] == 1
             ? "each of its filters reads one channel, so integers would gain nothing"
             : NULL;
}

// How many pixels of the input there are for each of the output, as far as the windows cover them.
static int64_t pixels_per_output(const tv_node *node, const tv_tensor *weights) {
  const tv_ints strides = tv_node_ints(node, "strides");
  int64_t pixels = 1;
  for (int axis = 0; axis < strides.count && axis + 2 < weights->rank; axis++) {
    pixels *= tv_clamp(strides.items[axis], 1, tv_max(weights->dims[axis + 2], 1));
  }
  return pixels;
}

// A transposed convolution is counted for a pixel of its input, which each of its phases rounds again.
static bool filter_gains(const tv_node *node, const tv_tensor *weights) {
  const int64_t depth = tv_layer_depth(node, weights);
  const bool is_window = !is_transposed(node) && depth != weights->dims[1];
  const int64_t groups = tv_max(tv_node_int(node, "group"), 1);
  return tv_int8_work_gains(
      &(tv_int8_work){.outputs = is_transposed(node) ? weights->dims[1] : weights->dims[0] / groups,
                      .depth = depth,
                      .block = tv_int8_block(depth),
                      .multiplied = is_window ? 1 : tv_dims_product(weights->dims, 2, weights->rank),
                      .rounded = is_window ? 1 : pixels_per_output(node, weights),
                      .is_window = is_window});
}

const char *tv_int8_layer_obstacle(const tv_node *node, const tv_tensor *weights) {
  const bool convolves = !tv_layer_is_recurrent(node);
  const char *obstacle = convolves ? find_missing_kernel(node, weights) : NULL;
  obstacle = obstacle != NULL ? obstacle : tv_int8_depth_obstacle(node, tv_layer_depth(node, weights));
  if (obstacle == NULL && convolves && !node->precision_named && !filter_gains(node, weights)) {
    return "it has too few channels to gain by integers";
  }
  return obstacle;
}
