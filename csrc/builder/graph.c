// A graph's inputs, outputs and captures, which are the edges of its root.
#include "builder/internal.h"

tv_status tv_builder_init_graph(tv_builder_graph *graph, tv_builder_host *host) {
  graph->root.host = host;
  graph->root.memberships = &graph->root_member;
  graph->root_member = (tv_builder_member){.graph = graph, .node = &graph->root, .edges = 1};
  graph->needs_rebuild = true;
  return tv_builder_set_text(&graph->root.base.name, "graph");
}

static void free_labels(tv_builder_graph *graph) {
  for (size_t index = 0; index < graph->labels.count; index++) {
    tv_free((void *)graph->labels.items[index].name);
    tv_dims_release(graph->labels.items[index].declared.dims);
  }
  tv_free(graph->labels.items);
  tv_map_free(&graph->output_names);
}

void tv_builder_free_graph(tv_builder_graph *graph) {
  graph->root.memberships = NULL;
  tv_builder_free_members(graph);
  free_labels(graph);
  tv_free((void *)graph->holders.items);
}

tv_status tv_builder_set_inputs(tv_builder_graph *graph, tv_builder_node *const *inputs, size_t count) {
  const tv_node *root = &graph->root.base;
  size_t loose_count = root->control_inputs.count - (size_t)graph->input_count;
  tv_builder_node **held = (tv_builder_node **)tv_allocate(count + loose_count, sizeof(tv_builder_node *));
  if (held == NULL) {
    return tv_out_of_memory();
  }
  for (size_t index = 0; index < count + loose_count; index++) {
    held[index] = index < count
                      ? inputs[index]
                      : (tv_builder_node *)root->control_inputs.items[graph->input_count + index - count];
  }
  tv_builder_mark_inputs(graph, TV_MEMBER_STRAY);
  tv_status status = tv_builder_set_controls(&graph->root, held, count + loose_count);
  tv_free((void *)held);
  graph->input_count = (int)(root->control_inputs.count - loose_count);
  tv_builder_mark_inputs(graph, 0);
  return status != TV_OK ? status : tv_builder_update_holders(graph, NULL);
}

tv_status tv_builder_set_outputs(tv_builder_graph *graph, tv_builder_value *const *values, size_t count) {
  // Never fewer labels than outputs, whatever fails.
  size_t room = count > graph->labels.count ? count : graph->labels.count;
  tv_builder_label *labels = tv_allocate(room, sizeof *labels);
  if (labels == NULL) {
    return tv_out_of_memory();
  }
  free_labels(graph);
  graph->labels.items = labels;
  graph->labels.count = room;
  TV_TRY(tv_builder_relink(&graph->root, values, (int)count, NULL, graph->root.base.capture_count, NULL));
  graph->labels.count = count;
  return TV_OK;
}

tv_status tv_builder_label_output(tv_builder_graph *graph, int index, const char *name,
                                  const tv_builder_type *declared) {
  tv_builder_label *label = &graph->labels.items[index];
  if (label->name != NULL && tv_map_get_name(&graph->output_names, label->name) == label) {
    tv_map_remove_name(&graph->output_names, label->name);
  }
  tv_free((void *)label->name);
  label->name = NULL;
  tv_builder_keep_type(&label->declared, declared);
  if (name == NULL) {
    return TV_OK;
  }
  TV_TRY(tv_builder_set_text(&label->name, "%s", name));
  return tv_map_put_name(&graph->output_names, label->name, label);
}

tv_status tv_builder_set_captures(tv_builder_graph *graph, tv_builder_value *const *values, size_t count) {
  graph->needs_rebuild = true;
  tv_builder_wave wave = {0};
  tv_status status =
      tv_builder_relink(&graph->root, NULL, graph->root.base.input_count, values, (int)count, &wave);
  if (status == TV_OK && graph->holders.count > 0) {
    status = tv_builder_rebuild(graph, &wave);
  }
  return tv_builder_end_edit(&wave, status);
}
