// What surrounds attention in a transformer: rotary embeddings, gated activations, and the projections of one
// input that become a single product.
#include "passes/fuse/projections.h"

#include "passes/fuse/fuse.h"
#include "passes/fuse/linear.h"
#include "passes/precision/nbits.h"
#include "passes/rewrite/fold_encoded.h"
#include "passes/rewrite/pattern.h"

static bool is_last_axis(int64_t axis, const tv_value *value) {
  return axis == -1 || axis == tv_value_shape(value)->rank - 1;
}

// Whether `part` is the first or the second half of the last axis of `whole`.
static bool is_half(const tv_value *part, const tv_value *whole, int which) {
  enum { STARTS = 1, AXES = 3, STEPS };
  const tv_node *node = part->producer;
  const tv_dim size = tv_shape_dim(tv_value_shape(part), -1);
  if (node == NULL || tv_node_input(node, 0) != whole || !tv_dim_is_known(size) ||
      !tv_dim_is(tv_shape_dim(tv_value_shape(whole), -1), 2 * size.value)) {
    return false;
  }
  if (tv_node_is(node, "Split")) {
    return node->output_count == 2 && part->output_index == which &&
           is_last_axis(tv_node_int(node, "axis"), whole);
  }
  tv_known_ints starts;
  tv_known_ints axes;
  tv_known_ints steps;
  return tv_node_is(node, "Slice") && tv_node_known_ints(node, STARTS, "starts", &starts) &&
         tv_node_known_ints(node, AXES, "axes", &axes) && tv_node_known_ints(node, STEPS, NULL, &steps) &&
         axes.count == 1 && is_last_axis(axes.items[0], whole) && starts.items[0] == which * size.value &&
         (steps.count == 0 || steps.items[0] == 1);
}

static bool fuse_rotary(const tv_match *match, tv_edit *edit) {
  tv_value *x = tv_match_value(match, "x");
  tv_value *cos = tv_match_value(match, "cos");
  tv_value *sin = tv_match_value(match, "sin");
  const tv_dim depth = tv_shape_dim(tv_value_shape(x), -1);
  if (!tv_dtypes_have(TV_FLOATS_TO_32, tv_value_dtype(x)) || !is_half(tv_match_value(match, "low"), x, 0) ||
      !is_half(tv_match_value(match, "high"), x, 1) ||
      !is_last_axis(tv_node_int(tv_match_node(match, "turned"), "axis"), x) ||
      !tv_dim_equal(tv_shape_dim(tv_value_shape(cos), -1), depth) ||
      !tv_dim_equal(tv_shape_dim(tv_value_shape(sin), -1), depth)) {
    return false;
  }
  tv_edit_replace_root(edit, TV_ADD(edit, "FusedRotary", {x, cos, sin}));
  return true;
}

// What the value is a projection of: the input of its product, bias or not, or of its Split.
static const tv_value *projected(const tv_value *value) {
  const tv_node *node = value->producer;
  if (tv_node_is(node, "Add")) {
    node = tv_node_input(node, tv_value_constant(tv_node_input(node, 0)) != NULL ? 1 : 0)->producer;
  }
  const bool projects = tv_node_is(node, "MatMul") || tv_node_is(node, "Gemm") ||
                        tv_node_is(node, "FusedMatMul") || tv_node_is(node, "Split") ||
                        (node != NULL && tv_node_is_nbits(node));
  return projects ? tv_node_input(node, 0) : NULL;
}

// Kept from the gate's product, the activation lets the two products merge.
static bool fuse_gate(const tv_match *match, tv_edit *edit) {
  const tv_node *activated = tv_match_node(match, "activated");
  tv_value *gate = tv_node_input(activated, 0);
  tv_value *linear = tv_match_value(match, "linear");
  if (projected(gate) == NULL || projected(gate) != projected(linear) ||
      !tv_shape_equal(tv_value_shape(gate), tv_value_shape(linear))) {
    return false;
  }
  const char *op = tv_node_is(activated, "Swish") ? "SwiGLU" : "GeGLU";
  tv_edit_replace_root(edit, TV_ADD(edit, op, {gate, linear}, .like = activated));
  return true;
}

static const tv_fusion ROW_FUSIONS[] = {
    {"Add(Mul(x, cos), Mul(turned=Concat(Neg(high), low), sin))", fuse_rotary},
    {"Mul(activated=(Swish | Gelu), linear)", fuse_gate},
};

tv_status tv_fuse_rotary_and_gates(tv_graph *graph) {
  return tv_fuse(graph, ROW_FUSIONS, TV_COUNT_OF(ROW_FUSIONS));
}

