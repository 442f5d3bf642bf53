#include "base/map.h"
#include "builder/builder.h"

static tv_status check_nodes(const tv_graph *graph, tv_map *owners) {
  TV_FOR_EACH_NODE (node, graph) {
    const tv_node *other = tv_map_get_name(owners, node->name);
    if (other != NULL) {
      return tv_fail(TV_MODEL_ERROR, "duplicate node name '%s' (%s and %s); give one of them another name",
                     node->name, other->op->name, node->op->name);
    }
    TV_TRY(tv_map_put_name(owners, node->name, node));
  }
  return TV_OK;
}

static const char *origin(const tv_value *value) {
  if (value->producer != NULL) {
    return value->producer->op->name;
  }
  return value->is_input ? "Data" : "Const";
}

static tv_status check_values(tv_value *const *values, size_t count, tv_map *owners) {
  for (size_t index = 0; index < count; index++) {
    const tv_value *other = tv_map_get_name(owners, values[index]->name);
    if (other != NULL) {
      return tv_fail(TV_MODEL_ERROR, "duplicate name '%s' (%s and %s); give one of them another name",
                     other->name, origin(other), origin(values[index]));
    }
    TV_TRY(tv_map_put_name(owners, values[index]->name, values[index]));
  }
  return TV_OK;
}

tv_status tv_builder_check_names(const tv_graph *graph, tv_value *const *values, size_t count) {
  tv_map nodes = {0};
  tv_map tensors = {0};
  tv_status status = check_nodes(graph, &nodes);
  if (status == TV_OK) {
    status = check_values(values, count, &tensors);
  }
  tv_map_free(&nodes);
  tv_map_free(&tensors);
  return status;
}
