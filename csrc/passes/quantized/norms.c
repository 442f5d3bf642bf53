// Normalisations, softmaxes and global pools take over the quantised arithmetic around them
// (ops/quantized_rows.h), so that their floats never travel to memory.
#include "ops/quantized_rows.h"
#include "passes/quantized/quantized.h"
#include "passes/quantized/stage.h"
#include "passes/rewrite/pattern.h"

static bool has_short_rows(const tv_value *value) {
  const tv_dim length = tv_shape_dim(tv_value_shape(value), -1);
  return tv_value_dtype(value) == TV_FLOAT32 && tv_value_shape(value)->rank >= 1 && tv_dim_is_known(length) &&
         length.value <= TV_QUANTIZED_NORM_MAX_LENGTH;
}

// A bit for each axis that a ReduceMean averages, or 0 if it is none.
static unsigned averaged_axes(const tv_node *node) {
  tv_known_ints axes;
  unsigned mask = 0;
  const int rank = tv_node_is(node, "ReduceMean") ? tv_value_shape(tv_node_input(node, 0))->rank : 0;
  for (int index = 0; rank > 0 && tv_node_known_ints(node, 1, "axes", &axes) && index < axes.count; index++) {
    mask |= 1U << (axes.items[index] < 0 ? axes.items[index] + rank : axes.items[index]);
  }
  return mask;
}

// What the value is the mean of, along the last axis; or NULL.
static tv_value *averaged_rows(const tv_value *mean, const tv_node *root) {
  const unsigned axes = averaged_axes(mean->producer);
  const bool along_rows = axes != 0 && tv_node_int(mean->producer, "keepdims") != 0 &&
                          axes == 1U << (tv_value_shape(mean)->rank - 1) &&
                          tv_nodes_can_fuse(mean->producer, root);
  return along_rows ? tv_node_input(mean->producer, 0) : NULL;
}

static bool is_square_of(const tv_value *square, const tv_value *x, const tv_node *root) {
  if (square == NULL || square->producer == NULL) {
    return false;
  }
  const tv_node *node = square->producer;
  double exponent = 0;
  const bool squares =
      (tv_node_is(node, "Mul") && tv_node_input(node, 1) == x) ||
      (tv_node_is(node, "Pow") && tv_value_number(tv_node_input(node, 1), &exponent) && exponent == 2);
  return squares && tv_node_input(node, 0) == x && tv_nodes_can_fuse(node, root) &&
         tv_shape_equal(tv_value_shape(square), tv_value_shape(x));
}

// Where a normalisation is spelled out, quantisers round its variance. All that follows from that byte is a
// table.
static bool fuse_rounded_variance(const tv_match *match, tv_edit *edit) {
  const tv_node *root = edit->root;
  tv_value *x = tv_match_value(match, "x");
  tv_value *spread = tv_match_value(match, "spread");
  const tv_value *bytes = has_short_rows(x) ? tv_function_source(root, spread) : NULL;
  tv_quantization variance;
  if (bytes == NULL || !tv_node_is(bytes->producer, "QuantizeLinear") ||
      !tv_nodes_can_fuse(bytes->producer, root) || !tv_quantization_of(bytes->producer, &variance) ||
      variance.dtype != TV_UINT8 ||
      !is_square_of(averaged_rows(tv_node_input(bytes->producer, 0), root), x, root)) {
    return false;
  }
  const tv_node *centring = x->producer;
  const bool centered = tv_node_is(centring, "Sub") && tv_nodes_can_fuse(centring, root) &&
                        averaged_rows(tv_node_input(centring, 1), root) == tv_node_input(centring, 0);
  tv_value *table = tv_function_table(edit, spread, bytes);
  tv_draft draft = {.op = "QuantizedNormalization",
                    .attributes = {centered ? (tv_attribute)TV_SET_TEXT("kind", "layer")
                                            : (tv_attribute)TV_SET_TEXT("kind", "rms"),
                                   TV_SET_FLOAT("variance_scale", variance.scale),
                                   TV_SET_FLOAT("variance_zero_point", variance.zero_point)},
                    .like = root};
  draft.inputs[TV_QUANTIZED_NORM_FACTORS] =
      tv_node_is(root, "Div") ? TV_ADD(edit, "Reciprocal", {table}) : table;
  draft.inputs[TV_QUANTIZED_NORM_OPERANDS] = centered ? tv_node_input(centring, 0) : x;
  tv_edit_replace_root(edit, tv_edit_add(edit, &draft));
  return true;
}

