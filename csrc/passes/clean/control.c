// Takes control flow and sequences out of a graph where the shapes already decide them. What is left has
// sizes that only running can tell, and is out of every fusion's sight.
#include "ops/control.h"

#include <string.h>

#include "ops/sequence.h"
#include "passes/clean/clean.h"
#include "passes/rewrite/edit.h"
#include "passes/rewrite/query.h"

static tv_status splice_branch(tv_node *node, const tv_graph *branch, tv_region *scratch) {
  tv_value **captures = TV_REGION_NEW(scratch, tv_value *, node->capture_count);
  tv_value **results = TV_REGION_NEW(scratch, tv_value *, branch->outputs.count);
  const char *prefix = tv_region_format(scratch, "%s/", node->name);
  if (!captures || !results || !prefix) {
    return tv_out_of_memory();
  }
  for (int capture = 0; capture < node->capture_count; capture++) {
    captures[capture] = node->inputs[node->input_count + capture].value;
  }
  // The copies follow the If, so that the sweep that has got this far visits them next.
  tv_node *end = node->next;
  TV_TRY(tv_graph_inline(node->graph, end, prefix, branch, captures, results));
  tv_node *heir = NULL;
  for (tv_node *copy = node->next; copy != end; copy = copy->next) {
    heir = copy;
  }
  for (int output = 0; output < node->output_count; output++) {
    if (node->outputs[output]) {
      tv_graph_replace_uses(node->graph, node->outputs[output], results[output]);
    }
  }
  if (heir) {
    tv_node_take_sources(heir, node);
  }
  tv_graph_remove_node(node->graph, node);
  return TV_OK;
}

static tv_status inline_if(tv_node *node) {
  tv_dim condition = tv_fact_element(&tv_node_input(node, 0)->fact, 0);
  if (!tv_dim_is_known(condition)) {
    return TV_OK;
  }
  tv_region scratch = {0};
  tv_status status =
      splice_branch(node, tv_node_body(node, tv_if_branch_name(condition.value != 0)), &scratch);
  tv_region_free(&scratch);
  return status;
}

// Where one tensor of a SplitToSequence lies on its axis, if that is certain.
static bool find_part(const tv_node *split, tv_dim length, int64_t position, tv_dim out_bounds[2]) {
  tv_dims *dims = split->graph->dims;
  const tv_fact *sizes = tv_node_input(split, 1) ? &tv_node_input(split, 1)->fact : NULL;
  if (!sizes || sizes->type.shape.rank == 0) {
    tv_dim chunk = sizes ? tv_fact_element(sizes, 0) : tv_dim_of(1);
    out_bounds[0] = tv_dim_multiply(dims, chunk, tv_dim_of(position));
    out_bounds[1] = tv_dim_add(dims, out_bounds[0], chunk);
    return position >= 0 && tv_dim_lower_bound(chunk) > 0 &&
           tv_dim_at_most(tv_dim_add(dims, out_bounds[0], tv_dim_of(1)), length);
  }
  int64_t count = tv_fact_count(sizes);
  position += position < 0 ? count : 0;
  tv_dim end = tv_dim_of(0);
  for (int64_t index = 0; index < count && tv_dim_is_determined(end); index++) {
    tv_dim size = tv_fact_element(sizes, index);
    out_bounds[0] = index == position ? end : out_bounds[0];
    end = tv_dim_lower_bound(size) >= 0 ? tv_dim_add(dims, end, size) : tv_dim_unknown();
    out_bounds[1] = index == position ? end : out_bounds[1];
  }
  return position >= 0 && position < count && tv_dim_assume_equal(dims, end, length);
}

