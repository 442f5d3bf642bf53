// Finds attention whose two products are quantised. By now the elementwise nodes have become formulas and
// tables, so all its spellings read the same:
//
//   product -> [table] -> [formula] -> Softmax -> QuantizeLinear -> [table] -> product
//
// Around the tables there may be reshapes that only regroup the leading axes. One may also cut the formula in
// two, as in Swin, whose second mask goes by windows.
#include "ops/quantized_product.h"
#include "ops/quantized_rows.h"
#include "passes/fuse/fuse.h"
#include "passes/quantized/quantized.h"
#include "passes/quantized/stage.h"
#include "passes/rewrite/pattern.h"

enum { MAX_LINKS = 6 };

typedef struct attention {
  const tv_node *root;
  const tv_node *scoring;
  const tv_shape *shape;  // of the softmax
  tv_value *score_table;
  tv_value *weight_table;
  tv_formula_stage stage;
  tv_quantization parts[TV_ATTENTION_PARTS];
} attention;

// The producer, if a fusion at `root` may swallow it.
static const tv_node *inner_node(const tv_node *root, const tv_value *value) {
  const tv_node *node = value->producer;
  return node != NULL && tv_value_only_user(value) != NULL && tv_nodes_can_fuse(node, root) ? node : NULL;
}

static bool has_same_matrices(const tv_shape *a, const tv_shape *b) {
  return a->rank >= 2 && b->rank >= 2 && tv_dim_equal(tv_shape_dim(a, -1), tv_shape_dim(b, -1)) &&
         tv_dim_equal(tv_shape_dim(a, -2), tv_shape_dim(b, -2));
}

const tv_node *tv_bytes_origin(const tv_node *root, const tv_value *value, tv_value **out_table) {
  const tv_node *node = inner_node(root, value);
  *out_table = NULL;
  for (int link = 0; link < MAX_LINKS; link++) {
    if (tv_node_is(node, "ByteLookup") && *out_table == NULL &&
        tv_value_dtype(node->outputs[0]) == TV_UINT8 && tv_value_dtype(tv_node_input(node, 0)) == TV_UINT8) {
      *out_table = tv_node_input(node, 1);
    } else if (!tv_node_is(node, "Reshape")) {
      return node != NULL && has_same_matrices(tv_value_shape(node->outputs[0]), tv_value_shape(value))
                 ? node
                 : NULL;
    }
    node = inner_node(root, tv_node_input(node, 0));
  }
  return NULL;
}

// For a product with nothing but its scales and zero points. A float result is given a scale of 0.
static bool read_product(const tv_node *node, tv_quantization *out_a, tv_quantization *out_b,
                         tv_quantization *out_c) {
  if (!tv_node_is(node, "QuantizedMatMul") || tv_node_int(node, "transB") != 0 ||
      tv_node_int(node, "activation") != 0 || node->input_count > TV_QUANTIZED_BIAS) {
    return false;
  }
  const tv_value *a = tv_node_input(node, TV_QUANTIZED_X);
  const tv_value *b = tv_node_input(node, TV_QUANTIZED_W);
  *out_c = (tv_quantization){.dtype = TV_FLOAT32};
  return tv_value_shape(a)->rank >= 2 && tv_value_constant(b) == NULL &&
         tv_quantization_read(node, TV_QUANTIZED_X_SCALE, a, out_a) &&
         tv_quantization_read(node, TV_QUANTIZED_W_SCALE, b, out_b) &&
         (tv_value_dtype(node->outputs[0]) == TV_FLOAT32 ||
          tv_quantization_read(node, TV_QUANTIZED_Y_SCALE, node->outputs[0], out_c));
}

// Finds the first product behind one of the stage's operands, which must have this shape, and then leads.
static bool find_scoring(attention *found, tv_formula_stage *stage, const tv_shape *shape) {
  for (int operand = 0; operand < stage->formula.input_count; operand++) {
    const tv_value *scores = stage->operands[operand];
    found->scoring = tv_bytes_origin(found->root, scores, &found->score_table);
    if (read_product(found->scoring, &found->parts[TV_PART_QUERY], &found->parts[TV_PART_KEY],
                     &found->parts[TV_PART_SCORES]) &&
        found->parts[TV_PART_SCORES].dtype != TV_INT8 &&
        tv_shape_assume_equal(found->root->graph->dims, tv_value_shape(scores), shape)) {
      tv_formula_stage_lead_with(stage, operand);
      return true;
    }
  }
  return false;
}

// Whether each mask meets the same scores once those have the shape of the softmax.
static bool masks_survive_regrouping(const attention *found, const tv_formula_stage *stage) {
  bool fits = true;
  for (int operand = 1; operand < stage->formula.input_count; operand++) {
    const tv_shape *mask = tv_value_shape(stage->operands[operand]);
    fits &= tv_shape_has_rank(mask) && mask->rank <= found->shape->rank &&
            tv_mask_survives_regrouping(mask, tv_value_shape(stage->node->outputs[0]), found->shape);
  }
  return fits;
}

static bool find_earlier_stage(attention *found, int operand) {
  const tv_value *scores = found->stage.operands[operand];
  tv_value *table = NULL;
  tv_formula_stage earlier;
  tv_formula_stage both = found->stage;
  tv_formula_stage_lead_with(&both, operand);
  if (!tv_shape_equal(tv_value_shape(scores), found->shape) ||
      !tv_formula_stage_read(tv_bytes_origin(found->root, scores, &table), found->root, &earlier) ||
      table != NULL || !find_scoring(found, &earlier, tv_value_shape(earlier.node->outputs[0])) ||
      !masks_survive_regrouping(found, &earlier) || !tv_formula_stage_prepend(&both, &earlier)) {
    return false;
  }
  found->stage = both;
  return true;
}

