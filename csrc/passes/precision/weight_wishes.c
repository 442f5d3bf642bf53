#include "passes/precision/weight_wishes.h"

#include "passes/precision/int8.h"
#include "passes/precision/int8_layers.h"
#include "passes/rewrite/equation.h"
#include "passes/rewrite/query.h"
#include "tensor/encoding.h"

bool tv_wishes_are_equal(tv_wish a, tv_wish b) {
  return a.kind == b.kind && a.dtype == b.dtype && a.block == b.block && a.axes == b.axes;
}

// For uses that must share one constant.
static tv_wish reconcile(tv_wish a, tv_wish b) {
  if (a.kind == TV_INDIFFERENT || b.kind == TV_INDIFFERENT) {
    return a.kind == TV_INDIFFERENT ? b : a;
  }
  if (a.block > 0 && b.block > 0 && a.axes == b.axes) {
    return a.dtype == TV_INT8 ? a : b;
  }
  return tv_wishes_are_equal(a, b) ? a : (tv_wish){.kind = TV_AS_IT_IS};
}

static tv_wish wish_for_floats(tv_encoding asked) {
  if (asked.dtype == TV_UNDEFINED) {
    return (tv_wish){.kind = TV_AS_IT_IS};
  }
  return (tv_wish){.kind = TV_NARROW, .dtype = asked.block > 0 ? TV_FLOAT16 : asked.dtype};
}

static tv_wish wish_for_blocks(tv_encoding asked, uint32_t axes) {
  return (tv_wish){.kind = TV_NARROW, .dtype = asked.dtype, .block = asked.block, .axes = axes};
}

// For weights that bear 4 bits badly, and so get them only by name.
static tv_wish wish_for_fine_blocks(const tv_node *node, tv_encoding asked, uint32_t axes) {
  const tv_encoding fine = {.dtype = TV_INT8, .block = TV_INT8_WEIGHT_BLOCK};
  return wish_for_blocks(asked.dtype == TV_INT4 && !node->weights.named ? fine : asked, axes);
}

static tv_wish wish_for_int8(int64_t depth, uint32_t axes) {
  return wish_for_blocks((tv_encoding){.dtype = TV_INT8, .block = tv_int8_block(depth)}, axes);
}

// A lookup reads a few rows, so bits beyond four cost memory but no time, and an error in an embedding
// reaches every layer.
static tv_wish wish_of_lookup(const tv_node *node, const tv_tensor *table, tv_encoding asked) {
  enum { ALONG_ROWS = 1U << 1 };
  if (asked.block == 0) {
    // In a product's blocks, the table can be the last layer's weights too.
    const bool rounds = tv_node_is_int8(node) && tv_tensor_count(table) >= TV_MIN_NARROWED_COUNT &&
                        tv_int8_depth_obstacle(node, table->dims[1]) == NULL;
    return rounds ? wish_for_int8(table->dims[1], ALONG_ROWS) : wish_for_floats(asked);
  }
  return wish_for_fine_blocks(node, asked, ALONG_ROWS);
}

// Integers are for a single matrix. Where its summed axes lie apart, it is narrowed once folding has joined
// them.
static tv_wish wish_of_product(const tv_node *node, const tv_tensor *weights, tv_operand_axes axes,
                               tv_encoding asked) {
  bool is_stack = false;
  int64_t depth = 1;
  for (int axis = 0; axis < weights->rank; axis++) {
    is_stack |= (axes.batch >> axis & 1) && weights->dims[axis] > 1;
    depth *= axes.summed >> axis & 1 ? weights->dims[axis] : 1;
  }
  if (asked.block == 0 && !is_stack && tv_node_is_int8(node) && tv_int8_depth_obstacle(node, depth) == NULL) {
    asked = (tv_encoding){.dtype = TV_INT8, .block = tv_int8_block(depth)};
  }
  if (asked.block == 0 || is_stack) {
    return wish_for_floats(asked);
  }
  const uint32_t run = axes.summed >> __builtin_ctz(axes.summed);
  return (run & (run + 1)) == 0 ? wish_for_blocks(asked, axes.summed) : (tv_wish){.kind = TV_AS_IT_IS};
}

static tv_wish wish_of_all(const tv_value *value, const tv_tensor *weights, int depth);

static tv_wish wish_of_bodies(const tv_node *node, int capture, const tv_tensor *weights) {
  tv_wish found = {0};
  for (size_t index = 0; index < node->attributes.count; index++) {
    const tv_attribute *body = &node->attributes.items[index];
    if (body->type == TV_ATTRIBUTE_GRAPH) {
      const size_t position = body->graph->inputs.count - (size_t)(node->capture_count - capture);
      found = reconcile(found, wish_of_all(body->graph->inputs.items[position], weights, 0));
    }
  }
  return found;
}