static bool fuse_pool(const tv_match *match, tv_edit *edit) {
  const tv_node *root = edit->root;
  tv_value *x = tv_match_value(match, "x");
  const tv_shape *result = tv_value_shape(root->outputs[0]);
  const int rank = tv_value_shape(x)->rank;
  tv_quantization bytes;
  // Sequences, whose rank is 3, do not lie channels-last.
  if (root->device != NULL || rank < 4 || !tv_quantization_of(tv_match_node(match, "real"), &bytes) ||
      bytes.dtype != TV_UINT8 ||
      (tv_node_is(root, "ReduceMean") && averaged_axes(root) != (1U << rank) - (1U << 2)) ||
      (result->rank != rank && !tv_shape_is_determined(result))) {
    return false;
  }
  tv_value *means = TV_ADD(edit, "QuantizedAveragePool", {x},
                           {TV_SET_FLOAT("scale", bytes.scale), TV_SET_FLOAT("zero_point", bytes.zero_point)},
                           .like = root);
  tv_edit_replace_root(edit, result->rank == rank ? means : tv_edit_reshape(edit, means, result));
  return true;
}

static bool quantize_pool(const tv_match *match, tv_edit *edit) {
  tv_quantization result;
  if (!tv_quantization_of(edit->root, &result) || result.dtype != TV_UINT8) {
    return false;
  }
  tv_edit_replace_root(edit, TV_ADD(edit, "QuantizedAveragePool", {tv_match_value(match, "x")},
                                    {TV_SET_FLOAT("y_scale", result.scale),
                                     TV_SET_INT("y_zero_point", (int64_t)result.zero_point)},
                                    .like = tv_match_node(match, "pool")));
  return true;
}

tv_status tv_fuse_quantized_means(tv_graph *graph) {
  static const tv_fusion FUSIONS[] = {
      {"Div(x, spread) | Mul(x, spread)", fuse_rounded_variance},
      {"GlobalAveragePool(real=~DequantizeLinear(x)) | ReduceMean(real=~DequantizeLinear(x))", fuse_pool},
      {"QuantizeLinear(pool=QuantizedAveragePool(x))", quantize_pool},
  };
  return tv_fuse(graph, FUSIONS, TV_COUNT_OF(FUSIONS));
}

static bool is_row_vector(const tv_value *parameter, const tv_value *x) {
  const tv_shape row = {1, {tv_shape_dim(tv_value_shape(x), -1)}};
  return parameter == NULL ||
         (tv_value_dtype(parameter) == TV_FLOAT32 && tv_shape_equal(tv_value_shape(parameter), &row));
}

// Drafts the node as a QuantizedNormalization without formulas. Returns its input, or NULL if it is no such
// node.
static tv_value *draft_norm(const tv_node *node, tv_draft *out_draft) {
  *out_draft = (tv_draft){.op = "QuantizedNormalization", .like = node};
  if (tv_node_is(node, "QuantizedNormalization")) {
    for (int input = 0; input < TV_QUANTIZED_NORM_OPERANDS; input++) {
      out_draft->inputs[input] = tv_node_input(node, input);
    }
    const bool is_bare =
        tv_node_ints(node, "terms").count == 0 && tv_node_ints(node, "after_terms").count == 0;
    return is_bare ? tv_node_input(node, TV_QUANTIZED_NORM_OPERANDS) : NULL;
  }
  // `like` would not carry over an epsilon that is the operator's default.
  out_draft->attributes[0] = (tv_attribute)TV_SET_FLOAT("epsilon", tv_node_float(node, "epsilon"));
  if (tv_node_is(node, "Softmax")) {
    out_draft->attributes[1] = (tv_attribute)TV_SET_TEXT("kind", "softmax");
  } else if (tv_node_is(node, "RMSNormalization")) {
    out_draft->attributes[1] = (tv_attribute)TV_SET_TEXT("kind", "rms");
  } else if (!tv_node_is(node, "LayerNormalization")) {
    return NULL;
  }
  tv_value *x = tv_node_input(node, 0);
  out_draft->inputs[TV_QUANTIZED_NORM_SCALE] = tv_node_input(node, 1);
  out_draft->inputs[TV_QUANTIZED_NORM_BIAS] = tv_node_input(node, 2);
  const bool fits = node->device == NULL && node->outputs[0] != NULL && has_short_rows(x) &&
                    has_short_rows(node->outputs[0]) && tv_node_works_on_last_axis(node) &&
                    !tv_value_is_used(tv_node_output(node, 1)) &&
                    !tv_value_is_used(tv_node_output(node, 2)) && is_row_vector(tv_node_input(node, 1), x) &&
                    is_row_vector(tv_node_input(node, 2), x);
  return fits ? x : NULL;
}