static bool find_scores(attention *found, tv_value *scores) {
  if (!tv_formula_stage_read(inner_node(found->root, scores), found->root, &found->stage)) {
    found->stage =
        (tv_formula_stage){.formula = {1, 1, {{.function = TV_FUNCTION_COPY}}}, .operands = {scores}};
  }
  bool is_found = find_scoring(found, &found->stage, found->shape);
  for (int operand = 0; !is_found && operand < found->stage.formula.input_count; operand++) {
    is_found = find_earlier_stage(found, operand);
  }
  return is_found;
}

static bool find_attention(attention *found) {
  tv_quantization *parts = found->parts;
  const tv_node *quantize = tv_bytes_origin(found->root, tv_node_input(found->root, 0), &found->weight_table);
  if (!read_product(found->root, &parts[TV_PART_WEIGHTS], &parts[TV_PART_VALUE], &parts[TV_PART_RESULT]) ||
      !tv_node_is(quantize, "QuantizeLinear") || !tv_quantization_of(quantize, &parts[TV_PART_SOFTMAX]) ||
      parts[TV_PART_SOFTMAX].dtype != TV_UINT8) {
    return false;
  }
  const tv_node *softmax = inner_node(found->root, tv_node_input(quantize, 0));
  found->shape = tv_value_shape(quantize->outputs[0]);
  return tv_node_is(softmax, "Softmax") && tv_node_works_on_last_axis(softmax) &&
         find_scores(found, tv_node_input(softmax, 0));
}

// The leading axes of one shape, with the last two of the value.
static tv_shape regrouped(const tv_shape *leading, const tv_value *value) {
  tv_shape shape = *leading;
  shape.dims[shape.rank - 2] = tv_shape_dim(tv_value_shape(value), -2);
  shape.dims[shape.rank - 1] = tv_shape_dim(tv_value_shape(value), -1);
  return shape;
}

// Whether an operand that meets matrices in the shape `met` can meet them in that of the softmax.
static bool can_regroup(const attention *found, const tv_value *operand, const tv_shape *met) {
  const tv_shape whole = regrouped(met, operand);
  return tv_shape_equal(met, found->shape) ||
         (tv_shape_is_determined(found->shape) && tv_shape_is_determined(&whole) &&
          tv_shape_equal(&whole, tv_value_shape(operand)));
}

static tv_value *regroup(tv_edit *edit, const attention *found, tv_value *operand, const tv_shape *met) {
  const tv_shape shape = regrouped(found->shape, operand);
  return tv_shape_equal(met, found->shape) ? operand : tv_edit_reshape(edit, operand, &shape);
}

static bool fuse_attention(const tv_match *match, tv_edit *edit) {
  attention found = {.root = edit->root};
  if (!find_attention(&found)) {
    return false;
  }
  const tv_shape *scores = tv_value_shape(found.scoring->outputs[0]);
  const tv_shape *weights = tv_value_shape(tv_match_value(match, "weights"));
  tv_value *query = tv_node_input(found.scoring, TV_QUANTIZED_X);
  tv_value *key = tv_node_input(found.scoring, TV_QUANTIZED_W);
  tv_value *value = tv_node_input(edit->root, TV_QUANTIZED_W);
  if (!can_regroup(&found, query, scores) || !can_regroup(&found, key, scores) ||
      !can_regroup(&found, value, weights)) {
    return false;
  }
  float scales[TV_ATTENTION_PARTS];
  int64_t zero_points[TV_ATTENTION_PARTS];
  for (int part = 0; part < TV_ATTENTION_PARTS; part++) {
    scales[part] = found.parts[part].scale;
    zero_points[part] = (int64_t)found.parts[part].zero_point;
  }
  tv_draft draft = {.op = "QuantizedAttention",
                    .attributes = {[2] = TV_SET_INT("to", found.parts[TV_PART_RESULT].dtype),
                                   TV_SET_INTS("zero_points", zero_points, TV_ATTENTION_PARTS),
                                   {"scales", TV_ATTRIBUTE_FLOATS, TV_ATTENTION_PARTS, .numbers = scales}},
                    .like = edit->root};
  tv_stored_formula stored;
  tv_formula_store(&found.stage.formula, &stored, &draft.attributes[0], &draft.attributes[1]);
  draft.inputs[TV_QUANTIZED_ATTENTION_QUERY] = regroup(edit, &found, query, scores);
  draft.inputs[TV_QUANTIZED_ATTENTION_KEY] = regroup(edit, &found, key, scores);
  draft.inputs[TV_QUANTIZED_ATTENTION_VALUE] = regroup(edit, &found, value, weights);
  draft.inputs[TV_QUANTIZED_ATTENTION_SCORE_TABLE] = found.score_table;
  draft.inputs[TV_QUANTIZED_ATTENTION_WEIGHT_TABLE] = found.weight_table;
  for (int mask = 1; mask < found.stage.formula.input_count; mask++) {
    draft.inputs[TV_QUANTIZED_ATTENTION_MASKS + mask - 1] = found.stage.operands[mask];
  }
  tv_value *result = tv_edit_add(edit, &draft);
  const tv_shape *shape = tv_value_shape(edit->root->outputs[0]);
  tv_edit_replace_root(edit,
                       tv_shape_equal(weights, found.shape) ? result : tv_edit_reshape(edit, result, shape));
  return true;
}

tv_status tv_fuse_quantized_attention(tv_graph *graph) {
  return tv_fuse(graph, &(tv_fusion){"QuantizedMatMul(weights)", fuse_attention}, 1);
}
