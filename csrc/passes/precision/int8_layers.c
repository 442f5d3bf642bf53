#include "passes/precision/int8_layers.h"

#include "passes/precision/int8.h"
#include "passes/rewrite/query.h"

static bool is_recurrent(const tv_node *node) {
  return tv_node_has_op(node, "GRU") || tv_node_has_op(node, "LSTM") || tv_node_has_op(node, "RNN");
}

static bool is_transposed(const tv_node *node) {
  return tv_node_has_op(node, "ConvTranspose") || tv_node_has_op(node, "FusedConvTranspose");
}

int tv_layer_weight_count(const tv_node *node) {
  if (is_recurrent(node)) {
    return 2;
  }
  return tv_node_has_op(node, "Conv") || tv_node_has_op(node, "FusedConv") || is_transposed(node) ? 1 : 0;
}

int tv_layer_summed_axis(const tv_node *node, const tv_tensor *weights) {
  return is_recurrent(node) ? weights->rank - 1 : 1;
}

const char *tv_int8_layer_obstacle(const tv_node *node, const tv_tensor *weights) {
  if (is_transposed(node)) {
    return "a transposed convolution has no integer kernel";
  }
  if (!is_recurrent(node) && weights->dims[1] == 1) {
    return "each of its filters reads one channel, so integers would gain nothing";
  }
  return tv_int8_depth_obstacle(node, weights->dims[tv_layer_summed_axis(node, weights)]);
}
