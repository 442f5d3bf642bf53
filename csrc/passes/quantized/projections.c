// Quantised products of one input become one, in which each range of columns keeps its own roundings.
#include "passes/fuse/projections.h"

#include "passes/quantized/product.h"
#include "passes/quantized/quantized.h"
#include "passes/rewrite/pattern.h"

// The inputs with an entry for each column, or one for all.
static const tv_quantized_role VECTORS[] = {TV_QUANTIZED_W_SCALE, TV_QUANTIZED_W_ZERO_POINT,
                                            TV_QUANTIZED_SHIFT, TV_QUANTIZED_OFFSETS};

static bool has_same(const tv_node *a, const tv_node *b, tv_quantized_role role) {
  return tv_node_input(a, role) == tv_node_input(b, role);
}

static bool has_same_dtype(const tv_node *a, const tv_node *b, tv_quantized_role role) {
  const tv_value *first = tv_node_input(a, role);
  const tv_value *second = tv_node_input(b, role);
  return first == NULL || second == NULL ? first == second : tv_value_dtype(first) == tv_value_dtype(second);
}

static bool rounds(const tv_node *node) {
  return tv_value_dtype(node->outputs[0]) != TV_FLOAT32 || tv_node_input(node, TV_QUANTIZED_OFFSETS) != NULL;
}

static bool is_projection(const tv_node *node) {
  const tv_value *w = tv_node_input(node, TV_QUANTIZED_W);
  tv_product_draft product;
  tv_quantization result;
  if (!tv_node_is(node, "QuantizedMatMul") || !tv_product_copy(node, &product) ||
      tv_value_constant(w) == NULL || tv_value_shape(w)->rank != 2) {
    return false;
  }
  tv_value *const *inputs = product.draft.inputs;
  bool fits = inputs[TV_QUANTIZED_BIAS] == NULL && inputs[TV_QUANTIZED_RESIDUAL] == NULL &&
              inputs[TV_QUANTIZED_TABLE] == NULL && tv_node_int(node, "activation") == 0 &&
              tv_node_floats(node, "parts").count == 0 && product.channels.channels > 0 &&
              (!rounds(node) || product.channels.channels % TV_QUANTIZED_PART_UNIT == 0);
  for (size_t index = 0; index < TV_COUNT_OF(VECTORS); index++) {
    fits &= inputs[VECTORS[index]] == NULL || tv_value_constant(inputs[VECTORS[index]]) != NULL;
  }
  return fits && (tv_value_dtype(node->outputs[0]) == TV_FLOAT32 ||
                  tv_quantization_read(node, TV_QUANTIZED_Y_SCALE, node->outputs[0], &result));
}

static bool can_join(const tv_node *root, const tv_node *node) {
  return is_projection(node) && tv_node_int(root, "transB") == tv_node_int(node, "transB") &&
         has_same(root, node, TV_QUANTIZED_X_SCALE) && has_same(root, node, TV_QUANTIZED_X_ZERO_POINT) &&
         has_same_dtype(root, node, TV_QUANTIZED_W) && has_same_dtype(root, node, TV_QUANTIZED_OFFSETS) &&
         tv_value_dtype(root->outputs[0]) == tv_value_dtype(node->outputs[0]);
}

// NULL if none of them has that input.
static tv_value *join_vectors(tv_edit *edit, const tv_projections *found, tv_quantized_role role) {
  const tv_value *example = NULL;
  for (int index = 0; index < found->count; index++) {
    example = example != NULL ? example : tv_node_input(found->nodes[index], role);
  }
  tv_draft joined = {.op = "Concat", .attributes = {TV_SET_INT("axis", 0)}};
  for (int index = 0; example != NULL && index < found->count; index++) {
    tv_value *own = tv_node_input(found->nodes[index], role);
    own = own != NULL ? own : tv_edit_scalar(edit, tv_value_dtype(example), role == TV_QUANTIZED_W_SCALE);
    joined.inputs[index] = tv_product_vector(edit, found->widths[index], own);
  }
  return example != NULL ? tv_edit_add(edit, &joined) : NULL;
}

static void describe_part(const tv_node *node, int64_t first, float *part) {
  tv_quantization result = {.scale = 1};
  if (tv_value_dtype(node->outputs[0]) != TV_FLOAT32) {
    tv_quantization_read(node, TV_QUANTIZED_Y_SCALE, node->outputs[0], &result);
  }
  const int64_t units = first / TV_QUANTIZED_PART_UNIT;
  part[TV_ROUNDING_FIRST_UNIT] = (float)units;
  part[TV_ROUNDING_PRODUCT_SCALE] = tv_node_float(node, "product_scale");
  part[TV_ROUNDING_PRODUCT_LOW] = tv_node_float(node, "product_low");
  part[TV_ROUNDING_PRODUCT_HIGH] = tv_node_float(node, "product_high");
  part[TV_ROUNDING_Y_SCALE] = result.scale;
  part[TV_ROUNDING_Y_ZERO_POINT] = result.zero_point;
}

static bool merge_projections(const tv_match *match, tv_edit *edit) {
  _Static_assert((int)TV_MAX_PROJECTIONS <= (int)TV_QUANTIZED_MAX_PARTS, "each has a part");
  (void)match;
  const tv_node *root = edit->root;
  const tv_projections found = tv_find_projections(root, can_join);
  tv_product_draft merged;
  if (found.count < 2 || !tv_product_copy(root, &merged)) {
    return false;
  }
  tv_draft weights = {.op = "Concat", .attributes = {TV_SET_INT("axis", tv_node_int(root, "transB") == 0)}};
  float parts[TV_MAX_PROJECTIONS * TV_ROUNDING_NUMBERS];
  for (int64_t index = 0, first = 0; index < found.count; first += found.widths[index++]) {
    weights.inputs[index] = tv_node_input(found.nodes[index], TV_QUANTIZED_W);
    describe_part(found.nodes[index], first, parts + index * TV_ROUNDING_NUMBERS);
  }
  merged.draft.inputs[TV_QUANTIZED_W] = tv_edit_add(edit, &weights);
  for (size_t index = 0; index < TV_COUNT_OF(VECTORS); index++) {
    merged.draft.inputs[VECTORS[index]] = join_vectors(edit, &found, VECTORS[index]);
  }
  if (rounds(root)) {
    const int64_t count = (int64_t)(found.count - 1) * TV_ROUNDING_NUMBERS;
    tv_product_set(
        &merged, (tv_attribute){"parts", TV_ATTRIBUTE_FLOATS, count, .numbers = parts + TV_ROUNDING_NUMBERS});
  }
  tv_split_projections(edit, &found, tv_edit_add(edit, &merged.draft));
  return true;
}

tv_status tv_merge_quantized_projections(tv_graph *graph) {
  return tv_fuse(graph, &(tv_fusion){"QuantizedMatMul", merge_projections}, 1);
}
