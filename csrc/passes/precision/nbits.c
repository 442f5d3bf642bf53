#include "passes/precision/nbits.h"

#include "cpu/gemm/rounded.h"
#include "graph/precision.h"
#include "ops/matmul_nbits.h"
#include "passes/rewrite/edit.h"
#include "passes/rewrite/query.h"
#include "tensor/encoded_codes.h"

enum { ACCURACY_OF_INT8 = 4 };

static void set_grids(const tv_tensor *scales, const tv_tensor *zeros, const tv_blocks *blocks) {
  const int64_t bits = tv_dtype_bits(blocks->encoding.dtype);
  const int64_t per_line = tv_blocks_per_line(blocks->encoding);
  const int64_t lines = tv_tensor_count(scales) / per_line;
  memcpy(blocks->scales, scales->data, tv_tensor_bytes(scales));
  for (int64_t line = 0; line < lines; line++) {
    for (int64_t block = 0; block < per_line; block++) {
      blocks->zeros[line * per_line + block] = tv_nbits_zero(zeros->data, bits, per_line, line, block);
    }
  }
}

// The matrix has a row for each column of the product.
static tv_status create_weights(const tv_node *node, tv_constant **out_constant) {
  const int64_t dims[] = {tv_node_int(node, "N"), tv_node_int(node, "K")};
  const tv_coded coded = {
      tv_value_constant(tv_node_input(node, TV_NBITS_CODES)),
      tv_value_constant(tv_node_input(node, TV_NBITS_SCALES)),
      tv_value_constant(tv_node_input(node, TV_NBITS_ZEROS)),
      {tv_node_int(node, "bits") == 4 ? TV_INT4 : TV_INT8, tv_node_int(node, "block_size"), dims[1], 1},
      set_grids};
  return tv_constant_from_codes(&coded, 2, dims, out_constant);
}

const char *tv_nbits_obstacle(const tv_node *node) {
  for (int input = TV_NBITS_CODES; input <= TV_NBITS_ZEROS; input++) {
    if (tv_node_input(node, input) != NULL && tv_value_constant(tv_node_input(node, input)) == NULL) {
      return "its weights are no constant";
    }
  }
  return tv_node_int(node, "block_size") > TV_MAX_WEIGHT_BLOCK ? "its blocks are too long" : NULL;
}

static bool lies_as_an_encoding(const tv_node *node) {
  const tv_value *zeros = tv_node_input(node, TV_NBITS_ZEROS);
  const tv_value *bias = tv_node_input(node, TV_NBITS_BIAS);
  return tv_node_output(node, 0) != NULL && tv_node_int(node, "bits") != 2 &&
         tv_node_int(node, "K") % tv_node_int(node, "block_size") == 0 &&
         tv_value_dtype(tv_node_input(node, TV_NBITS_SCALES)) == TV_FLOAT32 &&
         (zeros == NULL || tv_value_dtype(zeros) == TV_UINT8) &&
         (bias == NULL || tv_value_shape(bias)->rank == 1);
}

// Left as it is, such a node may need no float32 copy of its input: see tv_narrow_lone_nodes.
static bool reads_16_bits(const tv_node *node) {
  return !tv_node_is_int8(node) && tv_node_is_added_cast(tv_node_input(node, TV_NBITS_A)->producer);
}

static tv_status lower(tv_node *node) {
  tv_edit edit = tv_edit_begin(node);
  tv_constant *constant = NULL;
  tv_value *weights = NULL;
  if (tv_edit_check(&edit, create_weights(node, &constant)) &&
      tv_edit_check(&edit, tv_graph_add_value(node->graph, node->name, &weights)) &&
      tv_edit_check(&edit, tv_graph_set_constant(node->graph, weights, constant))) {
    tv_value *a = tv_node_input(node, TV_NBITS_A);
    tv_edit_replace_root(&edit, TV_ADD(&edit, "FusedMatMul", {a, weights, tv_node_input(node, TV_NBITS_BIAS)},
                                       {TV_SET_INT("transB", 1)}, .like = node));
  }
  tv_constant_release(constant);
  return tv_edit_finish(&edit);
}

static bool allows_int8(const tv_node *node) {
  return tv_node_int(node, "accuracy_level") == ACCURACY_OF_INT8 && node->precision == TV_UNDEFINED &&
         tv_value_dtype(tv_node_input(node, TV_NBITS_A)) == TV_FLOAT32 && tv_gemm_rounding_pays();
}

tv_status tv_lower_nbits(tv_graph *graph) {
  TV_FOR_EACH_NODE (node, graph) {
    if (tv_node_is_nbits(node) && tv_node_is_plain(node) && node->device == NULL &&
        tv_nbits_obstacle(node) == NULL) {
      node->precision = allows_int8(node) ? TV_INT8 : node->precision;
      TV_TRY(lies_as_an_encoding(node) && !reads_16_bits(node) ? lower(node) : TV_OK);
    }
  }
  return TV_OK;
}
