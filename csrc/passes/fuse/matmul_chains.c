// A product in int8 takes over the steps that make its input, the last one first. See ops/matmul_chain.h.
#include "cpu/gemm/strips.h"
#include "graph/precision.h"
#include "ops/matmul_chain.h"
#include "ops/movement.h"
#include "passes/fuse/fuse.h"
#include "passes/fuse/linear.h"
#include "passes/rewrite/pattern.h"

static bool read_product(const tv_node *node, tv_linear *out_product) {
  const bool is_product = tv_node_is(node, "MatMul") || tv_node_is(node, "Gemm") ||
                          tv_node_is(node, "FusedMatMul") || tv_node_is(node, "MatMulChain");
  return is_product && tv_node_is_int8(node) && tv_linear_read(node, out_product) &&
         tv_value_shape(out_product->weights)->rank == 2;
}

// A chain that does what the product or the chain does, but to other data.
static tv_draft draft_chain(const tv_node *product, tv_value *data) {
  tv_draft chain = {.op = "MatMulChain", .inputs = {data}, .like = product};
  for (int input = TV_CHAINED_WEIGHTS; input < TV_CHAINED_INPUT_COUNT; input++) {
    chain.inputs[input] = tv_node_input(product, input);
  }
  return chain;
}

static bool is_one_row(const tv_value *parameter, tv_dim length) {
  return tv_value_dtype(parameter) == TV_FLOAT32 &&
         tv_shape_equal(tv_value_shape(parameter), &(tv_shape){1, {length}});
}

static bool chain_factors(const tv_match *match, tv_edit *edit) {
  tv_value *x = tv_match_value(match, "x");
  tv_value *factors = tv_match_value(match, "factors");
  tv_value *offsets = tv_match_value(match, "offsets");
  const tv_dim length = tv_shape_dim(tv_value_shape(x), -1);
  tv_linear product;
  if (!read_product(edit->root, &product) || tv_value_shape(x)->rank < 1 || !is_one_row(factors, length) ||
      (offsets != NULL && !is_one_row(offsets, length)) || tv_value_only_user(product.data) != edit->root) {
    return false;
  }
  tv_draft chain = draft_chain(edit->root, x);
  chain.inputs[TV_CHAINED_FACTORS] = factors;
  chain.inputs[TV_CHAINED_OFFSETS] = offsets;
  tv_edit_replace_root(edit, tv_edit_add(edit, &chain));
  return true;
}

static bool is_half_of(const tv_value *part, const tv_value *whole, int which) {
  const tv_dim length = tv_shape_dim(tv_value_shape(part), -1);
  return part->output_index == which && tv_value_only_user(part) != NULL && tv_dim_is_known(length) &&
         tv_dim_is(tv_shape_dim(tv_value_shape(whole), -1), 2 * length.value);
}

// The product whose two halves the gate reads, or NULL.
static const tv_node *read_gate(const tv_node *gate, tv_activation *out_activation) {
  const tv_node *split = tv_node_input(gate, 0)->producer;
  if (!tv_node_is(split, "Split") || split->output_count != 2 || tv_node_input(gate, 1)->producer != split) {
    return NULL;
  }
  const tv_value *whole = tv_node_input(split, 0);
  const bool halves =
      is_half_of(tv_node_input(gate, 0), whole, 0) && is_half_of(tv_node_input(gate, 1), whole, 1);
  *out_activation = (tv_activation){TV_ACTIVATION_SWISH, tv_node_float(gate, "alpha"), 0};
  if (tv_node_is(gate, "GeGLU")) {
    const bool approximate = tv_node_text_is(gate, "approximate", "tanh");
    out_activation->kind = approximate ? TV_ACTIVATION_GELU_TANH : TV_ACTIVATION_GELU_ERF;
  }
  return halves && tv_value_only_user(whole) == split && tv_nodes_can_fuse(split, gate) ? whole->producer
                                                                                        : NULL;
}

static bool chain_products(const tv_match *match, tv_edit *edit) {
  const tv_node *gate = tv_match_node(match, "gate");
  tv_activation activation = {0};
  const tv_node *first = gate != NULL ? read_gate(gate, &activation) : tv_match_node(match, "inner");
  tv_linear inner;
  tv_linear outer;
  if (!read_product(first, &inner) || tv_node_input(first, TV_CHAINED_INNER_WEIGHTS) != NULL ||
      !read_product(edit->root, &outer) || !tv_nodes_can_fuse(first, edit->root) ||
      tv_value_only_user(outer.data) != edit->root) {
    return false;
  }
  const bool only_activates =
      inner.residual == NULL && inner.epilogue.scale == 1 && inner.epilogue.shift == 0;
  const bool is_gate_whole = gate == NULL || (tv_epilogue_is_none(&inner.epilogue) &&
                                              inner.channels / 2 % TV_CHAINED_COLUMN_UNIT == 0);
  const int64_t block = tv_strips_layout(outer.weights->constant->encoding).block;
  if (!only_activates || !is_gate_whole || block % TV_CHAINED_COLUMN_UNIT != 0) {
    return false;
  }
  activation = gate != NULL ? activation : inner.epilogue.activation;
  const tv_attribute attributes[] = {
      TV_SET_INT("inner_transB", tv_node_int(first, "transB")),
      TV_SET_INT("inner_activation", activation.kind), TV_SET_FLOAT("inner_alpha", activation.alpha),
      TV_SET_FLOAT("inner_beta", activation.beta), TV_SET_INT("gated", gate != NULL)};
  tv_draft chain = draft_chain(edit->root, inner.data);
  chain.inputs[TV_CHAINED_INNER_WEIGHTS] = inner.weights;
  chain.inputs[TV_CHAINED_INNER_BIAS] = inner.bias;
  chain.inputs[TV_CHAINED_INNER_FACTORS] = tv_node_input(first, TV_CHAINED_FACTORS);
  chain.inputs[TV_CHAINED_INNER_OFFSETS] = tv_node_input(first, TV_CHAINED_OFFSETS);
  memcpy(chain.attributes, attributes, sizeof attributes);
  tv_edit_replace_root(edit, tv_edit_add(edit, &chain));
  return true;
}

