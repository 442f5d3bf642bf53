#include "passes/precision/widen.h"

#include <string.h>

#include "graph/precision.h"
#include "ops/attention.h"
#include "ops/group_query.h"
#include "ops/registry.h"
#include "passes/precision/hazards.h"
#include "passes/precision/precision.h"
#include "passes/precision/retype.h"
#include "passes/rewrite/query.h"

// What is known of a value before anything changes.
enum {
  READ_WIDE = 1 << 0,  // Arithmetic reads it, perhaps after it has been moved about.
  STORED = 1 << 1,     // It goes into an output of the graph, likewise.
  RECAST = 1 << 2,     // A cast reads it, likewise.
};

typedef struct widener {
  tv_retyping retyping;
  uint8_t *marks;
} widener;

static bool is_narrow(const tv_value *value) {
  return tv_value_is_float(value) && tv_dtype_size(tv_value_dtype(value)) == 2;
}

static bool is_tensor_or_absent(const tv_value *value) {
  return value == NULL || (value->fact.type.kind == TV_TENSOR && !value->fact.type.optional);
}

static bool reads_contents(const tv_node *node, int input) {
  return node->inputs[input].value != NULL && !(tv_op_input(node->op, input)->flags & TV_SHAPE_ONLY);
}

// Whether float32 inputs leave its meaning as it is.
static bool can_widen(const tv_node *node) {
  bool can = !node->sealed && !tv_node_has_subgraphs(node) && !tv_op_is(node->op, NULL, "BitCast") &&
             strstr(node->op->name, "uantize") == NULL && tv_registry_is_built_in(node->op);
  for (int input = 0; can && input < node->input_count; input++) {
    const tv_value *value = node->inputs[input].value;
    can = is_tensor_or_absent(value) &&
          (!is_narrow(value) || tv_dtypes_have(tv_op_input(node->op, input)->dtypes, TV_FLOAT32));
  }
  for (int output = 0; can && output < node->output_count; output++) {
    can = is_tensor_or_absent(node->outputs[output]);
  }
  return can;
}

static bool is_constant(const tv_value *value) {
  return tv_value_constant(value) != NULL || tv_node_is(value->producer, "Constant");
}

bool tv_node_follows_precision(const tv_node *node) {
  if (!tv_node_is(node, "CastLike") || !is_narrow(tv_node_output(node, 0))) {
    return false;
  }
  const tv_value *source = tv_node_input(node, 0);
  return is_constant(source) || tv_node_is(source->producer, "MatMulInteger");
}

static bool is_cast(const tv_node *node) {
  return tv_op_is(node->op, NULL, "Cast") || tv_op_is(node->op, NULL, "CastLike");
}

bool tv_node_awaits_widening(const tv_node *node) {
  bool reads_narrow = false;
  for (int input = 0; is_narrow(tv_node_output(node, 0)) && input < node->input_count; input++) {
    reads_narrow |= is_narrow(node->inputs[input].value) && reads_contents(node, input);
  }
  return tv_node_follows_precision(node) ||
         (reads_narrow && !is_cast(node) && !tv_node_only_moves(node) && can_widen(node));
}

static uint8_t marks_of_results(const widener *work, const tv_node *node) {
  uint8_t marks = 0;
  for (int output = 0; output < node->output_count; output++) {
    marks |= is_narrow(node->outputs[output]) ? work->marks[node->outputs[output]->id] : 0;
  }
  return marks;
}

static void mark_values(const widener *work, const tv_graph *graph) {
  for (size_t index = 0; index < graph->outputs.count; index++) {
    work->marks[graph->outputs.items[index].value->id] = STORED;
  }
  for (const tv_node *node = graph->last; node != NULL; node = node->previous) {
    const uint8_t marks =
        tv_node_only_moves(node) ? marks_of_results(work, node) : READ_WIDE | (is_cast(node) ? RECAST : 0);
    for (int input = 0; can_widen(node) && input < node->input_count; input++) {
      if (reads_contents(node, input)) {
        work->marks[node->inputs[input].value->id] |= marks;
      }
    }
  }
}

