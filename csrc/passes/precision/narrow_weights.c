// Each use of a constant wants an encoding of its own. So a table of embeddings that is also the last layer's
// weights may become two constants, as it becomes two packed forms anyway.
#include "passes/precision/narrow_weights.h"

#include "cpu/common/convert.h"
#include "passes/precision/int8.h"
#include "passes/precision/int8_layers.h"
#include "passes/rewrite/equation.h"
#include "passes/rewrite/query.h"
#include "tensor/encoded_constant.h"

// How some uses want a constant stored.
typedef struct wish {
  enum { INDIFFERENT, AS_IT_IS, NARROW } kind;
  tv_dtype dtype;
  int64_t block;
  uint32_t axes;  // A bit for each of the neighbouring axes along which blocks run.
  // Which weights it takes that have been rounded before.
  enum { UNROUNDED, ALSO_FLOATS, ALSO_INTEGERS } takes;
} wish;

static bool are_equal(wish a, wish b) {
  return a.kind == b.kind && a.dtype == b.dtype && a.block == b.block && a.axes == b.axes;
}

// For uses that must share one constant.
static wish reconcile(wish a, wish b) {
  if (a.kind == INDIFFERENT || b.kind == INDIFFERENT) {
    return a.kind == INDIFFERENT ? b : a;
  }
  if (a.block > 0 && b.block > 0 && a.axes == b.axes) {
    return a.dtype == TV_INT8 ? a : b;
  }
  return are_equal(a, b) ? a : (wish){.kind = AS_IT_IS};
}

static wish wish_for_floats(tv_encoding asked) {
  if (asked.dtype == TV_UNDEFINED) {
    return (wish){.kind = AS_IT_IS};
  }
  return (wish){.kind = NARROW, .dtype = asked.block > 0 ? TV_FLOAT16 : asked.dtype};
}

static wish wish_for_blocks(tv_encoding asked, uint32_t axes) {
  return (wish){NARROW, asked.dtype, asked.block, axes, ALSO_FLOATS};
}

// For weights that bear 4 bits badly, and so get them only by name.
static wish wish_for_fine_blocks(const tv_node *node, tv_encoding asked, uint32_t axes) {
  const tv_encoding fine = {.dtype = TV_INT8, .block = TV_INT8_WEIGHT_BLOCK};
  return wish_for_blocks(asked.dtype == TV_INT4 && !node->weights.named ? fine : asked, axes);
}

static wish wish_for_int8(int64_t depth, uint32_t axes) {
  return wish_for_blocks((tv_encoding){.dtype = TV_INT8, .block = tv_int8_block(depth)}, axes);
}

