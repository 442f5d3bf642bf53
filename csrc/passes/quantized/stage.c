#include "passes/quantized/stage.h"

#include "passes/rewrite/quantization.h"

bool tv_formula_stage_read(const tv_node *node, const tv_node *other, tv_formula_stage *out_stage) {
  tv_term term;
  if (node == NULL || node->device != NULL || !tv_node_is_plain(node) || !tv_nodes_can_fuse(node, other)) {
    return false;
  }
  if (tv_quantization_term(node, &term)) {
    *out_stage = (tv_formula_stage){node, {1, 1, {term}}, {tv_node_input(node, 0)}};
    return true;
  }
  const tv_dtypes results = TV_ONLY(TV_FLOAT32) | TV_ONLY(TV_UINT8) | TV_ONLY(TV_INT8);
  if (!tv_node_is_formula(node) || tv_formula_dtype(node) != TV_FLOAT32 ||
      !tv_dtypes_have(results, tv_value_dtype(node->outputs[0]))) {
    return false;
  }
  *out_stage = (tv_formula_stage){.node = node};
  tv_formula_of_node(node, &out_stage->formula);
  for (int input = 0, count = 0; input < tv_formula_input_count(node); input++) {
    if (tv_node_input(node, input) != NULL) {
      out_stage->operands[count++] = tv_node_input(node, input);
    }
  }
  return true;
}

bool tv_formula_stage_has_bytes(const tv_formula_stage *stage) {
  bool found = false;
  for (int index = 0; index < stage->formula.term_count; index++) {
    const tv_function function = stage->formula.terms[index].function;
    found |= function >= TV_FUNCTION_QUANTIZE_UINT8 && function <= TV_FUNCTION_DEQUANTIZE;
  }
  return found;
}

void tv_formula_stage_lead_with(tv_formula_stage *stage, int operand) {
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

// `numbers` says what each of the source's values is in the target, and comes with those of its inputs.
static uint8_t append_terms(tv_formula *target, const tv_formula *source, uint8_t *numbers) {
  for (int index = 0; index < source->term_count; index++) {
    tv_term term = source->terms[index];
    for (int operand = 0; operand < TV_TERM_MAX_OPERANDS; operand++) {
      term.operands[operand] = numbers[term.operands[operand]];
    }
    numbers[source->input_count + index] = tv_formula_append(target, term);
  }
  return numbers[source->input_count + source->term_count - 1];
}

bool tv_formula_stage_prepend(tv_formula_stage *stage, const tv_formula_stage *earlier) {
  const int first_count = earlier->formula.input_count;
  tv_formula_stage both = {.node = stage->node,
                           .formula.input_count = first_count + stage->formula.input_count - 1};
  if (both.formula.input_count > TV_FORMULA_MAX_INPUTS ||
      earlier->formula.term_count + stage->formula.term_count > TV_FORMULA_MAX_TERMS) {
    return false;
  }
  uint8_t early_numbers[TV_FORMULA_MAX_VALUES] = {0};
  uint8_t late_numbers[TV_FORMULA_MAX_VALUES] = {0};
  for (int input = 0; input < both.formula.input_count; input++) {
    const bool is_early = input < first_count;
    const int own = is_early ? input : input - first_count + 1;
    both.operands[input] = (is_early ? earlier : stage)->operands[own];
    (is_early ? early_numbers : late_numbers)[own] = (uint8_t)input;
  }
  late_numbers[0] = append_terms(&both.formula, &earlier->formula, early_numbers);
  append_terms(&both.formula, &stage->formula, late_numbers);
  *stage = both;
  return true;
}
