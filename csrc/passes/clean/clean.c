// One sweep in running order does it all. By the time a node is visited its inputs are in their final form,
// so folding feeds inference, inference feeds folding, and no second round is needed.
#include "passes/clean/clean.h"
#include "base/map.h"
#include "graph/infer.h"
#include "passes/precision/int8.h"
#include "passes/precision/widen.h"
#include "passes/rewrite/equivalence.h"
#include "passes/rewrite/fold.h"
#include "passes/rewrite/query.h"

typedef struct sweep {
  bool keeps_quantized;
  bool keeps_size;
  size_t allowance;
  tv_region region;
  tv_map values;  // By the hash of their contents.
  tv_map nodes;   // By the hash of their operation and inputs.
} sweep;

void tv_remove_unused(tv_graph *graph) {
  for (tv_node *node = graph->last; node != NULL; node = node->previous) {
    if (tv_node_is_unused(node)) {
      tv_graph_remove_node(graph, node);
    }
  }
}

static tv_status remember(sweep *state, tv_map *map, uint64_t hash, void *item) {
  const uint64_t *key = tv_region_copy(&state->region, &hash, 1, sizeof hash);
  return key != NULL ? tv_map_put(map, key, sizeof hash, item) : tv_out_of_memory();
}

static tv_status merge_known_inputs(sweep *state, tv_node *node) {
  for (int index = 0; index < node->input_count + node->capture_count; index++) {
    tv_value *value = node->inputs[index].value;
    if (value == NULL || value->producer != NULL || value->is_input) {
      continue;
    }
    const uint64_t hash = tv_value_hash_contents(value);
    tv_value *earlier = tv_map_get(&state->values, &hash, sizeof hash);
    if (earlier == NULL) {
      TV_TRY(remember(state, &state->values, hash, value));
    } else if (earlier != value && tv_value_same_contents(earlier, value)) {
      tv_node_set_input(node, index, earlier);
    }
  }
  return TV_OK;
}

static bool can_stand_for(const tv_node *earlier, const tv_node *node) {
  if (earlier->removed || earlier->group != node->group || earlier->input_count != node->input_count ||
      earlier->output_count != node->output_count || !tv_node_same_operation(earlier, node)) {
    return false;
  }
  if (tv_node_is_int8(earlier) != tv_node_is_int8(node) && tv_node_multiplies(node)) {
    return false;
  }
  for (int index = 0; index < node->input_count; index++) {
    if (earlier->inputs[index].value != node->inputs[index].value) {
      return false;
    }
  }
  for (int index = 0; index < node->output_count; index++) {
    if ((earlier->outputs[index] == NULL) != (node->outputs[index] == NULL)) {
      return false;
    }
  }
  return true;
}

static tv_status merge_node(sweep *state, tv_node *node) {
  if (!tv_node_is_plain(node) || (node->op->flags & TV_OP_RANDOM) || tv_node_has_subgraphs(node)) {
    return TV_OK;
  }
  uint64_t hash = tv_node_hash_operation(node);
  for (int index = 0; index < node->input_count; index++) {
    hash = tv_hash(hash, (const void *)&node->inputs[index].value, sizeof(void *));
  }
  tv_node *earlier = tv_map_get(&state->nodes, &hash, sizeof hash);
  if (earlier == NULL || !can_stand_for(earlier, node)) {
    return remember(state, &state->nodes, hash, node);
  }
  for (int index = 0; index < node->output_count; index++) {
    if (node->outputs[index] != NULL) {
      tv_graph_replace_uses(node->graph, node->outputs[index], earlier->outputs[index]);
    }
  }
  tv_node_take_sources(earlier, node);
  tv_graph_remove_node(node->graph, node);
  return TV_OK;
}

static double bytes_in_a_file(const tv_value *value) {
  return (double)tv_fact_count(&value->fact) * tv_dtype_bits(tv_value_dtype(value)) / 8;
}

// Whether folding could leave constants that take more room than the node and the constants that they
// replace.
static bool could_grow(const tv_node *node) {
  enum { BYTES_OF_A_NODE = 64 };
  double growth = -BYTES_OF_A_NODE;
  for (int index = 0; index < node->input_count; index++) {
    const tv_value *input = node->inputs[index].value;
    growth -=
        tv_value_constant(input) != NULL && tv_value_only_user(input) != NULL ? bytes_in_a_file(input) : 0;
  }
  for (int index = 0; index < node->output_count; index++) {
    growth += node->outputs[index] != NULL ? bytes_in_a_file(node->outputs[index]) : 0;
  }
  return growth > 0 && !tv_node_is(node, "Constant");
}

// A file keeps the encoding of a constant, but not of all that is folded from it.
static bool reads_encoded(const tv_node *node) {
  bool reads = false;
  for (int index = 0; index < node->input_count; index++) {
    const tv_constant *constant = tv_value_constant(node->inputs[index].value);
    reads |= constant != NULL && constant->stored != NULL;
  }
  return reads;
}

static bool may_fold(const sweep *state, const tv_node *node) {
  return !(state->keeps_quantized && tv_node_is(node, "DequantizeLinear")) &&
         !(state->keeps_size && (could_grow(node) || reads_encoded(node))) && !tv_node_awaits_widening(node);
}

static tv_status visit(sweep *state, tv_node *node) {
  TV_TRY(merge_known_inputs(state, node));
  TV_TRY(tv_node_infer(node));
  TV_TRY(tv_simplify(node));
  TV_TRY(node->removed ? TV_OK : tv_simplify_control(node));
  TV_TRY(!node->removed && may_fold(state, node) ? tv_fold(node, &state->allowance) : TV_OK);
  return node->removed ? TV_OK : merge_node(state, node);
}

static tv_status clean(tv_graph *graph, sweep state) {
  state.allowance = TV_FOLD_GROWTH_BYTES;
  tv_status status = TV_OK;
  tv_remove_unused(graph);
  for (tv_node *node = graph->first; node != NULL && status == TV_OK; node = tv_node_next(node)) {
    status = visit(&state, node);
  }
  tv_remove_unused(graph);
  tv_map_free(&state.values);
  tv_map_free(&state.nodes);
  tv_region_free(&state.region);
  return status;
}

tv_status tv_clean(tv_graph *graph) {
  return clean(graph, (sweep){0});
}

tv_status tv_clean_keeping_quantized(tv_graph *graph) {
  return clean(graph, (sweep){.keeps_quantized = true});
}

tv_status tv_clean_without_growth(tv_graph *graph) {
  return clean(graph, (sweep){.keeps_quantized = true, .keeps_size = true});
}
