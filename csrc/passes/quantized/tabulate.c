// A function from one tensor of bytes to another, however many operators spell it, is a table of 256 entries.
// Folding those same operators on all 256 bytes makes the table, so the results are theirs exactly.
#include "passes/quantized/quantized.h"
#include "passes/rewrite/pattern.h"

// The most nodes in one function, counting each as often as it is reached.
enum { MAX_VISITS = 24 };

typedef struct function {
  const tv_node *root;
  tv_value *source;
  int visits;
} function;

static const tv_node *earlier_lookup(const tv_node *dequantize) {
  const tv_node *producer = tv_node_input(dequantize, 0)->producer;
  return tv_node_is(producer, "ByteLookup") ? producer : NULL;
}

// Whether each element of `value` depends on the source's at its place alone. The first bytes met are the
// source.
static bool follows_source(function *traced, const tv_value *value) {
  const tv_node *node = value->producer;
  tv_quantization quantization;
  if (tv_value_constant(value) != NULL) {
    return tv_fact_count(&value->fact) == 1;
  }
  if (node == NULL || ++traced->visits > MAX_VISITS || !tv_node_is_plain(node) ||
      !tv_nodes_can_fuse(node, traced->root)) {
    return false;
  }
  if (tv_node_is(node, "DequantizeLinear")) {
    tv_value *bytes = tv_node_input(earlier_lookup(node) != NULL ? earlier_lookup(node) : node, 0);
    traced->source = traced->source != NULL ? traced->source : bytes;
    return bytes == traced->source && tv_quantization_of(node, &quantization);
  }
  bool follows = (node->op->flags & TV_OP_ELEMENTWISE) && node->output_count == 1 &&
                 node->input_count <= TV_DRAFT_INPUTS &&
                 tv_dtypes_have(TV_ONLY(TV_FLOAT32) | TV_ONLY(TV_BOOL), tv_value_dtype(value));
  for (int input = 0; follows && input < node->input_count; input++) {
    follows = tv_node_input(node, input) == NULL || follows_source(traced, tv_node_input(node, input));
  }
  return follows;
}

// What `value` is where the source is `all_bytes`.
static tv_value *tabulate(tv_edit *edit, tv_value *value, tv_value *all_bytes) {
  if (value == NULL || tv_value_constant(value) != NULL) {
    return value != NULL ? tv_edit_reshape(edit, value, &(tv_shape){.rank = 0}) : NULL;
  }
  const tv_node *node = value->producer;
  tv_draft draft = {.like = node};
  for (int input = 0; input < node->input_count; input++) {
    if (input == 0 && tv_node_is(node, "DequantizeLinear")) {
      draft.inputs[0] = earlier_lookup(node) != NULL ? tv_node_input(earlier_lookup(node), 1) : all_bytes;
    } else {
      draft.inputs[input] = tabulate(edit, tv_node_input(node, input), all_bytes);
    }
  }
  return tv_edit_add(edit, &draft);
}

tv_value *tv_function_source(const tv_node *root, const tv_value *value) {
  function traced = {.root = root};
  const bool found = root->device == NULL && follows_source(&traced, value) && traced.source != NULL &&
                     tv_value_constant(traced.source) == NULL &&
                     tv_shape_equal(tv_value_shape(traced.source), tv_value_shape(value));
  return found ? traced.source : NULL;
}

tv_value *tv_function_table(tv_edit *edit, tv_value *value, const tv_value *source) {
  uint8_t bytes[UINT8_MAX + 1];
  for (int byte = 0; byte <= UINT8_MAX; byte++) {
    bytes[byte] = (uint8_t)byte;
  }
  const tv_tensor all = {
      .dtype = tv_value_dtype(source), .rank = 1, .data = bytes, .dims = {sizeof bytes}, .strides = {1}};
  return tabulate(edit, value, tv_edit_constant(edit, &all));
}

// Calibration gives a tensor that is multiplied by a constant a scale in proportion, and so the same bytes.
static bool changes_nothing(const tv_value *table, const tv_value *source) {
  const tv_tensor *entries = tv_value_constant(table) != NULL ? table->fact.data : NULL;
  bool same = entries != NULL && entries->dtype == tv_value_dtype(source);
  for (int byte = 0; same && byte <= UINT8_MAX; byte++) {
    same = (uint8_t)tv_tensor_get_int(entries, byte) == byte;
  }
  return same;
}

static bool make_lookup(const tv_match *match, tv_edit *edit) {
  tv_quantization result;
  tv_value *source = tv_quantization_of(edit->root, &result)
                         ? tv_function_source(edit->root, tv_match_value(match, "x"))
                         : NULL;
  if (source == NULL) {
    return false;
  }
  tv_value *table = tv_function_table(edit, edit->root->outputs[0], source);
  tv_edit_replace_root(edit, changes_nothing(table, source)
                                 ? source
                                 : TV_ADD(edit, "ByteLookup", {source, table}, .like = edit->root));
  return true;
}

tv_status tv_tabulate_quantized(tv_graph *graph) {
  static const tv_fusion LOOKUP = {"QuantizeLinear(x)", make_lookup};
  return tv_fuse(graph, &LOOKUP, 1);
}