static tv_value *read_split(tv_edit *edit, const tv_node *split, tv_value *position) {
  tv_value *whole = tv_node_input(split, 0);
  const tv_value *sizes = tv_node_input(split, 1);
  tv_cuts cuts;
  if (!tv_shape_has_rank(tv_value_shape(whole)) ||
      !tv_edit_check(
          edit, tv_sequence_cuts(split, sizes ? &sizes->fact : NULL, tv_value_shape(whole)->rank, &cuts)) ||
      cuts.undecided) {
    return NULL;
  }
  if (cuts.drops_axis) {
    return tv_value_shape(position)->rank == 0
               ? TV_ADD(edit, "Gather", {whole, position}, {TV_SET_INT("axis", cuts.axis)})
               : NULL;
  }
  tv_dim index = tv_fact_element(&position->fact, 0);
  tv_dim bounds[2] = {tv_dim_unknown(), tv_dim_unknown()};
  if (!tv_dim_is_known(index) ||
      !find_part(split, tv_value_shape(whole)->dims[cuts.axis], index.value, bounds) ||
      !tv_dim_is_determined(bounds[1])) {
    return NULL;
  }
  tv_value *start = tv_edit_dims(edit, &bounds[0], 1);
  tv_value *end = tv_edit_dims(edit, &bounds[1], 1);
  return TV_ADD(edit, "Slice", {whole, start, end, tv_edit_ints(edit, &(int64_t){cuts.axis}, 1)});
}

static tv_value *read_item(tv_edit *edit, const tv_node *node) {
  const tv_node *maker = tv_node_input(node, 0)->producer;
  if (tv_node_is(maker, "SplitToSequence")) {
    return read_split(edit, maker, tv_node_input(node, 1));
  }
  tv_dim position = tv_fact_element(&tv_node_input(node, 1)->fact, 0);
  if (!tv_node_is(maker, "SequenceConstruct") || !tv_dim_is_known(position) ||
      position.value < -maker->input_count || position.value >= maker->input_count) {
    return NULL;
  }
  return tv_node_input(maker, (int)(position.value + maker->input_count) % maker->input_count);
}

tv_status tv_simplify_control(tv_node *node) {
  if (tv_node_is(node, "If")) {
    return inline_if(node);
  }
  if (!tv_node_is(node, "SequenceAt")) {
    return TV_OK;
  }
  tv_edit edit = tv_edit_begin(node);
  tv_value *item = read_item(&edit, node);
  if (item) {
    tv_edit_replace_root(&edit, item);
  }
  return tv_edit_finish(&edit);
}

static tv_graph *body_at(const tv_node *node, size_t attribute) {
  return node->attributes.items[attribute].type == TV_ATTRIBUTE_GRAPH
             ? node->attributes.items[attribute].graph
             : NULL;
}

static size_t capture_position(const tv_node *node, const tv_graph *body, int capture) {
  return body->inputs.count - (size_t)(node->capture_count - capture);
}

static bool is_needed(const tv_node *node, int capture) {
  for (size_t index = 0; index < node->attributes.count; index++) {
    const tv_graph *body = body_at(node, index);
    if (body && tv_value_is_used(body->inputs.items[capture_position(node, body, capture)])) {
      return true;
    }
  }
  return false;
}

static tv_status drop_capture(tv_node *node, int capture, tv_constant *constant) {
  for (size_t index = 0; index < node->attributes.count; index++) {
    tv_graph *body = body_at(node, index);
    if (!body) {
      continue;
    }
    size_t position = capture_position(node, body, capture);
    tv_value **slot = &body->inputs.items[position];
    (*slot)->is_input = false;
    TV_TRY(constant && tv_value_is_used(*slot) ? tv_graph_set_constant(body, *slot, constant) : TV_OK);
    body->inputs.count--;
    memmove((void *)slot, (void *)(slot + 1), (body->inputs.count - position) * sizeof(tv_value *));
  }
  int last = node->input_count + --node->capture_count;
  for (int input = node->input_count + capture; input < last; input++) {
    tv_node_set_input(node, input, node->inputs[input + 1].value);
  }
  tv_node_set_input(node, last, NULL);
  return TV_OK;
}

tv_status tv_trim_captures(tv_graph *graph) {
  TV_FOR_EACH_NODE (node, graph) {
    for (int capture = node->capture_count - 1; capture >= 0; capture--) {
      tv_constant *constant = tv_value_constant(node->inputs[node->input_count + capture].value);
      if (constant || !is_needed(node, capture)) {
        TV_TRY(drop_capture(node, capture, constant));
      }
    }
  }
  return TV_OK;
}
