#include "passes/quantized/stage.h"

#include "passes/rewrite/quantization.h"

bool tv_stage_read(const tv_node *node, const tv_node *other, tv_stage *out_stage) {
  tv_term term;
  if (node == NULL || node->device != NULL || !tv_node_is_plain(node) || !tv_nodes_can_fuse(node, other)) {
    return false;
  }
  if (tv_quantization_term(node, &term)) {
    *out_stage = (tv_stage){node, {1, 1, {term}}, {tv_node_input(node, 0)}};
    return true;
  }
  const tv_dtypes results = TV_ONLY(TV_FLOAT32) | TV_ONLY(TV_UINT8) | TV_ONLY(TV_INT8);
  if (!tv_node_is_formula(node) || tv_formula_dtype(node) != TV_FLOAT32 ||
      !tv_dtypes_have(results, tv_value_dtype(node->outputs[0]))) {
    return false;
  }
  *out_stage = (tv_stage){.node = node};
  tv_formula_of_node(node, &out_stage->formula);
  for (int input = 0, count = 0; input < tv_formula_input_count(node); input++) {
    if (tv_node_input(node, input) != NULL) {
      out_stage->operands[count++] = tv_node_input(node, input);
    }
  }
  return true;
}

bool tv_stage_has_bytes(const tv_stage *stage) {
  bool found = false;
  for (int index = 0; index < stage->formula.term_count; index++) {
    const tv_function function = stage->formula.terms[index].function;
    found |= function >= TV_FUNCTION_QUANTIZE_UINT8 && function <= TV_FUNCTION_DEQUANTIZE;
  }
  return found;
}

void tv_stage_lead_with(tv_stage *stage, int operand) {
  tv_value *leader = stage->operands[operand];
  stage->operands[operand] = stage->operands[0];
  stage->operands[0] = leader;
  for (tv_term *term = stage->formula.terms; term < stage->formula.terms + stage->formula.term_count;
       term++) {
    for (uint8_t *read = term->operands; read < term->operands + TV_TERM_MAX_OPERANDS; read++) {
      *read = *read == operand ? 0 : *read == 0 ? (uint8_t)operand : *read;
    }
  }
}
