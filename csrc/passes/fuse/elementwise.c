// Connected elementwise nodes become one formula, which passes over memory once. No bit changes: the terms
// are those that the nodes would compute, and 16-bit and quantised results are still rounded.
//
// A cluster grows from its last node towards the inputs. It takes a node whose result nobody else needs and
// that has the cluster's shape, since broadcasting would compute a smaller one many times over. It also
// takes any DequantizeLinear, since bytes are faster to read than their floats.
#include "ops/formula.h"
#include "passes/fuse/fuse.h"
#include "passes/rewrite/edit.h"
#include "passes/rewrite/quantization.h"

enum { MAX_MEMBERS = 32, MAX_KNOWN = MAX_MEMBERS * (TV_FORMULA_MAX_INPUTS + 1) };

typedef struct cluster {
  int count;
  tv_node *members[MAX_MEMBERS];  // In the order in which they joined, so the root is the first.
} cluster;

// A cluster's formula, and the number in it of each value of the graph.
typedef struct translation {
  tv_formula formula;
  int known_count;
  tv_value *known[MAX_KNOWN];  // The formula's inputs come first.
  uint8_t numbers[MAX_KNOWN];
} translation;

// A QuantizeLinear or a DequantizeLinear that a formula can hold. Only the CPU's can.
static bool converts_bytes(const tv_node *node) {
  tv_term term;
  return tv_quantization_term(node, &term) && node->device == NULL;
}

static int operand_count(const tv_node *node) {
  return converts_bytes(node) ? 1 : tv_formula_input_count(node);
}

// Whether an input can be written into the formula, without which the node's shape would stay the same.
static bool is_immediate(const tv_node *node, const tv_value *value, float *out_number) {
  bool covered = false;
  for (int input = 0; input < operand_count(node); input++) {
    const tv_value *other = node->inputs[input].value;
    covered |=
        other && !tv_value_constant(other) && tv_value_shape(other)->rank >= tv_value_shape(value)->rank;
  }
  return covered && tv_formula_constant(value, out_number);
}

// The evaluator converts its inputs to float32 just as this cast does.
static bool casts_to_float32(const tv_node *node) {
  return tv_node_is(node, "Cast") && tv_value_dtype(node->outputs[0]) == TV_FLOAT32 &&
         tv_dtypes_have(TV_NUMBERS, tv_value_dtype(node->inputs[0].value));
}

static bool can_fuse(const tv_node *node) {
  if (!tv_node_is_plain(node) || !tv_node_output(node, 0) || tv_node_is(node, "FusedElementwise")) {
    return false;
  }
  if (casts_to_float32(node) || converts_bytes(node)) {
    return true;
  }
  if (!tv_node_is_formula(node) || tv_formula_dtype(node) != TV_FLOAT32) {
    return false;
  }
  for (int input = 0; input < operand_count(node); input++) {
    const tv_value *value = node->inputs[input].value;
    float number = 0;
    if (value && !is_immediate(node, value, &number) &&
        (!tv_dtypes_have(TV_FORMULA_FLOAT32_DTYPES, tv_value_dtype(value)) ||
         tv_value_shape(value)->rank > tv_value_shape(node->outputs[0])->rank ||
         (tv_node_is(node, "Clip") && input > 0 && tv_fact_count(&value->fact) != 1))) {
      return false;
    }
  }
  return true;
}

static bool is_member(const cluster *nodes, const tv_node *node) {
  for (int index = 0; index < nodes->count; index++) {
    if (nodes->members[index] == node) {
      return true;
    }
  }
  return false;
}

// Whether only members use the value. A shared DequantizeLinear stays for the others, and so needs its bytes.
static bool is_private(const cluster *nodes, const tv_value *value) {
  for (const tv_use *use = value->uses; use; use = use->next) {
    if (!is_member(nodes, use->node) ||
        (tv_node_is(use->node, "DequantizeLinear") && use->node != nodes->members[0] &&
         !is_private(nodes, use->node->outputs[0]))) {
      return false;
    }
  }
  return value->output_count == 0;
}

static bool can_join(const cluster *nodes, const tv_value *value) {
  const tv_node *root = nodes->members[0];
  const tv_node *producer = value ? value->producer : NULL;
  if (!producer || nodes->count == MAX_MEMBERS || is_member(nodes, producer) ||
      !tv_nodes_can_fuse(producer, root) || !can_fuse(producer)) {
    return false;
  }
  return tv_node_is(producer, "DequantizeLinear") ||
         (tv_shape_equal(tv_value_shape(value), tv_value_shape(root->outputs[0])) &&
          is_private(nodes, value));
}

static int number_of(const translation *result, const tv_value *value) {
  for (int index = 0; index < result->known_count; index++) {
    if (result->known[index] == value) {
      return result->numbers[index];
    }
  }
  return -1;
}

static uint8_t remember(translation *result, tv_value *value, uint8_t number) {
  result->known[result->known_count] = value;
  result->numbers[result->known_count++] = number;
  return number;
}

