#include "passes/storage.h"

#include <string.h>

#include "ops/registry.h"
#include "passes/clean/clean.h"
#include "passes/precision/precision.h"
#include "passes/rewrite/query.h"

// Exporters spell these out, which takes about as much room as a file needs to say where the weights are.
static bool says_the_default(const tv_node *node, const tv_attribute *attribute) {
  const char *name = attribute->name;
  if (tv_node_is(node, "Gemm")) {
    return attribute->type == TV_ATTRIBUTE_FLOAT
               ? attribute->number == 1
               : attribute->type == TV_ATTRIBUTE_INT && attribute->integer == 0;
  }
  if (!tv_node_is(node, "Conv") || strcmp(name, "kernel_shape") == 0) {
    return false;
  }
  bool is_default =
      attribute->type == TV_ATTRIBUTE_INTS || (strcmp(name, "group") == 0 && attribute->integer == 1);
  for (int64_t index = 0; attribute->type == TV_ATTRIBUTE_INTS && index < attribute->count; index++) {
    is_default &= attribute->integers[index] == (strcmp(name, "pads") == 0 ? 0 : 1);
  }
  return is_default;
}

static void drop_defaults(tv_graph *graph) {
  TV_FOR_EACH_NODE (node, graph) {
    size_t kept = 0;
    for (size_t index = 0; index < node->attributes.count; index++) {
      const tv_attribute attribute = node->attributes.items[index];
      if (attribute.type == TV_ATTRIBUTE_GRAPH) {
        drop_defaults(attribute.graph);
      }
      node->attributes.items[kept] = attribute;
      kept += !says_the_default(node, &attribute);
    }
    node->attributes.count = kept;
  }
}

tv_status tv_clean_for_storage(tv_graph *graph) {
  tv_shape *declared = tv_allocate(graph->inputs.count, sizeof *declared);
  if (!declared) {
    return tv_out_of_memory();
  }
  for (size_t index = 0; index < graph->inputs.count; index++) {
    tv_type *type = &graph->inputs.items[index]->fact.type;
    declared[index] = type->shape;
    for (int axis = 0; axis < type->shape.rank; axis++) {
      type->shape.dims[axis] = type->kind == TV_TENSOR ? tv_dim_opaque(graph->dims) : tv_dim_unknown();
    }
  }
  drop_defaults(graph);
  tv_group_by_precision(graph);
  tv_status status = tv_clean_without_growth(graph);
  for (size_t index = 0; index < graph->inputs.count; index++) {
    graph->inputs.items[index]->fact.type.shape = declared[index];
  }
  tv_free(declared);
  return status;
}

tv_status tv_feed_channels_last(tv_graph *graph, tv_value *input) {
  tv_type *type = &input->fact.type;
  const tv_shape first = type->shape;
  if (type->kind != TV_TENSOR || type->optional || input->constant || first.rank < 4 || first.rank > 5) {
    return tv_fail(TV_CONFIG_ERROR, "input '%s' is %s, which is no batch of images", input->name,
                   tv_type_phrase(type).text);
  }
  const tv_order order = tv_order_channels_last(first.rank);
  int64_t back[TV_MAX_RANK];
  for (int place = 0; place < first.rank; place++) {
    type->shape.dims[place] = first.dims[order.axes[place]];
    back[order.axes[place]] = place;
  }
  type->format = first.rank == 4 ? TV_AXES_NHWC : TV_AXES_NDHWC;

  const tv_node_spec spec = {.name = tv_region_format(&graph->region, "%s/channels_first", input->name),
                             .op = tv_registry_find(NULL, "Transpose", TV_NEWEST_OPSET),
                             .opset = TV_NEWEST_OPSET,
                             .input_count = 1,
                             .output_count = 1,
                             .before = graph->first};
  tv_value *moved = NULL;
  tv_node *node = NULL;
  TV_TRY(spec.name ? tv_graph_add_value(graph, spec.name, &moved) : tv_out_of_memory());
  TV_TRY(tv_graph_add_node(graph, &spec, &node));
  tv_graph_replace_uses(graph, input, moved);
  tv_node_set_input(node, 0, input);
  tv_node_set_output(node, 0, moved);
  return tv_node_set_attribute(
      node,
      &(tv_attribute){.name = "perm", .type = TV_ATTRIBUTE_INTS, .count = first.rank, .integers = back});
}