// Whether the node adds to a cache that passes through the graph, and so can do that in place.
static bool updates_cache(const widener *work, const tv_node *node) {
  int past = 0;
  if (tv_op_is(node->op, NULL, "Attention")) {
    past = TV_ATTENTION_PAST_KEY;
  } else if (tv_op_is(node->op, "com.microsoft", "GroupQueryAttention")) {
    past = TV_GROUP_PAST_KEY;
  } else if (!tv_node_is(node, "Concat") && !tv_node_is(node, "TensorScatter") &&
             !(tv_node_is(node, "ScatterND") && tv_node_only_moves(node))) {
    return false;
  }
  const tv_value *cache = tv_node_input(node, past);
  bool returned = false;
  for (int output = past > 0 ? TV_ATTENTION_PRESENT_KEY : 0; output < node->output_count; output++) {
    returned |= node->outputs[output] != NULL && (work->marks[node->outputs[output]->id] & STORED);
  }
  return is_narrow(cache) && cache->is_input && returned;
}

// Whether it is an Attention that updates such a cache, or whose keys are one that another node has updated.
// The CPU reads that in 16 bits beside a query in float32.
static bool attends_to_cache(const widener *work, const tv_node *node) {
  if (!tv_op_is(node->op, NULL, "Attention") || node->device != NULL) {
    return false;
  }
  const tv_node *keys = tv_node_input(node, TV_ATTENTION_KEY)->producer;
  return updates_cache(work, node) || (keys != NULL && updates_cache(work, keys));
}

// Whether it is a cast to float16 that only hands a computed value to arithmetic. Converters put one after
// each operator that they leave in float32, such as the Max in a norm. A cast there and back is meant to
// round.
static bool only_hands_over(const widener *work, const tv_node *node) {
  return is_cast(node) && !tv_node_is_added_cast(node) && can_widen(node) &&
         tv_value_dtype(node->outputs[0]) == TV_FLOAT16 && !is_constant(tv_node_input(node, 0)) &&
         (marks_of_results(work, node) & (READ_WIDE | RECAST)) == READ_WIDE;
}

static bool picks_a_part(const tv_node *node) {
  return tv_node_is(node, "Gather") || tv_node_is(node, "GatherElements") || tv_node_is(node, "GatherND") ||
         tv_node_is(node, "Slice");
}

// Whether the value exists with more bits than the file gives it.
static bool is_held_wide(const widener *work, const tv_value *value) {
  return tv_value_dtype(value) != tv_retyping_declared(&work->retyping, value) ||
         (is_narrow(value) && tv_node_is_added_cast(value->producer));
}

static bool is_to_widen(const widener *work, const tv_node *node) {
  bool reads_narrow = false;
  bool reads_wide = false;
  for (int input = 0; input < node->input_count; input++) {
    if (reads_contents(node, input)) {
      reads_narrow |= is_narrow(node->inputs[input].value);
      reads_wide |= is_held_wide(work, node->inputs[input].value);
    }
  }
  if (tv_node_follows_precision(node) || only_hands_over(work, node)) {
    return true;
  }
  if (attends_to_cache(work, node)) {
    return can_widen(node) && is_narrow(tv_node_output(node, TV_ATTENTION_Y));
  }
  if (!(reads_narrow || reads_wide) || !can_widen(node) || updates_cache(work, node)) {
    return false;
  }
  // Moving 16-bit numbers is exact either way. But a cast between two moves would hide them from the fusions.
  if (!reads_wide && tv_node_only_moves(node)) {
    return (marks_of_results(work, node) & READ_WIDE) && !picks_a_part(node);
  }
  return reads_wide || !is_cast(node);
}