static tv_wish wish_through_transpose(const tv_node *node, tv_wish after, int rank) {
  const tv_ints perm = tv_node_ints(node, "perm");
  if (after.block > 0 && rank != 2) {
    return (tv_wish){.kind = TV_AS_IT_IS};
  }
  const uint32_t both_axes = 3;
  after.axes ^= after.block > 0 && (perm.count == 0 || perm.items[0] % 2 != 0) ? both_axes : 0;
  return after;
}

// In a block of a few input channels, the scale would take more room than the integers save.
static tv_wish wish_of_layer(const tv_node *node, const tv_tensor *weights, tv_encoding asked) {
  enum { LEAST_DEPTH = 16 };
  const uint32_t axes = tv_layer_summed_axes(node, weights);
  const int64_t depth = tv_layer_depth(node, weights);
  const bool is_int8 = tv_node_is_int8(node) && tv_int8_layer_obstacle(node, weights) == NULL;
  const bool takes_blocks = asked.block > 0 && depth >= LEAST_DEPTH;
  if (is_int8 && !(takes_blocks && asked.dtype == TV_INT4 && node->weights.named)) {
    return wish_for_int8(depth, axes);
  }
  return takes_blocks ? wish_for_fine_blocks(node, asked, axes) : wish_for_floats(asked);
}

static tv_wish renewed(const tv_node *node, tv_wish wanted) {
  wanted.coarsens = node->weights.is_new;
  return wanted;
}

// `depth` counts the nodes between the constant and this use.
static tv_wish wish_of_use(const tv_use *use, const tv_tensor *weights, int depth) {
  enum { MAX_DEPTH = 4 };
  const tv_node *node = use->node;
  const int input = (int)(use - node->inputs);
  const tv_encoding asked = tv_tensor_count(weights) >= TV_MIN_NARROWED_COUNT
                                ? (tv_encoding){.dtype = node->weights.dtype, .block = node->weights.block}
                                : (tv_encoding){0};
  if (input >= node->input_count) {
    return wish_of_bodies(node, input - node->input_count, weights);
  }
  if (tv_node_is(node, "Shape") || tv_node_is(node, "Size")) {
    return (tv_wish){.kind = TV_INDIFFERENT};
  }
  if (input == 1 && weights->rank >= 2 && (tv_node_is(node, "MatMul") || tv_node_is(node, "Gemm"))) {
    const uint32_t rows = 1U << (weights->rank - 2);
    const uint32_t summed = tv_node_int(node, "transB") != 0 ? rows << 1 : rows;
    return renewed(
        node, wish_of_product(node, weights, (tv_operand_axes){.batch = rows - 1, .summed = summed}, asked));
  }
  tv_operand_axes axes;
  if (tv_node_is(node, "Einsum") && tv_equation_operand_axes(node, input, weights->rank, &axes)) {
    return renewed(node, wish_of_product(node, weights, axes, asked));
  }
  if (input == 0 && weights->rank == 2 && tv_node_is(node, "Gather") && tv_node_int(node, "axis") % 2 == 0) {
    return renewed(node, wish_of_lookup(node, weights, asked));
  }
  const bool transposes = tv_node_is(node, "Transpose");
  const bool widens = tv_node_is(node, "Cast") && tv_node_int(node, "to") == TV_FLOAT32;
  if ((transposes || widens || tv_node_is(node, "Identity")) && tv_node_output(node, 0) != NULL &&
      depth < MAX_DEPTH) {
    const tv_wish after = wish_of_all(node->outputs[0], weights, depth + 1);
    return transposes ? wish_through_transpose(node, after, weights->rank) : after;
  }
  const bool is_layer_weight = input >= 1 && input <= tv_layer_weight_count(node) && tv_node_is_plain(node);
  return is_layer_weight ? renewed(node, wish_of_layer(node, weights, asked))
                         : (tv_wish){.kind = TV_AS_IT_IS};
}

static tv_wish wish_of_all(const tv_value *value, const tv_tensor *weights, int depth) {
  tv_wish found = {.kind = value->output_count > 0 ? TV_AS_IT_IS : TV_INDIFFERENT};
  for (const tv_use *use = value->uses; use != NULL; use = use->next) {
    found = reconcile(found, wish_of_use(use, weights, depth));
  }
  return found;
}

tv_wish tv_wish_of_use(const tv_use *use, const tv_tensor *weights) {
  return wish_of_use(use, weights, 0);
}

tv_wish tv_wish_of_value(const tv_value *value, const tv_tensor *weights) {
  return wish_of_all(value, weights, 0);
}