// Whether its result has the shape, and each of its operands has all the rows or one.
static bool goes_by_rows(const tv_formula_stage *stage, const tv_shape *shape) {
  bool fits = tv_shape_equal(tv_value_shape(stage->node->outputs[0]), shape);
  for (int operand = 0; operand < stage->formula.input_count; operand++) {
    const tv_shape *own = tv_value_shape(stage->operands[operand]);
    bool has_one = tv_shape_has_rank(own);
    bool has_all = has_one;
    for (int axis = -2; axis >= -shape->rank; axis--) {
      const tv_dim size = axis >= -own->rank ? tv_shape_dim(own, axis) : tv_dim_of(1);
      has_one &= tv_dim_is(size, 1);
      has_all &= tv_dim_equal(size, tv_shape_dim(shape, axis));
    }
    fits &= has_one || has_all;
  }
  return fits;
}

// Writes a formula into a pair of attributes, and adds its operands from `first` on.
static void add_stage(tv_draft *draft, const tv_formula_stage *stage, int first, tv_stored_formula *storage,
                      tv_attribute *pair) {
  tv_formula_store(&stage->formula, storage, &pair[0], &pair[1]);
  int input = TV_QUANTIZED_NORM_OPERANDS;
  while (draft->inputs[input] != NULL) {
    input++;
  }
  for (int operand = first; operand < stage->formula.input_count; operand++) {
    draft->inputs[input++] = stage->operands[operand];
  }
}

static tv_status fuse_stages(tv_node *norm, tv_draft draft, tv_value *x) {
  tv_node *user = tv_value_only_user(norm->outputs[0]);
  tv_formula_stage before;
  tv_formula_stage after;
  // A DequantizeLinear that others need stays for them.
  const bool has_before = (tv_value_only_user(x) != NULL || tv_node_is(x->producer, "DequantizeLinear")) &&
                          tv_formula_stage_read(x->producer, norm, &before) &&
                          tv_formula_stage_has_bytes(&before) && goes_by_rows(&before, tv_value_shape(x));
  const bool has_after = tv_formula_stage_read(user, norm, &after) && tv_formula_stage_has_bytes(&after) &&
                         goes_by_rows(&after, tv_value_shape(x));
  if (!has_before && !has_after) {
    return TV_OK;
  }
  tv_stored_formula stored[2];
  tv_attribute *next = draft.attributes;
  while (next->name != NULL) {
    next++;
  }
  draft.inputs[TV_QUANTIZED_NORM_OPERANDS] = has_before ? NULL : x;
  if (has_before) {
    add_stage(&draft, &before, 0, &stored[0], next);
    next[2] = (tv_attribute)TV_SET_INT("before_count", before.formula.input_count);
    next += 3;
  }
  if (has_after) {
    int place = 0;
    while (after.operands[place] != norm->outputs[0]) {
      place++;
    }
    tv_formula_stage_lead_with(&after, place);
    add_stage(&draft, &after, 1, &stored[1], next);
    next[0].name = "after_terms";
    next[1].name = "after_parameters";
    next[2] = (tv_attribute)TV_SET_INT("to", tv_value_dtype(user->outputs[0]));
  }
  tv_edit edit = tv_edit_begin(has_after ? user : norm);
  tv_edit_replace_root(&edit, tv_edit_add(&edit, &draft));
  return tv_edit_finish(&edit);
}

tv_status tv_fuse_quantized_norms(tv_graph *graph) {
  for (tv_node *node = graph->first; node != NULL; node = tv_node_next(node)) {
    tv_draft draft;
    tv_value *x = draft_norm(node, &draft);
    TV_TRY(x != NULL ? fuse_stages(node, draft, x) : TV_OK);
  }
  return TV_OK;
}