static tv_status widen_node(widener *work, tv_node *node, bool *changed) {
  const bool widens = is_to_widen(work, node);
  // A cast between equal types is nothing in the file, and must not begin to round.
  const bool is_idle = is_cast(node) && is_narrow(tv_node_output(node, 0)) &&
                       tv_retyping_declared(&work->retyping, tv_node_input(node, 0)) ==
                           tv_value_dtype(tv_node_output(node, 0));
  const bool follows = is_idle || tv_node_follows_precision(node) || only_hands_over(work, node);
  const bool spares_cache = widens && attends_to_cache(work, node);
  const bool reads_sizes = tv_node_is(node, "Shape") || tv_node_is(node, "Size");
  for (int input = 0; !reads_sizes && input < node->input_count + node->capture_count; input++) {
    const tv_value *value = node->inputs[input].value;
    if (tv_value_is_float(value)) {
      const tv_dtype declared = tv_retyping_declared(&work->retyping, value);
      const bool spared = spares_cache && input != TV_ATTENTION_QUERY && input != TV_ATTENTION_MASK;
      const bool wide =
          widens && !spared && tv_dtype_size(declared) == 2 && (follows || reads_contents(node, input));
      TV_TRY(tv_retyping_provide(&work->retyping, node, input, wide ? TV_FLOAT32 : declared));
    }
  }
  if (widens && follows && node->input_count == 1) {
    TV_TRY(tv_node_set_attribute(
        node, &(tv_attribute){.name = "to", .type = TV_ATTRIBUTE_INT, .integer = TV_FLOAT32}));
  }
  if (spares_cache) {
    node->op = &tv_attention_on_narrow_cache;
  }
  *changed |= widens;
  return widens ? tv_retyping_infer(&work->retyping, node) : TV_OK;
}

static bool has_narrow_values(const tv_graph *graph) {
  TV_FOR_EACH_NODE (node, graph) {
    for (int input = 0; input < node->input_count; input++) {
      if (is_narrow(node->inputs[input].value)) {
        return true;
      }
    }
  }
  return false;
}

static tv_status widen_graph(widener *work, tv_graph *graph, bool *changed) {
  work->marks = TV_REGION_NEW(&work->retyping.region, uint8_t, graph->value_count);
  if (work->marks == NULL) {
    return tv_out_of_memory();
  }
  mark_values(work, graph);
  TV_FOR_EACH_NODE (node, graph) {
    TV_TRY(widen_node(work, node, changed));
  }
  return TV_OK;
}

tv_status tv_widen(tv_graph *graph, bool *out_changed) {
  *out_changed = false;
  if (!has_narrow_values(graph)) {
    return TV_OK;
  }
  widener work = {0};
  tv_status status = tv_retyping_begin(graph, true, &work.retyping);
  return tv_retyping_end(&work.retyping, status ? status : widen_graph(&work, graph, out_changed));
}

// The 16-bit dtype that a float32 value was widened from, or TV_UNDEFINED.
static tv_dtype origin_of(const tv_value *value) {
  const tv_constant *constant = tv_value_constant(value);
  if (constant != NULL) {
    return tv_dtype_is_float(constant->encoding.dtype) ? constant->encoding.dtype : TV_UNDEFINED;
  }
  const tv_value *source = tv_node_is_added_cast(value->producer) ? tv_node_input(value->producer, 0) : NULL;
  return source != NULL && is_narrow(source) ? tv_value_dtype(source) : TV_UNDEFINED;
}

static bool is_only_narrowed(const tv_value *value, tv_dtype dtype) {
  const tv_node *reader = tv_value_only_user(value);
  return !tv_value_is_used(value) ||
         (tv_node_is_added_cast(reader) && tv_value_dtype(reader->outputs[0]) == dtype);
}

// Whether the input may stay float32 beside 16-bit data, as a Resize's scales and a GridSample's grid do.
static bool has_own_type(const tv_node *node, int input) {
  const char data_group = tv_op_input(node->op, 0)->group;
  return data_group != 0 && tv_op_output(node->op, 0)->group == data_group &&
         tv_op_input(node->op, input)->group != data_group && node->inputs[0].value != NULL &&
         origin_of(node->inputs[0].value) != TV_UNDEFINED &&
         origin_of(node->inputs[input].value) == TV_UNDEFINED;
}

// Exporters, and the lowering of Einsum, put these around a product. They compute nothing.
static bool is_private_view(const tv_node *node) {
  return node != NULL && node->group == TV_FILE_GROUP &&
         (tv_op_is(node->op, NULL, "Transpose") || tv_op_is(node->op, NULL, "Reshape")) &&
         tv_value_only_user(node->inputs[0].value) == node && tv_value_only_user(node->outputs[0]) != NULL;
}

static bool is_product(const tv_node *node) {
  return tv_op_is(node->op, NULL, "MatMul") || tv_op_is(node->op, TV_DOMAIN, "FusedMatMul");
}

// For a product, its input before the views that lead to it, and its output after those that follow.
static const tv_value *before_views(const tv_node *node, int input) {
  const tv_value *value = node->inputs[input].value;
  while (is_product(node) && tv_value_is_float(value) && is_private_view(value->producer)) {
    value = tv_node_input(value->producer, 0);
  }
  return value;
}

