// The form is the one that the adapter of DynamicQuantizeLSTM writes: bytes of (directions, inputs, gates), a
// DequantizeLinear with a scale and a zero point for each gate of each direction, and a Transpose.
#include "passes/precision/recurrent_codes.h"

#include "passes/precision/int8.h"
#include "passes/precision/int8_layers.h"
#include "passes/rewrite/query.h"
#include "tensor/encoded_codes.h"
#include "tensor/encoded_join.h"

enum { CODES, SCALES, ZEROS, OPERANDS };

static bool has_one_for_each_gate(const tv_constant *grid, const tv_tensor *codes) {
  return grid != NULL && grid->tensor.rank == 3 && grid->tensor.dims[0] == codes->dims[0] &&
         grid->tensor.dims[1] == 1 && grid->tensor.dims[2] == codes->dims[2];
}

static bool read_operands(const tv_value *weights, tv_constant *out_operands[OPERANDS]) {
  const tv_node *transpose = weights->producer;
  tv_known_ints axes;
  if (!tv_node_is(transpose, "Transpose") || !tv_node_permutation(transpose, &axes) || axes.count != 3 ||
      axes.items[0] != 0 || axes.items[1] != 2 || tv_value_dtype(weights) != TV_FLOAT32 ||
      !tv_node_is(tv_node_input(transpose, 0)->producer, "DequantizeLinear")) {
    return false;
  }
  for (int input = 0; input < OPERANDS; input++) {
    out_operands[input] = tv_value_constant(tv_node_input(tv_node_input(transpose, 0)->producer, input));
  }
  const tv_tensor *codes = out_operands[CODES] != NULL ? &out_operands[CODES]->tensor : NULL;
  return codes != NULL && (codes->dtype == TV_INT8 || codes->dtype == TV_UINT8) &&
         tv_tensor_count(codes) > 0 && has_one_for_each_gate(out_operands[SCALES], codes) &&
         has_one_for_each_gate(out_operands[ZEROS], codes) &&
         out_operands[SCALES]->tensor.dtype == TV_FLOAT32;
}

// All blocks of a gate share its scale and its zero point.
static void set_grids(const tv_tensor *scales, const tv_tensor *zeros, const tv_blocks *blocks) {
  const tv_encoding encoding = blocks->encoding;
  for (int64_t line = 0; line < tv_tensor_count(scales); line++) {
    const uint8_t zero = ((const uint8_t *)zeros->data)[line] ^ (zeros->dtype == TV_INT8 ? 0x80 : 0);
    for (int64_t row = 0; row < encoding.length; row += encoding.block) {
      tv_blocks_set_grid(blocks, tv_line_block(encoding, line, row), ((const float *)scales->data)[line],
                         zero);
    }
  }
}

static tv_status encode_transposed(tv_constant *const operands[OPERANDS], const tv_tensor *description,
                                   tv_constant **out_constant) {
  const int64_t *dims = operands[CODES]->tensor.dims;
  const tv_encoding encoding = {TV_INT8, tv_int8_block(dims[1]), dims[1], dims[2]};
  const tv_coded coded = {operands[CODES], operands[SCALES], operands[ZEROS], encoding, set_grids};
  tv_constant *columns = NULL;
  tv_constant *rows = NULL;
  TV_TRY(tv_constant_from_codes(&coded, 3, dims, &columns));
  tv_status status = tv_constant_join_lines(&columns, 1, 1, &rows);
  status =
      status ? status : tv_constant_create_encoded(description, rows->encoding, rows->stored, out_constant);
  tv_constant_release(columns);
  tv_constant_release(rows);
  return status;
}

static tv_status keep_codes(tv_graph *graph, tv_value *weights) {
  tv_constant *operands[OPERANDS];
  if (!read_operands(weights, operands)) {
    return TV_OK;
  }
  tv_tensor description;
  tv_constant *encoded = NULL;
  TV_TRY(tv_value_describe(weights, &description));
  TV_TRY(encode_transposed(operands, &description, &encoded));
  tv_graph_remove_node(graph, weights->producer);
  tv_status status = tv_graph_set_constant(graph, weights, encoded);
  tv_constant_release(encoded);
  return status;
}

tv_status tv_keep_recurrent_codes(tv_graph *graph) {
  TV_FOR_EACH_NODE (node, graph) {
    for (int input = 1; tv_layer_is_recurrent(node) && input <= tv_layer_weight_count(node); input++) {
      TV_TRY(keep_codes(graph, tv_node_input(node, input)));
    }
  }
  return TV_OK;
}