static bool list_inputs(const cluster *nodes, translation *result) {
  for (int index = nodes->count - 1; index >= 0; index--) {
    const tv_node *node = nodes->members[index];
    for (int input = 0; input < operand_count(node); input++) {
      tv_value *value = node->inputs[input].value;
      float number = 0;
      if (value && !is_member(nodes, value->producer) && !is_immediate(node, value, &number) &&
          number_of(result, value) < 0) {
        remember(result, value, (uint8_t)result->known_count);
      }
    }
  }
  result->formula.input_count = result->known_count;
  return result->known_count <= TV_FORMULA_MAX_INPUTS;
}

static uint8_t append_member(translation *result, const tv_node *node) {
  uint8_t operands[TV_FORMULA_MAX_INPUTS] = {0};
  for (int input = 0; input < operand_count(node); input++) {
    tv_value *value = node->inputs[input].value;
    tv_term constant = {.function = TV_FUNCTION_CONSTANT};
    if (value && number_of(result, value) >= 0) {
      operands[input] = (uint8_t)number_of(result, value);
    } else if (value && tv_formula_constant(value, &constant.alpha)) {
      operands[input] = remember(result, value, tv_formula_append(&result->formula, constant));
    }
  }
  tv_term term;
  if (tv_quantization_term(node, &term)) {
    term.operands[0] = operands[0];
    return tv_formula_append(&result->formula, term);
  }
  return tv_formula_append_node(&result->formula, node, operands);
}

// Appends a member after the members that it reads. False if there is no room.
// NOLINTNEXTLINE(misc-no-recursion): bounded by MAX_MEMBERS
static bool append_with_operands(const cluster *nodes, const tv_node *node, translation *result) {
  enum { ROOM = TV_FORMULA_MAX_INPUTS + TV_FORMULA_MAX_NODE_TERMS + 1 };
  tv_formula *formula = &result->formula;
  for (int input = 0; input < operand_count(node); input++) {
    const tv_value *value = node->inputs[input].value;
    if (value && is_member(nodes, value->producer) && number_of(result, value) < 0 &&
        !append_with_operands(nodes, value->producer, result)) {
      return false;
    }
  }
  if (formula->term_count + ROOM > TV_FORMULA_MAX_TERMS) {
    return false;
  }
  const tv_dtype dtype = tv_value_dtype(node->outputs[0]);
  uint8_t number = append_member(result, node);
  const bool is_root = node == nodes->members[0];
  const bool is_last_term =
      formula->term_count > 0 && number == formula->input_count + formula->term_count - 1;
  if (is_root && !is_last_term) {
    number = tv_formula_append(formula, (tv_term){.function = TV_FUNCTION_COPY, .operands = {number}});
  } else if (!is_root && tv_is_narrow(dtype)) {
    const tv_function rounding = dtype == TV_FLOAT16 ? TV_FUNCTION_TO_FLOAT16 : TV_FUNCTION_TO_BFLOAT16;
    number = tv_formula_append(formula, (tv_term){.function = rounding, .operands = {number}});
  }
  remember(result, node->outputs[0], number);
  return true;
}

// False if the cluster has more inputs or terms than a formula holds.
static bool translate(const cluster *nodes, translation *result) {
  result->formula.term_count = 0;
  result->known_count = 0;
  return list_inputs(nodes, result) && append_with_operands(nodes, nodes->members[0], result);
}

// A value with several users joins when the last of them has. For the bytes of a DequantizeLinear, which
// joins at once, that may take another round.
static void grow(cluster *nodes) {
  translation trial;
  for (int before = 0; before < nodes->count;) {
    before = nodes->count;
    for (int index = 0; index < nodes->count; index++) {
      const tv_node *node = nodes->members[index];
      for (int input = 0; input < operand_count(node); input++) {
        if (can_join(nodes, node->inputs[input].value)) {
          nodes->members[nodes->count++] = node->inputs[input].value->producer;
          nodes->count -= !translate(nodes, &trial);
        }
      }
    }
  }
}

static tv_status fuse(const cluster *nodes) {
  tv_node *root = nodes->members[0];
  translation result;
  if (nodes->count == 1 || !translate(nodes, &result)) {
    return TV_OK;
  }
  tv_stored_formula stored;
  tv_draft draft = {.op = "FusedElementwise",
                    .attributes = {TV_SET_INT("to", tv_value_dtype(root->outputs[0]))}};
  tv_formula_store(&result.formula, &stored, &draft.attributes[1], &draft.attributes[2]);
  for (int input = 0; input < result.formula.input_count; input++) {
    // A formula reads 16-bit inputs as they are, also those that it broadcasts or shares.
    const tv_node *cast = result.known[input]->producer;
    const bool widens =
        tv_node_is_added_cast(cast) && casts_to_float32(cast) && tv_nodes_can_fuse(cast, root);
    draft.inputs[input] = widens ? tv_node_input(cast, 0) : result.known[input];
  }
  tv_edit edit = tv_edit_begin(root);
  tv_edit_replace_root(&edit, tv_edit_add(&edit, &draft));
  return tv_edit_finish(&edit);
}

tv_status tv_fuse_elementwise(tv_graph *graph) {
  // A removed node still leads to the one that stood before it.
  for (tv_node *node = graph->last; node != NULL; node = node->previous) {
    if (!node->removed && can_fuse(node)) {
      cluster nodes = {1, {node}};
      grow(&nodes);
      TV_TRY(fuse(&nodes));
    }
  }
  return TV_OK;
}