// A merged product's parts have gaps between their rows, which these read without a copy.
static bool is_read_in_place(const tv_value *value) {
  static const char *const READERS[] = {"Reshape",   "SwiGLU",         "GeGLU",
                                        "Attention", "FusedAttention", "RotaryEmbedding"};
  const tv_node *user = tv_value_only_user(value);
  for (size_t index = 0; index < TV_COUNT_OF(READERS); index++) {
    if (tv_node_is(user, READERS[index])) {
      return true;
    }
  }
  return user != NULL && tv_op_is(user->op, "com.microsoft", "GroupQueryAttention");
}

// They usually follow within a few nodes.
tv_projections tv_find_projections(const tv_node *root,
                                   bool (*can_join)(const tv_node *root, const tv_node *node)) {
  enum { MAX_DISTANCE = 64 };
  tv_projections found = {0};
  const tv_node *node = root;
  for (int distance = 0; found.count < TV_MAX_PROJECTIONS && node != NULL && distance <= MAX_DISTANCE;
       distance++, node = node->next) {
    if (tv_node_input(node, 0) == tv_node_input(root, 0) && tv_products_can_merge(node, root) &&
        can_join(root, node) && is_read_in_place(node->outputs[0])) {
      found.widths[found.count] = tv_shape_dim(tv_value_shape(node->outputs[0]), -1).value;
      found.nodes[found.count++] = node;
    } else if (node == root) {
      break;
    }
  }
  return found;
}

void tv_split_projections(tv_edit *edit, const tv_projections *projections, tv_value *whole) {
  const tv_value *first =
      TV_ADD(edit, "Split", {whole, tv_edit_ints(edit, projections->widths, projections->count)},
             {TV_SET_INT("axis", -1)}, .output_count = projections->count);
  for (int index = 0; first != NULL && index < projections->count; index++) {
    tv_edit_replace(edit, projections->nodes[index]->outputs[0], first->producer->outputs[index]);
  }
}

static bool read_projection(const tv_node *node, tv_linear *out_product) {
  return (tv_node_is(node, "MatMul") || tv_node_is(node, "FusedMatMul") || tv_node_is(node, "Gemm")) &&
         tv_linear_read(node, out_product) && tv_value_constant(out_product->weights) != NULL &&
         tv_value_shape(out_product->weights)->rank == 2 && out_product->residual == NULL &&
         (out_product->bias == NULL || tv_value_constant(out_product->bias) != NULL) &&
         tv_epilogue_is_none(&out_product->epilogue);
}

static bool can_join_floats(const tv_node *root, const tv_node *node) {
  tv_linear first;
  tv_linear other;
  return read_projection(root, &first) && read_projection(node, &other) &&
         other.weight_axis == first.weight_axis &&
         tv_value_dtype(other.weights) == tv_value_dtype(first.weights) &&
         tv_constants_are_encoded_alike(other.weights->constant, first.weights->constant);
}

static tv_value *bias_or_zeros(tv_edit *edit, const tv_linear *product) {
  if (product->bias != NULL) {
    return product->bias;
  }
  tv_value *zero = tv_edit_scalar(edit, tv_value_dtype(product->weights), 0);
  return TV_ADD(edit, "Expand", {zero, tv_edit_ints(edit, &product->channels, 1)});
}

static bool merge_projections(const tv_match *match, tv_edit *edit) {
  (void)match;
  const tv_projections found = tv_find_projections(edit->root, can_join_floats);
  const int count = found.count;
  if (count < 2) {
    return false;
  }
  tv_linear siblings[TV_MAX_PROJECTIONS];
  for (int index = 0; index < count; index++) {
    read_projection(found.nodes[index], &siblings[index]);
  }
  tv_draft weights = {.op = "Concat", .attributes = {TV_SET_INT("axis", siblings[0].weight_axis)}};
  tv_draft biases = {.op = "Concat", .attributes = {TV_SET_INT("axis", 0)}};
  bool has_bias = false;
  for (int index = 0; index < count; index++) {
    weights.inputs[index] = siblings[index].weights;
    has_bias |= siblings[index].bias != NULL;
  }
  for (int index = 0; has_bias && index < count; index++) {
    biases.inputs[index] = bias_or_zeros(edit, &siblings[index]);
  }
  tv_linear merged = siblings[0];
  merged.weights = tv_edit_add(edit, &weights);
  merged.bias = has_bias ? tv_edit_add(edit, &biases) : NULL;
  tv_split_projections(edit, &found, tv_linear_add(edit, &merged));
  return true;
}

tv_status tv_merge_projections(tv_graph *graph) {
  return tv_fuse(graph, &(tv_fusion){"MatMul | FusedMatMul | Gemm", merge_projections}, 1);
}