static bool is_simple_norm(const tv_node *norm) {
  const tv_value *x = tv_node_input(norm, 0);
  const tv_shape *shape = tv_value_shape(x);
  const tv_dim length = tv_shape_dim(shape, -1);
  return tv_value_dtype(x) == TV_FLOAT32 && shape->rank > 0 &&
         tv_node_axis(norm, shape->rank) == shape->rank - 1 && tv_dim_is_known(length) &&
         length.value <= TV_CHAINED_LONGEST_NORM && is_one_row(tv_node_input(norm, 1), length) &&
         (tv_node_input(norm, 2) == NULL || is_one_row(tv_node_input(norm, 2), length)) &&
         !tv_value_is_used(tv_node_output(norm, 1)) && !tv_value_is_used(tv_node_output(norm, 2));
}

// Whether no node reads the norm's result before the product does, and the product is near.
static bool is_first_reader(const tv_node *norm, const tv_node *product) {
  enum { MAX_DISTANCE = 16 };
  const tv_node *node = norm->next;
  for (int distance = 0; node != product && distance < MAX_DISTANCE; distance++, node = node->next) {
    for (int input = 0; input < node->input_count + node->capture_count; input++) {
      if (node->inputs[input].value == norm->outputs[0]) {
        return false;
      }
    }
  }
  return node == product;
}

static bool chain_norm(const tv_match *match, tv_edit *edit) {
  const tv_node *root = edit->root;
  const tv_node *norm = tv_match_node(match, "norm");
  tv_value *normalized = norm->outputs[0];
  tv_linear product;
  if (!read_product(root, &product) || !is_simple_norm(norm) || !tv_nodes_can_fuse(norm, root) ||
      !is_first_reader(norm, root)) {
    return false;
  }
  const tv_value *residual = tv_node_input(root, TV_CHAINED_RESIDUAL);
  const bool adds = residual != NULL && residual == normalized;
  const bool has_other_readers = normalized->use_count > 1 + adds || normalized->output_count > 0;
  const tv_attribute attributes[] = {TV_SET_INT("centered", tv_node_is(norm, "LayerNormalization")),
                                     TV_SET_FLOAT("epsilon", tv_node_float(norm, "epsilon")),
                                     TV_SET_INT("adds_normalized", adds)};
  tv_draft chain = draft_chain(root, tv_node_input(norm, 0));
  for (int input = TV_CHAINED_WEIGHTS; input < TV_CHAINED_INPUT_COUNT; input++) {
    if (chain.inputs[input] == normalized && input != TV_CHAINED_RESIDUAL) {
      return false;
    }
  }
  memcpy(chain.attributes, attributes, sizeof attributes);
  chain.output_count = 1 + has_other_readers;
  chain.inputs[TV_CHAINED_RESIDUAL] = adds ? NULL : chain.inputs[TV_CHAINED_RESIDUAL];
  chain.inputs[TV_CHAINED_SCALE] = tv_node_input(norm, 1);
  chain.inputs[TV_CHAINED_SHIFT] = tv_node_input(norm, 2);
  tv_value *result = tv_edit_add(edit, &chain);
  if (result != NULL && has_other_readers) {
    tv_edit_replace(edit, normalized, result->producer->outputs[TV_CHAINED_NORMALIZED]);
  }
  tv_edit_replace_root(edit, result);
  return true;
}

#define AFTER(input) "MatMul(" input ") | Gemm(" input ") | FusedMatMul(" input ") | MatMulChain(" input ")"

tv_status tv_fuse_matmul_chains(tv_graph *graph) {
  static const tv_fusion STAGES[] = {
      {AFTER("Add?(Mul(x, #factors), #offsets)"), chain_factors},
      {AFTER("gate=(SwiGLU | GeGLU) | inner=(MatMul | Gemm | FusedMatMul | MatMulChain)"), chain_products},
      {AFTER("norm=(~LayerNormalization | ~RMSNormalization)"), chain_norm},
  };
  for (size_t index = 0; index < TV_COUNT_OF(STAGES); index++) {
    TV_TRY(tv_fuse(graph, &STAGES[index], 1));
  }
  return TV_OK;
}