static const tv_value *after_views(const tv_node *node, int output) {
  const tv_value *value = node->outputs[output];
  while (is_product(node) && is_private_view(tv_value_only_user(value))) {
    value = tv_value_only_user(value)->outputs[0];
  }
  return value;
}

// The dtype that all of a float32 node's data comes from and goes back to, or TV_UNDEFINED.
static tv_dtype find_surrounding_dtype(const tv_node *node) {
  const tv_value *first = NULL;
  for (int input = node->input_count - 1; input >= 0; input--) {
    const tv_value *value = before_views(node, input);
    first = tv_value_is_float(value) && tv_node_is_added_cast(value->producer) ? value : first;
  }
  const tv_dtype dtype = first != NULL ? origin_of(first) : TV_UNDEFINED;
  bool fits = dtype != TV_UNDEFINED && node->group == TV_FILE_GROUP && !tv_node_is_int8(node) &&
              !is_cast(node) && can_widen(node);
  for (int input = 0; fits && input < node->input_count; input++) {
    const tv_value *value = before_views(node, input);
    const tv_dtypes allowed = tv_op_input(node->op, input)->dtypes;
    fits = !tv_value_is_float(value) || has_own_type(node, input) ||
           (origin_of(value) == dtype && tv_dtypes_have(allowed, dtype));
  }
  for (int output = 0; fits && output < node->output_count; output++) {
    fits = !tv_value_is_float(node->outputs[output]) || is_only_narrowed(after_views(node, output), dtype);
  }
  return fits ? dtype : TV_UNDEFINED;
}

// A lone product takes its views with it. Gives the first output of each of those nodes their dtype.
static void choose_products(const tv_graph *graph, tv_dtype *chosen) {
  TV_FOR_EACH_NODE (node, graph) {
    const tv_dtype dtype = is_product(node) ? find_surrounding_dtype(node) : TV_UNDEFINED;
    if (dtype == TV_UNDEFINED) {
      continue;
    }
    const tv_value *last = after_views(node, 0);
    for (const tv_value *value = last; value->producer != node; value = tv_node_input(value->producer, 0)) {
      chosen[value->id] = dtype;
    }
    chosen[node->outputs[0]->id] = dtype;
    for (int input = 0; input < node->input_count; input++) {
      const tv_value *first = before_views(node, input);
      for (const tv_value *value = node->inputs[input].value; value != first;
           value = tv_node_input(value->producer, 0)) {
        chosen[value->id] = dtype;
      }
    }
  }
}

static tv_status narrow_lone_nodes(tv_retyping *work) {
  tv_dtype *chosen = TV_REGION_NEW(&work->region, tv_dtype, work->graph->value_count);
  if (chosen == NULL) {
    return tv_out_of_memory();
  }
  choose_products(work->graph, chosen);
  TV_FOR_EACH_NODE (node, work->graph) {
    const tv_value *result = tv_node_output(node, 0);
    const bool is_chosen = result != NULL && chosen[result->id] != TV_UNDEFINED;
    const tv_dtype dtype = is_chosen ? chosen[result->id] : find_surrounding_dtype(node);
    const bool changes = dtype != TV_UNDEFINED || tv_node_is_added_cast(node);
    // The first input goes last, since has_own_type looks at what it was.
    for (int input = node->input_count - 1; changes && input >= 0; input--) {
      const tv_value *value = node->inputs[input].value;
      if (tv_value_is_float(value)) {
        const bool narrows = dtype != TV_UNDEFINED && !has_own_type(node, input);
        TV_TRY(tv_retyping_provide(work, node, input, narrows ? dtype : tv_retyping_declared(work, value)));
      }
    }
    TV_TRY(dtype != TV_UNDEFINED ? tv_retyping_infer(work, node) : TV_OK);
  }
  return TV_OK;
}

tv_status tv_narrow_lone_nodes(tv_graph *graph) {
  if (!has_narrow_values(graph)) {
    return TV_OK;
  }
  tv_retyping work;
  tv_status status = tv_retyping_begin(graph, true, &work);
  return tv_retyping_end(&work, status ? status : narrow_lone_nodes(&work));
}