// A lookup reads a few rows, so bits beyond four cost memory but no time, and an error in an embedding
// reaches every layer.
static wish wish_of_lookup(const tv_node *node, const tv_tensor *table, tv_encoding asked) {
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
static wish wish_of_product(const tv_node *node, const tv_tensor *weights, tv_operand_axes axes,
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
  return (run & (run + 1)) == 0 ? wish_for_blocks(asked, axes.summed) : (wish){.kind = AS_IT_IS};
}

static wish wish_of_all(const tv_value *value, const tv_tensor *weights, int depth);

static wish wish_of_bodies(const tv_node *node, int capture, const tv_tensor *weights) {
  wish found = {0};
  for (size_t index = 0; index < node->attributes.count; index++) {
    const tv_attribute *body = &node->attributes.items[index];
    if (body->type == TV_ATTRIBUTE_GRAPH) {
      const size_t position = body->graph->inputs.count - (size_t)(node->capture_count - capture);
      found = reconcile(found, wish_of_all(body->graph->inputs.items[position], weights, 0));
    }
  }
  return found;
}

static wish wish_through_transpose(const tv_node *node, wish after, int rank) {
  const tv_ints perm = tv_node_ints(node, "perm");
  if (after.block > 0 && rank != 2) {
    return (wish){.kind = AS_IT_IS};
  }
  const uint32_t both_axes = 3;
  after.axes ^= after.block > 0 && (perm.count == 0 || perm.items[0] % 2 != 0) ? both_axes : 0;
  return after;
}

// In a block of a few input channels, the scale would take more room than the integers save. A filter that
// a file has in 16 bits stays so under the file's own rule.
static wish wish_of_layer(const tv_node *node, const tv_tensor *weights, tv_encoding asked) {
  enum { LEAST_DEPTH = 16 };
  const uint32_t axes = tv_layer_summed_axes(node, weights);
  const int64_t depth = tv_layer_depth(node, weights);
  const bool is_int8 = tv_node_is_int8(node) && tv_int8_layer_obstacle(node, weights) == NULL;
  const bool takes_blocks = asked.block > 0 && depth >= LEAST_DEPTH;
  if (is_int8 && !(takes_blocks && asked.dtype == TV_INT4 && node->weights.named)) {
    return wish_for_int8(depth, axes);
  }
  if (!takes_blocks) {
    return wish_for_floats(asked);
  }
  wish wanted = wish_for_fine_blocks(node, asked, axes);
  wanted.takes = is_int8 ? ALSO_FLOATS : UNROUNDED;
  return wanted;
}

static wish renewed(const tv_node *node, wish wanted) {
  wanted.takes = node->weights.is_new ? ALSO_INTEGERS : wanted.takes;
  return wanted;
}

// `depth` counts the nodes between the constant and this use.
static wish wish_of_use(const tv_use *use, const tv_tensor *weights, int depth) {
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
    return (wish){.kind = INDIFFERENT};
  }
  if (input == 1 && (tv_node_is(node, "MatMul") || tv_node_is(node, "Gemm"))) {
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
  if ((transposes || tv_node_is(node, "Identity")) && tv_node_output(node, 0) != NULL && depth < MAX_DEPTH) {
    const wish after = wish_of_all(node->outputs[0], weights, depth + 1);
    return transposes ? wish_through_transpose(node, after, weights->rank) : after;
  }
  const bool is_layer_weight = input >= 1 && input <= tv_layer_weight_count(node) && tv_node_is_plain(node);
  return is_layer_weight ? renewed(node, wish_of_layer(node, weights, asked)) : (wish){.kind = AS_IT_IS};
}

static wish wish_of_all(const tv_value *value, const tv_tensor *weights, int depth) {
  wish found = {.kind = value->output_count > 0 ? AS_IT_IS : INDIFFERENT};
  for (const tv_use *use = value->uses; use != NULL; use = use->next) {
    found = reconcile(found, wish_of_use(use, weights, depth));
  }
  return found;
}

// Gives NULL if the constant is to stay as it is.
static tv_status grant(tv_team *team, const tv_constant *constant, wish wanted, tv_constant **out_constant) {
  const tv_tensor *weights = &constant->tensor;
  const tv_dtype held = constant->stored != NULL ? constant->encoding.dtype : weights->dtype;
  *out_constant = NULL;
  const bool is_taken = constant->stored == NULL ||
                        wanted.takes >= (constant->encoding.block > 0 ? ALSO_INTEGERS : ALSO_FLOATS);
  if (wanted.kind != NARROW || tv_dtype_bits(wanted.dtype) >= tv_dtype_bits(held) || !is_taken) {
    return TV_OK;
  }
  tv_encoding encoding = {.dtype = wanted.dtype, .block = wanted.block};
  if (wanted.block > 0) {
    const int first = __builtin_ctz(wanted.axes);
    const int end = first + __builtin_popcount(wanted.axes);
    encoding.length = tv_dims_product(weights->dims, first, end);
    encoding.inner = tv_dims_product(weights->dims, end, weights->rank);
  }
  return tv_constant_encode(constant, encoding, (tv_rounder){tv_cpu_copy, team}, out_constant);
}

static tv_status set_constant(tv_graph *graph, tv_value *value, tv_constant *constant) {
  if (value->producer == NULL) {
    return tv_graph_set_constant(graph, value, constant);
  }
  return tv_node_set_attribute(
      value->producer, &(tv_attribute){.name = "value", .type = TV_ATTRIBUTE_TENSOR, .tensor = constant});
}

// Moves the uses that have this wish to a constant of their own.
static tv_status split_off(tv_team *team, tv_graph *graph, tv_value *value, tv_constant *constant,
                           wish wanted) {
  tv_constant *narrow = NULL;
  TV_TRY(grant(team, constant, wanted, &narrow));
  if (narrow == NULL) {
    return TV_OK;
  }
  const char *name = tv_region_format(&graph->region, "%s/%s", value->name, tv_dtype_name(wanted.dtype));
  tv_value *copy = NULL;
  tv_status status = name != NULL ? tv_graph_add_value(graph, name, &copy) : tv_out_of_memory();
  status = status ? status : tv_graph_set_constant(graph, copy, narrow);
  tv_constant_release(narrow);
  TV_TRY(status);
  for (tv_use *use = value->uses, *next = NULL; use != NULL; use = next) {
    next = use->next;
    if (are_equal(wish_of_use(use, &constant->tensor, 0), wanted)) {
      tv_node_set_input(use->node, (int)(use - use->node->inputs), copy);
    }
  }
  return TV_OK;
}

// Leaves the value with the uses that have the wish `kept`, and those whose wish cannot be granted. It never
// loses its last uses, or its name would go with them.
static tv_status split_uses(tv_team *team, tv_graph *graph, tv_value *value, tv_constant *constant,
                            wish kept) {
  enum { MAX_WISHES = 8 };  // The uses that have yet other wishes share what is left.
  wish others[MAX_WISHES];
  int count = 0;
  for (const tv_use *use = value->uses; use != NULL && count < MAX_WISHES; use = use->next) {
    others[count] = wish_of_use(use, &constant->tensor, 0);
    bool is_new = others[count].kind == NARROW && !are_equal(others[count], kept);
    for (int earlier = 0; earlier < count; earlier++) {
      is_new &= !are_equal(others[earlier], others[count]);
    }
    count += is_new;
  }
  for (int index = 0; index < count; index++) {
    if (!are_equal(wish_of_all(value, &constant->tensor, 0), others[index])) {
      TV_TRY(split_off(team, graph, value, constant, others[index]));
    }
  }
  return TV_OK;
}

static tv_status narrow_value(tv_team *team, tv_graph *graph, tv_value *value, tv_constant *constant) {
  const tv_tensor *weights = &constant->tensor;
  if (!tv_dtypes_have(TV_FLOATS_TO_32, weights->dtype) || weights->rank < 2 ||
      tv_tensor_count(weights) == 0) {
    return TV_OK;
  }
  // All uses of an input's default must see what is fed in its place.
  if (!value->is_input) {
    TV_TRY(split_uses(team, graph, value, constant, wish_of_all(value, weights, 0)));
  }
  tv_constant *narrow = NULL;
  TV_TRY(grant(team, constant, wish_of_all(value, weights, 0), &narrow));
  tv_status status = narrow != NULL ? set_constant(graph, value, narrow) : TV_OK;
  tv_constant_release(narrow);
  return status;
}

static tv_status narrow_graph(tv_team *team, tv_graph *graph) {
  for (size_t index = 0, count = graph->initializers.count; index < count; index++) {
    tv_value *value = graph->initializers.items[index];
    TV_TRY(value->constant != NULL ? narrow_value(team, graph, value, value->constant) : TV_OK);
  }
  TV_FOR_EACH_NODE (node, graph) {
    for (size_t index = 0; index < node->attributes.count; index++) {
      const tv_attribute *attribute = &node->attributes.items[index];
      if (attribute->type == TV_ATTRIBUTE_GRAPH) {
        TV_TRY(narrow_graph(team, attribute->graph));
      } else if (attribute->type == TV_ATTRIBUTE_TENSOR && strcmp(attribute->name, "value") == 0 &&
                 tv_node_is(node, "Constant") && tv_node_output(node, 0) != NULL) {
        TV_TRY(narrow_value(team, graph, node->outputs[0], attribute->tensor));
      }
    }
  }
  return TV_OK;
}

// In bodies too.
static bool has_node(const tv_graph *graph, bool (*is_wanted)(const tv_node *node)) {
  TV_FOR_EACH_NODE (node, graph) {
    bool found = is_wanted(node);
    for (size_t index = 0; !found && index < node->attributes.count; index++) {
      const tv_attribute *attribute = &node->attributes.items[index];
      found = attribute->type == TV_ATTRIBUTE_GRAPH && has_node(attribute->graph, is_wanted);
    }
    if (found) {
      return true;
    }
  }
  return false;
}

static bool asks_anew(const tv_node *node) {
  return node->weights.is_new || tv_node_is_int8(node);
}

static bool asks_at_all(const tv_node *node) {
  return node->weights.dtype != TV_UNDEFINED || tv_node_is_int8(node);
}

bool tv_graph_awaits_narrowing(const tv_graph *source) {
  return has_node(source, asks_anew);
}

tv_status tv_narrow_weights(tv_graph *graph) {
  return has_node(graph, asks_at_all) ? narrow_graph(NULL, graph) : TV_OK;
}

static void mark_applied(tv_graph *graph) {
  TV_FOR_EACH_NODE (node, graph) {
    node->weights.is_new = false;
    for (size_t index = 0; index < node->attributes.count; index++) {
      if (node->attributes.items[index].type == TV_ATTRIBUTE_GRAPH) {
        mark_applied(node->attributes.items[index].graph);
      }
    }
  }
}

tv_status tv_narrow_source(const tv_graph *source, tv_team *team, tv_graph **out_graph) {
  tv_graph *graph = NULL;
  TV_TRY(tv_graph_clone(source, &graph));
  tv_status status = narrow_graph(team, graph);
  mark_applied(graph);
  // A graph holds every constant that it ever had, but its clone does not.
  status = status ? status : tv_graph_clone(graph, out_graph);
  tv_graph_release(graph);
  return status;
}

static tv_status hold_in_16_bits(tv_node *layer, int input) {
  const tv_value *value = tv_node_input(layer, input);
  const tv_constant *blocks = tv_value_constant(value);
  tv_constant *halves = NULL;
  if (blocks != NULL && blocks->encoding.block > 0 && blocks->tensor.dtype == TV_FLOAT32) {
    TV_TRY(tv_constant_blocks_as_float16(blocks, &halves));
  }
  if (halves == NULL) {
    return TV_OK;
  }
  tv_value *held = NULL;
  tv_status status = tv_graph_add_value(layer->graph, value->name, &held);
  status = status ? status : tv_graph_set_constant(layer->graph, held, halves);
  tv_constant_release(halves);
  TV_TRY(status);
  tv_node_set_input(layer, input, held);
  return TV_OK;
}

tv_status tv_hold_filters_in_16_bits(tv_graph *graph) {
  TV_FOR_EACH_NODE (node, graph) {
    const bool holds = node->weights.block > 0 && tv_node_is_plain(node) && !tv_node_is_int8(node) &&
                       !tv_is_narrow(node->precision);
    for (int input = 1; holds && input <= tv_layer_weight_count(node); input++) {
      TV_TRY(hold_in_16_bits(node, input));
    }
  }
  return TV_OK;
}
