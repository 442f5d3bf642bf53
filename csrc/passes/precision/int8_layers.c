#include "passes/precision/int8_layers.h"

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

const char *tv_int8_layer_obstacle(const tv_node *node, const tv_tensor *weights) {
  const char *obstacle = tv_layer_is_recurrent(node) ? NULL : find_missing_kernel(node, weights);
  return obstacle != NULL ? obstacle : tv_int8_depth_obstacle(node, tv_layer_depth(node, weights));
}
