#include "passes/quantized/product.h"

bool tv_product_start(const tv_node *node, tv_product_draft *out_product) {
  const bool convolves = (node->op->flags & TV_OP_SPATIAL) != 0 || tv_node_is(node, "BatchNormalization");
  const tv_shape *shape = tv_value_shape(node->outputs[0]);
  const int axis = convolves ? 1 : shape->rank - 1;
  *out_product = (tv_product_draft){
      .draft = {.op = convolves ? "QuantizedConv" : "QuantizedMatMul", .like = node},
      .channels = {
          .node = node, .shape = shape, .channel_axis = axis, .channels = tv_shape_dim(shape, axis).value}};
  return node->device == NULL && shape->rank >= 1 && tv_dim_is_known(tv_shape_dim(shape, axis));
}

bool tv_product_copy(const tv_node *node, tv_product_draft *out_product) {
  const bool known = tv_product_start(node, out_product);
  for (int role = 0; role < TV_QUANTIZED_ROLE_COUNT; role++) {
    out_product->draft.inputs[role] = tv_node_input(node, tv_quantized_position(node, role));
  }
  return known;
}

void tv_product_set(tv_product_draft *fused, tv_attribute attribute) {
  fused->draft.attributes[fused->attribute_count++] = attribute;
}

bool tv_product_replace_root(tv_edit *edit, const tv_product_draft *fused) {
  tv_edit_replace_root(edit, tv_edit_add(edit, &fused->draft));
  return true;
}

bool tv_product_quantize(tv_edit *edit, tv_product_draft *fused, tv_quantization result) {
  fused->draft.inputs[TV_QUANTIZED_Y_SCALE] = tv_node_input(edit->root, 1);
  fused->draft.inputs[TV_QUANTIZED_Y_ZERO_POINT] = tv_edit_scalar(edit, result.dtype, result.zero_point);
  return tv_product_replace_root(edit, fused);
}

tv_value *tv_product_vector(tv_edit *edit, int64_t channels, tv_value *value) {
  const int64_t count = value != NULL ? tv_fact_count(&value->fact) : 0;
  tv_value *flat = tv_edit_reshape(edit, value, &(tv_shape){1, {tv_dim_of(count)}});
  return count == channels ? flat : TV_ADD(edit, "Expand", {flat, tv_edit_ints(edit, &channels, 1)});
}
