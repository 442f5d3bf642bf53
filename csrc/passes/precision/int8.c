#include "passes/precision/int8.h"

#include "cpu/attention/attend.h"
#include "passes/precision/int8_layers.h"
#include "passes/precision/nbits.h"
#include "passes/precision/precision.h"
#include "passes/rewrite/query.h"
#include "tensor/encoding.h"

enum {
  BLOCK_MULTIPLE = 16,  // The kernels' step along the depth.
  LEAST_DEPTH = 16,     // Below this, rounding a row costs more than multiplying it.
};

static bool is_matrix_product(const tv_node *node) {
  return tv_node_has_op(node, "MatMul") || tv_node_has_op(node, "Gemm") ||
         tv_node_has_op(node, "FusedMatMul");
}

static bool is_attention(const tv_node *node) {
  return tv_node_has_op(node, "FusedAttention") || tv_node_has_op(node, "WideningAttention") ||
         tv_node_has_op(node, "Attention") || tv_op_is(node->op, "com.microsoft", "GroupQueryAttention");
}

bool tv_node_multiplies(const tv_node *node) {
  return is_matrix_product(node) || tv_node_has_op(node, "Einsum") || tv_layer_weight_count(node) > 0 ||
         is_attention(node) || tv_node_is_nbits(node);
}

// Each block costs a conversion and a multiplication for each result, so blocks are as long as they may be.
int64_t tv_int8_block(int64_t depth) {
  const int64_t count = tv_divide_up(depth, TV_MAX_WEIGHT_BLOCK);
  return tv_divide_up(depth, count * BLOCK_MULTIPLE) * BLOCK_MULTIPLE;
}

// A depth of 1 is no layer, but such a thing as positions times frequencies.
const char *tv_int8_depth_obstacle(const tv_node *node, int64_t depth) {
  return depth < (node->precision_named ? 2 : LEAST_DEPTH) ? "its sums are too short to gain by integers"
                                                           : NULL;
}

tv_status tv_spare_quantized_products(tv_graph *graph) {
  TV_FOR_EACH_NODE (node, graph) {
    if (tv_node_is_int8(node) && tv_node_multiplies(node) &&
        tv_node_is(tv_node_input(node, 0)->producer, "DequantizeLinear") &&
        tv_value_constant(tv_node_input(node, 1)) == NULL) {
      node->precision = TV_UNDEFINED;
      TV_TRY(tv_explain_precision(node, TV_INT8, "the file quantises it in its own way"));
    }
  }
  return TV_OK;
}

// `axes` has a bit for each, and they have `depth` elements together.
static bool runs_along(const tv_constant *weights, uint32_t axes, int64_t depth) {
  const tv_tensor *tensor = &weights->tensor;
  const int64_t inner =
      tv_dims_product(tensor->dims, __builtin_ctz(axes) + __builtin_popcount(axes), tensor->rank);
  return tv_encoding_runs_along(weights->encoding, depth, inner, 0);
}

static const char *find_weights_obstacle(const tv_node *node, int input) {
  const tv_constant *weights = tv_value_constant(tv_node_input(node, input));
  if (weights == NULL) {
    return is_matrix_product(node) ? "its second operand is no constant" : "its weights are no constant";
  }
  const tv_tensor *tensor = &weights->tensor;
  if (tv_tensor_count(tensor) == 0) {
    return "it has no weights";
  }
  const bool is_layer = tv_layer_weight_count(node) > 0;
  if (!is_layer && (tensor->rank < 2 || tv_dims_product(tensor->dims, 0, tensor->rank - 2) > 1)) {
    return tensor->rank < 2 ? "its weights are a vector" : "its weights are a stack of matrices";
  }
  const int axis = tensor->rank - (tv_node_int(node, "transB") != 0 ? 1 : 2);
  const int64_t depth = is_layer ? tv_layer_depth(node, tensor) : tensor->dims[axis];
  const char *obstacle =
      is_layer ? tv_int8_layer_obstacle(node, tensor) : tv_int8_depth_obstacle(node, depth);
  if (obstacle != NULL ||
      runs_along(weights, is_layer ? tv_layer_summed_axes(node, tensor) : 1U << axis, depth)) {
    return obstacle;
  }
  return weights->encoding.block > 0 ? "its weights are stored in blocks that do not run along its sums"
                                     : "blocks of integers cannot hold its weights";
}

static const char *find_obstacle(const tv_node *node) {
  if (!tv_node_multiplies(node)) {
    return "only products of floats and attention have an integer form";
  }
  if (node->sealed || node->device != NULL) {
    return "only the CPU's own kernels multiply integers";
  }
  const tv_value *data = tv_node_input(node, 0);
  if (tv_value_dtype(data) != TV_FLOAT32) {
    return "its data is not float32";
  }
  if (tv_node_has_op(node, "Einsum")) {
    return "it does not run as a product of matrices";
  }
  if (is_attention(node)) {
    return tv_attention_has_integers() ? NULL
                                       : "this processor multiplies 16-bit integers no faster than floats";
  }
  if (tv_node_is_nbits(node)) {
    return tv_nbits_obstacle(node);
  }
  const int weight_count = is_matrix_product(node) ? 1 : tv_layer_weight_count(node);
  const char *obstacle = NULL;
  for (int input = 1; obstacle == NULL && input <= weight_count; input++) {
    obstacle = find_weights_obstacle(node, input);
  }
  return obstacle;
}

// The nodes that a rewrite puts around a product have its precision, but stand for no named node.
static bool is_named(const tv_node *node) {
  bool forced = false;
  for (const tv_source *source = node->sources; source != NULL; source = source->next) {
    forced |= source->forced;
  }
  return forced && node->precision_named;
}

// A product of integers is what was asked for, and so is a lookup in a rounded table.
static bool owes_a_reason(const tv_node *node) {
  const tv_value *data = tv_node_input(node, 0);
  const tv_constant *table = tv_value_constant(data);
  if (!tv_value_is_float(data) ||
      (tv_node_is(node, "Gather") && table != NULL && table->encoding.block > 0)) {
    return false;
  }
  return tv_node_multiplies(node) || is_named(node);
}

tv_status tv_settle_int8(tv_graph *graph) {
  TV_FOR_EACH_NODE (node, graph) {
    const char *obstacle = tv_node_is_int8(node) ? find_obstacle(node) : NULL;
    if (obstacle != NULL) {
      node->precision = TV_UNDEFINED;
      TV_TRY(owes_a_reason(node) ? tv_explain_precision(node, TV_INT8, obstacle) : TV_OK);
    }
  }
  return TV_OK;
}

const char *tv_foresee_floats(const tv_node *node, const tv_tensor *data) {
  return tv_node_is_int8(node) && is_attention(node) && data->rank >= 2
             ? tv_attention_queries_obstacle(data->dims[data->rank - 2])
             : NULL;
}
