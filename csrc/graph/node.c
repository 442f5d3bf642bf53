// A node's edges.
#include <string.h>

#include "graph/graph.h"

void tv_node_set_input(tv_node *node, int index, tv_value *value) {
  tv_use *use = &node->inputs[index];
  if (use->value != NULL) {
    *(use->previous != NULL ? &use->previous->next : &use->value->uses) = use->next;
    if (use->next != NULL) {
      use->next->previous = use->previous;
    }
    use->value->use_count--;
  }
  *use = (tv_use){.node = node, .value = value};
  if (value != NULL) {
    use->next = value->uses;
    if (use->next != NULL) {
      use->next->previous = use;
    }
    value->uses = use;
    value->use_count++;
  }
}

void tv_node_set_output(tv_node *node, int index, tv_value *value) {
  tv_value *old = node->outputs[index];
  if (old != NULL && old->producer == node) {
    old->producer = NULL;
  }
  if (value != NULL) {
    if (value->producer != NULL) {
      value->producer->outputs[value->output_index] = NULL;
    }
    value->producer = node;
    value->output_index = index;
  }
  node->outputs[index] = value;
}

tv_status tv_node_resize_inputs(tv_node *node, int input_count, int capture_count) {
  tv_use *inputs = TV_REGION_NEW(&node->graph->region, tv_use, (size_t)input_count + (size_t)capture_count);
  if (inputs == NULL) {
    return tv_out_of_memory();
  }
  for (int index = 0; index < node->input_count + node->capture_count; index++) {
    int capture = index - node->input_count;
    if (capture < 0 ? index < input_count : capture < capture_count) {
      inputs[capture < 0 ? index : input_count + capture].value = node->inputs[index].value;
    }
    tv_node_set_input(node, index, NULL);
  }
  node->inputs = inputs;
  node->input_count = input_count;
  node->capture_count = capture_count;
  for (int index = 0; index < input_count + capture_count; index++) {
    tv_value *value = inputs[index].value;
    inputs[index].value = NULL;
    tv_node_set_input(node, index, value);
  }
  return TV_OK;
}

tv_status tv_node_add_control_input(tv_node *node, tv_node *earlier) {
  for (size_t index = 0; index < node->control_inputs.count; index++) {
    if (node->control_inputs.items[index] == earlier) {
      return TV_OK;
    }
  }
  TV_TRY(TV_ARRAY_PUSH_IN(&node->graph->region, &node->control_inputs, earlier));
  earlier->control_use_count++;
  return TV_OK;
}

void tv_node_remove_control_input(tv_node *node, tv_node *earlier) {
  size_t kept = 0;
  for (size_t index = 0; index < node->control_inputs.count; index++) {
    if (node->control_inputs.items[index] == earlier) {
      earlier->control_use_count--;
    } else {
      node->control_inputs.items[kept++] = node->control_inputs.items[index];
    }
  }
  node->control_inputs.count = kept;
}

void tv_node_take_sources(tv_node *node, tv_node *other) {
  if (other == node || other->sources == NULL) {
    return;
  }
  *(node->sources != NULL ? &node->last_source->next : &node->sources) = other->sources;
  node->last_source = other->last_source;
  other->sources = NULL;
  other->last_source = NULL;
}

tv_status tv_node_context(const tv_node *node, tv_status status) {
  if (status == TV_OK) {
    return TV_OK;
  }
  return tv_status_set_node(tv_status_context(status, "node '%s' (%s)", node->name, node->op->name),
                            node->name);
}
