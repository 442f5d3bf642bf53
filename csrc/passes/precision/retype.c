#include "passes/precision/retype.h"

#include "graph/infer.h"
#include "ops/registry.h"
#include "passes/precision/precision.h"
#include "passes/rewrite/fold.h"
#include "passes/rewrite/query.h"

// What has become of a value of the graph as it was.
typedef struct tv_fate {
  tv_dtype declared;
  struct converted {
    tv_value *value;
    struct converted *next;
  } *casts;
} tv_fate;

static tv_status add_cast(const tv_retyping *work, tv_value *value, tv_dtype dtype, tv_node *reader,
                          tv_value **out_cast) {
  tv_graph *graph = work->graph;
  const tv_node_spec spec = {
      .name = tv_region_format(&graph->region, "%s/to_%s", value->name, tv_dtype_name(dtype)),
      .op = tv_registry_find(NULL, "Cast", TV_NEWEST_OPSET),
      .opset = TV_NEWEST_OPSET,
      .input_count = 1,
      .output_count = 1,
      .before = reader};
  tv_node *cast = NULL;
  TV_TRY(spec.name ? tv_graph_add_value(graph, spec.name, out_cast) : tv_out_of_memory());
  TV_TRY(tv_graph_add_node(graph, &spec, &cast));
  cast->sources = NULL;
  cast->group = work->casts_join_readers ? TV_FILE_GROUP : TV_BORDER_GROUP;
  if (work->casts_join_readers && reader) {
    cast->group = reader->group;
    cast->device = tv_node_has_subgraphs(reader) ? NULL : reader->device;
  }
  tv_node_set_input(cast, 0, value);
  tv_node_set_output(cast, 0, *out_cast);
  TV_TRY(
      tv_node_set_attribute(cast, &(tv_attribute){.name = "to", .type = TV_ATTRIBUTE_INT, .integer = dtype}));
  TV_TRY(tv_node_infer(cast));
  size_t allowance = SIZE_MAX;
  return tv_fold(cast, &allowance);
}

// The value in that dtype, cast at most once. `reader` may be NULL, for the end of the graph.
static tv_status provide(tv_retyping *work, tv_value *value, tv_dtype dtype, tv_node *reader,
                         tv_value **out_value) {
  *out_value = value;
  for (struct converted *cast = work->fates[value->id].casts; cast; cast = cast->next) {
    *out_value = tv_value_dtype(cast->value) == dtype ? cast->value : *out_value;
  }
  if (tv_value_dtype(*out_value) == dtype) {
    return TV_OK;
  }
  struct converted *cast = TV_REGION_NEW(&work->region, struct converted, 1);
  TV_TRY(cast ? add_cast(work, value, dtype, reader, out_value) : tv_out_of_memory());
  *cast = (struct converted){*out_value, work->fates[value->id].casts};
  work->fates[value->id].casts = cast;
  return TV_OK;
}

tv_status tv_retyping_provide(tv_retyping *work, tv_node *node, int input, tv_dtype dtype) {
  tv_value *value = NULL;
  TV_TRY(provide(work, node->inputs[input].value, dtype, node, &value));
  tv_node_set_input(node, input, value);
  return TV_OK;
}

tv_dtype tv_retyping_declared(const tv_retyping *work, const tv_value *value) {
  return work->fates[value->id].declared;
}

// Later nodes know the sizes that were inferred before.
tv_status tv_retyping_infer(tv_retyping *work, tv_node *node) {
  tv_shape *shapes = TV_REGION_NEW(&work->region, tv_shape, node->output_count);
  if (!shapes) {
    return tv_out_of_memory();
  }
  for (int output = 0; output < node->output_count; output++) {
    shapes[output] = node->outputs[output] ? *tv_value_shape(node->outputs[output]) : (tv_shape){0};
  }
  TV_TRY(tv_node_infer(node));
  for (int output = 0; output < node->output_count; output++) {
    if (node->outputs[output]) {
      node->outputs[output]->fact.type.shape = shapes[output];
    }
  }
  return TV_OK;
}

tv_status tv_retyping_begin(tv_graph *graph, bool casts_join_readers, tv_retyping *out_work) {
  *out_work = (tv_retyping){.graph = graph, .casts_join_readers = casts_join_readers};
  out_work->fates = TV_REGION_NEW(&out_work->region, tv_fate, graph->value_count);
  if (!out_work->fates) {
    return tv_out_of_memory();
  }
  TV_FOR_EACH_NODE (node, graph) {
    for (int input = 0; input < node->input_count + node->capture_count; input++) {
      const tv_value *value = node->inputs[input].value;
      if (value) {
        out_work->fates[value->id].declared = tv_value_dtype(value);
      }
    }
  }
  for (size_t index = 0; index < graph->outputs.count; index++) {
    const tv_value *value = graph->outputs.items[index].value;
    out_work->fates[value->id].declared = tv_value_dtype(value);
  }
  return TV_OK;
}

static tv_status restore_outputs(tv_retyping *work) {
  for (size_t index = 0; index < work->graph->outputs.count; index++) {
    tv_value **output = &work->graph->outputs.items[index].value;
    tv_value *restored = NULL;
    TV_TRY(provide(work, *output, tv_retyping_declared(work, *output), NULL, &restored));
    (*output)->output_count--;
    restored->output_count++;
    *output = restored;
  }
  return TV_OK;
}

// A value may have been cast there by one retyping and back by the next.
static void cancel_casts(tv_graph *graph) {
  TV_FOR_EACH_NODE (node, graph) {
    const tv_node *earlier = tv_node_is_added_cast(node) ? tv_node_input(node, 0)->producer : NULL;
    if (earlier && tv_node_is_added_cast(earlier) &&
        tv_value_dtype(tv_node_input(earlier, 0)) == tv_value_dtype(node->outputs[0])) {
      tv_graph_replace_uses(graph, node->outputs[0], tv_node_input(earlier, 0));
    }
  }
  for (tv_node *node = graph->last; node; node = node->previous) {
    if (tv_node_is_added_cast(node) && tv_node_is_unused(node)) {
      tv_graph_remove_node(graph, node);
    }
  }
}

tv_status tv_retyping_end(tv_retyping *work, tv_status status) {
  status = status ? status : restore_outputs(work);
  if (!status) {
    cancel_casts(work->graph);
  }
  tv_region_free(&work->region);
  return status;
}
